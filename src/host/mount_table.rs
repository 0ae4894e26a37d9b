//! What the kernel says is mounted, learned without waiting on any filesystem.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::mem;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags, statx};
use rustix::io::Errno;
use rustix::mount::MountFlags;
use rustix::thread::{CapabilitySet, capabilities};

use crate::limits;

/// One line of the mount table.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Mount {
    /// The kernel gives it to another mount once this one is gone.
    pub id: u64,
    pub point: PathBuf,
    /// Major and minor number of the filesystem.
    pub device: (u32, u32),
    /// The directory of that filesystem which shows at `point`; not `/` for a bind of a part.
    pub root: PathBuf,
    pub fs_type: String,
    pub source: String,
    /// Whether this mount, or the whole filesystem under it, refuses writes.
    pub read_only: bool,
    /// Whether this mount would take writes, if the filesystem under it did.
    pub mounted_writable: bool,
    /// Those of the mount's own flags that forbid something other than writing.
    pub restrictions: Restrictions,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Restrictions(pub MountFlags);

impl Default for Restrictions {
    fn default() -> Self {
        Self(MountFlags::empty())
    }
}

impl Restrictions {
    fn of(options: &[u8]) -> Self {
        let flag = |option: &[u8]| match option {
            b"nosuid" => MountFlags::NOSUID,
            b"nodev" => MountFlags::NODEV,
            b"noexec" => MountFlags::NOEXEC,
            b"nosymfollow" => MountFlags::NOSYMFOLLOW,
            _ => MountFlags::empty(),
        };
        Self(options.split(|byte| *byte == b',').map(flag).collect())
    }
}

/// Calls `each` for every mount of this namespace, in the table's order. One `Mount` is reused throughout.
pub fn visit(each: &mut dyn FnMut(&Mount)) -> io::Result<()> {
    visit_file(Path::new("/proc/self/mountinfo"), each)
}

/// The same for the table of any process, `/proc/PID/mountinfo`.
pub fn visit_file(table: &Path, each: &mut dyn FnMut(&Mount)) -> io::Result<()> {
    // Linux 5.8 brought this attribute, and also readings that keep their place while mounts come and go.
    static KEEPS_ITS_PLACE: LazyLock<bool> = LazyLock::new(|| {
        let root = statx(CWD, "/", AtFlags::STATX_DONT_SYNC, StatxFlags::empty());
        root.is_ok_and(|root| root.stx_attributes_mask.contains(StatxAttributes::MOUNT_ROOT))
    });
    if *KEEPS_ITS_PLACE {
        return visit_table(&mut BufReader::new(File::open(table)?), each);
    }
    let text = first_trusted(|| read_once(table))?;
    visit_table(&mut text.as_slice(), each)
}

struct Reading {
    text: Vec<u8>,
    /// No mount came or went while it was read.
    was_still: bool,
}

fn read_once(table: &Path) -> io::Result<Reading> {
    let mut file = File::open(table)?;
    let mut text = Vec::new();
    file.read_to_end(&mut text)?;
    let changes = poll(&mut [PollFd::new(&file, PollFlags::PRI)], Some(&Timespec::default()))?;
    Ok(Reading { text, was_still: changes == 0 })
}

/// An old kernel resumes a reading by the number of its line, so an unmount before that line skips another mount.
/// A reading has skipped nothing if the table was still, or if a later one still begins with all of its lines.
fn first_trusted(mut read: impl FnMut() -> io::Result<Reading>) -> io::Result<Vec<u8>> {
    let mut earlier: Option<Vec<u8>> = None;
    for _ in 0..limits::TABLE_READS {
        let Reading { text, was_still } = read()?;
        if was_still {
            return Ok(text);
        }
        if let Some(earlier) = earlier.filter(|earlier| text.starts_with(earlier)) {
            return Ok(earlier);
        }
        earlier = Some(text);
    }
    Err(io::Error::other("the mount table kept changing while it was read"))
}

/// Whether something is mounted at `path`. A symbolic link is not followed, and a missing path is no mount point.
pub fn is_mount_point(path: &Path) -> io::Result<bool> {
    let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT | AtFlags::STATX_DONT_SYNC;
    match statx(CWD, path, flags, StatxFlags::empty()) {
        Ok(found) if found.stx_attributes_mask.contains(StatxAttributes::MOUNT_ROOT) => {
            Ok(found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
        }
        Err(Errno::NOENT | Errno::NOTDIR) => Ok(false),
        // A kernel before 5.8, or a filesystem whose server has died.
        _ => is_listed(path),
    }
}

/// Whether this process holds `CAP_SYS_ADMIN`, which mounting needs.
pub fn can_mount() -> bool {
    capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::SYS_ADMIN))
}

fn is_listed(path: &Path) -> io::Result<bool> {
    // The table spells paths without links. Only the parent is resolved, since `path` itself may not answer.
    let resolved =
        path.parent().zip(path.file_name()).and_then(|(dir, name)| Some(dir.canonicalize().ok()?.join(name)));
    let point = resolved.as_deref().unwrap_or(path);
    let mut listed = false;
    visit(&mut |mount| listed |= mount.point == point)?;
    Ok(listed)
}

fn visit_table(table: &mut dyn BufRead, each: &mut dyn FnMut(&Mount)) -> io::Result<()> {
    let (mut line, mut mount) = (Vec::new(), Mount::default());
    while table.read_until(b'\n', &mut line)? > 0 {
        // Skipping a line would report a mounted volume as gone.
        parse(line.strip_suffix(b"\n").unwrap_or(&line), &mut mount)
            .ok_or_else(|| io::Error::new(io::ErrorKind::InvalidData, "the mount table has a line of unknown form"))?;
        each(&mount);
        line.clear();
    }
    Ok(())
}

/// The form is in proc_pid_mountinfo(5): `ID PARENT MAJOR:MINOR ROOT POINT OPTIONS [TAG...] - TYPE SOURCE OPTIONS`.
fn parse(line: &[u8], mount: &mut Mount) -> Option<()> {
    let mut fields = line.split(|&byte| byte == b' ');
    mount.id = str::from_utf8(fields.next()?).ok()?.parse().ok()?;
    let (major, minor) = str::from_utf8(fields.nth(1)?).ok()?.split_once(':')?;
    mount.device = (major.parse().ok()?, minor.parse().ok()?);
    set_path(&mut mount.root, fields.next()?);
    set_path(&mut mount.point, fields.next()?);
    let mount_options = fields.next()?;
    fields.find(|&field| field == b"-")?;
    set_text(&mut mount.fs_type, fields.next()?);
    set_text(&mut mount.source, fields.next()?);
    let says_read_only = |options: &[u8]| options.split(|&byte| byte == b',').next() == Some(b"ro");
    let filesystem_options = fields.next()?;
    mount.mounted_writable = !says_read_only(mount_options);
    mount.restrictions = Restrictions::of(mount_options);
    mount.read_only = says_read_only(mount_options) || says_read_only(filesystem_options);
    Some(())
}

fn set_path(path: &mut PathBuf, field: &[u8]) {
    *path = OsString::from_vec(unescape(field, mem::take(path).into_os_string().into_vec())).into();
}

fn set_text(text: &mut String, field: &[u8]) {
    *text = String::from_utf8(unescape(field, mem::take(text).into_bytes()))
        .unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned());
}

/// The kernel writes space, tab, newline and backslash as three octal digits after a backslash.
fn unescape(mut field: &[u8], mut buffer: Vec<u8>) -> Vec<u8> {
    buffer.clear();
    loop {
        let (byte, rest) = match field {
            [b'\\', high @ b'0'..=b'3', middle @ b'0'..=b'7', low @ b'0'..=b'7', rest @ ..] => {
                ((high - b'0') << 6 | (middle - b'0') << 3 | (low - b'0'), rest)
            }
            [byte, rest @ ..] => (*byte, rest),
            [] => return buffer,
        };
        buffer.push(byte);
        field = rest;
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::ffi::OsStrExt;

    use super::*;

    fn read(mut table: &[u8]) -> io::Result<Vec<Mount>> {
        let mut mounts = Vec::new();
        visit_table(&mut table, &mut |mount| mounts.push(mount.clone())).map(|()| mounts)
    }

    #[test]
    fn reads_escapes_tags_and_bytes_that_are_not_text() {
        let mounts = read(
            b"36 35 7:12 /sub /mnt/a\\040b\\134\xff rw,noatime shared:1 master:2 - ext4 /dev/loop12 rw\n\
              37 35 0:40 / /m ro - tmpfs  rw\n\
              38 35 8:1 / /n rw - xfs /dev/sda1 ro,nouuid\n",
        )
        .unwrap();
        assert_eq!(mounts[0].point.as_os_str().as_bytes(), b"/mnt/a b\\\xff");
        assert_eq!((mounts[0].device, mounts[0].root.to_str()), ((7, 12), Some("/sub")));
        assert_eq!((&*mounts[0].fs_type, &*mounts[0].source), ("ext4", "/dev/loop12"));
        assert_eq!((&*mounts[1].fs_type, &*mounts[1].source), ("tmpfs", ""));
        assert_eq!(mounts.iter().map(|mount| mount.read_only).collect::<Vec<_>>(), [false, true, true]);
        assert_eq!(mounts.iter().map(|mount| mount.mounted_writable).collect::<Vec<_>>(), [true, false, true]);
    }

    #[test]
    fn a_reading_that_may_have_skipped_a_line_is_not_believed() {
        let trusted = |readings: &[(&str, bool)]| {
            let mut readings = readings.iter().cycle();
            let read =
                || Ok(readings.next().map(|&(text, was_still)| Reading { text: text.into(), was_still }).unwrap());
            first_trusted(read).ok().map(|text| String::from_utf8(text).unwrap())
        };
        // `a` went during the first reading, which therefore lacks `c`.
        assert_eq!(trusted(&[("abd", false), ("bcd", true)]).unwrap(), "bcd");
        assert_eq!(trusted(&[("abd", false), ("bcd", false), ("bcde", false)]).unwrap(), "bcd");
        assert_eq!(trusted(&[("ab", false), ("ac", false)]), None);
    }

    #[test]
    fn the_kernel_says_whether_the_table_was_still() {
        assert!(first_trusted(|| read_once(Path::new("/proc/self/mountinfo"))).unwrap().ends_with(b"\n"));
    }

    #[test]
    fn a_line_of_unknown_form_is_an_error() {
        assert_eq!(read(b"36 35 7:12 / /mnt rw\n").unwrap_err().kind(), io::ErrorKind::InvalidData);
    }

    #[test]
    fn the_quick_answer_agrees_with_the_table() {
        let dir = tempfile::tempdir().unwrap();
        let (link, absent) = (dir.path().join("link"), dir.path().join("absent"));
        std::os::unix::fs::symlink("/proc", &link).unwrap();
        for (path, mounted) in [(Path::new("/proc"), true), (dir.path(), false), (&link, false), (&absent, false)] {
            assert_eq!(is_mount_point(path).unwrap(), mounted, "{path:?}");
            assert_eq!(is_listed(path).unwrap(), mounted, "{path:?}");
        }
    }
}
