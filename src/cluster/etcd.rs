//! The calls that berth makes to one etcd member, each blocking and with a deadline.

use std::sync::Arc;
use std::time::Duration;

use futures_executor::block_on;
use futures_util::stream::{AbortRegistration, Abortable};
use futures_util::{SinkExt, StreamExt, TryStreamExt};
use grpcio::{
    CallOption, Channel, ClientDuplexReceiver, ClientDuplexSender, MetadataBuilder, RpcStatusCode, WriteFlags,
};
use zeroize::{Zeroize, Zeroizing};

use super::login::Login;
use crate::limits;
use crate::model::Lease;
use crate::proto::etcd::{
    AuthenticateRequest, Event, LeaseGrantRequest, LeaseKeepAliveResponse, LeaseRequest, Member, MemberListRequest,
    RangeRequest, RangeResponse, TxnRequest, TxnResponse, WatchCreateRequest, WatchRequest, WatchResponse,
};
use crate::proto::etcd_grpc::{AuthClient, ClusterClient, KvClient, LeaseClient, WatchClient};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// This member gave no answer, or has no leader. Another may do better.
    Unreachable,
    /// The revision is compacted away, or has not been reached.
    NoSuchRevision,
    NoSuchLease,
    /// etcd's database is full, or an answer is larger than we accept.
    Exhausted,
    /// Every member would say the same.
    Refused,
}

#[derive(Clone, Debug)]
pub struct Error {
    pub kind: Kind,
    pub reason: String,
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub fn unreachable(reason: &str) -> Self {
        Self::new(Kind::Unreachable, reason)
    }

    fn new(kind: Kind, reason: &str) -> Self {
        let printable = reason.chars().filter(|char| !char.is_control());
        Self { kind, reason: printable.take(limits::MESSAGE_BYTES).collect() }
    }
}

impl From<grpcio::Error> for Error {
    fn from(error: grpcio::Error) -> Self {
        let (grpcio::Error::RpcFailure(status) | grpcio::Error::RpcFinished(Some(status))) = &error else {
            return Self::unreachable("the connection broke");
        };
        let kind = match status.code() {
            RpcStatusCode::DEADLINE_EXCEEDED => return Self::unreachable("no answer in time"),
            RpcStatusCode::OUT_OF_RANGE => Kind::NoSuchRevision,
            RpcStatusCode::NOT_FOUND => Kind::NoSuchLease,
            RpcStatusCode::RESOURCE_EXHAUSTED => Kind::Exhausted,
            RpcStatusCode::INVALID_ARGUMENT | RpcStatusCode::PERMISSION_DENIED | RpcStatusCode::UNAUTHENTICATED => {
                Kind::Refused
            }
            _ => Kind::Unreachable,
        };
        if status.message().contains("CERTIFICATE_VERIFY_FAILED") {
            return Self::unreachable("its certificate is not signed by ca_file, or is not valid by this node's clock");
        }
        // gRPC wraps the cause of a failed connection in words of its own.
        let cause = status.message().split_once("last error: ").map(|(_, cause)| cause);
        let cause = cause.map(|cause| cause.splitn(3, ": ").last().unwrap_or(cause));
        Self::new(kind, cause.unwrap_or(status.message()))
    }
}

pub struct EtcdMember {
    pub address: String,
    channel: Channel,
    login: Option<Arc<Login>>,
}

impl EtcdMember {
    pub fn new(address: String, channel: Channel, login: Option<Arc<Login>>) -> Self {
        Self { address, channel, login }
    }

    pub fn range(&self, request: &RangeRequest, timeout: Duration) -> Result<RangeResponse> {
        self.call(timeout, |options| KvClient::new(self.channel.clone()).range_opt(request, options))
    }

    pub fn txn(&self, request: &TxnRequest, timeout: Duration) -> Result<TxnResponse> {
        self.call(timeout, |options| KvClient::new(self.channel.clone()).txn_opt(request, options))
    }

    pub fn members(&self, timeout: Duration) -> Result<Vec<Member>> {
        let client = ClusterClient::new(self.channel.clone());
        Ok(self.call(timeout, |options| client.member_list_opt(&MemberListRequest::new(), options))?.members)
    }

    /// The new lease, and the seconds that it lasts.
    pub fn grant(&self, seconds: i64, timeout: Duration) -> Result<(Lease, i64)> {
        let request = LeaseGrantRequest { ttl: seconds, ..Default::default() };
        let granted = self.call(timeout, |options| self.leases().lease_grant_opt(&request, options))?;
        Ok((Lease(granted.id), granted.ttl))
    }

    pub fn renew(&self, lease: Lease, timeout: Duration) -> Result<LeaseKeepAliveResponse> {
        let request = LeaseRequest { id: lease.0, ..Default::default() };
        let renew = |options| block_on(self.leases().lease_keep_alive_opt(&request, options)?.try_next());
        self.call(timeout, renew)?.ok_or_else(|| Error::unreachable("a renewal was not answered"))
    }

    pub fn revoke(&self, lease: Lease, timeout: Duration) -> Result<()> {
        let request = LeaseRequest { id: lease.0, ..Default::default() };
        self.call(timeout, |options| self.leases().lease_revoke_opt(&request, options))?;
        Ok(())
    }

    /// Watches from the revision that follows `after`, until `abort` ends it. etcd looks at the token only now, so
    /// the read that comes before must have renewed it.
    pub fn watch(&self, (key, range_end): (Vec<u8>, Vec<u8>), after: i64, abort: AbortRegistration) -> Result<Watch> {
        let (requests, responses) = WatchClient::new(self.channel.clone()).watch_opt(self.options()?)?;
        let create =
            WatchCreateRequest { key, range_end, start_revision: after.saturating_add(1), ..Default::default() };
        let request = WatchRequest { create: Some(create).into(), ..Default::default() };
        let mut watch = Watch { requests, responses: Abortable::new(responses, abort) };
        // Queued, not flushed: a flush could wait on a dead connection, where `abort` does not reach.
        block_on(watch.requests.feed((request, WriteFlags::default())))?;
        Ok(watch)
    }

    fn leases(&self) -> LeaseClient {
        LeaseClient::new(self.channel.clone())
    }

    /// Logs in and repeats a call that was refused, as it is when the token has expired. Such a call had no effect.
    fn call<T>(&self, timeout: Duration, send: impl Fn(CallOption) -> grpcio::Result<T>) -> Result<T> {
        let attempt = || Ok(send(self.options()?.timeout(timeout))?);
        match (attempt(), &self.login) {
            (Err(Error { kind: Kind::Refused, .. }), Some(login)) => self.log_in(login).and_then(|()| attempt()),
            (outcome, _) => outcome,
        }
    }

    fn log_in(&self, login: &Login) -> Result<()> {
        let password = login.password().map_err(|reason| Error::new(Kind::Refused, &reason))?.to_string();
        let mut request = AuthenticateRequest { name: login.user().into(), password, ..Default::default() };
        // etcd hashes the password, which is slow on purpose.
        let options = CallOption::default().timeout(limits::ETCD_CALL);
        let answer = AuthClient::new(self.channel.clone()).authenticate_opt(&request, options);
        request.password.zeroize();
        let token = match answer {
            Ok(answer) => Some(Arc::new(Zeroizing::new(answer.token))),
            // Authentication has been turned off.
            Err(grpcio::Error::RpcFailure(status)) if status.code() == RpcStatusCode::FAILED_PRECONDITION => None,
            Err(error) => {
                let Error { kind, reason } = error.into();
                return Err(Error::new(kind, &format!("logging in as cluster.user {}: {reason}", login.user())));
            }
        };
        login.set_token(token);
        Ok(())
    }

    fn options(&self) -> Result<CallOption> {
        let mut headers = MetadataBuilder::with_capacity(2);
        // With this, a member that has no leader fails our calls and ends our watch, instead of falling silent.
        headers.add_str("hasleader", "true")?;
        if let Some(token) = self.login.as_ref().and_then(|login| login.token()) {
            headers.add_str("token", &token)?;
        }
        Ok(CallOption::default().headers(headers.build()))
    }
}

pub struct Watch {
    /// Dropping it cancels the call.
    requests: ClientDuplexSender<WatchRequest>,
    responses: Abortable<ClientDuplexReceiver<WatchResponse>>,
}

impl Watch {
    /// Waits for the events of one or more whole revisions.
    pub fn events(&mut self) -> Result<Vec<Event>> {
        loop {
            let response = block_on(self.responses.next()).ok_or_else(|| Error::unreachable("the watch ended"))??;
            if response.compact_revision != 0 {
                return Err(Error::new(Kind::NoSuchRevision, "the watch fell behind a compaction"));
            }
            if response.canceled {
                return Err(Error::unreachable(&format!("the watch was cancelled: {}", response.cancel_reason)));
            }
            if !response.events.is_empty() {
                return Ok(response.events);
            }
        }
    }
}
