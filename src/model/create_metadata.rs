//! The parameters that Kubernetes' sidecars add to a create call under `--extra-create-metadata`. Plugins fill in
//! templates such as `${pvc.metadata.name}` from them, and without them give every volume the same directory.

use super::Map;

pub const DEFAULT_NAMESPACE: &str = "default";

/// The keys for one kind of record.
pub struct MetadataKeys {
    name: Variable,
    namespace: Variable,
    /// The name that the plugin is sent.
    csi_name: Variable,
}

/// A key, and the ways in which plugins' templates refer to it besides by the key itself, in lower case.
struct Variable(&'static str, &'static [&'static str]);

pub const VOLUME_METADATA: MetadataKeys = MetadataKeys {
    name: Variable("csi.storage.k8s.io/pvc/name", &["pvc.metadata.name", "pvc.name", ".pvcname"]),
    namespace: Variable(
        "csi.storage.k8s.io/pvc/namespace",
        &["pvc.metadata.namespace", "pvc.namespace", ".pvcnamespace"],
    ),
    csi_name: Variable("csi.storage.k8s.io/pv/name", &["pv.metadata.name", "pv.name", ".pvname"]),
};

pub const SNAPSHOT_METADATA: MetadataKeys = MetadataKeys {
    name: Variable(
        "csi.storage.k8s.io/volumesnapshot/name",
        &["volumesnapshot.metadata.name", "volumesnapshot.name", ".volumesnapshotname"],
    ),
    namespace: Variable(
        "csi.storage.k8s.io/volumesnapshot/namespace",
        &["volumesnapshot.metadata.namespace", "volumesnapshot.namespace", ".volumesnapshotnamespace"],
    ),
    csi_name: Variable(
        "csi.storage.k8s.io/volumesnapshotcontent/name",
        &["volumesnapshotcontent.metadata.name", "volumesnapshotcontent.name", ".volumesnapshotcontentname"],
    ),
};

pub const GROUP_SNAPSHOT_METADATA: MetadataKeys = MetadataKeys {
    name: Variable(
        "csi.storage.k8s.io/volumegroupsnapshot/name",
        &["volumegroupsnapshot.metadata.name", "volumegroupsnapshot.name"],
    ),
    namespace: Variable(
        "csi.storage.k8s.io/volumegroupsnapshot/namespace",
        &["volumegroupsnapshot.metadata.namespace", "volumegroupsnapshot.namespace"],
    ),
    csi_name: Variable(
        "csi.storage.k8s.io/volumegroupsnapshotcontent/name",
        &["volumegroupsnapshotcontent.metadata.name", "volumegroupsnapshotcontent.name"],
    ),
};

impl MetadataKeys {
    fn all(&self) -> [&Variable; 3] {
        [&self.name, &self.namespace, &self.csi_name]
    }

    pub fn are_referred_to(&self, params: &Map) -> bool {
        self.all().iter().any(|variable| variable.is_referred_to(params))
    }

    pub fn has_key(&self, key: &str) -> bool {
        self.all().iter().any(|variable| variable.0 == key)
    }

    /// Whether a plugin's message names one of the keys.
    pub fn are_named_in(&self, message: &str) -> bool {
        self.all().iter().any(|variable| message.contains(variable.0))
    }

    /// Whether a template comes out differently for each record that has these parameters.
    pub fn tells_apart(&self, template: &str, asked: &Map) -> bool {
        let is_ours = |variable: &Variable| variable.is_in(template) && !asked.contains_key(variable.0);
        is_ours(&self.name) || is_ours(&self.csi_name)
    }

    /// A key that the user has given keeps its value.
    pub fn add(&self, params: &mut Map, name: &str, namespace: &str, csi_name: &str) {
        for (variable, value) in self.all().into_iter().zip([name, namespace, csi_name]) {
            params.entry(variable.0.into()).or_insert_with(|| value.into());
        }
    }

    /// Whether `sent` is `asked`, with or without what [`Self::add`] adds.
    pub fn is_sent_for(&self, asked: &Map, sent: &Map) -> bool {
        let is_added = |key: &String| !asked.contains_key(key) && self.has_key(key);
        sent.iter().filter(|(key, _)| !is_added(key)).eq(asked)
    }

    /// Whether a template gives these parameters a place that another record of the same name would be given too.
    pub fn is_placed_by_name(&self, sent: &Map) -> bool {
        self.name.is_referred_to(sent) && !self.csi_name.is_referred_to(sent)
    }

    /// Whether both have the same template with the record's name in it.
    pub fn share_a_template(&self, one: &Map, other: &Map) -> bool {
        one.values().any(|template| self.name.is_in(template) && other.values().any(|theirs| theirs == template))
    }

    pub fn name_in<'a>(&self, sent: &'a Map) -> Option<&'a String> {
        sent.get(self.name.0)
    }

    /// Whether a context still has a template, and nothing to fill it in with.
    pub fn is_unfilled_in(&self, context: &Map) -> bool {
        self.all().iter().any(|variable| variable.is_referred_to(context) && !context.contains_key(variable.0))
    }
}

impl Variable {
    fn is_referred_to(&self, params: &Map) -> bool {
        params.values().any(|value| self.is_in(value))
    }

    /// Every template language in use has braces. Without them, `pv.name` may as well be a host.
    fn is_in(&self, value: &str) -> bool {
        let templates = value.split('{').skip(1);
        let mut words = templates.flat_map(|template| {
            template.split(|next: char| !next.is_ascii_alphanumeric() && next != '.' && next != '/')
        });
        words.any(|word| {
            let word = word.to_ascii_lowercase();
            word == self.0 || self.1.iter().any(|spelling| word.strip_suffix(spelling).is_some_and(is_path_to_it))
        })
    }
}

/// As in `${.PVC.name}`.
fn is_path_to_it(start: &str) -> bool {
    start.is_empty() || start.ends_with('.')
}

#[cfg(test)]
mod tests {
    use super::*;

    fn params(value: &str) -> Map {
        Map::from([("subDir".into(), value.into())])
    }

    #[test]
    fn each_plugins_way_to_write_a_template_is_known() {
        for template in [
            "${pvc.metadata.namespace}/${pvc.metadata.name}",
            "a-${pv.metadata.name}",
            "${.PVC.name}",
            "team={{ .PVCNamespace }}",
            "{{ parameters.[csi.storage.k8s.io/pvc/name] }}",
        ] {
            assert!(VOLUME_METADATA.are_referred_to(&params(template)), "{template}");
            assert!(!SNAPSHOT_METADATA.are_referred_to(&params(template)), "{template}");
        }
        for plain in ["pv.name", "${HOME}/pvc", r#"{"pool": "mypv.name"}"#] {
            assert!(!VOLUME_METADATA.are_referred_to(&params(plain)), "{plain}");
        }
    }

    #[test]
    fn only_a_template_without_the_name_sent_is_placed_by_name() {
        let is_by_name = |template| VOLUME_METADATA.is_placed_by_name(&params(template));
        assert!(is_by_name("${pvc.metadata.name}"));
        assert!(!is_by_name("${pvc.metadata.name}-${pv.metadata.name}") && !is_by_name("${pvc.metadata.namespace}"));
    }

    #[test]
    fn what_is_added_does_not_make_another_request() {
        let asked = Map::from([("csi.storage.k8s.io/volumesnapshot/namespace".into(), "ours".into())]);
        let mut sent = asked.clone();
        SNAPSHOT_METADATA.add(&mut sent, "monday", DEFAULT_NAMESPACE, "monday-1");
        assert_eq!(Vec::from_iter(sent.values()), ["monday", "ours", "monday-1"]);
        assert!(SNAPSHOT_METADATA.is_sent_for(&asked, &sent) && !SNAPSHOT_METADATA.is_sent_for(&params("a"), &sent));
    }
}
