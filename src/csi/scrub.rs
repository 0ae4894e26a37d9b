//! Takes secret values and mount flags out of text that a plugin wrote.

use std::ops::Range;
use std::sync::Arc;

use zeroize::Zeroizing;

use super::encodings::decodings;
use crate::host::Secrets;
use crate::limits;
use crate::model::{Map, clip, printable};

pub const REDACTED: &str = "[redacted]";

/// Encodings within each other: a password in a URL, in JSON, in a quoted string.
const NESTED_ENCODINGS: usize = 3;
/// A shorter value, or one of letters alone, may be a word or a name in one of our own sentences.
const UNMISTAKABLE_BYTES: usize = 8;

type Value = Zeroizing<String>;
type Admits = fn(&[u8]) -> bool;

/// Making one reads no file, so the engine's thread may.
pub struct Scrubber {
    /// Both lists are in order.
    secrets: Arc<[Value]>,
    flags: Vec<Value>,
    /// Not until the agent has read its secrets once.
    knows_every_secret: bool,
}

impl Scrubber {
    /// Hides every secret that this process has seen, whichever volume it belongs to.
    pub fn current() -> Self {
        let knows_every_secret = Secrets::remembers_all();
        Self { secrets: Secrets::remembered(), flags: Vec::new(), knows_every_secret }
    }

    /// Also hides these mount flags: whole, in parts and by their values.
    pub fn with_flags(self, flags: &[String]) -> Self {
        let mut values = Vec::new();
        for flag in parts(flags) {
            values.push(flag.trim());
            // The 3 of `vers=3` is no secret, and would take every other 3 with it.
            let long = key_and_value(flag).filter(|(_, value)| value.len() >= limits::SCRUB_ANYWHERE_BYTES);
            values.extend(long.map(|(_, value)| value));
        }
        self.and(values.into_iter().chain(secret_values(flags)))
    }

    /// Also hides the passwords among these mount flags.
    pub fn with_passwords<'a>(self, flags: impl IntoIterator<Item = &'a String>) -> Self {
        self.and(passwords(flags))
    }

    fn and<'a>(mut self, values: impl Iterator<Item = &'a str>) -> Self {
        self.flags.extend(values.filter(|value| !value.is_empty()).map(|value| value.to_owned().into()));
        self.flags.sort_unstable_by(|one, other| str::cmp(one, other));
        self
    }

    /// A plugin's text, with nothing else changed. All of it is hidden while a secret may be unknown.
    pub fn text(&self, text: &str) -> String {
        if self.knows_every_secret || text.is_empty() { self.known(text) } else { REDACTED.into() }
    }

    /// Hides only what is known by now, for text that is asked for once and kept.
    pub fn known(&self, text: &str) -> String {
        self.hide(text, |_| true)
    }

    /// A plugin's text as one short line that is fit for logs, records and terminals.
    pub fn line(&self, text: &str) -> String {
        clip(&printable(&self.text(text)), limits::MESSAGE_BYTES)
    }

    /// A context or topology.
    pub fn map(&self, map: &Map) -> Map {
        map.iter().map(|(key, value)| (self.text(key), self.text(value))).collect()
    }

    /// Our own words, which may quote a plugin's id or topology. A user name such as `backup` is often a secret and a
    /// volume's name at once, and the commands that we advise must stay whole.
    pub fn sentence(&self, text: &str) -> String {
        self.hide(text, |value| value.len() >= UNMISTAKABLE_BYTES && !value.iter().all(u8::is_ascii_alphabetic))
    }

    fn hide(&self, text: &str, admits: Admits) -> String {
        if self.secrets.is_empty() && self.flags.is_empty() {
            return text.into();
        }
        // Marking first, and replacing afterwards, leaves nothing of two values that overlap.
        let mut hidden = vec![false; text.len()];
        for found in self.find(text.as_bytes(), admits, false, NESTED_ENCODINGS) {
            hidden.get_mut(found).unwrap_or_default().fill(true);
        }
        let (mut shown, mut hiding) = (String::new(), false);
        for (at, character) in text.char_indices() {
            let was_hiding = std::mem::replace(&mut hiding, hidden.get(at) == Some(&true));
            match (hiding, was_hiding) {
                (false, _) => shown.push(character),
                (true, false) => shown.push_str(REDACTED),
                (true, true) => {}
            }
        }
        shown
    }

    /// The parts of `text` that are a value, as they stand or under up to `depth` encodings.
    fn find(&self, text: &[u8], admits: Admits, is_noisy: bool, depth: usize) -> Vec<Range<usize>> {
        let in_word = |at: Option<usize>| at.and_then(|at| text.get(at)).is_some_and(u8::is_ascii_alphanumeric);
        let mut found = Vec::new();
        for start in 0..text.len() {
            let rest = text.get(start..).unwrap_or_default();
            for value in [&*self.secrets, &self.flags].into_iter().filter_map(|values| longest_prefix(values, rest)) {
                let end = start + value.len();
                let stands_alone = !is_noisy && !in_word(start.checked_sub(1)) && !in_word(Some(end));
                if admits(value) && (value.len() >= limits::SCRUB_ANYWHERE_BYTES || stands_alone) {
                    found.push(start..end);
                }
            }
        }
        if depth > 0 {
            for decoded in decodings(text) {
                let within = self.find(decoded.bytes(), admits, is_noisy || decoded.is_noisy, depth - 1);
                found.extend(within.into_iter().map(|bytes| decoded.source(bytes)));
            }
        }
        found
    }
}

/// The longest of the sorted values that `text` starts with.
fn longest_prefix<'a>(mut values: &'a [Value], mut text: &[u8]) -> Option<&'a [u8]> {
    while !text.is_empty() {
        let not_after = values.partition_point(|value| value.as_bytes() <= text);
        let (nearest, earlier) = values.get(..not_after)?.split_last()?;
        let shared = nearest.bytes().zip(text).take_while(|(ours, theirs)| ours == *theirs).count();
        if shared == nearest.len() {
            return Some(nearest.as_bytes());
        }
        // A prefix of the text that sorts before `nearest` is a prefix of that too.
        values = earlier;
        text = text.get(..shared)?;
    }
    None
}

fn parts<'a>(flags: impl IntoIterator<Item = &'a String>) -> impl Iterator<Item = &'a str> {
    flags.into_iter().flat_map(|flag| flag.split(',').chain([flag.as_str()]))
}

fn key_and_value(flag: &str) -> Option<(&str, &str)> {
    flag.split_once('=').map(|(key, value)| (key, value.trim_matches(['"', '\'', ' '])))
}

/// What is hidden beyond the errors of the flags' own volume. The 1 of `passthrough=1` must not go from every id.
pub fn passwords<'a>(flags: impl IntoIterator<Item = &'a String>) -> impl Iterator<Item = &'a str> {
    secret_values(flags).filter(|value| value.len() >= limits::SCRUB_ANYWHERE_BYTES)
}

/// The values of those mount flags whose key says that they are secret.
fn secret_values<'a>(flags: impl IntoIterator<Item = &'a String>) -> impl Iterator<Item = &'a str> {
    parts(flags).filter_map(key_and_value).filter(|(key, _)| names_a_secret(key)).map(|(_, value)| value)
}

/// Whether the key of a flag or parameter says that its value is secret.
pub fn names_a_secret(key: &str) -> bool {
    ["pass", "secret", "key", "token"].iter().any(|word| key.to_ascii_lowercase().contains(word))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Random;

    fn scrubber(secrets: &[&str]) -> Scrubber {
        let mut secrets = secrets.to_vec();
        secrets.sort_unstable();
        let secrets = secrets.into_iter().map(|secret| secret.to_owned().into()).collect();
        Scrubber { secrets, flags: Vec::new(), knows_every_secret: true }
    }

    fn clean(secrets: &[&str], flags: &[&str], text: &str) -> String {
        let flags: Vec<String> = flags.iter().map(ToString::to_string).collect();
        scrubber(secrets).with_flags(&flags).line(text).replace(REDACTED, "#")
    }

    #[test]
    fn flags_go_whole_in_parts_and_by_value() {
        let flags = ["user=alice,password=open,sesame", "pass=x1"];
        let text = "-o user=alice,password=open,sesame: alice denied with open,sesame or sesame or x1";
        assert_eq!(clean(&[], &flags, text), "-o #: # denied with #,# or # or #");
    }

    #[test]
    fn short_values_do_not_shred_the_text() {
        let text = "error 3 from a program: vers=3,ro";
        assert_eq!(clean(&["a"], &["ro", "vers=3", ""], text), "error 3 from # program: #,#");
    }

    #[test]
    fn secrets_go_where_they_overlap_or_begin_alike() {
        assert_eq!(clean(&["abcdef", "defghi"], &[], "<abcdefghi>"), "<#>");
        assert_eq!(clean(&["abcd", "abcdef", "abcdx1", "abce"], &[], "abcdz abcdefg abc"), "#z #g abc");
    }

    #[test]
    fn a_secret_goes_in_each_encoding() {
        for encoded in [
            "p&s \"é/😀'",
            "p%26s%20%22%C3%A9%2F%F0%9F%98%80%27",
            "p&s%20%22%c3%a9/%f0%9f%98%80'",
            "p%26s+%22%C3%A9%2F%F0%9F%98%80%27",
            "p%2526s%2520%2522%25C3%25A9%252F%25F0%259F%2598%2580%2527",
            r#"p&s \"é/😀'"#,
            r#"p\u0026s \"\u00e9\/\ud83d\ude00'"#,
            r#"p\\u0026s \\\"é/😀'"#,
            r#"p&s \"\u00e9/\U0001f600'"#,
            r#"p&s \"\u{e9}/\u{1f600}\'"#,
            r#"p&s "\xc3\xa9/\xf0\x9f\x98\x80\'"#,
            r#"p&s\040\"\303\251/\360\237\230\200'"#,
            r#"p&s "é/😀'\''"#,
            "p&amp;s &quot;&#233;/&#x1F600;&#39;",
            "7026732022c3a92ff09f988027",
            "70:26:73:20:22:C3:A9:2F:F0:9F:98:80:27",
            "70, 0x26, 0x73, 0x20, 0x22, 0xc3, 0xa9, 0x2f, 0xf0, 0x9f, 0x98, 0x80, 0x27",
            "112 38 115 32 34 195 169 47 240 159 152 128 39",
            "cCZzICLDqS/wn5iAJw",
            "cCZzICLDqS_wn5iAJw",
            "cCZzICLDqS%2Fwn5iAJw",
            r"cCZzICLD\nqS/wn5iAJw",
        ] {
            assert_eq!(clean(&["p&s \"é/😀'"], &[], &format!("(x={encoded})")), "(x=#)", "{encoded}");
        }
    }

    fn base64(bytes: &[u8]) -> String {
        let alphabet: Vec<char> = ('A'..='Z').chain('a'..='z').chain('0'..='9').chain(['+', '/']).collect();
        let bits: Vec<u8> = bytes.iter().flat_map(|byte| (0..8).rev().map(move |bit| byte >> bit & 1)).collect();
        let digit = |bits: &[u8]| (0..6).fold(0, |sum, at| 2 * sum + usize::from(*bits.get(at).unwrap_or(&0)));
        bits.chunks(6).map(|bits| alphabet[digit(bits)]).collect()
    }

    #[test]
    fn base64_loses_every_digit_that_has_a_bit_of_the_secret_and_no_other() {
        for (word, before, after) in (0..60).map(|number| (number % 4, number % 3, number % 5)) {
            let plain = format!("{}tr0ub4dor&horse{}", "u".repeat(before), "@".repeat(after));
            let (word, encoded) = ("w".repeat(word), base64(plain.as_bytes()));
            let (first, end) = (before * 8 / 6, ((before + 15) * 8).div_ceil(6));
            let wanted = format!("{word}{}#{}", &encoded[..first], &encoded[end..]);
            assert_eq!(clean(&["tr0ub4dor&horse"], &[], &format!("{word}{encoded}")), wanted);
        }
    }

    #[test]
    fn broken_escapes_neither_panic_nor_shelter_a_secret() {
        let pieces = ["%", "\\", "u", "x", "U", "{", "&#", ";", "d83d", "0", "777", "é", "'", ",", "+", "ff", "\n"];
        let (scrubber, mut random) = (scrubber(&["hunter2"]), Random(1));
        for _ in 0..500 {
            let mut noise = || String::from_iter((0..8).map(|_| pieces[random.number() as usize % pieces.len()]));
            let (before, after) = (noise(), noise());
            // A backslash before it reads as the escape of its first letter.
            let wanted = format!("{}{REDACTED}{after}", before.trim_end_matches('\\'));
            assert_eq!(scrubber.text(&format!("{before}hunter2{after}")), wanted);
        }
    }

    #[test]
    fn our_own_sentences_keep_the_words_and_names_that_are_also_secrets() {
        let shown = scrubber(&["postgres", "db1", "tr0ub4dor"]).sentence("postgres and db1 have the id u:tr0ub4dor@h");
        assert_eq!(shown, "postgres and db1 have the id u:[redacted]@h");
    }

    #[test]
    fn nothing_of_a_plugin_is_shown_before_the_secrets_are_read() {
        let early = Scrubber { knows_every_secret: false, ..scrubber(&[]) };
        assert_eq!([early.text("anything"), early.text(""), early.sentence("ours")], [REDACTED, "", "ours"]);
    }

    #[test]
    fn no_part_of_a_secret_is_left_where_the_text_is_cut() {
        let text = format!("\x1b{}hunter2-hunter2{}", "x".repeat(limits::MESSAGE_BYTES - 16), "y".repeat(99));
        let shown = clean(&["hunter2-hunter2"], &[], &text);
        assert!(shown.len() <= limits::MESSAGE_BYTES && !shown.contains("hun") && !shown.contains('\x1b'), "{shown}");
    }
}
