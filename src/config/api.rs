//! The `[api]` table.

use std::path::{Path, PathBuf};

use super::paths::{check_socket, path_in};
use super::syntax::{FileError, Node};

const KEYS: &[&str] = &["read_only_socket", "read_only_group"];

/// A second socket for the control API, on which nothing can be changed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReadOnlySocket {
    pub path: PathBuf,
    /// The group that may use it, if that is not the agent's own.
    pub group: Option<u32>,
}

/// `taken` are the agent's other sockets.
pub fn read_only_socket(table: &Node, base: &Path, taken: &[PathBuf]) -> Result<Option<ReadOnlySocket>, FileError> {
    let fields = table.fields(KEYS)?;
    let (socket, group) = (fields.get("read_only_socket"), fields.get("read_only_group"));
    let Some((node, path)) = socket.zip(path_in(socket, base)?) else {
        return group.map_or(Ok(None), |group| Err(group.fault("needs read_only_socket")));
    };
    check_socket(&node.key, node.line, &path)?;
    if taken.contains(&path) {
        return Err(node.fault("the agent has another socket there; choose another path"));
    }
    Ok(Some(ReadOnlySocket { path, group: group.map(group_id).transpose()? }))
}

fn group_id(node: &Node) -> Result<u32, FileError> {
    // To chown(2), the highest number means "no change".
    let id = node.text()?.trim().parse().ok().filter(|id| *id != u32::MAX);
    id.ok_or_else(|| node.fault("expected the group's number, which `getent group NAME` shows"))
}
