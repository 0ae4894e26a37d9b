//! What the superblock of an ext4 or XFS filesystem says. The offsets are those of `struct ext4_super_block` and
//! `struct xfs_dsb` in Linux.

/// The start of an image, which holds either superblock.
pub type Start = [u8; 2048];

/// A bit in one of the three feature words that both filesystems have.
#[derive(Clone, Copy)]
pub enum Feature {
    Compat(u32),
    RoCompat(u32),
    Incompat(u32),
}

#[derive(Debug, PartialEq)]
pub struct Superblock {
    pub uuid: [u8; 16],
    /// The kernel has met errors, or a resize was cut short.
    pub needs_check: bool,
    pub may_need_replay: bool,
    /// The size of a block group or allocation group, which is the step by which the filesystem grows.
    pub group_bytes: u64,
    compat: u32,
    ro_compat: u32,
    incompat: u32,
}

impl Superblock {
    pub fn ext4(start: &Start) -> Option<Superblock> {
        const MAGIC: [u8; 2] = [0x53, 0xef];
        const STATE_HAS_ERRORS: u8 = 2;
        const INCOMPAT_RECOVER: u32 = 4;
        let block = &start[1024..];
        let word = |offset| u32::from_le_bytes(field(block, offset));
        let block_bytes = 1024u64.checked_shl(word(0x18)).unwrap_or(0);
        (field(block, 0x38) == MAGIC).then(|| Superblock {
            uuid: field(block, 0x68),
            needs_check: block[0x3a] & STATE_HAS_ERRORS != 0,
            may_need_replay: word(0x60) & INCOMPAT_RECOVER != 0,
            group_bytes: block_bytes.saturating_mul(word(0x20).into()),
            compat: word(0x5c),
            incompat: word(0x60),
            ro_compat: word(0x64),
        })
    }

    pub fn xfs(start: &Start) -> Option<Superblock> {
        let word = |offset| u32::from_be_bytes(field(start, offset));
        start.starts_with(b"XFSB").then(|| Superblock {
            uuid: field(start, 32),
            needs_check: false,
            // Only the log itself can tell.
            may_need_replay: true,
            group_bytes: u64::from(word(4)) * u64::from(word(84)),
            compat: word(208),
            ro_compat: word(212),
            incompat: word(216),
        })
    }

    pub fn has(&self, feature: Feature) -> bool {
        match feature {
            Feature::Compat(bit) => self.compat & bit != 0,
            Feature::RoCompat(bit) => self.ro_compat & bit != 0,
            Feature::Incompat(bit) => self.incompat & bit != 0,
        }
    }
}

fn field<const LENGTH: usize>(bytes: &[u8], offset: usize) -> [u8; LENGTH] {
    std::array::from_fn(|index| bytes[offset + index])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn superblocks_are_told_apart() {
        let mut start = [0; 2048];
        assert_eq!(Superblock::ext4(&start), None);
        start[1080..1083].copy_from_slice(&[0x53, 0xef, 1]);
        assert!(!Superblock::ext4(&start).unwrap().needs_check);
        assert_eq!(Superblock::xfs(&start), None);
        start[1082] = 3;
        assert!(Superblock::ext4(&start).unwrap().needs_check);
        start[..4].copy_from_slice(b"XFSB");
        assert!(Superblock::xfs(&start).is_some());
    }

    #[test]
    fn absurd_geometry_does_not_overflow() {
        let mut start = [0xff; 2048];
        start[..4].copy_from_slice(b"XFSB");
        start[1080..1082].copy_from_slice(&[0x53, 0xef]);
        assert_eq!(Superblock::ext4(&start).unwrap().group_bytes, 0);
        assert_eq!(Superblock::xfs(&start).unwrap().group_bytes, u64::from(u32::MAX).pow(2));
    }
}
