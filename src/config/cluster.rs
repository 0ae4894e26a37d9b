//! The `[cluster]` table.

use std::net::{IpAddr, Ipv6Addr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::fields::Fields;
use super::paths::{path_from, path_in};
use super::syntax::{FileError, Node};
use crate::limits;
use crate::model::is_unprintable;

const KEYS: &[&str] = &[
    "etcd",
    "prefix",
    "node_timeout",
    "fence_command",
    "secret_key_file",
    "insecure",
    "ca_file",
    "cert_file",
    "key_file",
    "user",
    "password_file",
    "watchdog",
    "watchdog_timeout",
    "restart_grace",
    "rejoin",
    "import_volumes",
];

const NODE_TIMEOUT: Duration = Duration::from_secs(10);
const WATCHDOG_TIMEOUT: Duration = Duration::from_secs(10);
const RESTART_GRACE: Duration = Duration::from_secs(60);
const ETCD_PORT: u16 = 2379;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClusterConfig {
    /// Each `host:port`, with an IPv6 address in brackets. Never empty.
    pub etcd: Vec<String>,
    /// Starts every key. It ends in `/`, so that `/a/` does not cover the keys of `/ab/`.
    pub prefix: String,
    pub node_timeout: Duration,
    /// Empty if there is none.
    pub fence_command: Vec<String>,
    pub secret_key_file: Option<PathBuf>,
    pub tls: Option<TlsConfig>,
    pub login: Option<LoginConfig>,
    pub watchdog: Option<WatchdogConfig>,
    pub restart_grace: Duration,
    pub rejoin: bool,
    pub import_volumes: bool,
}

/// A user of etcd's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LoginConfig {
    pub user: String,
    pub password_file: PathBuf,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WatchdogConfig {
    /// A device, or a multiplexer's socket.
    pub path: PathBuf,
    /// In whole seconds.
    pub timeout: Duration,
}

/// PEM files for mutual TLS.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TlsConfig {
    pub ca_file: PathBuf,
    pub cert_file: PathBuf,
    pub key_file: PathBuf,
}

pub fn cluster(table: &Node, base: &Path) -> Result<ClusterConfig, FileError> {
    if !cfg!(feature = "cluster") {
        return Err(table.fault("this berth was built without the `cluster` feature; remove the table or rebuild"));
    }
    let fields = table.fields(KEYS)?;
    let file = |key| path_in(fields.get(key), base);
    let tls = match (file("ca_file")?, file("cert_file")?, file("key_file")?) {
        (Some(ca_file), Some(cert_file), Some(key_file)) => Some(TlsConfig { ca_file, cert_file, key_file }),
        (None, None, None) => None,
        _ => return Err(table.fault("mutual TLS needs all of ca_file, cert_file and key_file")),
    };
    let members =
        fields.get("etcd").ok_or_else(|| table.fault("needs etcd = [\"http://127.0.0.1:2379\"] or the like"))?;
    Ok(ClusterConfig {
        etcd: endpoints(members, tls.is_some(), fields.flag("insecure", false)?)?,
        prefix: fields.get("prefix").map_or(Ok("/berth/".into()), prefix)?,
        node_timeout: fields.duration("node_timeout", limits::SHORTEST_NODE_TIMEOUT, NODE_TIMEOUT)?,
        fence_command: fence_command(fields, base)?,
        secret_key_file: file("secret_key_file")?,
        tls,
        login: login(table, fields, base)?,
        watchdog: watchdog(fields, base)?,
        restart_grace: fields.duration("restart_grace", Duration::ZERO, RESTART_GRACE)?,
        rejoin: fields.flag("rejoin", false)?,
        import_volumes: fields.flag("import_volumes", false)?,
    })
}

fn login(table: &Node, fields: Fields, base: &Path) -> Result<Option<LoginConfig>, FileError> {
    match (fields.get("user"), path_in(fields.get("password_file"), base)?) {
        (Some(node), Some(password_file)) => {
            let user = node.text()?.trim();
            if user.is_empty() || user.len() > limits::CSI_STRING_BYTES || user.contains(is_unprintable) {
                return Err(node.fault(&format!("write 1 to {} bytes of text", limits::CSI_STRING_BYTES)));
            }
            Ok(Some(LoginConfig { user: user.into(), password_file }))
        }
        (None, None) => Ok(None),
        _ => Err(table.fault("logging in to etcd needs both user and password_file")),
    }
}

/// Other nodes work out their wait from this timeout, so it must be one that a device can keep exactly.
fn watchdog(fields: Fields, base: &Path) -> Result<Option<WatchdogConfig>, FileError> {
    let path = path_in(fields.get("watchdog"), base)?;
    let Some(node) = fields.get("watchdog_timeout") else {
        return Ok(path.map(|path| WatchdogConfig { path, timeout: WATCHDOG_TIMEOUT }));
    };
    let path = path.ok_or_else(|| node.fault("has no effect without watchdog = \"/dev/watchdog\" or the like"))?;
    let timeout = node.duration(Duration::from_secs(1))?;
    if timeout.subsec_nanos() != 0 || timeout > limits::WATCHDOG_TIMEOUT {
        let most = limits::WATCHDOG_TIMEOUT.as_secs();
        return Err(node.fault(&format!("a watchdog counts whole seconds; write 1s to {most}s")));
    }
    Ok(Some(WatchdogConfig { path, timeout }))
}

fn endpoints(members: &Node, has_certificates: bool, insecure: bool) -> Result<Vec<String>, FileError> {
    let texts = members.texts()?;
    let urls: Vec<_> = texts.iter().flat_map(|text| text.split(',')).collect();
    if !(1..=limits::ETCD_ENDPOINTS).contains(&urls.len()) {
        return Err(members.fault(&format!("give 1 to {} addresses", limits::ETCD_ENDPOINTS)));
    }
    let check = |(number, url): (usize, &str)| {
        // The address is not quoted, since it may have a password in it.
        let fault = |cause: &str| members.fault(&format!("address {number} {cause}"));
        let url = url.trim().trim_end_matches('/').to_ascii_lowercase();
        let (encrypted, authority) = match url.split_once("://") {
            Some(("https", authority)) => (true, authority),
            Some(("http", authority)) => (false, authority),
            Some(_) => return Err(fault("starts with neither http:// nor https://")),
            None => (has_certificates, url.as_str()),
        };
        let (host, port) = host_and_port(authority).ok_or_else(|| fault("is not of the form http://HOST:PORT"))?;
        match (encrypted, has_certificates) {
            (true, _) if !cfg!(feature = "tls") => {
                Err(fault("needs TLS; this berth was built without the `tls` feature"))
            }
            (true, false) => Err(fault("is https://, which needs ca_file, cert_file and key_file")),
            (false, true) => Err(fault("is http:// although certificates are given; write https://")),
            (false, false) if !insecure && !is_loopback(host) => Err(fault(
                "is plain HTTP to another machine, which anyone on the network can read and forge; \
                 use https://, or set insecure = true",
            )),
            _ => Ok(format!("{host}:{port}")),
        }
    };
    (1..).zip(urls).map(check).collect()
}

fn host_and_port(authority: &str) -> Option<(&str, u16)> {
    let (host, port) = match authority.rsplit_once(':') {
        Some((host, port)) if !authority.ends_with(']') => (host, port.parse().ok().filter(|port| *port != 0)?),
        _ => (authority, ETCD_PORT),
    };
    let valid = match host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
        Some(address) => address.parse::<Ipv6Addr>().is_ok(),
        None => {
            (1..=limits::HOST_NAME_BYTES).contains(&host.len())
                && host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte))
        }
    };
    valid.then_some((host, port))
}

fn is_loopback(host: &str) -> bool {
    host == "localhost" || host.trim_matches(['[', ']']).parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

fn prefix(node: &Node) -> Result<String, FileError> {
    let text = node.text()?.trim().trim_end_matches('/');
    if text.is_empty() || text.len() > limits::CSI_STRING_BYTES || text.contains(is_unprintable) {
        return Err(node.fault(&format!("write 1 to {} bytes of text, as in \"/berth/\"", limits::CSI_STRING_BYTES)));
    }
    Ok(format!("{text}/"))
}

fn fence_command(fields: Fields, base: &Path) -> Result<Vec<String>, FileError> {
    let Some(node) = fields.get("fence_command") else { return Ok(Vec::new()) };
    let mut words = node.texts()?;
    if node.text().is_ok_and(|text| text.trim().contains(' ')) || words.iter().any(|word| word.contains('\0')) {
        return Err(node.fault("no shell reads this; write a list of the program and each of its arguments"));
    }
    if let Some(program) = words.first_mut() {
        let start = if program.contains('/') { base } else { Path::new("") };
        *program = path_from(node, program, start)?.to_string_lossy().into();
    }
    Ok(words)
}
