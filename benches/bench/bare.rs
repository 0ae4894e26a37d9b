//! The floor: the CSI calls of a volume's life, made by a client that records nothing and retries nothing.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use crate::agent::{VOLUME_BYTES, mount_tmpfs};
use crate::proto::csi::controller_service_capability::rpc::Type::PUBLISH_UNPUBLISH_VOLUME;
use crate::proto::csi::node_service_capability::rpc::Type::STAGE_UNSTAGE_VOLUME;
use crate::proto::csi::volume_capability::access_mode::Mode;
use crate::proto::csi::*;
use crate::proto::csi_grpc::{ControllerClient, NodeClient};
use crate::{Bench, Result};

pub struct Bare {
    controller: ControllerClient,
    node: NodeClient,
    /// Given if the plugin attaches.
    node_id: Option<String>,
    stages: bool,
    capability: VolumeCapability,
    /// A tmpfs, like the agent's.
    pub run_dir: PathBuf,
}

pub struct Attached {
    name: String,
    volume: Volume,
    context: HashMap<String, String>,
}

impl Bare {
    pub fn connect(bench: &Bench, socket: &Path) -> Result<Self> {
        let channel = bench.connect(socket);
        let (controller, node) = (ControllerClient::new(channel.clone()), NodeClient::new(channel));
        let offered = controller.controller_get_capabilities(&Default::default())?.capabilities;
        let attaches = offered.iter().any(|offer| offer.rpc().type_ == PUBLISH_UNPUBLISH_VOLUME.into());
        let offered = node.node_get_capabilities(&Default::default())?.capabilities;
        let stages = offered.iter().any(|offer| offer.rpc().type_ == STAGE_UNSTAGE_VOLUME.into());
        let node_id = attaches.then_some(node.node_get_info(&Default::default())?.node_id);

        let mut capability = VolumeCapability::new();
        capability.set_mount(Default::default());
        capability.access_mode.mut_or_insert_default().mode = Mode::SINGLE_NODE_WRITER.into();
        let run_dir = bench.new_dir()?;
        mount_tmpfs(&run_dir)?;
        Ok(Self { controller, node, node_id, stages, capability, run_dir })
    }

    pub fn lifecycle(&self, name: &str) -> Result<()> {
        let attached = self.create_and_attach(name)?;
        self.mount(&attached)?;
        self.remove(&attached)
    }

    pub fn create_and_attach(&self, name: &str) -> Result<Attached> {
        let range = CapacityRange { required_bytes: VOLUME_BYTES.into(), ..Default::default() };
        let created = self.controller.create_volume(&CreateVolumeRequest {
            name: format!("floor-{}-{name}", std::process::id()),
            capacity_range: Some(range).into(),
            volume_capabilities: vec![self.capability.clone()],
            ..Default::default()
        })?;
        let mut attached =
            Attached { name: name.into(), volume: created.volume.unwrap_or_default(), context: [].into() };
        if let Some(node_id) = self.node_id.clone() {
            let request = ControllerPublishVolumeRequest {
                volume_id: attached.volume.volume_id.clone(),
                node_id,
                volume_capability: Some(self.capability.clone()).into(),
                volume_context: attached.volume.volume_context.clone(),
                ..Default::default()
            };
            attached.context = self.controller.controller_publish_volume(&request)?.publish_context;
        }
        Ok(attached)
    }

    pub fn mount(&self, attached: &Attached) -> Result<()> {
        let (staging, target_path) = self.paths(attached);
        let mut publish = NodePublishVolumeRequest {
            volume_id: attached.volume.volume_id.clone(),
            publish_context: attached.context.clone(),
            target_path,
            volume_capability: Some(self.capability.clone()).into(),
            volume_context: attached.volume.volume_context.clone(),
            ..Default::default()
        };
        if self.stages {
            fs::create_dir(&staging)?;
            publish.staging_target_path.clone_from(&staging);
            self.node.node_stage_volume(&NodeStageVolumeRequest {
                volume_id: publish.volume_id.clone(),
                publish_context: publish.publish_context.clone(),
                staging_target_path: staging,
                volume_capability: publish.volume_capability.clone(),
                volume_context: publish.volume_context.clone(),
                ..Default::default()
            })?;
        }
        self.node.node_publish_volume(&publish)?;
        Ok(())
    }

    fn remove(&self, attached: &Attached) -> Result<()> {
        let ((staging, target_path), id) = (self.paths(attached), || attached.volume.volume_id.clone());
        let request = NodeUnpublishVolumeRequest { volume_id: id(), target_path, ..Default::default() };
        self.node.node_unpublish_volume(&request)?;
        if self.stages {
            let request =
                NodeUnstageVolumeRequest { volume_id: id(), staging_target_path: staging, ..Default::default() };
            self.node.node_unstage_volume(&request)?;
            fs::remove_dir(&request.staging_target_path)?;
        }
        if let Some(node_id) = self.node_id.clone() {
            let request = ControllerUnpublishVolumeRequest { volume_id: id(), node_id, ..Default::default() };
            self.controller.controller_unpublish_volume(&request)?;
        }
        self.controller.delete_volume(&DeleteVolumeRequest { volume_id: id(), ..Default::default() })?;
        Ok(())
    }

    /// The staging path and the target.
    fn paths(&self, attached: &Attached) -> (String, String) {
        let path = |role| format!("{}/{}.{role}", self.run_dir.display(), attached.name);
        (path("staging"), path("target"))
    }
}
