//! Undoes the encodings in which a plugin may repeat a secret.
//!
//! The text is decoded, and not the secret encoded, because encoders differ in what they escape, and nest.

use std::ops::Range;

use zeroize::Zeroizing;

use crate::limits;

/// Stands between two runs of decoded digits. No UTF-8 text has this byte, so no secret is found across it.
const GAP: u8 = 0xff;

/// One way to read a text.
#[derive(Default)]
pub struct Decoded {
    bytes: Zeroizing<Vec<u8>>,
    /// For each byte, the part of the text that it came from.
    sources: Vec<Range<usize>>,
    /// It was made of digits. Any word reads as such digits, so most of it is noise.
    pub is_noisy: bool,
}

impl Decoded {
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The part of the text that these bytes came from.
    pub fn source(&self, bytes: Range<usize>) -> Range<usize> {
        let sources = self.sources.get(bytes).unwrap_or_default();
        sources.first().zip(sources.last()).map_or(0..0, |(first, last)| first.start..last.end)
    }

    fn push(&mut self, byte: u8, source: Range<usize>) {
        self.bytes.push(byte);
        self.sources.push(source);
    }

    /// Ends the run of bytes that began at `start`, and drops it if it is too short to be told from noise.
    fn end_run(&mut self, start: usize) {
        if self.bytes.len() - start < limits::SCRUB_ANYWHERE_BYTES {
            self.bytes.truncate(start);
            self.sources.truncate(start);
        } else {
            self.push(GAP, 0..0);
        }
    }
}

/// Each way to read `text` that gives something new.
pub fn decodings(text: &[u8]) -> impl Iterator<Item = Decoded> {
    const ESCAPES: [ReadEscape; 5] = [percent, form, backslash, entity, doubled];
    const PACKINGS: [fn(&[u8]) -> Decoded; 3] = [base64, hex, decimal];
    let unescaped = ESCAPES.into_iter().filter_map(|read| unescape(text, read));
    let unpacked = PACKINGS.into_iter().map(|unpack| unpack(text)).filter(|decoded| !decoded.bytes.is_empty());
    unescaped.chain(unpacked)
}

enum Meaning {
    Byte(u8),
    Character(char),
}

/// If the text starts with an escape: what that means, and the text after it.
type ReadEscape = fn(&[u8]) -> Option<(Meaning, &[u8])>;

/// `None` if the text has no such escape.
fn unescape(text: &[u8], read: ReadEscape) -> Option<Decoded> {
    (0..text.len()).find_map(|at| read(text.get(at..)?))?;
    let (mut decoded, mut rest) = (Decoded::default(), text);
    while let Some((first, after_first)) = rest.split_first() {
        let (meaning, after) = read(rest).unwrap_or((Meaning::Byte(*first), after_first));
        let source = text.len() - rest.len()..text.len() - after.len();
        match meaning {
            Meaning::Byte(byte) => decoded.push(byte, source),
            Meaning::Character(character) => {
                character.encode_utf8(&mut [0; 4]).bytes().for_each(|byte| decoded.push(byte, source.clone()));
            }
        }
        rest = after;
    }
    Some(decoded)
}

/// Reads as many digits as there are, within `count`.
fn number(text: &[u8], radix: u32, count: std::ops::RangeInclusive<usize>) -> Option<(u32, &[u8])> {
    let found = text.iter().take(*count.end()).take_while(|byte| char::from(**byte).is_digit(radix)).count();
    let (digits, rest) = text.split_at_checked(found).filter(|_| count.contains(&found))?;
    Some((u32::from_str_radix(str::from_utf8(digits).ok()?, radix).ok()?, rest))
}

fn byte((number, rest): (u32, &[u8])) -> Option<(Meaning, &[u8])> {
    Some((Meaning::Byte(number.try_into().ok()?), rest))
}

fn character((number, rest): (u32, &[u8])) -> Option<(Meaning, &[u8])> {
    Some((Meaning::Character(char::from_u32(number)?), rest))
}

/// URLs.
fn percent(text: &[u8]) -> Option<(Meaning, &[u8])> {
    byte(number(text.strip_prefix(b"%")?, 16, 2..=2)?)
}

/// The query of a URL, where a plus is a space.
fn form(text: &[u8]) -> Option<(Meaning, &[u8])> {
    text.strip_prefix(b"+").map(|rest| (Meaning::Byte(b' '), rest)).or_else(|| percent(text))
}

/// JSON, Go, C, Python, Rust, protobuf's text, the mount table and the shell.
fn backslash(text: &[u8]) -> Option<(Meaning, &[u8])> {
    let escape = text.strip_prefix(b"\\")?;
    let (forwarded, rest) = escape.split_first()?;
    let control = |code| byte((code, rest));
    match forwarded {
        b'a' => control(0x07),
        b'b' => control(0x08),
        b't' => control(0x09),
        b'n' => control(0x0a),
        b'v' => control(0x0b),
        b'f' => control(0x0c),
        b'r' => control(0x0d),
        b'0'..=b'7' => byte(number(escape, 8, 1..=3)?),
        b'x' => byte(number(rest, 16, 2..=2)?),
        b'u' => character(braced(rest).or_else(|| utf16(rest))?),
        b'U' => character(number(rest, 16, 8..=8)?),
        itself => Some((Meaning::Byte(*itself), rest)),
    }
}

fn braced(text: &[u8]) -> Option<(u32, &[u8])> {
    let (code, rest) = number(text.strip_prefix(b"{")?, 16, 1..=6)?;
    Some((code, rest.strip_prefix(b"}")?))
}

/// Four digits, and for a surrogate the second escape too.
fn utf16(text: &[u8]) -> Option<(u32, &[u8])> {
    let (first, rest) = number(text, 16, 4..=4)?;
    if char::from_u32(first).is_some() {
        return Some((first, rest));
    }
    let (second, rest) = number(rest.strip_prefix(b"\\u")?, 16, 4..=4)?;
    Some((char::decode_utf16([first as u16, second as u16]).next()?.ok()?.into(), rest))
}

/// XML and HTML, in which an array's web server answers.
fn entity(text: &[u8]) -> Option<(Meaning, &[u8])> {
    const NAMED: [(&str, u8); 5] = [("amp;", b'&'), ("lt;", b'<'), ("gt;", b'>'), ("quot;", b'"'), ("apos;", b'\'')];
    let (code, rest) = match text.strip_prefix(b"&")? {
        [b'#', b'x' | b'X', digits @ ..] => number(digits, 16, 1..=6)?,
        [b'#', digits @ ..] => number(digits, 10, 1..=7)?,
        name => return one_of(&NAMED, name),
    };
    character((code, rest.strip_prefix(b";")?))
}

/// Quotes as the shell, SQL and CSV keep them, and a comma as the options of a CIFS mount do.
fn doubled(text: &[u8]) -> Option<(Meaning, &[u8])> {
    const SPELLINGS: [(&str, u8); 5] =
        [(r"'\''", b'\''), (r#"'"'"'"#, b'\''), ("''", b'\''), ("\"\"", b'"'), (",,", b',')];
    text.first().filter(|first| matches!(first, b'\'' | b'"' | b','))?;
    one_of(&SPELLINGS, text)
}

fn one_of<'a>(spellings: &[(&str, u8)], text: &'a [u8]) -> Option<(Meaning, &'a [u8])> {
    spellings.iter().find_map(|(spelling, byte)| Some((Meaning::Byte(*byte), text.strip_prefix(spelling.as_bytes())?)))
}

enum Symbol {
    Digit(u8),
    /// May stand between the digits of one run.
    Filler,
    Other,
}

/// Both alphabets, with or without padding and line breaks.
fn base64(text: &[u8]) -> Decoded {
    unpack(text, 6, 4, |rest| match rest {
        [forwarded @ b'A'..=b'Z', ..] => Symbol::Digit(forwarded - b'A'),
        [forwarded @ b'a'..=b'z', ..] => Symbol::Digit(forwarded - b'a' + 26),
        [digit @ b'0'..=b'9', ..] => Symbol::Digit(digit - b'0' + 52),
        [b'+' | b'-', ..] => Symbol::Digit(62),
        [b'/' | b'_', ..] => Symbol::Digit(63),
        [b'\r' | b'\n', ..] => Symbol::Filler,
        _ => Symbol::Other,
    })
}

/// `7077`, `70:77`, `70 77` and `0x70, 0x77`.
fn hex(text: &[u8]) -> Decoded {
    unpack(text, 4, 2, |rest| match rest {
        [b'0', b'x', ..] | [b'x' | b' ' | b':' | b',' | b'-' | b'\r' | b'\n', ..] => Symbol::Filler,
        [digit, ..] => char::from(*digit).to_digit(16).map_or(Symbol::Other, |value| Symbol::Digit(value as u8)),
        [] => Symbol::Other,
    })
}

/// Reads each run of digits from each place in its first group, since the word before it may look like digits too.
fn unpack(text: &[u8], bits_per_digit: u32, digits_per_group: usize, symbol: fn(&[u8]) -> Symbol) -> Decoded {
    let mut decoded = Decoded { is_noisy: true, ..Decoded::default() };
    let mut run = Vec::new();
    for at in 0..=text.len() {
        match symbol(text.get(at..).unwrap_or_default()) {
            Symbol::Digit(value) => run.push((at, value)),
            Symbol::Filler => {}
            Symbol::Other => {
                if run.len() > limits::SCRUB_ANYWHERE_BYTES {
                    for skipped in 0..digits_per_group {
                        unpack_run(run.get(skipped..).unwrap_or_default(), bits_per_digit, &mut decoded);
                    }
                }
                run.clear();
            }
        }
    }
    decoded
}

/// Each digit comes with its place in the text.
fn unpack_run(digits: &[(usize, u8)], bits_per_digit: u32, decoded: &mut Decoded) {
    let start = decoded.bytes.len();
    let (mut bits, mut unused_bits, mut previous) = (0_u32, 0, 0);
    for &(at, value) in digits {
        bits = bits << bits_per_digit | u32::from(value);
        unused_bits += bits_per_digit;
        if unused_bits >= u8::BITS {
            unused_bits -= u8::BITS;
            // With four or six bits to a digit, each byte has bits of two.
            decoded.push((bits >> unused_bits) as u8, previous..at + 1);
        }
        previous = at;
    }
    decoded.end_run(start);
}

/// `[112 119]` and `[112, 119]`, as Go and Rust print bytes.
fn decimal(text: &[u8]) -> Decoded {
    let mut decoded = Decoded { is_noisy: true, ..Decoded::default() };
    let (mut rest, mut start) = (text, 0);
    while let Some((first, after_first)) = rest.split_first() {
        if let Some((Meaning::Byte(value), after)) = number(rest, 10, 1..=3).and_then(byte) {
            decoded.push(value, text.len() - rest.len()..text.len() - after.len());
            rest = after;
            continue;
        }
        if !matches!(first, b' ' | b',') {
            decoded.end_run(start);
            start = decoded.bytes.len();
        }
        rest = after_first;
    }
    decoded.end_run(start);
    decoded
}
