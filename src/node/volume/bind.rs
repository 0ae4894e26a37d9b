//! The state machine of a claim's bind mount.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BindState {
    /// Its path is not in the mount record yet, so no step may be taken for it.
    Planned,
    Unbound,
    /// It may or may not be there, and no consumer was given it. It is made again, or unmounted.
    Uncertain,
    Bound,
    /// An `umount` is in flight, so the bind cannot be relied on even if its claim has been revived.
    Unbinding,
    /// The bind is gone, but its consumer has the volume in some other way. The claim lasts until it lets go.
    InUse,
    /// Its mount has died, vanished or been hidden. It stays with its consumer until a user asks for a repair.
    Lost,
    /// A lost mount that is to be taken down and made again.
    Repairing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BindEvent {
    Recorded,
    BindSucceeded,
    BindFailed,
    UnbindSent,
    UnbindSucceeded,
    UnbindFailed,
    /// The `umount` succeeded, and the kernel shows that the volume is still held.
    StillInUse,
    MountLost,
    RepairRequested,
    /// The request for the repair could not be stored.
    RepairDropped,
}

impl BindState {
    /// `None` if the event cannot happen in this state.
    pub fn after(self, event: BindEvent) -> Option<Self> {
        use {BindEvent::*, BindState::*};
        Some(match (self, event) {
            (Planned, Recorded) => Unbound,
            (Unbound | Uncertain | InUse, BindSucceeded) => Bound,
            (Unbound | Uncertain | InUse, BindFailed) => Uncertain,

            (Bound, MountLost) => Lost,
            (Lost, RepairRequested) => Repairing,
            (Repairing, RepairDropped) => Lost,

            (Bound, UnbindSent) => Unbinding,
            (Unbinding | Uncertain | InUse | Lost, UnbindSucceeded) => Unbound,
            // A repair does not look for other users, so a release that follows it must still do so.
            (Repairing, UnbindSucceeded) => Uncertain,
            (Unbinding | Uncertain | InUse | Lost | Repairing, StillInUse) => InUse,
            (Unbinding, UnbindFailed) => Bound,
            (Uncertain | InUse | Lost | Repairing, UnbindFailed) => self,
            _ => return None,
        })
    }

    /// Whether the consumer may have been given the path, and so must be stopped before the bind goes.
    pub fn is_with_consumer(self) -> bool {
        matches!(self, Self::Bound | Self::Unbinding | Self::Lost | Self::Repairing)
    }

    /// Whether anything may be left that needs the target.
    pub fn holds_target(self) -> bool {
        !matches!(self, Self::Planned | Self::Unbound)
    }
}

#[cfg(test)]
mod tests {
    use super::BindEvent::*;
    use super::BindState::*;
    use super::*;

    fn after_bind(events: &[BindEvent]) -> Option<BindState> {
        [Recorded, BindSucceeded].iter().chain(events).try_fold(Planned, |state, event| state.after(*event))
    }

    #[test]
    fn nothing_is_bound_before_its_path_is_recorded() {
        assert_eq!(Planned.after(BindSucceeded), None);
    }

    #[test]
    fn a_busy_bind_stays_with_its_consumer() {
        assert_eq!(after_bind(&[UnbindSent, UnbindFailed]), Some(Bound));
    }

    #[test]
    fn a_hidden_user_keeps_the_target_until_it_lets_go() {
        assert!(after_bind(&[UnbindSent, StillInUse, StillInUse]).unwrap().holds_target());
        assert!(!after_bind(&[UnbindSent, StillInUse, UnbindSucceeded]).unwrap().holds_target());
    }

    #[test]
    fn a_lost_mount_is_not_bound_over() {
        assert_eq!(after_bind(&[MountLost, BindSucceeded]), None);
        assert_eq!(after_bind(&[MountLost, RepairRequested, UnbindSucceeded, BindSucceeded]), Some(Bound));
    }
}
