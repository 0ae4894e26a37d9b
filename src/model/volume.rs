//! A volume's record: what was asked, what the plugin answered, and who has it where.

use serde::{Deserialize, Serialize};

use super::words::words;
use super::{
    AccessMode, Alias, Availability, Capability, Claim, Code, ContentSource, Context, ControllerOp, CsiNodeId, Effect,
    ExternalId, Failure, GrowthStep, Id, Map, MountSettings, NodeName, RecordId, RetryStatus, Serial, Sharing,
    SizeRange, Unknown, VOLUME_METADATA, VolumeId, VolumeName, VolumeSpec, is_default,
};

words! {
    /// Where a volume or snapshot is in its life.
    pub enum Phase {
        Creating = "creating",
        Ready = "ready",
        Failed = "failed",
        Deleting = "deleting",
    }
}

words! {
    pub enum AttachmentState {
        PendingPublish = "pending-publish",
        Published = "published",
        PendingNodeUnpublish = "pending-node-unpublish",
        PendingUnpublish = "pending-unpublish",
    }
}

words! {
    /// How much a teardown may take on trust, by the operator's word.
    #[derive(Default)]
    pub enum TeardownPolicy {
        #[default]
        Strict = "strict",
        /// NOT_FOUND counts as done, if nothing is left mounted.
        AssumeGone = "assume-gone",
        /// The plugin is not asked any more.
        Abandon = "abandon",
    }
}

impl TeardownPolicy {
    /// Whether a call that undoes another counts as done in spite of this failure.
    pub fn accepts(self, failure: &Failure, was_only_ever_refused: bool) -> bool {
        let is_gone = failure.code == Code::NotFound && self != Self::Strict;
        failure.effect() == Effect::Refused && (was_only_ever_refused || is_gone)
    }
}

/// What the plugin said of a volume that it made or confirmed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Provision {
    pub external_id: ExternalId,
    /// Zero if the plugin does not say.
    pub size: u64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub context: Context,
    #[serde(default, skip_serializing_if = "is_default")]
    pub topology: Vec<Map>,
    /// It was registered although the plugin has no call to validate it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub unchecked: bool,
    #[serde(flatten)]
    pub unknown: Unknown,
}

/// The controller's side of a volume on one node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attachment {
    /// What a node staged under one attachment is never used under the next.
    pub id: Id,
    pub node: NodeName,
    pub state: AttachmentState,
    /// Renewed with each state, so that a report about an earlier teardown cannot end a later one.
    pub serial: Serial,
    /// Kept from the first attach on, since the node may be gone when it is time to detach.
    #[serde(default, skip_serializing_if = "is_default")]
    pub csi_node: Option<CsiNodeId>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub attach: Effect,
    #[serde(default, skip_serializing_if = "is_default")]
    pub context: Context,
    #[serde(rename = "leniency", default, skip_serializing_if = "is_default")]
    pub teardown_policy: TeardownPolicy,
    /// Goes all the way down although it has claims, which then bring it up again.
    #[serde(default, skip_serializing_if = "is_default")]
    pub remount: bool,
    /// The attach is to be repeated, although it has succeeded: its node doubts that the array still knows of it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub repeat: bool,
    /// The node's last request for that.
    #[serde(default, skip_serializing_if = "is_default")]
    pub last_doubt: Option<Id>,
    #[serde(flatten)]
    pub unknown: Unknown,
}

impl Attachment {
    /// One that a node has a volume up under, and of which nothing else is known.
    pub fn unknown(id: Id, node: NodeName, state: AttachmentState) -> Self {
        Self {
            id,
            node,
            state,
            serial: Serial::default(),
            csi_node: None,
            attach: Effect::Unknown,
            context: Context::default(),
            teardown_policy: TeardownPolicy::Strict,
            remount: false,
            repeat: false,
            last_doubt: None,
            unknown: Unknown::new(),
        }
    }
}

/// The node half of an expansion, owed until a node that has the volume up has done it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeExpansion {
    pub serial: Serial,
    pub size: SizeRange,
    #[serde(flatten)]
    pub unknown: Unknown,
}

/// A change that the controller has yet to make.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PendingChange<T> {
    pub id: Serial,
    pub value: T,
    #[serde(flatten)]
    pub unknown: Unknown,
}

/// Why berth has made a volume that no user has asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Temporary {
    /// A claim reads a snapshot through it.
    Reader,
    /// It is the copy of a snapshot that this volume is being restored from.
    RestoreOf(VolumeId),
}

/// A restore that is under way.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Restore {
    pub copy: VolumeId,
    /// The copy is ready, and the volume is being taken down.
    pub is_switching: bool,
}

/// How a volume or snapshot comes to be and ends, which is the same for both.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lifecycle {
    pub phase: Phase,
    /// The idempotency key of the create call.
    pub csi_name: String,
    /// A create may have taken effect unseen, so it must be replayed to learn the id before the record can go.
    #[serde(default, skip_serializing_if = "is_default")]
    pub maybe_created: bool,
    /// A delete may have taken effect unseen, so it can never be called ready again.
    #[serde(default, skip_serializing_if = "is_default")]
    pub maybe_deleted: bool,
    /// While deleting: only the record goes, and the data stays.
    #[serde(default, skip_serializing_if = "is_default")]
    pub forget: bool,
    /// Why the phase is `failed`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub failure: Option<Box<RetryStatus>>,
    /// The one node whose instance of the plugin has the data, if the plugin is node-local.
    #[serde(default, skip_serializing_if = "is_default")]
    pub home: Option<NodeName>,
    #[serde(rename = "orders", default, skip_serializing_if = "is_default")]
    pub controller_ops: Vec<ControllerOp>,
    /// Counts the requests that were worth another try; a change ends every pause and refusal.
    #[serde(default, skip_serializing_if = "is_default")]
    pub retries: u32,
    /// Those of them that did not ask for dead mounts to be replaced. Counted this way round, a retry that an older
    /// release has recorded still repairs.
    #[serde(default, skip_serializing_if = "is_default")]
    pub retries_without_repair: u32,
    #[serde(flatten)]
    pub unknown: Unknown,
}

impl Lifecycle {
    pub fn new(csi_name: String, home: Option<NodeName>) -> Self {
        Self {
            phase: Phase::Creating,
            csi_name,
            maybe_created: false,
            maybe_deleted: false,
            forget: false,
            failure: None,
            home,
            controller_ops: Vec::new(),
            retries: 0,
            retries_without_repair: 0,
            unknown: Unknown::new(),
        }
    }

    pub fn is_idle(&self) -> bool {
        matches!(self.phase, Phase::Ready | Phase::Failed) && self.controller_ops.is_empty()
    }

    /// Ends every pause and refusal, and gives a failed create another go.
    pub fn try_again(&mut self) {
        self.retries_without_repair = self.retries_without_repair.wrapping_add(1);
        self.try_again_and_repair();
    }

    /// Changes whenever a user asks for dead mounts to be replaced.
    pub fn repairs(&self) -> u32 {
        self.retries.wrapping_sub(self.retries_without_repair)
    }

    /// Also takes each dead mount from its consumer, and makes it anew.
    pub fn try_again_and_repair(&mut self) {
        self.retries = self.retries.wrapping_add(1);
        if self.phase == Phase::Failed {
            (self.phase, self.failure) = (Phase::Creating, None);
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Volume {
    pub id: VolumeId,
    pub name: VolumeName,
    #[serde(rename = "life")]
    pub lifecycle: Lifecycle,
    /// As it stands, after every expansion, modification and update.
    pub spec: VolumeSpec,
    /// What its create call is sent, once that differs. Every release repeats the call from this.
    #[serde(default, skip_serializing_if = "is_default")]
    pub first_spec: Option<Box<VolumeSpec>>,
    /// The snapshot or volume of ours that it is copied from.
    #[serde(default, skip_serializing_if = "is_default")]
    pub parent: Option<RecordId>,
    /// The node that asked for it, while its topology may be the one to prefer.
    #[serde(default, skip_serializing_if = "is_default")]
    pub asked_on: Option<NodeName>,
    /// The mode and source are settled before the first call, so that every repeat is the same.
    #[serde(default, skip_serializing_if = "is_default")]
    pub mode: Option<AccessMode>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub source: Option<ContentSource>,
    /// The size of that source, which is asked for if the user names no size.
    #[serde(default, skip_serializing_if = "is_default")]
    pub source_size: u64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub provision: Option<Provision>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub availability: Availability,
    #[serde(default, skip_serializing_if = "is_default")]
    pub claims: Vec<Claim>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub attachments: Vec<Attachment>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub expansion: Option<Box<PendingChange<SizeRange>>>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub node_expansion: Option<Box<NodeExpansion>>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub growth_step: Option<Box<GrowthStep>>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub modification: Option<Box<PendingChange<Map>>>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub temporary: Option<Temporary>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub restore: Option<Restore>,
    /// Tells a repeated rename from a slip.
    #[serde(default, skip_serializing_if = "is_default")]
    pub renamed_from: Option<VolumeName>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub aliases: Vec<Alias>,
    #[serde(flatten)]
    pub unknown: Unknown,
}

impl Volume {
    pub fn new(id: VolumeId, name: VolumeName, spec: VolumeSpec, lifecycle: Lifecycle) -> Self {
        Self {
            id,
            name,
            lifecycle,
            spec,
            first_spec: None,
            parent: None,
            asked_on: None,
            mode: None,
            source: None,
            source_size: 0,
            provision: None,
            availability: Availability::Active,
            claims: Vec::new(),
            attachments: Vec::new(),
            expansion: None,
            node_expansion: None,
            growth_step: None,
            modification: None,
            temporary: None,
            restore: None,
            renamed_from: None,
            aliases: Vec::new(),
            unknown: Unknown::new(),
        }
    }

    pub fn spec_at_creation(&self) -> &VolumeSpec {
        self.first_spec.as_deref().unwrap_or(&self.spec)
    }

    /// What the user first asked for, without what berth has added for the plugin.
    pub fn spec_as_first_asked(&self) -> VolumeSpec {
        VolumeSpec {
            params: self.spec.params.clone(),
            topology_required: self.spec.topology_required.clone(),
            topology_preferred: self.spec.topology_preferred.clone(),
            ..self.spec_at_creation().clone()
        }
    }

    /// `None` while they are those that it was created with.
    pub fn changed_mount_settings(&self) -> Option<MountSettings> {
        (!self.spec.has_mount_settings_of(self.first_spec.as_ref()?)).then(|| self.spec.mount_settings())
    }

    /// The spec, for a change after creation.
    pub fn amend_spec(&mut self) -> &mut VolumeSpec {
        self.first_spec.get_or_insert_with(|| Box::new(self.spec.clone()));
        &mut self.spec
    }

    pub fn set_params_as_sent(&mut self, params: Map) {
        self.first_spec.get_or_insert_with(|| Box::new(self.spec.clone())).params = params;
    }

    /// Whether its create can find data that was there before, which only `rm` may delete: by a name without our id, or
    /// in a directory that its parameters name.
    pub fn may_find_older_data(&self) -> bool {
        !self.lifecycle.csi_name.ends_with(&self.id.to_string())
            || VOLUME_METADATA.is_placed_by_name(&self.spec.params)
            || self.spec.fixed_directory().is_some()
    }

    /// The capability that claims use.
    pub fn capability(&self) -> Capability {
        Capability(self.mode.unwrap_or_else(|| self.spec.access_mode(false)), self.spec.access)
    }

    pub fn external_id(&self) -> Option<&ExternalId> {
        self.provision.as_ref().map(|provision| &provision.external_id)
    }

    /// The size that the plugin last gave, or zero.
    pub fn size(&self) -> u64 {
        self.provision.as_ref().map_or(0, |provision| provision.size)
    }

    /// What it has, or will have once a node has done its half of an expansion. A plugin that gives no size is
    /// believed to have given what was asked.
    pub fn assured_size(&self) -> u64 {
        match self.size() {
            0 => self.spec.size.min,
            size => size.max(self.node_expansion.as_ref().map_or(0, |owed| owed.size.min)),
        }
    }

    pub fn is_undersized(&self) -> bool {
        self.lifecycle.phase == Phase::Ready && self.assured_size() < self.spec.size.min
    }

    pub fn attachment(&self, node: &NodeName) -> Option<&Attachment> {
        self.attachments.iter().find(|attachment| attachment.node == *node)
    }

    pub fn claims_on<'a>(&'a self, node: &'a NodeName) -> impl Iterator<Item = &'a Claim> + Clone {
        self.claims.iter().filter(move |claim| claim.node == *node)
    }

    /// Whether other nodes can reach its data, and only one at a time may write to it.
    pub fn needs_watchdog(&self) -> bool {
        let has_one_writing_node = match self.spec.sharing {
            Sharing::ReadOnly => false,
            Sharing::None | Sharing::OneWriter => true,
            Sharing::All => !self.spec.spans_nodes(),
        };
        has_one_writing_node && self.lifecycle.home.is_none()
    }

    /// Whether two volumes are on one instance of one plugin, where ids and names must not repeat.
    pub fn is_neighbour(&self, other: &Self) -> bool {
        other.id != self.id && other.spec.plugin == self.spec.plugin && other.lifecycle.home == self.lifecycle.home
    }

    /// Whether it is being taken down, to be given a snapshot's data.
    pub fn is_switching(&self) -> bool {
        self.restore.is_some_and(|restore| restore.is_switching)
    }

    pub fn alias(&self, node: &NodeName, name: &str) -> Option<&Alias> {
        self.aliases.iter().find(|alias| alias.node == *node && alias.name == name)
    }

    pub fn is_owned_by_engine(&self) -> bool {
        self.aliases.iter().any(|alias| alias.owns_volume)
    }

    /// Whether nobody uses it and nothing is left to do for it.
    pub fn is_idle(&self) -> bool {
        self.lifecycle.is_idle()
            && self.claims.is_empty()
            && self.attachments.is_empty()
            && self.expansion.is_none()
            && self.modification.is_none()
            && self.temporary.is_none()
            && self.restore.is_none()
    }

    /// Whether `node` has anything to do for this volume.
    pub fn concerns(&self, node: &NodeName) -> bool {
        self.claims_on(node).next().is_some()
            || self.attachment(node).is_some()
            || self.lifecycle.controller_ops.iter().any(|controller_op| controller_op.sender == *node)
    }
}
