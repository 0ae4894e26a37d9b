//! Seals secrets for etcd with XChaCha20-Poly1305, under a key that every node has in a file.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;

use chacha20poly1305::aead::{Aead, KeyInit, Payload};
use chacha20poly1305::{XChaCha20Poly1305, XNonce};
use rustix::rand::{GetRandomFlags, getrandom};
use zeroize::Zeroizing;

use crate::host::Seal;
use crate::limits;
use crate::model::{SealedSecret, SecretName};

const KEY_BYTES: usize = 32;
const NONCE_BYTES: usize = 24;

type Bytes = Zeroizing<Vec<u8>>;

struct Cipher(XChaCha20Poly1305);

pub fn seal_from_file(path: &Path) -> Result<Box<dyn Seal>, String> {
    let contents = read_private_file(path, limits::KEY_FILE_BYTES)?;
    let cipher = parse_key(&contents).and_then(|key| XChaCha20Poly1305::new_from_slice(&key).ok());
    let advice = "it must hold 32 bytes, raw or as hex or base64; `openssl rand -hex 32` makes one";
    Ok(Box::new(Cipher(cipher.ok_or_else(|| format!("{path:?} is not a key: {advice}"))?)))
}

impl Seal for Cipher {
    /// The name is bound to the value, so that whoever can write to etcd cannot swap two secrets.
    fn seal(&self, name: &SecretName, value: &[u8]) -> Result<String, String> {
        let mut nonce = XNonce::default();
        fill_random(&mut nonce)?;
        let sealed = self.0.encrypt(&nonce, Payload { msg: value, aad: name.as_str().as_bytes() });
        let sealed = sealed.map_err(|_| format!("secret {name} is too long to seal"))?;
        Ok(nonce.iter().chain(&sealed).map(|byte| format!("{byte:02x}")).collect())
    }

    fn open(&self, secret: &SealedSecret) -> Result<Bytes, String> {
        let name = &secret.name;
        let opened = from_hex(secret.sealed.as_bytes()).and_then(|bytes| {
            let (nonce, sealed) = bytes.split_first_chunk::<NONCE_BYTES>()?;
            self.0.decrypt(nonce.into(), Payload { msg: sealed, aad: name.as_str().as_bytes() }).ok()
        });
        opened.map(Zeroizing::new).ok_or_else(|| {
            format!(
                "secret {name} was sealed with another key, or is damaged: give every node the same \
                 secret_key_file, or run `berth secret set {name}` again"
            )
        })
    }
}

pub fn read_private_file(path: &Path, limit: usize) -> Result<Bytes, String> {
    let (contents, mode) = read_key_file(path, limit)?;
    if mode & 0o007 != 0 {
        return Err(format!("the key file {path:?} is open to every user (mode {:03o}): chmod 600 it", mode & 0o777));
    }
    Ok(contents)
}

/// The file's contents and mode.
pub fn read_key_file(path: &Path, limit: usize) -> Result<(Bytes, u32), String> {
    let read = || {
        // Opening a FIFO would otherwise wait for a writer.
        let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
        let metadata = file.metadata()?;
        if !metadata.is_file() || metadata.len() > limit as u64 {
            return Err(io::Error::other(format!("it is not a file of at most {limit} bytes")));
        }
        // With room for all of it, no copy is left behind in freed memory.
        let mut contents = Zeroizing::new(Vec::with_capacity(metadata.len() as usize + 1));
        file.take(limit as u64).read_to_end(&mut contents)?;
        Ok((contents, metadata.permissions().mode()))
    };
    read().map_err(|error| format!("cannot read {path:?}, which the [cluster] table names: {error}"))
}

pub fn fill_random(mut buffer: &mut [u8]) -> Result<(), String> {
    while !buffer.is_empty() {
        let filled = rustix::io::retry_on_intr(|| getrandom(&mut *buffer, GetRandomFlags::empty()))
            .map_err(|error| format!("the kernel gives no random numbers: {error}"))?;
        buffer = &mut buffer[filled..];
    }
    Ok(())
}

fn parse_key(contents: &[u8]) -> Option<Bytes> {
    // Raw bytes can look like white space, so only what follows the first 32 is taken for it.
    if let Some((raw, b"" | b"\n" | b"\r\n")) = contents.split_at_checked(KEY_BYTES) {
        return Some(Zeroizing::new(raw.to_vec()));
    }
    let mut text = Zeroizing::new(contents.strip_prefix(b"\xef\xbb\xbf").unwrap_or(contents).to_vec());
    text.retain(|byte| !byte.is_ascii_whitespace());
    [from_hex(&text), from_base64(&text)].into_iter().flatten().find(|key| key.len() == KEY_BYTES)
}

fn from_hex(text: &[u8]) -> Option<Bytes> {
    unpack(text, 4, |digit| char::from(digit).to_digit(16)).filter(|_| text.len().is_multiple_of(2))
}

/// Either alphabet, padded or not.
fn from_base64(text: &[u8]) -> Option<Bytes> {
    unpack(text.strip_suffix(b"=").unwrap_or(text), 6, |digit| match digit {
        b'A'..=b'Z' => Some(u32::from(digit - b'A')),
        b'a'..=b'z' => Some(u32::from(digit - b'a') + 26),
        b'0'..=b'9' => Some(u32::from(digit - b'0') + 52),
        b'+' | b'-' => Some(62),
        b'/' | b'_' => Some(63),
        _ => None,
    })
}

/// Joins digits of `width` bits into bytes.
fn unpack(text: &[u8], width: u32, value: fn(u8) -> Option<u32>) -> Option<Bytes> {
    let mut bytes = Zeroizing::new(Vec::with_capacity(text.len()));
    let (mut bits, mut count) = (0, 0);
    for &digit in text {
        (bits, count) = (bits << width | value(digit)?, count + width);
        if count >= 8 {
            count -= 8;
            bytes.push((bits >> count) as u8);
        }
    }
    Some(bytes)
}

#[cfg(test)]
mod tests {
    use std::fs::{self, Permissions};

    use super::*;

    const HEX: &str = "200a02030405060708090a0b0c0d0e0f101112131415161718191a1bfbff1e0a";
    const BASE64: &str = "IAoCAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaG/v/Hgo=";

    fn load(contents: &[u8], mode: u32) -> Result<Box<dyn Seal>, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, contents).unwrap();
        fs::set_permissions(&file, Permissions::from_mode(mode)).unwrap();
        seal_from_file(file.path())
    }

    fn sealed(name: &str, value: &[u8]) -> SealedSecret {
        let name = name.parse().unwrap();
        SealedSecret { sealed: load(HEX.as_bytes(), 0o600).unwrap().seal(&name, value).unwrap(), name }
    }

    #[test]
    fn every_spelling_of_a_key_opens_the_same_secret() {
        let secret = sealed("password", b"hunter2");
        let raw = from_hex(HEX.as_bytes()).unwrap().to_vec();
        let spellings = [
            [&raw[..], b"\n"].concat(),
            raw,
            format!("\u{feff} {}\r\n", HEX.to_uppercase()).into(),
            format!("{}\n{}\n", &HEX[..60], &HEX[60..]).into(),
            format!("{BASE64}\n").into(),
            BASE64.replace('/', "_").replace('=', "").into(),
        ];
        for spelling in spellings {
            assert_eq!(*load(&spelling, 0o400).unwrap().open(&secret).unwrap(), b"hunter2");
        }
    }

    #[test]
    fn a_key_of_the_wrong_length_or_open_to_others_is_refused() {
        for wrong in ["", "hunter2", &HEX[2..], &format!("{HEX}00")] {
            assert!(load(wrong.as_bytes(), 0o600).err().unwrap().contains("32 bytes"));
        }
        assert!(load(HEX.as_bytes(), 0o644).err().unwrap().contains("chmod"));
    }

    #[test]
    fn another_key_another_name_or_any_damage_fails_to_open() {
        let (secret, seal) = (sealed("a", b"value"), load(HEX.as_bytes(), 0o600).unwrap());
        assert_ne!(secret, sealed("a", b"value"));
        assert!(load(&[7; 32], 0o600).unwrap().open(&secret).is_err());
        assert!(seal.open(&SealedSecret { name: "b".parse().unwrap(), ..secret.clone() }).is_err());
        for end in 0..secret.sealed.len() {
            assert!(seal.open(&SealedSecret { sealed: secret.sealed[..end].into(), ..secret.clone() }).is_err());
        }
    }
}
