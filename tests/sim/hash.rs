//! One number for all that a seed's agents do, to show that a refactoring changes nothing.
//!
//! It takes in only values, CSI's names of calls and stored JSON, so renaming a Rust item does not change it.

use serde_json::{Value, json};

use crate::model::{Call, Change, Handle, HostWork, Work};
use crate::world::World;

/// FNV-1a, which is the same in every release of Rust.
pub const EMPTY: u64 = 0xcbf2_9ce4_8422_2325;
const PRIME: u64 = 0x100_0000_01b3;

fn handle(volume: &Handle) -> Value {
    json!([volume.id, volume.context, volume.capability])
}

fn arguments(call: &Call) -> Value {
    use Call::*;
    match call {
        CreateVolume { name, size, capabilities, params, mutable_params, source, required, preferred } => {
            json!([name, size, capabilities, params, mutable_params, source, required, preferred])
        }
        Validate { id, context, capabilities, params, mutable_params } => {
            json!([id, context, capabilities, params, mutable_params])
        }
        DeleteVolume { id } | DeleteSnapshot { id } | GetVolume { id } | GetSnapshot { id } => json!([id]),
        Attach { volume, node, read_only } => json!([handle(volume), node, read_only]),
        Detach { id, node } => json!([id, node]),
        Expand { volume, size } => json!([handle(volume), size]),
        Modify { id, params } => json!([id, params]),
        Stage { volume, publish_context, staging } => json!([handle(volume), publish_context, staging]),
        Unstage { id, staging: path } | Unpublish { id, target: path } => json!([id, path]),
        Publish { volume, publish_context, staging, target, read_only } => {
            json!([handle(volume), publish_context, staging, target, read_only])
        }
        NodeExpand { volume, size, staging, target } => json!([handle(volume), size, staging, target]),
        CreateSnapshot { name, source, params } => json!([name, source, params]),
        CreateGroupSnapshot { name, sources, params } => json!([name, sources, params]),
        DeleteGroupSnapshot { id, members } | GetGroupSnapshot { id, members } => json!([id, members]),
        Stats { id, staging, target } => json!([id, staging, target]),
        ListVolumes { .. } => json!([]),
        ListSnapshots { source, .. } => json!([source]),
        GetCapacity { params, topology } => json!([params, topology]),
    }
}

fn host_step(step: &HostWork) -> Value {
    match step {
        HostWork::Cover { volume, bind, .. } => json!(["cover", volume, bind]),
        HostWork::Uncover { volume, bind, .. } => json!(["uncover", volume, bind]),
        HostWork::Bind { volume, bind, target, access, .. } => json!(["bind", volume, bind, target, access]),
        HostWork::Inspect { target, access, .. } => json!(["inspect", target, access]),
        HostWork::Unbind { volume, bind, check } => {
            json!(["umount", volume, bind, check.as_ref().map(|check| (&check.target, check.writers_only))])
        }
        HostWork::RemoveDir { path, after, .. } => json!(["rmdir", path, after]),
        HostWork::Verify { volume, binds, .. } => json!(["verify", volume, binds]),
        HostWork::Look { target, writable } => json!(["look", target, writable]),
        HostWork::Measure { dir } => json!(["measure", dir]),
        HostWork::FindChecks => json!(["checks"]),
        HostWork::CheckProcess { process, terminate, .. } => json!(["process", process, terminate]),
    }
}

impl World {
    pub fn hash_work(&mut self, node: usize, work: &Work) {
        if self.hash.is_none() {
            return;
        }
        let spelling = match work {
            Work::Handshake(plugin) => json!(["handshake", plugin]),
            Work::Probe(plugin) => json!(["probe", plugin]),
            Work::Call(it) => json!([it.call.op(), it.plugin, arguments(&it.call), it.secrets, it.mount]),
            Work::Host(step) => host_step(step),
            Work::Hook(hook) => json!([hook.op, hook.consumer, hook.mounts]),
            Work::Fence(name) => json!(["fence", name]),
        };
        self.hash_bytes(node, spelling.to_string().as_bytes());
    }

    pub fn hash_commit(&mut self, node: usize, changes: &[Change]) {
        if self.hash.is_none() {
            return;
        }
        for change in changes {
            self.hash_bytes(node, change.key().to_string().as_bytes());
            if let Change::Put(record) = change {
                self.hash_bytes(node, &record.encode().unwrap_or_default());
            }
        }
    }

    fn hash_bytes(&mut self, node: usize, bytes: &[u8]) {
        let heading = format!("\n{} {node} ", self.now.as_nanos());
        let Some(hash) = &mut self.hash else { return };
        for byte in heading.as_bytes().iter().chain(bytes) {
            *hash = (*hash ^ u64::from(*byte)).wrapping_mul(PRIME);
        }
    }
}
