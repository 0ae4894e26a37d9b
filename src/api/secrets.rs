//! Handlers of the calls about secrets, and the check that a request's secrets exist.

use protobuf::Message;
use zeroize::Zeroizing;

use super::backend::Backend;
use super::call::{Call, Change, Outcome, RpcError, unless_refused};
use super::requests;
use crate::host;
use crate::model::{Ask, Invalid, Request, SecretName};
use crate::proto::berth as pb;

/// How many of a secret's users a refusal names.
const USERS_SHOWN: usize = 10;

/// Refuses, naming all of those that are missing. It looks at files.
fn require(backend: &Backend, needed: &[SecretName]) -> Outcome {
    let missing = backend.secrets.missing(&mut needed.iter());
    if missing.is_empty() {
        return Ok(());
    }
    let names: Vec<_> = missing.iter().map(SecretName::as_str).collect();
    Err(RpcError::refused(format!("missing secrets: {}; store each with `berth secret set NAME`", names.join(", "))))
}

/// Goes on once all of `needed` are known to exist: at once if there are none, else on a thread that may block.
pub fn once_present<R: Message>(
    call: Call<R>,
    needed: Vec<SecretName>,
    wait: &pb::Wait,
    then: impl FnOnce(Call<R>, &pb::Wait) -> Outcome + Send + 'static,
) -> Outcome {
    if needed.is_empty() {
        return then(call, wait);
    }
    let later = wait.clone();
    caught_up(call, wait, move |call| {
        require(call.backend(), &needed)?;
        then(call, &later)
    })
}

/// Goes on where files may be read, once this node knows of every secret that was set on another.
fn caught_up<R: Message>(
    call: Call<R>,
    wait: &pb::Wait,
    then: impl FnOnce(Call<R>) -> Outcome + Send + 'static,
) -> Outcome {
    call.ask(Ask::Read, wait, |call, answer, _| {
        unless_refused(answer)?;
        call.aside(then)
    })
}

fn done(call: Change, notes: Vec<String>) -> Outcome {
    call.reply(&pb::Operation { done: true, notes, ..Default::default() })
}

pub fn set(call: Change, request: pb::SetSecretRequest) -> Outcome {
    let value = Zeroizing::new(request.value);
    let name = requests::name("secret", &request.name)?;
    host::check_secret(&name, &value).map_err(Invalid)?;
    call.aside(move |call| match store(call.backend(), &name, &value)? {
        Some(put) => call.operate(put, &request.wait),
        None => done(call, Vec::new()),
    })
}

/// Writes the secret's file, or gives the request that stores it for the whole cluster.
fn store(backend: &Backend, name: &SecretName, value: &[u8]) -> Outcome<Option<Ask>> {
    if let Some(sealed) = backend.secrets.seal(name, value) {
        return Ok(Some(Ask::Change(Request::PutSecret(sealed.map_err(RpcError::refused)?))));
    }
    backend.secrets.set(name, value).map_err(RpcError::refused)?;
    backend.gateway.secrets_changed();
    Ok(None)
}

pub fn list(call: Call<pb::SecretList>, wait: pb::Wait) -> Outcome {
    caught_up(call, &wait, |call| {
        let show = |(name, source): (SecretName, &str)| pb::Secret {
            name: name.to_string(),
            source: source.into(),
            ..Default::default()
        };
        let secrets = call.backend().secrets.list().map_err(RpcError::refused)?.into_iter().map(show).collect();
        call.reply(&pb::SecretList { secrets, ..Default::default() })
    })
}

pub fn delete(call: Change, request: pb::NameRequest) -> Outcome {
    let name = requests::name("secret", &request.name)?;
    let wait = request.wait.get_or_default().clone();
    call.ask(Ask::Read, &request.wait, move |call, answer, view| {
        unless_refused(answer)?;
        let mut users = view.secret_users(&name);
        if users.is_empty() {
            return call.aside(move |call| remove(call, name, &wait));
        }
        if users.len() > USERS_SHOWN {
            let more = users.split_off(USERS_SHOWN).len();
            users.push(format!("and {more} more"));
        }
        Err(RpcError::refused(format!(
            "secret {name} is used by {}; remove those first, or give a volume another with `berth volume update \
             --secret`",
            users.join(", ")
        )))
    })
}

fn remove(call: Change, name: SecretName, wait: &pb::Wait) -> Outcome {
    let Backend { secrets, gateway, .. } = call.backend();
    let had_file = secrets.remove(&name).map_err(RpcError::refused)?;
    if had_file {
        gateway.secrets_changed();
    }
    // With no file left, only a sealed value can still answer to the name.
    if secrets.missing(&mut [&name].into_iter()).is_empty() {
        return call.operate(Ask::Change(Request::DeleteSecret(name)), wait);
    }
    done(call, if had_file { Vec::new() } else { vec![format!("there is no secret {name}; nothing to remove")] })
}
