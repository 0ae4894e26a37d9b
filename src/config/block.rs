//! Looks into the tree as HCL means it: keys can repeat, and a block can be written as a map or a list of maps.

use super::syntax::{FileError, Node, Value};
use crate::model::Map;

pub struct Block<'a> {
    line: usize,
    entries: Vec<&'a Node>,
}

/// Nomad ignores the case of keys, and its API spells `plugin_id` as `PluginID`.
fn same_key(one: &str, other: &str) -> bool {
    let [one, other] = [one, other].map(|key| key.bytes().filter(|byte| *byte != b'_'));
    one.map(|byte| byte.to_ascii_lowercase()).eq(other.map(|byte| byte.to_ascii_lowercase()))
}

impl<'a> Block<'a> {
    pub fn of(node: &'a Node) -> Result<Self, FileError> {
        // JSON has no comments, so people use these keys for them.
        let counts = |entry: &&Node| !matches!(entry.value, Value::Null) && !entry.key.starts_with(['/', '#', '$']);
        Ok(Self { line: node.line, entries: node.entries()?.iter().filter(counts).collect() })
    }

    pub fn joined(blocks: Vec<Self>) -> Self {
        let line = blocks.first().map_or(0, |block| block.line);
        Self { line, entries: blocks.into_iter().flat_map(|block| block.entries).collect() }
    }

    pub fn allow(&self, known: &[&str]) -> Result<(), FileError> {
        let stranger = self.entries.iter().find(|entry| !known.iter().any(|key| same_key(key, &entry.key)));
        stranger.map_or(Ok(()), |entry| Err(entry.unknown(known)))
    }

    pub fn all(&self, key: &str) -> impl Iterator<Item = &'a Node> {
        self.entries.iter().copied().filter(move |entry| same_key(&entry.key, key))
    }

    /// Whether the key is there with anything in it.
    pub fn has(&self, key: &str) -> bool {
        self.all(key).flat_map(Node::items).any(|node| match &node.value {
            Value::Text(text) => !text.trim().is_empty(),
            Value::Table(entries) | Value::List(entries) => !entries.is_empty(),
            Value::Null => false,
        })
    }

    pub fn line_of(&self, key: &str) -> usize {
        self.all(key).next().map_or(self.line, |entry| entry.line)
    }

    /// The blocks under `key`, which may have only the `known` keys.
    pub fn blocks(&self, key: &str, known: &[&str]) -> Result<Vec<Self>, FileError> {
        let block = |node| Self::of(node).and_then(|block| block.allow(known).map(|()| block));
        self.all(key).flat_map(Node::items).map(block).collect()
    }

    /// An empty string counts as absent, as it does in Nomad.
    pub fn scalar(&self, key: &str) -> Result<Option<&'a Node>, FileError> {
        let Some(first) = self.all(key).next() else { return Ok(None) };
        for other in self.all(key) {
            if other.text()? != first.text()? {
                return Err(other.fault(&format!("line {} gives it another value; a file has one volume", first.line)));
            }
        }
        Ok((!first.text()?.trim().is_empty()).then_some(first))
    }

    pub fn needed(&self, key: &str) -> Result<&'a Node, FileError> {
        self.scalar(key)?.ok_or_else(|| FileError::new(self.line_of(key), format!("{key} is missing or empty")))
    }

    pub fn text(&self, key: &str) -> Result<Option<String>, FileError> {
        self.scalar(key)?.map(|node| node.text().map(|text| text.trim().into())).transpose()
    }

    pub fn map(&self, key: &str) -> Result<Map, FileError> {
        let mut map = Map::new();
        self.all(key).flat_map(Node::items).try_for_each(|block| block.add_to(&mut map))?;
        Ok(map)
    }
}
