//! `make bench`: what berth costs, beside a bare gRPC client and Nomad. docs/figures.md gives the method.

mod agent;
mod bare;
mod nomad;
mod noop;
mod plugin;
mod process;
mod report;
mod sections;
mod proto {
    include!(concat!(env!("OUT_DIR"), "/proto.rs"));
}

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Instant;
use std::{env, fs};

use clap::{Parser, ValueEnum};
use grpcio::{Channel, ChannelBuilder, Environment};
use rustix::mount::{UnmountFlags, mount_bind, unmount};

use crate::sections::Section;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Set once the benchmark has started itself again in namespaces of its own.
const ISOLATED: &str = "BERTH_BENCH_ISOLATED";

const HOST_PATH: &str =
    r#"hostpathplugin -endpoint "$CSI_ENDPOINT" -statedir "$DATA_DIR" -nodeid bench -enable-attach"#;

/// Measures berth beside a bare gRPC client, and beside Nomad if that is on the PATH. Needs root.
#[derive(Parser)]
struct Options {
    /// The sections to run [default: all]
    sections: Vec<Section>,
    /// Small counts and short waits: checks the benchmark, and gives no figure worth quoting
    #[arg(long)]
    quick: bool,
    /// A shell command that serves a plugin on $CSI_ENDPOINT, with its data in $DATA_DIR [default: hostpathplugin]
    #[arg(long)]
    plugin: Option<String>,
    /// Only time lifecycles on the plugin that runs at this socket, in this shell's own namespaces
    #[arg(long, conflicts_with_all = ["plugin", "sections"])]
    socket: Option<PathBuf>,
    /// The agent to measure [default: the one built with this program]
    #[arg(long)]
    berth: Option<PathBuf>,
    /// Where state goes. Use the kind of disk that the appliance has
    #[arg(long, default_value = "/var/tmp")]
    dir: PathBuf,
    /// Leave Nomad out
    #[arg(long)]
    no_nomad: bool,
}

/// What a section has to work with.
pub struct Bench {
    pub berth: PathBuf,
    pub floor: PathBuf,
    pub nomad: Option<PathBuf>,
    pub plugin_command: Option<String>,
    pub is_quick: bool,
    root: PathBuf,
    dirs: AtomicU32,
    grpc: Arc<Environment>,
}

impl Bench {
    pub fn size(&self, full: usize, quick: usize) -> usize {
        if self.is_quick { quick } else { full }
    }

    pub fn new_dir(&self) -> Result<PathBuf> {
        let dir = self.root.join(self.dirs.fetch_add(1, Ordering::Relaxed).to_string());
        fs::create_dir(&dir)?;
        Ok(dir)
    }

    /// A connection of its own.
    pub fn connect(&self, socket: &Path) -> Channel {
        let builder = ChannelBuilder::new(self.grpc.clone()).default_authority("localhost");
        builder.use_local_subchannel_pool(true).connect(&format!("unix:{}", socket.display()))
    }
}

fn main() -> ExitCode {
    match run(&Options::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("bench: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run(options: &Options) -> Result<()> {
    if !rustix::process::geteuid().is_root() {
        return Err("this mounts volumes, so it needs root".into());
    }
    if options.socket.is_none() && env::var_os(ISOLATED).is_none() {
        let mut again = Command::new("unshare");
        again.args(["--mount", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]);
        again.args(["sh", "-c", r#"ip link set lo up && "$@"; exit $?"#, "bench"]).arg(env::current_exe()?);
        return Err(
            format!("cannot run unshare: {}", again.args(env::args_os().skip(1)).env(ISOLATED, "1").exec()).into()
        );
    }
    let examples = env::current_exe()?.with_file_name("");
    let root = tempfile::Builder::new().prefix("bb").tempdir_in(&options.dir)?.keep();
    let bench = Bench {
        berth: fs::canonicalize(options.berth.clone().unwrap_or(examples.join("../berth")))?,
        floor: examples.join("floor"),
        nomad: find_program("nomad").filter(|_| !options.no_nomad),
        plugin_command: options.plugin.clone().or(find_program("hostpathplugin").map(|_| HOST_PATH.into())),
        is_quick: options.quick,
        root,
        dirs: AtomicU32::new(0),
        grpc: Arc::new(Environment::new(1)),
    };
    report::heading(&bench)?;
    match &options.socket {
        Some(socket) => {
            // After a failure something may still be mounted there, and the files stay.
            sections::lifecycle::on_running_plugin(&bench, &fs::canonicalize(socket)?)?;
            Ok(fs::remove_dir_all(&bench.root)?)
        }
        None if options.sections.is_empty() => run_sections(&bench, Section::value_variants()),
        None => run_sections(&bench, &options.sections),
    }
}

fn run_sections(bench: &Bench, sections: &[Section]) -> Result<()> {
    let mut failed = Vec::new();
    for section in sections {
        // As a mount of its own, the directory takes all that the section mounted with it when it is detached.
        mount_bind(&bench.root, &bench.root)?;
        let (name, started) = (format!("{section:?}").to_lowercase(), Instant::now());
        if let Err(error) = section.run(bench) {
            eprintln!("{name} failed: {error}");
            failed.push(name.clone());
        }
        unmount(&bench.root, UnmountFlags::DETACH)?;
        eprintln!("({name} took {:.0?})", started.elapsed());
    }
    if failed.is_empty() {
        return Ok(fs::remove_dir_all(&bench.root)?);
    }
    Err(format!("no figures from: {}. The logs are under {}", failed.join(", "), bench.root.display()).into())
}

pub fn find_program(name: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?).map(|dir| dir.join(name)).find(|path| path.is_file())
}
