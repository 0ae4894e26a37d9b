//! Chooses the etcd member that all of the link's threads use, and moves on to the next when it fails.

use std::ops::Deref;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::stream::{AbortHandle, AbortRegistration};
use parking_lot::{Condvar, Mutex};

use super::dial::Dialer;
use super::etcd::EtcdMember;
use super::faults::{Faults, Part};
use crate::limits;
use crate::timer::backoff;

/// One stay with one member.
#[derive(Clone)]
pub struct Visit {
    number: u64,
    member: Arc<EtcdMember>,
}

impl Deref for Visit {
    type Target = EtcdMember;

    fn deref(&self) -> &EtcdMember {
        &self.member
    }
}

pub struct Route {
    /// Never empty.
    addresses: Vec<String>,
    dialer: Dialer,
    /// How long a member may take over a small call before it is left.
    pub timeout: Duration,
    faults: Arc<Faults>,
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    visit: Visit,
    /// The member has answered a read that needs a quorum.
    is_proven: bool,
    not_before: Instant,
    /// Visits that have failed since the last proven one.
    failures: u32,
    /// Why each member was left since then.
    reasons: Vec<Option<String>>,
    /// When failures will have gone on for longer than an election in etcd takes.
    grace_ends: Instant,
    outage: Option<String>,
    watch: Option<AbortHandle>,
    is_closed: bool,
}

impl Route {
    pub fn new(addresses: Vec<String>, dialer: Dialer, lease: Duration, faults: Arc<Faults>) -> Result<Self, String> {
        let first = addresses.first().ok_or("cluster.etcd is empty: name at least one member of etcd")?;
        let state = State {
            visit: Visit { number: 0, member: Arc::new(dialer.dial(first)) },
            is_proven: false,
            not_before: Instant::now(),
            failures: 0,
            reasons: vec![None; addresses.len()],
            grace_ends: Instant::now(),
            outage: None,
            watch: None,
            is_closed: false,
        };
        // A renewal starts with three quarters of the lease left: time to give up on two members and ask a third.
        let timeout = (lease / if addresses.len() == 1 { 2 } else { 5 }).min(limits::ETCD_CALL);
        Ok(Self { addresses, dialer, timeout, faults, state: Mutex::new(state), changed: Condvar::new() })
    }

    /// The member to try, once the pause after the last failure is over. `None` when the link is closed.
    pub fn next(&self) -> Option<Visit> {
        let mut state = self.state.lock();
        while !state.is_closed && Instant::now() < state.not_before {
            let until = state.not_before;
            self.changed.wait_until(&mut state, until);
        }
        (!state.is_closed).then(|| state.visit.clone())
    }

    /// Waits for a member that is known to work, or says why there is none.
    pub fn proven(&self, deadline: Instant) -> Result<Visit, String> {
        let mut state = self.state.lock();
        let is_unsettled = |state: &mut State| !state.is_proven && state.outage.is_none() && !state.is_closed;
        self.changed.wait_while_until(&mut state, is_unsettled, deadline);
        if state.is_closed {
            Err("the agent is stopping".into())
        } else if state.is_proven {
            Ok(state.visit.clone())
        } else {
            Err(state.outage.clone().unwrap_or_else(|| self.describe(&state.reasons)))
        }
    }

    pub fn prove(&self, visit: &Visit) {
        let mut state = self.state.lock();
        if state.visit.number == visit.number {
            (state.is_proven, state.failures, state.outage) = (true, 0, None);
            state.reasons.fill(None);
            self.faults.set(Part::Route, None);
            self.changed.notify_all();
        }
    }

    /// Ends the visit, unless another thread has. The next has a new connection, even if it is to the same member.
    pub fn leave(&self, visit: &Visit, reason: &str) {
        let mut state = self.state.lock();
        if state.visit.number != visit.number || state.is_closed {
            return;
        }
        log::debug!("leaving etcd at {}: {reason}", visit.address);
        let now = Instant::now();
        if state.is_proven {
            state.grace_ends = now + limits::ETCD_GRACE;
        }
        state.is_proven = false;
        state.failures = state.failures.saturating_add(1);
        state.reasons[self.place(visit.number)] = Some(reason.to_owned());
        if state.reasons.iter().all(Option::is_some) && now >= state.grace_ends {
            state.outage = Some(self.describe(&state.reasons));
            self.faults.set(Part::Route, state.outage.clone());
        }
        if let Some(watch) = state.watch.take() {
            watch.abort();
        }

        let number = visit.number + 1;
        let rounds = state.failures / self.addresses.len() as u32;
        state.not_before = now + backoff(rounds, self.timeout.min(limits::ETCD_RETRY), number);
        state.visit = Visit { number, member: Arc::new(self.dialer.dial(&self.addresses[self.place(number)])) };
        self.changed.notify_all();
    }

    /// Ends a watch when the visit ends. Nothing else would, on a connection that has gone silent.
    pub fn tie_watch(&self, visit: &Visit) -> AbortRegistration {
        let (handle, registration) = AbortHandle::new_pair();
        let mut state = self.state.lock();
        if state.visit.number == visit.number && !state.is_closed {
            state.watch = Some(handle);
        } else {
            handle.abort();
        }
        registration
    }

    /// Sleeps until the time has come, the visit has ended or the link is closed.
    pub fn rest(&self, visit: &Visit, until: Instant) {
        let goes_on = |state: &mut State| state.visit.number == visit.number && !state.is_closed;
        self.changed.wait_while_until(&mut self.state.lock(), goes_on, until);
    }

    /// Sleeps until the time has come or the link is closed.
    pub fn sleep_until(&self, until: Instant) {
        self.changed.wait_while_until(&mut self.state.lock(), |state| !state.is_closed, until);
    }

    pub fn addresses(&self) -> &[String] {
        &self.addresses
    }

    /// A connection that is no part of any visit.
    pub fn dial(&self, address: &str) -> EtcdMember {
        self.dialer.dial(address)
    }

    /// Returns the member that was in use.
    pub fn close(&self) -> Visit {
        let mut state = self.state.lock();
        state.is_closed = true;
        if let Some(watch) = state.watch.take() {
            watch.abort();
        }
        self.changed.notify_all();
        state.visit.clone()
    }

    fn place(&self, visit: u64) -> usize {
        (visit % self.addresses.len() as u64) as usize
    }

    fn describe(&self, reasons: &[Option<String>]) -> String {
        let members = self.addresses.iter().zip(reasons);
        let members: Vec<_> = members
            .map(|(address, why)| format!("{address} ({})", why.as_deref().unwrap_or("no answer yet")))
            .collect();
        // A server that rejects a certificate only hangs up.
        let trust = if self.dialer.is_secure() { ", and that it trusts this node's cert_file" } else { "" };
        format!(
            "etcd cannot be used at {}; check that it runs, has a quorum and can be reached{trust}",
            members.join(", ")
        )
    }
}
