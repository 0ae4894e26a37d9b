//! Runs the agent under measurement, and drives it through its API.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};
use rustix::process::Signal;

use crate::process::Process;
use crate::proto::berth::{
    CreateVolumeRequest, ListRequest, MountRequest, NameRequest, Operation, ScheduleSpec, SetScheduleRequest, Source,
    UnmountRequest, VolumeSpec,
};
use crate::proto::berth_grpc::BerthClient;
use crate::report::in_parallel;
use crate::{Bench, Result, noop};

pub const VOLUME_BYTES: u32 = 1 << 20;
/// The agent's `max_calls`, and the floor's threads wherever it is compared under load.
pub const CONCURRENCY: usize = 8;

pub fn mount_tmpfs(dir: &Path) -> Result<()> {
    Ok(mount("tmpfs", dir, "tmpfs", MountFlags::empty(), None)?)
}

/// Does to a run directory what a reboot does.
pub fn wipe(run_dir: &Path) -> Result<()> {
    unmount(run_dir, UnmountFlags::DETACH)?;
    mount_tmpfs(run_dir)
}

pub struct Agent {
    pub process: Process,
    pub api: Api,
    pub dir: PathBuf,
    /// From the start of the process to its first answer from its records.
    pub start_time: Duration,
}

impl Agent {
    /// Its plugins are `p0`, `p1` and so on.
    pub fn start(bench: &Bench, sockets: &[&Path]) -> Result<Self> {
        Self::start_in(bench, bench.new_dir()?, sockets)
    }

    pub fn start_in(bench: &Bench, dir: PathBuf, sockets: &[&Path]) -> Result<Self> {
        let mut config = String::new();
        for name in ["state", "run", "secrets", "volumes", "hooks"] {
            config += &format!("{name}_dir = {:?}\n", dir.join(name));
            fs::create_dir(dir.join(name))?;
        }
        for (number, socket) in sockets.iter().enumerate() {
            config += &format!("[plugins.p{number}]\nsocket = {socket:?}\nmax_calls = {CONCURRENCY}\n");
        }
        fs::write(dir.join("berth.toml"), config)?;
        mount_tmpfs(&dir.join("run"))?;
        let mut agent = Self::launch(bench, dir)?;
        let is_ready = || {
            let list = agent.api.0.list_plugins(&Default::default());
            list.is_ok_and(|list| list.plugins.iter().all(|plugin| plugin.state == "ready"))
        };
        agent.process.until(Duration::from_millis(10), is_ready)?;
        Ok(agent)
    }

    /// Starts an agent on the config and state that are in `dir`.
    pub fn launch(bench: &Bench, dir: PathBuf) -> Result<Self> {
        let mut command = Command::new(&bench.berth);
        // The log is a file, and its lines would count as the agent's writes to the disk.
        command.args(["run", "--config"]).arg(dir.join("berth.toml")).env("BERTH_LOG", "error");
        let (socket, started) = (dir.join("run/berth.sock"), Instant::now());
        let mut process = Process::spawn(&mut command, &dir.join("berth.log"))?;
        process.until_listening(&socket)?;
        let api = Api(BerthClient::new(bench.connect(&socket)));
        api.0.list_volumes(&ListRequest { page_size: 1, ..Default::default() })?;
        Ok(Self { process, api, dir, start_time: started.elapsed() })
    }

    pub fn restart(&mut self, bench: &Bench) -> Result<Duration> {
        self.process.stop(Signal::TERM)?;
        *self = Self::launch(bench, self.dir.clone())?;
        Ok(self.start_time)
    }

    /// Another client, with its own connection.
    pub fn connect(&self, bench: &Bench) -> Api {
        Api(BerthClient::new(bench.connect(&self.dir.join("run/berth.sock"))))
    }
}

pub struct Api(pub BerthClient);

impl Api {
    pub fn create(&self, name: &str) -> Result<()> {
        done(self.0.create_volume(&creation(name, "p0"))?)
    }

    pub fn create_shared(&self, name: &str) -> Result<()> {
        let mut request = creation(name, "p0");
        request.spec.mut_or_insert_default().sharing = Some("all".into());
        done(self.0.create_volume(&request)?)
    }

    pub fn unmount(&self, consumer: &str) -> Result<()> {
        done(self.0.unmount(&UnmountRequest { consumer: consumer.into(), ..Default::default() })?)
    }

    pub fn mount(&self, name: &str, consumer: &str) -> Result<()> {
        let sources = vec![Source { name: name.into(), ..Default::default() }];
        done(self.0.mount(&MountRequest { consumer: consumer.into(), sources, ..Default::default() })?)
    }

    pub fn await_mounted(&self, consumer: &str) -> Result<()> {
        done(self.0.await_consumer(&MountRequest { consumer: consumer.into(), ..Default::default() })?)
    }

    pub fn lifecycle(&self, name: &str) -> Result<()> {
        self.create(name)?;
        self.mount(name, name)?;
        self.unmount(name)?;
        done(self.0.delete_volume(&NameRequest { name: name.into(), ..Default::default() })?)
    }

    /// Makes a volume, and a schedule of the same name that is far from due and has this many snapshots.
    pub fn fill_schedule(&self, name: &str, count: usize) -> Result<()> {
        self.create(name)?;
        let (volumes, keep_last) = (vec![name.into()], count.try_into()?);
        let spec = ScheduleSpec { volumes, every_seconds: 365 * 86_400, keep_last, ..Default::default() };
        let request = SetScheduleRequest { name: name.into(), spec: Some(spec).into(), ..Default::default() };
        done(self.0.set_schedule(&request)?)?;
        (0..count)
            .try_for_each(|_| done(self.0.run_schedule(&NameRequest { name: name.into(), ..Default::default() })?))
    }

    /// Sees to it that the volumes `v0`, `v1` and so on exist, and that the first of them have a consumer each.
    pub fn populate(&self, known: usize, mounted: usize) -> Result<()> {
        in_parallel(CONCURRENCY, known, &|number| {
            let name = format!("v{number}");
            self.create(&name)?;
            if number < mounted { self.mount(&name, &name) } else { Ok(()) }
        })
    }
}

/// A request that the no-op plugin will never answer.
pub fn hanging_creation(name: &str, plugin: &str) -> CreateVolumeRequest {
    let mut request = creation(name, plugin);
    request.spec.mut_or_insert_default().params.insert(noop::HANG.into(), "yes".into());
    request
}

fn creation(name: &str, plugin: &str) -> CreateVolumeRequest {
    let spec = VolumeSpec { plugin: Some(plugin.into()), size_bytes: Some(VOLUME_BYTES.into()), ..Default::default() };
    CreateVolumeRequest { name: name.into(), spec: Some(spec).into(), ..Default::default() }
}

fn done(operation: Operation) -> Result<()> {
    if operation.done { Ok(()) } else { Err(format!("still at {:?}: {:?}", operation.step, operation.error).into()) }
}
