//! The controller's calls that make, check, grow and remove volumes.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use super::access::{self, Access, WHY_DIRECTORIES};
use super::busy::Use;
use super::fault::{Context, Result, fault};
use super::id::Id;
use super::image::Image;
use super::loop_device::LoopDevice;
use super::params::{self, Params};
use super::plugin::{Plugin, required, required_name};
use super::record::{Backing, Record};
use super::shelf::{Item, Kind, Place};
use super::size::{self, Range, signed};
use super::space::Space;
use super::targets::Targets;
use super::{copy, files, holders, loop_device, mkfs, tree, uuid, view};
use crate::model::format_size;
use crate::proto::csi::*;

const MUTABLE: &str = "mutable params";

pub fn create(plugin: &Plugin, request: CreateVolumeRequest) -> Result<CreateVolumeResponse> {
    let id = Id::for_name(required_name(&request.name)?);
    let accesses = Access::parse_all(&request.volume_capabilities)?;
    let range = Range::parse(&request.capacity_range)?;
    params::refuse_any(&request.mutable_parameters, MUTABLE)?;
    if request.accessibility_requirements.is_some() {
        return Err(fault!(INVALID_ARGUMENT, "local volumes have no topology; leave the requirement out"));
    }
    let source = &request.volume_content_source;
    let mut record = Record {
        params: params::ordered(request.parameters),
        source_volume: source.has_volume().then(|| source.volume().volume_id.clone()),
        source_snapshot: source.has_snapshot().then(|| source.snapshot().snapshot_id.clone()),
        ..Record::new(&request.name)
    };
    Params::parse(&record.params)?;

    let _hold = plugin.busy.hold(&plugin.shelf.place(Kind::Volume, &id).0, Use::Change)?;
    if let Some(existing) = plugin.shelf.find(Kind::Volume, id.as_str())? {
        let difference = difference(&existing.record, &record, &range)
            .or_else(|| access::first_objection(&accesses, existing.record.backing, plugin.rights()));
        if let Some(difference) = difference {
            return Err(fault!(ALREADY_EXISTS, "a volume named {:?} exists, but {difference}", record.name));
        }
        plugin.shelf.settle(Kind::Volume)?;
        record = existing.record;
    } else {
        make(plugin, &id, &mut record, &accesses, &range)?;
    }
    Ok(CreateVolumeResponse { volume: Some(describe(id.as_str(), &record)).into(), ..Default::default() })
}

fn difference(existing: &Record, wanted: &Record, range: &Range) -> Option<String> {
    let sources = |record: &Record| (record.source_volume.clone(), record.source_snapshot.clone());
    if existing.name != wanted.name {
        Some(format!("it is spelled {:?}", existing.name))
    } else if !range.contains(existing.size_bytes) {
        Some(format!("its size is {}", format_size(existing.size_bytes)))
    } else if !was_made_with(existing, &wanted.params) {
        Some("its params differ".into())
    } else if ![(None, None), sources(existing)].contains(&sources(wanted)) {
        // With no source named, a caller that has lost its records finds a copy again by its name.
        Some("its source differs".into())
    } else {
        None
    }
}

/// A copy may have inherited `thin`, so a request that leaves that out fits it either way.
fn was_made_with(existing: &Record, asked: &BTreeMap<String, String>) -> bool {
    let mut made_with = existing.params.clone();
    if existing.is_copy() && !asked.contains_key(params::THIN) {
        made_with.remove(params::THIN);
    }
    Params::parse(&made_with) == Params::parse(asked)
}

fn is_thin_source(plugin: &Plugin, source: &Record, kind: Kind) -> Result<bool> {
    // Not every snapshot on disk says what its volume was. The volume itself may still tell.
    if matches!(kind, Kind::Snapshot)
        && !source.params.contains_key(params::THIN)
        && let Some(id) = &source.source_volume
        && let Ok(Some(volume)) = plugin.shelf.find(Kind::Volume, id)
    {
        return volume.record.is_thin();
    }
    source.is_thin()
}

/// Completes `record` and makes the volume it describes.
fn make(plugin: &Plugin, id: &Id, record: &mut Record, accesses: &[Access], range: &Range) -> Result<()> {
    let taken = match (&record.source_volume, &record.source_snapshot) {
        (Some(volume), _) if volume == id.as_str() => return Err(fault!(NOT_FOUND, "there is no volume {volume:?}")),
        (Some(volume), _) => Some(plugin.take(Kind::Volume, volume, Use::Change)?),
        (_, Some(snapshot)) => Some(plugin.take(Kind::Snapshot, snapshot, Use::Read)?),
        (None, None) => None,
    };
    let source = taken.as_ref().map(|(source, _hold)| source);
    source.map_or(Ok(()), |source| source.refuse_view("be cloned"))?;

    record.backing = access::choose_backing(accesses, source.map(|from| from.record.backing), plugin.rights())?;
    record.size_bytes = match source {
        Some(from) => range.at_least(from.record.size_bytes)?,
        None => range.for_new(record.backing)?,
    };
    record.filesystem_bytes = source.map_or(record.size_bytes, |from| from.record.filesystem_bytes);
    let source_kind = if record.source_volume.is_some() { Kind::Volume } else { Kind::Snapshot };
    if let Some(from) = source
        && (is_thin_source(plugin, &from.record, source_kind)? || record.is_view()?)
    {
        record.params.entry(params::THIN.into()).or_insert_with(|| "true".into());
    }
    let params = checked_params(record)?;
    if record.backing.filesystem().is_some() {
        record.ownership_owed = source.map_or(params.ownership, |from| params.ownership.or(from.record.ownership_owed));
    }
    let require_space = |bytes| Space::of(&plugin.shelf.root)?.require(if params.is_thin() { 0 } else { bytes });
    // A link needs no space, and a full disk is when a backup is wanted most.
    let linked = source.filter(|from| params.view && from.record.size_bytes == record.size_bytes);
    if linked.is_none() {
        require_space(record.size_bytes)?;
    }

    plugin.shelf.build(Kind::Volume, id, &mut |draft| {
        if let Some(snapshot) = linked {
            if view::link(snapshot, &plugin.shelf.root, draft)? {
                record.is_link = true;
                record.filesystem_bytes = record.size_bytes;
                return record.save(&draft.0);
            }
            require_space(record.size_bytes)?;
        }
        if let Some(source) = source {
            copy::copy_all(&plugin.freezer, &[(source, draft)], None)?;
        }
        match record.backing {
            Backing::Directory => fill_directory(draft, &params, source)?,
            _ => fill_image(draft, record, params.is_thin(), source)?,
        }
        record.save(&draft.0)
    })
}

fn checked_params(record: &Record) -> Result<Params> {
    let params = Params::parse(&record.params)?;
    match record.backing {
        _ if params.view && (record.source_snapshot.is_none() || params.ownership.is_set()) => {
            Err(fault!(INVALID_ARGUMENT, "the param view is for a volume from a snapshot, with no owner or mode"))
        }
        Backing::Raw if params.ownership.is_set() => {
            Err(fault!(INVALID_ARGUMENT, "the params owner and mode are for a filesystem, and this is a block volume"))
        }
        Backing::Directory if params.thin == Some(false) => {
            Err(fault!(INVALID_ARGUMENT, "{WHY_DIRECTORIES}, with no preallocation"))
        }
        _ => Ok(params),
    }
}

fn fill_directory(draft: &Place, params: &Params, source: Option<&Item>) -> Result<()> {
    let data = draft.data();
    if source.is_none() {
        // As the top of a new filesystem is, whatever our umask.
        let made = fs::create_dir(&data).and_then(|()| fs::set_permissions(&data, Permissions::from_mode(0o755)));
        made.context("create", &data)?;
    }
    params.ownership.apply(&data)
}

fn fill_image(draft: &Place, record: &mut Record, thin: bool, source: Option<&Item>) -> Result<()> {
    let image = if source.is_some() { Image::open(draft.image(), true)? } else { Image::create(draft.image())? };
    match (source, record.backing.filesystem()) {
        (Some(_), _) if !thin => image.unshare()?,
        // The only place that formats: an image made a moment ago, which no volume has yet.
        (None, Some(filesystem)) => {
            image.grow(record.size_bytes, true)?;
            mkfs::format(filesystem, &image.path)?;
            Space::of(&image.path)?.require(0)?;
        }
        _ => {}
    }
    if let (Some(_), Some(filesystem)) = (source, record.backing.filesystem()) {
        record.shared_uuid = uuid::renew(filesystem, &image.path, thin)?;
        Space::of(&image.path)?.require(0)?;
    }
    image.grow(record.size_bytes, thin)?;
    image.sync()
}

pub fn describe(id: &str, record: &Record) -> Volume {
    let mut volume = Volume { volume_id: id.to_owned(), capacity_bytes: signed(record.size_bytes), ..Volume::new() };
    volume.volume_context.insert("backing".into(), record.backing.name().into());
    if record.backing == Backing::Directory {
        volume.volume_context.insert("size_enforced".into(), "false".into());
    }
    if let Some(source) = &record.source_volume {
        volume.content_source.mut_or_insert_default().mut_volume().volume_id.clone_from(source);
    }
    if let Some(source) = &record.source_snapshot {
        volume.content_source.mut_or_insert_default().mut_snapshot().snapshot_id.clone_from(source);
    }
    volume
}

pub fn delete(plugin: &Plugin, request: DeleteVolumeRequest) -> Result<DeleteVolumeResponse> {
    let Some(id) = Id::parse(required("volume_id", &request.volume_id)?) else { return Ok(Default::default()) };
    let place = plugin.shelf.place(Kind::Volume, &id);
    let _hold = plugin.busy.hold(&place.0, Use::Change)?;
    if place.shares_data() {
        Targets::load(&place, LoopDevice::find(&place.image())?.as_ref()).require_none()?;
        return plugin.shelf.remove(Kind::Volume, &id).map(|()| Default::default());
    }
    // The record is not read: a volume whose record is damaged can still be removed.
    if files::exists(&place.data())? {
        Targets::load(&place, None).require_none()?;
        if let Some(holder) = holders::of_directory(&place.data())? {
            return Err(fault!(FAILED_PRECONDITION, "the volume is still in use: {holder}"));
        }
        tree::require_no_mounts(&place.0)?;
        plugin.directory_sizes.forget(&request.volume_id);
    }
    loop_device::require_detached(&place.image())?;
    plugin.shelf.remove(Kind::Volume, &id).map(|()| Default::default())
}

pub fn validate(
    plugin: &Plugin,
    request: ValidateVolumeCapabilitiesRequest,
) -> Result<ValidateVolumeCapabilitiesResponse> {
    let id = required("volume_id", &request.volume_id)?;
    let accesses = Access::parse_all(&request.volume_capabilities)?;
    let record = plugin.shelf.get(Kind::Volume, id)?.record;
    let asked = params::ordered(request.parameters.clone());
    let objection = match params::refuse_any(&request.mutable_parameters, MUTABLE).and_then(|()| Params::parse(&asked))
    {
        Err(fault) => Some(fault.message),
        Ok(_) if !asked.is_empty() && !was_made_with(&record, &asked) => {
            Some("the volume was made with other params".into())
        }
        _ => access::first_objection(&accesses, record.backing, plugin.rights()),
    };

    let mut response = ValidateVolumeCapabilitiesResponse::new();
    if let Some(objection) = objection {
        response.message = objection;
    } else {
        let confirmed = response.confirmed.mut_or_insert_default();
        confirmed.volume_capabilities = request.volume_capabilities;
        confirmed.volume_context = request.volume_context;
        confirmed.parameters = request.parameters;
    }
    Ok(response)
}

pub fn expand(plugin: &Plugin, request: ControllerExpandVolumeRequest) -> Result<ControllerExpandVolumeResponse> {
    let id = required("volume_id", &request.volume_id)?;
    let range = request.capacity_range.as_ref().ok_or_else(|| fault!(INVALID_ARGUMENT, "capacity_range is required"));
    let range = Range::parse(range?)?;
    let (item, _hold) = plugin.take(Kind::Volume, id, Use::Change)?;
    item.refuse_view("grow")?;
    let Item { place, mut record, .. } = item;
    if !range.is_met_by(record.size_bytes) {
        let (bytes, thin) = (range.at_least(record.size_bytes)?, record.is_thin()?);
        if record.backing == Backing::Directory {
            Space::of(&place.0)?.require(if thin { 0 } else { bytes.saturating_sub(record.size_bytes) })?;
        } else {
            let image = Image::open(place.image(), true)?;
            image.grow(bytes, thin).and_then(|()| image.sync())?;
        }
        record.size_bytes = bytes;
        record.save(&place.0)?;
    }
    Ok(ControllerExpandVolumeResponse {
        capacity_bytes: signed(record.size_bytes),
        node_expansion_required: record.backing != Backing::Directory,
        ..Default::default()
    })
}

pub fn capacity(plugin: &Plugin, request: GetCapacityRequest) -> Result<GetCapacityResponse> {
    let accesses = request.volume_capabilities.iter().map(Access::parse).collect::<Result<Vec<_>>>()?;
    let thin = Params::parse(&params::ordered(request.parameters))?.is_thin();
    let mut response = GetCapacityResponse::new();
    // There is no room at all for a kind of volume that cannot be made.
    if let Ok(backing) = access::choose_backing(&accesses, None, plugin.rights()) {
        let space = Space::of(&plugin.shelf.root)?;
        response.available_capacity = signed(space.available());
        response.minimum_volume_size.mut_or_insert_default().value = signed(size::minimum(backing));
        if !thin {
            response.maximum_volume_size.mut_or_insert_default().value = signed(space.largest_volume());
        }
    }
    Ok(response)
}
