//! Decides when an attachment is no longer to be believed. Arrays forget attachments, as in a power cut.

use crate::limits;
use crate::model::{Attachment, Cause, Code, Effect, Failure, Id};

#[derive(Default)]
pub struct AttachmentCheck {
    /// The record has an attach that succeeded, so there is one to repeat.
    can_repeat: bool,
    /// The attach has succeeded since the last stage did. A stage that is refused then is not refused for lack of it.
    is_fresh: bool,
    /// The request for a repeat that the manager has yet to take.
    request: Option<Id>,
    /// The controller's last list of nodes lacked this one.
    is_unlisted: bool,
}

impl AttachmentCheck {
    /// Takes the present record. An `inherited` one was attached for an earlier agent.
    pub fn handle_record(&mut self, old: Option<&Attachment>, new: Option<&Attachment>, inherited: bool) {
        let Some(new) = new else { return *self = Self::default() };
        let is_confirmed = |attachment: &Attachment| attachment.attach == Effect::Done && !attachment.repeat;
        let is_taken = self.request.take_if(|request| new.last_doubt == Some(*request)).is_some();
        let was_open = old.map_or(!inherited, |old| !is_confirmed(old));
        self.can_repeat = new.attach == Effect::Done;
        self.is_fresh = is_confirmed(new) && (self.is_fresh || was_open || is_taken);
    }

    pub fn request(&self) -> Option<Id> {
        self.request
    }

    pub fn stage_succeeded(&mut self) {
        self.is_fresh = false;
    }

    /// True if a repeat of the attach may cure the failure, which then is not final.
    pub fn stage_failed(&mut self, failure: &Failure, attempts: u32, request: impl FnOnce() -> Id) -> bool {
        let is_about_device =
            failure.cause == Cause::Status && !matches!(failure.code, Code::Unauthenticated | Code::Unimplemented);
        let is_due =
            if failure.is_final() { !self.is_fresh } else { attempts.is_multiple_of(limits::FAILURES_IN_A_ROW) };
        let asks = self.can_repeat && is_about_device && is_due;
        if asks {
            self.request.get_or_insert_with(request);
        }
        asks
    }

    /// Absence from a list proves nothing, so it leads to one repeat of the attach, which can do no harm, and no more.
    pub fn handle_listing(&mut self, is_listed: bool, request: Id) {
        if !is_listed && !self.is_unlisted && self.can_repeat {
            self.request.get_or_insert(request);
        }
        self.is_unlisted = !is_listed;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Op;

    fn attachment(repeat: bool, last_doubt: Option<Id>) -> Attachment {
        let stored = r#"{"id":"1","node":"n1","state":"published","serial":"2","attach":"done"}"#;
        Attachment { repeat, last_doubt, ..serde_json::from_str(stored).unwrap() }
    }

    fn fails(check: &mut AttachmentCheck, code: Code, attempts: u32) -> bool {
        check.stage_failed(&Failure::new(Op::Stage, code, Cause::Status, "no such device"), attempts, || Id(7))
    }

    #[test]
    fn every_third_failure_of_a_stage_asks_for_a_repeat() {
        let mut check = AttachmentCheck::default();
        check.handle_record(None, Some(&attachment(false, None)), false);
        assert_eq!(
            [1, 2, 3, 4, 5, 6].map(|attempts| fails(&mut check, Code::Internal, attempts)),
            [false, false, true, false, false, true]
        );
    }

    #[test]
    fn a_refusal_is_final_only_under_a_fresh_attachment() {
        let (mut check, inherited) = (AttachmentCheck::default(), attachment(false, None));
        check.handle_record(None, Some(&inherited), true);
        assert!(fails(&mut check, Code::FailedPrecondition, 1));
        let taken = attachment(true, check.request());
        check.handle_record(Some(&inherited), Some(&taken), false);
        assert_eq!(check.request(), None);
        check.handle_record(Some(&taken), Some(&attachment(false, taken.last_doubt)), false);
        assert!(!fails(&mut check, Code::FailedPrecondition, 2));
    }

    #[test]
    fn a_list_that_keeps_lacking_the_node_asks_once() {
        let (mut check, before) = (AttachmentCheck::default(), attachment(false, None));
        check.handle_record(None, Some(&before), true);
        check.handle_listing(false, Id(7));
        check.handle_record(Some(&before), Some(&attachment(true, check.request())), false);
        check.handle_listing(false, Id(8));
        assert_eq!(check.request(), None);
    }
}
