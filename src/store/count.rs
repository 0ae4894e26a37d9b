//! A count of changes, kept outside the database. Records with a lower count are older than they should be.
//!
//! A count is written after its commit's sync and is not synced itself. So it may lag, but is never ahead.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::files::open_private;
use crate::model::Id;

/// The file holds the count twice, in a sector each, so that a write torn by a power cut leaves one whole.
const SECTOR_BYTES: usize = 512;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Count {
    /// The id in the identity record, which tells one state from another. `None` before that record is stored.
    pub machine: Option<Id>,
    pub changes: u64,
}

impl Count {
    /// `None` if the file is absent or unreadable, or holds no whole count.
    pub fn read(path: &Path) -> Option<Self> {
        // Opening a FIFO would never return.
        path.metadata().ok().filter(|found| found.is_file())?;
        let mut bytes = Vec::new();
        File::open(path).ok()?.take(2 * SECTOR_BYTES as u64).read_to_end(&mut bytes).ok()?;
        bytes.chunks(SECTOR_BYTES).filter_map(Self::decode).max_by_key(|count| count.changes)
    }

    pub fn write(self, path: &Path) -> io::Result<()> {
        self.write_to(&open_private(path)?)
    }

    /// Overwrites in place, which needs no new space.
    pub(super) fn write_to(self, file: &File) -> io::Result<()> {
        let machine = self.machine.map_or("-".into(), |id| id.to_string());
        let text = format!("{machine} {}", self.changes);
        let line = format!("{text} {:08x}", crc32fast::hash(text.as_bytes()));
        let sector = format!("{line:<width$}\n", width = SECTOR_BYTES - 1);
        file.write_all_at(sector.repeat(2).as_bytes(), 0)
    }

    fn decode(sector: &[u8]) -> Option<Self> {
        let (text, checksum) = str::from_utf8(sector).ok()?.trim_end().rsplit_once(' ')?;
        if u32::from_str_radix(checksum, 16) != Ok(crc32fast::hash(text.as_bytes())) {
            return None;
        }
        let (machine, changes) = text.split_once(' ')?;
        Some(Self { machine: machine.parse().ok(), changes: changes.parse().ok()? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_damaged_byte_neither_changes_nor_loses_the_count() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let count = Count { machine: Some(Id(7)), changes: 4711 };
        for at in 0..2 * SECTOR_BYTES as u64 {
            count.write(file.path()).unwrap();
            file.as_file().write_all_at(b"9", at).unwrap();
            assert_eq!(Count::read(file.path()), Some(count), "byte {at}");
        }
    }
}
