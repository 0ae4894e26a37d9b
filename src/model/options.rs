//! Checks what users ask for. The command line, the control API and manifests all come through here.

use std::collections::BTreeSet;
use std::path::{Component, Path, PathBuf};

use super::{
    Capability, Invalid, Map, MountFlags, MountOptions, MountSpec, Name, Origin, SecretRefs, SizeRange, Source,
    VolumeSpec, is_unprintable, parse_size, quoted,
};
use crate::limits;

impl Invalid {
    /// Says what the complaint is about.
    pub fn within(self, what: &str) -> Self {
        Self(format!("{what}: {self}"))
    }
}

pub fn require(holds: bool, complaint: impl Into<String>) -> Result<(), Invalid> {
    if holds { Ok(()) } else { Err(Invalid(complaint.into())) }
}

/// A snapshot's name, or `GROUP.VOLUME` for a member of a group snapshot.
pub fn check_snapshot_name(text: &str) -> Result<(), Invalid> {
    let is_name = |part: Option<&str>| part.is_some_and(|part| part.parse::<Name>().is_ok());
    let mut dots = text.match_indices('.').map(|(dot, _)| dot).take(limits::NAME_BYTES);
    if dots.any(|dot| is_name(text.get(..dot)) && is_name(text.get(dot + 1..))) {
        return Ok(());
    }
    text.parse::<Name>().map(drop).map_err(|invalid| invalid.within("snapshot"))
}

pub fn check_mount_flags(flags: Vec<String>) -> Result<MountFlags, Invalid> {
    let bytes = flags.iter().map(String::len).sum::<usize>();
    let limit = limits::CSI_MAP_BYTES;
    require(bytes <= limit, format!("the mount flags have {bytes} bytes together; CSI allows {limit}"))?;
    if let Some(index) = flags.iter().position(|flag| flag.trim().is_empty() || flag.contains(char::is_control)) {
        return Err(Invalid(format!("mount flag {} is empty or has a control character", index + 1)));
    }
    Ok(MountFlags(flags))
}

/// A name that is sent to a plugin as it is.
pub fn check_csi_name(name: &str) -> Result<String, Invalid> {
    let limit = limits::CSI_STRING_BYTES;
    let is_valid = !name.trim().is_empty() && name.len() <= limit && !name.contains(char::is_control);
    require(
        is_valid,
        format!("a plugin takes a name of at most {limit} bytes, not blank and without control characters"),
    )?;
    Ok(name.into())
}

/// The rules that concern several settings, or that an update can break although each of its parts is in order.
pub fn check_whole(spec: &VolumeSpec) -> Result<(), Invalid> {
    require(
        spec.has_filesystem() || spec.mount == MountOptions::default(),
        "a block volume has no filesystem type, mount flags or mount group: leave out either those or block",
    )?;
    check_map("labels", &spec.labels)?;
    let Origin::Registered { context, .. } = &spec.origin else { return Ok(()) };
    check_map("context", context)?;
    require(
        !spec.names_topology(),
        "a volume with an external id exists already: give its topology, not a required or preferred one",
    )?;
    require(spec.csi_name.is_none(), "a volume with an external id exists already, so it takes no external name")
}

pub fn check_word(what: &str, text: &Option<String>) -> Result<String, Invalid> {
    let word = text.as_deref().unwrap_or_default().trim();
    let limit = limits::CSI_STRING_BYTES;
    let valid = word.len() <= limit && !word.contains(|next: char| next.is_whitespace() || is_unprintable(next));
    require(valid, format!("{what}: {} is not one word of at most {limit} bytes", quoted(word)))?;
    Ok(word.into())
}

pub fn check_capabilities(texts: &[String]) -> Result<Vec<Capability>, Invalid> {
    let parse = |text: &str| {
        let form = || Invalid(format!("{} is not ACCESS_MODE:mount or ACCESS_MODE:block", quoted(text)));
        let (mode, access) = text.split_once(':').ok_or_else(form)?;
        Ok(Capability(mode.parse()?, access.parse()?))
    };
    let mut capabilities = Vec::new();
    for text in texts {
        let capability = parse(text).map_err(|invalid: Invalid| invalid.within("capability"))?;
        // Without repeats, the list holds at most each access mode for mount and for block.
        if !capabilities.contains(&capability) {
            capabilities.push(capability);
        }
    }
    Ok(capabilities)
}

/// Parameters, contexts and labels. Values are not shown, since people put passwords in them.
pub fn check_map(what: &str, map: &Map) -> Result<(), Invalid> {
    let bytes = map.iter().map(|(key, value)| key.len() + value.len()).sum::<usize>();
    let limit = limits::CSI_MAP_BYTES;
    require(bytes <= limit, format!("{what}: keys and values have {bytes} bytes together; the limit is {limit}"))?;
    for (key, value) in map {
        let fault = if key.is_empty() || key.trim() != key || key.contains(is_unprintable) {
            "is empty, or has a control character or a space at one end"
        } else if value.contains('\0') {
            "has a value with a NUL character"
        } else {
            continue;
        };
        return Err(Invalid(format!("{what}: the key {} {fault}", quoted(key))));
    }
    Ok(())
}

fn is_made_of(text: &str, punctuation: &[u8]) -> bool {
    text.bytes().all(|byte| byte.is_ascii_alphanumeric() || punctuation.contains(&byte))
}

/// A wrong name is not shown, since it may be the secret itself.
pub fn check_secret_refs(secrets: &Map) -> Result<SecretRefs, Invalid> {
    check_map("secrets", secrets)?;
    let check = |(key, name): (&String, &String)| {
        require(is_made_of(key, b"_.-"), format!("secrets: the key {} may only have A-Z a-z 0-9 _ . -", quoted(key)))?;
        let name = name.trim().parse().map_err(|_| {
            Invalid(format!(
                "secrets: {} needs the name of a secret (1 to {} of A-Z a-z 0-9 _ . -, starting with a letter or \
                 digit); store its value with `berth secret set NAME`",
                quoted(key),
                limits::NAME_BYTES
            ))
        })?;
        Ok((key.clone(), name))
    };
    secrets.iter().map(check).collect()
}

/// One end of a range of sizes.
pub fn parse_bound(text: &str) -> Result<u64, Invalid> {
    let bytes = parse_size(text)?;
    require(bytes > 0, "zero bytes is no size; leave it out to let the plugin choose").map(|()| bytes)
}

pub fn check_size_range(min: u64, max: u64) -> Result<SizeRange, Invalid> {
    // CSI's sizes are signed.
    require(i64::try_from(min.max(max)).is_ok(), "a size must be below 8 EiB")?;
    require(max == 0 || min <= max, format!("the max size ({max} bytes) is below the size ({min} bytes)"))?;
    Ok(SizeRange { min, max })
}

/// The entries in their order, without repeats.
pub fn check_topologies(what: &str, list: &[Map]) -> Result<Vec<Map>, Invalid> {
    let mut checked = Vec::new();
    for segments in list {
        check_segments(segments).map_err(|invalid| invalid.within(what))?;
        if !checked.contains(segments) {
            require(checked.len() < limits::TOPOLOGIES, format!("{what}: more than {} entries", limits::TOPOLOGIES))?;
            checked.push(segments.clone());
        }
    }
    Ok(checked)
}

/// CSI's syntax for one topology.
fn check_segments(segments: &Map) -> Result<(), Invalid> {
    const RULE: &str = "1 to 63 of A-Z a-z 0-9 _ . - with a letter or digit at each end";
    let is_part =
        |text: &str| text.parse::<Name>().is_ok() && text.ends_with(|last: char| last.is_ascii_alphanumeric());
    let is_domain = |text: &str| is_part(text) && !text.contains(|next: char| next == '_' || next.is_ascii_uppercase());
    require(!segments.is_empty(), "an entry needs at least one KEY=VALUE")?;
    check_map("segments", segments)?;
    let mut seen = BTreeSet::new();
    for (key, value) in segments {
        let valid =
            key.split_once('/').map_or_else(|| is_part(key), |(domain, name)| is_domain(domain) && is_part(name));
        require(valid, format!("the key {} is not {RULE}, after an optional lower-case DOMAIN/", quoted(key)))?;
        // An Azure node outside any zone has an empty one, as a Kubernetes label may.
        require(value.is_empty() || is_part(value), format!("the value {} is not {RULE}", quoted(value)))?;
        require(seen.insert(key.to_ascii_lowercase()), format!("the key {} is there twice", quoted(key)))?;
    }
    Ok(())
}

/// `KEY=VALUE`, split at the first `=`. The value is kept as it is.
pub fn parse_pair(text: &str) -> Result<(String, String), Invalid> {
    match text.split_once('=') {
        Some((key, value)) if !key.trim().is_empty() => Ok((key.trim().into(), value.into())),
        _ => Err(Invalid("expected KEY=VALUE, with a key before the first =".into())),
    }
}

/// One topology, as `KEY=VALUE,KEY=VALUE`.
pub fn parse_segments(text: &str) -> Result<Map, Invalid> {
    let mut segments = Map::new();
    for pair in text.split(',') {
        let (key, value) = parse_pair(pair)?;
        require(!segments.contains_key(&key), format!("the key {} is there twice", quoted(&key)))?;
        segments.insert(key, value.trim().into());
    }
    check_segments(&segments).map(|()| segments)
}

/// A mount point of the user's choice, without `.` or spare slashes.
pub fn check_at(text: &str) -> Result<PathBuf, Invalid> {
    let path: PathBuf = Path::new(text).components().collect();
    let fault = if text.len() > limits::PATH_BYTES {
        format!("it is longer than {} bytes", limits::PATH_BYTES)
    } else if path.iter().any(|part| part.len() > limits::FILE_NAME_BYTES) {
        format!("a part of it is longer than {} bytes", limits::FILE_NAME_BYTES)
    } else if text.contains(is_unprintable) || text.trim() != text {
        "it has a control character, or a space at one end".into()
    } else if !path.is_absolute() {
        "write an absolute path".into()
    } else if path.components().any(|part| part == Component::ParentDir) {
        "write it without `..`".into()
    } else if path.parent().is_none() {
        "it is the root directory".into()
    } else {
        return Ok(path);
    };
    Err(Invalid(format!("cannot mount at {}: {fault}", quoted(text))))
}

/// All that one consumer asks for at once. A group may repeat, and then gives as many members.
pub fn check_mount_specs(mount_specs: &[MountSpec]) -> Result<(), Invalid> {
    let limit = limits::CLAIMS_PER_CONSUMER;
    require(!mount_specs.is_empty(), "name at least one volume or group to mount")?;
    require(mount_specs.len() <= limit, format!("a consumer can have {limit} mounts, not {}", mount_specs.len()))?;
    for (index, mount_spec) in mount_specs.iter().enumerate() {
        for earlier in mount_specs.iter().take(index) {
            if matches!(mount_spec.source, Source::Volume(_)) && mount_spec.source == earlier.source {
                return Err(Invalid(format!("{} is named twice; a consumer mounts a volume once", mount_spec.source)));
            }
            if let (Some(one), Some(other)) = (&earlier.at, &mount_spec.at)
                && (one.starts_with(other) || other.starts_with(one))
            {
                let [one, other] = [one, other].map(|path| quoted(&path.to_string_lossy()));
                return Err(Invalid(format!("the mount points {one} and {other} overlap; give each its own")));
            }
        }
    }
    Ok(())
}
