//! A real etcd on loopback, for the tests of the link and of whole clusters. Its ports are fixed, so every test that
//! uses it runs in a network namespace of its own.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

/// Long enough for a machine that is badly overloaded. Only a failing test waits it out.
pub const TIMEOUT: Duration = Duration::from_secs(120);

pub struct Etcd {
    dir: TempDir,
    members: Vec<Option<Child>>,
}

impl Etcd {
    pub fn start(members: usize) -> Self {
        let mut etcd = Self { dir: TempDir::new().unwrap(), members: (0..members).map(|_| None).collect() };
        etcd.resume();
        etcd
    }

    pub fn addresses(&self) -> Vec<String> {
        (0..self.members.len()).map(client_address).collect()
    }

    pub fn data_dir(&self, member: usize) -> PathBuf {
        self.dir.path().join(member.to_string())
    }

    /// Starts the members that do not run, and waits until all of them serve.
    pub fn resume(&mut self) {
        let peers: Vec<_> =
            (0..self.members.len()).map(|member| format!("127.0.0.1:{}", 12380 + 10 * member)).collect();
        for member in 0..self.members.len() {
            let mut command =
                command(member, &peers, &format!("http://{}", client_address(member)), &self.data_dir(member));
            self.members[member].get_or_insert_with(|| command.spawn().unwrap());
        }
        for member in 0..self.members.len() {
            post(member, "kv/range", r#"{"key":"AA=="}"#);
        }
    }

    pub fn kill(&mut self, member: usize) {
        if let Some(mut child) = self.members[member].take() {
            child.kill().unwrap();
            child.wait().unwrap();
        }
    }

    /// The member keeps its connections open and answers nothing, as one behind a broken cable does.
    pub fn freeze(&self, member: usize) {
        kill_process(Pid::from_child(self.members[member].as_ref().unwrap()), Signal::STOP).unwrap();
    }

    /// Starts again with nothing stored.
    pub fn empty(&mut self) {
        for member in 0..self.members.len() {
            self.kill(member);
            fs::remove_dir_all(self.data_dir(member)).unwrap();
        }
        self.resume();
    }

    pub fn revision(&self) -> i64 {
        post(0, "kv/range", r#"{"key":"AA=="}"#)["header"]["revision"].as_str().unwrap().parse().unwrap()
    }

    /// Raises or clears the alarm with which etcd refuses writes once its database is full.
    pub fn set_full(&self, is_full: bool) {
        let member = post(0, "kv/range", r#"{"key":"AA=="}"#)["header"]["member_id"].take();
        let action = if is_full { "ACTIVATE" } else { "DEACTIVATE" };
        post(0, "maintenance/alarm", &format!(r#"{{"action":"{action}","memberID":{member},"alarm":"NOSPACE"}}"#));
    }

    /// Turns authentication on, with a user who may use the keys under `prefix` and no others.
    pub fn require_password(&self, user: &str, password: &str, prefix: &str) {
        control("user add root:root");
        control("user grant-role root root");
        control(&format!("user add {user}:{password}"));
        control(&format!("role add {user}"));
        control(&format!("role grant-permission {user} --prefix=true readwrite {prefix}"));
        control(&format!("user grant-role {user} {user}"));
        control("auth enable");
    }

    /// Makes the user anew, so that etcd refuses its tokens as it does those that have expired.
    pub fn end_tokens(&self, user: &str, password: &str) {
        control(&format!("--user root:root user delete {user}"));
        control(&format!("--user root:root user add {user}:{password}"));
        control(&format!("--user root:root user grant-role {user} {user}"));
    }

    /// Saves a backup, for [`Self::restore`].
    pub fn back_up(&self) {
        control(&format!("snapshot save {}", self.dir.path().join("backup").display()));
    }

    /// Puts the backup in place of the data of an etcd with one member.
    pub fn restore(&mut self) {
        self.kill(0);
        let (backup, data) = (self.dir.path().join("backup"), self.data_dir(0));
        fs::remove_dir_all(&data).unwrap();
        let peer = "http://127.0.0.1:12380";
        let member = format!("--name m0 --initial-cluster m0={peer} --initial-advertise-peer-urls {peer}");
        control(&format!("snapshot restore {} --data-dir {} {member}", backup.display(), data.display()));
        self.resume();
    }

    /// Drops all history.
    pub fn compact(&self) {
        post(0, "kv/compaction", &format!(r#"{{"revision":{},"physical":true}}"#, self.revision()));
    }
}

impl Drop for Etcd {
    fn drop(&mut self) {
        (0..self.members.len()).for_each(|member| self.kill(member));
    }
}

/// Runs one of the members that listen to each other at `peers`.
pub fn command(member: usize, peers: &[String], client_url: &str, data_dir: &Path) -> Command {
    let all: Vec<_> = peers.iter().enumerate().map(|(number, peer)| format!("m{number}=http://{peer}")).collect();
    let peer_url = format!("http://{}", peers[member]);
    let mut command = Command::new("etcd");
    command.args(["--name", &format!("m{member}"), "--data-dir"]).arg(data_dir);
    command.args(["--listen-client-urls", client_url, "--advertise-client-urls", client_url]);
    command.args(["--listen-peer-urls", &peer_url, "--initial-advertise-peer-urls", &peer_url]);
    command.args(["--initial-cluster", &all.join(","), "--heartbeat-interval=50", "--election-timeout=500"]);
    command.arg("--pre-vote=true").stdout(Stdio::null()).stderr(Stdio::null());
    command
}

/// The body of the answer to an HTTP request, if it succeeded.
pub fn http(address: &str, method_and_path: &str, body: &str) -> Option<String> {
    let mut stream = TcpStream::connect(address).ok()?;
    stream.set_read_timeout(Some(Duration::from_secs(20))).ok()?;
    let request = format!("{method_and_path} HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}", body.len());
    stream.write_all(request.as_bytes()).ok()?;
    let mut response = String::new();
    stream.read_to_string(&mut response).ok()?;
    Some(response.strip_prefix("HTTP/1.0 200")?.split_once("\r\n\r\n")?.1.to_owned())
}

fn control(words: &str) {
    let mut command = Command::new("etcdctl");
    command.args(["--endpoints", &client_address(0), "--command-timeout=60s", "--dial-timeout=60s"]);
    let run = command.args(words.split(' ')).output().unwrap();
    assert!(run.status.success(), "etcdctl {words}: {}", String::from_utf8_lossy(&run.stderr));
}

fn client_address(member: usize) -> String {
    format!("127.0.0.1:{}", 12379 + 10 * member)
}

/// Calls etcd's JSON gateway until it answers.
fn post(member: usize, path: &str, body: &str) -> serde_json::Value {
    let deadline = Instant::now() + TIMEOUT;
    loop {
        if let Some(answer) = http(&client_address(member), &format!("POST /v3/{path}"), body) {
            return serde_json::from_str(&answer).unwrap();
        }
        assert!(Instant::now() < deadline, "etcd member {member} does not answer {path}");
        thread::sleep(Duration::from_millis(50));
    }
}
