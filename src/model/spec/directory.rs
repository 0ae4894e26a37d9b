//! The directory that a volume's parameters name. csi-driver-nfs, csi-driver-smb and their forks give each volume an id
//! of its own even so, and delete the directory with whichever of them goes first.

use super::VolumeSpec;
use crate::model::{Map, VOLUME_METADATA};

/// Those plugins take their keys in any case.
const DIRECTORY: &str = "subdir";
const SHARE: [&str; 3] = ["server", "share", "source"];

/// Equal for two volumes of one plugin that are given the same directory.
#[derive(Debug, PartialEq, Eq)]
pub struct FixedDirectory {
    place: Map,
    /// What a template in it is filled in with.
    namespace: Option<String>,
}

impl VolumeSpec {
    /// `None` unless every volume with these parameters would be given one and the same directory.
    pub fn fixed_directory(&self) -> Option<FixedDirectory> {
        let (_, directory) = self.params.iter().find(|(key, _)| key.eq_ignore_ascii_case(DIRECTORY))?;
        if self.is_registered() || directory.is_empty() || VOLUME_METADATA.tells_apart(directory, &self.params) {
            return None;
        }
        let is_template = directory.contains('{');
        let mut place = Map::new();
        for (key, value) in &self.params {
            let key = key.to_ascii_lowercase();
            if key == DIRECTORY || SHARE.contains(&key.as_str()) || (is_template && VOLUME_METADATA.has_key(&key)) {
                place.insert(key, value.trim_matches('/').into());
            }
        }
        Some(FixedDirectory { place, namespace: self.namespace.clone().filter(|_| is_template) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{PluginName, parse_pair};

    fn directory(params: &str) -> Option<FixedDirectory> {
        let params = params.split(' ').map(|pair| parse_pair(pair).unwrap()).collect();
        VolumeSpec { params, ..VolumeSpec::on(PluginName::local()) }.fixed_directory()
    }

    #[test]
    fn a_directory_is_fixed_unless_a_name_of_our_making_is_part_of_it() {
        for own in ["server=nas", "subDir=", "subDir=a/${pvc.metadata.name}", "subDir=${pv.metadata.name}"] {
            assert_eq!(directory(own), None, "{own}");
        }
        let given = "subDir=${pv.metadata.name} csi.storage.k8s.io/pv/name=";
        for fixed in ["subDir=media", "subDir=${pvc.metadata.namespace} tag=${pvc.metadata.name}", given] {
            assert!(directory(fixed).is_some(), "{fixed}");
        }
        assert_ne!(directory(&format!("{given}a")), directory(&format!("{given}b")));
    }

    #[test]
    fn only_the_share_and_the_path_tell_two_directories_apart() {
        let media = directory("server=nas share=/export subDir=media");
        assert_eq!(media, directory("Server=nas share=/export/ subdir=/media mountPermissions=0770"));
        assert_ne!(media, directory("server=other share=/export subDir=media"));
        assert_ne!(media, directory("server=nas share=/export subDir=Media"));
    }
}
