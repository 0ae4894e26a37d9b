//! The architecture, checked against the source: imports point one way, and the code that decides does no I/O.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

/// Each may use those before it.
const LAYERS: [&str; 18] = [
    "limits", "proto", "model", "timer", "config", "manager", "node", "store", "host", "csi", "local", "engine",
    "messages", "cluster", "api", "docker", "agent", "cli",
];

/// What the simulator replays from a seed.
const PURE: [&str; 7] = ["limits", "model", "timer", "manager", "node", "engine", "messages"];

/// All that pure code may take from outside the crate. A list of what is forbidden would never be complete.
const HARMLESS: &[&str] = &[
    "log::Level",
    "serde",
    "serde_json",
    "std::array",
    "std::borrow",
    "std::cmp",
    "std::collections::BTreeMap",
    "std::collections::BTreeSet",
    "std::collections::BinaryHeap",
    "std::collections::VecDeque",
    "std::collections::btree_map",
    "std::convert",
    "std::error",
    "std::fmt",
    "std::iter",
    "std::marker",
    "std::mem",
    "std::num",
    "std::ops",
    "std::path::Component",
    "std::path::Path",
    "std::path::PathBuf",
    "std::slice",
    "std::str",
    "std::sync::Arc",
    "std::time::Duration",
    "strsim",
];

/// Ways to the outside that need no import: the methods of `Path` that ask the disk, and macros.
const BACK_DOORS: &[[&str; 3]] = &[
    [".", "canonicalize", "("],
    [".", "exists", "("],
    [".", "is_dir", "("],
    [".", "is_file", "("],
    [".", "is_symlink", "("],
    [".", "metadata", "("],
    [".", "read_dir", "("],
    [".", "read_link", "("],
    [".", "symlink_metadata", "("],
    [".", "try_exists", "("],
    ["dbg", "!", "("],
    ["eprint", "!", "("],
    ["eprintln", "!", "("],
    ["print", "!", "("],
    ["println", "!", "("],
    ["thread_local", "!", "{"],
];

/// One file of the product, without its tests.
struct Source {
    file: PathBuf,
    /// Its place below the crate's root. The first part is its layer.
    module: Vec<String>,
    tokens: Vec<String>,
}

impl Source {
    /// `file` is relative to `src`.
    fn new(file: &Path, text: &str) -> Self {
        let parts = file.with_extension("");
        let module = parts.iter().map(|part| part.to_str().unwrap().to_owned()).filter(|part| part != "mod");
        let product = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
        Self { file: file.into(), module: module.collect(), tokens: tokens(product) }
    }

    /// Every path that it spells, with braces multiplied out and `super` resolved.
    fn paths(&self) -> Vec<Vec<&str>> {
        let (mut paths, mut rest) = (Vec::new(), &self.tokens[..]);
        while let Some((first, after)) = rest.split_first() {
            rest = if is_word(first) && after.first().is_some_and(|next| next == "::") {
                read_tree(rest, Vec::new(), &mut paths)
            } else {
                after
            };
        }
        for path in paths.iter_mut().filter(|path| path[0] == "super") {
            let climbed = path.iter().take_while(|part| **part == "super").count();
            let kept = &self.module[..self.module.len().saturating_sub(climbed)];
            path.splice(..climbed, ["crate"].into_iter().chain(kept.iter().map(String::as_str)));
        }
        paths
    }

    fn upward_imports(&self) -> BTreeSet<String> {
        let rank = |layer: &str| LAYERS.iter().position(|known| *known == layer);
        let own = rank(&self.module[0]).unwrap_or_else(|| panic!("give {} its place in LAYERS", self.file.display()));
        let ours = self.paths().into_iter().filter(|path| path[0] == "crate" && path.len() > 1);
        ours.filter(|path| rank(path[1]).is_none_or(|used| used > own)).map(|path| path.join("::")).collect()
    }

    fn impurities(&self, crates: &[String]) -> BTreeSet<String> {
        let is_harmless = |path: &[&str]| HARMLESS.iter().any(|it| path.starts_with(&Vec::from_iter(it.split("::"))));
        let is_impure = |path: &Vec<&str>| match path[..] {
            ["crate", layer, ..] => !PURE.contains(&layer),
            _ => crates.iter().any(|name| name == path[0]) && !is_harmless(path),
        };
        let doors = self.tokens.windows(3).filter(|three| BACK_DOORS.iter().any(|door| *three == door));
        let paths = self.paths().into_iter().filter(is_impure).map(|path| path.join("::"));
        paths.chain(doors.map(<[String]>::concat)).collect()
    }
}

fn is_word(token: &str) -> bool {
    token.starts_with(|first: char| first.is_alphanumeric() || first == '_')
}

/// Words and punctuation. Comments and what stands in quotes are left out.
fn tokens(mut text: &str) -> Vec<String> {
    let mut tokens = Vec::new();
    while let Some(first) = text.chars().next() {
        let past = |from: usize, end: &str| text[from..].find(end).map_or(text.len(), |at| from + at + end.len());
        let (length, is_code) = match first {
            '/' if text.starts_with("//") => (past(2, "\n"), false),
            '/' if text.starts_with("/*") => (past(2, "*/"), false),
            'r' if text.starts_with("r#\"") => (past(3, "\"#"), false),
            'r' if text.starts_with("r\"") => (past(2, "\""), false),
            '"' => (string_length(text), false),
            '\'' if text.starts_with("'\\") => (past(3, "'"), false),
            '\'' if text.chars().nth(2) == Some('\'') => (past(1, "'"), false),
            ':' if text.starts_with("::") => (2, true),
            _ if is_word(text) => {
                (text.find(|it: char| !it.is_alphanumeric() && it != '_').unwrap_or(text.len()), true)
            }
            _ => (first.len_utf8(), !first.is_whitespace()),
        };
        tokens.extend(is_code.then(|| text[..length].to_owned()));
        text = &text[length..];
    }
    tokens
}

fn string_length(text: &str) -> usize {
    let mut escaped = true;
    let is_end = |byte| {
        let is_end = byte == b'"' && !escaped;
        escaped = byte == b'\\' && !escaped;
        is_end
    };
    text.bytes().position(is_end).map_or(text.len(), |at| at + 1)
}

/// Reads `a::b` or `a::{b, c::{d as e}}` into `paths`, and gives what follows it.
fn read_tree<'a>(mut rest: &'a [String], mut path: Vec<&'a str>, paths: &mut Vec<Vec<&'a str>>) -> &'a [String] {
    loop {
        match rest {
            [word, colons, after @ ..] if is_word(word) && colons == "::" => {
                path.push(word);
                rest = after;
            }
            [brace, after @ ..] if brace == "{" => {
                rest = after;
                while rest[0] != "}" {
                    rest = read_tree(rest, path.clone(), paths);
                    rest = &rest[rest.iter().position(|token| token == "," || token == "}").unwrap()..];
                    rest = &rest[usize::from(rest[0] == ",")..];
                }
                return &rest[1..];
            }
            _ => {
                path.extend(rest.first().map(String::as_str).filter(|last| *last != "self" && *last != "<"));
                paths.push(path);
                return rest.get(1..).unwrap_or_default();
            }
        }
    }
}

fn sources() -> Vec<Source> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let (mut sources, mut unread) = (Vec::new(), vec![root.clone()]);
    while let Some(path) = unread.pop() {
        let within = path.strip_prefix(&root).unwrap();
        if path.file_stem().unwrap() == "tests" || within == Path::new("lib.rs") || within == Path::new("main.rs") {
            continue;
        }
        if path.is_dir() {
            unread.extend(fs::read_dir(&path).unwrap().map(|entry| entry.unwrap().path()));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            sources.push(Source::new(within, &fs::read_to_string(&path).unwrap()));
        }
    }
    let layers: BTreeSet<&str> = sources.iter().map(|source| &*source.module[0]).collect();
    assert_eq!(layers, LAYERS.into());
    sources
}

/// The names that code knows the standard library and the dependencies by.
fn crates() -> Vec<String> {
    let manifest: toml::Table = include_str!("../Cargo.toml").parse().unwrap();
    let dependencies = manifest["dependencies"].as_table().unwrap().keys().map(|name| name.replace('-', "_"));
    dependencies.chain(["std".into(), "core".into()]).collect()
}

#[track_caller]
fn assert_none(rule: &str, breaches: impl Fn(&Source) -> BTreeSet<String>) {
    let mut found = Vec::new();
    for source in sources() {
        found.extend(breaches(&source).iter().map(|breach| format!("src/{}: {breach}", source.file.display())));
    }
    assert!(found.is_empty(), "{rule}:\n{}", found.join("\n"));
}

#[test]
fn imports_point_one_way() {
    assert_none("a layer may use only those before it", Source::upward_imports);
}

#[test]
fn the_code_that_decides_has_no_clock_file_socket_thread_or_unordered_map() {
    let crates = crates();
    assert_none("pure code may use only pure layers and what HARMLESS lists", |source| {
        if PURE.contains(&&*source.module[0]) { source.impurities(&crates) } else { BTreeSet::new() }
    });
}

#[test]
fn a_breach_is_seen_however_it_is_spelled() {
    let text = r##"
        use crate::{model::Id, api::{self, Server as Door}};
        use super::super::{agent, Client};
        use std::{collections::{BTreeMap, HashMap}, time::*};
        // crate::cli::main
        fn look<'a>(path: &'a Path) -> bool {
            let _ = ('"', '\'', "crate::cli \" std::net", r#"" std::net"#, super::step::Step, Vec::<u8>::new());
            ::std::thread::spawn(crate::config::load);
            println!("{}", rustix::process::getpid());
            path.exists()
        }"##;
    let source = Source::new(Path::new("node/site.rs"), text);
    let upward = ["crate::Client", "crate::agent", "crate::api", "crate::api::Server"];
    assert_eq!(Vec::from_iter(source.upward_imports()), upward);
    let impure = source.impurities(&crates()).into_iter().filter(|breach| !upward.contains(&&**breach));
    assert_eq!(
        impure.collect::<Vec<_>>().join(" "),
        ".exists( crate::config::load println!( rustix::process::getpid std::collections::HashMap std::thread::spawn \
         std::time::*"
    );
}
