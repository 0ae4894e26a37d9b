//! What a node tells the manager about one volume or snapshot. Each report replaces the one before.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::{
    AttachmentDoubt, Concern, ConsumerFailure, Effect, Id, NodeName, Op, OpId, PauseProgress, RecordId, Reply,
    RetryStatus, Serial, is_default,
};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ClaimProgress {
    Pending,
    Mounted,
    /// A step that it needs was refused for good, or its mount has died.
    Failed(Box<RetryStatus>),
    /// Its consumer has stopped, and it can be released.
    LetGo,
    /// Its bind is gone, and so is a target that served it alone.
    Released,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClaimReport {
    pub serial: Serial,
    pub progress: ClaimProgress,
    pub path: Option<PathBuf>,
    /// It is mounted, and its consumer's start hook has yet to succeed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub starting: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub failure: Option<Box<ConsumerFailure>>,
}

/// In the order of their serials, whatever order they came in.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Box<[ClaimReport]>")]
pub struct ClaimReports(Box<[ClaimReport]>);

impl From<Box<[ClaimReport]>> for ClaimReports {
    fn from(mut claims: Box<[ClaimReport]>) -> Self {
        claims.sort_unstable_by_key(|claim| claim.serial);
        Self(claims)
    }
}

impl ClaimReports {
    pub fn iter(&self) -> impl Iterator<Item = &ClaimReport> {
        self.0.iter()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OpProgress {
    /// The sender makes no further call, unless the reply is a snapshot that is not ready yet.
    Done(Reply),
    /// Refused for good. The sender tries again only after something has changed.
    Refused(RetryStatus),
    /// The sender has seen the withdrawal, and has no call in flight.
    Stopped,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OpReport {
    #[serde(rename = "order")]
    pub controller_op: OpId,
    pub progress: OpProgress,
    /// Of all tries together.
    pub effect: Effect,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    pub node: NodeName,
    pub subject: RecordId,
    pub session: Id,
    /// The record's count of retries, as last seen. Failures from before a retry are old news.
    pub retries: u32,
    pub claims: ClaimReports,
    #[serde(rename = "orders")]
    pub controller_ops: Vec<OpReport>,
    /// The serial of the attachment whose node half is wholly undone.
    pub torn_down: Option<Serial>,
    /// The serial of the node expansion that is done here.
    pub expanded: Option<Serial>,
    pub expansion_refused: Option<Box<RetryStatus>>,
    #[serde(rename = "trouble")]
    pub retry_status: Option<Box<RetryStatus>>,
    /// It is mounted here with settings that it no longer has.
    #[serde(default, skip_serializing_if = "is_default")]
    pub remount_owed: bool,
    /// The step in flight.
    pub step: Option<Op>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub concerns: Vec<Concern>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub doubt: Option<AttachmentDoubt>,
    /// Of a snapshot: how far the node is with the pause that has this serial.
    #[serde(default, skip_serializing_if = "is_default")]
    pub pause: Option<(Serial, PauseProgress)>,
    /// Of a volume, in a cluster: a consumer that writes it here has a snapshot hook, or is not known to lack one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub has_snapshot_hook: bool,
}

impl Report {
    pub fn claim(&self, serial: Serial) -> Option<&ClaimReport> {
        let claims = &self.claims.0;
        claims.get(claims.binary_search_by_key(&serial, |claim| claim.serial).ok()?)
    }

    pub fn controller_op(&self, controller_op: OpId) -> Option<&OpReport> {
        self.controller_ops.iter().find(|report| report.controller_op == controller_op)
    }

    /// Whether the two differ by no more than a retry, which is not worth a write.
    pub fn is_like(&self, other: &Self) -> bool {
        let same_status = match (&self.retry_status, &other.retry_status) {
            (Some(ours), Some(theirs)) => ours.is_like(theirs),
            (ours, theirs) => ours == theirs,
        };
        let same_concerns = self.concerns.len() == other.concerns.len()
            && self.concerns.iter().zip(&other.concerns).all(|(ours, theirs)| ours.is_like(theirs));
        same_status
            && self.remount_owed == other.remount_owed
            && same_concerns
            && self.doubt == other.doubt
            && (&self.pause, self.has_snapshot_hook) == (&other.pause, other.has_snapshot_hook)
            && (self.session, self.retries, self.torn_down) == (other.session, other.retries, other.torn_down)
            && (self.expanded, &self.expansion_refused) == (other.expanded, &other.expansion_refused)
            && (&self.claims, &self.controller_ops) == (&other.claims, &other.controller_ops)
    }
}
