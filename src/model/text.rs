//! Makes text from users and plugins safe to show.

/// Controls, line breaks, and the characters that are invisible or turn the direction of what follows.
pub fn is_unprintable(character: char) -> bool {
    character.is_control()
        || matches!(
            character,
            '\u{61c}' | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{206f}' | '\u{feff}'
        )
}

/// One line, in which nothing can move a terminal's cursor or forge a log entry. Applying it twice changes nothing.
pub fn printable(text: &str) -> String {
    let mut line = String::with_capacity(text.len());
    for character in text.chars() {
        if is_unprintable(character) {
            line.extend(character.escape_default());
        } else {
            line.push(character);
        }
    }
    line
}

/// At most `bytes` of `text`, ending in `...` if some was left out.
pub fn clip(text: &str, bytes: usize) -> String {
    if text.len() <= bytes {
        return text.into();
    }
    let mark = if bytes >= 3 { "..." } else { "" };
    let start = (0..=bytes - mark.len()).rev().find_map(|end| text.get(..end));
    [start.unwrap_or_default(), mark].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_would_steer_a_terminal_is_spelled_out() {
        let shown = printable("größe\r\n\x1b[2J\u{9b}\u{202e}\"a\\b\"");
        assert_eq!(shown, r#"größe\r\n\u{1b}[2J\u{9b}\u{202e}"a\b""#);
        assert_eq!(printable(&shown), shown);
    }

    #[test]
    fn clipping_keeps_whole_characters() {
        assert_eq!([8, 7, 6, 3, 2, 0].map(|bytes| clip("éééé", bytes)), ["éééé", "éé...", "é...", "...", "é", ""]);
    }
}
