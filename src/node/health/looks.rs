//! Which looks wait for a thread, and which are out. They have lanes of their own, so none can delay a step.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use crate::limits;
use crate::model::{ConsumerName, PluginName, VolumeId};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Look {
    Volume(VolumeId, Source),
    /// GetCapacity.
    Capacity(PluginName),
    /// The disk under a pool of the built-in plugin.
    PoolDisk(PluginName),
    FindChecks,
    Check(ConsumerName),
}

/// Who is asked about a volume.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    Kernel,
    /// NodeGetVolumeStats.
    Node,
    /// ControllerGetVolume.
    Controller,
}

/// A plugin that hangs must not keep the kernel from being asked, nor its mounts another plugin's from being looked at.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum LookLane {
    Kernel(PluginName),
    Plugin(PluginName),
    Hooks,
}

#[derive(Default)]
pub struct Looks {
    waiting: BTreeMap<LookLane, VecDeque<Look>>,
    out: BTreeMap<u64, Out>,
    /// Those that wait or are out. No second one is begun beside any of them.
    open: BTreeSet<Look>,
}

struct Out {
    /// `None` once its outcome no longer matters.
    look: Option<Look>,
    lane: LookLane,
    sent: Duration,
    is_overdue: bool,
}

impl Looks {
    pub fn add(&mut self, lane: LookLane, look: Look) {
        if self.open.insert(look.clone()) {
            self.waiting.entry(lane).or_default().push_back(look);
        }
    }

    /// The next look that may begin. `most` gives the number that a lane may have out.
    pub fn pop(&mut self, now: Duration, most: impl Fn(&LookLane) -> usize) -> Option<(LookLane, Look)> {
        let has_room = |lane: &&LookLane| {
            let out = || self.out.values().filter(|out| out.lane == **lane);
            out().count() < most(lane) && out().filter(|out| now < out.slow_from()).count() < limits::LOOKS
        };
        let lane = self.waiting.keys().find(has_room)?.clone();
        let queue = self.waiting.get_mut(&lane)?;
        let look = queue.pop_front()?;
        if queue.is_empty() {
            self.waiting.remove(&lane);
        }
        self.open.remove(&look);
        Some((lane, look))
    }

    pub fn begin(&mut self, task: u64, lane: LookLane, look: Look, now: Duration) {
        self.open.insert(look.clone());
        self.out.insert(task, Out { look: Some(look), lane, sent: now, is_overdue: false });
    }

    /// `None` for another's task, and for a look that was disowned.
    pub fn finish(&mut self, task: u64) -> Option<Look> {
        let look = self.out.remove(&task)?.look?;
        self.open.remove(&look);
        Some(look)
    }

    /// Whatever comes of the looks that are out at this volume says nothing of how it is now.
    pub fn disown(&mut self, volume: VolumeId, sources: &[Source]) {
        let is_meant =
            |look: &mut Look| matches!(look, Look::Volume(id, source) if *id == volume && sources.contains(source));
        for look in self.out.values_mut().filter_map(|out| out.look.take_if(is_meant)) {
            self.open.remove(&look);
        }
    }

    /// The looks that have just been out for `patience`.
    pub fn take_overdue(&mut self, now: Duration, patience: Duration) -> Vec<Look> {
        let mut overdue = Vec::new();
        for out in self.out.values_mut().filter(|out| !out.is_overdue && out.sent.saturating_add(patience) <= now) {
            out.is_overdue = true;
            overdue.extend(out.look.clone());
        }
        overdue
    }

    pub fn next_deadline(&self, now: Duration, patience: Duration) -> Option<Duration> {
        let next = |out: &Out| match out.slow_from() {
            slow if now < slow && self.waiting.contains_key(&out.lane) => Some(slow),
            _ => (!out.is_overdue).then(|| out.sent.saturating_add(patience)),
        };
        self.out.values().filter_map(next).min()
    }
}

impl Out {
    fn slow_from(&self) -> Duration {
        self.sent.saturating_add(limits::SLOW_LOOK)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PATIENCE: Duration = Duration::from_secs(3);

    fn look(number: usize) -> Look {
        Look::Volume(number.to_string().parse().unwrap(), Source::Kernel)
    }

    /// Begins all that may begin, as tasks from `first` on, and counts them.
    fn begin_all(looks: &mut Looks, first: u64, now: Duration) -> usize {
        let mut count = 0;
        while let Some((lane, look)) = looks.pop(now, |_| limits::LOOKS_OUT) {
            looks.begin(first + count as u64, lane, look, now);
            count += 1;
        }
        count
    }

    #[test]
    fn looks_that_hang_give_way_to_the_others_and_are_overdue_once() {
        let mut looks = Looks::default();
        (0..=limits::LOOKS).for_each(|number| looks.add(LookLane::Hooks, look(number)));
        assert_eq!(begin_all(&mut looks, 0, Duration::ZERO), limits::LOOKS);
        assert_eq!(looks.next_deadline(Duration::ZERO, PATIENCE), Some(limits::SLOW_LOOK));
        assert_eq!(begin_all(&mut looks, 100, limits::SLOW_LOOK), 1);
        assert_eq!(looks.take_overdue(PATIENCE, PATIENCE).len(), limits::LOOKS);
        assert_eq!(looks.take_overdue(PATIENCE, PATIENCE), []);
    }

    #[test]
    fn a_look_that_is_out_is_not_repeated_until_it_returns_or_is_disowned() {
        let mut looks = Looks::default();
        for expected in [1, 0] {
            looks.add(LookLane::Hooks, look(7));
            assert_eq!(begin_all(&mut looks, 0, Duration::ZERO), expected);
        }
        looks.disown("7".parse().unwrap(), &[Source::Kernel]);
        looks.add(LookLane::Hooks, look(7));
        assert_eq!(begin_all(&mut looks, 1, Duration::ZERO), 1);
        assert_eq!((looks.finish(0), looks.finish(1)), (None, Some(look(7))));
    }
}
