//! Takes secret values and mount flags out of text that a plugin wrote.

use std::fmt::Write;

use zeroize::Zeroizing;

use crate::limits;
use crate::model::{clip, printable};

const MARK: &str = "[redacted]";

#[derive(Default)]
pub struct Scrubber<'a> {
    pub secrets: Vec<&'a str>,
    pub flags: &'a [String],
}

impl Scrubber<'_> {
    /// One short line that is fit for logs, records and terminals.
    pub fn clean(&self, text: &str) -> String {
        // Marking first, and replacing afterwards, leaves nothing of two values that overlap.
        let mut hidden = vec![false; text.len()];
        for value in self.values() {
            for spelling in spellings(value) {
                mark(text, &spelling, &mut hidden);
            }
        }
        let (mut shown, mut hiding) = (String::new(), false);
        for (at, character) in text.char_indices() {
            let was_hiding = std::mem::replace(&mut hiding, hidden.get(at) == Some(&true));
            match (hiding, was_hiding) {
                (false, _) => shown.push(character),
                (true, false) => shown.push_str(MARK),
                (true, true) => {}
            }
        }
        clip(&printable(&shown), limits::MESSAGE_BYTES)
    }

    fn values(&self) -> Vec<&str> {
        let mut values = Vec::new();
        for secret in &self.secrets {
            values.push(secret.trim());
            values.extend(secret.lines().map(str::trim).filter(|line| line.len() >= limits::SCRUB_ANYWHERE_BYTES));
        }
        for flag in self.flags.iter().flat_map(|flag| flag.split(',').chain([flag.as_str()])) {
            values.push(flag.trim());
            // The 3 of `vers=3` is no secret, and would take every other 3 with it.
            let telling = |(key, value): &(&str, &str)| value.len() >= limits::SCRUB_ANYWHERE_BYTES || is_password(key);
            values.extend(flag.split_once('=').filter(telling).map(|(_, value)| value.trim_matches(['"', '\'', ' '])));
        }
        values.retain(|value| !value.is_empty());
        values.sort_unstable();
        values.dedup();
        values
    }
}

fn is_password(key: &str) -> bool {
    ["pass", "secret", "key", "token"].iter().any(|word| key.to_ascii_lowercase().contains(word))
}

/// As it is, as a quoted string has it, and as a URL has it.
fn spellings(value: &str) -> [Zeroizing<String>; 3] {
    let mut in_url = String::with_capacity(3 * value.len());
    for byte in value.bytes() {
        if byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) {
            in_url.push(byte.into());
        } else {
            let _ = write!(in_url, "%{byte:02X}");
        }
    }
    let mut in_quotes = String::with_capacity(2 * value.len());
    for character in value.chars() {
        match character {
            '"' | '\\' | '\n' | '\r' | '\t' => in_quotes.extend(character.escape_default()),
            _ => in_quotes.push(character),
        }
    }
    [value.to_owned(), in_quotes, in_url].map(Zeroizing::new)
}

fn mark(text: &str, value: &str, hidden: &mut [bool]) {
    let in_word = |at: Option<usize>| at.and_then(|at| text.as_bytes().get(at)).is_some_and(u8::is_ascii_alphanumeric);
    for (start, _) in text.match_indices(value) {
        let end = start + value.len();
        if value.len() >= limits::SCRUB_ANYWHERE_BYTES || !(in_word(start.checked_sub(1)) || in_word(Some(end))) {
            hidden.get_mut(start..end).unwrap_or_default().fill(true);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn clean(secrets: &[&str], flags: &[&str], text: &str) -> String {
        let flags: Vec<String> = flags.iter().map(ToString::to_string).collect();
        Scrubber { secrets: secrets.to_vec(), flags: &flags }.clean(text).replace(MARK, "#")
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
        assert_eq!(clean(&["a", ""], &["ro", "vers=3"], text), "error 3 from # program: #,#");
    }

    #[test]
    fn secrets_go_in_each_spelling_and_where_they_overlap() {
        assert_eq!(clean(&["p@ss\"é"], &[], r#"p@ss"é "p@ss\"é" //u:p%40ss%22%C3%A9@h"#), "# \"#\" //u:#@h");
        assert_eq!(clean(&["abcdef", "defghi"], &[], "<abcdefghi>"), "<#>");
        assert_eq!(clean(&["line one\nline two"], &[], "bad key: line two"), "bad key: #");
    }

    #[test]
    fn no_part_of_a_secret_is_left_where_the_text_is_cut() {
        let text = format!("\x1b{}hunter2-hunter2{}", "x".repeat(limits::MESSAGE_BYTES - 16), "y".repeat(99));
        let shown = clean(&["hunter2-hunter2"], &[], &text);
        assert!(shown.len() <= limits::MESSAGE_BYTES && !shown.contains("hun") && !shown.contains('\x1b'), "{shown}");
    }
}
