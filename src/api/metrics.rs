//! Counts the records by state, and writes all figures as Prometheus text.

use std::collections::BTreeMap;
use std::fmt::Write;

use super::call::{Call, Outcome};
use crate::model::{Ask, ClaimState, Load, NodeState, Phase, PluginState, STATE_FORMAT, View, VolumeHealth};
use crate::proto::berth as pb;

/// Every state is there, so that a series falls to zero instead of vanishing.
pub type Counts = BTreeMap<&'static str, u32>;

fn count(states: &[&'static str], found: &mut dyn Iterator<Item = &'static str>) -> Counts {
    let mut counts = Counts::new();
    counts.extend(states.iter().map(|state| (*state, 0)));
    found.for_each(|state| *counts.entry(state).or_default() += 1);
    counts
}

/// Volumes, claims and snapshots.
pub fn census(view: &dyn View) -> [Counts; 3] {
    let claims = view.volumes("").filter(|volume| !volume.claims.is_empty()).flat_map(|volume| view.claims(volume));
    [
        count(Phase::WORDS, &mut view.volumes("").map(|volume| volume.lifecycle.phase.as_str())),
        count(ClaimState::WORDS, &mut claims.map(|claim| claim.state.as_str())),
        count(Phase::WORDS, &mut view.snapshots("").map(|snapshot| snapshot.lifecycle.phase.as_str())),
    ]
}

pub fn metrics(call: Call<pb::Metrics>, wait: pb::Wait) -> Outcome {
    let calls = call.backend().calls.clone();
    call.read(Ask::Glance, &wait, move |view| {
        let mut text = render(view);
        calls.render(&mut text);
        Ok(pb::Metrics { text, ..Default::default() })
    })
}

/// No label needs escaping: each value is a name or a word of ours.
#[derive(Default)]
struct Exposition {
    text: String,
    family: &'static str,
}

impl Exposition {
    fn family(&mut self, name: &'static str, help: &str) -> &mut Self {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let _ = writeln!(self.text, "# HELP berth_{name} {help}\n# TYPE berth_{name} {kind}");
        self.family = name;
        self
    }

    fn sample(&mut self, labels: &[(&str, &str)], value: u64) {
        let labels: Vec<_> = labels.iter().map(|(label, value)| format!("{label}=\"{value}\"")).collect();
        let labels = if labels.is_empty() { String::new() } else { format!("{{{}}}", labels.join(",")) };
        let _ = writeln!(self.text, "berth_{}{labels} {value}", self.family);
    }

    fn by_state(&mut self, counts: Counts) {
        counts.into_iter().for_each(|(state, count)| self.sample(&[("state", state)], count.into()));
    }

    fn by_volume(&mut self, volumes: &[(&str, VolumeHealth)], figure: fn(&VolumeHealth) -> Option<u64>) {
        for (name, health) in volumes {
            figure(health).into_iter().for_each(|value| self.sample(&[("volume", name)], value));
        }
    }

    fn by_plugin(&mut self, loads: &[Load], figure: fn(&Load) -> u64) {
        for load in loads {
            self.sample(&[("plugin", load.plugin.as_ref().map_or("", |plugin| plugin.as_str()))], figure(load));
        }
    }
}

fn render(view: &dyn View) -> String {
    let mut out = Exposition::default();
    let format = STATE_FORMAT.to_string();
    let build = [("version", env!("CARGO_PKG_VERSION")), ("commit", env!("BERTH_COMMIT")), ("state_format", &format)];
    out.family("build_info", "The running release.").sample(&build, 1);

    let [volumes, claims, snapshots] = census(view);
    out.family("volumes", "Volumes by state.").by_state(volumes);
    out.family("claims", "Claims by state.").by_state(claims);
    out.family("snapshots", "Snapshots by state; a group counts once.").by_state(snapshots);
    let nodes = count(NodeState::WORDS, &mut view.nodes().iter().map(|node| node.state.as_str()));
    out.family("nodes", "Nodes by state.").by_state(nodes);
    out.family("queued_mounts", "Mount requests that wait in line.").sample(&[], view.queue().len() as u64);
    out.family("problems", "What `berth status` reports as stuck or wrong.").sample(&[], view.problems().len() as u64);

    out.family("plugin_ready", "1 while the plugin is ready on this node.");
    for (config, status) in view.plugins() {
        out.sample(&[("plugin", config.name.as_str())], (status.state == PluginState::Ready).into());
    }
    out.family("plugin_available_bytes", "What the plugin last said that it has left.");
    for (config, _) in view.plugins() {
        if let Some(bytes) = view.available_bytes(&config.name) {
            out.sample(&[("plugin", config.name.as_str())], bytes);
        }
    }
    let in_use = view.volumes("").filter(|volume| !volume.claims.is_empty());
    let health: Vec<_> = in_use.map(|volume| (volume.name.as_str(), view.volume_health(volume))).collect();
    out.family("volume_used_bytes", "Of a volume that is mounted on this node.")
        .by_volume(&health, |it| Some(it.usage?.used));
    out.family("volume_capacity_bytes", "Of a volume that is mounted on this node.")
        .by_volume(&health, |it| Some(it.usage?.total));
    out.family("volume_abnormal", "1 while the kernel or the plugin finds fault with a volume, or does not answer.")
        .by_volume(&health, |it| Some(it.condition.as_ref()?.abnormal.into()));
    let loads = view.load();
    out.family("queue_depth", "Steps that wait for a thread.").by_plugin(&loads, |load| load.queued as u64);
    out.family("in_flight", "Steps under way.").by_plugin(&loads, |load| load.in_flight as u64);
    out.family("retries_total", "Steps repeated after a failure.").by_plugin(&loads, |load| load.retries);
    out.text
}
