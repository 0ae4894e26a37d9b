//! The `[schedules.NAME]` tables of a TOML manifest.

use std::time::Duration;

use super::syntax::{FileError, Node};
use crate::model::{Keep, ScheduleSpec};

const KEYS: &[&str] =
    &["volumes", "every", "keep_last", "keep_hourly", "keep_daily", "keep_weekly", "keep_monthly", "params", "secrets"];

pub fn schedule(table: &Node) -> Result<ScheduleSpec, FileError> {
    let fields = table.fields(KEYS)?;
    let count = |key| fields.get(key).map_or(Ok(0), |node| node.blame(Keep::parse_count(node.text()?)));
    let keep = Keep {
        last: count("keep_last")?,
        hourly: count("keep_hourly")?,
        daily: count("keep_daily")?,
        weekly: count("keep_weekly")?,
        monthly: count("keep_monthly")?,
    };
    let every = fields.get("every").ok_or_else(|| table.fault("needs every, as in every = \"1h\""))?;
    let every = every.duration(Duration::from_secs(1))?;
    table.blame(ScheduleSpec::check(
        &fields.texts("volumes")?,
        every,
        keep,
        fields.map("params")?,
        &fields.map("secrets")?,
    ))
}
