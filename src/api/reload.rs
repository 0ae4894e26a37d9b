//! `berth reload`: what SIGHUP does, with an answer.

use super::backend::ReloadError;
use super::call::{Change, Outcome, RpcError, unless_refused};
use crate::model::{Answer, Ask, Invalid};
use crate::proto::berth as pb;

pub fn reload(call: Change, wait: pb::Wait) -> Outcome {
    let gateway = call.backend().gateway.clone();
    Ok(gateway.reload(Box::new(move |read| {
        call.finish_aside(move |call| match read {
            Ok(()) => call.ask(Ask::Declared, &wait, |call, answer, _| match answer {
                Answer::Refused(why) => Err(Invalid(why).into()),
                answer => {
                    unless_refused(answer).and_then(|_| call.reply(&pb::Operation { done: true, ..Default::default() }))
                }
            }),
            Err(ReloadError::WrongFile(why)) => Err(Invalid(why).into()),
            Err(ReloadError::NeedsRestart(why)) => Err(RpcError::refused(why)),
        });
    }))?)
}
