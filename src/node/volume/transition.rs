//! Each move of the two state machines, for the debug log, and so that an impossible one cannot pass in silence.

use std::fmt;

use super::bind::{BindEvent, BindState};
use super::mount_point::{MountEvent, MountState};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transition {
    MountPoint(MountState, MountEvent),
    Bind(BindState, BindEvent),
}

impl Transition {
    pub fn is_possible(self) -> bool {
        match self {
            Self::MountPoint(state, event) => state.after(event).is_some(),
            Self::Bind(state, event) => state.after(event).is_some(),
        }
    }

    /// Every transition that the two machines have.
    #[allow(dead_code, reason = "for the simulator, which must reach each, and for the drawing's test")]
    pub fn all() -> Vec<Self> {
        let mut all = Vec::new();
        {
            use {MountEvent::*, MountState::*};
            let mounts = [MountSucceeded, MountNotSent, MountRefused, MountOutcomeUnknown, Doubted, FoundEmpty];
            let unmounts = [UnmountSent, UnmountSucceeded, StillMounted, DirRemoved, Abandoned];
            for state in [Absent, Refused, Uncertain, Mounted, ReportedOnly, Unmounted] {
                all.extend(mounts.iter().chain(&unmounts).map(|event| Self::MountPoint(state, *event)));
            }
        }
        use {BindEvent::*, BindState::*};
        let binds = [Recorded, BindSucceeded, BindFailed, MountLost, RepairRequested, RepairDropped];
        let unbinds = [UnbindSent, UnbindSucceeded, UnbindFailed, StillInUse];
        for state in [Planned, Unbound, Uncertain, Bound, Unbinding, InUse, Lost, Repairing] {
            all.extend(binds.iter().chain(&unbinds).map(|event| Self::Bind(state, *event)));
        }
        all.retain(|transition| transition.is_possible());
        all
    }
}

/// As a line of the manual's drawing.
impl fmt::Display for Transition {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        fn arrow(from: impl fmt::Debug, to: Option<impl fmt::Debug>, event: impl fmt::Debug) -> String {
            let to = to.map_or("?".into(), |to| format!("{to:?}"));
            format!("{from:?} --> {to}: {event:?}")
        }
        match *self {
            Self::MountPoint(state, event) => write!(out, "mount point {}", arrow(state, state.after(event), event)),
            Self::Bind(state, event) => write!(out, "bind {}", arrow(state, state.after(event), event)),
        }
    }
}

/// The only way in which a state is changed. An impossible event leaves the state as it is.
#[derive(Default)]
pub struct Transitions(Vec<Transition>);

impl Transitions {
    pub fn of_mount_point(&mut self, state: &mut MountState, event: MountEvent) {
        self.note(Transition::MountPoint(*state, event));
        *state = state.after(event).unwrap_or(*state);
    }

    pub fn of_bind(&mut self, state: &mut BindState, event: BindEvent) {
        self.note(Transition::Bind(*state, event));
        *state = state.after(event).unwrap_or(*state);
    }

    fn note(&mut self, transition: Transition) {
        debug_assert!(transition.is_possible(), "impossible transition: {transition}");
        self.0.push(transition);
    }

    pub fn take(&mut self) -> Vec<Transition> {
        std::mem::take(&mut self.0)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn the_manual_draws_every_transition_and_no_other() {
        let manual = include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/docs/state-machine.md"));
        let mut drawn = BTreeSet::new();
        for (machine, drawing) in ["mount point", "bind"].into_iter().zip(manual.split("stateDiagram-v2").skip(1)) {
            let lines = drawing.lines().take_while(|line| *line != "```");
            for (arrow, events) in lines.filter_map(|line| line.trim().split_once(": ")) {
                drawn.extend(events.split(", ").map(|event| format!("{machine} {arrow}: {event}")));
            }
        }
        assert_eq!(drawn, Transition::all().iter().map(Transition::to_string).collect());
    }

    #[test]
    #[should_panic(expected = "impossible transition: mount point Absent --> ?: DirRemoved")]
    fn an_impossible_transition_is_loud() {
        Transitions::default().of_mount_point(&mut MountState::Absent, MountEvent::DirRemoved);
    }
}
