//! The parameters of volumes and snapshots.

use std::collections::{BTreeMap, HashMap};
use std::fs::{File, Permissions};
use std::os::unix::fs::{PermissionsExt, fchown};
use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::fault::{Context, Result, fault};
use crate::model::{KEEP_RESERVE_PARAM, VIEW_PARAM, parse_duration};

pub const THIN: &str = "thin";

#[derive(Debug, Default, PartialEq)]
pub struct Params {
    pub thin: Option<bool>,
    pub view: bool,
    pub ownership: Ownership,
}

#[derive(Debug, Default, PartialEq)]
pub struct SnapshotParams {
    pub max_pause: Option<Duration>,
    pub keep_reserve: bool,
}

/// For the top directory of a volume. What is `None` stays as it is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Ownership {
    pub user: Option<u32>,
    pub group: Option<u32>,
    pub mode: Option<u32>,
}

impl Params {
    pub fn parse(params: &BTreeMap<String, String>) -> Result<Params> {
        let mut parsed = Params::default();
        for (key, text) in params {
            let value = text.trim().to_ascii_lowercase();
            let bad = |expected: &str| fault!(INVALID_ARGUMENT, "the param {key} is {text:?}; give {expected}");
            match key.as_str() {
                THIN => parsed.thin = Some(boolean(&value).ok_or_else(|| bad("true or false"))?),
                VIEW_PARAM => parsed.view = boolean(&value).ok_or_else(|| bad("true or false"))?,
                "owner" => {
                    let number = |text| account(text).ok_or_else(|| bad("UID or UID:GID in numbers, as in 1000:1000"));
                    let (user, group) =
                        value.split_once(':').map_or((&*value, None), |(user, group)| (user, Some(group)));
                    parsed.ownership.user = Some(number(user)?);
                    parsed.ownership.group = group.map(number).transpose()?;
                }
                "mode" => {
                    let mode =
                        u32::from_str_radix(value.trim_start_matches("0o"), 8).ok().filter(|&mode| mode <= 0o7777);
                    parsed.ownership.mode = Some(mode.ok_or_else(|| bad("octal permissions, as in 0770"))?);
                }
                _ => {
                    return Err(fault!(
                        INVALID_ARGUMENT,
                        "unknown param {key:?}; there are thin, owner, mode and view"
                    ));
                }
            }
        }
        Ok(parsed)
    }

    pub fn is_thin(&self) -> bool {
        self.thin == Some(true)
    }
}

impl SnapshotParams {
    pub fn parse(params: &BTreeMap<String, String>) -> Result<SnapshotParams> {
        let mut parsed = SnapshotParams::default();
        for (key, text) in params {
            let value = text.trim().to_ascii_lowercase();
            let bad = |expected: &str| fault!(INVALID_ARGUMENT, "the param {key} is {text:?}; give {expected}");
            match key.as_str() {
                "max_pause" => {
                    let limit = parse_duration(&value).ok().filter(|limit| !limit.is_zero());
                    parsed.max_pause = Some(limit.ok_or_else(|| bad("a time above zero, as in 500ms or 2s"))?);
                }
                KEEP_RESERVE_PARAM => parsed.keep_reserve = boolean(&value).ok_or_else(|| bad("true or false"))?,
                _ => {
                    return Err(fault!(
                        INVALID_ARGUMENT,
                        "unknown param {key:?}; there are max_pause and keep_reserve"
                    ));
                }
            }
        }
        Ok(parsed)
    }
}

impl Ownership {
    pub fn is_set(self) -> bool {
        self != Ownership::default()
    }

    pub fn or(self, other: Ownership) -> Ownership {
        Ownership { user: self.user.or(other.user), group: self.group.or(other.group), mode: self.mode.or(other.mode) }
    }

    /// Holds through a power cut once it has returned.
    pub fn apply(self, top: &Path) -> Result<()> {
        let dir = File::open(top).context("open", top)?;
        fchown(&dir, self.user, self.group).map_err(|error| {
            fault!(INVALID_ARGUMENT, "cannot give the volume that owner or group: {error}; this needs root")
        })?;
        if let Some(mode) = self.mode {
            dir.set_permissions(Permissions::from_mode(mode)).context("set the mode of", top)?;
        }
        dir.sync_all().context("flush", top)
    }
}

/// A user or group number. `chown` reads the highest as "unchanged".
pub fn account(text: &str) -> Option<u32> {
    text.trim().parse().ok().filter(|&number| number != u32::MAX)
}

fn boolean(text: &str) -> Option<bool> {
    match text {
        "true" | "yes" | "on" | "1" => Some(true),
        "false" | "no" | "off" | "0" => Some(false),
        _ => None,
    }
}

pub fn ordered(map: HashMap<String, String>) -> BTreeMap<String, String> {
    let mut ordered = BTreeMap::new();
    ordered.extend(map);
    ordered
}

/// For the parameter maps of which this plugin knows no key.
pub fn refuse_any(map: &HashMap<String, String>, what: &str) -> Result<()> {
    map.keys().min().map_or(Ok(()), |key| Err(fault!(INVALID_ARGUMENT, "unknown param {key:?}; there are no {what}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(pairs: &[(&str, &str)]) -> Result<Params> {
        Params::parse(&pairs.iter().map(|&(key, value)| (key.into(), value.into())).collect())
    }

    #[test]
    fn values_are_read_as_people_write_them() {
        assert_eq!(
            parse(&[("thin", " TRUE\r"), ("owner", "1000: 50"), ("mode", "2770")]),
            Ok(Params {
                thin: Some(true),
                view: false,
                ownership: Ownership { user: Some(1000), group: Some(50), mode: Some(0o2770) }
            })
        );
        assert_eq!(parse(&[("owner", "7")]).unwrap().ownership, Ownership { user: Some(7), ..Default::default() });
    }

    #[test]
    fn a_pause_is_a_time_above_zero() {
        let parse = |key: &str, value: &str| SnapshotParams::parse(&[(key.into(), value.into())].into());
        assert_eq!(parse("max_pause", " 1.5S").unwrap().max_pause, Some(Duration::from_millis(1500)));
        for (key, value) in [("max_pause", "0"), ("max_pause", "5"), ("keep_reserve", "maybe"), ("thin", "true")] {
            assert!(parse(key, value).unwrap_err().message.contains(key), "{key}={value}");
        }
    }

    #[test]
    fn a_refusal_names_the_param() {
        let bad = [("thin", "maybe"), ("owner", "www"), ("owner", "1:"), ("owner", "4294967295"), ("mode", "0999")];
        for (key, value) in bad.into_iter().chain([("mode", "17777"), ("mode", ""), ("pool", "tank")]) {
            assert!(parse(&[(key, value)]).unwrap_err().message.contains(key), "{key}={value}");
        }
    }
}
