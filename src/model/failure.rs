//! Typed failures, and what each means for the step that met it.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Unknown;
use super::words::words;

words! {
    /// A CSI call, or a step of our own.
    pub enum Op {
        GetPluginInfo = "GetPluginInfo",
        GetPluginCapabilities = "GetPluginCapabilities",
        Probe = "Probe",
        ControllerGetCapabilities = "ControllerGetCapabilities",
        GroupControllerGetCapabilities = "GroupControllerGetCapabilities",
        NodeGetCapabilities = "NodeGetCapabilities",
        NodeGetInfo = "NodeGetInfo",
        CreateVolume = "CreateVolume",
        DeleteVolume = "DeleteVolume",
        Validate = "ValidateVolumeCapabilities",
        Attach = "ControllerPublishVolume",
        Detach = "ControllerUnpublishVolume",
        Expand = "ControllerExpandVolume",
        Modify = "ControllerModifyVolume",
        GetVolume = "ControllerGetVolume",
        ListVolumes = "ListVolumes",
        GetCapacity = "GetCapacity",
        CreateSnapshot = "CreateSnapshot",
        DeleteSnapshot = "DeleteSnapshot",
        GetSnapshot = "GetSnapshot",
        ListSnapshots = "ListSnapshots",
        CreateGroupSnapshot = "CreateVolumeGroupSnapshot",
        DeleteGroupSnapshot = "DeleteVolumeGroupSnapshot",
        GetGroupSnapshot = "GetVolumeGroupSnapshot",
        Stage = "NodeStageVolume",
        Unstage = "NodeUnstageVolume",
        Publish = "NodePublishVolume",
        Unpublish = "NodeUnpublishVolume",
        NodeExpand = "NodeExpandVolume",
        Stats = "NodeGetVolumeStats",
        Cover = "cover",
        Uncover = "uncover",
        Bind = "bind mount",
        Unbind = "umount",
        CheckMount = "mount check",
        CheckProcess = "process check",
        StartHook = "start hook",
        StopHook = "stop hook",
        CheckHook = "check hook",
        BeforeSnapshotHook = "before-snapshot hook",
        AfterSnapshotHook = "after-snapshot hook",
        FindSnapshotHook = "snapshot hook lookup",
        Fence = "fence command",
    }
}

impl Op {
    /// Calls that change nothing, and have a short deadline.
    pub fn is_question(self) -> bool {
        use Op::*;
        matches!(
            self,
            Probe
                | GetPluginInfo
                | GetPluginCapabilities
                | ControllerGetCapabilities
                | NodeGetCapabilities
                | GroupControllerGetCapabilities
                | NodeGetInfo
                | Stats
                | GetVolume
                | GetSnapshot
                | GetGroupSnapshot
                | ListVolumes
                | ListSnapshots
                | GetCapacity
        )
    }

    /// Steps that undo another. They are given up only if the plugin does not have the call.
    pub fn is_teardown(self) -> bool {
        use Op::*;
        matches!(
            self,
            DeleteVolume | DeleteSnapshot | DeleteGroupSnapshot | Detach | Unstage | Unpublish | Unbind | Uncover
        )
    }
}

words! {
    /// gRPC's status codes, in the order of their numbers.
    pub enum Code {
        Ok = "OK",
        Cancelled = "CANCELLED",
        Unknown = "UNKNOWN",
        InvalidArgument = "INVALID_ARGUMENT",
        DeadlineExceeded = "DEADLINE_EXCEEDED",
        NotFound = "NOT_FOUND",
        AlreadyExists = "ALREADY_EXISTS",
        PermissionDenied = "PERMISSION_DENIED",
        ResourceExhausted = "RESOURCE_EXHAUSTED",
        FailedPrecondition = "FAILED_PRECONDITION",
        Aborted = "ABORTED",
        OutOfRange = "OUT_OF_RANGE",
        Unimplemented = "UNIMPLEMENTED",
        Internal = "INTERNAL",
        Unavailable = "UNAVAILABLE",
        DataLoss = "DATA_LOSS",
        Unauthenticated = "UNAUTHENTICATED",
    }
}

words! {
    /// What a plugin may have done about one step.
    #[derive(Default)]
    pub enum Effect {
        /// No call reached it.
        #[default]
        None = "none",
        /// It refused every call. The inverse is still sent, and may be refused too.
        Refused = "refused",
        /// A call's outcome was lost. Only a successful repeat or inverse ends this.
        Unknown = "unknown",
        Done = "done",
    }
}

impl Effect {
    /// Of all tries so far, after one more that had the effect `next`.
    pub fn and_then(self, next: Self) -> Self {
        match (self, next) {
            (Self::Done, _) | (_, Self::Done) => Self::Done,
            (Self::Unknown, _) | (_, Self::Unknown) => Self::Unknown,
            (Self::Refused, _) | (_, Self::Refused) => Self::Refused,
            (Self::None, Self::None) => Self::None,
        }
    }
}

words! {
    /// Where a failure arose.
    pub enum Cause {
        /// The call was sent, and ended with this status.
        Status = "status",
        /// The plugin answered OK, but its reply was hollow or oversized, or the mount table contradicts it.
        BadReply = "bad-reply",
        /// The plugin answered OK, and the answer is no: Validate confirmed nothing, or Probe says not ready.
        Declined = "declined",
        /// Nothing was sent, because the connection that the handshake checked is gone.
        Disconnected = "disconnected",
        /// Nothing was sent. The code is UNAVAILABLE if the fault may pass by itself.
        Local = "local",
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    pub op: Op,
    pub code: Code,
    pub cause: Cause,
    /// One line, of limited length, with secrets and mount flags scrubbed.
    pub message: String,
    #[serde(flatten)]
    pub unknown: Unknown,
}

impl Failure {
    pub fn new(op: Op, code: Code, cause: Cause, message: impl Into<String>) -> Self {
        Self { op, code, cause, message: message.into(), unknown: Unknown::new() }
    }

    /// A call that was not sent, because its [`send_by`](super::PluginCall::send_by) had passed.
    pub fn too_late(op: Op) -> Self {
        Self::new(op, Code::Unavailable, Cause::Local, "it was not sent, because this node's lease may have lapsed")
    }

    /// What the plugin may have done in spite of it.
    pub fn effect(&self) -> Effect {
        use Code::*;
        match (self.cause, self.code) {
            (Cause::Local | Cause::Disconnected, _) => Effect::None,
            (Cause::Declined, _) => Effect::Refused,
            // ABORTED says that another call is at work, which may be an earlier try of this one.
            (Cause::BadReply, _)
            | (_, Ok | Cancelled | Unknown | DeadlineExceeded | Aborted | Internal | Unavailable | DataLoss) => {
                Effect::Unknown
            }
            _ => Effect::Refused,
        }
    }

    pub fn is_unimplemented(&self) -> bool {
        self.cause == Cause::Status && self.code == Code::Unimplemented
    }

    /// Whether the same call would only fail again until someone changes something.
    pub fn is_final(&self) -> bool {
        use Code::*;
        match (self.cause, self.op, self.code) {
            _ if self.is_unimplemented() => true,
            (_, op, _) if op.is_teardown() => false,
            (_, Op::StartHook | Op::StopHook | Op::CheckMount | Op::CheckProcess | Op::Fence, _) => false,
            (Cause::Disconnected | Cause::BadReply, ..) => false,
            (Cause::Local, _, code) => code != Unavailable,
            (Cause::Declined, ..) => true,
            // A user is waiting to learn that an id is wrong, and there is no record yet to keep trying for.
            (_, Op::Validate, NotFound) => true,
            (_, Op::CreateSnapshot | Op::CreateGroupSnapshot, NotFound) => true,
            (_, _, NotFound) => false,
            (_, Op::CreateVolume | Op::Attach, ResourceExhausted) => false,
            (_, Op::Attach | Op::Expand, FailedPrecondition) => false,
            _ => self.effect() == Effect::Refused,
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self.cause {
            Cause::Status => write!(out, "{} failed with {}: {}", self.op, self.code, self.message),
            _ => write!(out, "{} failed: {}", self.op, self.message),
        }
    }
}

/// A step that has failed, and how often.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RetryStatus {
    pub failure: Failure,
    pub attempts: u32,
    /// It is not tried again until something changes.
    pub given_up: bool,
    #[serde(flatten)]
    pub unknown: Unknown,
}

impl RetryStatus {
    /// A first failure that is also the last.
    pub fn at_once(failure: Failure) -> Self {
        Self { failure, attempts: 1, given_up: true, unknown: Unknown::new() }
    }

    /// Whether two retry statuses differ only in their count and wording, as one retry does from the next.
    pub fn is_like(&self, other: &Self) -> bool {
        (self.failure.op, self.given_up) == (other.failure.op, other.given_up)
            && (!self.given_up || self.failure == other.failure)
    }
}

impl fmt::Display for RetryStatus {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self.attempts {
            0 | 1 => write!(out, "{}", self.failure),
            attempts => write!(out, "{} ({attempts} attempts)", self.failure),
        }
    }
}
