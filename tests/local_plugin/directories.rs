//! Directory volumes, which the plugin makes for an ordinary user.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;

use grpcio::RpcStatusCode as Code;
use rustix::fs::{Mode, OFlags, XattrFlags, lgetxattr, lsetxattr, mkdirat, openat};

use crate::rig::*;

#[test]
fn a_directory_lives_from_create_to_delete() {
    let mut rig = Rig::as_ordinary_user();
    let volume = rig.mounted(with_params(request("db", "", 1), &[("mode", "0700")]));
    assert_eq!(rig.dir.join("csi.sock").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(rig.sh("mkdir db/sub; echo first >db/sub/file; chmod 500 db/sub; stat -Lc %a db"), "700");
    let snapshot = rig.snapshot(&volume, "nightly").unwrap();
    rig.sh("head -c 2000000 /dev/urandom >db/sub/file; sync db/sub/file");
    assert!(rig.stats(&volume).volume_condition.message.contains("more than its size"));

    rig.kill();
    rig.start();
    assert_refused(rig.delete(&volume), Code::FAILED_PRECONDITION, "published");
    rig.down(&volume);
    rig.delete(&volume).unwrap();
    assert_eq!(rig.sh("find data/volumes data/scratch -mindepth 1"), "");
    rig.mounted(from_snapshot(request("restored", "", 0), &snapshot));
    assert_eq!(rig.sh("cat restored/sub/file; chmod -R u+w data"), "first");
}

#[test]
fn what_needs_root_is_refused() {
    let rig = Rig::as_ordinary_user();
    assert_refused(rig.create(request("a", "block", 1)), Code::INVALID_ARGUMENT, "no block access");
    assert_refused(rig.create(request("a", "xfs", 1)), Code::INVALID_ARGUMENT, "no choice of filesystem");
    assert_refused(rig.create(with_params(request("a", "", 1), &[("owner", "0")])), Code::INVALID_ARGUMENT, "root");
    let volume = rig.create(request("a", "", 1)).unwrap();
    assert_refused(rig.publish(&volume, true), Code::FAILED_PRECONDITION, "no read-only access");
}

#[test]
fn names_and_ids_stay_inside_the_data_directory() {
    let rig = Rig::as_ordinary_user();
    let volume = rig.create(request("../../escape", "", 1)).unwrap();
    assert_eq!(rig.sh("ls data/volumes"), volume.id);
    rig.delete(&Vol { id: "..".into(), ..volume.clone() }).unwrap();
    assert_refused(rig.stage(&Vol { id: "x".repeat(1 << 20), ..volume.clone() }), Code::NOT_FOUND, "no volume");
    rig.up(&volume);
}

#[test]
fn a_copy_keeps_all_that_a_file_can_have() {
    let Some(rig) = Rig::as_root("") else { return };
    let source = rig.directory("source");
    rig.up(&source);
    rig.sh("cd source; mkdir sub; echo text >sub/file; ln sub/file hard; ln -s /nowhere link; mkfifo fifo
        mknod null c 1 3; truncate -s 1G sparse; echo end >>sparse; touch empty
        chown -h 12:34 sub/file link; chmod 4750 sub/file; chmod 1550 sub; touch -h -d 2001-02-03 link sub/file sub");
    // In the kernel's form: the owner, user 7, the group, the mask and the others.
    let entries = [(1u16, 7u16, !0u32), (2, 5, 7), (4, 5, !0), (16, 5, !0), (32, 0, !0)];
    let mut acl = 2u32.to_le_bytes().to_vec();
    for (tag, rights, id) in entries {
        acl.extend([&tag.to_le_bytes()[..], &rights.to_le_bytes(), &id.to_le_bytes()].concat());
    }
    let attributes = [
        ("sub/file", "user.comment", &b"kept"[..]),
        ("empty", "system.posix_acl_access", &acl),
        ("sub", "system.posix_acl_default", &acl),
        ("link", "trusted.label", b"kept"),
    ];
    for (file, name, value) in attributes {
        lsetxattr(source.target.join(file), name, value, XattrFlags::empty()).unwrap();
    }

    let copy = rig.mounted(from_snapshot(request("copy", "", 0), &rig.snapshot(&source, "nightly").unwrap()));
    let list =
        |top| rig.sh(&format!("cd {top}; stat -c '%N %F %a %u:%g %h %y %t:%T' . * sub/*; cat hard; tail -c 4 sparse"));
    assert_eq!(list("copy"), list("source"));
    rig.sh("test copy/hard -ef copy/sub/file; test $(du -sm copy | cut -f 1) -lt 8; test ! -e data/volumes/copy/links");
    let mut buffer = [0; 256];
    for (file, name, value) in attributes {
        let length = lgetxattr(copy.target.join(file), name, &mut buffer).unwrap();
        assert_eq!(&buffer[..length], value, "{name}");
    }
    assert!(lgetxattr(copy.target.join("sub/file"), "system.posix_acl_access", &mut buffer).is_err());
}

#[test]
fn a_very_deep_tree_is_measured_copied_and_removed() {
    const DEPTH: usize = 20_000;
    let Some(rig) = Rig::as_root("mount -t tmpfs disk data") else { return };
    let below = |dir: &OwnedFd| openat(dir, "d", OFlags::DIRECTORY, Mode::empty());
    let source = rig.directory("source");
    rig.up(&source);
    let mut dir = OwnedFd::from(File::open(&source.target).unwrap());
    for _ in 0..DEPTH {
        mkdirat(&dir, "d", Mode::RWXU).unwrap();
        dir = below(&dir).unwrap();
    }
    drop(dir);
    assert!(!rig.stats(&source).volume_condition.abnormal);

    let copy = rig.mounted(from_volume(request("copy", "", 0), &source));
    let top = OwnedFd::from(File::open(&copy.target).unwrap());
    assert_eq!(std::iter::successors(Some(top), |dir| below(dir).ok()).count(), DEPTH + 1);
    for volume in [source, copy] {
        rig.down(&volume);
        rig.delete(&volume).unwrap();
    }
    assert_eq!(rig.sh("find data/volumes data/scratch -mindepth 1"), "");
}
