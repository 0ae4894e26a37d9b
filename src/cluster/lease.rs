//! Keeps one lease alive, and gets another when it has lapsed.

use std::time::{Duration, Instant};

use crossbeam_channel::Sender;

use super::catch_up::Job;
use super::etcd::{self, Kind};
use super::faults::Part;
use super::route::Visit;
use super::shared::Shared;
use crate::limits;
use crate::model::{FromEtcd, Lease};
use crate::proto::etcd::RangeRequest;

#[derive(Clone, Copy)]
pub struct Terms {
    pub node_timeout: Duration,
    /// A watchdog is fed for as long as the lease is said to last.
    pub feeds_watchdog: bool,
}

pub fn run(link: &Shared, terms: Terms, started: Instant, audits: &Sender<Job>) {
    let Terms { node_timeout, feeds_watchdog } = terms;
    while let Some(visit) = link.route.next() {
        // etcd starts counting when the request arrives, which is no sooner than this.
        let asked = Instant::now();
        match extend(link, &visit, terms, audits) {
            Ok((lease, seconds)) => {
                let granted = Duration::from_secs(seconds.try_into().unwrap_or(0));
                let lasts = if feeds_watchdog { granted.min(node_timeout) } else { granted };
                (link.sink)(FromEtcd::Leased { lease, until: asked.duration_since(started).saturating_add(lasts) });
                link.faults.set(Part::Lease, None);
            }
            Err(error) if error.kind == Kind::Unreachable => link.route.leave(&visit, &error.reason),
            Err(error) => {
                let fault = format!("etcd at {} refuses this node a lease: {}", visit.address, error.reason);
                link.faults.set(Part::Lease, Some(fault));
            }
        }
        link.route.rest(&visit, asked + node_timeout / limits::RENEWALS_PER_LEASE);
    }
}

/// The lease that is now held, and its seconds.
fn extend(link: &Shared, visit: &Visit, terms: Terms, audits: &Sender<Job>) -> etcd::Result<(Lease, i64)> {
    let held = *link.lease.lock();
    if let Some(lease) = held {
        let renewed = visit.renew(lease, link.route.timeout)?;
        if renewed.ttl > 0 {
            if terms.feeds_watchdog {
                // etcd's leader renews on its own, even just after it was deposed. A read needs a quorum.
                let request = RangeRequest { key: link.keyspace.liveness_probe(), ..Default::default() };
                visit.range(&request, link.route.timeout)?;
            }
            let _ = audits.send(Job::Audit { revision: renewed.header.revision });
            return Ok((lease, renewed.ttl));
        }
    }
    let (lease, seconds) = visit.grant(terms.node_timeout.as_secs_f64().ceil() as i64, link.route.timeout)?;
    *link.lease.lock() = Some(lease);
    Ok((lease, seconds))
}
