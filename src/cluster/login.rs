//! The user that this node is to etcd, and the token that etcd last gave it.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use zeroize::Zeroizing;

use super::seal::read_private_file;
use crate::config::LoginConfig;
use crate::limits;

pub type Token = Arc<Zeroizing<String>>;

/// Shared by the connections to all members, since any of them takes a token that another gave.
pub struct Login {
    user: String,
    password_file: PathBuf,
    token: Mutex<Option<Token>>,
}

impl Login {
    pub fn new(config: &LoginConfig) -> Result<Self, String> {
        read_password(&config.password_file)?;
        Ok(Self { user: config.user.clone(), password_file: config.password_file.clone(), token: Mutex::default() })
    }

    pub fn user(&self) -> &str {
        &self.user
    }

    /// Read for each login, so that a new password needs no restart.
    pub fn password(&self) -> Result<Zeroizing<String>, String> {
        read_password(&self.password_file)
    }

    pub fn token(&self) -> Option<Token> {
        self.token.lock().clone()
    }

    pub fn set_token(&self, token: Option<Token>) {
        *self.token.lock() = token;
    }
}

/// The file's one line. Spaces are part of a password; a line end and a byte order mark are not.
fn read_password(path: &Path) -> Result<Zeroizing<String>, String> {
    let contents = read_private_file(path, limits::KEY_FILE_BYTES)?;
    let text = str::from_utf8(&contents).unwrap_or_default();
    let password = text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']);
    if password.is_empty() || password.contains(['\n', '\0']) {
        return Err(format!("{path:?} holds no password: cluster.password_file takes one line of UTF-8 text"));
    }
    Ok(Zeroizing::new(password.to_owned()))
}

#[cfg(test)]
mod tests {
    use std::fs::{self, Permissions};
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    fn read(contents: &[u8], mode: u32) -> Result<String, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, contents).unwrap();
        fs::set_permissions(&file, Permissions::from_mode(mode)).unwrap();
        read_password(file.path()).map(|password| password.to_string())
    }

    #[test]
    fn a_password_is_its_line_however_it_was_saved() {
        for saved in ["pass word ", "pass word \n", "\u{feff}pass word \r\n\r\n"] {
            assert_eq!(read(saved.as_bytes(), 0o600).unwrap(), "pass word ");
        }
    }

    #[test]
    fn anything_else_is_refused_and_not_quoted() {
        for wrong in [&b""[..], b"\n", b"hunter2\nhunter3", b"\xff\xfeh\0u\0"] {
            let refusal = read(wrong, 0o600).unwrap_err();
            assert!(refusal.contains("one line") && !refusal.contains("hunter"), "{refusal}");
        }
        assert!(read(b"hunter2", 0o644).unwrap_err().contains("chmod"));
    }
}
