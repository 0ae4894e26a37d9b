//! The process as a whole: its settings, what it learns from the kernel, and its end.

mod grpc_clock;
mod start_up_pages;

use std::ffi::c_uint;
use std::sync::Arc;

use grpcio::{EnvBuilder, Environment};
use rustix::rand::{GetRandomFlags, getrandom};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::iterator::Signals;

pub use self::start_up_pages::StartUpPages;
use super::logging::Log;
use crate::host::ResourceLimits;
use crate::limits::{self, GRPC_CORES, STOP_WAIT};
use crate::model::{Invalid, NodeName};

/// Runs `job` as the whole of this process, which ends with status 0 unless `job` fails.
pub fn run(job: Box<dyn FnOnce(Signals) -> Result<(), String>>) -> Result<(), String> {
    crate::csi::start_of_time();
    ResourceLimits::raised().check()?;
    // With SIGXFSZ caught, a limit on file size is a failed write like any other.
    let signals =
        Signals::new([SIGTERM, SIGINT, SIGHUP, SIGXFSZ]).map_err(|error| format!("cannot catch signals: {error}"))?;
    let log = Log::start()?;
    let outcome = job(signals);
    log.flush();
    outcome.map(|()| exit_now())
}

/// Must come before the first thread, which reading a config starts already.
pub fn make_threads_small() {
    #[cfg(target_env = "gnu")]
    // SAFETY: `mallopt` takes two integers. The attributes are initialised before they are read, and glibc copies them.
    unsafe {
        unsafe extern "C" {
            fn pthread_setattr_default_np(attributes: *const libc::pthread_attr_t) -> libc::c_int;
        }
        libc::mallopt(libc::M_ARENA_MAX, limits::MALLOC_ARENAS);
        let mut attributes = std::mem::MaybeUninit::uninit();
        if libc::pthread_attr_init(attributes.as_mut_ptr()) == 0 {
            libc::pthread_attr_setstacksize(attributes.as_mut_ptr(), limits::THREAD_STACK_BYTES);
            pthread_setattr_default_np(attributes.as_ptr());
            libc::pthread_attr_destroy(attributes.as_mut_ptr());
        }
    }
}

/// Gives the kernel back the memory that a burst of work has freed.
pub fn trim_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: `malloc_trim` takes an integer and releases only pages that are free.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// One completion queue serves the API, every plugin and etcd: no handler blocks on it.
pub fn grpc_environment() -> Arc<Environment> {
    Arc::new(EnvBuilder::new().cq_count(1).name_prefix("grpc").build())
}

/// gRPC sizes its thread pools by the number of cores and has no setting for them, so `build.rs` has the linker send
/// that question here.
// SAFETY: the name is the linker's own for a wrapper, and the signature is that of `gpr_cpu_num_cores`.
#[unsafe(no_mangle)]
extern "C" fn __wrap_gpr_cpu_num_cores() -> c_uint {
    GRPC_CORES
}

/// As much of the machine's name as is a valid one.
pub fn host_name() -> Result<NodeName, String> {
    let system = rustix::system::uname();
    let name = system.nodename().to_string_lossy();
    let first_label = name.split('.').next().unwrap_or_default();
    name.parse().or_else(|_| first_label.parse()).or_else(|_| "localhost".parse()).map_err(|invalid: Invalid| invalid.0)
}

/// Waits for the kernel's generator at early boot: appliances with one firmware image must not draw the same ids.
pub fn random() -> Result<u64, String> {
    let mut bytes = [0; 8];
    rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))
        .map_err(|error| format!("cannot get random numbers from the kernel: {error}"))?;
    Ok(u64::from_ne_bytes(bytes))
}

/// Ends the process after [`STOP_WAIT`], even if the orderly way out is stuck on a disk.
pub fn exit_soon() {
    let timer = super::spawn("exit", || {
        std::thread::sleep(STOP_WAIT);
        exit_now()
    });
    if timer.is_err() {
        exit_now();
    }
}

/// Joins no thread and runs no destructor: a call or a mount may hang, and gRPC's threads still use its statics.
fn exit_now() -> ! {
    signal_hook::low_level::exit(0)
}
