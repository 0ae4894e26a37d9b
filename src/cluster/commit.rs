//! Sends the engine's transactions, each once.

use std::time::Instant;

use crossbeam_channel::Receiver;

use super::etcd::Kind;
use super::faults::Part;
use super::keyspace::{Keyspace, encode};
use super::seal::fill_random;
use super::shared::Shared;
use crate::limits;
use crate::model::{Change, Commit, FromEtcd, Guard, Id, Transaction};
use crate::proto::etcd::compare::{Expected, Target};
use crate::proto::etcd::{Compare, DeleteRangeRequest, PutRequest, RequestOp, TxnRequest};

pub fn run(link: &Shared, transactions: &Receiver<(u64, Transaction)>) {
    for (id, transaction) in transactions {
        let outcome = commit(link, &transaction).unwrap_or_else(Commit::Unknown);
        (link.sink)(FromEtcd::Committed { id, outcome });
    }
}

fn commit(link: &Shared, transaction: &Transaction) -> Result<Commit, String> {
    let request = request(&link.keyspace, transaction)?;
    let visit = link.route.proven(Instant::now() + limits::ETCD_CALL)?;
    let answer = visit.txn(&request, limits::ETCD_CALL);
    // The engine only tries again, so nothing else would tell of a database that is full.
    let refusal = answer.as_ref().err().filter(|error| matches!(error.kind, Kind::Exhausted | Kind::Refused));
    link.faults.set(Part::Writes, refusal.map(|error| format!("etcd refuses to write: {}", error.reason)));
    match answer {
        Ok(answer) if answer.succeeded => Ok(Commit::Done(answer.header.revision)),
        Ok(_) => Ok(Commit::Rejected),
        Err(error) if error.kind == Kind::NoSuchLease => Ok(Commit::Rejected),
        Err(error) => {
            if error.kind == Kind::Unreachable {
                link.route.leave(&visit, &error.reason);
            }
            Err(format!("a write to etcd at {} failed: {}", visit.address, error.reason))
        }
    }
}

fn request(keyspace: &Keyspace, transaction: &Transaction) -> Result<TxnRequest, String> {
    let put = |key, value, lease| RequestOp {
        put: Some(PutRequest { key, value, lease, ..Default::default() }).into(),
        ..Default::default()
    };
    let mut request = TxnRequest::new();
    for guard in &transaction.guards {
        let (key, revision) = match guard {
            Guard::Absent(key) => (key, 0),
            Guard::Unchanged(key, revision) => (key, *revision),
        };
        let (key, expected) = (keyspace.key(key), Some(Expected::ModRevision(revision)));
        request.compare.push(Compare { target: Target::MOD.into(), key, expected, ..Default::default() });
    }
    for (change, lease) in &transaction.writes {
        let key = keyspace.key(&change.key());
        request.success.push(match change {
            Change::Put(record) => put(key, encode(record)?, lease.map_or(0, |lease| lease.0)),
            Change::Delete(_) => {
                let delete = DeleteRangeRequest { key, ..Default::default() };
                RequestOp { delete: Some(delete).into(), ..Default::default() }
            }
        });
    }
    let mut beat = [0; 8];
    fill_random(&mut beat)?;
    request.success.push(put(keyspace.liveness_probe(), Id(u64::from_le_bytes(beat)).to_string().into_bytes(), 0));
    Ok(request)
}
