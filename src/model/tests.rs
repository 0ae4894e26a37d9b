//! The names in stored records. A Rust item may be renamed; what it is stored as may not.

use super::*;

macro_rules! fixture {
    ($file:literal) => {
        include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/format-1-names/", $file))
    };
}

#[test]
fn every_field_of_every_record_is_understood_and_written_back_the_same() {
    let json = |body: &[u8]| serde_json::from_slice::<serde_json::Value>(body).unwrap();
    for line in fixture!("records.txt").lines().chain(fixture!("added.txt").lines()) {
        let (key, body) = line.split_once(' ').unwrap();
        let record = Record::decode(&key.parse().unwrap(), body.as_bytes()).unwrap();
        assert_eq!(record.key().to_string(), key);
        assert_eq!(json(&record.encode().unwrap()), json(body.as_bytes()));
        // A field under a name that this build has lost would be written back too.
        assert!(!format!("{record:?}").contains("unknown: {\""), "{record:#?}");
    }
}

#[test]
fn every_stored_word_is_still_known() {
    for line in fixture!("words.txt").lines() {
        let (kind, released) = line.split_once(": ").unwrap();
        let released: Vec<&str> = released.split(", ").collect();
        let known = match kind {
            "access mode" => AccessMode::WORDS,
            "access type" => AccessType::WORDS,
            "attachment state" => AttachmentState::WORDS,
            "availability" => Availability::WORDS,
            "cause" => Cause::WORDS,
            "code" => Code::WORDS,
            "effect" => Effect::WORDS,
            "feature" => Feature::WORDS,
            "intent" => Intent::WORDS,
            "op" => Op::WORDS,
            "phase" => Phase::WORDS,
            "plugin state" => PluginState::WORDS,
            "scope" => Scope::WORDS,
            "sharing" => Sharing::WORDS,
            "standing" => Standing::WORDS,
            "teardown policy" => TeardownPolicy::WORDS,
            _ => panic!("{kind} is no kind of word"),
        };
        assert!(released.iter().all(|word| known.contains(word)), "{kind}: {known:?}");
        // Features are stored as bits, by their position.
        assert!(kind != "feature" || known.starts_with(&released), "a new feature goes last");
    }
}
