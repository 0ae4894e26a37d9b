//! The peer: one Nomad process that is server and client, driven through its HTTP API.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::agent::VOLUME_BYTES;
use crate::process::{PATIENCE, Process};
use crate::{Bench, Result, find_program, plugin};

const ADDRESS: &str = "127.0.0.1:4646";
const POLL: Duration = Duration::from_millis(2);

pub struct Nomad {
    pub process: Process,
    program: PathBuf,
    dir: PathBuf,
    /// What a claim's task runs.
    sleep: PathBuf,
    /// How many there have been. Each sleeps for a time of its own, which tells its process from the others.
    tasks: u32,
    earlier_groups: Vec<PathBuf>,
}

impl Nomad {
    /// `None` if Nomad is left out.
    pub fn start(bench: &Bench) -> Result<Option<Self>> {
        let Some(program) = bench.nomad.clone() else { return Ok(None) };
        let (dir, sleep) = (bench.new_dir()?, find_program("sleep").ok_or("no sleep on the PATH")?);
        fs::write(dir.join("nomad.json"), config(&dir, &sleep)?.to_string())?;
        let earlier_groups = control_groups();
        Ok(Some(Self { process: launch(&program, &dir)?, program, dir, sleep, tasks: 0, earlier_groups }))
    }

    /// The time from the start of the process to its first answer from its records.
    pub fn restart(&mut self) -> Result<Duration> {
        self.process.stop(Signal::KILL)?;
        let started = Instant::now();
        self.process = launch(&self.program, &self.dir)?;
        Ok(started.elapsed())
    }

    /// Nomad takes a plugin only as one of its own tasks.
    pub fn run_plugin(&mut self, command: &str) -> Result<()> {
        let base = self.dir.join("nomad/client/csi/monolith/bench");
        let task = json!({
            "Driver": "raw_exec",
            "Config": { "command": plugin::write_script(&self.dir, command)? },
            "CSIPluginConfig": { "ID": "bench", "Type": "monolith", "StagePublishBaseDir": base },
        });
        submit("plugin", task, json!({}))?;
        let is_healthy = |plugin: Value| plugin["ControllersHealthy"] == 1 && plugin["NodesHealthy"] == 1;
        self.process.until(Duration::from_millis(100), || get("/v1/plugin/csi/bench").is_ok_and(is_healthy))
    }

    pub fn lifecycle(&mut self, name: &str) -> Result<()> {
        self.bring_up(name)?;
        request("DELETE", &format!("/v1/job/{name}"), &Value::Null)?;
        let is_empty = |claims: &Value| claims.as_object().is_none_or(|claims| claims.is_empty());
        let is_free = |volume: &Value| is_empty(&volume["WriteAllocs"]) && is_empty(&volume["ReadAllocs"]);
        follow(&format!("/v1/volume/csi/{name}"), is_free)?;
        request("DELETE", &format!("/v1/volume/csi/{name}/delete"), &Value::Null).map(drop)
    }

    /// Creates a volume and mounts it, which in Nomad takes a running task.
    pub fn bring_up(&mut self, name: &str) -> Result<()> {
        let (access, attachment) = ("single-node-writer", "file-system");
        let volume = json!({
            "ID": name, "Name": name, "PluginID": "bench", "RequestedCapacityMin": VOLUME_BYTES,
            "RequestedCapabilities": [{ "AccessMode": access, "AttachmentMode": attachment }],
        });
        request("PUT", &format!("/v1/volume/csi/{name}/create"), &json!({ "Volumes": [volume] }))?;
        self.tasks += 1;
        let seconds = (3600 + self.tasks).to_string();
        let task = json!({
            "Driver": "exec",
            // As the first process of a namespace, sleep would ignore SIGTERM.
            "Config": { "command": self.sleep, "args": [&seconds], "pid_mode": "host" },
            "VolumeMounts": [{ "Volume": "data", "Destination": "/data" }],
        });
        let claim = json!({ "Type": "csi", "Source": name, "AccessMode": access, "AttachmentMode": attachment });
        submit(name, task, json!({ "data": claim }))?;
        // Nomad's API would tell of the start up to a second late.
        let command = format!("{}\0{seconds}\0", self.sleep.display());
        let is_task =
            |process: fs::DirEntry| fs::read(process.path().join("cmdline")).is_ok_and(|it| it == command.as_bytes());
        self.process.until(POLL, || fs::read_dir("/proc").into_iter().flatten().flatten().any(is_task))
    }
}

impl Drop for Nomad {
    /// Tasks outlive a Nomad that is merely killed, and their control groups outlive our namespaces.
    fn drop(&mut self) {
        let jobs = get("/v1/jobs").unwrap_or_default();
        let mut names: Vec<_> = jobs.as_array().into_iter().flatten().filter_map(|job| job["ID"].as_str()).collect();
        names.sort_by_key(|name| *name == "plugin");
        for name in names {
            let have_ended = |tasks: &Value| tasks.as_array().is_some_and(|tasks| !tasks.iter().any(is_alive));
            let _ = request("DELETE", &format!("/v1/job/{name}"), &Value::Null);
            let _ = follow(&format!("/v1/job/{name}/allocations"), have_ended);
        }
        let _ = self.process.stop(Signal::KILL);
        for group in control_groups().iter().rev().filter(|group| !self.earlier_groups.contains(group)) {
            let _ = fs::remove_dir(group);
        }
    }
}

/// Nomad's, of either version, parents first.
fn control_groups() -> Vec<PathBuf> {
    let below = |dir: &Path| fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
    let root = Path::new("/sys/fs/cgroup");
    let mut groups: Vec<_> = below(root).map(|controller| controller.join("nomad")).collect();
    groups.push(root.join("nomad.slice"));
    let mut found = Vec::new();
    while let Some(group) = groups.pop() {
        if group.is_dir() {
            groups.extend(below(&group));
            found.push(group);
        }
    }
    found
}

fn is_alive(task: &Value) -> bool {
    task["ClientStatus"] == "running" || task["ClientStatus"] == "pending"
}

fn config(dir: &Path, sleep: &Path) -> Result<Value> {
    // By default every task gets a copy of /usr, which would take Nomad seconds.
    let libraries = String::from_utf8(Command::new("ldd").arg(sleep).output()?.stdout)?;
    let files = libraries.split_whitespace().filter(|word| word.starts_with('/')).chain(sleep.to_str());
    let mut chroot = serde_json::Map::new();
    for file in files {
        chroot.insert(fs::canonicalize(file)?.display().to_string(), file.into());
    }
    Ok(json!({
        "data_dir": dir.join("nomad"),
        "log_level": "error",
        "disable_update_check": true,
        "bind_addr": "127.0.0.1",
        "advertise": { "http": "127.0.0.1", "rpc": "127.0.0.1", "serf": "127.0.0.1" },
        "consul": { "auto_advertise": false, "server_auto_join": false, "client_auto_join": false },
        "server": { "enabled": true, "bootstrap_expect": 1 },
        "client": {
            "enabled": true,
            "network_interface": "lo",
            "cpu_total_compute": 4000,
            "chroot_env": chroot,
            // Left to itself it calls cloud metadata services, and the host's Docker.
            "options": {
                "fingerprint.denylist": "env_aws,env_gce,env_azure,env_digitalocean,consul,vault",
                "driver.allowlist": "exec,raw_exec",
            },
        },
        "plugin": [{ "raw_exec": [{ "config": [{ "enabled": true }] }] }],
    }))
}

fn launch(program: &Path, dir: &Path) -> Result<Process> {
    let mut command = Command::new(program);
    command.args(["agent", "-config"]).arg(dir.join("nomad.json"));
    let mut process = Process::spawn(&mut command, &dir.join("nomad.log"))?;
    // A request that arrives before the election sleeps through a retry interval, which would count against Nomad.
    process.until(POLL, || get("/v1/status/leader?stale").is_ok_and(|leader| leader != ""))?;
    process.until(POLL, || get("/v1/volumes?type=csi").is_ok())?;
    Ok(process)
}

fn submit(name: &str, mut task: Value, volumes: Value) -> Result<()> {
    task["Name"] = "task".into();
    task["Resources"] = json!({ "CPU": 20, "MemoryMB": 128 });
    task["LogConfig"] = json!({ "Disabled": true });
    let group = json!({ "Name": "group", "Tasks": [task], "Volumes": volumes, "Update": { "MaxParallel": 0 } });
    request("PUT", "/v1/jobs", &json!({ "Job": { "ID": name, "TaskGroups": [group] } })).map(drop)
}

/// Waits by blocking queries. They are short, so that a change which wakes none does not count against Nomad.
fn follow(path: &str, condition: impl Fn(&Value) -> bool) -> Result<()> {
    let (mut index, deadline) = (0, Instant::now() + PATIENCE / 10);
    while Instant::now() < deadline {
        let (state, seen) = request("GET", &format!("{path}?index={index}&wait=10ms"), &Value::Null)?;
        if condition(&state) {
            return Ok(());
        }
        index = seen;
    }
    Err(format!("Nomad's {path} stays at {}", get(path)?).into())
}

fn get(path: &str) -> Result<Value> {
    Ok(request("GET", path, &Value::Null)?.0)
}

/// The answer, and the index of Nomad's state that it is from.
fn request(method: &str, path: &str, body: &Value) -> Result<(Value, u64)> {
    let body = if body.is_null() { String::new() } else { body.to_string() };
    let mut stream = TcpStream::connect(ADDRESS)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.write_all(format!("{method} {path} HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}", body.len()).as_bytes())?;
    let mut response = String::new();
    stream.read_to_string(&mut response)?;
    match response.split_once("\r\n\r\n") {
        Some((head, body)) if head.starts_with("HTTP/1.0 200") => {
            let index = head.lines().find_map(|line| line.strip_prefix("X-Nomad-Index: ")?.parse().ok());
            Ok((serde_json::from_str(body).unwrap_or_default(), index.unwrap_or(0)))
        }
        _ => Err(format!("Nomad answered {method} {path} with {response}").into()),
    }
}
