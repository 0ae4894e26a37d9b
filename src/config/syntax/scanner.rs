//! The pieces that HCL 1 and JSON are made of: comments, words, strings and heredocs.

use super::FileError;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Dialect {
    Hcl,
    Json,
}

/// A position in text whose lines end in LF.
pub struct Scanner<'a> {
    rest: &'a str,
    pub line: usize,
}

impl<'a> Scanner<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { rest: text, line: 1 }
    }

    pub fn fault(&self, cause: &str) -> FileError {
        FileError::new(self.line, cause)
    }

    fn advance(&mut self, bytes: usize) -> &'a str {
        let (taken, rest) = self.rest.split_at_checked(bytes).unwrap_or((self.rest, ""));
        self.line += taken.matches('\n').count();
        self.rest = rest;
        taken
    }

    fn take_while(&mut self, wanted: fn(char) -> bool) -> &'a str {
        self.advance(self.rest.find(|next| !wanted(next)).unwrap_or(self.rest.len()))
    }

    fn take_char(&mut self) -> Option<char> {
        self.rest.chars().next().inspect(|next| _ = self.advance(next.len_utf8()))
    }

    /// Moves past `prefix` if it comes next.
    pub fn eat(&mut self, prefix: &str) -> bool {
        self.rest.starts_with(prefix) && !self.advance(prefix.len()).is_empty()
    }

    /// Moves past space and comments, and gives the character after them.
    pub fn peek(&mut self) -> Result<Option<char>, FileError> {
        loop {
            self.take_while(char::is_whitespace);
            if self.eat("#") || self.eat("//") {
                self.take_while(|next| next != '\n');
            } else if self.eat("/*") {
                let end = self.rest.find("*/").ok_or_else(|| self.fault("this comment is never closed with */"))?;
                self.advance(end + 2);
            } else {
                return Ok(self.rest.chars().next());
            }
        }
    }

    /// A bare key, number or keyword; empty if none comes next.
    pub fn word(&mut self) -> &'a str {
        self.take_while(|next| next.is_alphanumeric() || "_-.+".contains(next))
    }

    /// The rest of a string, after its opening quote.
    pub fn string(&mut self, dialect: Dialect) -> Result<String, FileError> {
        let line = self.line;
        let open = |cause: &str| FileError::new(line, cause);
        let mut bytes = Vec::new();
        // HCL leaves all within `${...}` as it is, quotes included. Nomad substitutes nothing there.
        let mut braces = 0usize;
        loop {
            if dialect == Dialect::Hcl && braces == 0 && self.eat("${") {
                bytes.extend(b"${");
                braces = 1;
            }
            let next = match self.take_char() {
                None | Some('\n') if braces > 0 => return Err(open("a ${ in this string is never closed with }")),
                None | Some('\n') => return Err(open("this string has no closing quote on its line")),
                Some('"') if braces == 0 => break,
                Some('\\') if braces == 0 => {
                    let escaped = self.escape(dialect, &mut bytes);
                    escaped.ok_or_else(|| open("this string has an invalid escape; write a backslash as \\\\"))?;
                    continue;
                }
                Some(next) => next,
            };
            match next {
                '{' if braces > 0 => braces += 1,
                '}' => braces = braces.saturating_sub(1),
                _ => {}
            }
            bytes.extend(next.encode_utf8(&mut [0; 4]).bytes());
        }
        String::from_utf8(bytes).map_err(|_| open("the escapes in this string do not spell UTF-8"))
    }

    /// After a backslash. HCL's octal and `\x` escapes give single bytes.
    fn escape(&mut self, dialect: Dialect, bytes: &mut Vec<u8>) -> Option<()> {
        let code = match (self.take_char()?, dialect) {
            (same @ ('"' | '\\' | '/'), _) => same.into(),
            ('b', _) => 8,
            ('t', _) => 9,
            ('n', _) => 10,
            ('f', _) => 12,
            ('r', _) => 13,
            ('u', _) => match self.digits(4, 16)? {
                high @ 0xd800..0xdc00 if self.eat("\\u") => {
                    let low = self.digits(4, 16).filter(|low| (0xdc00..0xe000).contains(low))?;
                    0x10000 + ((high - 0xd800) << 10) + (low - 0xdc00)
                }
                code => code,
            },
            ('a', Dialect::Hcl) => 7,
            ('v', Dialect::Hcl) => 11,
            ('U', Dialect::Hcl) => self.digits(8, 16)?,
            (first @ ('x' | '0'..='3'), Dialect::Hcl) => {
                let byte = match first.to_digit(8) {
                    Some(high) => high * 64 + self.digits(2, 8)?,
                    None => self.digits(2, 16)?,
                };
                bytes.push(byte.try_into().ok()?);
                return Some(());
            }
            _ => return None,
        };
        bytes.extend(char::from_u32(code)?.encode_utf8(&mut [0; 4]).bytes());
        Some(())
    }

    fn digits(&mut self, count: usize, radix: u32) -> Option<u32> {
        (0..count).try_fold(0, |sum, _| Some(sum * radix + self.take_char()?.to_digit(radix)?))
    }

    /// The rest of a heredoc, after its `<<`.
    pub fn heredoc(&mut self) -> Result<String, FileError> {
        let opening = self.line;
        let unindent = self.eat("-");
        let marker = self.take_while(|next| next.is_alphanumeric() || next == '_');
        if marker.is_empty() || !self.take_while(|next| next != '\n').trim().is_empty() {
            return Err(self.fault("a heredoc starts with <<WORD or <<-WORD at the end of a line"));
        }
        let mut lines = Vec::new();
        while self.eat("\n") {
            let line = self.take_while(|next| next != '\n');
            if line.trim() != marker {
                lines.push(line);
                continue;
            }
            // HCL 1 takes the closing word's indent off every line, or off none if one line lacks it.
            let indent = line.strip_suffix(line.trim_start()).unwrap_or_default();
            let indent = if unindent && lines.iter().all(|line| line.starts_with(indent)) { indent } else { "" };
            return Ok(lines.iter().flat_map(|line| [line.strip_prefix(indent).unwrap_or(line), "\n"]).collect());
        }
        Err(FileError::new(opening, "this heredoc never ends; put its word alone on a line"))
    }
}
