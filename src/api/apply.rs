//! The handler of `Apply`. A manifest's inline secrets change only if the manifest is accepted.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use zeroize::Zeroizing;

use super::call::{Change, Outcome, RpcError, unless_refused};
use super::proposal::Proposal;
use super::rpc::Timed;
use super::{replies, secrets};
use crate::config::{self, ManifestFile, Parsed};
use crate::model::{Accepted, Answer, Ask, Invalid, Manifest, Request, SealedSecret, SecretName};
use crate::proto::berth as pb;

type Values = Vec<(SecretName, Zeroizing<String>)>;

pub fn apply(call: Change, request: pb::ApplyRequest) -> Outcome {
    if request.files.is_empty() {
        return Err(Invalid("give at least one file to apply".into()).into());
    }
    call.aside(move |call| {
        let file = |file: pb::File| ManifestFile { name: file.name, bytes: file.content };
        let Parsed { manifest, inline_secrets, .. } =
            config::parse_manifests(&request.files.into_iter().map(file).collect::<Vec<_>>())?;
        let inline: BTreeSet<_> = inline_secrets.iter().map(|(name, _)| name).collect();
        let named: BTreeSet<_> = manifest.secret_names().collect();
        let needed = named.difference(&inline).map(|name| (*name).clone()).collect();
        let dry_run = request.dry_run;
        secrets::once_present(call, needed, &request.wait, move |call, wait| {
            if dry_run || inline_secrets.is_empty() {
                return call.operate(Ask::Apply { manifest, dry_run }, wait);
            }
            let wait = Remaining { wait: wait.clone(), since: Instant::now() };
            match seal_all(&call, &inline_secrets)? {
                Some(sealed) => with_sealed(call, manifest, sealed, wait),
                None => with_files(call, manifest, inline_secrets, wait),
            }
        })
    })
}

/// The client's patience, which all steps of one call share.
#[derive(Clone)]
struct Remaining {
    wait: pb::Wait,
    since: Instant,
}

impl Remaining {
    fn as_asked(&self) -> pb::Wait {
        let mut wait = self.wait.clone();
        if wait.timeout_ms > 0 {
            wait.allow(Duration::from_millis(wait.timeout_ms).saturating_sub(self.since.elapsed()), wait.no_wait);
        }
        wait
    }

    fn until_accepted(&self) -> pb::Wait {
        pb::Wait { no_wait: true, ..self.as_asked() }
    }
}

/// Submits the manifest first, and writes the files once it is accepted.
fn with_files(call: Change, manifest: Manifest, values: Values, wait: Remaining) -> Outcome {
    let mut proposals = Vec::new();
    for (name, value) in values {
        proposals.extend(Proposal::new(&call.backend().secrets, name, value).map_err(RpcError::refused)?);
    }
    let apply = Ask::Apply { manifest, dry_run: false };
    if proposals.is_empty() {
        return call.operate(apply, &wait.as_asked());
    }
    call.ask(apply, &wait.until_accepted(), |call, answer, _| {
        let accepted = accepted(answer)?;
        call.finish_aside(move |call| {
            let stored = proposals.into_iter().try_for_each(Proposal::store);
            call.backend().gateway.secrets_changed();
            stored.map_err(|why| {
                RpcError::refused(format!(
                    "the files were applied, but not all of their secrets: {why}; apply them again"
                ))
            })?;
            see_through(call, accepted, &wait)
        });
        Ok(())
    })
}

/// `None` if this node has no key to seal with.
fn seal_all(call: &Change, values: &Values) -> Outcome<Option<Vec<SealedSecret>>> {
    let sealed = values.iter().map(|(name, value)| call.backend().secrets.seal(name, value.as_bytes()));
    sealed.collect::<Option<Result<_, _>>>().transpose().map_err(RpcError::refused)
}

/// Any node may make the first call, so the cluster's secrets must be stored before the manifest. A dry run comes
/// first. If the manifest is refused even so, because another request came between, the former secrets are put back.
fn with_sealed(call: Change, manifest: Manifest, sealed: Vec<SealedSecret>, wait: Remaining) -> Outcome {
    call.ask(Ask::Apply { manifest: manifest.clone(), dry_run: true }, &wait.as_asked(), |call, answer, _| {
        unless_refused(answer)?;
        let restore = |secret: &SealedSecret| match call.backend().secrets.sealed(&secret.name) {
            Some(former) => Request::PutSecret(former),
            None => Request::DeleteSecret(secret.name.clone()),
        };
        let steps =
            sealed.into_iter().map(|secret| Step { undo: restore(&secret), put: Request::PutSecret(secret) }).collect();
        put_then_apply(call, steps, manifest, Vec::new(), wait)
    })
}

struct Step {
    put: Request,
    undo: Request,
}

fn put_then_apply(
    call: Change,
    mut steps: Vec<Step>,
    manifest: Manifest,
    mut undoing: Vec<Request>,
    wait: Remaining,
) -> Outcome {
    let Some(Step { put, undo }) = steps.pop() else {
        return call.ask(Ask::Apply { manifest, dry_run: false }, &wait.until_accepted(), move |call, answer, _| {
            match answer {
                Answer::Refused(reason) => undo_then_refuse(call, undoing, reason),
                answer => see_through(call, accepted(answer)?, &wait),
            }
        });
    };
    call.ask(Ask::Change(put), &wait.as_asked(), |call, answer, _| {
        if let Answer::Refused(reason) = answer {
            return undo_then_refuse(call, undoing, reason);
        }
        unless_refused(answer)?;
        undoing.push(undo);
        put_then_apply(call, steps, manifest, undoing, wait)
    })
}

fn undo_then_refuse(call: Change, mut undoing: Vec<Request>, reason: String) -> Outcome {
    let Some(undo) = undoing.pop() else { return Err(RpcError::refused(reason)) };
    call.ask(Ask::Change(undo), &pb::Wait::new(), |call, answer, _| match unless_refused(answer) {
        Ok(_) => undo_then_refuse(call, undoing, reason),
        Err(RpcError(_, why)) => Err(RpcError::refused(format!(
            "the files were refused, but their secrets are stored and could not be taken back: {why}; \
             `berth apply --dry-run` says what is wrong with them"
        ))),
    })
}

fn accepted(answer: Answer) -> Outcome<Accepted> {
    match unless_refused(answer)? {
        Answer::Done(accepted) | Answer::Pending { accepted, .. } => Ok(accepted),
        _ => Err(RpcError::mismatch()),
    }
}

/// Waits for accepted work as the client asked, and replies as if that had been one step.
fn see_through(call: Change, accepted: Accepted, wait: &Remaining) -> Outcome {
    call.ask(Ask::Await(accepted.goals.clone()), &wait.as_asked(), |call, answer, view| {
        let answer = match unless_refused(answer) {
            Ok(Answer::Done(_)) => Answer::Done(accepted),
            Ok(Answer::Pending { step, retry_status, .. }) => Answer::Pending { accepted, step, retry_status },
            Err(RpcError(grpcio::RpcStatusCode::DEADLINE_EXCEEDED, step)) => {
                Answer::Pending { accepted, step, retry_status: None }
            }
            other => other?,
        };
        call.reply(&replies::operation(answer, view).ok_or_else(RpcError::mismatch)?)
    })
}
