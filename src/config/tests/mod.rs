//! The config and manifests, from the text that a user writes.

mod files;
mod native;
mod nomad;
mod properties;
mod settings;

use super::{ManifestFile, Parsed, parse_manifests};

fn parse_all(files: &[(&str, &str)]) -> Result<Parsed, String> {
    let file = |(name, text): &(&str, &str)| ManifestFile { name: name.to_string(), bytes: text.as_bytes().into() };
    parse_manifests(&files.iter().map(file).collect::<Vec<_>>()).map_err(|invalid| invalid.0)
}

#[track_caller]
fn assert_refused<T>(outcome: Result<T, String>, place: &str, cause: &str) {
    let message = outcome.err().unwrap_or_else(|| panic!("accepted; expected {place} {cause}"));
    assert!(message.starts_with(place) && message.contains(cause), "expected {place} {cause}, got: {message}");
    assert!(!message.contains("hunter"), "a secret is shown: {message}");
}

/// One text as editors on three systems save it.
fn savings(text: &str) -> Vec<Vec<u8>> {
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    vec![
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        windows.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        windows.into(),
        text.replace('\n', "\r").into(),
        text.trim_end().into(),
    ]
}
