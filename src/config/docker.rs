//! The `[docker]` table, and the options of `docker volume create`, which are a manifest's keys with a dot for tables.

use std::path::{Path, PathBuf};

use super::native;
use super::paths::{check_socket, path_in};
use super::syntax::{FileError, Node, Value};
use super::volume_keys::{self, Field};
use crate::model::{Invalid, Map, Sharing, VolumeName, VolumeSpec};

const EXISTING: &str = "volume";
/// With either, an engine could reach storage that it has not made, and then delete it.
const FORBIDDEN: [&str; 2] = ["external_id", "external_name"];

pub fn socket(table: &Node, base: &Path) -> Result<Option<PathBuf>, FileError> {
    let Some(node) = table.fields(&["socket"])?.get("socket") else { return Ok(None) };
    if !cfg!(feature = "docker") {
        return Err(node.fault("this berth was built without the docker feature; leave [docker] out"));
    }
    let path = path_in(Some(node), base)?;
    path.iter().try_for_each(|path| check_socket("[docker]", node.line, path))?;
    Ok(path)
}

/// What an engine's options ask for.
#[derive(Debug, PartialEq, Eq)]
pub enum EngineVolume {
    New(Box<VolumeSpec>),
    Existing(VolumeName),
}

pub fn engine_volume(options: &Map) -> Result<EngineVolume, Invalid> {
    tree(options).and_then(|table| read(&table)).map_err(|error| error.in_file("options"))
}

fn read(table: &Node) -> Result<EngineVolume, FileError> {
    let entries = table.entries()?;
    if let Some(entry) = entries.iter().find(|entry| FORBIDDEN.contains(&entry.key.as_str())) {
        return Err(entry.fault("not for an engine; make or register the volume with berth, then give volume=NAME"));
    }
    let mut blank = Default::default();
    let keys = volume_keys::of_spec(&mut blank);
    let allowed = keys.iter().map(|(key, _)| key.name).filter(|name| !FORBIDDEN.contains(name));
    let fields = table.fields(&allowed.chain([EXISTING]).collect::<Vec<_>>())?;
    for (key, _) in keys.iter().filter(|(_, field)| matches!(field, Field::Pairs(_))) {
        if let Some(entry) = fields.get(key.name).filter(|entry| entry.text().is_ok()) {
            return Err(entry.fault(&format!("give each entry as {}.KEY=VALUE", key.name)));
        }
    }
    match fields.get(EXISTING) {
        Some(entry) if entries.len() > 1 => {
            Err(entry.fault("that volume has its settings already; give no other option"))
        }
        Some(entry) => entry.parse().map(EngineVolume::Existing),
        None => {
            let mut spec = native::volume(table)?;
            if fields.get("sharing").is_none() {
                spec.sharing = Sharing::All;
            }
            Ok(EngineVolume::New(Box::new(spec)))
        }
    }
}

/// Only the first dot divides, since the keys of a table often have dots of their own.
fn tree(options: &Map) -> Result<Node, FileError> {
    let node = |key: &str, value| Node { key: key.into(), line: 0, value };
    let mut entries: Vec<Node> = Vec::new();
    for (option, text) in options {
        let (key, inner) = option.split_once('.').map_or((&**option, None), |(key, inner)| (key, Some(inner)));
        let (key, text) = (key.trim(), Value::Text(text.clone()));
        let earlier = entries.iter_mut().rev().find(|entry| entry.key == key);
        match (earlier.map(|entry| &mut entry.value), inner) {
            (None, None) => entries.push(node(key, text)),
            (None, Some(inner)) => entries.push(node(key, Value::Table(vec![node(inner, text)]))),
            (Some(Value::Table(table)), Some(inner)) => table.push(node(inner, text)),
            (Some(_), _) => return Err(node(key, Value::Null).fault("given twice")),
        }
    }
    Ok(node("", Value::Table(entries)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn given(options: &str) -> Result<EngineVolume, Invalid> {
        let pairs = options.split_whitespace().map(|option| option.split_once('=').unwrap());
        engine_volume(&pairs.map(|(key, value)| (key.into(), value.into())).collect())
    }

    fn spec(options: &str) -> VolumeSpec {
        match given(options).unwrap() {
            EngineVolume::New(spec) => *spec,
            existing => panic!("{existing:?}"),
        }
    }

    #[test]
    fn options_are_a_manifest_s_keys() {
        let spec = spec("size=2gib plugin=san params.pool=tank params.csi.example.com/tier=1 secrets.password=san");
        assert_eq!((spec.size.min, spec.plugin.as_str(), spec.secrets["password"].as_str()), (2 << 30, "san", "san"));
        assert_eq!(Vec::from_iter(spec.params.keys()), ["csi.example.com/tier", "pool"]);
        assert_eq!(given("volume=share"), Ok(EngineVolume::Existing("share".parse().unwrap())));
    }

    #[test]
    fn containers_share_unless_told_otherwise() {
        assert_eq!([spec("").sharing, spec("sharing=none").sharing], [Sharing::All, Sharing::None]);
    }

    #[test]
    fn a_refusal_names_the_option_and_the_cure() {
        let refusals = [
            ("sise=1GiB", "did you mean size?"),
            ("volum=share", "did you mean volume?"),
            ("param.pool=tank", "did you mean params?"),
            ("params=pool", "params.KEY=VALUE"),
            ("external_id=7", "volume=NAME"),
            ("external_name=share", "volume=NAME"),
            ("volume=share size=1GiB", "no other option"),
            ("volume=../share", "not a valid name"),
            ("size=1GiB size.max=2GiB", "size: given twice"),
        ];
        for (options, part) in refusals {
            let Invalid(refusal) = given(options).unwrap_err();
            assert!(refusal.contains(part), "{options}: {refusal}");
        }
    }
}
