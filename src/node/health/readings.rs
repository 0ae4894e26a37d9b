//! What the latest looks have said of one volume or pool, and what in that is a problem.

use super::looks::Source;
use crate::model::{
    Cause, Code, Concern, Condition, Effect, Failure, Finding, Full, Op, Outcome, PoolConcern, Reply, Usage,
    VolumeHealth,
};

/// What has come of the last look at one source.
#[derive(Default)]
enum Reading {
    #[default]
    Unknown,
    Answered(Option<Condition>),
    Failed(String),
    Hangs(Op),
}

impl Reading {
    /// A plugin that is away is a problem of its own, and one that does not take the question says nothing by that.
    fn of_failure(failure: &Failure) -> Self {
        match (failure.cause, failure.code) {
            (Cause::Disconnected, _) | (_, Code::Aborted | Code::Unimplemented | Code::InvalidArgument) => {
                Self::Unknown
            }
            (_, Code::DeadlineExceeded) => Self::Hangs(failure.op),
            _ => Self::Failed(failure.to_string()),
        }
    }
}

#[derive(Clone, Copy, Default)]
struct Figures {
    bytes: Option<Usage>,
    inodes: Option<Usage>,
}

#[derive(Default)]
pub struct VolumeReadings {
    /// By [`Source`].
    readings: [Reading; 3],
    figures: Figures,
    /// The plugin gives no figures. Where it does, they count: the kernel's may be those of a disk that volumes share.
    kernel_measures: bool,
}

impl VolumeReadings {
    pub fn handle(&mut self, source: Source, outcome: Outcome) {
        let mut figures = Figures::default();
        self.readings[source as usize] = match outcome {
            Ok(Reply::Found(finding)) => match *finding {
                Finding::Usage { bytes, inodes, condition } => {
                    figures = Figures { bytes, inodes };
                    Reading::Answered(condition)
                }
                Finding::Volumes { mut entries, .. } => Reading::Answered(entries.pop().and_then(|it| it.condition)),
                _ => Reading::Unknown,
            },
            Ok(_) => Reading::Unknown,
            Err(failure) if failure.code == Code::Aborted => return,
            Err(failure) => Reading::of_failure(&failure),
        };
        match source {
            Source::Node
                if figures.bytes.is_none() && matches!(self.readings[source as usize], Reading::Answered(_)) =>
            {
                self.let_kernel_measure();
            }
            Source::Node if figures.bytes.is_none() && self.kernel_measures => {}
            Source::Node => {
                self.kernel_measures = false;
                self.figures = figures;
            }
            Source::Kernel if self.kernel_measures => self.figures = figures,
            Source::Kernel | Source::Controller => {}
        }
    }

    pub fn let_kernel_measure(&mut self) {
        self.kernel_measures = true;
    }

    pub fn hangs(&mut self, source: Source) {
        self.readings[source as usize] = Reading::Hangs(match source {
            Source::Kernel => Op::CheckMount,
            Source::Node => Op::Stats,
            Source::Controller => Op::GetVolume,
        });
    }

    pub fn kernel_finds_fault(&self) -> bool {
        matches!(&self.readings[Source::Kernel as usize], Reading::Answered(Some(condition)) if condition.abnormal)
    }

    pub fn concerns(&self, full_percent: u8) -> Vec<Concern> {
        let condition = self.condition().filter(|condition| condition.abnormal);
        let failed_look = self.readings.iter().find_map(|reading| match reading {
            Reading::Failed(why) => Some(Concern::LookFailed(why.clone())),
            Reading::Hangs(op) => Some(Concern::LookHangs(*op)),
            Reading::Unknown | Reading::Answered(_) => None,
        });
        let full = Full::of(self.figures.bytes, self.figures.inodes, full_percent).map(Concern::Full);
        [condition.map(|condition| Concern::Abnormal(condition.message)), failed_look, full]
            .into_iter()
            .flatten()
            .collect()
    }

    pub fn health(&self) -> VolumeHealth {
        VolumeHealth { usage: self.figures.bytes, condition: self.condition() }
    }

    /// Where the sources disagree, the worse is believed.
    fn condition(&self) -> Option<Condition> {
        let answers =
            self.readings.iter().filter_map(|it| if let Reading::Answered(it) = it { Some(it) } else { None });
        answers.clone().next()?;
        let abnormal = answers.clone().flatten().any(|condition| condition.abnormal);
        let believed = answers.flatten().filter(|it| it.abnormal == abnormal && !it.message.is_empty());
        let mut messages: Vec<&str> = believed.map(|condition| condition.message.as_str()).collect();
        messages.dedup();
        Some(Condition { abnormal, message: messages.join("; ") })
    }
}

#[derive(Default)]
pub struct PoolReadings {
    capacity: Reading,
    available: Option<u64>,
    /// Some plugins answer zero until they are told which of their pools is meant.
    zero_means_full: bool,
    disk: Reading,
    figures: Figures,
}

impl PoolReadings {
    /// `takes_params` is whether the plugin's volumes have parameters, which GetCapacity was not given.
    pub fn handle_capacity(&mut self, outcome: Outcome, takes_params: bool) {
        self.available = match outcome.as_ref() {
            Ok(Reply::Found(finding)) => match **finding {
                Finding::Capacity { available, .. } => Some(available),
                _ => None,
            },
            _ => None,
        };
        self.zero_means_full |= self.available.is_some_and(|available| available > 0) || !takes_params;
        self.capacity = match outcome {
            Err(failure) if failure.code == Code::DeadlineExceeded => Reading::Hangs(failure.op),
            Err(failure) if failure.effect() != Effect::Refused && !takes_params => Reading::of_failure(&failure),
            _ => Reading::Unknown,
        };
    }

    pub fn handle_disk(&mut self, outcome: Outcome) {
        self.disk = outcome.as_ref().err().map_or(Reading::Unknown, Reading::of_failure);
        self.figures = Figures::default();
        if let Ok(Reply::Found(finding)) = outcome
            && let Finding::Usage { bytes, inodes, condition } = *finding
        {
            self.disk = Reading::Answered(condition);
            self.figures = Figures { bytes, inodes };
        }
    }

    pub fn capacity_hangs(&mut self) {
        self.capacity = Reading::Hangs(Op::GetCapacity);
    }

    pub fn disk_hangs(&mut self) {
        self.disk = Reading::Hangs(Op::CheckMount);
    }

    pub fn available(&self) -> Option<u64> {
        self.available
    }

    pub fn concern(&self, full_percent: u8) -> Option<PoolConcern> {
        if let Reading::Answered(Some(condition)) = &self.disk {
            return Some(PoolConcern::Broken(condition.message.clone()));
        }
        let failed_look = || {
            [&self.disk, &self.capacity].into_iter().find_map(|reading| match reading {
                Reading::Failed(why) => Some(PoolConcern::LookFailed(why.clone())),
                Reading::Hangs(op) => Some(PoolConcern::LookHangs(*op)),
                Reading::Unknown | Reading::Answered(_) => None,
            })
        };
        let full = Full::of(self.figures.bytes, self.figures.inodes, full_percent).map(PoolConcern::Full);
        let is_exhausted = self.available == Some(0) && self.zero_means_full;
        full.or(is_exhausted.then_some(PoolConcern::Exhausted)).or_else(failed_look)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn says(used: Option<u64>, condition: Option<(bool, &str)>) -> Outcome {
        let bytes = used.map(|used| Usage { total: 100, used, available: 100 - used });
        let condition = condition.map(|(abnormal, message)| Condition { abnormal, message: message.into() });
        Ok(Reply::Found(Box::new(Finding::Usage { bytes, inodes: None, condition })))
    }

    fn fails(code: Code) -> Outcome {
        Err(Failure::new(Op::Stats, code, Cause::Status, "no"))
    }

    #[test]
    fn the_kernel_is_believed_whatever_the_plugin_says() {
        let mut readings = VolumeReadings::default();
        readings.handle(Source::Kernel, says(None, Some((true, "shut down"))));
        readings.handle(Source::Node, says(Some(1), Some((false, "healthy"))));
        assert!(readings.kernel_finds_fault());
        assert_eq!(readings.concerns(90), [Concern::Abnormal("shut down".into())]);
    }

    #[test]
    fn the_kernel_measures_only_where_the_plugin_does_not() {
        let mut readings = VolumeReadings::default();
        for (of_plugin, used) in [(Some(5), 5), (None, 95), (Some(6), 6)] {
            readings.handle(Source::Node, says(of_plugin, None));
            readings.handle(Source::Kernel, says(Some(95), None));
            assert_eq!(readings.health().usage.unwrap().used, used);
        }
        readings.let_kernel_measure();
        readings.handle(Source::Kernel, says(Some(96), None));
        readings.handle(Source::Node, Ok(Reply::Done));
        assert_eq!(readings.health().usage.unwrap().used, 96);
    }

    #[test]
    fn a_look_that_fails_is_a_concern_unless_the_plugin_is_only_busy() {
        let mut readings = VolumeReadings::default();
        readings.handle(Source::Node, fails(Code::Aborted));
        assert_eq!(readings.concerns(90), []);
        readings.handle(Source::Node, fails(Code::DeadlineExceeded));
        assert_eq!(readings.concerns(90), [Concern::LookHangs(Op::Stats)]);
        readings.handle(Source::Node, fails(Code::NotFound));
        assert!(matches!(readings.concerns(90)[..], [Concern::LookFailed(_)]));
    }

    #[test]
    fn no_capacity_is_a_concern_unless_parameters_may_be_what_is_missing() {
        let capacity = |available| {
            Ok(Reply::Found(Box::new(Finding::Capacity { available, largest_volume: None, smallest_volume: None })))
        };
        let mut pool = PoolReadings::default();
        for (available, concern) in [(0, None), (1, None), (0, Some(PoolConcern::Exhausted))] {
            pool.handle_capacity(capacity(available), true);
            assert_eq!(pool.concern(90), concern);
        }
    }
}
