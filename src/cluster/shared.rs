//! What the link's threads have in common.

use std::sync::Arc;

use parking_lot::Mutex;

use super::faults::{Faults, Sink};
use super::keyspace::Keyspace;
use super::progress::Progress;
use super::route::Route;
use crate::model::Lease;

pub struct Shared {
    pub keyspace: Keyspace,
    pub route: Route,
    pub progress: Progress,
    pub faults: Arc<Faults>,
    pub lease: Mutex<Option<Lease>>,
    pub sink: Sink,
}
