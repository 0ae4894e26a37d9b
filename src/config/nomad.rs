//! Gives a Nomad volume file its meaning.

use zeroize::Zeroizing;

use super::block::Block;
use super::syntax::{FileError, Node};
use super::{nomad_meaning, volume_keys, volume_spec};
use crate::model::{
    AccessMode, AccessType, Capability, ContentSource, DEFAULT_NAMESPACE, Invalid, Map, Name, Origin, Scope,
    SecretName, Sharing, VolumeName, VolumeSpec, check_csi_name, check_map, check_secret_refs, parse_size, quoted,
};
use crate::proto::berth as pb;

const KEYS: &[&str] = &[
    "id",
    "name",
    "namespace",
    "type",
    "plugin_id",
    "external_id",
    "snapshot_id",
    "clone_id",
    "capacity_min",
    "capacity_max",
    "capability",
    "access_mode",
    "attachment_mode",
    "mount_options",
    "topology_request",
    "secrets",
    "parameters",
    "context",
];

pub struct NomadVolume {
    pub name: VolumeName,
    /// That of its `id`.
    pub line: usize,
    pub spec: VolumeSpec,
    /// Only if it differs.
    pub earlier_reading: Option<VolumeSpec>,
    /// The line of each, and why it has no effect.
    pub unused_keys: Vec<(usize, String)>,
    pub secrets: Vec<(SecretName, Zeroizing<String>)>,
}

/// How a file is read where Nomad leaves that to the command or to the job.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Reading {
    Present,
    /// Only an `external_id` registers, and claims use the first capability. Volumes that were made so must stay.
    Earlier,
}

pub fn volume(root: &Node) -> Result<NomadVolume, FileError> {
    let file = Block::of(root).map_err(|_| FileError::new(0, "a Nomad volume file holds one volume, as one object"))?;
    check_kind(&file)?;
    file.allow(KEYS)?;
    let id = file.needed("id")?;
    let name = volume_name(id, namespace(&file)?)?;
    let mut spec = read_spec(&file, Reading::Present)?;
    let secrets = inline_secrets(&file, &name, &mut spec)?;
    let earlier = read_spec(&file, Reading::Earlier).ok();
    let earlier = earlier.map(|earlier| VolumeSpec { secrets: spec.secrets.clone(), ..earlier });
    let earlier_reading = earlier.filter(|earlier| *earlier != spec);
    let unused_keys = nomad_meaning::unused_keys(&file, &spec);
    Ok(NomadVolume { name, line: id.line, spec, earlier_reading, secrets, unused_keys })
}

fn read_spec(file: &Block, reading: Reading) -> Result<VolumeSpec, FileError> {
    let (Capability(mode, access), further) = capabilities(file, reading)?;
    let (scope, sharing) = sharing_of(mode);

    // Each part is checked as it is added, so that a complaint gets that part's line.
    let mut options = pb::VolumeSpec::default();
    let mut add = |key, part: &dyn Fn(&mut pb::VolumeSpec) -> Result<(), FileError>| {
        part(&mut options)?;
        volume_spec::check(options.clone()).map_err(|invalid| FileError::new(file.line_of(key), invalid.0))
    };
    add("external_id", &|options| external_id(file, reading).map(|id| options.external_id = id))?;
    add("capacity_min", &|options| capacity(file, "capacity_min").map(|size| options.size_bytes = size))?;
    add("capacity_max", &|options| capacity(file, "capacity_max").map(|size| options.max_size_bytes = size))?;
    add("parameters", &|options| file.map("parameters").map(|params| options.params = params))?;
    add("topology_request", &|options| add_topology(file, options))?;
    add("mount_options", &|options| add_mount_options(file, options))?;
    let mut spec = add("context", &|options| {
        // For a volume that is created, the plugin's reply gives the context.
        file.map("context")
            .map(|context| options.context = options.external_id.as_ref().map_or(Map::new(), |_| context))
    })?;

    if access == AccessType::Block && further.iter().all(|other| other.1 == AccessType::Block) {
        spec.mount = Default::default();
    }
    if !spec.is_registered() {
        spec.origin = source(file)?;
        spec.csi_name = file.scalar("name")?.map(|name| name.blame(check_csi_name(name.text()?))).transpose()?;
    }
    let plugin = file.needed("plugin_id")?.parse()?;
    let namespace = namespace(file)?.map(|namespace| namespace.to_string());
    Ok(VolumeSpec { plugin, namespace, scope, sharing, mode: Some(mode), access, capabilities: further, ..spec })
}

/// A file with a context, and nothing to make a volume from, was written for `nomad volume register`. Nomad then takes
/// its `id` for the plugin's.
fn external_id(file: &Block, reading: Reading) -> Result<Option<String>, FileError> {
    let has_size = capacity(file, "capacity_min")?.or(capacity(file, "capacity_max")?).is_some();
    let creates = has_size || ["parameters", "snapshot_id", "clone_id"].iter().any(|key| file.has(key));
    match file.text("external_id")? {
        None if reading == Reading::Present && file.has("context") && !creates => file.text("id"),
        given => Ok(given),
    }
}

/// `None` for the default one.
fn namespace(file: &Block) -> Result<Option<Name>, FileError> {
    let namespace = file.scalar("namespace")?.map(Node::parse::<Name>).transpose()?;
    Ok(namespace.filter(|namespace| namespace.as_str() != DEFAULT_NAMESPACE))
}

fn check_kind(file: &Block) -> Result<(), FileError> {
    if let Some(other) = ["job", "resource", "variable"].iter().find_map(|key| file.all(key).next()) {
        return Err(other.fault("this is a job or Terraform file; berth reads the files of `nomad volume create`"));
    }
    let Some(kind) = file.scalar("type")? else { return Ok(()) };
    match kind.text()?.trim().to_ascii_lowercase().as_str() {
        "csi" => Ok(()),
        "host" => {
            Err(kind.fault("a host volume has no CSI plugin; use type = \"csi\" and plugin_id = \"local\" instead"))
        }
        other => Err(kind.fault(&format!("{} is not a kind of volume; write \"csi\"", quoted(other)))),
    }
}

/// `NAMESPACE.ID`, or `ID` in the default namespace. The `[0]` of a per-allocation volume becomes `-0`.
fn volume_name(id: &Node, namespace: Option<Name>) -> Result<VolumeName, FileError> {
    let text = id.text()?.trim();
    let indexed = text.strip_suffix(']').and_then(|text| text.rsplit_once('['));
    let text = match indexed.filter(|(_, index)| index.parse::<u32>().is_ok()) {
        Some((stem, index)) => format!("{stem}-{index}"),
        None => text.into(),
    };
    let name: VolumeName = id.blame(text.parse())?;
    match namespace {
        Some(namespace) => id.blame(format!("{namespace}.{name}").parse()),
        None => Ok(name),
    }
}

/// The one that claims use, which is the first that can write if any can, and the others.
/// Files from before Nomad 1.1 have the two modes at the top instead.
fn capabilities(file: &Block, reading: Reading) -> Result<(Capability, Vec<Capability>), FileError> {
    let mut all = Vec::new();
    for block in file.blocks("capability", &["access_mode", "attachment_mode"])? {
        let capability = capability(&block)?;
        if !all.contains(&capability) {
            all.push(capability);
        }
    }
    let can_write = |capability: &Capability| sharing_of(capability.0).1 != Sharing::ReadOnly;
    if let Some(writer) = all.iter().position(can_write).filter(|_| reading == Reading::Present) {
        all[..=writer].rotate_right(1);
    }
    match all.split_first() {
        Some((first, further)) => Ok((*first, further.to_vec())),
        None if file.scalar("access_mode")?.is_some() => Ok((capability(file)?, Vec::new())),
        None => Err(FileError::new(0, "a volume needs a capability block, with access_mode and attachment_mode")),
    }
}

fn capability(block: &Block) -> Result<Capability, FileError> {
    let (mode, attachment) = (block.needed("access_mode")?, block.needed("attachment_mode")?);
    let access = match attachment.text()?.trim().to_ascii_lowercase().replace(['-', '_'], "").as_str() {
        "filesystem" => AccessType::Mount,
        "blockdevice" => AccessType::Block,
        _ => return Err(attachment.fault("write \"file-system\" or \"block-device\"")),
    };
    let written = mode.text()?;
    let unknown = |_| {
        let modes = AccessMode::WORDS.join(", ").to_ascii_lowercase().replace('_', "-");
        mode.fault(&format!("{} is not one of: {modes}", quoted(written)))
    };
    Ok(Capability(written.parse().map_err(unknown)?, access))
}

fn sharing_of(mode: AccessMode) -> (Scope, Sharing) {
    match mode {
        AccessMode::SingleNodeWriter | AccessMode::SingleNodeSingleWriter => (Scope::Single, Sharing::None),
        AccessMode::SingleNodeReaderOnly => (Scope::Single, Sharing::ReadOnly),
        AccessMode::SingleNodeMultiWriter => (Scope::Single, Sharing::All),
        AccessMode::MultiNodeReaderOnly => (Scope::Multi, Sharing::ReadOnly),
        AccessMode::MultiNodeSingleWriter => (Scope::Multi, Sharing::OneWriter),
        AccessMode::MultiNodeMultiWriter => (Scope::Multi, Sharing::All),
    }
}

/// Nomad's units are ours, but zero means unset, and it skips commas. Only those between thousands are skipped here,
/// since it takes `1,5GB` for fifteen.
fn capacity(file: &Block, key: &str) -> Result<Option<u64>, FileError> {
    let Some(node) = file.scalar(key)? else { return Ok(None) };
    let text = node.text()?;
    let grouped = text.split(',').skip(1).all(|group| group.bytes().take_while(u8::is_ascii_digit).count() == 3);
    let bytes = node.blame(parse_size(&if grouped { text.replace(',', "") } else { text.into() }))?;
    Ok((bytes > 0).then_some(bytes))
}

fn source(file: &Block) -> Result<Origin, FileError> {
    Ok(match (file.scalar("snapshot_id")?, file.scalar("clone_id")?) {
        (Some(_), Some(clone)) => return Err(clone.fault("give snapshot_id or clone_id, not both")),
        (Some(snapshot), None) => Origin::External(ContentSource::Snapshot(snapshot.parse()?)),
        (None, Some(clone)) => Origin::External(ContentSource::Volume(clone.parse()?)),
        (None, None) => Origin::Empty,
    })
}

fn add_mount_options(file: &Block, options: &mut pb::VolumeSpec) -> Result<(), FileError> {
    let mount = Block::joined(file.blocks("mount_options", &["fs_type", "mount_flags"])?);
    options.fs_type = mount.text("fs_type")?;
    for flags in mount.all("mount_flags") {
        options.mount_flags.extend(flags.texts()?.into_iter().filter(|flag| !flag.is_empty()));
    }
    Ok(())
}

/// A volume that exists already is where it was required to be.
fn add_topology(file: &Block, options: &mut pb::VolumeSpec) -> Result<(), FileError> {
    let request = Block::joined(file.blocks("topology_request", &["required", "preferred"])?);
    let (required, preferred) = (topologies(&request, "required")?, topologies(&request, "preferred")?);
    if options.external_id.is_some() {
        options.topology = required;
    } else {
        (options.topology_required, options.topology_preferred) = (required, preferred);
    }
    Ok(())
}

fn topologies(request: &Block, key: &str) -> Result<Vec<pb::Topology>, FileError> {
    let list = Block::joined(request.blocks(key, &["topology"])?);
    let entries = Block::joined(list.blocks("topology", &["segments"])?);
    let maps = entries.all("segments").flat_map(Node::items).map(Node::map);
    let maps: Vec<Map> = maps.collect::<Result<_, _>>()?;
    Ok(volume_keys::topologies(maps.into_iter().filter(|map| !map.is_empty())))
}

/// Takes the values out, and leaves references to them in `spec`.
fn inline_secrets(
    file: &Block,
    volume: &VolumeName,
    spec: &mut VolumeSpec,
) -> Result<Vec<(SecretName, Zeroizing<String>)>, FileError> {
    let fault = |invalid: Invalid| FileError::new(file.line_of("secrets"), invalid.0);
    let values = file.map("secrets")?;
    check_map("secrets", &values).map_err(fault)?;
    for key in values.keys() {
        // One at a time: CSI's limit is on the values, which our names may outgrow.
        spec.secrets.extend(check_secret_refs(&Map::from([(key.clone(), secret_name(volume, key))])).map_err(fault)?);
    }
    // A secret's file loses one line end when it is read, and a heredoc's must reach the plugin.
    let stored = |value: String| Zeroizing::new(if value.ends_with('\n') { value + "\n" } else { value });
    Ok(spec.secrets.values().cloned().zip(values.into_values().map(stored)).collect())
}

/// Readable, the same in every release, and told apart by a hash (FNV-1a) where the readable parts are cut or
/// could be split in two ways.
fn secret_name(volume: &VolumeName, key: &str) -> String {
    let bytes = volume.as_str().bytes().chain([0]).chain(key.bytes());
    let hash =
        bytes.fold(0xcbf2_9ce4_8422_2325u64, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3));
    format!("{volume:.24}.{key:.20}.{hash:016x}")
}
