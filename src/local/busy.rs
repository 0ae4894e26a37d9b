//! Keeps two calls from working on one volume or snapshot at once.

use std::path::{Path, PathBuf};

use parking_lot::Mutex;

use super::fault::{Result, fault};

#[derive(Clone, Copy, PartialEq)]
pub enum Use {
    Read,
    Change,
}

/// The directories that calls in flight are working on. Calls are bounded, so a list will do.
#[derive(Default)]
pub struct Busy(Mutex<Vec<(PathBuf, Use)>>);

pub struct Hold<'a> {
    busy: &'a Busy,
    dir: PathBuf,
}

impl Busy {
    pub fn hold(&self, dir: &Path, wanted: Use) -> Result<Hold<'_>> {
        let mut held = self.0.lock();
        if held.iter().any(|(other, how)| other == dir && (wanted == Use::Change || *how == Use::Change)) {
            return Err(fault!(ABORTED, "another call is working on {}; try again when it has ended", dir.display()));
        }
        held.push((dir.to_owned(), wanted));
        Ok(Hold { busy: self, dir: dir.to_owned() })
    }
}

impl Drop for Hold<'_> {
    fn drop(&mut self) {
        let mut held = self.busy.0.lock();
        if let Some(index) = held.iter().position(|(dir, _)| *dir == self.dir) {
            held.swap_remove(index);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn readers_share_and_a_change_waits_for_the_last_of_them() {
        let (busy, dir) = (Busy::default(), Path::new("a"));
        let (first, second) = (busy.hold(dir, Use::Read).unwrap(), busy.hold(dir, Use::Read).unwrap());
        drop(first);
        assert_eq!(busy.hold(dir, Use::Change).err().unwrap().code, grpcio::RpcStatusCode::ABORTED);
        assert!(busy.hold(Path::new("b"), Use::Change).is_ok());
        drop(second);
        let _change = busy.hold(dir, Use::Change).unwrap();
        assert!(busy.hold(dir, Use::Read).is_err());
    }
}
