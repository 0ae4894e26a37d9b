//! Names that berth makes of other names.

use std::str::FromStr;

use super::Invalid;
use crate::limits;

/// `stem` and then `suffix`, with the stem cut short where a name has no room for both.
pub fn suffixed_name<T: FromStr<Err = Invalid>>(stem: &str, suffix: &str) -> Result<T, Invalid> {
    let stem: String = stem.chars().take(limits::NAME_BYTES.saturating_sub(suffix.len())).collect();
    (stem + suffix).parse()
}
