//! Names the files of other systems that people take for manifests, and says where their fields go.

const STORAGE_CLASS: &str = "provisioner is `plugin` (its name in the config), parameters are `params`, mountOptions \
    are `mount_flags`, csi.storage.k8s.io/fstype is `fs_type`, and the Secrets it names are `secrets` and \
    `node_secrets`";
const VOLUME: &str = "csi.driver is `plugin` (its name in the config), volumeHandle is `external_id`, \
    volumeAttributes are `context`, fsType is `fs_type`, and mountOptions are `mount_flags`";
const CLAIM: &str = "requests.storage is `size`, ReadWriteMany is `scope = \"multi\"` with `sharing = \"all\"`, \
    volumeMode Block is `block = true`, and its StorageClass gives `plugin` and `params`";

/// For a text that has been refused as a manifest. It quotes nothing from the text.
pub fn explain(text: &str) -> Option<String> {
    if entries(text).any(|(key, _)| key == "apiVersion") && entries(text).any(|(key, _)| key == "kind") {
        let advice = entries(text).filter(|(key, _)| *key == "kind").find_map(|(_, kind)| kubernetes(kind));
        return Some(advice.unwrap_or_else(|| {
            "this is a Kubernetes file, which berth does not read; init starts a plugin, [plugins.NAME] in the config \
             names its socket, and a TOML manifest declares volumes under [volumes.NAME]"
                .into()
        }));
    }
    let is_compose = text.lines().any(|line| matches!(line.split(['#', ' ']).next(), Some("services:" | "volumes:")));
    is_compose.then(|| {
        "this is a Compose file, which berth does not read; in a TOML manifest each of its volumes is a [volumes.NAME], \
         where driver is `plugin` and driver_opts are `params`, and each service is a [consumers.NAME] with `mounts`"
            .into()
    })
}

fn kubernetes(kind: &str) -> Option<String> {
    let in_manifest = |fields| format!("under [volumes.NAME] in a TOML manifest, {fields}");
    let advice = match kind {
        "StorageClass" => in_manifest(STORAGE_CLASS),
        "PersistentVolume" => in_manifest(VOLUME),
        "PersistentVolumeClaim" => in_manifest(CLAIM),
        "Secret" => "store each value with `berth secret set NAME`, and name it in a volume's `secrets`".into(),
        "VolumeSnapshot" | "VolumeSnapshotClass" => "its parameters are the --param of `berth snapshot create`".into(),
        _ => return None,
    };
    Some(format!("this is a Kubernetes {kind}, which berth does not read; {advice}"))
}

/// Whatever looks like `key: value`, in YAML or JSON.
fn entries(text: &str) -> impl Iterator<Item = (&str, &str)> {
    let parts = text.lines().flat_map(|line| line.split('#').take(1)).flat_map(|line| line.split([',', '{', '}']));
    parts.filter_map(|part| part.split_once(':')).map(|(key, value)| (bare(key), bare(value)))
}

fn bare(word: &str) -> &str {
    word.trim_matches([' ', '\t', '"', '\'', '-'])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_file_is_named_with_the_place_of_its_fields() {
        for (text, expected) in [
            ("---\napiVersion: storage.k8s.io/v1\nkind: StorageClass # fast\n", "mountOptions are `mount_flags`"),
            (r#"{"apiVersion":"v1","kind":"PersistentVolume","spec":{}}"#, "volumeHandle is `external_id`"),
            ("apiVersion: v1\nkind: List\nitems:\n- kind: 'PersistentVolumeClaim'\n", "requests.storage is `size`"),
            ("kind: DaemonSet\napiVersion: apps/v1\n", "a Kubernetes file"),
            ("version: '3'\nvolumes: # data\n  db:\n", "a Compose file"),
        ] {
            assert!(explain(text).unwrap().contains(expected), "{text}");
        }
        assert_eq!(explain("# apiVersion: v1\n# kind: StorageClass\n[volumes.db]\nsise = 1\n"), None);
    }
}
