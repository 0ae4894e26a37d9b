//! Finds who still has a volume, in any mount namespace whose processes can be seen from here.

use std::collections::BTreeSet;
use std::fmt;
use std::fs;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, FileType, StatxFlags, major, minor, statx};

use super::fault::{Context, Result};
use super::files;
use crate::host::mount_table::{self, Mount};

pub enum Holder {
    /// A mount in our own namespace.
    Mount(PathBuf),
    MountElsewhere(PathBuf, Process),
    OpenFile(Process),
    /// A device that is built on it, by device mapper or RAID.
    Device(String),
    Unseen,
}

#[derive(Clone, Copy)]
pub struct Process(u32);

/// Who keeps the block device at `node` from going away. It is for a message, so it does not fail.
pub fn of_device(node: &Path, device: u64) -> Holder {
    let numbers = (major(device), minor(device));
    if let Ok(Some(holder)) = find_mount(&|mount| mount.device == numbers || is_bind_of(node, mount)) {
        return holder;
    }
    let above = files::names(format!("/sys/dev/block/{}:{}/holders", numbers.0, numbers.1).as_ref());
    if let Some(name) = above.unwrap_or_default().pop() {
        return Holder::Device(name);
    }
    other_processes().into_iter().find(|process| process.has_open(numbers)).map_or(Holder::Unseen, Holder::OpenFile)
}

/// A bind of a device node, which the kernel does not count as a user of the device.
pub fn of_node(node: &Path) -> Result<Option<Holder>> {
    find_mount(&|mount| is_bind_of(node, mount))
}

/// A bind of `dir`, or of anything in it.
pub fn of_directory(dir: &Path) -> Result<Option<Holder>> {
    // The table names what a bind shows by its filesystem and its path in there.
    let dir = dir.canonicalize().context("resolve", dir)?;
    let mut disk: Option<Mount> = None;
    mount_table::visit(&mut |mount| {
        if dir.starts_with(&mount.point) && disk.as_ref().is_none_or(|above| mount.point.starts_with(&above.point)) {
            disk = Some(mount.clone());
        }
    })
    .context("find the disk of", &dir)?;
    let Some(disk) = disk else { return Ok(None) };
    let on_disk = disk.root.join(dir.strip_prefix(&disk.point).unwrap_or(&dir));
    find_mount(&|mount| mount.device == disk.device && mount.root.starts_with(&on_disk))
}

fn is_bind_of(node: &Path, mount: &Mount) -> bool {
    let is_on_dev = matches!(mount.fs_type.as_str(), "devtmpfs" | "tmpfs");
    is_on_dev && mount.root.file_name() == node.file_name() && mount.point != node
}

fn find_mount(wanted: &dyn Fn(&Mount) -> bool) -> Result<Option<Holder>> {
    let mut found = None;
    mount_table::visit(&mut |mount| {
        if wanted(mount) {
            found = Some(Holder::Mount(mount.point.clone()));
        }
    })
    .context("read", Path::new("/proc/self/mountinfo"))?;

    let mut namespaces = BTreeSet::from_iter(fs::read_link("/proc/self/ns/mnt"));
    for process in other_processes() {
        if found.is_some() {
            break;
        }
        if fs::read_link(process.path("ns/mnt")).is_ok_and(|namespace| namespaces.insert(namespace)) {
            // The process may have ended meanwhile.
            let _ = mount_table::visit_file(&process.path("mountinfo"), &mut |mount| {
                if wanted(mount) {
                    found = Some(Holder::MountElsewhere(mount.point.clone(), process));
                }
            });
        }
    }
    Ok(found)
}

fn other_processes() -> Vec<Process> {
    let names = files::names(Path::new("/proc")).unwrap_or_default();
    let pids = names.iter().filter_map(|name| name.parse().ok());
    pids.filter(|&pid| pid != std::process::id()).map(Process).collect()
}

impl Process {
    fn path(self, name: &str) -> PathBuf {
        format!("/proc/{}/{name}", self.0).into()
    }

    /// Whether it has the device itself open, or a file on it.
    fn has_open(self, device: (u32, u32)) -> bool {
        let mut links = Vec::from(["cwd", "root", "exe"].map(|name| self.path(name)));
        links.extend(fs::read_dir(self.path("fd")).into_iter().flatten().flatten().map(|entry| entry.path()));
        // From the kernel's cache, since a file may be on a server that has died.
        let mut open = links.iter().flat_map(|link| statx(CWD, link, AtFlags::STATX_DONT_SYNC, StatxFlags::TYPE));
        open.any(|file| match FileType::from_raw_mode(file.stx_mode.into()) {
            FileType::BlockDevice => (file.stx_rdev_major, file.stx_rdev_minor) == device,
            _ => (file.stx_dev_major, file.stx_dev_minor) == device,
        })
    }
}

impl fmt::Display for Process {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = fs::read_to_string(self.path("comm")).unwrap_or_default();
        write!(out, "process {} ({})", self.0, name.trim().escape_debug())
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Holder::Mount(point) => write!(out, "it is mounted at {}; unmount that", point.display()),
            Holder::MountElsewhere(point, process) => write!(
                out,
                "it is mounted at {} in the mount namespace of {process}; unmount it there, or end that process",
                point.display()
            ),
            Holder::OpenFile(process) => write!(out, "{process} has it open; end that process"),
            Holder::Device(name) => write!(out, "the device {name} is built on it; remove that device"),
            Holder::Unseen => out.write_str(
                "no process that can be seen from here has it; look for a container, swap, an iSCSI or NFS export, or \
                 a filesystem that was unmounted while frozen",
            ),
        }
    }
}
