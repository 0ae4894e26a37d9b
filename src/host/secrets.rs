//! Turns the names of secrets into their values, and keeps the files that hold them.

mod remembered;

use std::collections::BTreeMap;
use std::fmt;
use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::{Condvar, Mutex, RwLock};
use zeroize::Zeroizing;

use self::remembered::{Remembered, Value};
use crate::limits;
use crate::model::{SealedSecret, SecretName, SecretRefs};

const BOM: &str = "\u{feff}";
/// The longest file that can hold a value within the limit.
const FILE_BYTES: usize = limits::CSI_MAP_BYTES + BOM.len() + "\r\n".len();

/// How long a call waits for a held secret. A hold lasts for one commit and one sync.
const HOLD_WAIT: Duration = Duration::from_secs(10);

type Bytes = Zeroizing<Vec<u8>>;

/// One for the process, like the log that is scrubbed with it.
static REMEMBERED: Mutex<Remembered> = Mutex::new(Remembered::new());
static HAS_READ_ALL: AtomicBool = AtomicBool::new(false);

/// Encrypts secrets with a key that every node of a cluster has.
pub trait Seal: Send + Sync {
    fn seal(&self, name: &SecretName, value: &[u8]) -> Result<String, String>;
    fn open(&self, secret: &SealedSecret) -> Result<Zeroizing<Vec<u8>>, String>;
}

/// Values by CSI key. They print redacted and are wiped on drop.
#[derive(Default)]
pub struct Resolved(Vec<(String, Zeroizing<String>)>);

impl Resolved {
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(key, value)| (key.as_str(), value.as_str()))
    }
}

impl fmt::Debug for Resolved {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "<{} secrets>", self.0.len())
    }
}

/// Looks for a secret among systemd's credentials, then the cluster's sealed secrets, then our own files.
pub struct Secrets {
    dir: PathBuf,
    credentials: Option<PathBuf>,
    sealed: RwLock<BTreeMap<SecretName, SealedSecret>>,
    seal: Option<Box<dyn Seal>>,
    /// Writers share one temporary file.
    writing: Mutex<()>,
    /// The secrets that may be about to change, once for each hold.
    held: Mutex<Vec<SecretName>>,
    released: Condvar,
}

impl Secrets {
    pub fn new(secrets_dir: PathBuf, credentials_dir: Option<PathBuf>) -> Self {
        Self {
            dir: secrets_dir,
            credentials: credentials_dir,
            sealed: RwLock::default(),
            seal: None,
            writing: Mutex::default(),
            held: Mutex::default(),
            released: Condvar::new(),
        }
    }

    pub fn with_seal(self, seal: Box<dyn Seal>) -> Self {
        Self { seal: Some(seal), ..self }
    }

    /// Replaces the whole set of the cluster's secrets.
    pub fn set_sealed(&self, secrets: Vec<SealedSecret>) {
        for secret in secrets.iter().filter(|secret| self.sealed.read().get(&secret.name) != Some(secret)) {
            if let Some(Ok(value)) = self.seal.as_ref().map(|seal| seal.open(secret)) {
                remember(&secret.name, &value);
            }
        }
        *self.sealed.write() = secrets.into_iter().map(|secret| (secret.name.clone(), secret)).collect();
    }

    pub fn sealed(&self, name: &SecretName) -> Option<SealedSecret> {
        self.sealed.read().get(name).cloned()
    }

    /// Reads every secret, so that text can be scrubbed of those that an earlier run gave to a plugin.
    pub fn remember_all(&self) {
        for dir in [Some(&self.dir), self.credentials.as_ref()].into_iter().flatten() {
            let mut found = BTreeMap::new();
            // What cannot be read is reported by the call that needs it.
            let _ = list_into(&mut found, dir, "file");
            for name in found.keys() {
                if let Ok(Some(value)) = read(&dir.join(name.as_str())) {
                    remember(name, &value);
                }
            }
        }
        HAS_READ_ALL.store(true, Ordering::Release);
    }

    /// Reads those of `names` that have not been read yet.
    pub fn remember_new(&self, names: &[SecretName]) {
        for name in names.iter().filter(|name| !Self::remembers(name)) {
            let _ = self.value(name);
        }
    }

    /// Has text scrubbed of a value that is not a stored secret.
    pub fn remember_unnamed(value: &str) {
        REMEMBERED.lock().add_unnamed(value);
    }

    pub fn remembers(name: &SecretName) -> bool {
        REMEMBERED.lock().knows(name)
    }

    /// Whether [`Self::remember_all`] has returned.
    pub fn remembers_all() -> bool {
        HAS_READ_ALL.load(Ordering::Acquire)
    }

    /// All that must not be shown, in order. It waits for no disk.
    pub fn remembered() -> Arc<[Value]> {
        REMEMBERED.lock().sorted()
    }

    /// Makes calls that need this secret wait, until a [`Self::release`]. Meanwhile it does not count as missing.
    pub fn hold(&self, name: &SecretName) {
        self.held.lock().push(name.clone());
    }

    pub fn release(&self, name: &SecretName) {
        let mut held = self.held.lock();
        if let Some(index) = held.iter().position(|other| other == name) {
            held.swap_remove(index);
        }
        self.released.notify_all();
    }

    /// Waits until none of these secrets is held. Fails if that takes too long.
    pub fn await_release(&self, refs: &SecretRefs) -> Result<(), String> {
        let first_held = |held: &[SecretName]| refs.values().find(|name| held.contains(name));
        let mut held = self.held.lock();
        self.released.wait_while_for(&mut held, |held| first_held(held).is_some(), HOLD_WAIT);
        match first_held(&held) {
            Some(name) => Err(format!("secret {name} is being stored from a manifest; berth tries again by itself")),
            None => Ok(()),
        }
    }

    /// `None` if there is no key to seal with.
    pub fn seal(&self, name: &SecretName, value: &[u8]) -> Option<Result<SealedSecret, String>> {
        let seal = self.seal.as_ref()?;
        let sealed = self.check_new(name, value).and_then(|()| seal.seal(name, value));
        Some(sealed.map(|sealed| SealedSecret { name: name.clone(), sealed }))
    }

    /// All of the values, or an error that names every secret at fault.
    pub fn resolve(&self, refs: &SecretRefs) -> Result<Resolved, String> {
        let (resolved, faults) = self.resolve_some(refs);
        if !faults.is_empty() {
            return Err(faults.join("; "));
        }
        match resolved.iter().map(|(key, value)| key.len() + value.len()).sum() {
            0..=limits::CSI_MAP_BYTES => Ok(resolved),
            bytes => Err(format!(
                "the secrets and their keys have {bytes} bytes together, and CSI allows {}; use fewer or shorter ones",
                limits::CSI_MAP_BYTES
            )),
        }
    }

    /// The values that can be had, and what is wrong with the rest.
    fn resolve_some(&self, refs: &SecretRefs) -> (Resolved, Vec<String>) {
        let (mut resolved, mut faults, mut missing) = (Resolved::default(), Vec::new(), Vec::new());
        for (key, name) in refs {
            match self.value(name) {
                Ok(Some(value)) => resolved.0.push((key.clone(), value)),
                Ok(None) if missing.contains(&name.as_str()) => {}
                Ok(None) => missing.push(name.as_str()),
                Err(fault) => faults.push(fault),
            }
        }
        if !missing.is_empty() {
            faults.push(format!("missing secrets: {}; store each with `berth secret set NAME`", missing.join(", ")));
        }
        (resolved, faults)
    }

    /// Those of `names` that are nowhere, each once.
    pub fn missing(&self, names: &mut dyn Iterator<Item = &SecretName>) -> Vec<SecretName> {
        let mut missing = Vec::new();
        for name in names {
            let found = self.credential(name).is_some()
                || self.sealed.read().contains_key(name)
                || self.held.lock().contains(name)
                || self.dir.join(name.as_str()).exists();
            if !found && !missing.contains(name) {
                missing.push(name.clone());
            }
        }
        missing
    }

    /// Stores the value durably. A power cut leaves the old value or the new one.
    pub fn set(&self, name: &SecretName, value: &[u8]) -> Result<(), String> {
        let _alone = self.writing.lock();
        if let Some(path) = self.file_to_change(name, value)? {
            self.replace(&path, value).map_err(|error| cannot_write(&path, &error))?;
        }
        remember(name, value);
        Ok(())
    }

    /// Whether [`Self::set`] would change the secret. It fails where that would, as far as can be known beforehand.
    pub fn would_change(&self, name: &SecretName, value: &[u8]) -> Result<bool, String> {
        let _alone = self.writing.lock();
        let Some(path) = self.file_to_change(name, value)? else { return Ok(false) };
        let trial = self.create_temporary().and_then(|mut file| file.write_all(&vec![0; value.len()]));
        let _ = fs::remove_file(self.temporary());
        trial.map(|()| true).map_err(|error| cannot_write(&path, &error))
    }

    /// `None` if the file has this value already.
    fn file_to_change(&self, name: &SecretName, value: &[u8]) -> Result<Option<PathBuf>, String> {
        self.check_new(name, value)?;
        if self.sealed.read().contains_key(name) {
            return Err(format!("secret {name} belongs to the cluster; set it on a node that has secret_key_file"));
        }
        let path = self.dir.join(name.as_str());
        let is_unchanged = matches!(read(&path), Ok(Some(old)) if *old == value);
        Ok((!is_unchanged).then_some(path))
    }

    /// Whether there was a file to remove.
    pub fn remove(&self, name: &SecretName) -> Result<bool, String> {
        self.refuse_credential(name)?;
        let path = self.dir.join(name.as_str());
        match fs::remove_file(&path).and_then(|()| File::open(&self.dir)?.sync_all()) {
            Ok(()) => Ok(true),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
            Err(error) => Err(format!("cannot remove {}: {error}", path.display())),
        }
    }

    /// Every secret in order of name, with the place that its value would come from.
    pub fn list(&self) -> Result<Vec<(SecretName, &'static str)>, String> {
        let mut found = BTreeMap::new();
        list_into(&mut found, &self.dir, "file")?;
        for name in self.sealed.read().keys() {
            found.insert(name.clone(), "cluster");
        }
        if let Some(dir) = &self.credentials {
            list_into(&mut found, dir, "credential")?;
        }
        Ok(found.into_iter().collect())
    }

    fn credential(&self, name: &SecretName) -> Option<PathBuf> {
        Some(self.credentials.as_ref()?.join(name.as_str())).filter(|path| path.exists())
    }

    fn refuse_credential(&self, name: &SecretName) -> Result<(), String> {
        self.credential(name).map_or(Ok(()), |path| {
            Err(format!(
                "secret {name} is the systemd credential {}, which comes before any stored value; change it in the unit",
                path.display()
            ))
        })
    }

    fn check_new(&self, name: &SecretName, value: &[u8]) -> Result<(), String> {
        text(name, value)?;
        self.refuse_credential(name)
    }

    fn value(&self, name: &SecretName) -> Result<Option<Zeroizing<String>>, String> {
        let bytes = match (self.credential(name), self.sealed(name), &self.seal) {
            (None, Some(secret), Some(seal)) => Some(seal.open(&secret)?),
            (None, Some(_), None) => {
                return Err(format!(
                    "secret {name} is sealed with the cluster's key; set secret_key_file on this node"
                ));
            }
            (credential, ..) => {
                let path = credential.unwrap_or_else(|| self.dir.join(name.as_str()));
                read(&path).map_err(|error| format!("cannot read secret {name} from {}: {error}", path.display()))?
            }
        };
        bytes.as_ref().inspect(|bytes| remember(name, bytes));
        bytes.map(|bytes| text(name, &bytes).map(|text| Zeroizing::new(text.to_owned()))).transpose()
    }

    fn replace(&self, path: &Path, value: &[u8]) -> io::Result<()> {
        let (mut file, temporary) = (self.create_temporary()?, self.temporary());
        let written = file.write_all(value).and_then(|()| file.sync_all()).and_then(|()| fs::rename(&temporary, path));
        written.inspect_err(|_| drop(fs::remove_file(&temporary)))?;
        File::open(&self.dir)?.sync_all()
    }

    /// No secret's name starts with a dot.
    fn temporary(&self) -> PathBuf {
        self.dir.join(".new")
    }

    fn create_temporary(&self) -> io::Result<File> {
        if !self.dir.is_dir() {
            DirBuilder::new().recursive(true).mode(0o700).create(&self.dir)?;
            File::open(self.dir.join(".."))?.sync_all()?;
        }
        // What a power cut left here would make `create_new` fail.
        let _ = fs::remove_file(self.temporary());
        OpenOptions::new().write(true).create_new(true).mode(0o600).open(self.temporary())
    }
}

fn cannot_write(path: &Path, error: &io::Error) -> String {
    format!("cannot write {}: {error}", path.display())
}

fn remember(name: &SecretName, bytes: &[u8]) {
    if let Ok(value) = text(name, bytes) {
        REMEMBERED.lock().add(name, value);
    }
}

/// Reads at most one byte more than can be valid, into a buffer that never moves and so leaves no copy.
fn read(path: &Path) -> io::Result<Option<Bytes>> {
    let file = match OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        opened => opened?,
    };
    if !file.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let mut bytes = Zeroizing::new(Vec::with_capacity(2 * FILE_BYTES));
    file.take(FILE_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    Ok(Some(bytes))
}

/// The value without what editors and `echo` add.
pub fn text<'a>(name: &SecretName, bytes: &'a [u8]) -> Result<&'a str, String> {
    let bytes = bytes.strip_prefix(BOM.as_bytes()).unwrap_or(bytes);
    let bytes = bytes.strip_suffix(b"\r\n").or(bytes.strip_suffix(b"\n")).unwrap_or(bytes);
    if bytes.len() > limits::CSI_MAP_BYTES {
        return Err(format!("secret {name} is longer than the {} bytes that CSI allows", limits::CSI_MAP_BYTES));
    }
    str::from_utf8(bytes).map_err(|_| {
        format!("secret {name} is not UTF-8 text, which CSI requires; save it as UTF-8, or in base64 if it is binary")
    })
}

fn list_into(found: &mut BTreeMap<SecretName, &'static str>, dir: &Path, place: &'static str) -> Result<(), String> {
    let fault = |error| format!("cannot list {}: {error}", dir.display());
    let entries = match fs::read_dir(dir) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        entries => entries.map_err(fault)?,
    };
    for entry in entries {
        let entry = entry.map_err(fault)?;
        if let (Ok(name), true) = (entry.file_name().to_string_lossy().parse(), entry.path().is_file()) {
            found.insert(name, place);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    fn name(text: &str) -> SecretName {
        text.parse().unwrap()
    }

    fn fresh() -> (tempfile::TempDir, Secrets) {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir(root.path().join("credentials")).unwrap();
        let secrets = Secrets::new(root.path().join("secrets"), Some(root.path().join("credentials")));
        (root, secrets)
    }

    fn values(secrets: &Secrets, names: &[&str]) -> Result<Vec<String>, String> {
        let resolved = secrets.resolve(&names.iter().map(|text| (text.to_string(), name(text))).collect())?;
        assert_eq!(format!("{resolved:?}"), format!("<{} secrets>", names.len()));
        Ok(resolved.iter().map(|(_, value)| value.to_owned()).collect())
    }

    #[test]
    fn drops_only_what_an_editor_adds() {
        let (_root, secrets) = fresh();
        for (saved, sent) in [("pw\n", "pw"), ("\u{feff}pw\r\n", "pw"), (" pw \n\n", " pw \n"), ("", "")] {
            secrets.set(&name("a"), saved.as_bytes()).unwrap();
            assert_eq!(values(&secrets, &["a"]).unwrap(), [sent]);
        }
    }

    #[test]
    fn files_are_private_and_not_rewritten_in_vain() {
        let (root, secrets) = fresh();
        let status = |path| fs::metadata(root.path().join(path)).unwrap();
        secrets.set(&name("a"), b"pw").unwrap();
        let first = status("secrets/a");
        secrets.set(&name("a"), b"pw").unwrap();
        assert_eq!((status("secrets").mode() & 0o777, first.mode() & 0o777), (0o700, 0o600));
        assert_eq!(status("secrets/a").ino(), first.ino());
        assert_eq!((secrets.remove(&name("a")), secrets.remove(&name("a"))), (Ok(true), Ok(false)));
    }

    #[test]
    fn names_every_fault_and_does_not_wait_on_a_pipe() {
        let (root, secrets) = fresh();
        let place = |file| root.path().join("credentials").join(file);
        rustix::fs::mkfifoat(rustix::fs::CWD, place("pipe"), 0o600.into()).unwrap();
        fs::write(place("binary"), b"\xff\xfep\0").unwrap();
        fs::write(place("long"), [b'x'; 100_000]).unwrap();
        let fault = values(&secrets, &["pipe", "binary", "long", "one", "two"]).unwrap_err();
        for part in ["not a regular file", "binary is not UTF-8", "long is longer", "missing secrets: one, two"] {
            assert!(fault.contains(part), "{fault}");
        }
    }

    #[test]
    fn credentials_come_before_sealed_secrets_and_those_before_files() {
        struct Plain;
        impl Seal for Plain {
            fn seal(&self, _: &SecretName, value: &[u8]) -> Result<String, String> {
                Ok(String::from_utf8_lossy(value).into())
            }
            fn open(&self, secret: &SealedSecret) -> Result<Bytes, String> {
                Ok(Zeroizing::new(secret.sealed.clone().into()))
            }
        }
        let (root, secrets) = fresh();
        let secrets = secrets.with_seal(Box::new(Plain));
        for text in ["a", "b", "c"] {
            secrets.set(&name(text), b"file").unwrap();
        }
        secrets.set_sealed(["a", "b"].map(|text| secrets.seal(&name(text), b"cluster\n").unwrap().unwrap()).into());
        fs::write(root.path().join("credentials/a"), "credential").unwrap();
        let places = ["credential", "cluster", "file"];
        assert_eq!(values(&secrets, &["a", "b", "c"]).unwrap(), places);
        assert_eq!(secrets.list().unwrap().iter().map(|entry| entry.1).collect::<Vec<_>>(), places);
        assert!(secrets.set(&name("a"), b"new").unwrap_err().contains("systemd credential"));
        assert_eq!(secrets.missing(&mut ["a", "b", "c", "d", "d"].map(name).iter()), [name("d")]);
    }
}
