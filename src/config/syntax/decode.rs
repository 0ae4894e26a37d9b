//! Undoes what editors do to a text file: byte order marks, UTF-16, and line ends other than LF.

use super::FileError;

/// The text of a file, with the same line numbers.
pub fn decode(bytes: &[u8]) -> Result<String, FileError> {
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => from_utf16(rest, u16::from_le_bytes)?,
        [0xfe, 0xff, rest @ ..] => from_utf16(rest, u16::from_be_bytes)?,
        _ => from_utf8(bytes)?,
    };
    let text = text.trim_start_matches('\u{feff}').trim_end_matches('\u{1a}');
    let text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace('\r', "\n");
    if text.starts_with("```") {
        return Err(FileError::new(1, "this is a Markdown code fence; remove the lines with ```"));
    }
    match text.split('\n').position(|line| line.contains('\0')) {
        Some(index) => Err(FileError::new(index + 1, "a NUL byte: the file is damaged or not text; save it as UTF-8")),
        None => Ok(text),
    }
}

fn from_utf8(bytes: &[u8]) -> Result<String, FileError> {
    String::from_utf8(bytes.to_vec()).map_err(|error| {
        let breaks = bytes.iter().take(error.utf8_error().valid_up_to()).filter(|byte| **byte == b'\n').count();
        FileError::new(breaks + 1, "this line is not UTF-8; save the file with that encoding")
    })
}

fn from_utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String, FileError> {
    let (pairs, odd) = bytes.as_chunks();
    let text = char::decode_utf16(pairs.iter().copied().map(unit)).collect::<Result<_, _>>().ok();
    text.filter(|_| odd.is_empty()).ok_or_else(|| FileError::new(0, "it is damaged UTF-16; save it as UTF-8"))
}
