//! The limit on how long a copy may hold a volume's writers.

use std::sync::OnceLock;
use std::thread;
use std::time::{Duration, Instant};

use crossbeam_channel::RecvTimeoutError;

use super::fault::{Result, fault};
use crate::model::format_duration;

pub struct Pause {
    limit: Option<Duration>,
    began: OnceLock<Instant>,
}

impl Pause {
    pub fn new(limit: Option<Duration>) -> Pause {
        Pause { limit, began: OnceLock::new() }
    }

    /// Runs `work`, which holds writers, and calls `thaw` at the limit even if `work` is stuck on a slow disk.
    pub fn during<T>(&self, thaw: &(dyn Fn() + Sync), work: &mut dyn FnMut() -> Result<T>) -> Result<T> {
        let Some(limit) = self.limit else { return work() };
        let deadline = *self.began.get_or_init(Instant::now) + limit;
        let (working, ended) = crossbeam_channel::bounded::<()>(0);
        thread::scope(|scope| {
            let timer = thread::Builder::new()
                .name("local".into())
                .stack_size(crate::limits::WORKER_STACK_BYTES)
                .spawn_scoped(scope, move || {
                    if ended.recv_deadline(deadline) == Err(RecvTimeoutError::Timeout) {
                        thaw();
                    }
                });
            timer.map_err(|error| fault!(UNAVAILABLE, "cannot start the timer for max_pause: {error}"))?;
            let outcome = work();
            drop(working);
            // The thaw makes a copy fail in other ways too, and is the better explanation.
            outcome.or_else(|failed| self.check().and(Err(failed)))
        })
    }

    /// Fails once the time is up.
    pub fn check(&self) -> Result<()> {
        match (self.limit, self.began.get()) {
            (Some(limit), Some(began)) if began.elapsed() >= limit => Err(fault!(
                FAILED_PRECONDITION,
                "the snapshot would hold the volume's writers for longer than its max_pause of {}, and was given up; \
                 allow more, or use a data disk with reflinks, such as XFS",
                format_duration(limit)
            )),
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_that_is_stuck_is_thawed_and_then_fails() {
        let (pause, (thawed, is_thawed)) = (Pause::new(Some(Duration::from_millis(1))), crossbeam_channel::bounded(1));
        let outcome = pause.during::<()>(&|| thawed.send(()).unwrap(), &mut || {
            is_thawed.recv().unwrap();
            Err(fault!(ABORTED, "thawed during the copy"))
        });
        assert!(outcome.unwrap_err().message.contains("max_pause of 1ms"));
    }

    #[test]
    fn work_that_ends_in_time_does_not_wait_for_the_limit() {
        let pause = Pause::new(Some(Duration::from_secs(86_400)));
        assert_eq!(pause.during(&|| panic!("thawed"), &mut || pause.check()), Ok(()));
    }
}
