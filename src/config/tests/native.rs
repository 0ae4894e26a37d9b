//! TOML manifests, and through them the checks that they share with the command line.

use super::{assert_refused, parse_all, savings};
use crate::config::{ManifestFile, parse_manifests};
use crate::model::{
    AccessMode, AccessType, Capability, Manifest, MountFlags, MountSpec, Origin, Scope, Sharing, SizeRange, VolumeSpec,
    parse_segments,
};

const MANIFEST: &str = r#"
[volumes.media]
plugin = "san"
size = "2 tib"
max_size = 3_000_000_000_000
scope = "Multi"
sharing = "ALL "
mount_flags = ["noatime"]
mount_group = 100
capabilities = ["multi-node-reader-only:block", "MULTI_NODE_READER_ONLY:block"]
params = { replicas = 2, ratio = 1.10, thin = true }
secrets = { password = "san-password" }
topology_required = [{ "example.com/zone" = "a" }]
topology_preferred = ["example.com/zone=b, rack=1"]
from_snapshot = "nightly.media"

[volumes.old]
external_id = "lun 7"
context = { portal = "a" }

[consumers.samba]
any_node = true
mounts = [{ source = "media", at = "/srv//media/./" }, { source = "group:tmp", read_only = true }, "group:tmp"]
"#;

fn read(text: &str) -> Result<Manifest, String> {
    parse_all(&[("m.toml", text)]).map(|parsed| parsed.manifest)
}

#[test]
fn every_key_reaches_the_spec() {
    let manifest = read(MANIFEST).unwrap();
    let map = |text| parse_segments(text).unwrap();
    let mut media = VolumeSpec {
        origin: Origin::Snapshot("nightly.media".into()),
        size: SizeRange { min: 2 << 40, max: 3_000_000_000_000 },
        scope: Scope::Multi,
        sharing: Sharing::All,
        capabilities: vec![Capability(AccessMode::MultiNodeReaderOnly, AccessType::Block)],
        params: map("replicas=2,ratio=1.10,thin=true"),
        secrets: [("password".into(), "san-password".parse().unwrap())].into(),
        topology_required: vec![map("example.com/zone=a")],
        topology_preferred: vec![map("example.com/zone=b,rack=1")],
        ..VolumeSpec::on("san".parse().unwrap())
    };
    (media.mount.flags, media.mount.group) = (MountFlags(vec!["noatime".into()]), "100".into());
    let origin =
        Origin::Registered { external_id: "lun 7".parse().unwrap(), context: map("portal=a"), topology: vec![] };
    let old = VolumeSpec { origin, ..VolumeSpec::on("local".parse().unwrap()) };
    assert_eq!(manifest.volumes.into_values().collect::<Vec<_>>(), [media, old]);

    let samba = manifest.consumers.into_values().next().unwrap();
    let mount_spec = |source: &str, read_only, at: Option<&str>| {
        MountSpec::new(source.parse().unwrap(), read_only, at.map(Into::into))
    };
    assert_eq!(
        samba.mount_specs,
        [
            mount_spec("media", false, Some("/srv/media")),
            mount_spec("group:tmp", true, None),
            mount_spec("group:tmp", false, None)
        ]
    );
    assert!(samba.any_node);
}

#[test]
fn it_reads_the_same_however_it_is_saved_or_named() {
    for bytes in savings(MANIFEST) {
        let parsed = parse_manifests(&[ManifestFile { name: "/dev/stdin".into(), bytes }]).unwrap();
        assert_eq!(Ok(parsed.manifest), read(MANIFEST));
    }
}

#[test]
fn a_wrong_value_is_named_with_its_own_line() {
    let long = "hunter2".repeat(600);
    for (key, cause) in [
        ("sise = '1GiB'", "did you mean size?"),
        ("mount-flag = 'a'", "did you mean mount_flags?"),
        ("size = 'lots'", "not a size"),
        ("size = 1.5", "not a size"),
        ("size = 0", "leave it out"),
        ("size = ['1G']", "one value"),
        ("sharing = 'some'", "not one of"),
        ("fs_type = 'ext 4'", "one word"),
        ("capabilities = ['SINGLE_NODE_WRITER']", "ACCESS_MODE:mount"),
        ("mount_flags = [\"pass=hunter2\\n\"]", "control character"),
        (&format!("mount_flags = ['{long}']"), "CSI allows 4096"),
        (&format!("params = {{ a = '{long}' }}"), "the limit is 4096"),
        ("params = { a.b = 'hunter2' }", "put the key in quotes"),
        ("secrets = { password = 'hunter2!' }", "the name of a secret"),
        ("secrets = { 'pass word' = 'name' }", "may only have"),
        ("topology_required = [{ zone = 'a', Zone = 'b' }]", "twice"),
        ("topology_required = [{ 'Example.com/zone' = 'a' }]", "lower-case"),
        ("topology_required = [{}]", "at least one"),
        ("context = { a = 'b' }", "external id"),
        ("from_snapshot = '../a'", "not a valid name"),
    ] {
        assert_refused(read(&format!("[volumes.db]\nplugin = 'san'\n{key}")), "m.toml:3: ", cause);
    }
}

#[test]
fn keys_that_conflict_are_named_with_their_table() {
    for (keys, cause) in [
        ("size = '2G'\nmax_size = '1G'", "below the size"),
        ("block = true\nfs_type = 'xfs'", "block volume"),
        ("from_snapshot = 'a'\nfrom_volume = 'b'", "not both"),
        ("external_id = 'a'\nfrom_volume = 'b'", "exists already"),
    ] {
        assert_refused(read(&format!("[volumes.db]\n{keys}")), "m.toml:1: db: ", cause);
    }
}

#[test]
fn a_consumer_needs_mounts_that_do_not_collide() {
    for (mounts, cause) in [
        ("", "at least one"),
        ("'a', 'a'", "named twice"),
        ("{ at = '/a' }", "needs a source"),
        ("{ source = 'a', readonly = true }", "did you mean read_only?"),
        ("{ source = 'a', at = 'srv' }", "absolute"),
        ("{ source = 'a', at = '/srv/../etc' }", "`..`"),
        ("{ source = 'a', at = '//.' }", "root"),
        ("{ source = 'a', at = '/a' }, { source = 'b', at = '/a/b' }", "overlap"),
    ] {
        assert_refused(read(&format!("[consumers.app]\nmounts = [{mounts}]")), "m.toml:2: ", cause);
    }
}

#[test]
fn what_two_files_declare_is_refused_with_both_places() {
    for (one, other) in [
        ("[volumes.db]", "[volumes.DB]"),
        ("volumes.a.external_id = 'x'", "volumes.b.external_id = 'x'"),
        ("consumers.app.mounts = ['a']", "consumers.app.mounts = ['b']"),
    ] {
        assert_refused(parse_all(&[("a.toml", one), ("b.toml", other)]), "b.toml:1: ", "also declared at a.toml:1");
    }
}

#[test]
fn deep_nesting_is_refused_before_the_stack_ends() {
    let dotted = ["a"; 78].join(".");
    let both = format!("a = {}1{}", format!("{{ {dotted} = ").repeat(78), " }".repeat(78));
    for text in [format!("a = {}", "[".repeat(100_000)), format!("{} = 1", ["a"; 100_000].join(".")), both] {
        assert_refused(read(&text), "m.toml", "");
    }
}

#[test]
fn a_preferred_topology_is_dropped_with_a_remark_and_a_widened_list_still_matches() {
    let parsed = parse_all(&[("m.toml", MANIFEST)]).unwrap();
    assert!(parsed.remarks[0].starts_with("m.toml:2: media: the preferred topology example.com/zone=b, rack=1 is"));
    let declared = parsed.manifest.volumes.into_values().next().unwrap();
    assert!(declared.usable_preferred().is_empty());
    let mut stored = declared.clone();
    stored.topology_required.extend(declared.topology_preferred.clone());
    assert_eq!(stored.difference(&declared), None);
    stored.topology_required.reverse();
    assert_eq!(stored.lasting_difference(&declared), Some("required topology"));
}
