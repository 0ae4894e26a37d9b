//! Volume capabilities: what a caller asks to do with a volume, and whether its backing allows that.

use super::fault::{Result, fault};
use super::mount_flags::Flags;
use super::params;
use super::record::Backing;
use crate::proto::csi::VolumeCapability;
use crate::proto::csi::volume_capability::access_mode::Mode;

/// What this process may do, most first.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rights {
    Images,
    Binds,
    None,
}

pub const WHY_DIRECTORIES: &str = "without root and loop devices, volumes are plain directories";

pub struct Access {
    pub block: bool,
    fs_type: String,
    mode: Mode,
    pub flags: Flags,
    pub group: Option<u32>,
}

impl Access {
    pub fn parse(capability: &VolumeCapability) -> Result<Access> {
        let mode = capability.access_mode.mode.enum_value_or_default();
        if mode == Mode::UNKNOWN || capability.access_type.is_none() {
            return Err(fault!(
                INVALID_ARGUMENT,
                "a volume capability needs an access mode, and either mount or block"
            ));
        }
        let mount = capability.mount();
        let group = Some(&mount.volume_mount_group).filter(|text| !text.is_empty()).map(|text| {
            params::account(text).ok_or_else(|| fault!(INVALID_ARGUMENT, "the mount group {text:?} is not a number"))
        });
        Ok(Access {
            block: capability.has_block(),
            fs_type: mount.fs_type.trim().to_ascii_lowercase(),
            mode,
            flags: Flags::parse(&mount.mount_flags),
            group: group.transpose()?,
        })
    }

    pub fn parse_all(capabilities: &[VolumeCapability]) -> Result<Vec<Access>> {
        if capabilities.is_empty() {
            return Err(fault!(INVALID_ARGUMENT, "volume_capabilities is required"));
        }
        capabilities.iter().map(Access::parse).collect()
    }

    pub fn read_only(&self) -> bool {
        self.mode == Mode::SINGLE_NODE_READER_ONLY || self.flags.read_only()
    }

    pub fn single_target(&self) -> bool {
        self.mode == Mode::SINGLE_NODE_SINGLE_WRITER
    }

    /// Why a volume with this backing cannot be used so, if it cannot.
    pub fn objection(&self, backing: Backing, rights: Rights) -> Option<String> {
        use Mode::{MULTI_NODE_MULTI_WRITER, MULTI_NODE_READER_ONLY, MULTI_NODE_SINGLE_WRITER};
        if matches!(self.mode, MULTI_NODE_READER_ONLY | MULTI_NODE_SINGLE_WRITER | MULTI_NODE_MULTI_WRITER) {
            return Some(format!(
                "a local volume is on one machine, so {:?} is impossible; use scope single",
                self.mode
            ));
        }
        match backing {
            Backing::Directory => {
                self.beyond_a_directory(rights).map(|what| format!("{WHY_DIRECTORIES}, with no {what}"))
            }
            _ if rights != Rights::Images => Some("the volume is an image, which needs root and loop devices".into()),
            _ if self.block => None,
            Backing::Raw => Some("the volume was made for block access, and is never formatted".into()),
            _ if self.fs_type.is_empty() || self.fs_type == backing.name() => None,
            _ => Some(format!("the volume's filesystem is {}, not {:?}", backing.name(), self.fs_type)),
        }
    }

    fn beyond_a_directory(&self, rights: Rights) -> Option<&'static str> {
        [
            (self.block, "block access"),
            (!self.fs_type.is_empty(), "choice of filesystem"),
            (self.flags.any_option(), "mount flags"),
            (self.read_only() && rights == Rights::None, "read-only access"),
        ]
        .into_iter()
        .find_map(|(asked, what)| asked.then_some(what))
    }
}

pub fn first_objection(accesses: &[Access], backing: Backing, rights: Rights) -> Option<String> {
    accesses.iter().find_map(|access| access.objection(backing, rights))
}

/// The backing of a new volume that allows every one of `accesses`. A copy has the `inherited` one or none.
pub fn choose_backing(accesses: &[Access], inherited: Option<Backing>, rights: Rights) -> Result<Backing> {
    let named = accesses.iter().map(|access| access.fs_type.as_str()).find(|name| !name.is_empty());
    let backing = match (inherited, named) {
        (Some(backing), _) => backing,
        _ if rights != Rights::Images => Backing::Directory,
        _ if !accesses.is_empty() && accesses.iter().all(|access| access.block) => Backing::Raw,
        (_, None | Some("ext4")) => Backing::Ext4,
        (_, Some("xfs")) => Backing::Xfs,
        (_, Some(other)) => {
            return Err(fault!(INVALID_ARGUMENT, "unknown filesystem {other:?}; there are ext4 and xfs"));
        }
    };
    first_objection(accesses, backing, rights).map_or(Ok(backing), |why| Err(fault!(INVALID_ARGUMENT, "{why}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn access(kind: &str, mode: Mode) -> Access {
        let mut capability = VolumeCapability::new();
        capability.access_mode.mut_or_insert_default().mode = mode.into();
        match kind {
            "block" => capability.set_block(Default::default()),
            fs_type => capability.mut_mount().fs_type = fs_type.into(),
        }
        Access::parse(&capability).unwrap()
    }

    fn choose(kinds: &[&str], inherited: Option<Backing>, rights: Rights) -> Option<Backing> {
        let accesses: Vec<Access> = kinds.iter().map(|kind| access(kind, Mode::SINGLE_NODE_WRITER)).collect();
        choose_backing(&accesses, inherited, rights).ok()
    }

    #[test]
    fn the_backing_suits_every_capability() {
        assert_eq!(choose(&[""], None, Rights::Images), Some(Backing::Ext4));
        assert_eq!(choose(&["block"], None, Rights::Images), Some(Backing::Raw));
        assert_eq!(choose(&["block", "", "XFS"], None, Rights::Images), Some(Backing::Xfs));
        assert_eq!(choose(&["ext4", "xfs"], None, Rights::Images), None);
        assert_eq!(choose(&["ntfs"], None, Rights::Images), None);
    }

    #[test]
    fn a_copy_is_never_reformatted() {
        assert_eq!(choose(&[""], Some(Backing::Xfs), Rights::Images), Some(Backing::Xfs));
        assert_eq!(choose(&["ext4"], Some(Backing::Xfs), Rights::Images), None);
        assert_eq!(choose(&[""], Some(Backing::Raw), Rights::Images), None);
    }

    #[test]
    fn what_a_directory_cannot_honour_is_refused() {
        assert_eq!(choose(&[""], None, Rights::None), Some(Backing::Directory));
        assert_eq!(choose(&["block"], None, Rights::Binds), None);
        assert_eq!(choose(&["xfs"], None, Rights::Binds), None);
        let reader = access("", Mode::SINGLE_NODE_READER_ONLY);
        assert_eq!(reader.objection(Backing::Directory, Rights::Binds), None);
        assert!(reader.objection(Backing::Directory, Rights::None).unwrap().contains("read-only"));
    }

    #[test]
    fn no_volume_spans_machines() {
        assert!(access("", Mode::MULTI_NODE_READER_ONLY).objection(Backing::Ext4, Rights::Images).is_some());
        assert!(Access::parse(&VolumeCapability::new()).is_err());
    }
}
