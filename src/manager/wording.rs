//! Pieces of messages, and the names that plugins are sent.

use std::fmt::Display;

use crate::limits;
use crate::model::{Claim, Feature, Id, Intent, Map, Name, Refusal};

/// The first few items, and how many more there are.
pub fn listing<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    let mut items = items.into_iter();
    let named: Vec<String> = items.by_ref().take(limits::NAMED_IN_MESSAGE).map(|item| item.to_string()).collect();
    match items.count() {
        0 => named.join(", "),
        more => format!("{} and {more} more", named.join(", ")),
    }
}

pub fn holder(claim: &Claim) -> String {
    let note = if claim.intent == Intent::Release { " (still releasing)" } else { "" };
    format!("{} on {}{note}", claim.consumer, claim.node)
}

pub fn segments(topology: &Map) -> String {
    topology.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(",")
}

pub fn no_such_volume(name: &Name) -> Refusal {
    format!("there is no volume {name}; `berth volume ls` lists them")
}

pub fn lacks(plugin: &Name, feature: Feature, needed_to: &str) -> Refusal {
    format!("plugin {plugin} does not advertise {feature}, so it cannot {needed_to}")
}

/// The name that a plugin is sent: only letters, digits, `_` and `-`, which is all that some take.
pub fn csi_name(prefix: Option<&str>, name: &Name, id: Id) -> Result<String, Refusal> {
    let Some(prefix) = prefix else { return Ok(with_id(name, id)) };
    // With no id to tell them apart, different names must stay different.
    let sent = format!("{prefix}{}", name.as_str().replace('_', "__").replace('.', "_d"));
    if sent.len() > limits::CSI_STRING_BYTES {
        return Err(format!(
            "{name} with name_prefix makes a name of {} bytes, and plugins take {}; choose a shorter one",
            sent.len(),
            limits::CSI_STRING_BYTES
        ));
    }
    Ok(sent)
}

/// Always with our id. By its name alone a plugin might find an older snapshot, and pass it off as the new one.
pub fn snapshot_csi_name(prefix: Option<&str>, name: &Name, id: Id) -> String {
    format!("{}{}", prefix.unwrap_or_default(), with_id(name, id))
}

fn with_id(name: &Name, id: Id) -> String {
    format!("{}-{id}", name.as_str().replace('.', "-"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sent(prefix: Option<&str>, name: &str) -> Result<String, Refusal> {
        csi_name(prefix, &name.parse().unwrap(), Id(0xab))
    }

    #[test]
    fn a_name_carries_our_id_unless_there_is_a_prefix() {
        assert_eq!(sent(None, "db.wal").unwrap(), "db-wal-00000000000000ab");
        assert_eq!(sent(Some("SN1-"), "db").unwrap(), "SN1-db");
    }

    #[test]
    fn a_snapshot_carries_our_id_even_with_the_longest_prefix() {
        let (prefix, name) = ("p".repeat(limits::NAME_PREFIX_BYTES), "n".repeat(limits::NAME_BYTES));
        let sent = snapshot_csi_name(Some(&prefix), &name.parse().unwrap(), Id(0xab));
        assert_eq!(sent, format!("{prefix}{name}-00000000000000ab"));
        assert!(sent.len() <= limits::CSI_STRING_BYTES);
    }

    #[test]
    fn prefixed_names_never_collide() {
        let names = ["a.b", "a_b", "a-b", "a_db", "a__b", "a_.b", "a._b", "a__db"];
        let sent: std::collections::BTreeSet<_> = names.iter().map(|name| sent(Some("p"), name).unwrap()).collect();
        assert_eq!(sent.len(), names.len());
    }

    #[test]
    fn a_prefixed_name_that_outgrows_csi_is_refused() {
        assert!(sent(Some("long-prefix-"), &format!("a{}", ".".repeat(62))).unwrap_err().contains("shorter"));
    }

    #[test]
    fn a_long_listing_is_cut() {
        assert_eq!(listing(1..=10), "1, 2, 3, 4, 5, 6, 7, 8 and 2 more");
    }
}
