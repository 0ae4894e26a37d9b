//! Feeds the watchdog for as long as the engine allows, on a thread of its own, so that a slow commit resets nothing.

mod device;

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, unbounded};

use device::Device;
pub use device::check;

use crate::config::WatchdogConfig;
use crate::limits;
use crate::model::{FromWatchdog, ToWatchdog};

pub type Sink = Arc<dyn Fn(FromWatchdog) + Send + Sync>;

/// Dropping it leaves the watchdog as it is.
pub struct Watchdog(Sender<ToWatchdog>);

impl Watchdog {
    /// Opens nothing yet. Times count from `started`.
    pub fn start(config: WatchdogConfig, started: Instant, sink: Sink) -> Result<Self, String> {
        let (sender, orders) = unbounded();
        let feeder = Feeder { config, started, sink, device: None, until: Duration::ZERO, next_feed: None };
        let spawned = thread::Builder::new().name("watchdog".into()).spawn(move || feeder.run(&orders));
        spawned.map(|_| Self(sender)).map_err(|error| format!("cannot start the watchdog thread: {error}"))
    }

    /// Never blocks.
    pub fn send(&self, order: ToWatchdog) {
        let _unless_the_thread_has_ended = self.0.send(order);
    }
}

struct Feeder {
    config: WatchdogConfig,
    started: Instant,
    sink: Sink,
    /// `Some` while it is armed.
    device: Option<Device>,
    until: Duration,
    next_feed: Option<Duration>,
}

impl Feeder {
    fn run(mut self, orders: &Receiver<ToWatchdog>) {
        loop {
            let pause = self.next_feed.map_or(Duration::MAX, |at| at.saturating_sub(self.started.elapsed()));
            let outcome = match orders.recv_timeout(pause) {
                Ok(ToWatchdog::FeedUntil(until)) => {
                    self.until = until;
                    self.feed()
                }
                Ok(ToWatchdog::Disarm) => self.disarm(),
                Err(RecvTimeoutError::Timeout) => self.feed(),
                Err(RecvTimeoutError::Disconnected) => return,
            };
            if let Err(reason) = outcome {
                (self.device, self.next_feed) = (None, None);
                (self.sink)(FromWatchdog::Failed(reason));
            }
        }
    }

    fn feed(&mut self) -> Result<(), String> {
        let now = self.started.elapsed();
        self.next_feed = None;
        // Opening it feeds it too.
        if now >= self.until {
            return Ok(());
        }
        match &mut self.device {
            Some(device) => device.feed()?,
            None => {
                self.device.insert(Device::open(&self.config)?).feed()?;
                (self.sink)(FromWatchdog::Armed);
            }
        }
        // The last feed comes as late as it may, which leaves consumers nearly the whole timeout to stop.
        let last = self.until.saturating_sub(limits::WATCHDOG_LAST_FEED);
        let regular = now + self.config.timeout / limits::FEEDS_PER_TIMEOUT;
        self.next_feed = (now < last).then_some(regular.min(last));
        Ok(())
    }

    /// It may be running although it is not open here, after a crash of the last agent.
    fn disarm(&mut self) -> Result<(), String> {
        self.next_feed = None;
        self.device.take().map_or_else(|| Device::open(&self.config), Ok)?.disarm()?;
        (self.sink)(FromWatchdog::Disarmed);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::os::unix::net::UnixListener;

    use super::*;

    const FOR_EVER: ToWatchdog = ToWatchdog::FeedUntil(limits::DURATION);

    struct Rig {
        watchdog: Watchdog,
        news: Receiver<FromWatchdog>,
        config: WatchdogConfig,
        _dir: tempfile::TempDir,
    }

    impl Rig {
        fn new() -> Self {
            let dir = tempfile::tempdir().unwrap();
            let config = WatchdogConfig { path: dir.path().join("mux"), timeout: Duration::from_secs(1) };
            let (sender, news) = unbounded();
            let sink = Arc::new(move |message| drop(sender.send(message)));
            Self { watchdog: Watchdog::start(config.clone(), Instant::now(), sink).unwrap(), news, config, _dir: dir }
        }

        fn ask(&self, order: ToWatchdog) -> FromWatchdog {
            self.watchdog.send(order);
            self.news.recv().unwrap()
        }
    }

    #[test]
    fn it_is_fed_by_itself_and_only_a_disarm_ends_in_v() {
        let rig = Rig::new();
        let listener = UnixListener::bind(&rig.config.path).unwrap();
        assert_eq!(rig.ask(FOR_EVER), FromWatchdog::Armed);
        let (mut client, _) = listener.accept().unwrap();
        client.read_exact(&mut [0; 3]).unwrap();
        assert_eq!(rig.ask(ToWatchdog::Disarm), FromWatchdog::Disarmed);
        let mut heard = Vec::new();
        client.read_to_end(&mut heard).unwrap();
        assert_eq!(heard.last(), Some(&b'V'));

        assert_eq!(rig.ask(FOR_EVER), FromWatchdog::Armed);
        drop(rig.watchdog);
        heard.clear();
        listener.accept().unwrap().0.read_to_end(&mut heard).unwrap();
        assert!(!heard.is_empty() && !heard.contains(&b'V'));
    }

    #[test]
    fn it_is_not_opened_once_its_time_has_passed() {
        let rig = Rig::new();
        let _listener = UnixListener::bind(&rig.config.path).unwrap();
        rig.watchdog.send(ToWatchdog::FeedUntil(Duration::ZERO));
        assert_eq!(rig.ask(ToWatchdog::Disarm), FromWatchdog::Disarmed);
    }

    #[test]
    fn a_path_that_is_no_watchdog_fails_and_is_not_written() {
        let rig = Rig::new();
        assert!(matches!(rig.ask(FOR_EVER), FromWatchdog::Failed(reason) if reason.contains("mux")));
        std::fs::write(&rig.config.path, "data").unwrap();
        assert!(matches!(rig.ask(FOR_EVER), FromWatchdog::Failed(reason) if reason.contains("neither")));
        assert_eq!(std::fs::read(&rig.config.path).unwrap(), b"data");
    }
}
