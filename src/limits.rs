//! Every bound, with its reason.

use std::time::Duration;

// What users write

/// Fits a DNS label and leaves room for our id in CSI's 128-byte names.
pub const NAME_BYTES: usize = 63;
/// CSI's limit for a string that we send.
pub const CSI_STRING_BYTES: usize = 128;
/// CSI's limit for a map, and for all mount flags together.
pub const CSI_MAP_BYTES: usize = 4096;
/// CSI counts bytes in a signed 64-bit number.
pub const SIZE_BYTES: u64 = i64::MAX as u64;
/// Entries in one topology list; more than the zones of any one storage system.
pub const TOPOLOGIES: usize = 64;
/// `sun_path` holds 108 bytes, the last of them a NUL.
pub const SOCKET_PATH_BYTES: usize = 107;
/// A quarter of `PATH_MAX`, so that what we append always fits.
pub const PATH_BYTES: usize = 1024;

// What plugins send

/// Real plugins pass CSI's 128 bytes for ids; this still keeps records small.
pub const EXTERNAL_ID_BYTES: usize = 4096;
/// Error text can be a whole stack trace; its start says what matters.
pub const MESSAGE_BYTES: usize = 1024;

// Records

/// Five times the largest installation that the benchmark covers.
pub const VOLUMES: usize = 50_000;
/// As many as there can be volumes.
pub const SNAPSHOTS: usize = 50_000;
/// Claims live in their volume's record, which must fit one etcd request.
pub const CLAIMS_PER_VOLUME: usize = 512;
/// All of one consumer's claims on a node change in one etcd transaction, which takes 128 operations.
pub const CLAIMS_PER_CONSUMER: usize = 64;
/// Volumes in one group snapshot.
pub const SNAPSHOT_MEMBERS: usize = 64;
/// Mount requests waiting in line.
pub const QUEUED_MOUNTS: usize = 4096;
/// How often consumers are moved to bring the volumes of one request together. A failover can undo a try.
pub const GATHERINGS: u32 = 3;
/// How often in quick succession a node gives a consumer that arrives the volumes of its own manifest.
pub const CHANGES_ON_ARRIVAL: u32 = 5;
/// Nodes that one consumer prefers. Each of its claims has the list.
pub const PREFERRED_NODES: usize = 16;
/// Every node keeps a copy of all records.
pub const NODES: usize = 256;

// Schedules

/// Ten times the largest installation that the benchmark covers.
pub const SCHEDULES: usize = 1000;
/// The counts of one schedule's rules together: more than a year of hourly snapshots, and one reply lists them all.
pub const KEPT_SNAPSHOTS: u64 = 10_000;
/// Runs of one schedule that are unfinished. Only `schedule run` can start a second.
pub const RUNS_AT_ONCE: usize = 8;
/// Snapshots that one step prunes, so that it fits an etcd transaction.
pub const PRUNED_AT_ONCE: usize = 32;
/// Clocks of two nodes may differ by this much, and one may be stepped back by it, without either being called wrong.
pub const CLOCK_SKEW_SECONDS: i64 = 60;
/// How soon a step of the wall clock is noticed by an agent that has nothing else to do.
pub const CLOCK_CHECK_PAUSE: Duration = Duration::from_secs(10);
/// A run is late once it is overdue by its `every`, held within these bounds.
pub const LATE_RUN_SECONDS: std::ops::RangeInclusive<i64> = 5..=60;

// Time

/// The first pause after a failed call.
pub const BACKOFF_FIRST: Duration = Duration::from_millis(100);
/// The longest pause, so that a repaired fault is noticed without anyone's help.
pub const BACKOFF_CAP: Duration = Duration::from_secs(600);

// Configuration and manifests

/// Ten years: as good as for ever, and far from overflowing a clock.
pub const DURATION: Duration = Duration::from_secs(3650 * 86_400);
/// Linux's `NAME_MAX`.
pub const FILE_NAME_BYTES: usize = 255;
/// A config or manifest. Ten thousand volumes with a consumer each take a third of it.
pub const FILE_BYTES: usize = 4 << 20;
/// Nomad's format has a file for each volume.
pub const MANIFEST_FILES: usize = VOLUMES;
/// All manifests are in memory while they are read.
pub const MANIFEST_BYTES: usize = 16 << 20;
/// Tables and lists within each other. A Nomad topology in JSON has ten; reading recurses.
pub const NESTING: usize = 32;
/// Holds the deepest TOML that its parser accepts, in a debug build too.
pub const TOML_STACK_BYTES: usize = 16 << 20;
/// Each plugin has a thread and a connection; an appliance has a handful.
pub const PLUGINS: usize = 256;
/// The most that `max_calls` can be, since each call in flight has a thread.
pub const CALLS_PER_PLUGIN: usize = 256;
/// Any less is a slip of the unit: nothing could finish, or probes would never pause.
pub const SHORTEST_TIMEOUT: Duration = Duration::from_millis(10);
/// etcd counts leases in whole seconds.
pub const SHORTEST_NODE_TIMEOUT: Duration = Duration::from_secs(1);
/// Takes a UUID, and leaves CSI's 128 bytes room for the longest name.
pub const NAME_PREFIX_BYTES: usize = 48;
/// etcd advises at most seven members; each may have two addresses.
pub const ETCD_ENDPOINTS: usize = 16;
/// The limit of DNS.
pub const HOST_NAME_BYTES: usize = 253;

// The store

/// SQLite's page cache. The engine holds every record in memory, so only the pages of one commit are wanted.
pub const STATE_CACHE_KIB: u32 = 128;
/// Space held for the write-ahead log. A checkpoint comes at half of it, about once in fifty commits.
pub const STATE_LOG_BYTES: u64 = 512 << 10;
/// Space that new records must leave unused, since records grow a little during their teardown.
pub const STATE_SPARE_BYTES: u64 = 64 << 10;
/// Reads that `berth check` starts while a running agent keeps rewriting the file.
pub const STATE_CHECK_TRIES: usize = 20;
/// An agent that was just killed holds its locks until the kernel has ended all its threads.
pub const LOCK_WAIT: Duration = Duration::from_millis(500);

// The host and plugin threads

/// Mount steps at once. Each hung mount can keep one thread, so there are many more than cores.
pub const HOST_STEPS: usize = 64;
/// Hooks and fence commands at once; a hook may wait as long as its service takes to stop.
pub const HOOKS: usize = 64;
/// A relief thread outlasts the gaps within a burst of work, and little more.
pub const RELIEF_IDLE: Duration = Duration::from_secs(1);
/// Several times what a gRPC call needs in a debug build.
pub const WORKER_STACK_BYTES: usize = 256 << 10;
/// For probes, handshakes and queries, which change nothing and have someone waiting for them.
pub const QUESTION_TIMEOUT: Duration = Duration::from_secs(30);
/// Holds a list of as many volumes as there can be, from a plugin that does not page.
pub const REPLY_BYTES: usize = 16 << 20;
/// An error's text travels in metadata. gRPC's default of 8 KiB loses a long stack trace, and its code with it.
pub const REPLY_METADATA_BYTES: usize = 256 << 10;
/// One context or topology from a plugin: sixteen times CSI's limit, since some put certificates there.
pub const CONTEXT_BYTES: usize = 64 << 10;
/// Anything shorter turns up inside ordinary words, so it is only scrubbed where it stands alone.
pub const SCRUB_ANYWHERE_BYTES: usize = 4;
/// Mounts piled on one path. We make one; a pile that never ends is somebody mounting against us.
pub const STACKED_MOUNTS: usize = 64;
/// Readings of a mount table that changes under each, before Linux 5.8.
pub const TABLE_READS: usize = 50;
/// A path that holds only empty directories, up to this many, counts as empty. berth leaves one for each `--at`.
pub const EMPTY_DIRECTORIES: usize = 4096;
/// The least and the most time between two reads of a changing mount table.
pub const TABLE_PAUSE: std::ops::Range<Duration> = Duration::from_millis(200)..Duration::from_secs(5);
/// Within those bounds, the pause is this many times the processor time of the last read.
pub const TABLE_PAUSE_RATIO: u32 = 50;
/// Between two rounds of asking FUSE and network mounts whether they are alive.
pub const LIVENESS_ROUND: Duration = Duration::from_secs(3);
/// Between two mounts of one round, so that the cost each second does not grow with their number.
pub const LIVENESS_GAP: Duration = Duration::from_millis(100);
/// How long a mount has to answer. A dead one answers at once.
pub const LIVENESS_TIMEOUT: Duration = Duration::from_secs(1);
/// Processes that a hung mount keeps from dying. With this many, no more mounts are asked.
pub const HUNG_PULSES: usize = 32;
/// How long a killed hook has to go. One that is stuck in a hung mount is left behind.
pub const KILL_TIMEOUT: Duration = Duration::from_secs(1);

// Health

/// Looks at once, for each plugin, and as many again at the kernel. More would only add threads.
pub const LOOKS: usize = 4;
/// A look that takes this long no longer counts among those, so that a hung volume does not hide the others.
pub const SLOW_LOOK: Duration = Duration::from_millis(100);
/// Looks that are out at once, with the slow ones. Each has a thread.
pub const LOOKS_OUT: usize = 32;
/// A look that has not returned within the interval is a problem, but not sooner or later than this.
pub const LOOK_OVERDUE: std::ops::Range<Duration> = Duration::from_secs(3)..Duration::from_secs(15);
/// How long a FUSE or network mount has to answer a look. A sleeping disk behind it needs some seconds.
pub const LOOK_AT_SERVER: Duration = Duration::from_secs(15);
/// From the agent's start to its first look at what was mounted already. By then it knows each mount's type.
pub const FIRST_LOOK: Duration = Duration::from_secs(1);
/// A step on the host that takes this long is a problem. An `umount` may have gigabytes to write first.
pub const HUNG_STEP: Duration = Duration::from_secs(60);
/// The interval is cut into this many parts, and the looks of each part share their wake-ups.
pub const LOOK_SLOTS: u32 = 16;
/// Failures in a row of a stage, a start hook or a check hook that make a failure of the consumer.
pub const FAILURES_IN_A_ROW: u32 = 3;
/// Repairs of one consumer within [`REPAIR_WINDOW`]. What three have not cured, a fourth will not.
pub const REPAIRS: usize = 3;
pub const REPAIR_WINDOW: Duration = Duration::from_secs(600);
/// How soon after a change the problems are compared with the last list, for each thousand volumes.
pub const PROBLEM_REVIEW: Duration = Duration::from_millis(500);
/// A problem that has come this often in quick succession is flapping, and gives no more events...
pub const PROBLEM_COMINGS: u32 = 3;
/// ...until it has stayed as it is for this many health intervals.
pub const STEADY_INTERVALS: u32 = 10;

// The built-in plugin

/// The size of a volume when none is asked for.
pub const LOCAL_DEFAULT_BYTES: u64 = 1 << 30;
/// Below this, mkfs.ext4 leaves out the journal.
pub const LOCAL_MIN_EXT4_BYTES: u64 = 8 << 20;
/// mkfs.xfs refuses less.
pub const LOCAL_MIN_XFS_BYTES: u64 = 300 << 20;
/// A twentieth of the data disk is kept free, but at least this, so that records can always be written.
pub const LOCAL_RESERVE_MIN_BYTES: u64 = 16 << 20;
/// More would be waste on a large disk.
pub const LOCAL_RESERVE_MAX_BYTES: u64 = 1 << 30;
/// Leaves room in CSI's 128 bytes for a member's number and a page token's prefix.
pub const LOCAL_ID_BYTES: usize = 120;
/// Tokens are far shorter; this bounds the read of a wrong file.
pub const LOCAL_MARKER_BYTES: u64 = 1024;
/// Keeps a page under the 4 MiB that gRPC clients accept.
pub const LOCAL_PAGE_ENTRIES: usize = 5000;
/// Each call in flight has a thread; an agent sends eight by default.
pub const LOCAL_CALLS: usize = 256;
/// Each try is lost only to another program taking the same free loop device.
pub const LOCAL_ATTACH_TRIES: u32 = 100;
/// udev lets go of a loop device within milliseconds; a longer user is a real one.
pub const LOCAL_RELEASE_WAIT: Duration = Duration::from_secs(2);
/// A directory that takes longer than this to measure is measured less often...
pub const LOCAL_QUICK_WALK: Duration = Duration::from_millis(100);
/// ...so that walking it takes one part in this many of the time.
pub const LOCAL_WALK_PAUSE_RATIO: u32 = 100;
/// How long an exit waits for a freeze to take hold, in order to undo it.
pub const LOCAL_THAW_WAIT: Duration = Duration::from_secs(2);

// The cluster

/// The longest wait for etcd. A healthy one answers in milliseconds, and elects a leader in a second or two.
pub const ETCD_CALL: Duration = Duration::from_secs(5);
/// Failures that end within this time are an election in etcd, not an outage.
pub const ETCD_GRACE: Duration = Duration::from_secs(2);
/// The longest pause between tries, so that a node is back before its lease lapses when etcd is.
pub const ETCD_RETRY: Duration = Duration::from_secs(1);
/// SIGTERM waits no longer than this to give the lease back.
pub const ETCD_FAREWELL: Duration = Duration::from_millis(300);
/// Keys in one page of a snapshot: a few hundred KiB of ordinary records.
pub const ETCD_PAGE_KEYS: i64 = 512;
/// Ten times the largest value that etcd takes by default. A page that is larger is asked for in halves.
pub const ETCD_ANSWER_BYTES: i32 = 16 << 20;
/// A leader's, a node's and a batch of letters.
pub const COMMITS_IN_FLIGHT: usize = 3;
/// Leaves three quarters of a lease to find a member that answers.
pub const RENEWALS_PER_LEASE: u32 = 4;
/// Ten minutes is more than most hardware can count, and a failover waits three times as long.
pub const WATCHDOG_TIMEOUT: Duration = Duration::from_secs(600);
/// Leaves three quarters of a watchdog's timeout to a thread that is not scheduled.
pub const FEEDS_PER_TIMEOUT: u32 = 4;
/// How long before the end of the lease a watchdog gets its last feed, so that a late timer still gives it.
pub const WATCHDOG_LAST_FEED: Duration = Duration::from_millis(100);
/// Between two tries of a watchdog that fails. Volumes wait for it.
pub const WATCHDOG_RETRY: Duration = Duration::from_secs(1);
/// Two clocks may differ by one part in this many. Crystals differ by a ten-thousandth, and NTP slews by a 2,000th.
pub const CLOCK_DRIFT_PARTS: u32 = 32;
/// From a watchdog's expiry to the last write of the machine that it resets.
pub const TAKEOVER_MARGIN: Duration = Duration::from_secs(1);
/// SIGTERM and a shutdown wait no longer than this for etcd to record them, and a third of it more for the watchdog.
pub const LEAVE_WAIT: Duration = Duration::from_millis(1500);
/// How long a node's disk may lag behind the history that it has seen. A burst of work then costs it one commit.
pub const HISTORY_STORE_PAUSE: Duration = Duration::from_millis(500);
/// A running node is back this soon after etcd, and says so if etcd has been restored.
pub const RESTORE_NOTICE_WAIT: Duration = Duration::from_secs(3);
/// How long a call stays with one controller while all of them fail. Each change of sender is a write.
pub const SENDER_TURN: Duration = Duration::from_secs(30);
/// How many such changes a call gets, until a node's plugins or problems change or a user retries.
pub const SENDER_TURNS: u32 = 16;
/// How long a controller that has failed is chosen last.
pub const SENDER_MEMORY: Duration = Duration::from_secs(600);
/// A node's own problems that other nodes show. They travel in its presence.
pub const SHARED_PROBLEMS: usize = 16;
/// Between two looks at whether those have changed.
pub const SHARED_PROBLEMS_PAUSE: Duration = Duration::from_secs(1);
/// How far the wording of a problem that lasts may lag on other nodes.
pub const SHARED_REASONS_PAUSE: Duration = Duration::from_secs(60);
/// Between two rounds of the requests that an import or a restore needs, should the leader refuse them.
pub const OWN_REQUESTS_PAUSE: Duration = Duration::from_millis(200);
/// Movable consumers in one node's manifests. Their names must fit one etcd request.
pub const DECLARED_CONSUMERS: usize = 10_000;
/// A key is 64 characters at most, and a password a line; the rest is for white space.
pub const KEY_FILE_BYTES: usize = 1024;
/// Holds a distribution's whole bundle of authorities.
#[cfg(feature = "tls")]
pub const PEM_BYTES: usize = 1 << 20;

// The control API and command line

/// Minutes of a busy appliance's history, in about 150 KiB.
pub const EVENTS: usize = 1024;
/// Streams of events that are open at once, on each socket.
pub const EVENT_READERS: usize = 64;
/// Room for the largest manifest file, and others with it.
pub const REQUEST_BYTES: usize = 2 * FILE_BYTES;
/// gRPC clients take 8 KiB of metadata by default, and a refusal travels there.
pub const REFUSAL_BYTES: usize = 7000;
/// How long an agent that exits waits for answers that are already on their way.
pub const LAST_ANSWERS: Duration = Duration::from_secs(1);
/// Calls that gRPC can hand over at once; more wait in its own queue. Each slot costs memory while idle.
pub const API_SLOTS: usize = 8;
/// Threads for secrets and manifests: one slow sync does not hold up the rest.
pub const API_THREADS: usize = 4;
/// Requests that wait for those threads; above 200 clients at once.
pub const API_JOBS: usize = 256;
/// Records on one page of a list, which the engine stops for.
pub const PAGE_ENTRIES: usize = 100;
/// Records that one page of a filtered list looks at.
pub const PAGE_SCAN: usize = 5000;
/// A page ends early at this size, well below the 4 MiB that gRPC clients take.
pub const PAGE_BYTES: u64 = 1 << 20;
/// Entries in a plugin's own list, which the client holds to drop repeats.
pub const EXTERNAL_ENTRIES: usize = 200_000;
/// Pages in a row with nothing new, before a plugin's list counts as endless.
pub const BARREN_PAGES: usize = 100;
/// Fresh starts of a plugin's list after it has disowned its own token.
pub const LIST_RESTARTS: usize = 3;
/// The default for a change: long enough to format a large disk.
pub const CHANGE_TIMEOUT: Duration = Duration::from_secs(300);
/// The default for reading records, which only waits while etcd is away.
pub const READ_TIMEOUT: Duration = Duration::from_secs(10);
/// A client waits this long in one call, so the agent soon forgets one that was killed.
pub const WAIT_SLICE: Duration = Duration::from_secs(5);
/// The same on a terminal, which shows the step after each.
pub const TERMINAL_SLICE: Duration = Duration::from_millis(250);
/// How long after its timeout a client still listens for the agent's account of the delay.
pub const ANSWER_GRACE: Duration = Duration::from_secs(3);
/// A client whose wait an overloaded agent has turned away asks again after this.
pub const OVERLOAD_PAUSE: Duration = Duration::from_secs(1);
/// How long `shutdown` waits for an agent that has nothing left to do but exit.
pub const EXIT_WAIT: Duration = Duration::from_secs(30);

// The Docker volume driver

/// Docker checks no name, and Podman no length. A name is stored in each of its claims.
pub const DOCKER_NAME_BYTES: usize = 1024;
/// Aliases live in their volume's record. This is one for each node.
pub const ALIASES_PER_VOLUME: usize = NODES;
/// Both engines send under 300 bytes, in five headers.
pub const DOCKER_HEAD_BYTES: usize = 8 << 10;
pub const DOCKER_HEADERS: usize = 32;
/// Holds every table of a volume at CSI's limit.
pub const DOCKER_BODY_BYTES: usize = 64 << 10;
/// Each has a thread.
pub const DOCKER_CONNECTIONS: usize = 256;
/// Creates and mounts at once. The other connections stay free for calls that need no plugin.
pub const DOCKER_SLOW_CALLS: usize = 192;
/// Docker closes its own idle connections after 30 s, so it never finds one closed.
pub const DOCKER_IDLE: Duration = Duration::from_secs(35);
/// For a whole request or reply to pass over a local socket.
pub const DOCKER_TRANSFER: Duration = Duration::from_secs(10);
/// Docker gives a create or mount 120 s, and should hear from us why it is late.
pub const DOCKER_CALL: Duration = Duration::from_secs(100);
/// Unmount and Remove wait this long for work that goes on anyway. Podman gives a call 5 s.
pub const DOCKER_TEARDOWN_WAIT: Duration = Duration::from_secs(3);
/// How soon it is noticed that an engine has stopped waiting.
pub const DOCKER_WAIT_SLICE: Duration = Duration::from_secs(1);
/// Time for a person or a restart policy to repeat a mount that has timed out.
pub const DOCKER_UNDO_AFTER: Duration = Duration::from_secs(60);

// The agent's process

/// Requests in hand at once. Each holds a connection and a gRPC call, some tens of KiB together.
pub const WAITING_CLIENTS: usize = 1024;
/// Further places, for reads and `shutdown` only.
pub const OPERATOR_CLIENTS: usize = 64;
/// Of the places for waiting clients, those that the read-only socket may take.
pub const READ_ONLY_CLIENTS: usize = 128;
/// A request on the read-only socket. The largest that it answers is a filter on labels, or an operation's token.
pub const READ_ONLY_REQUEST_BYTES: usize = 256 << 10;
/// Messages that share one commit. More would delay the answer to the first of them.
pub const TURN_MESSAGES: usize = 256;
/// A socket for each client, and a few descriptors for each call in flight.
pub const OPEN_FILES: u64 = 8192;
/// The agent holds 22 at rest, and needs some more to make one volume.
pub const OWN_OPEN_FILES: u64 = 40;
/// Enough for that, and for a few clients.
pub const LEAST_OPEN_FILES: u64 = 64;
/// The program, the stacks of all the threads that mounts and hooks may have, and a full house of clients.
pub const LEAST_ADDRESS_SPACE: u64 = 128 << 20;
/// For the threads that stay, and for gRPC's own, which would each reserve as much as `ulimit -s` allows.
pub const THREAD_STACK_BYTES: usize = 512 << 10;
/// glibc would make eight for each core, and each keeps what is freed in it.
pub const MALLOC_ARENAS: i32 = 1;
/// The cores that gRPC sizes itself for. It has one completion queue to serve.
pub const GRPC_CORES: u32 = 2;
/// Freed memory goes back to the kernel after this many messages, which probes alone take many minutes to send...
pub const TRIM_AFTER_MESSAGES: usize = 256;
/// ...and then this much quiet.
pub const TRIM_AFTER_QUIET: Duration = Duration::from_millis(500);
/// After this many messages, most code that is ever used has run once.
pub const START_UP_MESSAGES: usize = 256;
/// How long the API is held back for `volumes_dir` to be read.
pub const FIRST_READ_WAIT: Duration = Duration::from_secs(2);
/// From a signal to the exit, at most: time to thaw a volume, and less than any init allows.
pub const STOP_WAIT: Duration = Duration::from_secs(3);
/// Of that, how long a stopping agent waits for the hooks that resume paused consumers.
pub const RESUME_WAIT: Duration = Duration::from_secs(2);
/// How often in a row a snapshot is taken again because its call outlasted the pause of its consumers.
pub const SNAPSHOT_RETAKES: u32 = 3;
/// How long systemd may leave a notification untaken.
pub const NOTIFY_WAIT: Duration = Duration::from_secs(1);
/// Lines that wait for a slow console: those of a thousand volumes that come up at once.
pub const LOG_QUEUE: usize = 4096;
/// Several times the longest message from a plugin.
pub const LOG_LINE_BYTES: usize = 4096;
/// Equal lines are written this often in one [`LOG_WINDOW`], and then only counted.
pub const LOG_REPEATS: u64 = 3;
/// Long enough to span the first, quick retries of a call.
pub const LOG_WINDOW: Duration = Duration::from_secs(60);
/// Different lines that are remembered for counting.
pub const LOG_DISTINCT_LINES: usize = 512;
/// How long an exit waits for stderr.
pub const LOG_FLUSH_WAIT: Duration = Duration::from_millis(500);

// The engine

/// Reasons for dropped work that are kept for clients who wait in slices.
pub const NOTICES: usize = 1024;
/// Names or reasons that one message lists before it says how many more there are.
pub const NAMED_IN_MESSAGE: usize = 8;
/// Problems that `status` lists; one dead plugin can leave every volume with one.
pub const PROBLEMS: usize = 200;
/// A plugin that is not ready is asked this often, so that work starts within a second of its return.
pub const HANDSHAKE_PAUSE_CAP: Duration = Duration::from_secs(1);
/// A snapshot can take hours to become ready; it is noticed within this time.
pub const SNAPSHOT_POLL_CAP: Duration = Duration::from_secs(30);
/// A busy `umount` costs nothing to repeat, and the next consumer may be waiting for it.
pub const UNBIND_PAUSE_CAP: Duration = Duration::from_secs(5);
/// How soon the end of an `exec` command is noticed if `berth exec` itself was killed.
pub const PROCESS_CHECK_PAUSE: Duration = Duration::from_millis(500);
/// The same while it still waits in line, where it holds nothing.
pub const QUEUED_PROCESS_CHECK_PAUSE: Duration = Duration::from_secs(2);
/// Failed commits in a row after which a shutdown stops waiting for the state disk. They take about a second.
pub const COMMITS_BEFORE_SHUTDOWN: u32 = 4;
/// How soon work goes on once a full state disk has room again.
pub const COMMIT_PAUSE_CAP: Duration = Duration::from_secs(2);
/// etcd takes 128 operations in a transaction unless it is told otherwise.
pub const TRANSACTION_WRITES: usize = 100;
/// etcd takes 1.5 MiB in a request unless it is told otherwise.
pub const TRANSACTION_BYTES: usize = 1 << 20;
/// A node's letters that are in etcd at once: half a transaction, so that its reports still get through.
pub const FORWARDED_IN_FLIGHT: usize = TRANSACTION_WRITES / 2;
/// A write that the watch has not shown after this long is taken to be in doubt.
pub const WATCH_TIMEOUT: Duration = Duration::from_secs(15);
/// A failed fence command is run again at least this often, since a failover waits for it.
pub const FENCE_PAUSE_CAP: Duration = Duration::from_secs(30);
/// How soon a node writes to etcd again after a failure.
pub const ETCD_PAUSE_CAP: Duration = Duration::from_secs(1);
