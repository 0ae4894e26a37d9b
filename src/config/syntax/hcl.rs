//! Reads HCL 1, and its JSON form, into the tree.
//!
//! ```text
//! body  = { key "=" value [","] | key { key } "{" body "}" [","] }
//! value = string | heredoc | number | boolean | "[" values "]" | "{" body "}"
//! ```
//!
//! JSON has `:` for `=`, and needs its commas. Comments and trailing commas are let through in both.

use super::scanner::{Dialect, Scanner};
use super::{FileError, Node, Value, deeper};

/// As in Nomad, a file that starts with a brace is JSON, whatever its name.
pub fn read_hcl(text: &str) -> Result<Node, FileError> {
    let mut scanner = Scanner::new(text);
    let dialect = if matches!(scanner.peek()?, Some('{' | '[')) { Dialect::Json } else { Dialect::Hcl };
    let mut reader = Reader { scanner, dialect };
    let value = match dialect {
        Dialect::Hcl => Value::Table(reader.sequence(None, 0, Reader::entry)?),
        Dialect::Json => reader.value(0)?,
    };
    if reader.scanner.peek()?.is_some() {
        return Err(reader.expected("the end of the file, which holds one object"));
    }
    Ok(Node { key: String::new(), line: 0, value })
}

struct Reader<'a> {
    scanner: Scanner<'a>,
    dialect: Dialect,
}

impl Reader<'_> {
    fn expected(&mut self, what: &str) -> FileError {
        let hint = match self.scanner.peek() {
            Ok(None) => ", but the file ends",
            Ok(Some('\'' | '“' | '”' | '‘' | '’')) => "; only straight double quotes make a string",
            Ok(Some('\u{200b}' | '\u{feff}')) => "; the line has an invisible character, so type it again",
            Ok(Some('/')) => "; a key with a slash needs quotes",
            _ => "",
        };
        let dialect = if self.dialect == Dialect::Hcl { "HCL" } else { "JSON" };
        self.scanner.fault(&format!("not valid {dialect}: expected {what}{hint}"))
    }

    fn take(&mut self, mark: &str) -> Result<bool, FileError> {
        self.scanner.peek()?;
        Ok(self.scanner.eat(mark))
    }

    /// Entries or items up to `close`, or up to the end of the file.
    fn sequence(
        &mut self,
        close: Option<char>,
        depth: usize,
        one: fn(&mut Self, usize) -> Result<Node, FileError>,
    ) -> Result<Vec<Node>, FileError> {
        let opening = self.scanner.line;
        let needs_commas = self.dialect == Dialect::Json || close == Some(']');
        let (mut nodes, mut separated) = (Vec::new(), true);
        loop {
            match (self.scanner.peek()?, close) {
                (None, None) => return Ok(nodes),
                (None, Some(close)) => {
                    return Err(FileError::new(opening, format!("what opens here has no closing {close}")));
                }
                (_, Some(close)) if self.scanner.eat(close.encode_utf8(&mut [0; 4])) => return Ok(nodes),
                (_, Some(close)) if needs_commas && !separated => {
                    return Err(self.expected(&format!("a comma or {close}")));
                }
                _ => nodes.push(one(self, depth)?),
            }
            separated = self.take(",")?;
        }
    }

    fn key(&mut self) -> Result<Option<String>, FileError> {
        Ok(match self.scanner.peek()? {
            Some(first) if self.dialect == Dialect::Hcl && (first.is_alphabetic() || first == '_') => {
                Some(self.scanner.word().into())
            }
            _ if self.scanner.eat("\"") => Some(self.scanner.string(self.dialect)?),
            _ => None,
        })
    }

    fn entry(&mut self, depth: usize) -> Result<Node, FileError> {
        let line = self.scanner.line;
        let (what, mark) = if self.dialect == Dialect::Hcl { ("a key", "=") } else { ("a key in quotes", ":") };
        let key = self.key()?.ok_or_else(|| self.expected(what))?;
        let value = match (self.take(mark)?, self.dialect) {
            (true, _) => self.value(depth)?,
            (false, Dialect::Hcl) => self.block(line, depth)?,
            (false, Dialect::Json) => return Err(self.expected(": after the key")),
        };
        Ok(Node { key, line, value })
    }

    /// After a block's key. `a "b" { }` means `a { b { } }`.
    fn block(&mut self, line: usize, depth: usize) -> Result<Value, FileError> {
        if self.scanner.peek()? == Some('{') {
            return self.value(depth);
        }
        let label = if self.scanner.line == line { self.key()? } else { None };
        let key = label.ok_or_else(|| FileError { line, ..self.expected("= or { after the key") })?;
        Ok(Value::Table(vec![Node { key, line, value: self.block(line, deeper(depth, line)?)? }]))
    }

    fn item(&mut self, depth: usize) -> Result<Node, FileError> {
        Ok(Node { key: String::new(), line: self.scanner.line, value: self.value(depth)? })
    }

    fn value(&mut self, depth: usize) -> Result<Value, FileError> {
        let before = self.scanner.line;
        if self.take("{")? {
            return self.sequence(Some('}'), deeper(depth, self.scanner.line)?, Self::entry).map(Value::Table);
        }
        if self.scanner.eat("[") {
            return self.sequence(Some(']'), deeper(depth, self.scanner.line)?, Self::item).map(Value::List);
        }
        if self.scanner.eat("\"") {
            return self.scanner.string(self.dialect).map(Value::Text);
        }
        if self.dialect == Dialect::Hcl && self.scanner.eat("<<") {
            return self.scanner.heredoc().map(Value::Text);
        }
        match self.scanner.word() {
            "null" => Ok(Value::Null),
            "" => Err(FileError { line: before, ..self.expected("a value") }),
            word if is_literal(word) => Ok(Value::Text(word.into())),
            _ => Err(FileError::new(before, "expected a value; all but numbers, true and false need double quotes")),
        }
    }
}

fn is_literal(word: &str) -> bool {
    let word = word.to_ascii_lowercase();
    let digits = word.strip_prefix('-').unwrap_or(&word);
    match digits.strip_prefix("0x") {
        Some(hex) => !hex.is_empty() && hex.bytes().all(|byte| byte.is_ascii_hexdigit()),
        None if digits.starts_with(|first: char| first.is_ascii_digit() || first == '.') => {
            digits.parse::<f64>().is_ok()
        }
        None => word == "true" || word == "false",
    }
}
