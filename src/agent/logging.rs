//! Log lines for the journal or a serial console. A thread of their own writes them, so that a slow, blocked or
//! closed stderr costs lines and never stops the engine.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Instant, SystemTime, UNIX_EPOCH};

use crossbeam_channel::{Receiver, Sender, bounded, unbounded};
use log::{Level, LevelFilter};

use crate::csi::Scrubber;
use crate::limits::{LOG_DISTINCT_LINES, LOG_FLUSH_WAIT, LOG_LINE_BYTES, LOG_QUEUE, LOG_REPEATS, LOG_WINDOW};
use crate::model::{clip, format_timestamp, printable};

type Line = (Level, String);

enum Entry {
    Line(Line),
    Flush {
        /// Dropped once all that came before it is written.
        _done: Sender<()>,
    },
}

/// The way to the writing thread.
#[derive(Clone)]
pub struct Log {
    queue: Sender<Entry>,
    dropped: Arc<AtomicU64>,
}

impl Log {
    /// Installs the logger, at the level that `BERTH_LOG` gives.
    pub fn start() -> Result<Self, String> {
        let (queue, entries) = unbounded();
        let log = Self { queue, dropped: Arc::default() };
        let (dropped, journal) = (log.dropped.clone(), stderr_is_journal());
        super::spawn("log", move || write_all(&entries, &dropped, journal))?;

        let filters = std::env::var("BERTH_LOG").unwrap_or_default();
        let (mut builder, sink) = (env_logger::Builder::new(), log.clone());
        builder.filter_level(LevelFilter::Info).parse_filters(&filters.replace(' ', ""));
        builder.format(move |_, record| {
            let text = Scrubber::current().sentence(&record.args().to_string());
            sink.push((record.level(), clip(&printable(&text), LOG_LINE_BYTES)));
            Ok(())
        });
        // env_logger only filters. Even its empty writes would wait for the lock on stderr.
        builder.target(env_logger::Target::Pipe(Box::new(io::sink())));
        builder.try_init().map_err(|error| format!("cannot start logging: {error}"))?;
        // gRPC would write to stderr itself, at each failed TLS handshake. It takes its own level from ours, once.
        let level = log::max_level();
        log::set_max_level(LevelFilter::Error);
        grpcio::redirect_log();
        log::set_max_level(level);
        Ok(log)
    }

    fn push(&self, line: Line) {
        if self.queue.len() >= LOG_QUEUE || self.queue.send(Entry::Line(line)).is_err() {
            self.dropped.fetch_add(1, Ordering::Relaxed);
        }
    }

    /// Waits a short while for what was logged to be written.
    pub fn flush(&self) {
        let (done, written) = bounded(0);
        let _ = self.queue.send(Entry::Flush { _done: done });
        let _ = written.recv_timeout(LOG_FLUSH_WAIT);
    }
}

fn write_all(entries: &Receiver<Entry>, dropped: &AtomicU64, journal: bool) {
    let write = |line: Line| drop(io::stderr().write_all(render(&line, journal, SystemTime::now()).as_bytes()));
    let mut repeats = Repeats::default();
    loop {
        let entry = match repeats.due() {
            Some(deadline) => entries.recv_deadline(deadline).ok(),
            None => Some(if let Ok(entry) = entries.recv() { entry } else { return }),
        };
        let now = Instant::now();
        if repeats.is_spent(now) || !matches!(entry, Some(Entry::Line(_))) {
            repeats.summarise().for_each(write);
        }
        if let Some(Entry::Line(line)) = entry
            && repeats.admit(&line, now)
        {
            write(line);
        }
        if let count @ 1.. = if entries.is_empty() { dropped.swap(0, Ordering::Relaxed) } else { 0 } {
            write((Level::Warn, format!("{count} log lines were dropped, because stderr did not keep up")));
        }
    }
}

/// systemd passes the journal's device and inode, and the variable may outlive a redirection.
fn stderr_is_journal() -> bool {
    let (Ok(stream), Ok(stderr)) = (std::env::var("JOURNAL_STREAM"), rustix::fs::fstat(io::stderr())) else {
        return false;
    };
    stream == format!("{}:{}", stderr.st_dev, stderr.st_ino)
}

fn render((level, text): &Line, journal: bool, time: SystemTime) -> String {
    if journal {
        let priority = match level {
            Level::Error => libc::LOG_ERR,
            Level::Warn => libc::LOG_WARNING,
            Level::Info => libc::LOG_INFO,
            Level::Debug | Level::Trace => libc::LOG_DEBUG,
        };
        return format!("<{priority}>{text}\n");
    }
    let seconds = time.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs().cast_signed());
    format!("{} {level:<5} {text}\n", format_timestamp(seconds))
}

/// Counts equal lines within a window of time, whether or not others come between them.
#[derive(Default)]
struct Repeats {
    ends: Option<Instant>,
    counts: BTreeMap<Line, u64>,
    holds_back: bool,
}

impl Repeats {
    /// Whether the line is to be written now.
    fn admit(&mut self, line: &Line, now: Instant) -> bool {
        self.ends.get_or_insert(now + LOG_WINDOW);
        let count = self.counts.entry(line.clone()).or_default();
        *count += 1;
        self.holds_back |= *count > LOG_REPEATS;
        *count <= LOG_REPEATS
    }

    /// When a summary is owed. Without one, an idle agent is not woken.
    fn due(&self) -> Option<Instant> {
        self.ends.filter(|_| self.holds_back)
    }

    fn is_spent(&self, now: Instant) -> bool {
        self.ends.is_some_and(|ends| ends <= now) || self.counts.len() >= LOG_DISTINCT_LINES
    }

    /// Ends the window, with one line for each that was held back.
    fn summarise(&mut self) -> impl Iterator<Item = Line> + use<> {
        let held = std::mem::take(self).counts.into_iter().filter(|(_, count)| *count > LOG_REPEATS);
        held.map(|((level, text), count)| (level, format!("{text} (repeated {} more times)", count - LOG_REPEATS)))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn the_journal_gets_a_priority_and_a_console_the_time() {
        let (line, time) = ((Level::Warn, "plugin san: waiting".to_owned()), UNIX_EPOCH + Duration::from_secs(61));
        assert_eq!(render(&line, true, time), "<4>plugin san: waiting\n");
        assert_eq!(render(&line, false, time), "1970-01-01T00:01:01Z WARN  plugin san: waiting\n");
    }

    #[test]
    fn lines_that_take_turns_collapse() {
        let (mut repeats, now) = (Repeats::default(), Instant::now());
        let lines = ["a", "b"].map(|text| (Level::Warn, text.to_owned()));
        assert!(repeats.admit(&(Level::Info, "once".into()), now));
        assert_eq!(repeats.due(), None);

        let written = lines.iter().cycle().take(20_000).filter(|line| repeats.admit(line, now)).count();
        assert_eq!((written as u64, repeats.due()), (2 * LOG_REPEATS, Some(now + LOG_WINDOW)));
        assert!(!repeats.is_spent(now) && repeats.is_spent(now + LOG_WINDOW));
        let summary: Vec<_> = repeats.summarise().map(|(_, text)| text).collect();
        assert_eq!(summary, ["a", "b"].map(|text| format!("{text} (repeated {} more times)", 10_000 - LOG_REPEATS)));
        assert!(repeats.admit(&lines[0], now));
    }

    #[test]
    fn a_writer_that_is_stuck_costs_lines_not_memory() {
        let (queue, entries) = unbounded();
        let log = Log { queue, dropped: Arc::default() };
        (0..LOG_QUEUE + 7).for_each(|_| log.push((Level::Info, String::new())));
        assert_eq!((entries.len(), log.dropped.load(Ordering::Relaxed)), (LOG_QUEUE, 7));
    }
}
