//! What one seed stands for: the installation, and the faults and commands that are switched on.
//!
//! Each seed leaves most faults and many commands out. A run with everything at once only ever fails early,
//! while one with few things gets deep into each of them.

use std::time::Duration;

use crate::model::{
    AccessType, ConsumerName, Feature, Features, Invalid, Map, PluginName, Random, Scope, Sharing, SizeRange,
    VolumeName, VolumeSpec,
};
use crate::pair::Event;
use crate::user::Verb;
use crate::watchdog::PARTS;

pub struct Dice(pub Random);

impl Dice {
    pub fn below(&mut self, bound: usize) -> usize {
        ((u128::from(self.0.number() >> 32) * bound as u128) >> 32) as usize
    }

    pub fn one_in(&mut self, odds: usize) -> bool {
        self.below(odds) == 0
    }

    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }

    /// At least a millisecond, at most `longest`, and as likely to be of one order of magnitude as of another.
    pub fn span(&mut self, longest: Duration) -> Duration {
        let longest = longest.as_millis().max(1) as usize;
        let bound = longest >> self.below(longest.ilog2() as usize + 1);
        Duration::from_millis(1 + self.below(bound) as u64)
    }

    fn some_of<T: Copy>(&mut self, choices: &[T], keep: usize, of: usize) -> Vec<T> {
        choices.iter().copied().filter(|_| self.below(of) < keep).collect()
    }
}

/// Strikes at a boundary that the agent crosses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    CrashAtCommit,
    CrashAtAction,
    FailedCommit,
    /// A commit fails, and may have been stored.
    FailedSync,
    LateTurn,
    ErrorBeforeEffect,
    ErrorAfterEffect,
    SlowCall,
    CallOutlivesTimeout,
    HungProbe,
    /// The process is stopped between the release of a call and its sending.
    PauseBeforeCall,
    HollowReply,
    OkWithoutEffect,
    HookFails,
    SlowHook,
    HostFails,
    SlowHost,
    UnknownCommit,
    SlowEtcd,
}

pub const FAULTS: usize = Fault::SlowEtcd as usize + 1;

/// Happens by itself, between commands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mishap {
    Crash,
    Reboot,
    FullDisk,
    PluginRestart,
    PluginUnwell,
    MountVanishes,
    MountDies,
    /// Only a look can find that out.
    FilesystemShutsDown,
    VolumeFills,
    /// A power cut that the array shares.
    AttachmentsForgotten,
    /// Someone else mounts something over a claim's path for a while.
    MountHidden,
    FilesHeldOpen,
    /// A consumer keeps the volume for a while in a way that does not make `umount` fail.
    MountCopied,
    SecretLost,
    VolumeDestroyed,
    /// SIGHUP with a config that has changed, or that lacks a plugin for a while.
    Reload,
    /// A member of a cluster reboots with an empty state disk.
    Amnesia,
    Partition,
    Pause,
    Death,
    WatchBreaks,
}

/// One storage product, as each node's instance of its plugin describes it.
#[derive(Clone, Debug)]
pub struct Product {
    pub name: PluginName,
    pub plugin: Vec<Feature>,
    /// `None` if it has no controller at all.
    pub controller: Option<Vec<Feature>>,
    pub node: Vec<Feature>,
    /// Only so many nodes, from the first, serve the controller.
    pub controllers: usize,
    pub node_local: bool,
    pub confined: bool,
    pub max_volumes: u64,
    pub max_calls: usize,
    /// How often a snapshot says that it is not ready.
    pub snapshot_polls: u32,
}

impl Product {
    /// Everything that most plugins have.
    pub fn ordinary(name: &str) -> Self {
        use Feature::*;
        Self {
            name: named(name),
            plugin: vec![ControllerService, GroupControllerService, ExpandOnline],
            controller: Some(vec![CreateVolume, Attach, CreateSnapshot, GroupSnapshot, Clone, Expand, Modify]),
            node: vec![Stage, Expand, Stats],
            controllers: usize::MAX,
            node_local: false,
            confined: false,
            max_volumes: 0,
            max_calls: 8,
            snapshot_polls: 0,
        }
    }

    fn random(name: &str, nodes: usize, dice: &mut Dice) -> Self {
        use Feature::*;
        let mut product = Self::ordinary(name);
        let mut controller = dice.some_of(&[Attach, CreateSnapshot, GroupSnapshot, Clone, Expand, Modify], 3, 4);
        controller.extend(dice.some_of(&[AttachReadOnly, ListVolumes, GetVolume, GetCapacity], 1, 2));
        controller.extend(dice.some_of(&[ListSnapshots, GetSnapshot], 1, 2));
        controller.push(CreateVolume);
        product.node = dice.some_of(&[Stage, Expand, Stats], 2, 3);
        if dice.one_in(3) {
            controller.push(NewerModes);
            product.node.push(NewerModes);
        }
        product.plugin = vec![ControllerService, GroupControllerService, dice.pick(&[ExpandOnline, ExpandOffline])];
        product.controller = Some(controller);
        if dice.one_in(12) {
            (product.plugin, product.controller) = (vec![ExpandOnline], None);
        }
        product.plugin.extend(dice.some_of(&[Topology], 1, 5));
        product.node_local = product.controller.is_some() && dice.one_in(5);
        product.controllers = if product.node_local || !dice.one_in(3) { nodes } else { 1 + dice.below(nodes) };
        product.confined = dice.one_in(4);
        product.max_volumes = dice.pick(&[0, 0, 0, 0, 1, 2]);
        product.max_calls = dice.pick(&[1, 2, 8]);
        product.snapshot_polls = dice.pick(&[0, 0, 2]);
        product
    }

    pub fn controls(&self, feature: Feature) -> bool {
        self.controller.as_ref().is_some_and(|features| features.contains(&feature))
    }
}

pub fn features(list: &[Feature]) -> Features {
    list.iter().copied().collect()
}

pub fn named<T: std::str::FromStr<Err = Invalid>>(text: &str) -> T {
    text.parse().expect("a valid name")
}

pub fn zone(node: usize) -> Map {
    Map::from([("zone".into(), (node % 2).to_string())])
}

/// The parameter by which the array knows which of the plan's volumes it is asked for.
pub const OWNER: &str = "owner";
pub const SECRET: &str = "password";
pub const CALL_TIMEOUT: Duration = Duration::from_secs(20);
pub const RARE_PROBING: Duration = Duration::from_secs(30 * 24 * 3600);
/// Often enough for calls to meet a probe. It lasts only for the storm, since the calm is long.
pub const BUSY_PROBING: Duration = Duration::from_secs(2);
/// It too lasts only for the storm, and until its mishaps have passed.
pub const BUSY_LOOKING: Duration = Duration::from_secs(5);
pub const NODE_TIMEOUT: Duration = Duration::from_secs(30);
pub const WATCHDOG_TIMEOUT: Duration = Duration::from_secs(20);
pub const RESTART_GRACE: Duration = Duration::from_secs(120);

#[derive(Clone, Debug)]
pub struct Consumer {
    pub name: ConsumerName,
    pub has_hook: bool,
    /// It mounts with `--on-failure remount`.
    pub asks_for_repair: bool,
}

#[derive(Clone, Debug)]
pub struct Plan {
    pub nodes: usize,
    pub clustered: bool,
    pub fence_command: bool,
    pub rejoin: bool,
    /// Which nodes have one.
    pub watchdogs: Vec<bool>,
    /// What the agents take their watchdog's timeout to be. A shorter one shortens the wait before a takeover.
    pub told_timeout: Duration,
    pub clock_rates: Vec<u128>,
    /// What happens in the seeds of a pair, and empty in all others.
    pub events: Vec<Event>,
    pub can_bind: bool,
    pub name_prefix: bool,
    /// It has schedules, restores and snapshot hooks.
    pub protects: bool,
    pub probe_interval: Duration,
    pub health_interval: Duration,
    /// Records pass through their stored form, which is slow.
    pub encodes: bool,
    pub products: Vec<Product>,
    /// A name always stands for the same spec, so that the array can judge how its volume is shared.
    pub volumes: Vec<(VolumeName, VolumeSpec)>,
    pub consumers: Vec<Consumer>,
    /// One chance in so many, or zero for never.
    pub odds: [usize; FAULTS],
    pub mishaps: Vec<Mishap>,
    pub verbs: Vec<Verb>,
    pub steps: usize,
    /// How many commands in eight are waited for before the next is typed.
    pub patience: usize,
    pub longest_pause: Duration,
}

impl Plan {
    /// One ordinary plugin named `san`, and no faults.
    pub fn quiet(nodes: usize) -> Self {
        Self {
            nodes,
            clustered: nodes > 1,
            fence_command: false,
            rejoin: false,
            watchdogs: vec![false; nodes],
            told_timeout: WATCHDOG_TIMEOUT,
            clock_rates: vec![PARTS; nodes],
            events: Vec::new(),
            can_bind: true,
            name_prefix: false,
            protects: false,
            probe_interval: RARE_PROBING,
            health_interval: RARE_PROBING,
            encodes: false,
            products: vec![Product::ordinary("san")],
            volumes: Vec::new(),
            consumers: Vec::new(),
            odds: [0; FAULTS],
            mishaps: Vec::new(),
            verbs: Vec::new(),
            steps: 0,
            patience: 0,
            longest_pause: Duration::ZERO,
        }
    }

    pub fn random(clustered: bool, dice: &mut Dice) -> Self {
        use Mishap::*;
        let mut plan = Self::quiet(if clustered { dice.pick(&[2, 2, 3]) } else { 1 });
        plan.fence_command = clustered && dice.one_in(4);
        plan.can_bind = !dice.one_in(16);
        plan.name_prefix = dice.one_in(8);
        plan.encodes = dice.one_in(32);
        if dice.one_in(16) {
            plan.probe_interval = Duration::from_secs(300);
        } else if dice.one_in(5) {
            plan.probe_interval = BUSY_PROBING;
        }
        let products = &["san", "nas"][..dice.pick(&[1, 1, 1, 2])];
        plan.products = products.iter().map(|name| Product::random(name, plan.nodes, dice)).collect();
        for name in &["db", "logs", "media"][..dice.pick(&[1, 1, 2, 2, 3])] {
            plan.add_random_volume(name, dice);
        }
        for name in &["pg", "smb", "backup"][..1 + dice.below(3)] {
            plan.consumers.push(Consumer {
                name: named(name),
                has_hook: dice.one_in(2),
                asks_for_repair: dice.one_in(4),
            });
        }
        let share = dice.pick(&[1, 2, 4]);
        plan.odds = std::array::from_fn(|_| if dice.below(8) < share { dice.pick(&[5, 10, 30]) } else { 0 });
        let local = [Crash, Reboot, FullDisk, PluginRestart, PluginUnwell, MountVanishes, MountDies, FilesHeldOpen];
        plan.mishaps = dice.some_of(&local, share, 8);
        plan.mishaps.extend(dice.some_of(&[MountCopied], share, 8));
        plan.mishaps.extend(dice.some_of(&[SecretLost, VolumeDestroyed, Reload, MountHidden], share, 24));
        plan.mishaps.extend(dice.some_of(&[AttachmentsForgotten], share, 12));
        if dice.one_in(4) {
            plan.health_interval = BUSY_LOOKING;
            plan.mishaps.extend(dice.some_of(&[FilesystemShutsDown, VolumeFills], 2, 3));
        }
        plan.verbs = vec![Verb::Mount, Verb::Mount, Verb::Unmount, Verb::Create];
        plan.verbs.extend(vec![Verb::HandOver; dice.pick(&[3, 8, 16])]);
        plan.verbs.extend(vec![Verb::Restock; dice.pick(&[1, 2, 3])]);
        plan.verbs.extend(dice.some_of(Verb::ON_ONE_MACHINE, 1, 3));
        if clustered {
            plan.mishaps.extend(dice.some_of(&[Partition, Pause, Death, WatchBreaks], 1, 2));
            plan.mishaps.extend(dice.some_of(&[Amnesia], 1, 8));
            plan.verbs.extend(dice.some_of(Verb::ON_NODES, 2, 3));
        }
        plan.steps = 20 + dice.below(60);
        plan.patience = dice.pick(&[2, 5, 7]);
        plan.longest_pause = Duration::from_millis(dice.pick(&[30, 1000, 60_000]));
        plan
    }

    pub fn is_pair(&self) -> bool {
        !self.events.is_empty()
    }

    pub fn add_volume(&mut self, name: &str, scope: Scope, sharing: Sharing) -> &mut VolumeSpec {
        let mut spec = VolumeSpec::on(self.products[0].name.clone());
        (spec.scope, spec.sharing, spec.size) = (scope, sharing, SizeRange { min: 100, max: 0 });
        spec.params.insert(OWNER.into(), self.volumes.len().to_string());
        self.volumes.push((named(name), spec));
        &mut self.volumes.last_mut().expect("just added").1
    }

    fn add_random_volume(&mut self, name: &str, dice: &mut Dice) {
        let product = &self.products[dice.below(self.products.len())];
        let (plugin, zoned) = (product.name.clone(), product.plugin.contains(&Feature::Topology));
        let nodes = self.nodes;
        let spec =
            self.add_volume(name, dice.pick(&[Scope::Single, Scope::Single, Scope::Multi]), dice.pick(Sharing::ALL));
        spec.plugin = plugin;
        spec.group = dice.one_in(2).then(|| named("pool"));
        if dice.one_in(6) {
            spec.access = AccessType::Block;
        }
        if dice.one_in(4) {
            spec.secrets.insert(SECRET.into(), named(SECRET));
        }
        if zoned && dice.one_in(2) {
            spec.topology_required.push(zone(dice.below(nodes + 1)));
        }
    }
}
