//! What clients ask for while things break, and the check that the cluster and the array end up just so.

use std::collections::BTreeMap;

use super::site::Site;
use crate::harness::*;

/// Volumes that are worked on at once.
const SLOTS: usize = 6;
/// The volume whose consumer follows it from node to node. The ledger only checks that it is on exactly one.
pub const FLOATING: &str = "floating";

struct Entry {
    name: String,
    /// Its consumer is named after the node.
    holder: Option<usize>,
    /// What its last holder wrote into it.
    contents: Option<String>,
}

#[derive(Default)]
pub struct Ledger {
    slots: [Option<Entry>; SLOTS],
    created: usize,
}

impl Ledger {
    /// Takes each volume one step further, and gives the commands for that. They do not depend on each other's order.
    pub fn advance(&mut self, dice: &mut Dice) -> Vec<String> {
        let mut commands = Vec::new();
        for slot in &mut self.slots {
            let Some(entry) = slot else {
                self.created += 1;
                commands.push(format!("volume create v{} --plugin san", self.created));
                *slot = Some(Entry { name: format!("v{}", self.created), holder: None, contents: None });
                continue;
            };
            let moves_on = dice.below(3) > 0;
            let next = moves_on.then(|| entry.holder.map_or(dice.below(3), |holder| (holder + 1 + dice.below(2)) % 3));
            let last = std::mem::replace(&mut entry.holder, next);
            commands.extend(last.map(|node| format!("unmount {} {}", entry.name, claimant(node))));
            commands.extend(entry.mount_command());
            if (last, next) == (None, None) {
                commands.push(format!("volume rm {}", entry.name));
                *slot = None;
            }
        }
        commands
    }

    /// A fence ends the claims that were tied to the node, so they are asked for again.
    pub fn claims_on(&self, node: usize) -> Vec<String> {
        self.entries().filter(|entry| entry.holder == Some(node)).filter_map(Entry::mount_command).collect()
    }

    /// The commands that take everything away.
    pub fn close(&mut self) -> Vec<String> {
        let mut commands = Vec::new();
        for entry in self.slots.iter_mut().filter_map(Option::take) {
            commands.extend(entry.holder.map(|node| format!("unmount {} {}", entry.name, claimant(node))));
            commands.push(format!("volume rm {}", entry.name));
        }
        commands
    }

    /// Waits until every node shows what was asked for, then holds the array and the data against it.
    pub fn audit(&mut self, site: &Site, rig: &Rig, round: usize) {
        let expected = |entry: &Entry| match entry.holder.map(|node| node + 1) {
            Some(node) => (entry.name.clone(), format!("ready, on{node} mounted on n{node}, published on n{node}")),
            None => (entry.name.clone(), "ready".to_owned()),
        };
        let expected: BTreeMap<_, _> = self.entries().map(expected).collect();
        let mut listed = Vec::new();
        for node in &site.nodes {
            let look = || {
                listed = serde_json::from_str(&node.agent.spawn("volume ls --json").finish().stdout).ok()?;
                Some(listed.iter().filter(|volume: &&Value| volume["name"] != FLOATING).map(summary).collect())
            };
            until_equal(look, Some(expected.clone()));
        }

        let initiator = |claim: &Value| text(&claim["node"]).replace('n', "initiator-");
        let users = |volume: &Value| volume["claims"].as_array().unwrap().iter().map(initiator).collect::<Vec<_>>();
        let owed: BTreeMap<_, _> =
            listed.iter().map(|volume| (text(&volume["external_id"]), [users(volume), users(volume)])).collect();
        let array = rig.array.lock();
        let held = array.volumes.iter().map(|(id, volume)| {
            (id.clone(), [volume.attached.keys().cloned().collect(), volume.staged.keys().cloned().collect()])
        });
        assert_eq!(held.collect::<BTreeMap<_, [Vec<_>; 2]>>(), owed, "attached and staged, against claimed");
        assert_eq!(array.breaches, [""; 0]);

        for entry in self.slots.iter_mut().flatten().filter(|entry| entry.holder.is_some()) {
            let volume = listed.iter().find(|volume| volume["name"] == entry.name).unwrap();
            let file = format!("{}/data", text(&volume["claims"][0]["path"]));
            assert_eq!(std::fs::read_to_string(&file).ok(), entry.contents, "{file}");
            write(&file, entry.contents.insert(format!("{} in round {round}", entry.name)));
        }
    }

    fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.slots.iter().flatten()
    }
}

impl Entry {
    fn mount_command(&self) -> Option<String> {
        self.holder.map(|node| format!("mount {} {} --queue", self.name, claimant(node)))
    }
}

fn claimant(node: usize) -> String {
    format!("--for on{0} --node n{0}", node + 1)
}

fn summary(volume: &Value) -> (String, String) {
    let all = |list: &str| volume[list].as_array().unwrap().iter();
    let place = |part: &Value| format!("{} on {}", text(&part["state"]), text(&part["node"]));
    let claims = all("claims").map(|claim| format!("{} {}", text(&claim["consumer"]), place(claim)));
    let parts: Vec<_> =
        [text(&volume["state"])].into_iter().chain(claims).chain(all("attachments").map(place)).collect();
    (text(&volume["name"]), parts.join(", "))
}

fn text(value: &Value) -> String {
    value.as_str().unwrap().to_owned()
}
