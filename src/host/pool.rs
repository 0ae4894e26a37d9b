//! A queue with threads that come when all others are busy, and go when there is nothing to do.

use std::io;
use std::sync::Arc;
use std::thread;

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};
use log::warn;
use parking_lot::Mutex;

use super::Sink;
use crate::limits;
use crate::model::{Cause, Code, Failure, Op, Outcome, WorkEvent};

type Job = Box<dyn FnOnce(Busy) + Send>;

#[derive(Default)]
struct Load {
    threads: usize,
    /// Waiting or running.
    jobs: usize,
}

/// A job counts until it drops this.
struct Busy(Arc<Mutex<Load>>);

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.lock().jobs -= 1;
    }
}

/// Dropping a pool waits for nothing. Its threads finish the queue and exit.
pub struct Pool {
    name: String,
    most_threads: usize,
    resident: bool,
    load: Arc<Mutex<Load>>,
    queue: Sender<Job>,
    jobs: Receiver<Job>,
}

impl Pool {
    /// A pool with no thread while it is idle.
    pub fn new(name: &str, most_threads: usize) -> Self {
        let (queue, jobs) = crossbeam_channel::unbounded();
        Self {
            name: name.into(),
            most_threads: most_threads.max(1),
            resident: false,
            load: Arc::default(),
            queue,
            jobs,
        }
    }

    /// A pool whose first thread stays.
    pub fn with_resident(name: &str, most_threads: usize) -> Self {
        Self { resident: true, ..Self::new(name, most_threads) }
    }

    /// Never blocks. If the pool has no thread and the system gives it none, the job is dropped.
    pub fn run(&self, job: Box<dyn FnOnce() + Send>) {
        if let Err(error) = self.enqueue(Box::new(move |_busy| job())) {
            warn!("cannot start a thread for {}: {error}", self.name);
        }
    }

    /// Never blocks, and gives `sink` exactly one `Finished`.
    pub fn submit(&self, task: u64, op: Op, sink: &Sink, work: Box<dyn FnOnce() -> Outcome + Send>) {
        let report = sink.clone();
        let queued = self.enqueue(Box::new(move |busy| {
            let outcome = work();
            // The news brings the next task, which should find this thread free.
            drop(busy);
            report(WorkEvent::Finished { task, outcome });
        }));
        if let Err(error) = queued {
            let text = format!("cannot start a thread: {error}; check the limits on memory and tasks");
            sink(WorkEvent::Finished { task, outcome: Err(Failure::new(op, Code::Unavailable, Cause::Local, text)) });
        }
    }

    fn enqueue(&self, job: Job) -> io::Result<()> {
        let mut load = self.load.lock();
        if load.jobs >= load.threads && load.threads < self.most_threads {
            let (jobs, shared, stays) = (self.jobs.clone(), self.load.clone(), self.resident && load.threads == 0);
            match spawn(&self.name, Box::new(move || serve(&jobs, &shared, stays))) {
                Ok(()) => load.threads += 1,
                Err(error) if load.threads == 0 => return Err(error),
                // The threads that there are will come to it.
                Err(_) => {}
            }
        }
        load.jobs += 1;
        self.queue.send(job).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }
}

/// Starts a small thread that nobody waits for.
pub fn spawn(name: &str, body: Box<dyn FnOnce() + Send>) -> io::Result<()> {
    thread::Builder::new().name(name.into()).stack_size(limits::WORKER_STACK_BYTES).spawn(body).map(drop)
}

fn serve(jobs: &Receiver<Job>, load: &Arc<Mutex<Load>>, stays: bool) {
    loop {
        let next = if stays { jobs.recv().map_err(Into::into) } else { jobs.recv_timeout(limits::RELIEF_IDLE) };
        match next {
            Ok(job) => job(Busy(load.clone())),
            Err(RecvTimeoutError::Disconnected) => return,
            Err(RecvTimeoutError::Timeout) => {
                // A job that came just now may be counting on this thread.
                let mut load = load.lock();
                if load.jobs < load.threads {
                    load.threads -= 1;
                    return;
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use crossbeam_channel::unbounded;

    use super::*;
    use crate::model::Reply;

    const TIMEOUT: Duration = Duration::from_secs(120);

    #[test]
    fn relief_comes_up_to_the_bound_and_leaves_the_resident() {
        let pool = Pool::with_resident("test", 3);
        let ((started, starts), (open, gate)) = (unbounded(), unbounded::<()>());
        for _ in 0..5 {
            let (started, gate) = (started.clone(), gate.clone());
            pool.run(Box::new(move || {
                started.send(()).unwrap();
                gate.recv().unwrap_err();
            }));
        }
        (0..3).for_each(|_| starts.recv_timeout(TIMEOUT).unwrap());
        assert_eq!((pool.load.lock().threads, pool.jobs.len()), (3, 2));
        drop(open);
        (0..2).for_each(|_| starts.recv_timeout(TIMEOUT).unwrap());
        let settled = (0..2400).any(|_| {
            thread::sleep(Duration::from_millis(50));
            pool.load.lock().threads == 1
        });
        assert!(settled);
    }

    #[test]
    fn tasks_that_follow_each_other_share_one_thread_and_outlive_the_pool() {
        let (pool, (tell, news)) = (Pool::with_resident("test", 8), unbounded());
        let sink: Sink = Arc::new(move |news| tell.send(news).unwrap());
        let finished = |task| WorkEvent::Finished { task, outcome: Ok(Reply::Done) };
        for task in 0..100 {
            pool.submit(task, Op::Probe, &sink, Box::new(|| Ok(Reply::Done)));
            assert_eq!(news.recv_timeout(TIMEOUT), Ok(finished(task)));
        }
        assert_eq!(pool.load.lock().threads, 1);
        pool.submit(100, Op::Probe, &sink, Box::new(|| Ok(Reply::Done)));
        drop((pool, sink));
        assert_eq!(news.iter().collect::<Vec<_>>(), [finished(100)]);
    }
}
