//! The stage/publish state machine. The staging path and each target go through it on their own.
//!
//! "Mount" is NodeStageVolume or NodePublishVolume, and "unmount" is NodeUnstageVolume or NodeUnpublishVolume.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MountState {
    /// The path is recorded, and nothing is there.
    Absent,
    /// The plugin has refused every mount. It is still sent the unmount, and may refuse that too.
    Refused,
    /// It may or may not be mounted. A call that fails does not end this.
    Uncertain,
    Mounted,
    /// The plugin says that it is mounted, and the kernel says that it is not. It is unmounted before the next try.
    ReportedOnly,
    /// The plugin has let go. The mount table has yet to agree, and the directory to go.
    Unmounted,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MountEvent {
    MountSucceeded,
    /// A secret was missing, say. The directory may have been made.
    MountNotSent,
    MountRefused,
    /// A timeout, a lost reply, or an error that leaves open what the plugin has done.
    MountOutcomeUnknown,
    /// The plugin may have forgotten the mount, or a bind of it has died.
    Doubted,
    /// The target is no mount, although the plugin answered OK.
    FoundEmpty,
    UnmountSent,
    UnmountSucceeded,
    /// The plugin answered OK to the unmount, and the mount table still has it.
    StillMounted,
    DirRemoved,
    /// The operator has given up on the plugin.
    Abandoned,
}

impl MountState {
    /// `None` if the event cannot happen in this state. An unmount that fails is no event: it is sent again.
    pub fn after(self, event: MountEvent) -> Option<Self> {
        use {MountEvent::*, MountState::*};
        Some(match (self, event) {
            (Absent | Refused | Uncertain, MountSucceeded) => Mounted,
            (Absent | Refused | Uncertain, MountOutcomeUnknown) => Uncertain,
            (Absent | Refused, MountRefused) => Refused,
            (Absent, MountNotSent) => Unmounted,
            (Refused, MountNotSent) => Refused,
            // A later refusal says nothing about the call whose outcome is unknown.
            (Uncertain, MountRefused | MountNotSent) => Uncertain,

            (Mounted, Doubted | UnmountSent) => Uncertain,
            (Mounted, FoundEmpty) => ReportedOnly,

            (Refused | Uncertain | ReportedOnly, UnmountSucceeded) => Unmounted,
            (Refused | Uncertain | ReportedOnly | Mounted, Abandoned) => Unmounted,
            (Unmounted, StillMounted) => Uncertain,
            (Unmounted, DirRemoved) => Absent,
            _ => return None,
        })
    }

    pub fn can_be_mounted(self) -> bool {
        self.after(MountEvent::MountSucceeded).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::MountEvent::*;
    use super::MountState::*;
    use super::*;

    fn after(events: &[MountEvent]) -> Option<MountState> {
        events.iter().try_fold(Absent, |state, event| state.after(*event))
    }

    #[test]
    fn a_whole_life_ends_where_it_began() {
        assert_eq!(after(&[MountSucceeded, UnmountSent, UnmountSucceeded, DirRemoved]), Some(Absent));
    }

    #[test]
    fn only_a_success_ends_an_unknown_outcome() {
        assert_eq!(after(&[MountOutcomeUnknown, MountRefused, MountNotSent]), Some(Uncertain));
        assert_eq!(after(&[MountOutcomeUnknown, DirRemoved]), None);
        assert_eq!(after(&[MountOutcomeUnknown, MountSucceeded]), Some(Mounted));
        assert_eq!(after(&[MountOutcomeUnknown, UnmountSucceeded]), Some(Unmounted));
    }

    #[test]
    fn an_ok_that_the_kernel_contradicts_is_undone_or_repeated() {
        assert!(!after(&[MountSucceeded, FoundEmpty]).unwrap().can_be_mounted());
        assert_eq!(after(&[MountSucceeded, UnmountSent, UnmountSucceeded, StillMounted]), Some(Uncertain));
    }

    #[test]
    fn nothing_is_built_on_a_mount_once_its_unmount_is_on_its_way() {
        assert_eq!(after(&[MountSucceeded, UnmountSent]), Some(Uncertain));
    }
}
