//! The channels to one plugin, which are good for as long as the process that answered the handshake.

use std::fmt::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use grpcio::ConnectivityState::GRPC_CHANNEL_READY;
use grpcio::{CallOption, Channel, ChannelBuilder, Client, Environment};

use super::CallMetrics;
use super::fault::{CallError, Tried};
use crate::host::Sink;
use crate::limits;
use crate::model::{Code, Op, PluginConfig, PluginInfo, PluginName, WorkEvent};

/// gRPC wants a deadline for every wait.
const FOREVER: Duration = Duration::from_secs(100 * 365 * 86_400);

/// What each call to one plugin needs.
pub struct Caller {
    pub config: PluginConfig,
    pub env: Arc<Environment>,
    pub metrics: Arc<CallMetrics>,
}

impl Caller {
    /// Makes one call with its deadline, and counts it.
    pub fn send<R>(&self, op: Op, stub: impl FnOnce(CallOption) -> grpcio::Result<R>) -> Tried<R> {
        let started = Instant::now();
        let reply = stub(CallOption::default().timeout(self.timeout(op)));
        self.count(op, reply.as_ref().err(), started);
        Ok(reply?)
    }

    fn count(&self, op: Op, error: Option<&grpcio::Error>, started: Instant) {
        self.metrics.record(&self.config.name, op, error.map_or(Code::Ok, super::fault::code), started.elapsed());
    }

    fn timeout(&self, op: Op) -> Duration {
        if op.is_question() { self.config.timeout.min(limits::QUESTION_TIMEOUT) } else { self.config.timeout }
    }

    /// A channel that shares nothing with an earlier one, and connects on its first call.
    pub fn open(&self, socket: &Path) -> Tried<Channel> {
        // A plugin that is yet to start is asked again and again; this spares gRPC the work.
        if let Err(error) = socket.metadata() {
            return Err(cannot_connect(socket, &error.to_string()));
        }
        let builder = ChannelBuilder::new(self.env.clone())
            .default_authority("localhost")
            .use_local_subchannel_pool(true)
            .enable_retry(false)
            .enable_http_proxy(false)
            .http2_bdp_probe(false)
            .max_receive_message_len(limits::REPLY_BYTES as i32)
            .raw_cfg_int(c"grpc.max_metadata_size".into(), limits::REPLY_METADATA_BYTES as i32)
            .raw_cfg_int(c"grpc.enable_channelz".into(), 0);
        Ok(builder.connect(&address(socket)))
    }
}

pub fn cannot_connect(socket: &Path, why: &str) -> CallError {
    CallError::disconnected(format!("cannot connect to {}: {why}; is the plugin running?", socket.display()))
}

pub fn is_ready(channel: &Channel) -> bool {
    channel.check_connectivity_state(false) == GRPC_CHANNEL_READY
}

/// gRPC reads an address as a URL, in which `?`, `#` and `%` would not stand for themselves.
fn address(socket: &Path) -> String {
    let mut address = String::from("unix:");
    for &byte in socket.components().collect::<std::path::PathBuf>().as_os_str().as_bytes() {
        if byte.is_ascii_alphanumeric() || b"/-._".contains(&byte) {
            address.push(byte.into());
        } else {
            let _ = write!(address, "%{byte:02X}");
        }
    }
    address
}

/// The outcome of a whole handshake.
pub struct Connection {
    pub plugin_info: Arc<PluginInfo>,
    /// One for each socket: the controller's first, the node's last.
    channels: Vec<Channel>,
    /// Set once it has closed or been given up. gRPC would connect again, perhaps to a plugin that has changed.
    over: Arc<AtomicBool>,
}

impl Connection {
    pub fn new(plugin_info: PluginInfo, channels: Vec<Channel>) -> Self {
        Self { plugin_info: Arc::new(plugin_info), channels, over: Arc::default() }
    }

    /// The channels, if all are still as the handshake left them.
    pub fn channels(&self) -> Tried<&[Channel]> {
        if self.over.load(Ordering::Relaxed) || !self.channels.iter().all(is_ready) {
            return Err(closed());
        }
        Ok(&self.channels)
    }

    pub fn controller(&self) -> Tried<Channel> {
        self.serving(self.channels()?.first().filter(|_| self.plugin_info.controller.is_some()), "controller")
    }

    pub fn node(&self) -> Tried<Channel> {
        self.serving(self.channels()?.last().filter(|_| self.plugin_info.node.is_some()), "node")
    }

    fn serving(&self, channel: Option<&Channel>, service: &str) -> Tried<Channel> {
        let absent = || format!("the plugin has no {service} service on this node; check its sockets in the config");
        channel.cloned().ok_or_else(|| CallError::local(Code::FailedPrecondition, absent()))
    }

    /// Tells `sink` when the plugin closes a channel. The wait is on gRPC's own thread, and costs nothing.
    pub fn watch(&self, plugin: &PluginName, sink: &Sink) {
        for channel in &self.channels {
            let changed = channel.wait_for_state_change(GRPC_CHANNEL_READY, FOREVER);
            let (over, plugin, sink) = (self.over.clone(), plugin.clone(), sink.clone());
            Client::new(channel.clone()).spawn(async move {
                if changed.await && !over.swap(true, Ordering::Relaxed) {
                    sink(WorkEvent::Disconnected(plugin));
                }
            });
        }
    }

    /// Calls in flight go on, but no new one starts, and its end is no news.
    pub fn give_up(&self) {
        self.over.store(true, Ordering::Relaxed);
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.give_up();
    }
}

pub fn closed() -> CallError {
    CallError::disconnected("the connection to the plugin has closed; berth connects again by itself".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_stays_a_path() {
        assert_eq!(address(Path::new("//run/a b#1%?.sock")), "unix:/run/a%20b%231%25%3F.sock");
    }
}
