//! Why a call failed, before its text is made safe to show.

use grpcio::Error;

use crate::limits::MESSAGE_BYTES;
use crate::model::{Cause, Code, Failure, Invalid, Op, clip, printable};

use super::scrub::Scrubber;

#[derive(Debug, PartialEq, Eq)]
pub struct CallError {
    pub code: Code,
    pub cause: Cause,
    pub text: String,
}

pub type Tried<T> = Result<T, CallError>;

impl CallError {
    pub fn bad_reply(what: impl std::fmt::Display) -> Self {
        let text = format!("the plugin's reply cannot be used: {what}; this is a fault of the plugin");
        Self { code: Code::Internal, cause: Cause::BadReply, text }
    }

    pub fn declined(text: String) -> Self {
        Self { code: Code::FailedPrecondition, cause: Cause::Declined, text }
    }

    pub fn disconnected(text: String) -> Self {
        Self { code: Code::Unavailable, cause: Cause::Disconnected, text }
    }

    pub fn local(code: Code, text: String) -> Self {
        Self { code, cause: Cause::Local, text }
    }

    pub fn into_failure(self, op: Op, scrubber: &Scrubber) -> Failure {
        let text = match self.cause {
            // Our own words, in which a name or path must not be mistaken for a secret or a mount flag.
            Cause::Local | Cause::Disconnected => {
                clip(&printable(&Scrubber::current().sentence(&self.text)), MESSAGE_BYTES)
            }
            _ => scrubber.line(&self.text),
        };
        Failure::new(op, self.code, self.cause, text)
    }
}

impl From<Invalid> for CallError {
    fn from(invalid: Invalid) -> Self {
        Self::bad_reply(invalid)
    }
}

impl From<Error> for CallError {
    fn from(error: Error) -> Self {
        let code = code(&error);
        let status = match error {
            Error::RpcFailure(status) => status,
            Error::Codec(error) => return Self::bad_reply(format_args!("it does not decode ({error})")),
            other => return Self { code, cause: Cause::Status, text: other.to_string() },
        };
        let text = status.message();
        // These come from gRPC on our side. Taken for the plugin's refusal, they would hide that it did the work.
        let too_large = ["Received message larger than max", "received metadata size exceeds"];
        if code == Code::ResourceExhausted && too_large.iter().any(|words| text.contains(words)) {
            return Self::bad_reply(format_args!("it is too large ({text})"));
        }
        let text = if text.trim().is_empty() { "the plugin gave no reason" } else { text.trim() };
        Self { code, cause: Cause::Status, text: text.into() }
    }
}

pub fn code(error: &Error) -> Code {
    match error {
        Error::RpcFailure(status) => {
            let number = usize::try_from(i32::from(status.code())).ok();
            number.and_then(|number| Code::ALL.get(number)).copied().unwrap_or(Code::Unknown)
        }
        Error::Codec(_) => Code::Internal,
        _ => Code::Unavailable,
    }
}

#[cfg(test)]
mod tests {
    use grpcio::RpcStatus;

    use super::*;

    #[test]
    fn statuses_keep_their_code_unless_grpc_made_them_up() {
        for (number, text, code, cause) in [
            (8, "the pool is full", Code::ResourceExhausted, Cause::Status),
            (8, "CLIENT: Received message larger than max (9 vs. 4)", Code::Internal, Cause::BadReply),
            (16, "", Code::Unauthenticated, Cause::Status),
            (99, "", Code::Unknown, Cause::Status),
            (-1, "", Code::Unknown, Cause::Status),
        ] {
            let fault = CallError::from(Error::RpcFailure(RpcStatus::with_message(number, text.into())));
            assert_eq!((fault.code, fault.cause), (code, cause), "{number} {text}");
        }
    }
}
