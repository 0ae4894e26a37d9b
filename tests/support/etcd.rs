//! A real etcd on loopback, for the tests of the link and of whole clusters. Its ports are fixed, so every test that
//! uses it runs in a network namespace of its own.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, io, thread};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

const INSIDE: &str = "BERTH_TEST_IN_PRIVATE_NETWORK";

/// Long enough for a machine that is badly overloaded. Only a failing test waits it out.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// Runs the calling test again in new namespaces, and `test` there. Nothing that it starts outlives it.
pub fn in_private_network(test: impl FnOnce()) {
    if env::var_os(INSIDE).is_some() {
        return test();
    }
    let isolated = |script: &str| {
        let mut command = Command::new("unshare");
        command.args((!rustix::process::geteuid().is_root()).then_some("--map-root-user"));
        command.args(["--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c"]);
        command.arg(format!("ip link set lo up && {script}")).env(INSIDE, "1");
        command
    };
    let name = thread::current().name().unwrap().to_owned();
    if !isolated("etcd --version").output().is_ok_and(|probe| probe.status.success()) {
        let lack = format!("{name} needs etcd, ip, unshare and the right to make namespaces");
        assert!(env::var_os("CI").is_none_or(|ci| ci != "true"), "{lack}");
        // Not eprintln, whose output the test runner hides.
        return writeln!(io::stderr(), "SKIPPED: {lack}").unwrap();
    }
    let run = isolated(r#""$0" --exact "$1""#).arg(env::current_exe().unwrap()).arg(&name).output().unwrap();
    let output = String::from_utf8_lossy(&run.stdout) + String::from_utf8_lossy(&run.stderr);
    assert!(run.status.success() && output.contains(" 1 passed"), "{output}");
}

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
        let peer = |member| format!("http://127.0.0.1:{}", 12380 + 10 * member);
        let peers: Vec<_> = (0..self.members.len()).map(|member| format!("m{member}={}", peer(member))).collect();
        for member in 0..self.members.len() {
            let client = format!("http://{}", client_address(member));
            let mut command = Command::new("etcd");
            command.args(["--name", &format!("m{member}"), "--data-dir"]).arg(self.data_dir(member));
            command.args(["--listen-client-urls", &client, "--advertise-client-urls", &client]);
            command.args(["--listen-peer-urls", &peer(member), "--initial-advertise-peer-urls", &peer(member)]);
            command.args(["--initial-cluster", &peers.join(","), "--heartbeat-interval=50", "--election-timeout=500"]);
            self.members[member]
                .get_or_insert_with(|| command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());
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

fn client_address(member: usize) -> String {
    format!("127.0.0.1:{}", 12379 + 10 * member)
}

/// Calls etcd's JSON gateway until it answers.
fn post(member: usize, path: &str, body: &str) -> serde_json::Value {
    let attempt = || {
        let mut stream = TcpStream::connect(client_address(member)).ok()?;
        stream.set_read_timeout(Some(Duration::from_secs(20))).ok()?;
        let request = format!("POST /v3/{path} HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}", body.len());
        stream.write_all(request.as_bytes()).ok()?;
        let mut response = String::new();
        stream.read_to_string(&mut response).ok()?;
        serde_json::from_str(response.strip_prefix("HTTP/1.0 200")?.split_once("\r\n\r\n")?.1).ok()
    };
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(answer) = attempt() {
            return answer;
        }
        assert!(Instant::now() < deadline, "etcd member {member} does not answer {path}");
        thread::sleep(Duration::from_millis(50));
    }
}
