//! Takes typed values out of a file's tree, and refuses keys that mean nothing.

use std::str::FromStr;
use std::time::Duration;

use super::syntax::{FileError, Node, Value};
use crate::model::{Invalid, Map, Name, format_duration, parse_duration, printable, quoted};

impl FileError {
    /// In the form that compilers use and editors follow.
    pub fn in_file(self, file: &str) -> Invalid {
        Invalid(printable(&match self.line {
            0 => format!("{file}: {}", self.cause),
            line => format!("{file}:{line}: {}", self.cause),
        }))
    }
}

impl Node {
    pub fn fault(&self, cause: &str) -> FileError {
        match self.key.as_str() {
            "" => FileError::new(self.line, cause),
            key if key.parse::<Name>().is_ok() => FileError::new(self.line, format!("{key}: {cause}")),
            key => FileError::new(self.line, format!("{}: {cause}", quoted(key))),
        }
    }

    /// Gives a check's complaint this node's place.
    pub fn blame<T>(&self, checked: Result<T, Invalid>) -> Result<T, FileError> {
        checked.map_err(|invalid| self.fault(&invalid.0))
    }

    pub fn text(&self) -> Result<&str, FileError> {
        match &self.value {
            Value::Text(text) => Ok(text),
            _ => Err(self.fault("expected one value, such as a string in quotes")),
        }
    }

    pub fn parse<T: FromStr<Err = Invalid>>(&self) -> Result<T, FileError> {
        self.blame(self.text()?.trim().parse())
    }

    /// Its key, as the name of what it declares.
    pub fn name<T: FromStr<Err = Invalid>>(&self) -> Result<T, FileError> {
        self.key.parse().map_err(|invalid: Invalid| FileError::new(self.line, invalid.0))
    }

    pub fn flag(&self) -> Result<bool, FileError> {
        let word = self.text().unwrap_or_default().trim().to_ascii_lowercase();
        word.parse().map_err(|_| self.fault("expected true or false"))
    }

    pub fn count(&self, most: usize) -> Result<usize, FileError> {
        let count = self.text()?.trim().parse().ok().filter(|count| (1..=most).contains(count));
        count.ok_or_else(|| self.fault(&format!("expected a whole number from 1 to {most}")))
    }

    pub fn duration(&self, least: Duration) -> Result<Duration, FileError> {
        let duration = self.blame(parse_duration(self.text()?))?;
        if duration < least {
            return Err(self.fault(&format!("must be at least {}", format_duration(least))));
        }
        Ok(duration)
    }

    /// The items of a list. Anything else is a list of one.
    pub fn items(&self) -> &[Node] {
        match &self.value {
            Value::List(items) => items,
            Value::Null => &[],
            _ => std::slice::from_ref(self),
        }
    }

    pub fn texts(&self) -> Result<Vec<String>, FileError> {
        let text = |item: &Node| item.text().map(String::from).map_err(|_| self.fault("expected a list of strings"));
        self.items().iter().map(text).collect()
    }

    pub fn entries(&self) -> Result<&[Node], FileError> {
        match &self.value {
            Value::Table(entries) => Ok(entries),
            _ => Err(self.fault("expected keys and values, as in { key = \"value\" }")),
        }
    }

    /// Adds this table's entries to `map`.
    pub fn add_to(&self, map: &mut Map) -> Result<(), FileError> {
        for entry in self.entries()? {
            let text = match &entry.value {
                Value::Text(text) => text.as_str(),
                Value::Null => continue,
                _ => return Err(entry.fault("expected one value; if the key has a dot in it, put the key in quotes")),
            };
            if map.insert(entry.key.clone(), text.into()).is_some_and(|earlier| earlier != text) {
                return Err(entry.fault("given twice, with different values"));
            }
        }
        Ok(())
    }

    pub fn map(&self) -> Result<Map, FileError> {
        let mut map = Map::new();
        self.add_to(&mut map).map(|()| map)
    }

    /// This table, if it has no keys but the `known` ones.
    pub fn fields(&self, known: &[&str]) -> Result<Fields<'_>, FileError> {
        let entries = self.entries()?;
        match entries.iter().filter(|entry| !known.contains(&entry.key.as_str())).min_by_key(|entry| entry.line) {
            Some(entry) => Err(entry.unknown(known)),
            None => Ok(Fields(entries)),
        }
    }

    pub fn unknown(&self, known: &[&str]) -> FileError {
        let key: String = self.key.chars().take(32).collect::<String>().to_ascii_lowercase().replace('-', "_");
        let likeness = |other: &str| (strsim::jaro_winkler(&key, other) * 1000.0) as u32;
        let nearest = known.iter().rev().max_by_key(|other| likeness(other)).copied().unwrap_or_default();
        let advice = match likeness(nearest) {
            800.. => format!("did you mean {nearest}?"),
            _ => format!("the nearest is {nearest}, of these: {}", known.join(", ")),
        };
        let place = if self.key.is_empty() { "\"\": " } else { "" };
        self.fault(&format!("{place}unknown key; {advice}"))
    }
}

/// The entries of a table in which no key repeats.
#[derive(Clone, Copy, Default)]
pub struct Fields<'a>(&'a [Node]);

impl<'a> Fields<'a> {
    pub fn only(entry: &'a Node) -> Self {
        Self(std::slice::from_ref(entry))
    }

    pub fn get(self, key: &str) -> Option<&'a Node> {
        self.0.iter().find(|entry| entry.key == key)
    }

    pub fn flag(self, key: &str, default: bool) -> Result<bool, FileError> {
        self.get(key).map_or(Ok(default), Node::flag)
    }

    pub fn duration(self, key: &str, least: Duration, default: Duration) -> Result<Duration, FileError> {
        self.get(key).map_or(Ok(default), |node| node.duration(least))
    }

    pub fn text(self, key: &str) -> Result<Option<String>, FileError> {
        self.get(key).map(|node| node.text().map(String::from)).transpose()
    }

    pub fn texts(self, key: &str) -> Result<Vec<String>, FileError> {
        self.get(key).map_or(Ok(Vec::new()), Node::texts)
    }

    pub fn map(self, key: &str) -> Result<Map, FileError> {
        self.get(key).map_or(Ok(Map::new()), Node::map)
    }

    pub fn entries(self, key: &str) -> Result<&'a [Node], FileError> {
        self.get(key).map_or(Ok(&[]), Node::entries)
    }
}
