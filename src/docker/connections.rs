//! Bounds the connections, in such a way that those which say nothing cannot keep out one that has a call.

use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::limits::{DOCKER_CONNECTIONS, DOCKER_SLOW_CALLS};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    /// It is for the client to send a request.
    Reading,
    /// Its call is answered within seconds, whatever plugins do.
    QuickCall,
    SlowCall,
    Writing,
}

#[derive(Default)]
pub struct Connections {
    /// Those that have gone longest without a change of activity come first.
    open: Mutex<Vec<(Arc<UnixStream>, Activity)>>,
    changed: Condvar,
}

/// Holds one of the places until it is dropped.
pub struct Connection {
    all: Arc<Connections>,
    stream: Arc<UnixStream>,
}

impl Connections {
    /// With no place free, closes the connection that has waited longest for its client, or waits for a call to end.
    pub fn admit(self: &Arc<Self>, stream: UnixStream) -> Connection {
        let mut open = self.open.lock();
        while open.len() >= DOCKER_CONNECTIONS {
            match open.iter().position(|(_, activity)| matches!(activity, Activity::Reading | Activity::Writing)) {
                Some(index) => drop(open.remove(index).0.shutdown(Shutdown::Both)),
                None => self.changed.wait(&mut open),
            }
        }
        let stream = Arc::new(stream);
        open.push((stream.clone(), Activity::Reading));
        Connection { all: self.clone(), stream }
    }

    pub fn await_last_answers(&self, most: Duration) {
        let is_answering = |open: &mut Vec<(_, Activity)>| open.iter().any(|(_, it)| *it != Activity::Reading);
        self.changed.wait_while_for(&mut self.open.lock(), is_answering, most);
    }
}

impl Connection {
    pub fn stream(&self) -> &UnixStream {
        &self.stream
    }

    /// False if it has lost its place, or if too many slow calls are under way. Some places stay free for Get.
    pub fn begin(&self, activity: Activity) -> bool {
        let mut open = self.all.open.lock();
        let slow_calls = open.iter().filter(|(_, other)| *other == Activity::SlowCall).count();
        let Some(index) = open.iter().position(|(other, _)| Arc::ptr_eq(other, &self.stream)) else { return false };
        if activity == Activity::SlowCall && slow_calls >= DOCKER_SLOW_CALLS {
            return false;
        }
        open.remove(index);
        open.push((self.stream.clone(), activity));
        self.all.changed.notify_all();
        true
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.all.open.lock().retain(|(other, _)| !Arc::ptr_eq(other, &self.stream));
        self.all.changed.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_newcomer_takes_the_place_of_the_longest_silent_and_never_of_a_call() {
        let all = Arc::new(Connections::default());
        let admit = || all.admit(UnixStream::pair().unwrap().0);
        let first: Vec<_> = (0..DOCKER_CONNECTIONS).map(|_| admit()).collect();
        let slow_calls = first.iter().filter(|connection| connection.begin(Activity::SlowCall)).count();
        assert_eq!(slow_calls, DOCKER_SLOW_CALLS);
        let newcomer = admit();
        assert!(!newcomer.begin(Activity::SlowCall) && newcomer.begin(Activity::QuickCall));
        let closed: Vec<_> = (0..first.len()).filter(|index| !first[*index].begin(Activity::Writing)).collect();
        assert_eq!(closed, [DOCKER_SLOW_CALLS]);
    }
}
