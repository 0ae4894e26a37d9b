//! What the fields of many records share.

/// Parameters, contexts, labels and topology segments. Ordered, so that equal maps are stored and shown alike.
pub type Map = std::collections::BTreeMap<String, String>;

/// Fields that a later release wrote. They go back to disk as they came, since firmware gets rolled back.
pub type Unknown = std::collections::BTreeMap<String, serde_json::Value>;

/// Keeps default values out of records: every byte of a record is written to flash many times.
pub(super) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
