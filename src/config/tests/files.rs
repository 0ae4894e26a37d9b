//! Which files of a directory count, and what happens to those that cannot be read.

use std::fs;
use std::path::Path;

use rustix::fs::{CWD, Mode, mkfifoat};

use super::assert_refused;
use crate::config::{read_manifest, read_manifest_dir};
use crate::limits;

#[test]
fn a_directory_gives_its_manifests_in_order_and_nothing_else() {
    let dir = tempfile::tempdir().unwrap();
    for name in ["c.json", "a.toml", "b.HCL", ".a.toml", "a.toml~", "#a.toml#", "a.toml.dpkg-old", "README"] {
        fs::write(dir.path().join(name), name).unwrap();
    }
    let files = read_manifest_dir(dir.path()).unwrap().unwrap();
    assert_eq!(files.iter().map(|file| &file.bytes[..]).collect::<Vec<_>>(), [&b"a.toml"[..], b"b.HCL", b"c.json"]);
    assert!(read_manifest_dir(&dir.path().join("absent")).unwrap().is_none());
    assert!(read_manifest_dir(&dir.path().join("README")).is_err());
}

#[test]
fn one_unreadable_file_fails_the_directory_without_a_wait() {
    let makers: [fn(&Path); 4] = [
        |path| mkfifoat(CWD, path, Mode::RWXU).unwrap(),
        |path| fs::create_dir(path).unwrap(),
        |path| std::os::unix::fs::symlink("absent", path).unwrap(),
        |path| fs::File::create(path).unwrap().set_len(limits::FILE_BYTES as u64 + 1).unwrap(),
    ];
    for make in makers {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("odd.toml");
        make(&path);
        assert_refused(read_manifest_dir(dir.path()).map_err(|invalid| invalid.0), "cannot read", "odd.toml");
        assert_refused(read_manifest(&path).map_err(|invalid| invalid.0), "cannot read", "odd.toml");
    }
}
