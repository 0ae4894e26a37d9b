//! `fsfreeze` acts on whatever filesystem holds its path. If a mount has failed that is the machine's own, and freezing
//! it hangs the machine, so tests go through here.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use rustix::fs::{major, minor};

/// Whether `point` is the mount point of a loop device whose file is under `root`.
pub fn is_ours(point: &Path, root: &Path) -> bool {
    let (Ok(top), Ok(above)) = (point.symlink_metadata(), point.join("..").metadata()) else { return false };
    let backing = format!("/sys/dev/block/{}:{}/loop/backing_file", major(top.dev()), minor(top.dev()));
    top.dev() != above.dev() && fs::read_to_string(backing).is_ok_and(|file| Path::new(&file).starts_with(root))
}

/// False if it was frozen already.
#[track_caller]
pub fn freeze(point: &Path, root: &Path) -> bool {
    fsfreeze("--freeze", point, root)
}

/// False if it was not frozen.
#[track_caller]
pub fn thaw(point: &Path, root: &Path) -> bool {
    fsfreeze("--unfreeze", point, root)
}

#[track_caller]
fn fsfreeze(flag: &str, point: &Path, root: &Path) -> bool {
    assert!(is_ours(point, root), "{} is not the mount point of one of this test's loop devices", point.display());
    let search = env::var("PATH").unwrap() + ":/usr/sbin:/sbin";
    Command::new("fsfreeze").env("PATH", search).arg(flag).arg(point).output().unwrap().status.success()
}
