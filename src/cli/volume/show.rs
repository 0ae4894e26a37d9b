//! Volumes, as people read them.

use crate::cli::table::{self, Table, pairs, size, text, topologies};
use crate::config::volume_keys;
use crate::model::{Availability, ClaimState, Usage, format_size};
use crate::proto::berth as pb;

pub const HEADER: &[&str] = &["NAME", "PLUGIN", "STATE", "SIZE", "GROUP", "CONSUMERS", "USED", "NOTE"];

/// How many of a volume's consumers its row names.
const CONSUMERS_SHOWN: usize = 3;

pub fn row(table: &mut Table, volume: &pb::Volume) {
    let consumer = |claim: &pb::Claim| match claim.state.as_str() {
        state if state == ClaimState::Mounted.as_str() => claim.consumer.clone(),
        state => format!("{}({state})", claim.consumer),
    };
    let mut consumers: Vec<_> = volume.claims.iter().take(CONSUMERS_SHOWN).map(consumer).collect();
    if volume.claims.len() > CONSUMERS_SHOWN {
        consumers.push(format!("+{}", volume.claims.len() - CONSUMERS_SHOWN));
    }
    let availability = Some(volume.availability.clone()).filter(|word| word != Availability::Active.as_str());
    let activity = volume.error.as_ref().map(|error| format!("{}: {}", error.call, error.code)).or(volume.step.clone());
    let used = usage(volume).map(|usage| format!("{}%", usage.percent())).unwrap_or_default();
    let abnormal = volume.condition.abnormal.then(|| "abnormal".to_owned());
    let note = availability.into_iter().chain(activity.or(abnormal)).collect::<Vec<_>>().join("; ");
    let (size, consumers) = (size(volume.size_bytes), consumers.join(","));
    table.row(&[&volume.name, &volume.plugin, &volume.state, &size, text(&volume.group), &consumers, &used, &note]);
}

fn usage(volume: &pb::Volume) -> Option<Usage> {
    volume.usage.as_ref().map(|it| Usage { total: it.total_bytes, used: it.used_bytes, available: it.available_bytes })
}

fn condition(abnormal: bool, message: &str) -> String {
    let word = if abnormal { "abnormal" } else { "normal" };
    if message.is_empty() { word.into() } else { format!("{word}: {message}") }
}

pub fn describe(volume: &pb::Volume) -> String {
    let spec = volume.spec.get_or_default();
    let asked = match (size(spec.size_bytes.unwrap_or(0)), spec.max_size_bytes) {
        (least, Some(most)) => format!("{least} up to {}", format_size(most)),
        (least, None) => least,
    };
    let flags =
        if volume.mount_flag_count == 0 { String::new() } else { format!("{} (not shown)", volume.mount_flag_count) };
    let used =
        usage(volume).map(|it| format!("{} of {} ({}%)", format_size(it.used), format_size(it.total), it.percent()));
    let mut fields = Table::default();
    fields
        .field("Name", &volume.name)
        .field("ID", &volume.id)
        .field("Plugin", &volume.plugin)
        .field("External ID", text(&volume.external_id))
        .field("State", &volume.state)
        .field("Step", text(&volume.step))
        .field("Error", &table::error(volume.error.as_ref()))
        .field("Size", &size(volume.size_bytes))
        .field("Size asked", asked.trim())
        .field("Used", text(&used))
        .field("Condition", text(&volume.condition.as_ref().map(|it| condition(it.abnormal, &it.message))))
        .field("Availability", &volume.availability)
        .field("Access", &format!("{}:{}", volume.access_mode, if spec.block { "block" } else { "mount" }));
    for (key, setting) in volume_keys::of_spec(&mut spec.clone()) {
        if let Some(label) = key.label {
            fields.field(label, &setting.show());
        }
    }
    fields
        .field("Mount flags", &flags)
        .field("Remount", if volume.remount_owed { "owed: it is mounted with earlier settings" } else { "" })
        .field("Restore", if volume.restoring { "under way" } else { "" })
        .field("Registered", if volume.unchecked { "unchecked: the plugin cannot validate a volume" } else { "" })
        .field("Context", &pairs(&volume.context))
        .field("Stored on", text(&volume.node))
        .field("Topology", &topologies(&volume.topology));
    let mut claims = Table::with_header(&["CONSUMER", "NODE", "MODE", "STATE", "PATH", "ON FAILURE"]);
    for claim in &volume.claims {
        let mode = if claim.read_only { "ro" } else { "rw" };
        claims.row(&[&claim.consumer, &claim.node, mode, &claim.state, text(&claim.path), &claim.on_failure]);
    }
    let mut attachments = Table::with_header(&["NODE", "ATTACHMENT"]);
    for attachment in &volume.attachments {
        attachments.row(&[&attachment.node, &attachment.state]);
    }
    fields.render() + &claims.section() + &attachments.section()
}

pub fn stats(stats: &pb::VolumeStats) -> String {
    let bytes = |figure: Option<u64>| figure.map(format_size).unwrap_or_default();
    let count = |figure: Option<u64>| figure.map(|count| count.to_string()).unwrap_or_default();
    Table::default()
        .field("Total", &bytes(stats.total_bytes))
        .field("Used", &bytes(stats.used_bytes))
        .field("Available", &bytes(stats.available_bytes))
        .field("Inodes", &count(stats.total_inodes))
        .field("Inodes used", &count(stats.used_inodes))
        .field("Condition", &condition(stats.abnormal, text(&stats.condition)))
        .render()
}
