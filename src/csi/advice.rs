//! What to do about those failures of a plugin whose own words do not say.

use crate::limits::MESSAGE_BYTES;
use crate::model::{
    Cause, Code, Failure, GROUP_SNAPSHOT_METADATA, Op, PluginConfig, PluginName, SNAPSHOT_METADATA, VOLUME_METADATA,
    clip, format_duration,
};

/// What Kubernetes' client libraries say, in lower case, when they find no cluster.
const NO_KUBERNETES: &[&str] = &[
    "kubernetes_service_host",
    "kubernetes_master",
    "in-cluster config",
    "inclusterconfig",
    "kubeconfig",
    "kubernetes.io/serviceaccount",
    "kubernetes.default.svc",
];

pub fn with_advice(mut failure: Failure, plugin: &PluginConfig) -> Failure {
    if let Some(advice) = advice(&failure, plugin) {
        // A long stack trace must not push it out.
        failure.message = format!("{}; {advice}", clip(&failure.message, MESSAGE_BYTES - advice.len() - 2));
    }
    failure
}

fn advice(failure: &Failure, plugin: &PluginConfig) -> Option<String> {
    if failure.cause != Cause::Status {
        return None;
    }
    let message = failure.message.to_ascii_lowercase();
    if NO_KUBERNETES.iter().any(|words| message.contains(words)) {
        return Some(
            "the plugin needs the Kubernetes API for this; turn that feature of it off, or use another".into(),
        );
    }
    if plugin.extra_create_metadata && refuses_metadata(failure.op, &message) {
        return Some(format!(
            "if it refuses the names that berth adds, take `extra_create_metadata` out of [plugins.{}] and reload; \
             a template in a parameter is filled in without it",
            plugin.name
        ));
    }
    (failure.code == Code::DeadlineExceeded && !failure.op.is_question()).then(|| {
        let table =
            if plugin.name == PluginName::local() { "local".into() } else { format!("plugins.{}", plugin.name) };
        let timeout = format_duration(plugin.timeout);
        format!("if it needs more than {timeout}, raise `timeout` under [{table}] in the config and reload")
    })
}

/// csi-driver-nfs takes them for a volume, and not for a snapshot.
fn refuses_metadata(op: Op, message: &str) -> bool {
    match op {
        Op::CreateVolume => VOLUME_METADATA.are_named_in(message),
        Op::CreateSnapshot => SNAPSHOT_METADATA.are_named_in(message),
        Op::CreateGroupSnapshot => GROUP_SNAPSHOT_METADATA.are_named_in(message),
        _ => false,
    }
}
