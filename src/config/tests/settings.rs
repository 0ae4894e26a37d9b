//! The agent's config.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::{assert_refused, savings};
use crate::config::Config;
use crate::config::paths::Defaults;
use crate::config::settings::parse;

const EXAMPLE: &str = include_str!("../../../examples/berth.toml");

fn read(text: impl AsRef<[u8]>) -> Result<Config, String> {
    let file = Some("/firmware/etc/berth.toml".into());
    parse(file, text.as_ref(), &Defaults::system()).map_err(|fault| fault.in_file("berth.toml").0)
}

#[test]
fn no_file_gives_the_built_in_plugin_and_the_usual_directories() {
    let config = read("").unwrap();
    assert_eq!(config.socket(), Path::new("/run/berth/berth.sock"));
    assert_eq!(config.secrets_dir, Path::new("/var/lib/berth/secrets"));
    assert_eq!(config.local.unwrap().dir, Path::new("/var/lib/berth-data"));
    let [local] = &config.plugins[..] else { panic!("{:?}", config.plugins) };
    assert!(local.node_local && local.name.as_str() == "local");
    assert_eq!(local.node_socket, Some("/run/berth/local.sock".into()));
    assert!(read("local.enabled = false").unwrap().plugins.is_empty());
}

#[test]
fn the_example_is_the_default_however_it_is_saved() {
    for bytes in savings(EXAMPLE) {
        assert_eq!(read(bytes), read(""));
    }
}

#[test]
#[cfg(feature = "cluster")]
fn the_settings_that_the_example_comments_out_are_the_defaults_or_its_examples() {
    let lines = EXAMPLE.lines().filter(|line| !line.starts_with("# "));
    let all: Vec<_> = lines.map(|line| line.trim_start_matches('#')).collect();
    let examples = r#"
        node = "nas-01"
        name_prefix = "SN4711-"
        plugins.san = { socket = "/run/csi/san.sock", mount_dir = "/srv/san-root/data", plugin_mount_dir = "/data" }
        api = { read_only_socket = "/run/berth-status.sock", read_only_group = 998 }
        cluster.etcd = "127.0.0.1"
        cluster.fence_command = "/usr/lib/nas/power-off"
        cluster.watchdog = "/dev/watchdog"
        cluster.user = "berth"
        cluster.password_file = "/etc/berth/etcd-password"
        cluster.secret_key_file = "/var/lib/berth/cluster.key"
    "#;
    assert_eq!(read(all.join("\n")).unwrap(), read(examples).unwrap());
}

#[test]
fn health_and_api_settings_that_cannot_work_are_refused_by_name() {
    for (text, part) in [
        ("health.full_percent = 0", "full_percent"),
        ("health.full_percent = 101", "full_percent"),
        ("health.interval = \"0s\"", "interval"),
        ("api.read_only_group = 998", "needs read_only_socket"),
        ("api = { read_only_socket = \"/run/s\", read_only_group = \"web\" }", "getent group"),
        ("api.read_only_socket = \"/run/berth/berth.sock\"", "another socket"),
    ] {
        let error = read(text).unwrap_err();
        assert!(error.contains(part), "{text}: {error}");
    }
}

#[test]
fn a_user_gets_the_xdg_directories() {
    let with = |variables: &[(&str, &str)]| {
        let found = Defaults::xdg(&|name| variables.iter().find(|pair| pair.0 == name).map(|pair| pair.1.into()));
        [found.config, found.state, found.run]
    };
    let paths = |paths: [&str; 3]| paths.map(PathBuf::from);
    assert_eq!(
        with(&[("HOME", "/h"), ("XDG_STATE_HOME", "relative")]),
        paths(["/h/.config/berth", "/h/.local/state/berth", "/h/.local/state/berth-run"])
    );
    assert_eq!(
        with(&[("XDG_STATE_HOME", "/s"), ("XDG_RUNTIME_DIR", "/r")]),
        paths(["/etc/berth", "/s/berth", "/r/berth"])
    );
}

#[test]
fn paths_start_at_the_file_and_lose_their_symbolic_links() {
    let dir = tempfile::tempdir().unwrap();
    let real = dir.path().canonicalize().unwrap();
    std::os::unix::fs::symlink(&real, real.join("link")).unwrap();
    let config = read(format!("state_dir = './state/'\nrun_dir = '{}/link/absent/../run'", real.display())).unwrap();
    assert_eq!(config.local.unwrap().dir, Path::new("/firmware/etc/state-data"));
    assert_eq!(config.plugins[0].mount_dir, real.join("run/plugins/local"));
}

#[test]
fn a_plugin_has_one_socket_or_two() {
    let text = "local.enabled = 'False'\nplugins.a.socket = 'UNIX:///a.sock'\n\
                plugins.b = { node_socket = 'unix:/b.sock', timeout = '300 MS', max_calls = '1' }";
    let [a, b] = &read(text).unwrap().plugins[..] else { panic!() };
    assert_eq!((&a.controller_socket, &a.node_socket), (&Some("/a.sock".into()), &Some("/a.sock".into())));
    assert_eq!((&b.controller_socket, &b.node_socket), (&None, &Some("/b.sock".into())));
    assert_eq!((b.timeout, b.max_calls), (Duration::from_millis(300), 1));
}

#[test]
fn mistakes_are_named_with_their_line() {
    let long = "x".repeat(100);
    for (text, cause) in [
        ("stat_dir = '/s'", "stat_dir: unknown key; did you mean state_dir?"),
        ("local.Max-Calls = 1", "did you mean max_calls?"),
        ("password = 'hunter2", "not valid TOML"),
        ("node = “nas”", "curly quotes"),
        ("node = 'a b'", "not a valid name"),
        ("name_prefix = ''", "leave the key out"),
        ("state_dir = ''", "empty"),
        ("state_dir = '~/state'", "not expanded"),
        ("state_dir = '/run/berth/state'", "is inside run_dir"),
        ("run_dir = '/var/lib/x/../berth'", "is inside"),
        ("local.dir = '/var/lib/berth/data'", "is inside state_dir"),
        ("hooks_dir = '/run/berth/mounts/x'", "is inside"),
        (&format!("run_dir = '/{long}'"), "Linux allows 107"),
        (&format!("plugins.a.socket = '/run/csi/{long}'"), "Linux allows 107"),
        ("hook_timeout = 30", "a number and a unit"),
        ("local.timeout = '0s'", "at least"),
        ("local.max_calls = 0", "from 1 to"),
        ("local.enabled = 'maybe'", "true or false"),
        ("plugins.socket = '/a'", "a table of its own"),
        ("plugins.a = {}", "needs socket"),
        ("plugins.local.socket = '/a'", "built-in"),
        ("plugins.a.socket = 'tcp://host:1'", "unix sockets only"),
        ("plugins.a.socket = 'unix://run/a.sock'", "three slashes"),
        ("plugins.a = { socket = '/a', node_socket = '/b' }", "serves both"),
        ("plugins.a = { socket = '/a', mount_dir = '/var/lib' }", "is inside the mount_dir of a"),
        ("plugins.a = { socket = '/a', plugin_mount_dir = 'data' }", "absolute"),
    ] {
        assert_refused(read(format!("# first\r\n{text}\n")), "berth.toml:2: ", cause);
    }
    assert_refused(read(b"\n# caf\xe9"), "berth.toml:2: ", "UTF-8");
    assert_refused(read("```toml\n```"), "berth.toml:1: ", "Markdown");
    assert_refused(read([0; 64]), "berth.toml:1: ", "damaged");
}

#[test]
#[cfg(feature = "cluster")]
fn etcd_is_reached_in_the_clear_only_on_loopback_or_by_choice() {
    let cluster = |keys: &str| read(format!("[cluster]\n{keys}")).map(|config| config.cluster.unwrap());
    let near = cluster("etcd = ['HTTP://LocalHost:1/', 'http://[::1]', '127.0.0.2:3']\nprefix = '/a'").unwrap();
    assert_eq!((near.etcd.join(" "), near.prefix), ("localhost:1 [::1]:2379 127.0.0.2:3".into(), "/a/".into()));
    assert!(cluster("etcd = ['http://etcd.example']\ninsecure = true").is_ok());
    for (keys, cause) in [
        ("etcd = ['http://127.0.0.1.example']", "insecure = true"),
        ("etcd = ['http://root:hunter2@localhost:1']", "http://HOST:PORT"),
        ("etcd = ['localhost:65536']", "http://HOST:PORT"),
        ("etcd = []", "give 1 to"),
        ("etcd = ['https://localhost']", if cfg!(feature = "tls") { "ca_file" } else { "`tls` feature" }),
        ("etcd = ['http://localhost']\nca_file = 'a'\ncert_file = 'b'\nkey_file = 'c'", "write https://"),
        ("fence_command = 'ipmi -P hunter2'\netcd = 'localhost'", "write a list"),
        ("watchdog_timeout = '5s'\netcd = 'localhost'", "without watchdog"),
        ("watchdog_timeout = '0s'\nwatchdog = 'mux'\netcd = 'localhost'", "at least 1s"),
        ("watchdog_timeout = '2.5s'\nwatchdog = 'mux'\netcd = 'localhost'", "whole seconds"),
        ("watchdog_timeout = '1h'\nwatchdog = 'mux'\netcd = 'localhost'", "to 600s"),
    ] {
        assert_refused(cluster(keys), "berth.toml:2: ", cause);
    }
}

#[test]
#[cfg(not(feature = "cluster"))]
fn a_build_without_clusters_says_so() {
    assert_refused(read("[cluster]\netcd = 'localhost'"), "berth.toml:1: ", "`cluster` feature");
}
