//! One consumer's bind of one volume, and how far it has come.

use super::consumer::Stance;
use crate::model::{Bind, Claim, Effect, Intent, Process, Tenure, Trouble};

/// What should become of a holder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Aim {
    /// Mounted.
    Up,
    /// Left as it is: the consumer is asked to let go, or the assignments are not known yet.
    Stay,
    /// Not mounted, but still covered: the claim stands while the volume is down.
    Down,
    /// No trace left.
    Gone,
}

pub struct Holder {
    pub bind: Bind,
    pub aim: Aim,
    /// It is in the footprint, so steps may be taken for it.
    pub recorded: bool,
    pub bound: Effect,
    /// An `umount` is in flight, so the bind cannot be relied on even if its claim has been revived.
    pub unbinding: bool,
    pub covered: Effect,
    /// It was mounted, and its mount has died or vanished.
    pub lost: Option<Box<Trouble>>,
    /// The lost mount is to be taken down and made again.
    pub repair: bool,
    /// What `lost` was, for as long as the request for the repair is not durable.
    pub lost_until_stored: Option<Box<Trouble>>,
    pub intent: Option<Intent>,
    pub forced: bool,
    pub rank: u32,
    pub command: Option<Box<Command>>,
}

/// The process that an `exec` claim lasts for.
pub struct Command {
    pub process: Process,
    pub ended: bool,
    pub terminated: bool,
}

impl Holder {
    pub fn new(bind: Bind) -> Self {
        Self {
            bind,
            aim: Aim::Stay,
            recorded: false,
            bound: Effect::None,
            unbinding: false,
            covered: Effect::None,
            lost: None,
            repair: false,
            lost_until_stored: None,
            intent: None,
            forced: false,
            rank: 0,
            command: None,
        }
    }

    /// Whether it is the bind that this claim asks for. A stable path stays what it was, whatever the config says now.
    pub fn serves(&self, claim: &Claim) -> bool {
        self.bind.read_only == claim.want.read_only
            && self.bind.covered.then_some(&self.bind.path) == claim.want.at.as_ref()
    }

    /// `may_be_up` is whether the volume may be up on this node at all.
    pub fn follow(&mut self, claim: Option<&Claim>, may_be_up: bool, halting: bool, boot: &str) {
        self.intent = claim.map(|claim| claim.intent);
        if let Some(claim) = claim {
            (self.forced, self.rank) = (claim.forced, claim.rank);
            match &claim.tenure {
                Tenure::Process(process) if self.command.as_ref().is_some_and(|it| it.process == *process) => {}
                Tenure::Process(process) => {
                    let ended = process.boot != boot;
                    self.command = Some(Box::new(Command { process: process.clone(), ended, terminated: false }));
                }
                _ => self.command = None,
            }
        }
        let has_ended = self.command.as_ref().is_some_and(|command| command.ended);
        self.aim = match self.intent {
            None | Some(Intent::Release) => Aim::Gone,
            // A command that still runs at a shutdown is asked to end, not robbed of its volume.
            _ if halting && self.is_running_command() => Aim::Stay,
            _ if !may_be_up => Aim::Down,
            Some(Intent::Hold) if !has_ended => Aim::Up,
            _ => Aim::Stay,
        };
    }

    pub fn is_running_command(&self) -> bool {
        self.command.as_ref().is_some_and(|command| !command.ended)
    }

    /// Whether the consumer may have been given the path. That holds even if the mount has died since.
    pub fn is_bound(&self) -> bool {
        self.bound == Effect::Done
    }

    pub fn is_mounted(&self) -> bool {
        self.is_bound() && self.lost.is_none() && !self.repair && !self.unbinding
    }

    pub fn must_unbind(&self) -> bool {
        self.bound != Effect::None && (matches!(self.aim, Aim::Down | Aim::Gone) || self.repair)
    }

    /// Whether its target must stay, or come.
    pub fn needs_target(&self) -> bool {
        self.aim == Aim::Up || self.bound != Effect::None
    }

    pub fn is_spent(&self) -> bool {
        self.aim == Aim::Gone && self.bound == Effect::None && self.covered == Effect::None
    }

    /// What it asks of the consumer's hook. `None` if it no longer counts among the consumer's volumes.
    pub fn stance(&self) -> Option<Stance> {
        Some(match self.aim {
            _ if self.is_bound() && self.must_unbind() => Stance::Leaving,
            Aim::Gone => return None,
            _ if self.is_bound() && self.intent == Some(Intent::Evict) => Stance::Evicted,
            Aim::Up if self.is_mounted() => Stance::Up,
            _ => Stance::Coming,
        })
    }
}
