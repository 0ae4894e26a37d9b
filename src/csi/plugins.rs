//! A queue and threads for each plugin, so that one which hangs holds up no other.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use grpcio::Environment;
use log::debug;
use parking_lot::Mutex;

use super::connection::{Caller, Connection, closed};
use super::scrub::Scrubber;
use super::{CallMetrics, calls, handshake};
use crate::host::{Pool, Secrets, Sink};
use crate::limits;
use crate::model::{Cause, Code, Failure, Op, Outcome, PluginConfig, PluginName, Reply, Task, Work, WorkEvent};

/// Carries out handshakes, probes and calls.
pub struct Plugins {
    env: Arc<Environment>,
    secrets: Arc<Secrets>,
    metrics: Arc<CallMetrics>,
    sink: Sink,
    configured: BTreeMap<PluginName, (Arc<Plugin>, Pool)>,
}

impl Plugins {
    pub fn new(env: Arc<Environment>, secrets: Arc<Secrets>, metrics: Arc<CallMetrics>, sink: Sink) -> Self {
        Self { env, secrets, metrics, sink, configured: BTreeMap::new() }
    }

    /// A plugin whose settings have changed starts again with no connection. Tasks that it was given still finish.
    pub fn configure(&mut self, configs: &[PluginConfig]) {
        self.configured.retain(|_, (plugin, _)| {
            let kept = configs.contains(&plugin.caller.config);
            if !kept {
                plugin.disconnect();
            }
            kept
        });
        for config in configs {
            self.configured.entry(config.name.clone()).or_insert_with(|| {
                let plugin = Plugin {
                    caller: Caller { config: config.clone(), env: self.env.clone(), metrics: self.metrics.clone() },
                    secrets: self.secrets.clone(),
                    sink: self.sink.clone(),
                    connection: Mutex::default(),
                };
                // The node has at most `max_calls` calls out, its looks, and one probe or handshake, so none waits
                // for a thread.
                let threads = config.max_calls + limits::LOOKS_OUT + 1;
                (Arc::new(plugin), Pool::with_resident(&format!("csi-{}", config.name), threads))
            });
        }
    }

    /// Never blocks. The sink gets one `Finished` for the task.
    pub fn submit(&self, Task { id, work }: Task) {
        let (name, op) = match &work {
            Work::Handshake(name) | Work::Probe(name) => (Some(name), Op::Probe),
            Work::Call(call) => (Some(&call.plugin), call.call.op()),
            Work::Host(_) | Work::Hook(_) | Work::Fence(_) => (None, Op::Probe),
        };
        let Some((plugin, pool)) = name.and_then(|name| self.configured.get(name)) else {
            let failure = Failure::new(op, Code::Unavailable, Cause::Disconnected, "the plugin is not in the config");
            return (self.sink)(WorkEvent::Finished { task: id, outcome: Err(failure) });
        };
        let plugin = plugin.clone();
        pool.submit(id, op, &self.sink, Box::new(move || plugin.perform(op, &work)));
    }
}

struct Plugin {
    caller: Caller,
    secrets: Arc<Secrets>,
    sink: Sink,
    connection: Mutex<Option<Arc<Connection>>>,
}

impl Plugin {
    fn perform(&self, op: Op, work: &Work) -> Outcome {
        let (name, started) = (&self.caller.config.name, Instant::now());
        let (step, outcome) = match work {
            Work::Handshake(_) => ("handshake", self.handshake()),
            Work::Call(call) => {
                (op.as_str(), self.connection(op).and_then(|to| calls::perform(&self.caller, &to, &self.secrets, call)))
            }
            _ => {
                let probed = self.connection(op).and_then(|to| handshake::probe(&self.caller, &to));
                (op.as_str(), probed.map(|()| Reply::Done))
            }
        };
        match &outcome {
            Ok(_) => debug!("plugin {name}: {step} took {:.1?}", started.elapsed()),
            Err(failure) => debug!("plugin {name}: after {:.1?}, {failure}", started.elapsed()),
        }
        outcome
    }

    fn handshake(&self) -> Outcome {
        self.disconnect();
        let connection = Arc::new(handshake::handshake(&self.caller)?);
        *self.connection.lock() = Some(connection.clone());
        connection.watch(&self.caller.config.name, &self.sink);
        Ok(Reply::PluginInfo(connection.plugin_info.clone()))
    }

    fn connection(&self, op: Op) -> Result<Arc<Connection>, Failure> {
        self.connection.lock().clone().ok_or_else(|| closed().into_failure(op, &Scrubber::current()))
    }

    fn disconnect(&self) {
        let old = self.connection.lock().take();
        old.inspect(|connection| connection.give_up());
    }
}
