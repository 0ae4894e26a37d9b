//! The protocol's calls and replies, and their JSON.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::limits::DOCKER_NAME_BYTES;
use crate::model::{Invalid, Map, PluginName, VolumeName};

/// No `Debug`: an option can hold a password.
pub enum Call {
    Activate,
    Capabilities,
    Create { name: String, options: Map },
    Get { name: String },
    List,
    Path { name: String },
    Mount { name: String, id: String },
    Unmount { name: String, id: String },
    Remove { name: String },
}

#[derive(Debug, PartialEq, Eq)]
pub enum DecodeError {
    UnknownPath,
    /// Docker repeats a call whose connection broke, but not its body. An error would make it forget the volume.
    GetWithoutBody,
    Invalid(Invalid),
}

#[derive(Deserialize)]
struct Arguments {
    #[serde(rename = "Name")]
    name: String,
    #[serde(rename = "ID")]
    id: Option<String>,
    #[serde(rename = "Opts")]
    options: Option<Map>,
}

impl Call {
    pub fn decode(path: &str, body: &[u8]) -> Result<Self, DecodeError> {
        let with_arguments: fn(Arguments) -> Self = match path {
            "/Plugin.Activate" => return Ok(Self::Activate),
            "/VolumeDriver.Capabilities" => return Ok(Self::Capabilities),
            "/VolumeDriver.List" => return Ok(Self::List),
            "/VolumeDriver.Get" if body.is_empty() => return Err(DecodeError::GetWithoutBody),
            "/VolumeDriver.Get" => |it| Self::Get { name: it.name },
            "/VolumeDriver.Path" => |it| Self::Path { name: it.name },
            "/VolumeDriver.Create" => |it| Self::Create { name: it.name, options: it.options.unwrap_or_default() },
            "/VolumeDriver.Mount" => |it| Self::Mount { name: it.name, id: it.id.unwrap_or_default() },
            "/VolumeDriver.Unmount" => |it| Self::Unmount { name: it.name, id: it.id.unwrap_or_default() },
            "/VolumeDriver.Remove" => |it| Self::Remove { name: it.name },
            _ => return Err(DecodeError::UnknownPath),
        };
        arguments(body).map(with_arguments).map_err(DecodeError::Invalid)
    }
}

fn arguments(body: &[u8]) -> Result<Arguments, Invalid> {
    // The parser's own message may quote the body.
    let arguments: Arguments = serde_json::from_slice(body)
        .map_err(|_| Invalid("the body must be a JSON object with a Name, and with strings as its values".into()))?;
    match arguments.name.len() {
        1..=DOCKER_NAME_BYTES => Ok(arguments),
        bytes => Err(Invalid(format!("a volume's name has 1 to {DOCKER_NAME_BYTES} bytes, not {bytes}"))),
    }
}

/// Each becomes an object with one member, named as the variant is.
#[derive(Serialize)]
pub enum Reply {
    Implements([&'static str; 1]),
    Capabilities {
        #[serde(rename = "Scope")]
        scope: &'static str,
    },
    Volume(ShownVolume),
    Volumes(Vec<ShownVolume>),
    /// Empty if nothing is mounted.
    Mountpoint(PathBuf),
    /// Empty for success.
    Err(String),
}

impl Reply {
    pub const DONE: Self = Self::Err(String::new());
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct ShownVolume {
    pub name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mountpoint: Option<PathBuf>,
    pub status: VolumeStatus,
}

/// What `docker volume inspect` shows of berth's side.
#[derive(Serialize)]
pub struct VolumeStatus {
    pub volume: VolumeName,
    pub plugin: PluginName,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn options_may_be_null_or_absent() {
        for body in [r#"{"Name":"a","Opts":null}"#, r#"{"Name":"a","New":1}"#] {
            let call = Call::decode("/VolumeDriver.Create", body.as_bytes());
            assert!(matches!(call, Ok(Call::Create { name, options }) if name == "a" && options.is_empty()));
        }
    }

    #[test]
    fn a_call_without_a_name_is_never_about_a_volume() {
        let too_long = format!(r#"{{"Name":"{}"}}"#, "x".repeat(DOCKER_NAME_BYTES + 1));
        for body in ["", "{}", r#"{"Name":""}"#, r#"{"Name":7}"#, &too_long] {
            assert!(matches!(Call::decode("/VolumeDriver.Remove", body.as_bytes()), Err(DecodeError::Invalid(_))));
        }
        assert_eq!(Call::decode("/VolumeDriver.Get", b"").err(), Some(DecodeError::GetWithoutBody));
    }
}
