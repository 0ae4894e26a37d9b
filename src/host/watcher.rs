//! Notices mounts that vanish or die. It only raises suspicion; a `Verify` step finds out.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::ops::Bound;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use log::warn;
use parking_lot::Mutex;
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use rustix::io::Errno;
use rustix::time::{ClockId, clock_gettime};

use super::fault::{HostError, Tried};
use super::filesystems::Served;
use super::liveness_probe::{self, LivenessProbe};
use super::mount_table::{self, Mount};
use super::{Sink, covers, pool};
use crate::limits;
use crate::model::{ConsumerName, VolumeId, WorkEvent};

const TABLE: &str = "/proc/self/mountinfo";

/// The mount points that one claim depends on, as the table spells them.
#[derive(Debug)]
pub struct Watched {
    pub bind: Option<Arc<OsStr>>,
    pub covered: bool,
    pub target: Option<Arc<OsStr>>,
}

impl Watched {
    fn points(&self) -> impl Iterator<Item = (&Arc<OsStr>, bool)> {
        let bind = self.bind.iter().map(|bind| (bind, self.covered));
        bind.chain(self.target.iter().map(|target| (target, false)))
    }
}

#[derive(Default)]
struct Point {
    volume: VolumeId,
    claims: u32,
    covered: bool,
    /// The last reading of the table that showed its cover, and the last that showed the mount itself.
    cover_seen: u64,
    seen: u64,
    /// The last reading that showed another mount on it, in its place, or on a directory above it.
    hidden: u64,
    /// The mount, once a reading has shown it.
    id: Option<u64>,
    /// It is reported once, until it comes back or is watched anew.
    reported: bool,
    /// `None` until a reading has shown its filesystem type.
    mortal: Option<bool>,
    device: (u32, u32),
    writable: bool,
}

impl Point {
    fn is_amiss(&self, reading: u64) -> bool {
        self.seen < reading || self.hidden == reading
    }
}

/// What is watched. It does no I/O.
#[derive(Default)]
struct List {
    claims: BTreeMap<(VolumeId, ConsumerName), Watched>,
    points: BTreeMap<Arc<OsStr>, Point>,
    reading: u64,
    /// Volumes with a mount that took writes at the reading before, and no longer does.
    turned_read_only: BTreeSet<VolumeId>,
}

impl List {
    fn add(&mut self, volume: VolumeId, consumer: &ConsumerName, watched: Watched) {
        self.remove(volume, consumer);
        for (path, covered) in watched.points() {
            let point = self.points.entry(path.clone()).or_default();
            // A reading that is under way may have passed it already.
            let Point { claims, mortal, device, .. } = *point;
            *point =
                Point { volume, claims: claims + 1, covered, seen: self.reading, mortal, device, ..Point::default() };
        }
        self.claims.insert((volume, consumer.clone()), watched);
    }

    fn remove(&mut self, volume: VolumeId, consumer: &ConsumerName) -> Option<Watched> {
        let watched = self.claims.remove(&(volume, consumer.clone()))?;
        for (path, _) in watched.points() {
            match self.points.get_mut(path) {
                Some(point) if point.claims > 1 => point.claims -= 1,
                _ => drop(self.points.remove(path)),
            }
        }
        Some(watched)
    }

    fn note(&mut self, mount: &Mount) {
        self.note_hidden_by(mount);
        let Some(point) = self.points.get_mut(mount.point.as_os_str()) else { return };
        if covers::consumer_of(mount).is_some() {
            point.cover_seen = self.reading;
        } else if !point.covered || point.cover_seen == self.reading {
            if point.id.replace(mount.id).is_some_and(|earlier| earlier != mount.id) {
                point.hidden = self.reading;
            }
            point.reported &= point.seen + 1 >= self.reading;
            point.seen = self.reading;
            point.mortal = Some(liveness_probe::is_mortal(mount));
            point.device = mount.device;
            if std::mem::replace(&mut point.writable, !mount.read_only) && mount.read_only {
                self.turned_read_only.insert(point.volume);
            }
        }
    }

    /// The table lists mounts in the order of their making, so this one hides those below it that came before.
    fn note_hidden_by(&mut self, mount: &Mount) {
        let directory = mount.point.join("").into_os_string();
        let from = (Bound::Included(directory.as_os_str()), Bound::Unbounded);
        let points = self.points.range_mut::<OsStr, _>(from);
        let below = points.take_while(|(path, _)| path.as_encoded_bytes().starts_with(directory.as_encoded_bytes()));
        for (_, point) in below.filter(|(_, point)| point.seen == self.reading && point.id.is_some()) {
            point.hidden = self.reading;
        }
    }

    /// The volumes of those points that `is_lost` picks and that are not reported yet.
    fn report(&mut self, is_lost: &dyn Fn(&Point) -> bool) -> BTreeSet<VolumeId> {
        let mut volumes = std::mem::take(&mut self.turned_read_only);
        for point in self.points.values_mut().filter(|point| !point.reported && is_lost(point)) {
            point.reported = true;
            volumes.insert(point.volume);
        }
        volumes
    }

    /// One path for each filesystem of each volume that can die.
    fn mortals(&self) -> BTreeMap<(VolumeId, (u32, u32)), Arc<OsStr>> {
        let mortal = self.points.iter().filter(|(_, point)| point.mortal == Some(true) && !point.reported);
        mortal.map(|(path, point)| ((point.volume, point.device), path.clone())).collect()
    }
}

struct Shared {
    list: Mutex<List>,
    sink: Sink,
    liveness_probe: LivenessProbe,
    /// Wakes the thread that reads the table, once there is one.
    bell: Mutex<Option<Arc<OwnedFd>>>,
    /// Whether a thread is going round the mortal mounts.
    pulsing: Mutex<bool>,
}

/// Has no thread until something is watched, and wakes only when the mount table changes.
pub struct Watcher(Arc<Shared>);

impl Watcher {
    pub fn new(sink: Sink) -> Self {
        let (list, bell, pulsing) = Default::default();
        Self(Arc::new(Shared { list, sink, liveness_probe: LivenessProbe::default(), bell, pulsing }))
    }

    pub fn watch(&self, volume: VolumeId, consumer: &ConsumerName, watched: Watched) -> Tried {
        self.0.list.lock().add(volume, consumer, watched);
        self.wake().map_err(|error| HostError::Passing(format!("cannot watch {TABLE}: {error}")))
    }

    pub fn forget(&self, volume: VolumeId, consumer: &ConsumerName) -> Option<Watched> {
        self.0.list.lock().remove(volume, consumer)
    }

    /// Why the mount at `point` is dead, if it is. Waits a short time at most.
    pub fn death(&self, point: &Path) -> Option<Errno> {
        if self.served(point) == Some(Served::ByKernel) { None } else { self.0.liveness_probe.death(point) }
    }

    /// `None` unless the point is watched, and a reading of the table has shown it.
    pub fn served(&self, point: &Path) -> Option<Served> {
        let mortal = self.0.list.lock().points.get(point.as_os_str())?.mortal?;
        Some(if mortal { Served::ByServer } else { Served::ByKernel })
    }

    pub fn is_watched(&self, point: &Path) -> bool {
        self.0.list.lock().points.contains_key(point.as_os_str())
    }

    pub fn is_suspect(&self, point: &Path) -> bool {
        self.0.list.lock().points.get(point.as_os_str()).is_some_and(|point| point.reported)
    }

    pub fn liveness_probe(&self) -> &LivenessProbe {
        &self.0.liveness_probe
    }

    fn wake(&self) -> io::Result<()> {
        let mut bell = self.0.bell.lock();
        if let Some(bell) = &*bell {
            return ring(bell);
        }
        let new = Arc::new(eventfd(1, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        let (shared, table, heard) = (Arc::downgrade(&self.0), File::open(TABLE)?, new.clone());
        pool::spawn("mount-watch", Box::new(move || follow_table(&shared, &table, &heard)))?;
        *bell = Some(new);
        Ok(())
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        let _ = self.bell.get_mut().as_deref().map(ring);
    }
}

fn ring(bell: &OwnedFd) -> io::Result<()> {
    Ok(rustix::io::write(bell, &1_u64.to_ne_bytes()).map(drop)?)
}

fn follow_table(shared: &Weak<Shared>, table: &File, bell: &OwnedFd) {
    let processor_time = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
    loop {
        let _ = poll(&mut [PollFd::new(table, PollFlags::PRI), PollFd::new(bell, PollFlags::IN)], None);
        let _ = rustix::io::read(bell, &mut [0; 8]);
        let started = processor_time();
        match shared.upgrade().map(|shared| shared.read_table()) {
            Some(Ok(())) => {}
            Some(Err(error)) => warn!("cannot check that the volumes are still mounted: {error}"),
            None => return,
        }
        let pause = processor_time().saturating_sub(started) * limits::TABLE_PAUSE_RATIO;
        thread::sleep(pause.clamp(limits::TABLE_PAUSE.start, limits::TABLE_PAUSE.end));
    }
}

impl Shared {
    fn read_table(self: Arc<Self>) -> io::Result<()> {
        let reading = {
            let mut list = self.list.lock();
            if list.points.is_empty() {
                return Ok(());
            }
            list.reading += 1;
            list.reading
        };
        mount_table::visit(&mut |mount| self.list.lock().note(mount))?;
        self.suspect(&|point| point.is_amiss(reading));
        let mut pulsing = self.pulsing.lock();
        if !*pulsing && !self.list.lock().mortals().is_empty() {
            let shared = Arc::downgrade(&self);
            pool::spawn("mount-pulse", Box::new(move || take_pulses(&shared)))?;
            *pulsing = true;
        }
        Ok(())
    }

    fn suspect(&self, is_lost: &dyn Fn(&Point) -> bool) {
        let volumes = self.list.lock().report(is_lost);
        volumes.into_iter().for_each(|volume| (self.sink)(WorkEvent::Suspect(volume)));
    }
}

fn take_pulses(shared: &Weak<Shared>) {
    while let Some(shared) = shared.upgrade() {
        let mortals = {
            let mut pulsing = shared.pulsing.lock();
            let mortals = shared.list.lock().mortals();
            if shared.liveness_probe.reap() == 0 && mortals.is_empty() {
                return *pulsing = false;
            }
            mortals
        };
        for (filesystem, path) in mortals {
            let is_watched = shared.list.lock().points.contains_key(&path);
            if is_watched && shared.liveness_probe.death(Path::new(&path)).is_some() {
                shared.suspect(&|point| (point.volume, point.device) == filesystem);
            }
            thread::sleep(limits::LIVENESS_GAP);
        }
        thread::sleep(limits::LIVENESS_ROUND);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::RecordId;

    fn claim(list: &mut List, consumer: &str, covered: bool) {
        let point = |name: &str| Some(OsStr::new(&format!("/{name}")).into());
        let watched = Watched { bind: point(consumer), covered, target: point("target") };
        list.add(RecordId(7), &consumer.parse().unwrap(), watched);
    }

    /// Whether a table of these points and sources raises suspicion.
    fn alarms(list: &mut List, table: &[(&str, &str)]) -> bool {
        list.reading += 1;
        for &(point, source) in table {
            list.note(&Mount {
                id: source.len() as u64,
                point: point.into(),
                source: source.into(),
                fs_type: "tmpfs".into(),
                ..Mount::default()
            });
        }
        let reading = list.reading;
        !list.report(&|point| point.is_amiss(reading)).is_empty()
    }

    #[test]
    fn a_target_is_watched_until_its_last_bind_goes_and_reported_once() {
        let mut list = List::default();
        claim(&mut list, "a", false);
        claim(&mut list, "b", false);
        list.remove(RecordId(7), &"a".parse().unwrap());
        assert!(!alarms(&mut list, &[("/target", ""), ("/b", "")]));
        assert!(alarms(&mut list, &[("/b", "")]));
        assert!(!alarms(&mut list, &[("/b", "")]));
        list.remove(RecordId(7), &"b".parse().unwrap());
        assert!(list.points.is_empty() && list.claims.is_empty());
    }

    #[test]
    fn a_second_claim_keeps_what_is_known_of_its_target() {
        let mut list = List::default();
        claim(&mut list, "a", false);
        assert!(!alarms(&mut list, &[("/target", ""), ("/a", "")]));
        claim(&mut list, "b", false);
        assert_eq!(list.points[OsStr::new("/target")].mortal, Some(false));
    }

    #[test]
    fn a_later_mount_at_or_above_a_bind_raises_suspicion() {
        for (later, alarm) in [("/a", true), ("/", true), ("/a/below", false), ("/ab", false)] {
            let mut list = List::default();
            claim(&mut list, "a", false);
            assert!(!alarms(&mut list, &[("/", ""), ("/target", ""), ("/a", "")]));
            assert_eq!(alarms(&mut list, &[("/", ""), ("/target", ""), ("/a", ""), (later, "late")]), alarm, "{later}");
        }
    }

    #[test]
    fn neither_a_cover_nor_what_lies_under_it_is_the_bind() {
        let mut list = List::default();
        claim(&mut list, "a", true);
        let table = [("/target", ""), ("/a", "theirs"), ("/a", "berth:7:a"), ("/a", "volume")];
        assert!(!alarms(&mut list, &table));
        assert!(alarms(&mut list, &table[..3]));
    }
}
