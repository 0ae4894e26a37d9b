//! Namespaces, a link with a stand-in for its engine, and a relay that can fail in ways that etcd will not on mount request.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{env, thread};

use crossbeam_channel::{Receiver, unbounded};
use grpcio::Environment;

use super::server::TIMEOUT;
use crate::cluster::Link;
use crate::cluster::dial::Dialer;
use crate::cluster::etcd::EtcdMember;
use crate::config::{ClusterConfig, LoginConfig};
use crate::model::{
    Change, Commit, EtcdHealth, FromEtcd, Guard, Key, Lease, Record, SealedSecret, ToEtcd, Transaction,
};
use crate::proto::etcd::{PutRequest, RequestOp, TxnRequest};

const INSIDE: &str = "BERTH_TEST_IN_PRIVATE_NETWORK";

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

pub fn secret(name: &str, value: &str) -> Record {
    Record::Secret(Arc::new(SealedSecret { name: name.parse().unwrap(), sealed: value.into() }))
}

pub fn key(name: &str) -> Key {
    Key::Secret(name.parse().unwrap())
}

pub fn dial(address: &str) -> EtcdMember {
    Dialer::new(Arc::new(Environment::new(1)), None, None).unwrap().dial(address)
}

/// Writes as another program would.
pub fn put_raw(address: &str, key: &str, value: &str) {
    let put = PutRequest { key: key.into(), value: value.into(), ..Default::default() };
    let success = vec![RequestOp { put: Some(put).into(), ..Default::default() }];
    dial(address).txn(&TxnRequest { success, ..Default::default() }, TIMEOUT).unwrap();
}

/// Keeps what an engine would know.
pub struct Node {
    pub link: Link,
    news: Receiver<FromEtcd>,
    pub started: Instant,
    pub records: BTreeMap<Key, Record>,
    pub revision: i64,
    pub snapshots: usize,
    /// The size of each transaction that was delivered.
    pub batches: Vec<usize>,
    pub leases: Vec<(Lease, Duration)>,
    pub fault: Option<String>,
    pub health: EtcdHealth,
}

impl Node {
    /// Returns at once.
    pub fn launch(etcd: &[String], prefix: &str, seconds: u64) -> Self {
        Self::launch_as(None, etcd, prefix, seconds)
    }

    pub fn launch_as(login: Option<LoginConfig>, etcd: &[String], prefix: &str, seconds: u64) -> Self {
        let config = ClusterConfig {
            etcd: etcd.to_vec(),
            prefix: prefix.into(),
            node_timeout: Duration::from_secs(seconds),
            fence_command: Vec::new(),
            secret_key_file: None,
            tls: None,
            login,
            watchdog: None,
            restart_grace: Duration::ZERO,
            rejoin: false,
            import_volumes: false,
        };
        let ((sender, news), started) = (unbounded(), Instant::now());
        let sink = Arc::new(move |message| drop(sender.send(message)));
        let link = Link::start(Arc::new(Environment::new(1)), &config, started, sink).unwrap();
        let (records, batches, leases, health) = Default::default();
        Self { link, news, started, records, revision: 0, snapshots: 0, batches, leases, fault: None, health }
    }

    pub fn start(etcd: &[String], prefix: &str, seconds: u64) -> Self {
        let mut node = Self::launch(etcd, prefix, seconds);
        node.until(|node| node.snapshots > 0 && !node.leases.is_empty());
        node
    }

    pub fn lease(&self) -> Lease {
        self.leases.last().unwrap().0
    }

    pub fn has(&self, name: &str) -> bool {
        self.records.contains_key(&key(name))
    }

    pub fn until(&mut self, condition: impl Fn(&Self) -> bool) {
        let deadline = Instant::now() + TIMEOUT;
        while !condition(self) {
            self.handle(deadline);
        }
    }

    /// Asks again while the outcome is unknown, as it can be on a slow machine.
    pub fn commit(&mut self, guards: Vec<Guard>, writes: Vec<(Change, Option<Lease>)>) -> Commit {
        let (transaction, deadline) = (Transaction { guards, writes }, Instant::now() + TIMEOUT);
        loop {
            match self.ask(ToEtcd::Commit { id: 1, transaction: transaction.clone() }, deadline) {
                FromEtcd::Committed { outcome: Commit::Unknown(_), .. } => thread::sleep(Duration::from_millis(100)),
                FromEtcd::Committed { id: 1, outcome } => return outcome,
                other => panic!("{other:?}"),
            }
        }
    }

    pub fn put(&mut self, name: &str) -> i64 {
        match self.commit(Vec::new(), vec![(Change::Put(secret(name, name)), None)]) {
            Commit::Done(revision) => revision,
            other => panic!("{other:?}"),
        }
    }

    pub fn try_catch_up(&mut self) -> Result<(), String> {
        match self.ask(ToEtcd::CatchUp { id: 2 }, Instant::now() + TIMEOUT) {
            FromEtcd::CaughtUp { id: 2, outcome } => outcome,
            other => panic!("{other:?}"),
        }
    }

    pub fn catch_up(&mut self) {
        let deadline = Instant::now() + TIMEOUT;
        while let Err(error) = self.try_catch_up() {
            assert!(Instant::now() < deadline, "{error}");
            thread::sleep(Duration::from_millis(100));
        }
    }

    pub fn ask(&mut self, message: ToEtcd, deadline: Instant) -> FromEtcd {
        self.link.send(message);
        loop {
            if let Some(answer) = self.handle(deadline) {
                return answer;
            }
        }
    }

    /// Takes in one message, and hands it on if it is an answer.
    fn handle(&mut self, deadline: Instant) -> Option<FromEtcd> {
        assert!(Instant::now() < deadline, "waited in vain; the fault is {:?}", self.fault);
        match self.news.recv_deadline(deadline).ok()? {
            FromEtcd::Snapshot { revision, records } => {
                self.records = records.into_iter().map(|(record, _)| (record.key(), record)).collect();
                (self.revision, self.snapshots) = (revision, self.snapshots + 1);
            }
            FromEtcd::Changed { revision, changes } => {
                assert!(revision > self.revision, "revision {revision} came after {}", self.revision);
                self.revision = revision;
                self.batches.push(changes.len());
                for change in changes {
                    match change {
                        Change::Put(record) => self.records.insert(record.key(), record),
                        Change::Delete(key) => self.records.remove(&key),
                    };
                }
            }
            FromEtcd::Leased { lease, until } => self.leases.push((lease, until)),
            FromEtcd::Fault(fault) => self.fault = fault,
            FromEtcd::Health(health) => self.health = health,
            answer => return Some(answer),
        }
        None
    }
}

/// Stands between a link and etcd.
pub struct Relay {
    pub address: String,
    is_cut: Arc<AtomicBool>,
    stalls_watch: Arc<AtomicBool>,
}

impl Relay {
    /// The stream that is stalled is the next one to mention this.
    pub const BAIT: &str = "bait";

    pub fn start(etcd: String) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (is_cut, stalls_watch) = <(Arc<AtomicBool>, Arc<AtomicBool>)>::default();
        let address = listener.local_addr().unwrap().to_string();
        let relay = Self { address, is_cut: is_cut.clone(), stalls_watch: stalls_watch.clone() };
        thread::spawn(move || {
            for client in listener.incoming().flatten().filter(|_| !is_cut.load(Ordering::SeqCst)) {
                let Ok(server) = TcpStream::connect(&etcd) else { continue };
                let (mut from, mut to) = (client.try_clone().unwrap(), server.try_clone().unwrap());
                thread::spawn(move || io::copy(&mut from, &mut to));
                let (is_cut, stalls_watch) = (is_cut.clone(), stalls_watch.clone());
                thread::spawn(move || {
                    let _ = pass_frames(&server, &client, &is_cut, &stalls_watch);
                    client.shutdown(Shutdown::Both)
                });
            }
        });
        relay
    }

    /// While it is cut, nothing that etcd says arrives.
    pub fn cut(&self, is_cut: bool) {
        self.is_cut.store(is_cut, Ordering::SeqCst);
    }

    /// Silences one stream, and leaves its connection healthy.
    pub fn stall_watch(&self) {
        self.stalls_watch.store(true, Ordering::SeqCst);
    }
}

fn pass_frames(mut from: &TcpStream, mut to: &TcpStream, is_cut: &AtomicBool, stalls: &AtomicBool) -> io::Result<()> {
    let mut stalled = None;
    loop {
        // HTTP/2: three bytes of length, the type, the flags, and four bytes that name the stream.
        let mut head = [0; 9];
        from.read_exact(&mut head)?;
        let mut body = vec![0; u32::from_be_bytes([0, head[0], head[1], head[2]]) as usize];
        from.read_exact(&mut body)?;
        if is_cut.load(Ordering::SeqCst) {
            return Ok(());
        }
        let stream = head[5..].to_vec();
        if String::from_utf8_lossy(&body).contains(Relay::BAIT) && stalls.swap(false, Ordering::SeqCst) {
            stalled = Some(stream.clone());
        }
        if stalled != Some(stream) {
            to.write_all(&[&head[..], &body].concat())?;
        }
    }
}
