//! berth's names for what an engine names. Both are stored, so the way that they are derived must never change.

use crate::limits::NAME_BYTES;
use crate::model::{ConsumerName, Invalid, VolumeName};

const HASH_DIGITS: usize = 16;

/// For an engine's name that berth does not allow: as much of it as fits, and a hash of all of it.
pub fn substitute(name: &str) -> Result<VolumeName, Invalid> {
    let allowed = |letter: char| if letter.is_ascii_alphanumeric() || "_.-".contains(letter) { letter } else { '_' };
    let letters = name.trim_start_matches(|letter: char| !letter.is_ascii_alphanumeric()).chars().map(allowed);
    let stem: String = letters.take(NAME_BYTES - HASH_DIGITS - 1).collect();
    format!("{}-{}", if stem.is_empty() { "volume" } else { &stem }, hash(name)).parse()
}

/// One for each name and id, since Podman gives all of its mounts the same id.
pub fn consumer(name: &str, id: &str) -> Result<ConsumerName, Invalid> {
    format!("container-{}", hash(&format!("{}:{name}{id}", name.len()))).parse()
}

/// FNV-1a.
fn hash(text: &str) -> String {
    let step = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    format!("{:0HASH_DIGITS$x}", text.bytes().fold(0xcbf2_9ce4_8422_2325, step))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hash_is_the_published_one() {
        assert_eq!([hash("a"), hash("foobar")], ["af63dc4c8601ec8c", "85944171f73967e8"]);
    }

    #[test]
    fn any_text_has_a_substitute_of_its_own() {
        let long = "0123456789abcdef".repeat(4);
        let names = ["../a b/c", "../a/b c", "..", "/", "größe", "\0\n", &long, &format!("{long}0")];
        let substitutes: std::collections::BTreeSet<_> = names.iter().map(|name| substitute(name).unwrap()).collect();
        assert_eq!(substitutes.len(), names.len());
        assert_eq!(substitute("../a b/c").unwrap().as_str(), format!("a_b_c-{}", hash("../a b/c")));
    }

    #[test]
    fn a_name_cannot_run_into_an_id() {
        assert_ne!(consumer("ab", "c"), consumer("a", "bc"));
    }
}
