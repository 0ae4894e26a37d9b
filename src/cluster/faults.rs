//! Merges what is wrong in each of the link's jobs into one `Fault`, and tells the engine when it changes.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::model::FromEtcd;

/// Takes what the link has to tell the engine. It is called from the link's own threads only.
pub type Sink = Arc<dyn Fn(FromEtcd) + Send + Sync>;

/// An earlier one hides the later ones.
#[derive(Clone, Copy)]
pub enum Part {
    Route,
    Records,
    Lease,
    Writes,
}

pub struct Faults {
    by_part: Mutex<[Option<String>; 4]>,
    sink: Sink,
}

impl Faults {
    pub fn new(sink: Sink) -> Self {
        Self { by_part: Mutex::default(), sink }
    }

    pub fn set(&self, part: Part, fault: Option<String>) {
        let first = |faults: &[Option<String>]| faults.iter().flatten().next().cloned();
        // Held until the engine is told, so that it hears of changes in the order they happened.
        let mut by_part = self.by_part.lock();
        let before = first(&*by_part);
        by_part[part as usize] = fault;
        let after = first(&*by_part);
        if after != before {
            (self.sink)(FromEtcd::Fault(after));
        }
    }
}
