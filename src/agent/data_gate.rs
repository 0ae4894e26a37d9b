//! Keeps work from the built-in plugin until its data directory has been compared with the records.
//!
//! The start does that if the directory is there and answers. For one that comes late, each task looks first.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use crossbeam_channel::{Receiver, Sender};

use super::data_dir::{Expected, Stored, Verdict};
use super::inbox::Inbox;
use super::staleness::{Sign, Wording};
use crate::engine::Input;
use crate::model::{Cause, Code, Failure, Task, WorkEvent};

/// A task that may go to the plugin.
pub struct Passed {
    pub task: Task,
    /// The directory, if it was found in step. Otherwise it is absent, which the plugin reports itself.
    pub in_step: Option<(PathBuf, Stored)>,
}

pub struct DataGate {
    expected: Arc<Expected>,
    wording: Wording,
    inbox: Inbox,
    sender: Sender<Passed>,
    pub passed: Receiver<Passed>,
}

impl DataGate {
    pub fn new(expected: Expected, wording: Wording, inbox: Inbox) -> Self {
        let (sender, passed) = crossbeam_channel::unbounded();
        Self { expected: Arc::new(expected), wording, inbox, sender, passed }
    }

    /// Ends in the task's return through `passed`, or in its failure.
    pub fn submit(&self, dir: &Path, task: Task) {
        let (id, op, inbox) = (task.id, task.work.op(), self.inbox.clone());
        let fail = move |reason| {
            let failure = Failure::new(op, Code::Unavailable, Cause::Local, reason);
            inbox.tell(Input::Work(WorkEvent::Finished { task: id, outcome: Err(failure) }));
        };
        let (dir, expected, wording) = (dir.to_owned(), self.expected.clone(), self.wording.clone());
        let (sender, fail_in_thread) = (self.sender.clone(), fail.clone());
        let spawned = super::spawn("data-dir", move || {
            let stored = Stored::read(&dir);
            if let Some(sign) = stored.as_ref().and_then(|stored| Sign::in_data_dir(&dir, stored, &expected)) {
                return fail_in_thread(wording.hold_plugin(&sign));
            }
            let in_step = stored.filter(|stored| expected.judge(stored) == Verdict::InStep).map(|stored| (dir, stored));
            let _unless_the_agent_has_stopped = sender.send(Passed { task, in_step });
        });
        if let Err(reason) = spawned {
            fail(reason);
        }
    }
}
