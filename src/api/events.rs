//! The latest events, kept in a ring that readers take from at their own pace.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::{SystemTime, UNIX_EPOCH};

use parking_lot::Mutex;

use super::socket::Access;
use crate::limits;
use crate::model::{Event, ProblemChange};

#[derive(Default)]
pub struct EventLog(Mutex<Ring>);

#[derive(Default)]
struct Ring {
    entries: VecDeque<Entry>,
    /// The sequence number of the newest entry.
    last: u64,
    /// Each open reader, and how to wake it if it has read everything.
    readers: BTreeMap<(Access, usize), Option<Waker>>,
}

#[derive(Clone, Debug)]
pub struct Entry {
    pub sequence: u64,
    /// Seconds since 1970.
    pub time: i64,
    pub event: Event,
    /// If it is about a problem: what has become of that, and its advice.
    pub problem: Option<(ProblemChange, String)>,
}

impl EventLog {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn push(&self, event: Event, problem: Option<(ProblemChange, String)>) {
        let time = SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs().cast_signed());
        let mut ring = self.0.lock();
        if ring.entries.len() == limits::EVENTS {
            ring.entries.pop_front();
        }
        ring.last += 1;
        let sequence = ring.last;
        ring.entries.push_back(Entry { sequence, time, event, problem });
        let idle: Vec<Waker> = ring.readers.values_mut().filter_map(Option::take).collect();
        // A reader may run inside `wake`, and takes the lock.
        drop(ring);
        idle.into_iter().for_each(Waker::wake);
    }

    /// `None` if there are too many readers already. Each socket has its own places for them.
    pub fn read(self: &Arc<Self>, access: Access, after: u64, follow: bool) -> Option<Reader> {
        let mut ring = self.0.lock();
        let id = (0..limits::EVENT_READERS).map(|place| (access, place)).find(|id| !ring.readers.contains_key(id))?;
        ring.readers.insert(id, None);
        // A number from the future was given out before a restart, so all that is here is news.
        let after = if after > ring.last { 0 } else { after };
        Some(Reader { log: self.clone(), id, after, end: if follow { u64::MAX } else { ring.last } })
    }
}

pub struct Reader {
    log: Arc<EventLog>,
    id: (Access, usize),
    after: u64,
    end: u64,
}

impl Reader {
    pub fn has_ended(&self) -> bool {
        self.after >= self.end
    }

    /// The next entry, with the number of entries before it that the ring no longer held.
    pub fn poll_next(&mut self, waker: &Waker) -> Poll<(Entry, u64)> {
        let mut ring = self.log.0.lock();
        let index = ring.entries.partition_point(|entry| entry.sequence <= self.after);
        let Some(entry) = ring.entries.get(index).cloned() else {
            ring.readers.insert(self.id, Some(waker.clone()));
            return Poll::Pending;
        };
        let missed = entry.sequence - self.after - 1;
        self.after = entry.sequence;
        Poll::Ready((entry, missed))
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.log.0.lock().readers.remove(&self.id);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn push(log: &EventLog, count: usize) {
        for _ in 0..count {
            log.push(Event { level: log::Level::Info, kind: "agent", name: "n1".into(), message: "up".into() }, None);
        }
    }

    /// The sequence number and gap of each entry, and whether the reader has ended.
    fn drain(reader: &mut Reader) -> (Vec<(u64, u64)>, bool) {
        let mut seen = Vec::new();
        while !reader.has_ended()
            && let Poll::Ready((entry, missed)) = reader.poll_next(Waker::noop())
        {
            seen.push((entry.sequence, missed));
        }
        (seen, reader.has_ended())
    }

    #[test]
    fn a_slow_reader_is_told_what_it_missed() {
        let log = Arc::new(EventLog::new());
        let mut reader = log.read(Access::Full, 0, true).unwrap();
        push(&log, 2);
        assert_eq!(drain(&mut reader), (vec![(1, 0), (2, 0)], false));
        push(&log, limits::EVENTS + 5);
        let (seen, _) = drain(&mut reader);
        assert_eq!((seen.len(), seen[0], seen[1]), (limits::EVENTS, (8, 5), (9, 0)));
    }

    #[test]
    fn a_reader_that_does_not_follow_ends_with_what_was_there() {
        let log = Arc::new(EventLog::new());
        push(&log, 3);
        let (mut recent, mut from_an_earlier_run) =
            (log.read(Access::Full, 2, false).unwrap(), log.read(Access::Full, 99, false).unwrap());
        push(&log, 1);
        assert_eq!(drain(&mut recent), (vec![(3, 0)], true));
        assert_eq!(drain(&mut from_an_earlier_run).0.len(), 3);
    }

    #[test]
    fn readers_are_limited_until_one_leaves() {
        let log = Arc::new(EventLog::new());
        let mut readers: Vec<_> =
            (0..limits::EVENT_READERS).map(|_| log.read(Access::Full, 0, true).unwrap()).collect();
        assert!(log.read(Access::Full, 0, true).is_none());
        assert!(log.read(Access::ReadOnly, 0, true).is_some());
        readers.remove(3);
        assert!(log.read(Access::Full, 0, true).is_some());
    }
}
