//! Nomad volume files.

use super::{assert_refused, parse_all, savings};
use crate::config::{ManifestFile, Parsed, parse_manifests};
use crate::model::{
    AccessMode, AccessType, Capability, ContentSource, Map, MountFlags, Origin, Scope, Sharing, SizeRange, VolumeSpec,
    parse_segments,
};

const HCL: &str = r#"
id = "wiki[0]" // one for each allocation
namespace = "docs"
name = "Wiki pages"
type = "csi", plugin_id = "san"
snapshot_id = "snap/1"
clone_id = ""
capacity_min = "1,500 mb"
capacity_max = 2147483648
/* Claims use
   the first. */
capability { access_mode = "multi-node-single-writer" attachment_mode = "file-system" }
capability = [{ access_mode = "single-node-reader-only", attachment_mode = "block-device" }]
mount_options = { fs_type = "xfs", mount_flags = ["ro", "pass=hunter2",] }
topology_request {
  required { topology { segments { zone = "a" } } topology "segments" { zone = "b" } }
}
secrets { token = "hunter2" }
parameters { mode = 0750, ratio = 1.10 }
parameters { thin = true } # merged
context { ignored = "yes" }
"#;

const JSON: &str = r#"{
  "//": "The same volume.",
  "ID": "wiki[0]", "Namespace": "docs", "name": "Wiki pages", "Type": "CSI", "PluginID": "san",
  "snapshot_id": "snap\/1", "clone_id": null, "capacity_min": 1500000000, "capacity_max": "2Gi",
  "capability": [
    {"access_mode": "multi-node-single-writer", "attachment_mode": "file-system"},
    {"access_mode": "single-node-reader-only", "attachment_mode": "block-device"}
  ],
  "mount_options": [{"fs_type": "xfs", "mount_flags": ["ro", "pass=hunter2"]}],
  "topology_request": {"required": [{"topology": [{"segments": {"zone": "a"}}, {"segments": [{"zone": "b"}]}]}]},
  "secrets": [{"token": "hunter2"}],
  "parameters": {"mode": "0750", "ratio": 1.10, "thin": true}
}
"#;

/// One line that makes a valid volume.
const LEAST: &str = r#"id = "v" plugin_id = "p" access_mode = "single-node-writer" attachment_mode = "block-device""#;

fn read(text: &str) -> Result<Parsed, String> {
    parse_all(&[("v.hcl", text)])
}

fn spec_with(more: &str) -> VolumeSpec {
    read(&format!("{LEAST}\n{more}")).unwrap().manifest.volumes.into_values().next().unwrap()
}

fn map(text: &str) -> Map {
    parse_segments(text).unwrap()
}

#[test]
fn hcl_and_json_give_the_same_volume_however_they_are_saved() {
    // Records refer to this name, so it must never change.
    let secret = "docs.wiki-0.token.a2b29b6c4ea1298c";
    let mut spec = VolumeSpec {
        csi_name: Some("Wiki pages".into()),
        namespace: Some("docs".into()),
        origin: Origin::External(ContentSource::Snapshot("snap/1".parse().unwrap())),
        size: SizeRange { min: 1_500_000_000, max: 2 << 30 },
        scope: Scope::Multi,
        sharing: Sharing::OneWriter,
        mode: Some(AccessMode::MultiNodeSingleWriter),
        capabilities: vec![Capability(AccessMode::SingleNodeReaderOnly, AccessType::Block)],
        params: map("mode=0750,ratio=1.10,thin=true"),
        secrets: [("token".into(), secret.parse().unwrap())].into(),
        topology_required: vec![map("zone=a"), map("zone=b")],
        ..VolumeSpec::on("san".parse().unwrap())
    };
    (spec.mount.fs_type, spec.mount.flags) = ("xfs".into(), MountFlags(vec!["ro".into(), "pass=hunter2".into()]));
    for bytes in [HCL, JSON].into_iter().flat_map(savings) {
        let parsed = parse_manifests(&[ManifestFile { name: "v.hcl".into(), bytes }]).unwrap();
        assert_eq!(parsed.manifest.volumes, [("docs.wiki-0".parse().unwrap(), spec.clone())].into());
        assert_eq!(parsed.inline_secrets, [(secret.parse().unwrap(), String::from("hunter2").into())]);
    }
}

#[test]
fn an_external_id_registers_the_volume_where_it_was_required() {
    let spec = spec_with(
        r#"external_id = "x" name = "n" snapshot_id = "s" context { a = 1 } mount_options { fs_type = "xfs" }
           topology_request { required { topology { segments { zone = "a" } } } }"#,
    );
    let origin =
        Origin::Registered { external_id: "x".parse().unwrap(), context: map("a=1"), topology: vec![map("zone=a")] };
    let mode = Some(AccessMode::SingleNodeWriter);
    assert_eq!(spec, VolumeSpec { origin, mode, access: AccessType::Block, ..VolumeSpec::on("p".parse().unwrap()) });
}

#[test]
fn a_context_alone_registers_the_id_and_what_an_earlier_release_made_of_it_still_fits() {
    let capability = |mode| format!("capability {{ access_mode = \"{mode}\" attachment_mode = \"file-system\" }}");
    let [reader, writer] = ["multi-node-reader-only", "multi-node-multi-writer"].map(capability);
    let file = format!(r#"id = "v[0]" name = "n" plugin_id = "p" {reader} {writer} context {{ share = "a" }}"#);
    let (manifest, name) = (read(&file).unwrap().manifest, "v-0".parse().unwrap());
    let now = &manifest.volumes[&name];
    assert_eq!((now.registered_id().unwrap().as_str(), now.sharing), ("v[0]", Sharing::All));

    let earlier = VolumeSpec {
        csi_name: Some("n".into()),
        scope: Scope::Multi,
        sharing: Sharing::ReadOnly,
        mode: Some(AccessMode::MultiNodeReaderOnly),
        capabilities: vec![Capability(AccessMode::MultiNodeMultiWriter, AccessType::Mount)],
        ..VolumeSpec::on("p".parse().unwrap())
    };
    assert_eq!(manifest.declared_for(&name, &earlier), Some(&earlier));
    assert_eq!(manifest.declared_for(&name, now), Some(now));
    for more in ["capacity_max = \"1G\"", "parameters { a = 1 }", "clone_id = \"x\""] {
        assert!(!spec_with(&format!("context {{ share = \"a\" }} {more}")).is_registered(), "{more}");
    }
    assert!(!spec_with("context {}").is_registered());
}

#[test]
fn no_key_is_dropped_in_silence() {
    for (more, remark) in [
        ("capacity_min = \"1G\" context { a = 1 }", "context is not used"),
        ("external_id = \"x\" name = \"n\"", "name is not used"),
        ("external_id = \"n\" name = \"n\" capacity_min = \"1G\"", "external_id keeps the volume from being created"),
        ("external_id = \"x\" snapshot_id = \"s\"", "snapshot_id is not used"),
        ("external_id = \"x\" parameters { a = 1 }", "parameters are sent only to validate"),
        ("mount_options { fs_type = \"xfs\" }", "mount_options are not used"),
    ] {
        let remarks = read(&format!("{LEAST}\n{more}")).unwrap().remarks;
        assert!(remarks.len() == 1 && remarks[0].starts_with(&format!("v.hcl:2: {remark}")), "{remarks:?}");
    }
    let repeats_the_id = read(&format!("{LEAST} external_id = \"x\" name = \"v\""));
    assert_eq!(repeats_the_id.unwrap().remarks, [""; 0]);
}

#[test]
fn a_zone_may_be_empty() {
    let spec = spec_with(r#"topology_request { required { topology { segments { zone = "" } } } }"#);
    assert_eq!(spec.topology_required, [Map::from([("zone".into(), String::new())])]);
}

#[test]
fn strings_and_heredocs_are_read_as_hcl_1_reads_them() {
    for (written, meant) in [
        (r#""a\t\"\\\u00e9\U0001F600\303\251\x41""#, "a\t\"\\é😀éA"),
        (r##""#/*//""##, "#/*//"),
        (r#""${f("{\n}")} \n""#, "${f(\"{\\n}\")} \n"),
        ("<<END\n  a \\n\n\n  END", "  a \\n\n\n"),
        ("<<-END\n    a\n      b\n    END", "a\n  b\n"),
        ("<<-END\n    a\n  b\n    END", "    a\n  b\n"),
    ] {
        let params = spec_with(&format!("parameters {{ key = {written}\n}}")).params;
        assert_eq!(params["key"], meant, "{written}");
    }
}

#[test]
fn inline_secrets_of_different_volumes_never_share_a_name() {
    let long = "x".repeat(60);
    let pairs = [("a.b", "c"), ("a", "b.c"), (&format!("{long}1"), &long), (&format!("{long}2"), &long)];
    let names = pairs.map(|(id, key)| {
        let file = format!("{}\nsecrets {{ {key} = <<E\npem\nE\n}}", LEAST.replace("\"v\"", &format!("{id:?}")));
        let (name, stored) = read(&file).unwrap().inline_secrets.remove(0);
        assert_eq!(*stored, "pem\n\n");
        name
    });
    assert_eq!(std::collections::BTreeSet::from(names).len(), pairs.len());
}

#[test]
fn mistakes_are_named_with_their_line_and_without_their_text() {
    for (more, cause) in [
        ("type = \"host\" node_pool = \"a\"", "host volume"),
        ("job \"web\" {}", "job"),
        ("capacity_mim = \"1G\"", "did you mean capacity_min?"),
        ("capacity_min = \"1,5GB\"", "not a size"),
        ("capacity_min = 10GiB", "double quotes"),
        ("capacity_min = \"2G\" capacity_max = \"1G\"", "below the size"),
        ("id = \"w\"", "line 1 gives it another value"),
        ("snapshot_id = \"a\" clone_id = \"b\"", "not both"),
        ("capability { access_mode = \"single-node-writer\" }", "attachment_mode is missing"),
        ("capability { access_mode = \"rw\" attachment_mode = \"file-system\" }", "single-node-writer, "),
        ("mount_options { mount_flags = [\"hunter2\" \"b\"] }", "a comma or ]"),
        ("mount_options { mount_flags = [[\"hunter2\"]] }", "list of strings"),
        ("secrets { a = hunter2 }", "double quotes"),
        ("secrets { a = 'hunter2' }", "straight double quotes"),
        ("secrets { a = \"hunter2 }\n}", "no closing quote"),
        ("secrets { a = \"hunter\\2\" }", "invalid escape"),
        ("secrets { a = \"hunter2\" a = \"b\" }", "given twice"),
        ("secrets { a \"hunter2\" }", "= or {"),
        ("secrets { \"a b\" = \"hunter2\" }", "may only have"),
        ("secrets { a = <<E\nhunter2\n}", "never ends"),
        ("secrets {\n a = \"hunter2\"\n", "no closing }"),
        ("parameters { example.com/a = 1 }", "needs quotes"),
        ("name =", "the file ends"),
        ("/* open", "never closed"),
        ("}", "expected a key"),
        (&"a { ".repeat(100_000), "nested"),
        (&"a ".repeat(100_000), "nested"),
        (&format!("a = {}", "[".repeat(100_000)), "nested"),
    ] {
        assert_refused(read(&format!("{LEAST}\n{more}")), "v.hcl:2: ", cause);
    }
    assert_refused(read("{\"id\": \"a\"\n\"name\": 1}"), "v.hcl:2: ", "not valid JSON: expected a comma");
    assert_refused(read("{}\n{}"), "v.hcl:2: ", "one object");
    assert_refused(read("[]"), "v.hcl: ", "one volume");
    assert_refused(read(""), "v.hcl: ", "id is missing");
    assert_refused(read("id = \"a\""), "v.hcl: ", "capability");
}

#[test]
fn two_volumes_cannot_have_one_name_at_their_plugin() {
    let one = format!("{LEAST} name = \"n\"");
    let files = [("a.hcl", &*one), ("b.hcl", &one.replace("\"v\"", "\"w\""))];
    assert_refused(parse_all(&files), "b.hcl:1: ", "a.hcl:1");
}
