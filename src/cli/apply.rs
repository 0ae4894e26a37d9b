//! `berth apply`.

use std::path::Path;

use super::grammar::{Param, Verb};
use super::invocation::NO_WAIT;
use super::{Invocation, Outcome, output};
use crate::api::rpc;
use crate::config::{self, ManifestFile};
use crate::model::Invalid;
use crate::proto::berth as pb;

pub const FILES: Param = Param::operand("FILE", "A TOML manifest, or a Nomad volume file (.hcl, .json)").many();
const DRY_RUN: Param = Param::switch("dry-run", "Print what would be done, and change nothing");

pub const APPLY: Verb =
    Verb::new("apply", "Create and mount what manifests declare", apply).params(&[&[FILES, DRY_RUN, NO_WAIT]]).help(
        "\
It creates what is missing and grows what is too small. It never deletes a volume.

Examples:
  berth apply media.toml --dry-run
  berth apply reports.hcl archive.hcl",
    );

pub fn read_files(given: &Invocation) -> Result<Vec<ManifestFile>, Invalid> {
    given.raw(&FILES).into_iter().map(|path| config::read_manifest(Path::new(path))).collect()
}

fn apply(given: &Invocation) -> Outcome {
    let files = read_files(given)?;
    config::parse_manifests(&files)?.remarks.iter().for_each(|remark| output::note(remark));
    let file = |file: ManifestFile| pb::File { name: file.name, content: file.bytes, ..Default::default() };
    let (files, dry_run) = (files.into_iter().map(file).collect(), given.has(&DRY_RUN));
    let request = pb::ApplyRequest { files, dry_run, ..Default::default() };
    if !dry_run {
        return given.act(rpc::APPLY, request);
    }
    given.show(&given.submit(rpc::APPLY, request)?, |plan| output::lines(&plan.notes.join("\n")))
}
