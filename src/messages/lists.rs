//! Lists in messages. Each is cut short, so that a message stays readable.

use std::fmt::Display;

use crate::limits;
use crate::model::{Claim, Intent};

/// The first few items, and how many more there are.
pub fn listing<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    shortened(items, ", ", " ")
}

/// Likewise, one on a line.
pub fn lines<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    shortened(items, "\n", "\n")
}

pub fn holders<'a>(claims: impl IntoIterator<Item = &'a Claim>) -> String {
    listing(claims.into_iter().map(|claim| {
        let note = if claim.intent == Intent::Release { " (still releasing)" } else { "" };
        format!("{} on {}{note}", claim.consumer, claim.node)
    }))
}

fn shortened<T: Display>(items: impl IntoIterator<Item = T>, between: &str, before_rest: &str) -> String {
    let mut items = items.into_iter();
    let named: Vec<String> = items.by_ref().take(limits::NAMED_IN_MESSAGE).map(|item| item.to_string()).collect();
    match items.count() {
        0 => named.join(between),
        more => format!("{}{before_rest}and {more} more", named.join(between)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_list_is_cut() {
        assert_eq!(listing(1..=10), "1, 2, 3, 4, 5, 6, 7, 8 and 2 more");
        assert_eq!(lines(1..=9), "1\n2\n3\n4\n5\n6\n7\n8\nand 1 more");
        assert_eq!(lines(1..=2), "1\n2");
    }
}
