//! Who waits for a thread, and which tasks are in flight.
//!
//! Queues carry ids only. A step is chosen when a thread is free for it, from the record as it is then.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use crate::model::{ConsumerName, Load, Op, PluginName, RecordId, Task, VolumeId, Work};

/// A set of threads.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lane {
    Plugin(PluginName),
    /// Steps on mounts and paths.
    Host,
    Hooks,
}

/// Whom a task's outcome goes back to.
pub enum InFlight {
    Check(PluginName),
    /// No other call may run on its `sources` meanwhile.
    Step {
        worker: RecordId,
        lane: Lane,
        sources: Vec<VolumeId>,
    },
    Hook {
        consumer: ConsumerName,
        op: Op,
        volumes: Vec<VolumeId>,
    },
    SnapshotHook(ConsumerName, Op),
}

#[derive(Default)]
struct LaneState {
    ready: VecDeque<RecordId>,
    in_flight: usize,
    retries: u64,
}

#[derive(Default)]
pub struct WorkQueue {
    lanes: BTreeMap<Lane, LaneState>,
    /// The lane that each worker waits in. An entry of a lane that disagrees with this is out of date.
    waiting: BTreeMap<RecordId, Lane>,
    in_flight: BTreeMap<u64, InFlight>,
    /// Volumes that a snapshot or clone call is reading.
    locked: BTreeSet<VolumeId>,
    last_task: u64,
}

impl WorkQueue {
    /// Says where a worker waits now, if anywhere. True if it has joined a lane.
    pub fn set_waiting(&mut self, worker: RecordId, lane: Option<Lane>, goes_first: bool) -> bool {
        if self.waiting.get(&worker) == lane.as_ref() {
            return false;
        }
        let Some(lane) = lane else {
            self.waiting.remove(&worker);
            return false;
        };
        self.waiting.insert(worker, lane.clone());
        let ready = &mut self.lanes.entry(lane).or_default().ready;
        if goes_first {
            ready.push_front(worker)
        } else {
            ready.push_back(worker)
        }
        true
    }

    /// The next worker of a lane, if fewer than `threads` of its tasks are in flight.
    pub fn pop(&mut self, lane: &Lane, threads: usize) -> Option<RecordId> {
        let state = self.lanes.get_mut(lane).filter(|state| state.in_flight < threads)?;
        while let Some(worker) = state.ready.pop_front() {
            if self.waiting.get(&worker) == Some(lane) {
                self.waiting.remove(&worker);
                return Some(worker);
            }
        }
        None
    }

    pub fn has_room(&self, lane: &Lane, threads: usize) -> bool {
        self.in_flight(lane) < threads
    }

    pub fn in_flight(&self, lane: &Lane) -> usize {
        self.lanes.get(lane).map_or(0, |state| state.in_flight)
    }

    /// Drops the lanes of the plugins that are no longer configured.
    pub fn retain_plugins(&mut self, is_configured: impl Fn(&PluginName) -> bool) {
        let stays = |lane: &Lane| !matches!(lane, Lane::Plugin(name) if !is_configured(name));
        self.lanes.retain(|lane, _| stays(lane));
        self.waiting.retain(|_, lane| stays(lane));
    }

    pub fn launch(&mut self, in_flight: InFlight, work: Work, is_retry: bool) -> Task {
        if let Some(lane) = lane_of(&in_flight) {
            let state = self.lanes.entry(lane.clone()).or_default();
            state.in_flight += 1;
            state.retries += u64::from(is_retry);
        }
        if let InFlight::Step { sources, .. } = &in_flight {
            self.locked.extend(sources);
        }
        let id = self.task_id();
        self.in_flight.insert(id, in_flight);
        Task { id, work }
    }

    /// `None` for a task that is not the node's.
    pub fn finish(&mut self, task: u64) -> Option<InFlight> {
        let in_flight = self.in_flight.remove(&task)?;
        if let Some(state) = lane_of(&in_flight).and_then(|lane| self.lanes.get_mut(lane)) {
            state.in_flight = state.in_flight.saturating_sub(1);
        }
        if let InFlight::Step { sources, .. } = &in_flight {
            self.locked.retain(|volume| !sources.contains(volume));
        }
        Some(in_flight)
    }

    pub fn is_locked(&self, volume: VolumeId) -> bool {
        self.locked.contains(&volume)
    }

    /// A number that no other task has.
    pub fn task_id(&mut self) -> u64 {
        self.last_task += 1;
        self.last_task
    }

    /// Of these lanes together.
    pub fn load(&self, plugin: Option<PluginName>, lanes: &[Lane]) -> Load {
        let mut load = Load { plugin, ..Load::default() };
        for state in lanes.iter().filter_map(|lane| self.lanes.get(lane)) {
            load.queued += state.ready.len();
            load.in_flight += state.in_flight;
            load.retries += state.retries;
        }
        load
    }
}

fn lane_of(in_flight: &InFlight) -> Option<&Lane> {
    match in_flight {
        InFlight::Check(_) => None,
        InFlight::Step { lane, .. } => Some(lane),
        InFlight::Hook { .. } | InFlight::SnapshotHook(..) => Some(&Lane::Hooks),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn id(text: &str) -> RecordId {
        text.parse().unwrap()
    }

    #[test]
    fn a_worker_waits_in_one_lane_and_one_under_way_goes_first() {
        let (mut queue, san) = (WorkQueue::default(), Lane::Plugin("san".parse().unwrap()));
        for (worker, goes_first) in [("1", false), ("2", false), ("3", true)] {
            assert!(queue.set_waiting(id(worker), Some(Lane::Host), goes_first));
        }
        queue.set_waiting(id("1"), Some(san.clone()), false);
        assert_eq!([(); 3].map(|()| queue.pop(&Lane::Host, 1)), [Some(id("3")), Some(id("2")), None]);
        assert_eq!(queue.pop(&san, 1), Some(id("1")));
    }

    #[test]
    fn a_task_holds_its_thread_and_its_sources_until_it_has_finished() {
        let (mut queue, source) = (WorkQueue::default(), "9".parse().unwrap());
        let in_flight = InFlight::Step { worker: id("1"), lane: Lane::Host, sources: vec![source] };
        let task = queue.launch(in_flight, Work::Probe("san".parse().unwrap()), false);
        queue.set_waiting(id("2"), Some(Lane::Host), false);
        assert_eq!((queue.pop(&Lane::Host, 1), queue.is_locked(source)), (None, true));
        queue.finish(task.id);
        assert_eq!((queue.pop(&Lane::Host, 1), queue.is_locked(source)), (Some(id("2")), false));
    }
}
