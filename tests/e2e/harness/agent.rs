//! One node: its directories, its config, its `berth run`, and the commands that a user gives it.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io::{Seek, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};

use rustix::process::{Pid, Resource, Rlimit, Signal, kill_process, setrlimit};
use serde_json::{Value, json};

use super::{Array, Plugin, drop_mounts, read, until, write};

pub const BERTH: &str = env!("CARGO_BIN_EXE_berth");

/// Commands are given as one line, split at spaces. Single quotes keep a word together.
pub struct Agent {
    /// Holds `berth.toml`, `log`, `state`, `run`, `secrets`, `volumes.d` and `hooks`.
    pub dir: PathBuf,
    /// For `berth run` only.
    pub env: BTreeMap<String, String>,
    /// Soft and hard, for `berth run` only.
    pub limits: Vec<(Resource, u64)>,
    tables: BTreeMap<String, BTreeMap<String, Value>>,
    array: Array,
    process: Option<Child>,
}

impl Agent {
    pub(super) fn new(dir: PathBuf, node: &str, array: Array) -> Self {
        let env = [("BERTH_LOG".into(), "debug".into())].into();
        let mut agent =
            Self { dir, env, limits: Vec::new(), tables: BTreeMap::new(), array, process: None }.with("", "node", node);
        for (key, name) in [("secrets_dir", "secrets"), ("volumes_dir", "volumes.d"), ("hooks_dir", "hooks")] {
            fs::create_dir_all(agent.dir.join(name)).unwrap();
            fs::set_permissions(agent.dir.join(name), Permissions::from_mode(0o700)).unwrap();
            agent.set("", key, agent.dir.join(name));
        }
        agent.set("", "state_dir", agent.dir.join("state"));
        agent.set("", "run_dir", agent.dir.join("run"));
        agent
    }

    /// Sets a key of the config, for the next start or reload. The top table is `""`.
    pub fn set(&mut self, table: &str, key: &str, value: impl serde::Serialize) {
        if key == "timeout" {
            self.array.excuse_overlaps();
        }
        self.tables.entry(table.into()).or_default().insert(key.into(), json!(value));
    }

    pub fn take_table(&mut self, table: &str) -> BTreeMap<String, Value> {
        self.tables.remove(table).unwrap()
    }

    pub fn with(mut self, table: &str, key: &str, value: impl serde::Serialize) -> Self {
        self.set(table, key, value);
        self
    }

    pub fn with_plugin(self, name: &str, plugin: &Plugin) -> Self {
        self.with(&format!("plugins.{name}"), "socket", &plugin.socket)
    }

    pub fn write_config(&self) -> PathBuf {
        let mut text = String::new();
        for (table, keys) in &self.tables {
            text += &if table.is_empty() { String::new() } else { format!("[{table}]\n") };
            text.extend(keys.iter().map(|(key, value)| format!("{key} = {value}\n")));
        }
        write(self.dir.join("berth.toml"), &text);
        self.dir.join("berth.toml")
    }

    pub fn started(mut self) -> Self {
        self.start();
        self
    }

    /// Returns once it answers.
    pub fn start(&mut self) {
        self.launch();
        until(|| {
            assert_eq!(self.process.as_mut().unwrap().try_wait().unwrap(), None, "the agent exited");
            self.spawn("status").finish().code == Some(0)
        });
    }

    /// Returns at once.
    pub fn launch(&mut self) {
        let log = File::options().append(true).create(true).open(self.dir.join("log")).unwrap();
        let mut command = self.command("run --config");
        command.arg(self.write_config()).envs(&self.env).stdout(log.try_clone().unwrap()).stderr(log);
        for &(resource, most) in &self.limits {
            let limit = move || Ok(setrlimit(resource, Rlimit { current: Some(most), maximum: Some(most) })?);
            // SAFETY: it makes one system call, and allocates nothing.
            unsafe { command.pre_exec(limit) };
        }
        self.process = Some(command.spawn().unwrap());
    }

    /// Runs `run` or `check` on the config, to its end.
    #[track_caller]
    pub fn offline(&self, verb: &str, code: i32) -> Ended {
        self.spawn(&format!("{verb} --config {}", self.write_config().display())).expect(code)
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(self.process.as_ref().expect("the agent is not running"))
    }

    pub fn signal(&self, signal: Signal) {
        if signal != Signal::HUP {
            self.array.excuse_overlaps();
        }
        kill_process(self.pid(), signal).unwrap();
    }

    pub fn reload(&self) {
        self.write_config();
        self.signal(Signal::HUP);
    }

    /// Waits for an exit that is already on its way.
    pub fn exited(&mut self) -> ExitStatus {
        wait(&mut self.process.take().expect("the agent is not running"))
    }

    pub fn stop(&mut self) {
        self.signal(Signal::TERM);
        assert_eq!(self.exited().code(), Some(0));
    }

    pub fn kill(&mut self) {
        self.signal(Signal::KILL);
        assert_eq!(self.exited().signal(), Some(libc::SIGKILL), "the agent had ended by itself");
    }

    /// A power cut: the agent is killed, its mounts and `run_dir` are gone, and the boot id is new, for every agent.
    pub fn cut_power(&mut self, plugins: &[&Plugin]) {
        self.kill();
        plugins.iter().for_each(|plugin| plugin.lose_mounts());
        drop_mounts(&self.dir.join("run"));
        for point in super::mounts_under(self.dir.parent().unwrap()).iter().filter(|point| is_covered(point)) {
            drop_mounts(point);
        }
        fs::remove_dir_all(self.dir.join("run")).unwrap();
        let id = read("/proc/sys/kernel/random/uuid");
        let file = self.dir.join(format!("boot-{}", id.trim()));
        write(&file, &id);
        super::set_boot_id(&file);
    }

    pub fn log(&self) -> String {
        read(self.dir.join("log"))
    }

    pub fn hook(&self, consumer: &str, script: &str) -> PathBuf {
        let file = self.dir.join("hooks").join(consumer);
        write(&file, &format!("#!/bin/sh\n{script}\n"));
        fs::set_permissions(&file, Permissions::from_mode(0o755)).unwrap();
        file
    }

    /// Puts a file into `volumes_dir`, or takes it away if `text` is empty.
    pub fn declare(&self, name: &str, text: &str) {
        let (draft, file) = (self.dir.join("draft"), self.dir.join("volumes.d").join(name));
        write(&draft, text);
        if text.is_empty() { fs::remove_file(file) } else { fs::rename(draft, file) }.unwrap();
    }

    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(BERTH);
        for (number, part) in line.split('\'').enumerate() {
            if number % 2 == 1 {
                command.arg(part)
            } else {
                command.args(part.split(' ').filter(|word| !word.is_empty()))
            };
        }
        command.env("BERTH_SOCKET", self.dir.join("run/berth.sock")).env_remove("BERTH_CONFIG");
        command
    }

    pub fn spawn(&self, line: &str) -> Running {
        Running::start(self.command(line), b"")
    }

    /// The stdout of a command that must succeed.
    #[track_caller]
    pub fn ok(&self, line: &str) -> String {
        self.spawn(line).expect(0).stdout
    }

    /// The stderr of a command that must end with this status.
    #[track_caller]
    pub fn fails(&self, code: i32, line: &str) -> String {
        self.spawn(line).expect(code).stderr
    }

    #[track_caller]
    pub fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.ok(&format!("{line} --json"))).unwrap()
    }

    #[track_caller]
    pub fn set_secret(&self, name: &str, value: &str) {
        Running::start(self.command(&format!("secret set {name}")), value.as_bytes()).expect(0);
    }

    /// `create("db --size 1GiB")` makes a volume on the plugin `san`.
    #[track_caller]
    pub fn create(&self, line: &str) {
        self.ok(&format!("volume create {line} --plugin san"));
    }

    /// `mount("db --for app")` gives the path.
    #[track_caller]
    pub fn mount(&self, line: &str) -> PathBuf {
        self.ok(&format!("mount {line}")).trim_end().into()
    }

    #[track_caller]
    pub fn volume(&self, name: &str) -> Value {
        self.json(&format!("volume inspect {name}"))
    }

    /// The names of all volumes, in order.
    #[track_caller]
    pub fn volumes(&self) -> Vec<String> {
        self.column("volume ls", "name")
    }

    /// One field of each entry of a list, sorted.
    #[track_caller]
    pub fn column(&self, line: &str, field: &str) -> Vec<String> {
        let listed = self.json(line);
        let mut column: Vec<_> = listed.as_array().unwrap().iter().map(|entry| text(&entry[field])).collect();
        column.sort();
        column
    }

    /// Such as `app:mounted backup:pending`, in order of consumer.
    #[track_caller]
    pub fn claims(&self, volume: &str) -> String {
        let show = |claim: &Value| format!("{}:{}", text(&claim["consumer"]), text(&claim["state"]));
        let mut claims: Vec<_> = self.volume(volume)["claims"].as_array().unwrap().iter().map(show).collect();
        claims.sort();
        claims.join(" ")
    }

    #[track_caller]
    pub fn is_down(&self, volume: &str) -> bool {
        let volume = self.volume(volume);
        volume["claims"] == json!([]) && volume["attachments"] == json!([])
    }

    #[track_caller]
    pub fn await_claims(&self, volume: &str, wanted: &str) {
        super::until_equal(|| self.claims(volume), wanted);
    }

    /// The consumers that wait in line, first to last.
    #[track_caller]
    pub fn queue(&self) -> String {
        let line = self.json("status")["queue"].take();
        line.as_array().unwrap().iter().map(|entry| text(&entry["consumer"])).collect::<Vec<_>>().join(" ")
    }

    /// Waits until `status` lists a problem that mentions `part`, and gives that problem.
    #[track_caller]
    pub fn await_problem(&self, part: &str) -> String {
        let mut found = String::new();
        let look = || {
            let problems = self.json("status")["problems"].take();
            found.extend(problems.as_array().unwrap().iter().map(Value::to_string).find(|it| it.contains(part)));
            if found.is_empty() { problems.to_string() } else { part.to_owned() }
        };
        super::until_equal(look, part);
        found
    }

    #[track_caller]
    pub fn await_no_problem(&self) {
        super::until_equal(|| self.json("status")["problems"].take(), json!([]));
    }

    #[track_caller]
    pub fn await_plugin(&self, name: &str, state: &str) {
        super::until_equal(|| self.json(&format!("plugin inspect {name}"))["state"].take(), state);
    }

    /// Waits until the volume's present step has failed this often.
    #[track_caller]
    pub fn await_attempts(&self, volume: &str, least: u64) {
        until(|| self.volume(volume)["error"]["attempts"].as_u64() >= Some(least));
    }

    /// Waits until the volume's error mentions `part`, and gives it.
    #[track_caller]
    pub fn await_error(&self, volume: &str, part: &str) -> Value {
        let mut error = Value::Null;
        let look = || {
            error = self.volume(volume)["error"].take();
            if error.to_string().contains(part) { part.to_owned() } else { error.to_string() }
        };
        super::until_equal(look, part);
        error
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        let Some(mut process) = self.process.take() else { return };
        self.array.excuse_overlaps();
        let _ = process.kill();
        let status = wait(&mut process);
        let ended_well = status.success() || status.signal() == Some(libc::SIGKILL);
        assert!(ended_well || std::thread::panicking(), "the agent ended with {status}");
    }
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_else(|| panic!("{value} is not a string")).into()
}

fn is_covered(point: &Path) -> bool {
    let field = format!(" {} ", point.display());
    read("/proc/self/mountinfo").lines().any(|line| line.contains(&field) && line.contains(" tmpfs berth:"))
}

#[track_caller]
fn wait(child: &mut Child) -> ExitStatus {
    until(|| child.try_wait().unwrap().is_some());
    child.wait().unwrap()
}

/// A command under way. Its output goes to files, so it never waits for a reader.
pub struct Running {
    pub child: Child,
    shown: String,
    output: [File; 2],
}

pub struct Ended {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Running {
    pub fn start(mut command: Command, input: &[u8]) -> Self {
        let [mut stdin, stdout, stderr] = [(); 3].map(|()| tempfile::tempfile().unwrap());
        stdin.write_all(input).and_then(|()| stdin.rewind()).unwrap();
        command.stdin(stdin).stdout(stdout.try_clone().unwrap()).stderr(stderr.try_clone().unwrap());
        let shown = format!("{:?}", command.get_args().collect::<Vec<_>>());
        Self { child: command.spawn().unwrap(), shown, output: [stdout, stderr] }
    }

    #[track_caller]
    pub fn finish(mut self) -> Ended {
        let code = wait(&mut self.child).code();
        let [stdout, stderr] =
            self.output.map(|mut file| file.rewind().and_then(|()| std::io::read_to_string(file)).unwrap());
        Ended { code, stdout, stderr }
    }

    #[track_caller]
    pub fn expect(self, code: i32) -> Ended {
        let shown = self.shown.clone();
        let ended = self.finish();
        assert_eq!(ended.code, Some(code), "berth {shown}: {}{}", ended.stdout, ended.stderr);
        ended
    }
}
