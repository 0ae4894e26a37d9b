//! Asks the kernel who still has a volume once its bind is gone: `umount` sees only the files of that one mount.
//!
//! A wrong "somebody" would hold a volume for ever, so whatever may be the plugin's own doing counts as nobody.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, FileType, Mode, OFlags, StatxFlags, open};
use rustix::io::Errno;

use super::bind_notes::Inode;
use super::binds::Unbound;
use super::fault::Tried;
use super::mount_table::{self, Mount};
use super::{mounts, paths};
use crate::model::{UseCheck, VolumeId};

type Device = (u32, u32);

/// Who has the volume, in words. `reserved` are the directories that berth and its plugins mount in.
pub fn find(volume: VolumeId, check: &UseCheck, unbound: Unbound, reserved: &[PathBuf]) -> Tried<Option<String>> {
    let target = paths::glance(&check.target, AtFlags::empty(), StatxFlags::TYPE);
    if let Some(found) = target.filter(|it| FileType::from_raw_mode(it.stx_mode.into()) == FileType::BlockDevice) {
        let is_held = !check.writers_only && is_held(&check.target);
        return Ok(is_held.then(|| holder_of((found.stx_rdev_major, found.stx_rdev_minor))));
    }
    let users = filesystem_users(volume, check, unbound, reserved)?;
    Ok(users.map(|who| format!("the volume's filesystem is still {who}")))
}

/// A filesystem, swap, LVM, RAID and the iSCSI target each take their device exclusively.
fn is_held(device: &Path) -> bool {
    let flags = OFlags::RDONLY | OFlags::EXCL | OFlags::NONBLOCK | OFlags::CLOEXEC;
    open(device, flags, Mode::empty()).is_err_and(|error| error == Errno::BUSY)
}

/// Says who has taken a block device.
pub fn holder_of(device: Device) -> String {
    let in_sysfs = PathBuf::from(format!("/sys/dev/block/{}:{}", device.0, device.1));
    let mut who = None;
    for namespace in Namespace::all() {
        namespace.visit(&mut |mount| {
            if mount.device == device {
                who.get_or_insert_with(|| format!("mounted at {}{}", mount.point.display(), namespace.place()));
            }
        });
    }
    let stacked = || Some(format!("part of {}", entries(&in_sysfs.join("holders")).next()?.file_name()?.display()));
    let unnamed = "held by the kernel or a program, as for swap or a mounted partition; `lsblk` may show how";
    format!("the volume's device {}:{} is still {}", device.0, device.1, who.or_else(stacked).unwrap_or(unnamed.into()))
}

fn filesystem_users(
    volume: VolumeId,
    check: &UseCheck,
    unbound: Unbound,
    reserved: &[PathBuf],
) -> Tried<Option<String>> {
    // By its last two parts, which name the volume: the directories above may have been renamed or hidden.
    let target = Path::new(&volume.to_string()).join(check.target.file_name().unwrap_or_default());
    // Only below what is left of its path, since another agent on this kernel may have one of the same name.
    let within = check.target.ancestors().skip(1).find(|dir| Inode::at(dir).is_some());
    let within = within.map(paths::resolve).unwrap_or_default();
    let mut published = None;
    let mut own_table = Vec::new();
    mounts::visit(&mut |mount| {
        if mount.point.ends_with(&target) && mount.point.starts_with(&within) {
            published = Some(mount.clone());
        }
        own_table.push(Entry::of(mount));
    })?;
    let Some(published) = published else { return Ok(None) };
    let filesystem = Filesystem { volume: volume.to_string(), published, writers_only: check.writers_only };
    let reserved: Vec<PathBuf> = reserved.iter().map(|dir| paths::resolve(dir)).collect();
    if filesystem.is_shared(&own_table, &reserved) || filesystem.is_with_another_agent(&own_table) {
        return Ok(None);
    }
    for namespace in Namespace::all() {
        let mut table = Vec::new();
        match namespace.is_ours {
            true => table.append(&mut own_table),
            false => namespace.visit(&mut |mount| table.push(Entry::of(mount))),
        }
        if let Some(copy) = filesystem.copy_in(&table) {
            return Ok(Some(format!("mounted at {}{}", copy.point.display(), namespace.place())));
        }
        // Removing a mount point takes its copies out of other tables, as `umount -l` does here. Open files stay open.
        let may_have_detached = match namespace.is_ours {
            true => unbound == Unbound::Earlier,
            false => table.iter().any(|entry| filesystem.is_shown_by(entry)),
        };
        if may_have_detached && !check.writers_only {
            let listed: BTreeSet<u64> = table.iter().map(|entry| entry.id).collect();
            let has_file = |pid: &&u32| open_files(**pid).any(|link| filesystem.is_detached_file(&link, &listed));
            if let Some(pid) = namespace.processes.iter().find(has_file) {
                return Ok(Some(format!("open in {}, through a mount that is gone", process_name(*pid))));
            }
        }
    }
    Ok(None)
}

/// What is needed of one line of a mount table.
struct Entry {
    id: u64,
    device: Device,
    root: PathBuf,
    point: PathBuf,
    read_only: bool,
}

impl Entry {
    fn of(mount: &Mount) -> Self {
        let Mount { id, device, read_only, .. } = *mount;
        Self { id, device, root: mount.root.clone(), point: mount.point.clone(), read_only }
    }
}

/// The part of a filesystem that is the volume.
struct Filesystem {
    /// The name of the directory that holds its staging and target paths.
    volume: String,
    published: Mount,
    writers_only: bool,
}

impl Filesystem {
    fn is_shown_by(&self, entry: &Entry) -> bool {
        entry.device == self.published.device && entry.root.starts_with(&self.published.root)
    }

    /// In any namespace, under whatever name that has for the plugin's directory.
    fn is_plugin_path(&self, entry: &Entry) -> bool {
        entry.point.iter().any(|part| *part == *self.volume)
    }

    /// Whether the machine showed it before the plugin published it, or it is another volume too. Its copies then say
    /// nothing about our consumer.
    fn is_shared(&self, table: &[Entry], reserved: &[PathBuf]) -> bool {
        let is_other_volume = |entry: &Entry| {
            let is_id = |part: &std::ffi::OsStr| part.len() == 16 && part.to_string_lossy().parse::<VolumeId>().is_ok();
            let in_ours = reserved.iter().any(|dir| entry.point.starts_with(dir));
            in_ours && !self.is_plugin_path(entry) && entry.point.iter().any(is_id)
        };
        let showing = || table.iter().filter(|entry| self.is_shown_by(entry));
        showing().next().is_some_and(|first| !self.is_plugin_path(first)) || showing().any(is_other_volume)
    }

    /// Whether a second agent on this kernel has it too, under a directory of the same name. A copy may then be that
    /// agent's claim.
    fn is_with_another_agent(&self, table: &[Entry]) -> bool {
        let directory = |point: &Path| Inode::at(point.ancestors().find(|above| above.ends_with(&self.volume))?);
        let ours = directory(&self.published.point);
        let mut directories = table.iter().filter(|it| self.is_shown_by(it)).filter_map(|it| directory(&it.point));
        directories.any(|found| Some(found) != ours)
    }

    /// Whether a link of `/proc` leads into the volume, through none of the `listed` mounts.
    fn is_detached_file(&self, link: &Path, listed: &BTreeSet<u64>) -> bool {
        let found = paths::glance(link, AtFlags::empty(), StatxFlags::empty());
        let is_on_device = found.is_some_and(|it| (it.stx_dev_major, it.stx_dev_minor) == self.published.device);
        if !is_on_device || mount_id(link).is_none_or(|id| listed.contains(&id)) {
            return false;
        }
        // The volume may be one directory of the system disk. The link's text starts at the mount that is gone.
        let within = fs::read_link(link).unwrap_or_default();
        let in_volume = || Inode::at(&self.published.point.join(within.strip_prefix("/").ok()?));
        self.published.root == Path::new("/") || in_volume().is_some_and(|file| Some(file) == Inode::at(link))
    }

    /// A mount of it that is not the plugin's. What comes before the plugin's paths is what they were made from.
    fn copy_in<'a>(&self, table: &'a [Entry]) -> Option<&'a Entry> {
        let showing = || table.iter().filter(|entry| self.is_shown_by(entry));
        let sources = showing().position(|entry| self.is_plugin_path(entry)).unwrap_or(0);
        let mut copies = showing().skip(sources).filter(|entry| !self.is_plugin_path(entry));
        copies.find(|entry| !(self.writers_only && entry.read_only))
    }
}

/// A mount namespace that has processes which we may look at.
struct Namespace {
    is_ours: bool,
    processes: Vec<u32>,
}

impl Namespace {
    /// Ours comes first.
    fn all() -> Vec<Self> {
        let number = |process: &Path| fs::metadata(process.join("ns/mnt")).map(|found| found.ino()).ok();
        let ours = number(Path::new("/proc/self"));
        let mut processes = BTreeMap::<_, Vec<u32>>::new();
        for process in entries(Path::new("/proc")) {
            if let Some(pid) = process.file_name().and_then(|name| name.to_str()?.parse().ok())
                && let Some(namespace) = number(&process)
            {
                processes.entry((Some(namespace) != ours, namespace)).or_default().push(pid);
            }
        }
        processes.into_iter().map(|((is_other, _), processes)| Self { is_ours: !is_other, processes }).collect()
    }

    /// A process may end at any moment, so each is tried until one gives its table.
    fn visit(&self, each: &mut dyn FnMut(&Mount)) {
        let table = |pid| PathBuf::from(format!("/proc/{pid}/mountinfo"));
        let _ = self.processes.iter().any(|pid| mount_table::visit_file(&table(pid), each).is_ok());
    }

    fn place(&self) -> String {
        let process = self.processes.first().filter(|_| !self.is_ours);
        process.map(|pid| format!(" in the mount namespace of {}", process_name(*pid))).unwrap_or_default()
    }
}

/// The links to a process's open files and its working directory.
fn open_files(pid: u32) -> impl Iterator<Item = PathBuf> {
    let process = PathBuf::from(format!("/proc/{pid}"));
    entries(&process.join("fd")).chain([process.join("cwd")])
}

/// `statx` tells it only from Linux 5.8 on.
fn mount_id(path: &Path) -> Option<u64> {
    let handle = open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok()?;
    let info = fs::read_to_string(format!("/proc/self/fdinfo/{}", std::os::fd::AsRawFd::as_raw_fd(&handle))).ok()?;
    info.lines().find_map(|line| line.strip_prefix("mnt_id:"))?.trim().parse().ok()
}

fn process_name(pid: u32) -> String {
    let name = fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default();
    format!("process {pid} ({})", name.trim_end())
}

fn entries(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::RecordId;

    const STAGE: &str = "/run/berth/san/0000000000000007/stage";

    fn filesystem(writers_only: bool) -> Filesystem {
        let published = Mount { device: (8, 1), root: "/volumes/v".into(), ..Mount::default() };
        Filesystem { volume: RecordId(7).to_string(), published, writers_only }
    }

    /// Each line is a root and a point. A point that ends in `ro` is read-only.
    fn table(lines: &[(&str, &str)]) -> Vec<Entry> {
        let entry = |&(root, point): &(&str, &str)| Entry {
            id: 1,
            device: (8, 1),
            root: root.into(),
            point: point.into(),
            read_only: point.ends_with("ro"),
        };
        lines.iter().map(entry).collect()
    }

    fn copy(writers_only: bool, lines: &[(&str, &str)]) -> Option<String> {
        filesystem(writers_only).copy_in(&table(lines)).map(|entry| entry.point.display().to_string())
    }

    #[test]
    fn a_copy_is_a_mount_of_the_volume_or_a_part_of_it_that_is_not_the_plugins() {
        assert_eq!(copy(false, &[("/", "/"), ("/volumes/v", STAGE), ("/volumes/v2", "/other")]), None);
        assert_eq!(copy(false, &[("/volumes/v", STAGE), ("/volumes/v/sub", "/srv")]).unwrap(), "/srv");
        assert_eq!(copy(false, &[("/volumes/v", "/data")]).unwrap(), "/data");
    }

    #[test]
    fn what_a_plugin_publishes_from_is_no_copy() {
        let lines = [("/volumes/v", "/var/lib/plugin/v"), ("/volumes/v", STAGE)];
        assert_eq!(copy(false, &lines), None);
        assert!(filesystem(false).is_shared(&table(&lines), &[]));
    }

    #[test]
    fn readers_that_stay_are_not_the_writer_that_leaves() {
        assert_eq!(copy(true, &[("/volumes/v", STAGE), ("/volumes/v", "/ro")]), None);
        assert_eq!(copy(true, &[("/volumes/v", STAGE), ("/volumes/v", "/ro"), ("/volumes/v", "/w")]).unwrap(), "/w");
    }

    #[test]
    fn a_share_that_is_also_another_volume_says_nothing() {
        let lines = [("/volumes/v", STAGE), ("/volumes/v", "/run/berth/san/0000000000000008/stage")];
        assert!(filesystem(false).is_shared(&table(&lines), &["/run/berth".into()]));
        assert!(!filesystem(false).is_shared(&table(&lines[..1]), &["/run/berth".into()]));
    }
}
