//! One unary call, from its handler to its answer, on whichever threads it passes through.

use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::task::AtomicWaker;
use grpcio::{RpcContext, RpcStatus, RpcStatusCode, UnarySink};
use parking_lot::{Condvar, Mutex};
use protobuf::Message;

use super::backend::{Backend, Overloaded};
use super::page_tokens::PageTokens;
use super::replies;
use super::rpc::{self, Bytes};
use crate::csi::Scrubber;
use crate::host::{Pool, ResourceLimits};
use crate::limits;
use crate::model::{Answer, Ask, Finding, Invalid, Query, View, WaitOptions, clip};
use crate::proto::berth as pb;

/// Why a call ends without a reply.
#[derive(Debug)]
pub struct RpcError(pub RpcStatusCode, pub String);

pub type Outcome<T = ()> = Result<T, RpcError>;

impl RpcError {
    pub fn refused(reason: String) -> Self {
        Self(RpcStatusCode::FAILED_PRECONDITION, reason)
    }

    pub fn not_found(kind: &str, name: &str) -> Self {
        Self(RpcStatusCode::NOT_FOUND, format!("there is no {kind} {name}; `berth {kind} ls` lists them"))
    }

    /// The engine answered one question with the answer to another.
    pub fn mismatch() -> Self {
        Self(RpcStatusCode::INTERNAL, "the answer does not fit the question; this is a bug in berth".into())
    }
}

impl From<Invalid> for RpcError {
    fn from(invalid: Invalid) -> Self {
        Self(RpcStatusCode::INVALID_ARGUMENT, invalid.0)
    }
}

impl From<Overloaded> for RpcError {
    fn from(_: Overloaded) -> Self {
        let reason = "the agent is overloaded: it has too many requests in hand and did not take this one; try again";
        let shortage = ResourceLimits::current().shortage().map(|shortage| format!(" ({shortage})"));
        Self(RpcStatusCode::RESOURCE_EXHAUSTED, format!("{reason}{}", shortage.unwrap_or_default()))
    }
}

impl From<RpcError> for RpcStatus {
    fn from(RpcError(code, reason): RpcError) -> Self {
        let reason = Scrubber::current().sentence(&reason);
        // A byte that is not plain ASCII travels as three.
        let is_plain = reason.bytes().all(|byte| matches!(byte, b' '..=b'~' | b'\n') && byte != b'%');
        Self::with_message(code, clip(&reason, limits::REFUSAL_BYTES / if is_plain { 1 } else { 3 }))
    }
}

/// What all calls share.
pub struct Service {
    pub backend: Backend,
    page_tokens: PageTokens,
    pool: Pool,
    pooled: AtomicUsize,
    /// Answers that were given and have not left yet.
    unsent: Mutex<usize>,
    all_sent: Condvar,
}

impl Service {
    pub fn new(backend: Backend) -> Self {
        let pool = Pool::new("api", limits::API_THREADS);
        Self {
            backend,
            page_tokens: PageTokens::default(),
            pool,
            pooled: AtomicUsize::new(0),
            unsent: Mutex::new(0),
            all_sent: Condvar::new(),
        }
    }

    pub fn await_last_answers(&self) {
        self.all_sent.wait_while_for(&mut self.unsent.lock(), |unsent| *unsent > 0, limits::LAST_ANSWERS);
    }
}

/// Carries the answer back to gRPC's thread.
#[derive(Default)]
struct Slot {
    answer: Mutex<Option<Outcome<Bytes>>>,
    waker: AtomicWaker,
}

impl Slot {
    fn poll(&self, context: &Context) -> Poll<Outcome<Bytes>> {
        self.waker.register(context.waker());
        self.answer.lock().take().map_or(Poll::Pending, Poll::Ready)
    }
}

/// The right to answer a call. The first answer counts, and dropping it unused tells the client that the agent stops.
pub struct Exchange {
    service: Arc<Service>,
    slot: Mutex<Option<Arc<Slot>>>,
}

type Then = Box<dyn FnOnce(Answer, &dyn View) -> Outcome + Send>;

impl Exchange {
    pub fn open(service: Arc<Service>, context: &RpcContext, sink: UnarySink<Bytes>) -> Arc<Self> {
        let slot = Arc::new(Slot::default());
        let exchange = Arc::new(Self { service: service.clone(), slot: Mutex::new(Some(slot.clone())) });
        context.spawn(async move {
            // A client that has left is not an error.
            let _ = match std::future::poll_fn(|context| slot.poll(context)).await {
                Ok(reply) => sink.success(reply).await,
                Err(fault) => sink.fail(fault.into()).await,
            };
            *service.unsent.lock() -= 1;
            service.all_sent.notify_all();
        });
        exchange
    }

    fn answer(&self, answer: Outcome<Bytes>) {
        let Some(slot) = self.slot.lock().take() else { return };
        *self.service.unsent.lock() += 1;
        *slot.answer.lock() = Some(answer);
        slot.waker.wake();
    }

    /// Ends the call if one of its steps has failed.
    pub fn settle(&self, step: Outcome) {
        if let Err(fault) = step {
            self.answer(Err(fault));
        }
    }

    fn submit(self: Arc<Self>, ask: Ask, wait_options: WaitOptions, then: Then) -> Outcome {
        let gateway = self.service.backend.gateway.clone();
        let respond = move |answer, view: &dyn View| self.settle(then(answer, view));
        Ok(gateway.submit(ask, wait_options, Box::new(respond))?)
    }

    fn offload(self: Arc<Self>, work: Box<dyn FnOnce() -> Outcome + Send>) {
        let service = self.service.clone();
        service.pooled.fetch_add(1, Ordering::Relaxed);
        service.pool.run(Box::new(move || {
            self.settle(work());
            self.service.pooled.fetch_sub(1, Ordering::Relaxed);
        }));
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        self.answer(Err(RpcError(RpcStatusCode::UNAVAILABLE, "the agent is stopping".into())));
    }
}

/// A call whose reply is an `R`.
pub struct Call<R>(Arc<Exchange>, PhantomData<fn(R)>);

impl<R: Message> Call<R> {
    pub fn new(exchange: Arc<Exchange>) -> Self {
        Self(exchange, PhantomData)
    }

    pub fn backend(&self) -> &Backend {
        &self.0.service.backend
    }

    pub fn page_tokens(&self) -> &PageTokens {
        &self.0.service.page_tokens
    }

    pub fn reply(self, reply: &R) -> Outcome {
        self.0.answer(Ok(rpc::encode(reply)));
        Ok(())
    }

    /// Goes on in a thread that may block. gRPC's own thread also carries every plugin's calls.
    pub fn aside(self, work: impl FnOnce(Self) -> Outcome + Send + 'static) -> Outcome {
        if self.0.service.pooled.load(Ordering::Relaxed) >= limits::API_JOBS {
            return Err(Overloaded.into());
        }
        self.finish_aside(work);
        Ok(())
    }

    /// The same for a request that is accepted already, and so cannot be turned away.
    pub fn finish_aside(self, work: impl FnOnce(Self) -> Outcome + Send + 'static) {
        self.0.clone().offload(Box::new(|| work(self)));
    }

    /// Goes on in the engine thread, with its answer.
    pub fn ask(
        self,
        ask: Ask,
        wait: &pb::Wait,
        then: impl FnOnce(Self, Answer, &dyn View) -> Outcome + Send + 'static,
    ) -> Outcome {
        let wait_options = wait_options(&ask, wait);
        self.0.clone().submit(ask, wait_options, Box::new(|answer, view| then(self, answer, view)))
    }

    /// Replies with what `look` finds in the records. `how` is [`Ask::Read`] or [`Ask::Glance`].
    pub fn read(
        self,
        how: Ask,
        wait: &pb::Wait,
        look: impl FnOnce(&dyn View) -> Outcome<R> + Send + 'static,
    ) -> Outcome {
        self.ask(how, wait, |call, answer, view| {
            unless_refused(answer)?;
            call.reply(&look(view)?)
        })
    }

    /// Replies with what a plugin says.
    pub fn query(self, query: Query, wait: &pb::Wait, show: fn(Finding) -> Option<R>) -> Outcome {
        self.ask(Ask::Query(query), wait, move |call, answer, _| {
            call.reply(&show(finding(answer)?).ok_or_else(RpcError::mismatch)?)
        })
    }
}

/// A call that changes something.
pub type Change = Call<pb::Operation>;

impl Change {
    pub fn operate(self, ask: Ask, wait: &pb::Wait) -> Outcome {
        self.ask(ask, wait, |call, answer, view| {
            call.reply(&replies::operation(unless_refused(answer)?, view).ok_or_else(RpcError::mismatch)?)
        })
    }
}

pub fn unless_refused(answer: Answer) -> Outcome<Answer> {
    match answer {
        Answer::Refused(reason) | Answer::QueryFailed(_, reason) => Err(RpcError::refused(reason)),
        Answer::Unanswered(reason) => Err(RpcError(RpcStatusCode::DEADLINE_EXCEEDED, reason)),
        answer => Ok(answer),
    }
}

pub fn finding(answer: Answer) -> Outcome<Finding> {
    match unless_refused(answer)? {
        Answer::Found(finding) => Ok(finding),
        _ => Err(RpcError::mismatch()),
    }
}

fn wait_options(ask: &Ask, wait: &pb::Wait) -> WaitOptions {
    let timeout = match (wait.timeout_ms, ask) {
        (0, Ask::Read | Ask::Glance) => limits::READ_TIMEOUT,
        (0, _) => limits::CHANGE_TIMEOUT,
        (milliseconds, _) => Duration::from_millis(milliseconds).min(limits::DURATION),
    };
    WaitOptions { timeout, until_done: !wait.no_wait }
}
