//! What the looks have found, and what cures it.

use crate::limits;
use crate::model::{
    Claim, Concern, ConsumerFailure, Full, NodeName, Op, PluginConfig, PoolConcern, Problem, Volume, VolumeName,
    format_duration,
};

display!(Full {
    Self { unit, percent, .. } => ("{percent}% of its {unit} are used"),
});

display!(Concern {
    Self::Abnormal(message) if message.is_empty() => ("its plugin says that it is abnormal, and not why"),
    Self::Abnormal(message) => ("abnormal: {message}"),
    Self::LookFailed(why) => ("its health is unknown: {why}"),
    Self::LookHangs(op) => ("its health is unknown: {op} does not return"),
    Self::StepHangs(op) => ("its {op} has not returned within {}", format_duration(limits::HUNG_STEP)),
    Self::Full(full) => ("{full}"),
    Self::NodeIdChanged => ("it is attached under an id that its plugin no longer gives the node"),
});

display!(PoolConcern {
    Self::Full(full) => ("{full}"),
    Self::Broken(why) => ("its data directory cannot be used: {why}"),
    Self::Exhausted => ("it has no space left"),
    Self::LookFailed(why) => ("its free space is unknown: {why}"),
    Self::LookHangs(Op::CheckMount) => ("its disk does not answer"),
    Self::LookHangs(op) => ("its free space is unknown: {op} does not return"),
});

pub fn of_volume(volume: &Volume, on: Option<&NodeName>, concern: &Concern) -> Problem {
    let (name, plugin) = (&volume.name, &volume.spec.plugin);
    let remount = format!("`berth volume remount {name}`");
    let refusal = volume
        .growth_step
        .as_ref()
        .and_then(|step| step.refusal.as_ref())
        .filter(|_| matches!(concern, Concern::Full(_)));
    let advice = match concern {
        Concern::Abnormal(_) => format!("mend that; if it stays, {remount} takes the volume down and up again"),
        Concern::LookFailed(_) => {
            format!("see the log of plugin {plugin}; {remount} takes the volume down and up again")
        }
        Concern::LookHangs(_) => format!("see that plugin {plugin} and its storage answer; if it stays, {remount}"),
        Concern::StepHangs(_) => "bring back the disk or server behind it, which `dmesg` names; or `reboot`".to_owned(),
        Concern::Full(_) if refusal.is_some() => format!("remove files, or mend that and `berth volume retry {name}`"),
        Concern::Full(_) if volume.spec.auto_grow > 0 && volume.size() >= volume.spec.auto_grow => {
            format!("remove files, or let it grow further with `berth volume update {name} --auto-grow MAX`")
        }
        Concern::Full(_) => format!("remove files, or `berth volume expand {name} --size SIZE`"),
        Concern::NodeIdChanged => format!("{remount} detaches it under the old id, and attaches it under the new one"),
    };
    let place = on.map(|node| format!(" (on node {node})")).unwrap_or_default();
    let refusal = refusal.map(|why| format!(", and it cannot grow: {why}")).unwrap_or_default();
    Problem::new(format!("volume {name}"), format!("{concern}{refusal}{place}"), advice)
}

pub fn of_pool(config: &PluginConfig, concern: &PoolConcern) -> Problem {
    let name = &config.name;
    let advice = match (concern, &config.local_dir) {
        (PoolConcern::Full(_) | PoolConcern::Exhausted, Some(dir)) => format!(
            "free space on the disk of {}, with `berth snapshot rm` or `berth volume rm`; `berth plugin inspect {name}` \
             shows what holds it",
            dir.display()
        ),
        (PoolConcern::Full(_) | PoolConcern::Exhausted, None) => {
            "add to its storage, or free some with `berth snapshot rm` or `berth volume rm`".to_owned()
        }
        (PoolConcern::Broken(_), Some(dir)) => format!(
            "if the disk of {} has come back as another device, `umount -l` the old one, mount the new one, and \
             `berth volume remount` each failed volume; otherwise `reboot` once it is sound",
            dir.display()
        ),
        _ => format!("see that its storage answers; `berth plugin capacity {name}` asks again"),
    };
    Problem::new(format!("plugin {name}"), concern.to_string(), advice)
}

pub fn of_consumer(volume: &VolumeName, claim: &Claim, failure: &ConsumerFailure) -> Problem {
    let (reason, advice) = match failure {
        ConsumerFailure::CheckFails(why) => (
            format!("its check hook on {} keeps failing: {why}", claim.node),
            format!("mend the service; `berth volume remount {volume}` stops and starts it"),
        ),
        ConsumerFailure::AwaitsMove(why) if !claim.moves_spent => (
            format!("it fails on {}, and is being moved: {why}", claim.node),
            "mend the cause; it must let go before it starts elsewhere".to_owned(),
        ),
        ConsumerFailure::NotRepaired(why) | ConsumerFailure::AwaitsMove(why) => (
            format!(
                "it has had {} repairs within {}, and stays failed on {}: {why}",
                limits::REPAIRS,
                format_duration(limits::REPAIR_WINDOW),
                claim.node
            ),
            format!("mend the cause, then `berth volume remount {volume}`"),
        ),
    };
    Problem::new(format!("consumer {}", claim.consumer), reason, advice)
}
