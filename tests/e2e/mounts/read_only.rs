//! A read-only claim is read-only everywhere, also on a kernel without mount_setattr(2).

use std::path::{Path, PathBuf};

use rustix::mount::{MountFlags, mount_remount};

use super::Sandbox;
use crate::harness::*;

/// From now on, this thread and what it starts get ENOSYS for mount_setattr(2), as before Linux 5.12.
fn forget_mount_setattr() {
    let step = |code: u32, skip_if_not: u8, k: u32| libc::sock_filter { code: code as u16, jt: 0, jf: skip_if_not, k };
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, 1, libc::SYS_mount_setattr as u32),
        step(libc::BPF_RET | libc::BPF_K, 0, libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32),
        step(libc::BPF_RET | libc::BPF_K, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    // SAFETY: the kernel copies the program, which outlives the call.
    assert_eq!(unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program) }, 0);
}

fn options_at(point: &Path) -> String {
    let table = read("/proc/self/mountinfo");
    let line = table.lines().rfind(|line| line.split(' ').nth(4) == point.to_str()).unwrap();
    line.split(' ').nth(5).unwrap().into()
}

fn check_read_only_claim(rig: &Rig) {
    let (berth, _san) = rig.usual();
    berth.create("db --sharing all");
    berth.mount("db --for writer");
    let target = PathBuf::from(&rig.array.seen(rpc::PUBLISH)[0].target_path);
    let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC | MountFlags::NOSYMFOLLOW;
    mount_remount(&target, MountFlags::BIND | flags, "").unwrap();
    let service = Sandbox::start("slave", "true");

    let path = berth.mount("db --for reader --read-only");
    assert_read_only(&path);
    assert_read_only(&service.at(&path));
    assert_has(&options_at(&path), "nosuid,nodev,noexec");
    assert_eq!(options_at(&path), options_at(&target).replacen("rw", "ro", 1));
    berth.ok("unmount --for reader");
    berth.ok("unmount --for writer");
    assert_eq!(mounts_under(&rig.root), [] as [PathBuf; 0]);
}

#[test]
fn it_is_read_only_in_a_sandboxed_service_and_keeps_its_other_flags() {
    isolated(|rig| {
        check_read_only_claim(rig);
    });
}

#[test]
fn the_same_holds_before_linux_5_12() {
    isolated(|rig| {
        forget_mount_setattr();
        check_read_only_claim(rig);
    });
}
