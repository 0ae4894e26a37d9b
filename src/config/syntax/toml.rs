//! Reads TOML into the tree.

use std::thread;

use toml::de::{DeTable, DeValue};

use super::{FileError, Node, Value, deeper};
use crate::limits;

/// The toml crate lets dotted keys within inline tables nest 6400 deep, and frees them by recursion. That overflows an
/// ordinary stack, so it gets a thread with a large one, of which a sane file touches a few pages.
pub fn read_toml(text: &str) -> Result<Node, FileError> {
    thread::scope(|scope| {
        let reader = thread::Builder::new().stack_size(limits::TOML_STACK_BYTES).spawn_scoped(scope, || read(text));
        let reader = reader.map_err(|error| FileError::new(0, format!("cannot start a thread to read it: {error}")))?;
        reader.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

fn read(text: &str) -> Result<Node, FileError> {
    let source = Source { text, breaks: text.match_indices('\n').map(|(offset, _)| offset).collect() };
    let table = DeTable::parse(text).map_err(|error| source.fault(&error))?;
    Ok(Node { key: String::new(), line: 0, value: source.table(table.get_ref(), 0)? })
}

struct Source<'a> {
    text: &'a str,
    breaks: Vec<usize>,
}

impl Source<'_> {
    fn line(&self, offset: usize) -> usize {
        self.breaks.partition_point(|line_end| *line_end < offset) + 1
    }

    /// The error's own `Display` is no use: it prints the line.
    fn fault(&self, error: &toml::de::Error) -> FileError {
        let line = error.span().map_or(0, |span| self.line(span.start));
        let written = self.text.split('\n').nth(line.saturating_sub(1)).unwrap_or_default();
        let hint = if written.contains(['“', '”', '‘', '’', '\u{a0}', '\u{200b}', '\u{feff}']) {
            "; the line has curly quotes or invisible characters, so type it again"
        } else if error.message() == "duplicate key" {
            "; the key or [table] on this line is in the file already"
        } else {
            ""
        };
        FileError::new(line, format!("not valid TOML: {}{hint}", error.message()))
    }

    fn table(&self, table: &DeTable, depth: usize) -> Result<Value, FileError> {
        let mut nodes = Vec::with_capacity(table.len());
        for (key, value) in table {
            nodes.push(self.node(key.get_ref(), key.span().start, value.get_ref(), depth)?);
        }
        Ok(Value::Table(nodes))
    }

    fn node(&self, key: &str, offset: usize, value: &DeValue, depth: usize) -> Result<Node, FileError> {
        let line = self.line(offset);
        let value = match value {
            DeValue::String(text) => Value::Text(text.to_string()),
            DeValue::Integer(number) => Value::Text(number.to_string()),
            DeValue::Float(number) => Value::Text(number.to_string()),
            DeValue::Boolean(truth) => Value::Text(truth.to_string()),
            DeValue::Datetime(time) => Value::Text(time.to_string()),
            DeValue::Table(table) => self.table(table, deeper(depth, line)?)?,
            DeValue::Array(items) => {
                let depth = deeper(depth, line)?;
                let nodes = items.iter().map(|item| self.node("", item.span().start, item.get_ref(), depth));
                Value::List(nodes.collect::<Result<_, _>>()?)
            }
        };
        Ok(Node { key: key.into(), line, value })
    }
}
