//! Each machine's clock, its watchdog device, and the agent's thread that feeds it.

use std::time::Duration;

use crate::engine::Input;
use crate::limits;
use crate::model::{FromWatchdog, ToWatchdog};
use crate::plan::{Fault, WATCHDOG_TIMEOUT};
use crate::world::{Caller, Due, World};

/// A clock's rate is so many parts in this.
pub const PARTS: u128 = 1000;

pub enum Tick {
    Order(Caller, ToWatchdog),
    /// The thread wakes by itself, unless it has been woken since it planned that.
    Wake(Caller, u64),
    /// The thread has found that it may feed, and now does.
    Write(Caller),
    Expiry(usize),
}

#[derive(Default)]
pub struct Watchdog {
    /// `Some` while it runs.
    expires: Option<Duration>,
    is_open: bool,
    until: Duration,
    wakes: u64,
}

impl World {
    /// The time since this node's agent started, by its machine's clock.
    pub fn agent_time(&self, node: usize) -> Duration {
        let machine = &self.machines[node];
        Duration::from_nanos(((self.now - machine.started).as_nanos() * machine.clock_rate / PARTS) as u64)
    }

    /// How long it really takes until this node's clock has gone on by `span`.
    pub fn real_span(&self, node: usize, span: Duration) -> Duration {
        let nanos = (span.as_nanos() * PARTS).div_ceil(self.machines[node].clock_rate);
        Duration::from_nanos(nanos.min(u128::from(u64::MAX / 2)) as u64)
    }

    pub fn tick(&mut self, tick: Tick) {
        let caller = match tick {
            Tick::Expiry(node) if self.machines[node].watchdog.expires == Some(self.now) => return self.reset(node),
            Tick::Order(caller, _) | Tick::Wake(caller, _) | Tick::Write(caller) if self.is_alive(caller) => caller,
            _ => return,
        };
        if let Some(left) = self.pause_left(caller.node) {
            return self.schedule(left, Due::Watchdog(tick));
        }
        let watchdog = &mut self.machines[caller.node].watchdog;
        match tick {
            Tick::Order(_, ToWatchdog::Disarm) => {
                *watchdog = Watchdog { wakes: watchdog.wakes + 1, ..Watchdog::default() };
                note!(self, caller.node, "the watchdog is disarmed");
                self.post(caller, Duration::from_millis(1), Input::Watchdog(FromWatchdog::Disarmed));
            }
            Tick::Order(_, ToWatchdog::FeedUntil(until)) => {
                watchdog.until = until;
                self.decide_on_feed(caller);
            }
            Tick::Wake(_, wakes) if wakes == watchdog.wakes => self.decide_on_feed(caller),
            Tick::Write(_) => self.feed(caller),
            _ => {}
        }
    }

    fn decide_on_feed(&mut self, caller: Caller) {
        let now = self.agent_time(caller.node);
        let watchdog = &mut self.machines[caller.node].watchdog;
        watchdog.wakes += 1;
        if now >= watchdog.until {
            return;
        }
        let (last, wakes) = (watchdog.until.saturating_sub(limits::WATCHDOG_LAST_FEED), watchdog.wakes);
        if now < last {
            let pause = (WATCHDOG_TIMEOUT / limits::FEEDS_PER_TIMEOUT).min(last - now);
            self.schedule(self.real_span(caller.node, pause), Due::Watchdog(Tick::Wake(caller, wakes)));
        } else if self.strikes(Fault::PauseBeforeCall) {
            // The worst case: the last feed is held up for nearly a timeout, and so is the crash that follows it.
            let held_up = WATCHDOG_TIMEOUT * 7 / 10;
            self.machines[caller.node].paused_until = self.now + held_up;
            return self.schedule(held_up, Due::Watchdog(Tick::Write(caller)));
        }
        self.feed(caller);
    }

    fn feed(&mut self, caller: Caller) {
        if !std::mem::replace(&mut self.machines[caller.node].watchdog.is_open, true) {
            note!(self, caller.node, "the watchdog is armed");
            self.post(caller, Duration::from_millis(1), Input::Watchdog(FromWatchdog::Armed));
        }
        self.restart_countdown(caller.node);
    }

    fn restart_countdown(&mut self, node: usize) {
        let lasts = self.real_span(node, WATCHDOG_TIMEOUT);
        self.machines[node].watchdog.expires = Some(self.now + lasts);
        self.schedule(lasts, Due::Watchdog(Tick::Expiry(node)));
    }

    /// The agent's process has ended. Closing a device feeds it.
    pub fn close_watchdog(&mut self, node: usize) {
        if std::mem::take(&mut self.machines[node].watchdog.is_open) {
            self.restart_countdown(node);
        }
    }

    /// When this node will be reset, unless it is fed.
    pub fn reset_time(&self, node: usize) -> Option<Duration> {
        self.machines[node].watchdog.expires
    }

    fn reset(&mut self, node: usize) {
        note!(self, node, "the watchdog resets the machine");
        self.tally.resets += 1;
        let away = self.dice.span(Duration::from_secs(200));
        self.cut_power(node, away);
    }
}
