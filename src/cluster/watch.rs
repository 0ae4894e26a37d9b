//! Gives the engine every record, and then every change, in etcd's order.

use std::convert::Infallible;

use super::etcd::{self, Kind};
use super::faults::Part;
use super::keyspace::decode;
use super::progress::{Position, Stage};
use super::route::Visit;
use super::shared::Shared;
use crate::limits;
use crate::model::{Change, FromEtcd, Key, Record};
use crate::proto::etcd::{Event, KeyValue, RangeRequest, event};

/// Why following stopped.
enum Stop {
    Etcd(etcd::Error),
    Unreadable { key: Key, revision: i64, reason: String },
}

impl From<etcd::Error> for Stop {
    fn from(error: etcd::Error) -> Self {
        Self::Etcd(error)
    }
}

pub fn run(link: &Shared) {
    let mut delivered = None;
    while let Some(visit) = link.route.next() {
        let Err(stop) = follow(link, &visit, &mut delivered);
        let ending = match stop {
            Stop::Etcd(error) => Err(error),
            Stop::Unreadable { key, revision, reason } => {
                delivered = None;
                halt(link, &visit, &key, revision, &reason)
            }
        };
        link.progress.set(Stage::Loading);
        match ending {
            Ok(()) => {}
            Err(error) if error.kind == Kind::NoSuchRevision => delivered = None,
            Err(error) => {
                // The changes that we missed may be too many for one answer. A snapshot comes in pages.
                if error.kind == Kind::Exhausted {
                    delivered = None;
                }
                link.route.leave(&visit, &error.reason);
            }
        }
    }
}

fn follow(link: &Shared, visit: &Visit, delivered: &mut Option<Position>) -> Result<Infallible, Stop> {
    // An etcd that was emptied or restored may have reached our revision again, by another history.
    let at = delivered.as_ref().map(|position| position.revision);
    let mut found = Position::read(visit, &link.keyspace, at, link.route.timeout)?;
    if delivered.as_ref().is_some_and(|position| *position != found) {
        *delivered = None;
        found = Position::read(visit, &link.keyspace, None, link.route.timeout)?;
    }
    if delivered.is_none() {
        let records = snapshot(link, visit, found.revision)?;
        (link.sink)(FromEtcd::Snapshot { revision: found.revision, records });
    }
    let position = delivered.insert(found);
    link.progress.set(Stage::Following(position.clone()));
    link.faults.set(Part::Records, None);
    link.route.prove(visit);

    let mut watch = visit.watch(link.keyspace.range(), position.revision, link.route.tie_watch(visit))?;
    loop {
        for events in watch.events()?.chunk_by(|a, b| a.kv.mod_revision == b.kv.mod_revision) {
            let changes = changes(link, events)?;
            events.iter().for_each(|event| position.pass(event, &link.keyspace));
            // Sent even if empty: the engine may be waiting for the revision of a commit that changed nothing.
            (link.sink)(FromEtcd::Changed { revision: position.revision, changes });
        }
        link.progress.set(Stage::Following(position.clone()));
    }
}

fn snapshot(link: &Shared, visit: &Visit, revision: i64) -> Result<Vec<(Record, i64)>, Stop> {
    let (key, range_end) = link.keyspace.range();
    let mut request = RangeRequest { key, range_end, revision, limit: limits::ETCD_PAGE_KEYS, ..Default::default() };
    let mut records = Vec::new();
    loop {
        let page = match visit.range(&request, limits::ETCD_CALL) {
            Err(error) if error.kind == Kind::Exhausted && request.limit > 1 => {
                request.limit /= 2;
                continue;
            }
            page => page?,
        };
        for entry in &page.kvs {
            if let Some(key) = link.keyspace.parse(&entry.key) {
                records.push((record(key, entry, revision)?, entry.mod_revision));
            }
        }
        match page.kvs.last() {
            Some(last) if page.more => request.key = [&last.key[..], &[0]].concat(),
            _ => return Ok(records),
        }
    }
}

fn changes(link: &Shared, events: &[Event]) -> Result<Vec<Change>, Stop> {
    let ours = events.iter().filter_map(|event| Some((link.keyspace.parse(&event.kv.key)?, event)));
    ours.map(|(key, event)| match event.kind.enum_value() {
        Ok(event::Kind::DELETE) => Ok(Change::Delete(key)),
        _ => record(key, &event.kv, event.kv.mod_revision).map(Change::Put),
    })
    .collect()
}

fn record(key: Key, entry: &KeyValue, revision: i64) -> Result<Record, Stop> {
    decode(&key, &entry.value).map_err(|reason| Stop::Unreadable { key, revision, reason })
}

/// Delivers nothing until the key is written again. Skipping it would make a volume look deleted.
fn halt(link: &Shared, visit: &Visit, key: &Key, revision: i64, reason: &str) -> etcd::Result<()> {
    let key = link.keyspace.key(key);
    let name = String::from_utf8_lossy(&key);
    let fault = format!("the key {name} in etcd at {} cannot be read: {reason}", visit.address);
    link.progress.set(Stage::Halted(fault.clone()));
    link.faults.set(Part::Records, Some(fault));
    link.route.prove(visit);
    visit.watch((key, Vec::new()), revision, link.route.tie_watch(visit))?.events().map(drop)
}
