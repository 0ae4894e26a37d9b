//! The values that must not be shown, kept in memory so that text can be scrubbed without a look at a disk.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use zeroize::Zeroizing;

use crate::limits;
use crate::model::SecretName;

/// Values that were replaced, or never had a name. A plugin goes on repeating an old password long after its change.
const UNNAMED_VALUES: usize = 1024;

pub type Value = Zeroizing<String>;

pub struct Remembered {
    /// A secret that is removed stays here until the agent ends, since a plugin may still have it.
    named: BTreeMap<SecretName, Value>,
    /// Oldest first.
    unnamed: VecDeque<Value>,
    /// Made when it is asked for, and dropped at each change.
    sorted: Option<Arc<[Value]>>,
}

impl Remembered {
    pub const fn new() -> Self {
        Self { named: BTreeMap::new(), unnamed: VecDeque::new(), sorted: None }
    }

    pub fn knows(&self, name: &SecretName) -> bool {
        self.named.contains_key(name)
    }

    pub fn add(&mut self, name: &SecretName, value: &str) {
        if self.named.get(name).is_some_and(|known| **known == value) {
            return;
        }
        self.sorted = None;
        if let Some(former) = self.named.insert(name.clone(), value.to_owned().into()) {
            self.add_unnamed(&former);
        }
    }

    pub fn add_unnamed(&mut self, value: &str) {
        if self.unnamed.iter().any(|known| **known == value) {
            return;
        }
        if self.unnamed.len() == UNNAMED_VALUES {
            self.unnamed.pop_front();
        }
        self.unnamed.push_back(value.to_owned().into());
        self.sorted = None;
    }

    /// Each value, and each line of one, once and in order.
    pub fn sorted(&mut self) -> Arc<[Value]> {
        let sort = || {
            let mut parts = Vec::new();
            for value in self.named.values().chain(&self.unnamed) {
                parts.push(value.trim());
                parts.extend(value.lines().map(str::trim).filter(|line| line.len() >= limits::SCRUB_ANYWHERE_BYTES));
            }
            parts.retain(|part| !part.is_empty());
            parts.sort_unstable();
            parts.dedup();
            parts.into_iter().map(|part| part.to_owned().into()).collect()
        };
        self.sorted.get_or_insert_with(sort).clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sorted(remembered: &mut Remembered) -> Vec<String> {
        remembered.sorted().iter().map(|value| value.to_string()).collect()
    }

    #[test]
    fn a_value_is_remembered_whole_and_by_its_lines() {
        let mut remembered = Remembered::new();
        remembered.add(&"key".parse().unwrap(), " line two\n{\nline one\n");
        remembered.add(&"empty".parse().unwrap(), "");
        assert_eq!(sorted(&mut remembered), ["line one", "line two", "line two\n{\nline one"]);
    }

    #[test]
    fn a_secret_that_keeps_changing_pushes_out_only_former_values() {
        let (mut remembered, token) = (Remembered::new(), "token".parse().unwrap());
        remembered.add(&"idle".parse().unwrap(), "kept");
        for number in 0..UNNAMED_VALUES + 2 {
            remembered.add(&token, &format!("{number:05}"));
        }
        let values = sorted(&mut remembered);
        assert_eq!((values.len(), &*values[0], &**values.last().unwrap()), (UNNAMED_VALUES + 2, "00001", "kept"));
    }
}
