//! Handlers of the calls that look at the engine's records.

use protobuf::Message;

use super::backend::VERSION;
use super::call::{Call, Outcome, RpcError};
use super::requests::{name, optional_name};
use super::{metrics, replies, schedules};
use crate::limits;
use crate::model::{Ask, NodeName, Problem, Queued, ScheduleName, View, check_map, check_snapshot_name};
use crate::proto::berth as pb;

pub fn volume(call: Call<pb::Volume>, request: pb::NameRequest) -> Outcome {
    let name = name("volume", &request.name)?;
    call.read(Ask::Read, &request.wait, move |view| {
        Ok(replies::volume(view.volume(&name).ok_or_else(|| RpcError::not_found("volume", name.as_str()))?, view))
    })
}

pub fn snapshot(call: Call<pb::Snapshot>, request: pb::NameRequest) -> Outcome {
    let name = request.name;
    check_snapshot_name(&name)?;
    call.read(Ask::Read, &request.wait, move |view| {
        let mut shown = view.snapshot(&name).into_iter().flat_map(|record| replies::snapshots(record, view));
        shown.find(|snapshot| snapshot.name == name).ok_or_else(|| RpcError::not_found("snapshot", &name))
    })
}

/// Decides where a page ends, so that the engine's pause and the reply stay small however many records there are.
struct Pager {
    entries_left: usize,
    scans_left: usize,
    bytes_left: u64,
}

impl Pager {
    fn new(page_size: u32) -> Self {
        let entries_left = match page_size as usize {
            0 => limits::PAGE_ENTRIES,
            asked => asked.min(limits::PAGE_ENTRIES),
        };
        Self { entries_left, scans_left: limits::PAGE_SCAN, bytes_left: limits::PAGE_BYTES }
    }

    /// The entries of one page, and the name to go on after if there are more records.
    fn fill<'a, N: ToString + 'a, T: Message>(
        mut self,
        records: impl Iterator<Item = (&'a N, Vec<T>)>,
    ) -> (Vec<T>, String) {
        let (mut page, mut records) = (Vec::new(), records.peekable());
        while let Some((name, entries)) = records.next() {
            self.scans_left -= 1;
            self.entries_left = self.entries_left.saturating_sub(entries.len());
            self.bytes_left = self.bytes_left.saturating_sub(entries.iter().map(T::compute_size).sum());
            page.extend(entries);
            if (self.scans_left == 0 || self.entries_left == 0 || self.bytes_left == 0) && records.peek().is_some() {
                return (page, name.to_string());
            }
        }
        (page, String::new())
    }
}

fn admits<N: PartialEq>(filter: &Option<N>, value: Option<&N>) -> bool {
    filter.is_none() || filter.as_ref() == value
}

pub fn volumes(call: Call<pb::VolumePage>, request: pb::ListRequest) -> Outcome {
    let (plugin, group) = (optional_name("plugin", &request.plugin)?, optional_name("group", &request.group)?);
    check_map("labels", &request.labels)?;
    call.read(Ask::Read, &request.wait, move |view| {
        let records = view.volumes(&request.page_token).map(|volume| {
            let wanted = admits(&plugin, Some(&volume.spec.plugin))
                && admits(&group, volume.spec.group.as_ref())
                && request.labels.iter().all(|(key, value)| volume.spec.labels.get(key) == Some(value));
            (&volume.name, if wanted { vec![replies::volume(volume, view)] } else { Vec::new() })
        });
        let (volumes, next_page_token) = Pager::new(request.page_size).fill(records);
        Ok(pb::VolumePage { volumes, next_page_token, ..Default::default() })
    })
}

pub fn snapshots(call: Call<pb::SnapshotPage>, request: pb::ListRequest) -> Outcome {
    let (plugin, volume) = (optional_name("plugin", &request.plugin)?, optional_name("volume", &request.volume)?);
    call.read(Ask::Read, &request.wait, move |view| {
        let records = view.snapshots(&request.page_token).map(|snapshot| {
            let wanted = admits(&plugin, Some(&snapshot.plugin))
                && snapshot
                    .members
                    .iter()
                    .any(|member| admits(&volume, view.volume_name(member.volume).or(Some(&member.volume_name))));
            let mut shown = if wanted { replies::snapshots(snapshot, view) } else { Vec::new() };
            shown.retain(|entry| volume.is_none() || entry.volume == request.volume);
            (&snapshot.name, shown)
        });
        let (snapshots, next_page_token) = Pager::new(request.page_size).fill(records);
        Ok(pb::SnapshotPage { snapshots, next_page_token, ..Default::default() })
    })
}

pub fn schedule(call: Call<pb::Schedule>, request: pb::NameRequest) -> Outcome {
    let name: ScheduleName = name("schedule", &request.name)?;
    call.read(Ask::Read, &request.wait, move |view| {
        Ok(schedules::in_full(
            view.schedule(&name).ok_or_else(|| RpcError::not_found("schedule", name.as_str()))?,
            view,
        ))
    })
}

pub fn schedules(call: Call<pb::SchedulePage>, request: pb::ListRequest) -> Outcome {
    call.read(Ask::Read, &request.wait, move |view| {
        let records = view.schedules(&request.page_token).map(|it| (&it.name, vec![schedules::summary(it, view)]));
        let (schedules, next_page_token) = Pager::new(request.page_size).fill(records);
        Ok(pb::SchedulePage { schedules, next_page_token, ..Default::default() })
    })
}

pub fn plugins(call: Call<pb::PluginList>, wait: pb::Wait) -> Outcome {
    call.read(Ask::Glance, &wait, |view| Ok(pb::PluginList { plugins: replies::plugins(view), ..Default::default() }))
}

pub fn nodes(call: Call<pb::NodeList>, wait: pb::Wait) -> Outcome {
    call.read(Ask::Read, &wait, |view| Ok(pb::NodeList { nodes: replies::nodes(view), ..Default::default() }))
}

pub fn status(call: Call<pb::Status>, wait: pb::Wait) -> Outcome {
    call.read(Ask::Glance, &wait, |view| Ok(status_of(view)))
}

fn status_of(view: &dyn View) -> pb::Status {
    let queued = |Queued { mount_request, .. }: &Queued| pb::QueuedMount {
        consumer: mount_request.consumer.to_string(),
        sources: mount_request.mount_specs.iter().map(|mount_spec| mount_spec.source.to_string()).collect(),
        node: mount_request.node.as_ref().map(NodeName::to_string),
        ..Default::default()
    };
    let problem = |Problem { subject, reason, advice }| pb::Problem {
        subject,
        reason: replies::sentence(&reason),
        advice: replies::sentence(&advice),
        ..Default::default()
    };
    let named = |counts: metrics::Counts| counts.into_iter().map(|(state, count)| (state.to_owned(), count)).collect();
    let [volumes, claims, snapshots] = metrics::census(view).map(named);
    pb::Status {
        node: view.node().to_string(),
        version: VERSION.into(),
        plugins: replies::plugins(view),
        nodes: replies::nodes(view),
        volumes,
        claims,
        snapshots,
        queue: view.queue().into_iter().map(queued).collect(),
        problems: view.problems().into_iter().map(problem).collect(),
        ..Default::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Pages over `count` records named by their number, of which every `step`th is wanted.
    fn first_page(page_size: u32, count: usize, step: usize, bytes: usize) -> (usize, String) {
        let names: Vec<String> = (1..=count).map(|number| number.to_string().parse().unwrap()).collect();
        let entry = pb::Metrics { text: "x".repeat(bytes), ..Default::default() };
        let records = names.iter().zip(1..).map(|(name, at)| (name, vec![entry.clone(); usize::from(at % step == 0)]));
        let (page, token) = Pager::new(page_size).fill(records);
        (page.len(), token)
    }

    #[test]
    fn a_page_ends_at_its_first_limit_and_has_a_token_only_if_more_follows() {
        assert_eq!(first_page(3, 4, 1, 1), (3, "3".into()));
        assert_eq!(first_page(3, 3, 1, 1), (3, String::new()));
        assert_eq!(first_page(u32::MAX, 999, 1, 1).0, limits::PAGE_ENTRIES);
        assert_eq!(first_page(0, limits::PAGE_SCAN + 1, usize::MAX, 1), (0, limits::PAGE_SCAN.to_string()));
        assert_eq!(first_page(0, 9, 1, limits::PAGE_BYTES as usize / 2), (2, "2".into()));
    }
}
