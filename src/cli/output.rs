//! Writes to the standard streams, safely for terminals and without panicking on a closed pipe.

use std::cell::Cell;
use std::fmt::Write as _;
use std::io::{self, ErrorKind, IsTerminal, Write};

use serde::Serialize;

use super::{Outcome, Stop};
use crate::api::{Error, Watcher};
use crate::model::{is_unprintable, printable};

/// Results. The caller has made foreign text printable.
pub fn print(text: &str) -> Outcome {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Ok(()) => Ok(()),
        // The reader has all that it wants, as `head` does.
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Err(Stop::Status(0)),
        Err(error) => Err(Error::refused(format!("cannot write the output: {error}")).into()),
    }
}

pub fn lines(text: &str) -> String {
    text.lines().map(|line| printable(line) + "\n").collect()
}

/// Errors and remarks.
pub fn note(text: &str) {
    to_stderr(&lines(text));
}

pub fn to_stderr(text: &str) {
    // There is nowhere left to report a failure.
    let _ = io::stderr().write_all(text.as_bytes());
}

pub fn json(value: &impl Serialize) -> String {
    let mut text = Vec::new();
    // Replies have only text keys and are written to memory, so this cannot fail.
    let _ = serde_json::to_writer_pretty(&mut text, value);
    escape_unprintable(&String::from_utf8_lossy(&text))
}

/// JSON itself only escapes the first 32 controls.
fn escape_unprintable(json: &str) -> String {
    let mut safe = String::with_capacity(json.len());
    for character in json.chars() {
        if character != '\n' && is_unprintable(character) {
            let _ = write!(safe, "\\u{:04x}", u32::from(character));
        } else {
            safe.push(character);
        }
    }
    safe
}

/// The line on a terminal that shows the present step. It is wiped when this is dropped.
pub struct Progress {
    is_shown: bool,
    drawn: Cell<bool>,
}

const WIPE: &str = "\r\x1b[K";

impl Progress {
    pub fn new() -> Self {
        let stderr = io::stderr();
        // SAFETY: these take numbers only. rustix's versions cannot give the group 0, which children of init have.
        let in_foreground = || unsafe { libc::tcgetpgrp(libc::STDERR_FILENO) == libc::getpgrp() };
        let is_shown =
            stderr.is_terminal() && std::env::var_os("TERM").is_none_or(|term| term != "dumb") && in_foreground();
        Self { is_shown, drawn: Cell::new(false) }
    }

    pub fn is_shown(&self) -> bool {
        self.is_shown
    }
}

impl Watcher for Progress {
    fn step(&self, step: &str) {
        if !self.is_shown {
            return;
        }
        // A line that wraps cannot be wiped. Serial consoles report no width.
        let width = rustix::termios::tcgetwinsize(io::stderr()).map_or(0, |size| usize::from(size.ws_col));
        let room = if width == 0 { 79 } else { width - 1 };
        to_stderr(&(WIPE.to_owned() + &printable(step).chars().take(room).collect::<String>()));
        self.drawn.set(true);
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.drawn.get() {
            to_stderr(WIPE);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_is_safe_to_show_and_reads_back_the_same() {
        let hostile = "\x1b[2J\u{9b}2J\u{202e}\x7f\né";
        let shown = json(&hostile);
        assert!(!shown.contains(is_unprintable), "{shown}");
        assert_eq!(serde_json::from_str::<String>(&shown).unwrap(), hostile);
    }
}
