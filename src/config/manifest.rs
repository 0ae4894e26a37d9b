//! Puts the manifests of a directory or a command together, whatever the format of each.

use std::collections::BTreeMap;

use zeroize::Zeroizing;

use super::files::{ManifestFile, check_total, extension, too_large};
use super::remarks::remarks;
use super::syntax::{FileError, decode, read_hcl, read_toml};
use super::{foreign, native, nomad, nomad_meaning, schedule};
use crate::limits;
use crate::model::{
    ConsumerName, Invalid, Manifest, Origin, PluginName, ScheduleName, SecretName, VolumeName, VolumeSpec,
};

/// No `Debug`: it holds secrets.
#[derive(Default)]
pub struct Parsed {
    pub manifest: Manifest,
    /// The names and contents of secret files, to be stored before the manifest is applied.
    pub inline_secrets: Vec<(SecretName, Zeroizing<String>)>,
    /// What each Nomad file means, which its text leaves open.
    pub meanings: Vec<String>,
    /// What has no effect, or may not have the intended one, each with its file and line.
    pub remarks: Vec<String>,
}

/// What may be declared only once.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Unique {
    /// In lower case.
    Volume(String),
    Consumer(ConsumerName),
    Schedule(ScheduleName),
    CsiName(PluginName, String),
    ExternalId(PluginName, String),
}

#[derive(Default)]
struct Collector<'a> {
    parsed: Parsed,
    seen: BTreeMap<Unique, (&'a str, usize)>,
}

/// All of the files or none: the first fault ends it, with its file and line.
pub fn parse_manifests(files: &[ManifestFile]) -> Result<Parsed, Invalid> {
    check_total(files.len(), files.iter().map(|file| file.bytes.len()).sum())?;
    let mut collector = Collector::default();
    for file in files {
        collector.add_file(file).map_err(|fault| fault.in_file(&file.name))?;
    }
    Ok(collector.parsed)
}

/// By extension, and by content for a pipe or a name that does not tell.
fn is_nomad(name: &str, text: &str) -> bool {
    match extension(name).as_str() {
        "toml" => false,
        "hcl" | "json" => true,
        _ => !text.lines().any(|line| line.trim_start().starts_with("[volumes")) && text.contains("plugin_id"),
    }
}

fn placed(file: &str, line: usize, text: String) -> String {
    FileError::new(line, text).in_file(file).0
}

impl<'a> Collector<'a> {
    fn add_file(&mut self, file: &'a ManifestFile) -> Result<(), FileError> {
        if file.bytes.len() > limits::FILE_BYTES {
            return Err(FileError::new(0, too_large()));
        }
        let text = Zeroizing::new(decode(&file.bytes)?);
        self.add_text(file, &text)
            .map_err(|fault| foreign::explain(&text).map_or(fault, |what| FileError::new(0, what)))
    }

    fn add_text(&mut self, file: &'a ManifestFile, text: &str) -> Result<(), FileError> {
        if is_nomad(&file.name, text) {
            let volume = nomad::volume(&read_hcl(text)?)?;
            self.parsed.inline_secrets.extend(volume.secrets);
            self.parsed.meanings.push(placed(&file.name, 0, nomad_meaning::meaning(&volume.name, &volume.spec)));
            self.parsed.remarks.extend(volume.unused_keys.into_iter().map(|(line, why)| placed(&file.name, line, why)));
            self.parsed
                .manifest
                .earlier_readings
                .extend(volume.earlier_reading.map(|spec| (volume.name.clone(), spec)));
            return self.add_volume((&file.name, volume.line), volume.name, volume.spec);
        }
        let root = read_toml(text)?;
        let top = root.fields(&["volumes", "consumers", "schedules"])?;
        for table in top.entries("volumes")? {
            self.add_volume((&file.name, table.line), table.name()?, native::volume(table)?)?;
        }
        for table in top.entries("consumers")? {
            let name: ConsumerName = table.name()?;
            self.once(Unique::Consumer(name.clone()), (&file.name, table.line), &format!("the consumer {name}"))?;
            self.parsed.manifest.consumers.insert(name, native::consumer(table)?);
        }
        for table in top.entries("schedules")? {
            if self.parsed.manifest.schedules.len() == limits::SCHEDULES {
                return Err(table.fault(&format!("more than {} schedules are declared", limits::SCHEDULES)));
            }
            let name: ScheduleName = table.name()?;
            self.once(Unique::Schedule(name.clone()), (&file.name, table.line), &format!("the schedule {name}"))?;
            self.parsed.manifest.schedules.insert(name, schedule::schedule(table)?);
        }
        Ok(())
    }

    fn add_volume(&mut self, place: (&'a str, usize), name: VolumeName, spec: VolumeSpec) -> Result<(), FileError> {
        if self.parsed.manifest.volumes.len() == limits::VOLUMES {
            return Err(FileError::new(place.1, format!("more than {} volumes are declared", limits::VOLUMES)));
        }
        let folded = Unique::Volume(name.as_str().to_ascii_lowercase());
        self.once(folded, place, &format!("a volume named {name}, in any letter case,"))?;
        if let Some(csi_name) = &spec.csi_name {
            let unique = Unique::CsiName(spec.plugin.clone(), csi_name.clone());
            self.once(unique, place, &format!("the name that {name} has at its plugin"))?;
        }
        if let Origin::Registered { external_id, .. } = &spec.origin {
            let unique = Unique::ExternalId(spec.plugin.clone(), external_id.to_string());
            let what =
                format!("the external id of {name}, which CSI wants to be its own even if the plugin ignores it,");
            self.once(unique, place, &what)?;
        }
        self.parsed.remarks.extend(remarks(&spec).iter().map(|why| placed(place.0, place.1, format!("{name}: {why}"))));
        self.parsed.manifest.volumes.insert(name, spec);
        Ok(())
    }

    fn once(&mut self, unique: Unique, place: (&'a str, usize), what: &str) -> Result<(), FileError> {
        match self.seen.insert(unique, place) {
            Some((file, line)) => Err(FileError::new(
                place.1,
                format!("{what} is also declared at {file}:{line}; keep one, or change one"),
            )),
            None => Ok(()),
        }
    }
}
