//! The names that plugins are sent for volumes and snapshots.

use super::reasons::Refusal;
use crate::limits;
use crate::model::{RecordId, SnapshotName, Volume, VolumeId, VolumeName};

/// What is left of 64 bytes, which is all that some arrays take, beside `-` and our id.
const STEM_BYTES: usize = 47;

/// A name with a prefix is how lost state finds its data again, so its form must never change.
pub fn for_volume(prefix: Option<&str>, name: &VolumeName, id: VolumeId) -> Result<String, Refusal> {
    let Some(prefix) = prefix else { return Ok(plain(name.as_str(), id)) };
    // With no id to tell them apart, different names must stay different.
    let sent = format!("{prefix}{}", name.as_str().replace('_', "__").replace('.', "_d"));
    if sent.len() > limits::CSI_STRING_BYTES {
        return Err(Refusal::CsiNameTooLong(name.clone(), sent.len()));
    }
    Ok(sent)
}

/// Always with our id. By its name alone a plugin might find an older snapshot, and pass it off as the new one.
pub fn for_snapshot(prefix: Option<&str>, name: &SnapshotName, id: RecordId) -> String {
    match prefix {
        Some(prefix) => format!("{prefix}{}-{id}", name.as_str().replace('.', "-")),
        None => plain(name.as_str(), id),
    }
}

/// For a volume that berth makes of a snapshot by itself. It must never be found again by its name.
pub fn for_copy(prefix: Option<&str>, name: &VolumeName, id: VolumeId) -> String {
    format!("{}{}", prefix.unwrap_or_default(), plain(name.as_str(), id))
}

/// Whether creating a volume like this one, after a loss of state, would find the data that it has now.
pub fn is_found_again(prefix: Option<&str>, volume: &Volume) -> bool {
    !volume.spec.is_registered() && (prefix.is_some() || volume.spec.csi_name.is_some())
}

/// A letter, and then lower-case letters, digits and `-`, as in the names that Kubernetes sends and iSCSI allows. Our
/// id keeps it distinct.
fn plain(name: &str, id: RecordId) -> String {
    let letter = if name.starts_with(|first: char| first.is_ascii_digit()) { "v" } else { "" };
    let mut stem = format!("{letter}{}", name.to_ascii_lowercase().replace(['.', '_'], "-"));
    stem.truncate(STEM_BYTES);
    format!("{stem}-{id}")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sent(prefix: Option<&str>, name: &str) -> Result<String, Refusal> {
        for_volume(prefix, &name.parse().unwrap(), RecordId(0xab))
    }

    #[test]
    fn a_name_carries_our_id_unless_there_is_a_prefix() {
        assert_eq!(sent(None, "db.wal").unwrap(), "db-wal-00000000000000ab");
        assert_eq!(sent(Some("SN1-"), "db").unwrap(), "SN1-db");
    }

    #[test]
    fn a_made_up_name_is_plain_and_a_prefixed_one_is_as_released() {
        assert_eq!(sent(None, "9_App.x").unwrap(), "v9-app-x-00000000000000ab");
        assert_eq!(sent(None, &"N".repeat(limits::NAME_BYTES)).unwrap().len(), 64);
        assert_eq!(sent(Some("SN1_"), "9_App.x").unwrap(), "SN1_9__App_dx");
        assert_eq!(for_snapshot(Some("SN1_"), &"A_b.c".parse().unwrap(), RecordId(0xab)), "SN1_A_b-c-00000000000000ab");
    }

    #[test]
    fn a_snapshot_carries_our_id_even_with_the_longest_prefix() {
        let (prefix, name) = ("p".repeat(limits::NAME_PREFIX_BYTES), "n".repeat(limits::NAME_BYTES));
        let sent = for_snapshot(Some(&prefix), &name.parse().unwrap(), RecordId(0xab));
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
        let name = format!("a{}", ".".repeat(62));
        assert_eq!(sent(Some("long-prefix-"), &name), Err(Refusal::CsiNameTooLong(name.parse().unwrap(), 137)));
    }
}
