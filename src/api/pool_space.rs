//! Tells what holds the space of one of the built-in plugin's pools. CSI has no call for that.

use super::call::{Call, Outcome, RpcError};
use super::requests::name;
use crate::local;
use crate::model::{Ask, PluginName, PluginState};
use crate::proto::berth as pb;

pub fn pool_space(call: Call<pb::PoolSpace>, request: pb::NameRequest) -> Outcome {
    let name: PluginName = name("plugin", &request.name)?;
    call.ask(Ask::Glance, &request.wait, move |call, _, view| {
        let found = view.plugins().into_iter().find(|(config, _)| config.name == name);
        let (config, status) = found.ok_or_else(|| RpcError::not_found("plugin", name.as_str()))?;
        let dir = match (&config.local_dir, status.state) {
            (Some(dir), PluginState::Ready) => dir.clone(),
            // The directory may be a bare mount point, on another disk.
            (Some(_), state) => return Err(RpcError::refused(format!("plugin {name} is {state}: {}", status.reason))),
            (None, _) => {
                return Err(RpcError::refused(format!("{name} is not built in; try `berth plugin capacity {name}`")));
            }
        };
        call.aside(move |call| {
            let found = local::account(&dir).map_err(RpcError::refused)?;
            call.reply(&pb::PoolSpace {
                total_bytes: found.total,
                used_bytes: found.used,
                free_bytes: found.free,
                reserved_bytes: found.reserve,
                volume_bytes: found.volumes,
                snapshot_bytes: found.snapshots,
                promised_bytes: found.promised,
                promised_unallocated_bytes: found.promised_unallocated,
                ..Default::default()
            })
        })
    })
}
