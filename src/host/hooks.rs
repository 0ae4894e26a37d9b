//! The programs that the owner of the machine gives berth to run: consumers' hooks and the fence command.

use std::collections::BTreeSet;
use std::env;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::io::{ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use rustix::fs::{Access, access};
use rustix::fs::{Dir, DirEntry};
use rustix::process::geteuid;

use super::fault::{HostError, Tried};
use super::hook_notes::HookNote;
use super::paths;
use super::{HostOptions, child};
use crate::model::{CHECK_SUFFIX, ConsumerName, Hook, NodeName, Op, Reply, VolumeName};

/// The variables that tell a hook or an `exec` command where its volumes are.
pub fn path_variables(mounts: &[(VolumeName, PathBuf)]) -> Vec<(String, OsString)> {
    let mut variables = Vec::from_iter(mounts.first().map(|(_, path)| ("BERTH_PATH".into(), path.into())));
    for (number, (volume, path)) in (1..).zip(mounts) {
        variables.push((format!("BERTH_PATH_{number}"), path.into()));
        variables.push((format!("BERTH_VOLUME_{number}"), volume.as_str().into()));
    }
    variables
}

pub fn run_hook(options: &HostOptions, hook: &Hook) -> Tried<Reply> {
    if hook.op == Op::StopHook {
        // A check that hangs with a file open would keep the volume from being unmounted.
        let check = HookNote::of(options.run_dir(), &format!("{}{CHECK_SUFFIX}", hook.consumer));
        let _the_unmount_names_it_if_it_stays = check.await_earlier(Duration::ZERO);
    }
    let file_name = hook.file_name();
    let note = HookNote::of(options.run_dir(), &file_name);
    if hook.op != Op::FindSnapshotHook {
        note.await_earlier(options.hook_timeout)?;
    }
    let program = options.hooks_dir.join(file_name);
    if fs::symlink_metadata(&program).is_err_and(|error| error.kind() == ErrorKind::NotFound) {
        return Ok(Reply::NoHook);
    }
    if hook.op == Op::FindSnapshotHook {
        return Ok(Reply::Done);
    }
    let mut command = Command::new(&program);
    command.arg(hook.argument());
    command.envs(path_variables(&hook.mounts)).env("BERTH_CONSUMER", hook.consumer.as_str());
    // A full `run_dir` must not keep a consumer from being stopped.
    if let Err(error) = note.write_at_start(&mut command) {
        log::warn!("cannot note in run_dir that the hook of {} runs: {error}", hook.consumer);
    }
    let outcome = run(options, &program, &mut command);
    note.remove();
    outcome
}

/// The consumers that have a check hook. One look at the directory spares a task for each of the others.
pub fn find_checks(options: &HostOptions) -> Tried<BTreeSet<ConsumerName>> {
    let dir = &options.hooks_dir;
    let entries = match paths::open_without_atime(dir).and_then(|open| Ok(Dir::new(open)?)) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(BTreeSet::new()),
        entries => entries.map_err(|error| HostError::Passing(format!("cannot list {}: {error}", dir.display())))?,
    };
    let consumer = |entry: DirEntry| entry.file_name().to_str().ok()?.strip_suffix(CHECK_SUFFIX)?.parse().ok();
    Ok(entries.flatten().filter_map(consumer).collect())
}

pub fn run_fence(options: &HostOptions, node: &NodeName) -> Tried<Reply> {
    let Some((program, arguments)) = options.fence_command.split_first() else {
        return Err(HostError::Lasting("this node has no fence_command; set one, or use `berth node fence`".into()));
    };
    let program = locate(program);
    run(options, &program, Command::new(&program).args(arguments).arg(node.as_str()))
}

fn locate(program: &str) -> PathBuf {
    let search = env::var_os("PATH").filter(|_| !program.contains('/'));
    let found =
        search.and_then(|dirs| env::split_paths(&dirs).map(|dir| dir.join(program)).find(|path| path.is_file()));
    Path::new("/").join(found.unwrap_or_else(|| program.into()))
}

/// Finds what would keep the fence command from starting, without running it.
pub fn check_fence_command(program: &str) -> Result<(), String> {
    let program = locate(program);
    let checked = check_trust(&program).and_then(|()| check_executable(&program));
    checked.map_err(|error| format!("fence_command: {}", error.into_failure(Op::Fence).message))
}

fn check_executable(program: &Path) -> Tried {
    let fault = |cause: &str| HostError::Lasting(format!("cannot run {}: {cause}", program.display()));
    let is_executable = |path: &Path| path.is_file() && access(path, Access::EXEC_OK).is_ok();
    if !is_executable(program) {
        return Err(fault("it is not an executable file; make it one with chmod +x"));
    }
    // Linux reads this much to tell what a program is. A binary need not be readable.
    let mut start = Vec::new();
    if fs::File::open(program).and_then(|file| file.take(256).read_to_end(&mut start)).is_err() {
        return Ok(());
    }
    let Some(line) = start.strip_prefix(b"#!") else {
        return if start.starts_with(b"\x7fELF") { Ok(()) } else { Err(fault("it does not start with a #! line")) };
    };
    let interpreter = line.trim_ascii_start().split(|byte| b" \t\n".contains(byte)).next().unwrap_or_default();
    if !is_executable(Path::new(OsStr::from_bytes(interpreter))) {
        return Err(fault("its #! line names no program; check that, and that its lines do not end in CRLF"));
    }
    Ok(())
}

fn run(options: &HostOptions, program: &Path, command: &mut Command) -> Tried<Reply> {
    let shown = program.display();
    check_trust(program)?;
    let ending = child::run(command.env("BERTH_SOCKET", &options.socket), options.hook_timeout).map_err(|error| {
        let advice = match error.kind() {
            ErrorKind::NotFound => "; check its #! line, and that its lines do not end in CRLF",
            ErrorKind::PermissionDenied => "; make it executable with chmod +x",
            _ => "",
        };
        HostError::Passing(format!("cannot run {shown}: {error}{advice}"))
    })?;
    let how = match ending.status {
        Some(status) if status.success() => return Ok(Reply::Done),
        Some(status) => format!("ended with {status}"),
        None => format!("was killed at its time limit of {:?}", options.hook_timeout),
    };
    let colon = if ending.last_words.is_empty() { "" } else { ": " };
    Err(HostError::Passing(format!("{shown} {how}{colon}{}", ending.last_words)))
}

/// It runs with the agent's rights, so nobody with fewer may be able to change it.
fn check_trust(program: &Path) -> Tried {
    let unreadable = |error| HostError::Passing(format!("cannot run {}: {error}", program.display()));
    let real = program.canonicalize().map_err(unreadable)?;
    // In a user namespace the system's root has another number.
    let trusted = [0, geteuid().as_raw(), fs::metadata("/").map_or(0, |root| root.uid())];
    for path in [Some(&*real), real.parent(), program.parent()].into_iter().flatten() {
        let found = fs::metadata(path).map_err(unreadable)?;
        let fault = match (trusted.contains(&found.uid()), found.mode() & 0o022) {
            (false, _) => "belongs to another user; change that with chown",
            (true, 0) => continue,
            (true, _) => "is writable by other users; change that with chmod go-w",
        };
        return Err(HostError::Lasting(format!(
            "{} is not run, because {} {fault}",
            program.display(),
            path.display()
        )));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn a_fence_command_that_could_not_start_is_found_without_running_it() {
        let dir = tempfile::tempdir().unwrap();
        let check = |contents: &str, mode| {
            let program = dir.path().join("fence");
            fs::write(&program, contents).unwrap();
            fs::set_permissions(&program, fs::Permissions::from_mode(mode)).unwrap();
            check_fence_command(program.to_str().unwrap())
        };
        assert_eq!(check("#! /bin/sh -e\nexit 1\n", 0o755), Ok(()));
        for (contents, mode, cause) in [
            ("#!/bin/sh\n", 0o644, "chmod +x"),
            ("#!/bin/sh\n", 0o777, "chmod go-w"),
            ("#!/bin/sh\r\n", 0o755, "CRLF"),
            ("exit 0\n", 0o755, "#! line"),
        ] {
            assert!(check(contents, mode).unwrap_err().contains(cause), "{cause}");
        }
        assert!(check_fence_command("/no/such/program").unwrap_err().contains("/no/such/program"));
    }
}
