//! A manifest's inline secret, from the moment the manifest is submitted until it is accepted or refused.

use std::sync::Arc;

use zeroize::Zeroizing;

use crate::host::Secrets;
use crate::model::SecretName;

/// A value that is not stored yet. Calls that need the secret wait while it exists, so that none goes out with the
/// value of a refused manifest, or without that of an accepted one. Dropping it changes nothing.
pub struct Proposal {
    secrets: Arc<Secrets>,
    name: SecretName,
    value: Zeroizing<String>,
    holds: bool,
}

impl Proposal {
    /// `None` if the secret has this value already. Fails if the value could not be stored.
    pub fn new(secrets: &Arc<Secrets>, name: SecretName, value: Zeroizing<String>) -> Result<Option<Self>, String> {
        if !secrets.would_change(&name, value.as_bytes())? {
            return Ok(None);
        }
        secrets.hold(&name);
        Ok(Some(Self { secrets: secrets.clone(), name, value, holds: true }))
    }

    /// Lets calls go on with the stored value.
    pub fn without_hold(mut self) -> Self {
        self.release();
        self
    }

    pub fn store(self) -> Result<(), String> {
        self.secrets.set(&self.name, self.value.as_bytes())
    }

    fn release(&mut self) {
        if std::mem::take(&mut self.holds) {
            self.secrets.release(&self.name);
        }
    }
}

impl Drop for Proposal {
    fn drop(&mut self) {
        self.release();
    }
}
