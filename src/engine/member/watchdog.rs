//! When the watchdog is armed, fed and disarmed, and what the other nodes may conclude from that.
//!
//! The manual's page on failover has the timing argument that these rules serve.

use std::time::Duration;

use crate::engine::input::Now;
use crate::limits;
use crate::model::{FromWatchdog, ToWatchdog};
use crate::node::WatchdogState;

/// How long after a node's lease has ended it is sure to have stopped, or to have been reset.
///
/// Its last feed is decided while the lease lasts. That feed may be held up, and a crash after it feeds a device once
/// more, by closing it. Each comes within one timeout of the feed before it, or the reset has come first.
pub fn takeover_wait(node_timeout: Duration, timeout: Duration) -> Duration {
    let until_reset = 3 * timeout;
    until_reset + (node_timeout + until_reset) / limits::CLOCK_DRIFT_PARTS + limits::TAKEOVER_MARGIN
}

pub struct Watchdog {
    takeover_wait: Duration,
    device: Device,
    /// The end of the lease that this node's presence hangs on. `None` before the first.
    lease_end: Option<Now>,
    /// Whether others may take over by time. `None` while that is as the last agent left it.
    may_take_over: Option<bool>,
    failure: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Device {
    /// A crash of the last agent may have left it running.
    Unknown,
    Arming {
        until: Now,
    },
    Armed {
        until: Now,
    },
    Disarming,
    Disarmed,
    Failed {
        retry_at: Now,
    },
}

impl Watchdog {
    pub fn new(takeover_wait: Duration) -> Self {
        Self { takeover_wait, device: Device::Unknown, lease_end: None, may_take_over: None, failure: None }
    }

    /// The lease must be the one that this agent's presence was written with.
    pub fn extend(&mut self, lease_end: Now) {
        self.lease_end = Some(lease_end);
    }

    /// What the node may do with the volumes that need a watchdog.
    pub fn state(&self, now: Now) -> WatchdogState {
        match (self.lease_end, self.device) {
            (Some(end), _) if now >= end => WatchdogState::Expiring,
            (_, Device::Armed { .. }) => WatchdogState::Armed,
            _ => WatchdogState::Unarmed,
        }
    }

    /// What others are told to wait. `inherited` is what the last agent told them, if that was in this boot.
    pub fn promise(&self, inherited: Option<Duration>) -> Option<Duration> {
        match self.may_take_over {
            Some(true) => Some(self.takeover_wait),
            Some(false) => None,
            None => inherited.map(|wait| wait.max(self.takeover_wait)),
        }
    }

    pub fn failure(&self) -> Option<&str> {
        self.failure.as_deref()
    }

    /// Whether a disarm is still owed, if it is no longer needed.
    pub fn may_be_running(&self) -> bool {
        self.lease_end.is_some() && !matches!(self.device, Device::Disarmed | Device::Failed { .. })
    }

    /// `is_needed` is whether a volume or a consumer may be at work that others could take over by time.
    pub fn poll(&mut self, is_needed: bool, now: Now) -> Option<ToWatchdog> {
        let lease_end = self.lease_end?;
        let (device, order) = match self.device {
            Device::Disarming => return None,
            Device::Disarmed if !is_needed => return None,
            Device::Failed { retry_at } if now < retry_at => return None,
            // At the start this is also the test that it works, which a standby would otherwise first get in a failover.
            _ if !is_needed => (Device::Disarming, ToWatchdog::Disarm),
            _ if now >= lease_end => return None,
            Device::Arming { until } | Device::Armed { until } if until == lease_end => return None,
            Device::Armed { .. } => (Device::Armed { until: lease_end }, ToWatchdog::FeedUntil(lease_end)),
            _ => (Device::Arming { until: lease_end }, ToWatchdog::FeedUntil(lease_end)),
        };
        self.device = device;
        Some(order)
    }

    pub fn handle(&mut self, event: FromWatchdog, now: Now) {
        self.device = match (event, self.device) {
            (FromWatchdog::Armed, Device::Arming { until }) => Device::Armed { until },
            (FromWatchdog::Disarmed, Device::Disarming) => Device::Disarmed,
            (FromWatchdog::Armed | FromWatchdog::Disarmed, _) => return,
            (FromWatchdog::Failed(reason), _) => {
                self.may_take_over = Some(false);
                self.failure = Some(reason);
                self.device = Device::Failed { retry_at: now.saturating_add(limits::WATCHDOG_RETRY) };
                return;
            }
        };
        // A node that is disarmed keeps the promise too, since it arms before it brings anything up.
        self.may_take_over = Some(true);
        self.failure = None;
    }

    pub fn deadlines(&self) -> impl Iterator<Item = Now> {
        let retry = if let Device::Failed { retry_at } = self.device { Some(retry_at) } else { None };
        retry.into_iter().chain(self.lease_end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn at(seconds: u64) -> Now {
        Duration::from_secs(seconds)
    }

    const WAIT: Duration = at(33);

    fn armed_until(end: Now) -> Watchdog {
        let mut watchdog = Watchdog::new(WAIT);
        watchdog.extend(end);
        assert_eq!(watchdog.poll(true, at(0)), Some(ToWatchdog::FeedUntil(end)));
        assert_eq!((watchdog.state(at(0)), watchdog.promise(None)), (WatchdogState::Unarmed, None));
        watchdog.handle(FromWatchdog::Armed, at(0));
        watchdog
    }

    #[test]
    fn the_defaults_wait_for_three_timeouts_and_a_margin() {
        assert_eq!(takeover_wait(at(10), at(10)), Duration::from_millis(32_250));
    }

    #[test]
    fn it_is_fed_to_the_end_of_each_lease_and_no_further() {
        let mut watchdog = armed_until(at(10));
        assert_eq!((watchdog.state(at(9)), watchdog.poll(true, at(9))), (WatchdogState::Armed, None));
        assert_eq!((watchdog.state(at(10)), watchdog.poll(true, at(10))), (WatchdogState::Expiring, None));
        watchdog.extend(at(22));
        assert_eq!(watchdog.poll(true, at(12)), Some(ToWatchdog::FeedUntil(at(22))));
    }

    #[test]
    fn a_crash_loop_without_a_lease_never_touches_it() {
        let mut watchdog = Watchdog::new(WAIT);
        assert_eq!([true, false].map(|is_needed| watchdog.poll(is_needed, at(5))), [None, None]);
        assert_eq!((watchdog.state(at(500)), watchdog.promise(Some(at(40)))), (WatchdogState::Unarmed, Some(at(40))));
    }

    #[test]
    fn it_is_armed_again_only_after_the_disarm_is_over() {
        let mut watchdog = armed_until(at(10));
        assert_eq!(watchdog.poll(false, at(1)), Some(ToWatchdog::Disarm));
        watchdog.handle(FromWatchdog::Armed, at(1));
        assert_eq!((watchdog.poll(true, at(1)), watchdog.state(at(1))), (None, WatchdogState::Unarmed));
        watchdog.handle(FromWatchdog::Disarmed, at(1));
        assert_eq!(watchdog.promise(None), Some(WAIT));
        assert_eq!(watchdog.poll(true, at(1)), Some(ToWatchdog::FeedUntil(at(10))));
    }

    #[test]
    fn a_failure_takes_the_promise_back_until_it_works_again() {
        let mut watchdog = armed_until(at(10));
        watchdog.handle(FromWatchdog::Failed("gone".into()), at(1));
        assert_eq!((watchdog.promise(Some(WAIT)), watchdog.poll(true, at(1))), (None, None));
        assert!(watchdog.poll(true, at(1) + limits::WATCHDOG_RETRY).is_some());
        watchdog.handle(FromWatchdog::Armed, at(3));
        assert_eq!((watchdog.promise(None), watchdog.failure()), (Some(WAIT), None));
    }
}
