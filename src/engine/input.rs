//! What goes into the engine, and what comes out.

use std::path::PathBuf;
use std::time::Duration;

use crate::manager::Title;
use crate::model::{
    Answer, Ask, Event, FromEtcd, FromWatchdog, HealthConfig, Manifest, NodeName, PluginConfig, PluginName, Problem,
    ProblemChange, Record, SealedSecret, SecretName, Survey, Task, ToEtcd, ToWatchdog, WaitOptions, WorkEvent,
};
use crate::node::Transition;

/// All that an engine starts from.
pub struct Setup {
    /// From the config. Without it the node keeps the name it has, or takes `host_name`.
    pub node: Option<NodeName>,
    pub host_name: NodeName,
    pub name_prefix: Option<String>,
    /// Holds the stable path of each claim, `VOLUME/CONSUMER`.
    pub claims_dir: PathBuf,
    pub plugins: Vec<PluginConfig>,
    pub health: HealthConfig,
    /// Also the longest that a consumer stays paused for a snapshot.
    pub hook_timeout: Duration,
    pub cluster: Option<ClusterSetup>,
    /// Everything in the node's own database.
    pub records: Vec<Record>,
    pub survey: Survey,
    /// Must differ from one start to the next.
    pub seed: u64,
}

#[derive(Clone, Debug)]
pub struct ClusterSetup {
    pub has_fence_command: bool,
    pub node_timeout: Duration,
    /// `None` if this node has no watchdog.
    pub watchdog_timeout: Option<Duration>,
    pub restart_grace: Duration,
    pub rejoin: bool,
    pub import_volumes: bool,
}

#[derive(Clone, Debug)]
pub enum Input {
    /// Answered exactly once, by an [`Action::Answer`] with the same `client`.
    Ask {
        client: u64,
        ask: Ask,
        wait_options: WaitOptions,
    },
    Work(WorkEvent),
    Etcd(FromEtcd),
    Watchdog(FromWatchdog),
    /// The agent is to end, and leave its volumes up and no consumer paused. [`Action::Exit`] follows.
    Stop,
    /// The config was read again: its plugins, or what is wrong with it.
    Configured(Result<Vec<PluginConfig>, String>),
    HealthConfigured(HealthConfig),
    /// `volumes_dir` was read: what it declares, or what is wrong with it.
    Declared(Result<Manifest, String>),
    /// The time since 1970. Until the next reading, it is taken to keep step with the monotonic clock.
    WallClock(Duration),
    /// A secret was set or removed.
    SecretsChanged,
    /// The answer to [`Action::CheckSecrets`].
    SecretsMissing(Vec<SecretName>),
    /// A pool of the built-in plugin has its data directory, with this marker in it.
    DataMarker(PluginName, String),
}

#[derive(Clone, Debug)]
pub enum Action {
    Run(Task),
    Answer {
        client: u64,
        answer: Answer,
    },
    Etcd(ToEtcd),
    Watchdog(ToWatchdog),
    Tell(Event),
    TellProblem(Problem, ProblemChange),
    /// A move of a volume's state machine, for the debug log.
    Transition(Title, Transition),
    /// All of the cluster's sealed secrets, whenever one has changed.
    SealedSecrets(Vec<SealedSecret>),
    /// Asks which of these secrets this node lacks.
    CheckSecrets(Vec<SecretName>),
    /// A shutdown or a stop is complete.
    Exit,
}

/// Time since the agent started, on a monotonic clock.
pub type Now = Duration;
