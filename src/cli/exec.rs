//! `berth exec`: claims that last as long as one command.
//!
//! The claims must belong to the command's own process before it starts, so that they outlive a killed `berth exec`
//! and no longer. So the child starts as a gate, which waits on a pipe for the paths and then becomes the command.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, ErrorKind, PipeWriter, Read, Write};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus};

use libc::{SIGALRM, SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{Pid, Signal, kill_process};
use rustix::rand::{GetRandomFlags, getrandom};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;

use super::claims::{SNAPSHOT, SOURCES_PER_MOUNT, mount_request};
use super::grammar::{Param, Verb};
use super::output::{self, Progress};
use super::{Invocation, Outcome, Stop};
use crate::api::{Error, WORK_GOES_ON, Waiting, rpc};
use crate::host;
use crate::model::VolumeName;
use crate::proto::berth as pb;

const COMMAND: Param = Param::rest("COMMAND", "The command and its arguments");

pub const EXEC: Verb = Verb::new("exec", "Run a command with volumes mounted, and release them after it", exec)
    .params(&[SOURCES_PER_MOUNT, &[SNAPSHOT, COMMAND]])
    .help(
        "\
The command finds the first source in $BERTH_PATH, and each in $BERTH_PATH_1 and so on. Signals and the exit status
are passed on. A drain sends it SIGTERM. --timeout is for the mounts, not for the command.

Examples:
  berth exec db --read-only -- sh -c 'tar -C \"$BERTH_PATH\" -cf /backup/db.tar .'
  berth exec snapshot:nightly --at /mnt/old -- cp /mnt/old/report.odt /srv/share
  berth exec --snapshot share --at /mnt/backup -- restic backup /mnt/backup
  berth exec group:scratch --queue -- transcode film.mkv",
    );

/// The first argument of the child. It is no command, so that it stays out of help and completions.
const GATE: &str = "--exec-gate";
const FORWARDED: [i32; 7] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM];

fn failed(what: &'static str) -> impl Fn(io::Error) -> Error {
    move |error| Error::refused(format!("cannot {what}: {error}"))
}

fn exec(given: &Invocation) -> Outcome {
    let mut random = [0; 4];
    getrandom(&mut random, GetRandomFlags::INSECURE).unwrap_or_default();
    let consumer = format!("exec-{}-{:08x}", std::process::id(), u32::from_ne_bytes(random));
    let request = mount_request(given, consumer.clone())?;
    // Before gRPC starts its threads and opens its files.
    let (mut child, pipe) = spawn_gate(&given.raw(&COMMAND)).map_err(failed("start the command"))?;
    let status = claim(given, request, child.id())
        .and_then(|paths| supervise(&mut child, pipe, &paths).map_err(failed("watch the command")));
    let released = release(given, consumer, status.is_ok());
    let (status, was_interrupted) = status?;
    if let Err(error) = released {
        output::note(&format!("berth: the command has ended, but its volumes are not released yet: {error}"));
    }
    if was_interrupted && status.signal() == Some(SIGINT) {
        // A shell ends its loop or script only if the command itself dies of Ctrl-C.
        let _ = signal_hook::low_level::raise(SIGINT);
    }
    let status = status.code().or(status.signal().map(|signal| 128 + signal));
    Err(Stop::Status(status.and_then(|status| status.try_into().ok()).unwrap_or(u8::MAX)))
}

fn spawn_gate(command: &[&OsStr]) -> io::Result<(Child, PipeWriter)> {
    let (reader, writer) = io::pipe()?;
    fcntl_setfd(&reader, FdFlags::empty())?;
    let child =
        Command::new(std::env::current_exe()?).arg(GATE).arg(reader.as_raw_fd().to_string()).args(command).spawn()?;
    Ok((child, writer))
}

/// Gives each source's volume and path.
fn claim(given: &Invocation, mut request: pb::MountRequest, pid: u32) -> Result<Vec<(String, String)>, Error> {
    let process = host::process(pid).map_err(Error::refused)?;
    request.process = Some(pb::Process { pid, start_ticks: process.started, ..Default::default() }).into();
    let sources = request.sources.len();
    let consumer = request.consumer.clone();
    let is_covered = request.sources.iter().any(|source| source.at.is_some());
    let withdrawn = |mut error: Error| {
        error.message = error.message.replace(WORK_GOES_ON, "The command was not run, and the request is withdrawn.");
        error
    };
    let claims = given.change(rpc::MOUNT, request).map_err(withdrawn)?.claims.into_iter();
    let paths: Vec<_> = claims.filter_map(|claim| Some((claim.volume, claim.path?))).collect();
    if paths.len() != sources {
        return Err(Error::refused("the volumes were released before the command could start".into()));
    }
    if let Some((volume, path)) = paths.iter().find(|(_, path)| !host::is_visible(path.as_ref(), &consumer, is_covered))
    {
        return Err(Error::refused(format!(
            "the command was not run, because volume {volume} does not show at {path} in this mount namespace. Run \
             berth exec in the agent's, as with `nsenter -m -t PID`, or let mounts propagate into this one (rslave)"
        )));
    }
    Ok(paths)
}

/// Opens the gate, and passes signals on until the command has ended. Also tells whether Ctrl-C was pressed.
fn supervise(child: &mut Child, mut pipe: PipeWriter, paths: &[(String, String)]) -> io::Result<(ExitStatus, bool)> {
    let mut signals = SignalsInfo::<WithRawSiginfo>::new(FORWARDED.iter().chain(&[SIGCHLD]))?;
    // This fails only if the gate was killed, which its status tells.
    let _ = pipe.write_all(output::json(&paths).as_bytes());
    drop(pipe);
    let mut was_interrupted = false;
    let status = loop {
        if let Some(status) = child.try_wait()? {
            break status;
        }
        for info in signals.wait() {
            let is_from_keyboard = info.si_code == libc::SI_KERNEL && [SIGINT, SIGQUIT].contains(&info.si_signo);
            was_interrupted |= is_from_keyboard && info.si_signo == SIGINT;
            // The terminal sends these to the whole process group, which the command may have left.
            // SAFETY: these take numbers only. rustix's versions cannot give the group 0, which children of init have.
            let is_in_our_group = || unsafe { libc::getpgid(child.id().cast_signed()) == libc::getpgrp() };
            let has_had_it = is_from_keyboard && is_in_our_group();
            if let Some(signal) = Signal::from_named_raw(info.si_signo).filter(|signal| *signal != Signal::CHILD)
                && !has_had_it
            {
                let _ = kill_process(Pid::from_child(child), signal);
            }
        }
    };
    // The agent releases with or without us, so from here on a signal may end our wait for it.
    for signal in [SIGINT, SIGTERM] {
        // SAFETY: the default action runs no code of ours.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
    Ok((status, was_interrupted))
}

/// The agent would notice the end by itself; asking lets the next command rely on the volumes being free.
fn release(given: &Invocation, consumer: String, has_run: bool) -> Result<(), Error> {
    let progress = Progress::new();
    let mut waiting = given.waiting(&progress);
    if !has_run {
        waiting = Waiting { no_wait: true, timeout: waiting.timeout.min(waiting.slice), ..waiting };
    }
    // The agent may have restarted while the command ran.
    let connection = given.new_connection()?;
    waiting.change(connection, rpc::UNMOUNT, pb::UnmountRequest { consumer, ..Default::default() }).map(drop)
}

/// `None` unless this process is a gate. Otherwise it returns only if the command does not start.
pub fn gate() -> Option<Outcome> {
    let mut words = std::env::args_os().skip(1);
    words.next().filter(|word| word == GATE)?;
    let descriptor: RawFd = words.next()?.to_str()?.parse().ok()?;
    let program = words.next()?;
    // SAFETY: F_GETFD only asks whether the number is open.
    if descriptor <= libc::STDERR_FILENO || unsafe { libc::fcntl(descriptor, libc::F_GETFD) } < 0 {
        return None;
    }
    let mut message = Vec::new();
    // SAFETY: it is open, and was inherited: nothing in this process has opened a file yet, so nothing else owns it.
    let _ = unsafe { File::from_raw_fd(descriptor) }.read_to_end(&mut message);
    // Without a whole message, the parent has failed or is gone, and the command must not start.
    let Ok(paths) = serde_json::from_slice::<Vec<(VolumeName, PathBuf)>>(&message) else {
        return Some(Err(Stop::Status(1)));
    };
    let mut command = Command::new(&program);
    // An `exec` further out may have had more sources.
    let is_numbered = |name: &str| name.starts_with("BERTH_PATH_") || name.starts_with("BERTH_VOLUME_");
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_numbered)) {
        command.env_remove(name);
    }
    let error = command.args(words).envs(host::path_variables(&paths)).exec();
    output::note(&format!("berth: cannot run {}: {error}", program.display()));
    Some(Err(Stop::Status(if error.kind() == ErrorKind::NotFound { 127 } else { 126 })))
}
