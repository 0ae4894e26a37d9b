//! The layout of the data directory. Things are built in `scratch` and die there; each enters or leaves its place
//! by one rename, so whatever is found in place is whole.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use super::fault::{Context, Result, fault};
use super::id::Id;
use super::image::Image;
use super::record::Record;
use super::{files, tree};

/// Between a group's id and a member's number, in the member's snapshot id.
pub const MEMBER_SEPARATOR: char = '@';

#[derive(Clone, Copy)]
pub enum Kind {
    Volume,
    Snapshot,
    Group,
}

impl Kind {
    pub fn noun(self) -> &'static str {
        match self {
            Kind::Volume => "volume",
            Kind::Snapshot => "snapshot",
            Kind::Group => "group",
        }
    }
}

/// The directory of one volume or snapshot.
pub struct Place(pub PathBuf);

impl Place {
    pub fn image(&self) -> PathBuf {
        self.0.join("image")
    }

    pub fn data(&self) -> PathBuf {
        self.0.join("data")
    }

    pub fn spare(&self) -> PathBuf {
        self.0.join("spare")
    }

    /// Whether its data is a view's link, and has another name that others may be reading it by.
    pub fn shares_data(&self) -> bool {
        let has_other_name = self.data().is_symlink() || self.image().metadata().is_ok_and(|found| found.nlink() > 1);
        has_other_name && Record::load(&self.0).is_ok_and(|record| record.is_some_and(|record| record.is_link))
    }

    /// Whether `file` is directly in a directory named as this one is, wherever the data directory was at the time.
    pub fn once_held(&self, file: &Path) -> bool {
        let kind_and_id = self.0.iter().rev().take(2);
        file.iter().rev().skip(1).take(2).eq(kind_and_id)
    }
}

/// A volume or snapshot that exists.
pub struct Item {
    pub id: String,
    pub place: Place,
    pub record: Record,
}

impl Item {
    pub fn open_image(&self, writable: bool) -> Result<Image> {
        let image = Image::open(self.place.image(), writable)?;
        if image.length()? < self.record.size_bytes {
            return Err(fault!(DATA_LOSS, "{} has been cut short; restore it from a copy", image.path.display()));
        }
        Ok(image)
    }

    /// `act` is what a view cannot do, as in "grow".
    pub fn refuse_view(&self, act: &str) -> Result<()> {
        if self.record.is_view() != Ok(true) {
            return Ok(());
        }
        Err(fault!(INVALID_ARGUMENT, "{} is a view of a snapshot, and cannot {act}; use the snapshot itself", self.id))
    }

    /// A full disk must not keep a preallocated volume from mounting. A debt that stays on record is only paid again.
    pub fn note_debt_paid(&self) {
        self.tolerate(self.record.save(&self.place.0));
    }

    /// Logs a failure that need not stop the mount. True if there was none.
    pub fn tolerate(&self, result: Result<()>) -> bool {
        result.inspect_err(|fault| log::warn!("local: volume {}: {}", self.id, fault.message)).is_ok()
    }
}

pub struct Shelf {
    pub root: PathBuf,
}

impl Shelf {
    fn dir(&self, kind: Kind) -> PathBuf {
        self.root.join(format!("{}s", kind.noun()))
    }

    fn scratch(&self) -> PathBuf {
        self.root.join("scratch")
    }

    pub fn place(&self, kind: Kind, id: &Id) -> Place {
        Place(self.dir(kind).join(id.as_str()))
    }

    /// Where the thing with this id would be; `None` if it is no id of ours.
    pub fn locate(&self, kind: Kind, id: &str) -> Option<Place> {
        match (kind, id.split_once(MEMBER_SEPARATOR)) {
            (Kind::Snapshot, Some((group, member))) => {
                Some(Place(self.place(Kind::Group, &Id::parse(group)?).0.join(Id::parse(member)?.as_str())))
            }
            _ => Some(self.place(kind, &Id::parse(id)?)),
        }
    }

    pub fn find(&self, kind: Kind, id: &str) -> Result<Option<Item>> {
        let Some(place) = self.locate(kind, id) else { return Ok(None) };
        Ok(Record::load(&place.0)?.map(|record| Item { id: id.to_owned(), place, record }))
    }

    pub fn get(&self, kind: Kind, id: &str) -> Result<Item> {
        self.find(kind, id)?
            .ok_or_else(|| fault!(NOT_FOUND, "there is no {} {id:?} in {}", kind.noun(), self.root.display()))
    }

    pub fn ids(&self, kind: Kind) -> Result<Vec<String>> {
        let mut ids = files::names(&self.dir(kind))?;
        ids.retain(|id| Id::parse(id).is_some());
        Ok(ids)
    }

    /// With the members of groups.
    pub fn snapshot_ids(&self) -> Result<Vec<String>> {
        let mut ids = self.ids(Kind::Snapshot)?;
        for group in self.ids(Kind::Group)? {
            ids.extend(self.members(&group)?);
        }
        Ok(ids)
    }

    /// The snapshot ids of a group's members, in the order they were asked for.
    pub fn members(&self, group: &str) -> Result<Vec<String>> {
        let count =
            self.locate(Kind::Group, group).map_or(Ok(0), |place| files::names(&place.0).map(|all| all.len()))?;
        Ok((0..count).map(|number| format!("{group}{MEMBER_SEPARATOR}{number}")).collect())
    }

    /// Runs `fill` on a new directory, and puts that in place once it has returned. `fill` flushes what it writes.
    pub fn build(&self, kind: Kind, id: &Id, fill: &mut dyn FnMut(&Place) -> Result<()>) -> Result<()> {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        files::ensure_dir(&self.scratch())?;
        files::ensure_dir(&self.dir(kind))?;
        // Never a name used before: a mkfs that outlived a crashed agent may yet open the path it was given.
        let time = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
        let draft = Place(self.scratch().join(format!("new-{time}-{}", SERIAL.fetch_add(1, Ordering::Relaxed))));
        fs::create_dir(&draft.0).context("create", &draft.0)?;

        let place = self.place(kind, id).0;
        let built = fill(&draft).and_then(|()| fs::rename(&draft.0, &place).context("create", &place));
        if built.is_err() {
            erase_or_warn(&draft.0);
        }
        built.and_then(|()| self.settle(kind))
    }

    /// Flushes the last rename. A repeated call does so too, as the first may have ended just before it.
    pub fn settle(&self, kind: Kind) -> Result<()> {
        if files::exists(&self.dir(kind))? { files::sync(&self.dir(kind)) } else { Ok(()) }
    }

    pub fn remove(&self, kind: Kind, id: &Id) -> Result<()> {
        let (place, trash) = (self.place(kind, id).0, self.scratch().join(format!("{}-{id}", kind.noun())));
        if files::exists(&place)? {
            files::ensure_dir(&self.scratch())?;
            tree::remove(&trash)?;
            fs::rename(&place, &trash).context("remove", &place)?;
        }
        self.settle(kind)?;
        tree::remove(&trash)
    }

    /// Frees what a crash left half made or half removed. No call may be running.
    pub fn sweep(&self) -> Result<()> {
        let leftovers = files::names(&self.scratch())?;
        if !leftovers.is_empty()
            && let Err(fault) = tree::require_no_mounts(&self.scratch())
        {
            log::warn!("local: scratch is not emptied: {}", fault.message);
            return Ok(());
        }
        for name in leftovers {
            erase_or_warn(&self.scratch().join(name));
        }
        Ok(())
    }
}

fn erase_or_warn(dir: &Path) {
    if let Err(fault) = tree::remove(dir) {
        log::warn!("local: {}", fault.message);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_build_leaves_nothing() {
        let root = tempfile::tempdir().unwrap();
        let shelf = Shelf { root: root.path().into() };
        let failed = shelf.build(Kind::Volume, &Id::for_name("db"), &mut |draft| {
            files::create(&draft.image())?;
            Err(fault!(INTERNAL, "mkfs died"))
        });
        assert!(failed.is_err());
        assert!(shelf.ids(Kind::Volume).unwrap().is_empty());
        assert!(files::names(&shelf.scratch()).unwrap().is_empty());
    }

    #[test]
    fn no_id_leads_out_of_the_data_directory() {
        let shelf = Shelf { root: "/data".into() };
        assert_eq!(shelf.locate(Kind::Snapshot, "g@1").unwrap().0, Path::new("/data/groups/g/1"));
        for id in ["g@..", "..@1", "g@1@2", "g@", "../volumes/db"] {
            assert!(shelf.locate(Kind::Snapshot, id).is_none(), "{id}");
        }
        assert!(shelf.locate(Kind::Volume, "g@1").is_none());
    }
}
