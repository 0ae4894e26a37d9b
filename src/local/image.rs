//! Image files: sizing, preallocating and copying them.

use std::fs::{File, OpenOptions};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use rustix::fs::{
    Advice, FallocateFlags, Mode, OFlags, SeekFrom, fadvise, fallocate, fstatfs, ioctl_ficlone, open, seek,
};
use rustix::io::Errno;

use super::fault::{Context, Result, fault};
use super::files;
use super::space::Space;

/// Large enough to keep a disk streaming, small enough for an appliance's memory.
const COPY_CHUNK_BYTES: usize = 256 << 10;

/// Held from a look at the free space until it is taken, so that two calls cannot both count on it.
static ALLOCATING: Mutex<()> = Mutex::new(());

pub struct Image {
    pub file: File,
    pub path: PathBuf,
}

#[derive(PartialEq)]
pub enum Copied {
    /// By reflink, at one instant.
    AtOnce,
    InPieces,
}

impl Image {
    pub fn create(path: PathBuf) -> Result<Image> {
        Ok(Image { file: files::create(&path)?, path })
    }

    pub fn open(path: PathBuf, writable: bool) -> Result<Image> {
        Ok(Image { file: OpenOptions::new().read(true).write(writable).open(&path).context("open", &path)?, path })
    }

    pub fn sync(&self) -> Result<()> {
        self.file.sync_all().context("flush", &self.path)
    }

    pub fn length(&self) -> Result<u64> {
        Ok(self.file.metadata().context("measure", &self.path)?.len())
    }

    /// Direct I/O spares a second page cache. But a filesystem may change a page while it is being written, and btrfs
    /// on older kernels then stores a checksum that does not match, and refuses to read the block.
    pub fn suits_direct_io(&self) -> bool {
        const BTRFS_MAGIC: u32 = 0x9123_683e;
        fstatfs(&self.file).is_ok_and(|disk| disk.f_type as u32 != BTRFS_MAGIC)
    }

    /// Whether the image has no holes, on a disk that is known to overwrite blocks in place.
    pub fn writes_need_no_space(&self) -> Result<bool> {
        const EXT4_AND_TMPFS_MAGIC: [u32; 2] = [0xef53, 0x0102_1994];
        let found = self.file.metadata().context("measure", &self.path)?;
        let in_place = fstatfs(&self.file).is_ok_and(|disk| EXT4_AND_TMPFS_MAGIC.contains(&(disk.f_type as u32)));
        Ok(in_place && found.blocks().saturating_mul(512) >= found.len())
    }

    /// True only if nothing else has the file open, in any process or driver: that is when the kernel grants a lease.
    pub fn is_open_only_here(&self) -> bool {
        const F_SETSIG: libc::c_int = 10;
        // SAFETY: the descriptor is open, and these commands take a number.
        let control = |command, argument: libc::c_int| unsafe { libc::fcntl(self.file.as_raw_fd(), command, argument) };
        // An open during the lease sends us a signal, which must be one that is ignored.
        control(F_SETSIG, libc::SIGURG) == 0
            && control(libc::F_SETLEASE, libc::F_WRLCK) == 0
            && control(libc::F_SETLEASE, libc::F_UNLCK) == 0
    }

    /// The flush makes the space free at once.
    pub fn shorten(&self, bytes: u64) -> Result<()> {
        self.file.set_len(bytes).context("shorten", &self.path)?;
        self.sync()
    }

    /// Makes the image at least `bytes` long; unless it is `thin`, with no holes. A failure keeps the old length.
    pub fn grow(&self, bytes: u64, thin: bool) -> Result<()> {
        let before = self.file.metadata().context("measure", &self.path)?;
        let lacking = if thin { 0 } else { bytes.saturating_sub(before.blocks().saturating_mul(512)) };
        if lacking == 0 && bytes <= before.len() {
            return Ok(());
        }
        let _allocating = ALLOCATING.lock();
        Space::of(&self.path)?.require(lacking)?;
        if lacking > 0 {
            match fallocate(&self.file, FallocateFlags::empty(), 0, bytes) {
                Err(Errno::OPNOTSUPP) => {
                    return Err(fault!(
                        FAILED_PRECONDITION,
                        "the data disk cannot preallocate; use the param thin=true"
                    ));
                }
                Err(errno) => {
                    self.file.set_len(before.len()).context("restore the length of", &self.path)?;
                    return Err(errno).context("preallocate", &self.path);
                }
                Ok(()) => {}
            }
        }
        if bytes > self.length()? { self.file.set_len(bytes).context("extend", &self.path) } else { Ok(()) }
    }

    /// Gives a reflinked image blocks of its own, where the disk can, so that no later write needs space.
    pub fn unshare(&self) -> Result<()> {
        let (_allocating, length) = (ALLOCATING.lock(), self.length()?);
        Space::of(&self.path)?.require(self.file.metadata().map_or(0, |found| found.blocks().saturating_mul(512)))?;
        match fallocate(&self.file, FallocateFlags::UNSHARE_RANGE, 0, length) {
            Err(Errno::OPNOTSUPP) => Ok(()),
            other => other.context("preallocate", &self.path),
        }
    }

    /// Fills this empty image from `source`, and leaves the flush to the caller. `proceed` can end a long copy.
    pub fn copy_from(&self, source: &Image, proceed: &dyn Fn() -> Result<()>) -> Result<Copied> {
        if ioctl_ficlone(&self.file, &source.file).is_ok() {
            return Ok(Copied::AtOnce);
        }
        let total = source.length()?;
        self.file.set_len(total).context("extend", &self.path)?;
        // Read-ahead would cache preallocated space, which SEEK_DATA then reports as data. It is only a hint.
        let _ = fadvise(&source.file, 0, None, Advice::Random);

        let chunk_bytes = usize::try_from(total).map_or(COPY_CHUNK_BYTES, |total| total.clamp(1, COPY_CHUNK_BYTES));
        let (mut buffer, zeros) = (vec![0; chunk_bytes], vec![0; chunk_bytes]);
        let mut offset = 0;
        while let Some((start, end)) = source.data_from(offset)? {
            for at in (start..end).step_by(chunk_bytes) {
                proceed()?;
                let length = usize::try_from(end - at).map_or(chunk_bytes, |rest| rest.min(chunk_bytes));
                let chunk = &mut buffer[..length];
                source.file.read_exact_at(chunk, at).context("read", &source.path)?;
                if !zeros.starts_with(chunk) {
                    Space::of_open(&self.file, &self.path)?.require(length as u64)?;
                    self.file.write_all_at(chunk, at).context("write", &self.path)?;
                }
            }
            offset = end;
        }
        Ok(Copied::InPieces)
    }

    /// The next range at or after `offset` that is not a hole.
    fn data_from(&self, offset: u64) -> Result<Option<(u64, u64)>> {
        match seek(&self.file, SeekFrom::Data(offset)) {
            Err(Errno::NXIO) => Ok(None),
            start => start
                .and_then(|start| Ok(Some((start, seek(&self.file, SeekFrom::Hole(start))?))))
                .context("read", &self.path),
        }
    }
}

/// Whether a file in `dir` can be copied at one instant. Only a try can tell: XFS may be made without reflinks.
pub fn has_reflinks(dir: &Path) -> bool {
    let unnamed = || open(dir, OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC, Mode::RUSR | Mode::WUSR);
    unnamed().and_then(|source| ioctl_ficlone(unnamed()?, source)).is_ok()
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    const MIB: u64 = 1 << 20;

    #[test]
    fn a_copy_has_the_same_bytes_and_keeps_the_holes() {
        let dir = tempfile::tempdir().unwrap();
        let source = Image::create(dir.path().join("source")).unwrap();
        source.grow(16 * MIB, true).unwrap();
        source.file.write_all_at(&vec![7; COPY_CHUNK_BYTES + 5], 3 * MIB - 1).unwrap();
        source.file.write_all_at(b"end", 16 * MIB - 3).unwrap();

        let copy = Image::create(dir.path().join("copy")).unwrap();
        copy.copy_from(&source, &|| Ok(())).unwrap();
        assert!(fs::read(&copy.path).unwrap() == fs::read(&source.path).unwrap());
        assert!(copy.file.metadata().unwrap().blocks() * 512 < 8 * MIB);
    }

    #[test]
    fn growing_preallocates_and_never_shrinks() {
        let dir = tempfile::tempdir().unwrap();
        let image = Image::create(dir.path().join("image")).unwrap();
        image.grow(2 * MIB, false).unwrap();
        image.grow(MIB, false).unwrap();
        assert_eq!(image.grow(1 << 62, false).unwrap_err().code, grpcio::RpcStatusCode::OUT_OF_RANGE);
        let found = image.file.metadata().unwrap();
        assert_eq!(found.len(), 2 * MIB);
        assert!(found.blocks() * 512 >= 2 * MIB);
    }
}
