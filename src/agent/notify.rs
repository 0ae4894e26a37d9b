//! Tells systemd how the agent is doing, by the datagrams that sd_notify(3) describes.

use std::ffi::OsStr;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Duration;
use std::{env, io};

use rustix::time::{ClockId, clock_gettime};

/// Does nothing unless `NOTIFY_SOCKET` is set.
pub struct Notifier {
    socket: Option<(UnixDatagram, SocketAddr)>,
    /// How often the watchdog is to be fed, if there is one.
    pub feeding_interval: Option<Duration>,
}

impl Notifier {
    pub fn from_environment() -> Self {
        let socket = env::var_os("NOTIFY_SOCKET").filter(|address| !address.is_empty()).and_then(|address| {
            open(&address).inspect_err(|error| log::warn!("cannot use NOTIFY_SOCKET {address:?}: {error}")).ok()
        });
        let variable = |name| env::var(name).ok();
        let interval = feeding_interval(variable("WATCHDOG_USEC"), variable("WATCHDOG_PID"), std::process::id());
        Self { feeding_interval: interval.filter(|_| socket.is_some()), socket }
    }

    pub fn ready(&self) {
        self.send("READY=1");
    }

    pub fn reloading(&self) {
        let now = Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default();
        self.send(&format!("RELOADING=1\nMONOTONIC_USEC={}", now.as_micros()));
    }

    pub fn stopping(&self) {
        self.send("STOPPING=1");
    }

    pub fn feed_watchdog(&self) {
        self.send("WATCHDOG=1");
    }

    fn send(&self, state: &str) {
        if let Some((socket, address)) = &self.socket
            && let Err(error) = socket.send_to_addr(state.as_bytes(), address)
        {
            log::warn!("cannot send {state:?} to NOTIFY_SOCKET: {error}");
        }
    }
}

fn open(address: &OsStr) -> io::Result<(UnixDatagram, SocketAddr)> {
    let address = match address.as_bytes() {
        [b'@', name @ ..] => SocketAddr::from_abstract_name(name)?,
        _ => SocketAddr::from_pathname(address)?,
    };
    let socket = UnixDatagram::unbound()?;
    // At boot the queue can be full for a moment, and READY is sent only once.
    socket.set_write_timeout(Some(crate::limits::NOTIFY_WAIT))?;
    Ok((socket, address))
}

/// Half of the watchdog's time, unless the variables were meant for the process that started us.
fn feeding_interval(micros: Option<String>, watched: Option<String>, pid: u32) -> Option<Duration> {
    let micros = micros?.parse::<u64>().ok().filter(|micros| *micros > 0)?;
    watched.is_none_or(|watched| watched.parse() == Ok(pid)).then(|| Duration::from_micros(micros.div_ceil(2)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_kinds_of_address_are_reached() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("notify").display().to_string();
        for address in [format!("@{path}"), path] {
            let socket = open(address.as_ref()).unwrap();
            let systemd = UnixDatagram::bind_addr(&socket.1).unwrap();
            Notifier { socket: Some(socket), feeding_interval: None }.reloading();
            let mut datagram = [0; 64];
            let length = systemd.recv(&mut datagram).unwrap();
            let micros = str::from_utf8(&datagram[..length]).unwrap().strip_prefix("RELOADING=1\nMONOTONIC_USEC=");
            assert!(micros.unwrap().parse::<u64>().unwrap() > 0);
        }
    }

    #[test]
    fn only_our_own_watchdog_is_fed() {
        let interval = |micros: &str, pid: Option<&str>| feeding_interval(Some(micros.into()), pid.map(Into::into), 7);
        assert_eq!([interval("2000000", None), interval("2000000", Some("7"))], [Some(Duration::from_secs(1)); 2]);
        assert_eq!([interval("2000000", Some("8")), interval("0", None), interval("soon", None)], [None; 3]);
    }
}
