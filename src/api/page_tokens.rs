//! Stand-ins for a plugin's page tokens that hold a secret. Such a token can be neither shown nor scrubbed, since the
//! plugin must get it back as it was.

use std::collections::VecDeque;

use parking_lot::Mutex;
use zeroize::Zeroizing;

use crate::csi::Scrubber;
use crate::model::Invalid;

/// Lists that are being walked at once. Each needs only its latest token.
const KEPT_TOKENS: usize = 64;
const STAND_IN: &str = "berth-page-";

#[derive(Default)]
pub struct PageTokens {
    /// Oldest first, each with its number.
    kept: Mutex<VecDeque<(u64, Zeroizing<String>)>>,
}

impl PageTokens {
    /// What a client gets for this token.
    pub fn show(&self, token: String, scrubber: &Scrubber) -> String {
        if scrubber.text(&token) == token && !token.starts_with(STAND_IN) {
            return token;
        }
        let mut kept = self.kept.lock();
        if let Some((number, _)) = kept.iter().find(|(_, known)| **known == token) {
            return format!("{STAND_IN}{number}");
        }
        let number = kept.back().map_or(1, |(last, _)| last + 1);
        if kept.len() == KEPT_TOKENS {
            kept.pop_front();
        }
        kept.push_back((number, token.into()));
        format!("{STAND_IN}{number}")
    }

    /// What the plugin gets for a client's token.
    pub fn restore(&self, shown: &str) -> Result<String, Invalid> {
        let Some(number) = shown.strip_prefix(STAND_IN) else { return Ok(shown.into()) };
        let kept = self.kept.lock();
        let found = kept.iter().find(|(known, _)| number.parse() == Ok(*known));
        let expired = || Invalid("the page token has expired; start the list again with --page-token ''".into());
        found.map(|(_, token)| token.to_string()).ok_or_else(expired)
    }
}
