//! The volumes that berth has mounted, by the kernel's mount table alone.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use crate::config::Config;
use crate::host::mount_table::{self, Mount};
use crate::model::{Bind, MountRecord, Record, VolumeId};

/// A consumer's mount of a volume.
struct LiveBind {
    point: PathBuf,
    volume: VolumeId,
    consumer: String,
}

#[derive(Default)]
pub struct LiveMounts {
    /// The plugins' staging paths and targets, by volume.
    of_plugins: BTreeMap<VolumeId, Vec<PathBuf>>,
    binds: Vec<LiveBind>,
    /// Every mount at a claim's path in `run_dir`, whatever it shows.
    at_claims: BTreeSet<PathBuf>,
    /// The volumes that have a cover with something on it.
    on_covers: BTreeSet<VolumeId>,
}

impl LiveMounts {
    pub fn read(config: &Config) -> Result<Self, String> {
        let mut table = Vec::new();
        mount_table::visit(&mut |mount| table.push(mount.clone()))
            .map_err(|error| format!("cannot read the mount table: {error}. Is /proc mounted?"))?;
        let mount_dirs: Vec<&Path> = config.plugins.iter().map(|plugin| &*plugin.mount_dir).collect();
        Ok(Self::in_table(&table, &mount_dirs, &config.claims_dir()))
    }

    /// A mount is a consumer's only if it shows what a plugin of ours has mounted: others mount things too.
    fn in_table(table: &[Mount], mount_dirs: &[&Path], claims_dir: &Path) -> Self {
        let mut live = Self::default();
        let mut shown = BTreeMap::<_, BTreeSet<VolumeId>>::new();
        for mount in table {
            let names = mount_dirs.iter().find_map(|dir| two_names_below(dir, &mount.point));
            if let Some(Ok(volume)) = names.map(|(volume, _)| volume.parse()) {
                live.of_plugins.entry(volume).or_default().push(mount.point.clone());
                shown.entry((mount.device, &mount.root)).or_default().insert(volume);
            }
        }
        let covers: BTreeMap<_, _> = table.iter().filter_map(|mount| Some((&mount.point, cover(mount)?))).collect();
        for mount in table {
            if two_names_below(claims_dir, &mount.point).is_some() {
                live.at_claims.insert(mount.point.clone());
            }
            if cover(mount).is_none() {
                live.on_covers.extend(covers.get(&mount.point).map(|(volume, _)| *volume));
            }
            let Some(volumes) = shown.get(&(mount.device, &mount.root)) else { continue };
            let owner = match (covers.get(&mount.point), two_names_below(claims_dir, &mount.point)) {
                (Some((volume, consumer)), _) => volumes.contains(volume).then_some((*volume, *consumer)),
                (None, Some((_, consumer))) => volumes.first().map(|it| (*it, consumer)),
                (None, None) => None,
            };
            if let Some((volume, consumer)) = owner {
                live.binds.push(LiveBind { point: mount.point.clone(), volume, consumer: consumer.into() });
            }
        }
        live
    }

    /// Whether anything of this mount record is in place. A plugin may publish a device node or a link, and no mount.
    pub fn shows(&self, mount_record: &MountRecord) -> bool {
        let is_in_place = |bind: &Bind| self.at_claims.contains(&bind.path) || (bind.direct && bind.path.is_symlink());
        self.of_plugins.contains_key(&mount_record.volume)
            || self.on_covers.contains(&mount_record.volume)
            || mount_record.binds.iter().any(is_in_place)
    }

    /// The mounts that `records` should know and do not, in an order in which they can be unmounted.
    ///
    /// berth stores a consumer's path before it mounts there, and always unmounts it before forgetting it. A plugin's
    /// own mount can be left behind by `--forget`, so alone it counts only where there are no records at all.
    pub fn unknown_to(&self, records: &[Record]) -> Vec<PathBuf> {
        let (mut volumes, mut binds, mut paths) = (BTreeSet::new(), BTreeSet::new(), BTreeSet::new());
        for record in records {
            if let Record::Mount(mount_record) = record {
                volumes.extend((!mount_record.targets.is_empty()).then_some(mount_record.volume));
                binds.extend(mount_record.binds.iter().map(|bind| (mount_record.volume, bind.consumer.as_str())));
                paths.extend(mount_record.binds.iter().map(|bind| &bind.path));
            }
        }
        // A stored path may lead through links, and two volumes may show the same thing, so either match will do.
        let is_known = |it: &LiveBind| binds.contains(&(it.volume, &*it.consumer)) || paths.contains(&it.point);
        let unknown = Vec::from_iter(self.binds.iter().filter(|bind| !is_known(bind)));
        let in_use: BTreeSet<VolumeId> = unknown.iter().map(|bind| bind.volume).collect();
        let mut points: Vec<PathBuf> = unknown.iter().map(|bind| bind.point.clone()).collect();
        if records.is_empty() {
            let named: BTreeSet<PathBuf> = points.iter().cloned().collect();
            points.extend(self.at_claims.difference(&named).cloned());
        }
        for (volume, of_plugin) in &self.of_plugins {
            if records.is_empty() || (in_use.contains(volume) && !volumes.contains(volume)) {
                points.extend(of_plugin.iter().rev().cloned());
            }
        }
        points
    }
}

/// `a` and `b`, if `path` is `dir/a/b`.
fn two_names_below<'a>(dir: &Path, path: &'a Path) -> Option<(&'a str, &'a str)> {
    let (first, second) = path.strip_prefix(dir).ok()?.to_str()?.split_once('/')?;
    (!second.contains('/')).then_some((first, second))
}

/// The volume and the consumer that a cover is for.
fn cover(mount: &Mount) -> Option<(VolumeId, &str)> {
    let mut parts = mount.source.strip_prefix("berth:").filter(|_| mount.fs_type == "tmpfs")?.split(':');
    Some((parts.next()?.parse().ok()?, parts.next()?))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use serde_json::json;

    use super::*;
    use crate::model::RecordId;

    fn mount(point: &str, device: u32, source: &str) -> Mount {
        let fs_type = if source.starts_with("berth:") { "tmpfs" } else { "ext4" }.into();
        Mount { point: point.into(), device: (7, device), source: source.into(), fs_type, ..Mount::default() }
    }

    fn unknown(table: &[Mount], records: &[Record]) -> Vec<String> {
        let live = LiveMounts::in_table(table, &[Path::new("/run/plugins/san")], Path::new("/run/mounts"));
        live.unknown_to(records).iter().map(|point| point.display().to_string()).collect()
    }

    fn mount_record(volume: u64, consumer: &str) -> Record {
        let (targets, binds) = (json!([{"path": {"host": "/t"}}]), json!([{"consumer": consumer, "path": "/b"}]));
        let body =
            json!({"volume": RecordId(volume), "name": "db", "plugin": "san", "targets": targets, "binds": binds});
        Record::Mount(Arc::new(serde_json::from_value(body).unwrap()))
    }

    #[test]
    fn a_consumers_mount_must_be_in_the_records() {
        let table = [
            mount("/run/plugins/san/1/rw", 1, "disk"),
            mount("/run/mounts/db/app", 1, "disk"),
            mount("/srv/db", 50, "berth:1:web"),
            mount("/srv/db", 1, "disk"),
        ];
        assert_eq!(unknown(&table, &[mount_record(1, "app")]), ["/srv/db"]);
        assert_eq!(unknown(&table, &[mount_record(1, "web")]), ["/run/mounts/db/app"]);
        assert_eq!(
            unknown(&table, &[mount_record(2, "app")]),
            ["/run/mounts/db/app", "/srv/db", "/run/plugins/san/1/rw"]
        );
    }

    #[test]
    fn leftovers_and_the_mounts_of_others_are_no_evidence() {
        let table = [
            mount("/run/plugins/san/1/rw", 1, "forgotten"),
            mount("/run/mounts/db/app", 2, "by hand"),
            mount("/srv/bare", 50, "berth:1:web"),
            mount("/srv/other", 51, "berth:9:of-another-agent"),
            mount("/srv/other", 1, "shared"),
        ];
        assert_eq!(unknown(&table, &[mount_record(2, "app")]), [""; 0]);
        assert_eq!(unknown(&table, &[]), ["/run/mounts/db/app", "/run/plugins/san/1/rw"]);
    }
}
