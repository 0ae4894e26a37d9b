//! The requests of one client, while the manager decides on them.

use super::reasons::RequestError;
use super::updates::Response;
use crate::model::Accepted;

#[derive(Default)]
pub struct Submission {
    undecided: usize,
    accepted: Accepted,
    refusals: Vec<String>,
    /// A request was not decided on its merits, so it is worth asking again.
    error: Option<RequestError>,
}

impl Submission {
    /// Starts from what is known without the manager.
    pub fn new(requests: usize, accepted: Accepted, refusals: Vec<String>) -> Self {
        Self { undecided: requests, accepted, refusals, error: None }
    }

    pub fn handle(&mut self, response: Response) {
        match response {
            Response::Decided(Ok(mut accepted)) => {
                self.accepted.goals.append(&mut accepted.goals);
                self.accepted.notes.append(&mut accepted.notes);
            }
            Response::Decided(Err(refusal)) => self.refusals.push(refusal),
            Response::Unstored(error) => self.error = Some(RequestError::Unstored(error)),
            Response::Lost => self.error = Some(RequestError::AnswerLost),
            Response::CaughtUp | Response::Answered(_) => return,
        }
        self.undecided = self.undecided.saturating_sub(1);
    }

    /// What was accepted and why the rest was refused, once every request has had its response.
    pub fn take_outcome(&mut self) -> Option<Result<(Accepted, Vec<String>), RequestError>> {
        if self.undecided > 0 {
            return None;
        }
        let Self { accepted, refusals, error, .. } = std::mem::take(self);
        Some(error.map_or(Ok((accepted, refusals)), Err))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_lost_answer_puts_the_whole_submission_in_doubt() {
        let mut submission = Submission::new(2, Accepted::default(), Vec::new());
        submission.handle(Response::Lost);
        submission.handle(Response::CaughtUp);
        assert_eq!(submission.take_outcome(), None);
        submission.handle(Response::Decided(Ok(Accepted::default())));
        assert_eq!(submission.take_outcome(), Some(Err(RequestError::AnswerLost)));
    }
}
