//! The `[health]` table.

use super::syntax::{FileError, Node};
use crate::limits;
use crate::model::HealthConfig;

const KEYS: &[&str] = &["interval", "full_percent"];

pub fn health(table: &Node) -> Result<HealthConfig, FileError> {
    let (fields, default) = (table.fields(KEYS)?, HealthConfig::default());
    let full_percent = fields.get("full_percent").map(|node| node.count(100)).transpose()?;
    Ok(HealthConfig {
        interval: fields.duration("interval", limits::SHORTEST_TIMEOUT, default.interval)?,
        full_percent: full_percent.map_or(default.full_percent, |percent| percent as u8),
    })
}
