//! Finds out, without a write, whether the watch is current: for the engine's reads, and to notice a dead watch.

use std::iter;
use std::time::Instant;

use crossbeam_channel::Receiver;

use super::progress::{Position, Stage};
use super::shared::Shared;
use crate::limits;
use crate::model::FromEtcd;
use crate::proto::etcd::RangeRequest;

const DEAD_WATCH: &str = "its watch has stopped delivering";

pub enum Job {
    CatchUp {
        id: u64,
    },
    /// etcd has mentioned that it is at this revision.
    Audit {
        revision: i64,
    },
}

pub fn run(link: &Shared, jobs: &Receiver<Job>) {
    let mut auditor = Auditor::default();
    while let Ok(first) = jobs.recv() {
        // All that were asked before a read begins can share it.
        let (mut ids, mut mentioned) = (Vec::new(), None);
        for job in iter::once(first).chain(jobs.try_iter()) {
            match job {
                Job::CatchUp { id } => ids.push(id),
                Job::Audit { revision } => mentioned = Some(revision),
            }
        }
        if !ids.is_empty() {
            let outcome = catch_up(link);
            ids.into_iter().for_each(|id| (link.sink)(FromEtcd::CaughtUp { id, outcome: outcome.clone() }));
        }
        if let Some(revision) = mentioned {
            auditor.audit(link, revision);
        }
    }
}

fn catch_up(link: &Shared) -> Result<(), String> {
    let deadline = Instant::now() + limits::ETCD_CALL;
    let request = RangeRequest { key: link.keyspace.liveness_probe(), ..Default::default() };
    let (visit, liveness_probe) = loop {
        let visit = link.route.proven(deadline)?;
        match visit.range(&request, link.route.timeout) {
            Ok(answer) => break (visit, answer.kvs.first().map_or(0, |liveness_probe| liveness_probe.mod_revision)),
            Err(error) => {
                link.route.leave(&visit, &error.reason);
                if Instant::now() >= deadline {
                    return Err(format!("a read from etcd at {} failed: {}", visit.address, error.reason));
                }
            }
        }
    };
    match link.progress.reach(liveness_probe, deadline) {
        Stage::Following(position) if position.revision >= liveness_probe => Ok(()),
        Stage::Halted(fault) => Err(fault),
        Stage::Following(_) | Stage::Loading => {
            Err(format!("this node has not caught up with etcd at {}; try again", visit.address))
        }
    }
}

/// A watch says nothing while nothing changes, and nothing once it is dead. This tells the two apart.
#[derive(Default)]
struct Auditor {
    /// A revision at which the watch had missed nothing: what had changed were other people's keys.
    cleared: i64,
    /// Where the watch was when it was last found behind.
    suspect: Option<Position>,
}

impl Auditor {
    fn audit(&mut self, link: &Shared, revision: i64) {
        let suspect = self.suspect.take();
        let Some(position) = link.progress.position() else { return };
        if revision == position.revision || revision == self.cleared {
            return;
        }
        let Ok(visit) = link.route.proven(Instant::now()) else { return };
        match Position::read(&visit, &link.keyspace, None, link.route.timeout) {
            Ok(present) if present.mark == position.mark => self.cleared = present.revision,
            Ok(_) if suspect.as_ref() == Some(&position) => link.route.leave(&visit, DEAD_WATCH),
            Ok(_) => self.suspect = Some(position),
            Err(error) => link.route.leave(&visit, &error.reason),
        }
    }
}
