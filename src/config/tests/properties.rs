//! What holds for any tree and any damage, from a fixed seed.

use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};
use serde_json::Value as Json;

use super::parse_all;
use crate::config::syntax::{Node, Value, read_hcl};
use crate::model::is_unprintable;

fn check<S: Strategy>(inputs: S, property: impl Fn(S::Value)) {
    let config = Config { cases: 300, failure_persistence: None, ..Config::default() };
    let mut runner = TestRunner::new_with_rng(config, TestRng::deterministic_rng(RngAlgorithm::ChaCha));
    let holds = |input| {
        property(input);
        Ok(())
    };
    runner.run(&inputs, holds).unwrap();
}

fn text() -> impl Strategy<Value = String> {
    vec(any::<char>(), 0..6).prop_map(String::from_iter)
}

fn tables() -> impl Strategy<Value = Json> {
    let table = |inner| btree_map(text(), inner, 0..4).prop_map(Json::from_iter);
    let tree = text().prop_map(Json::from).prop_recursive(4, 24, 4, move |inner| {
        prop_oneof![vec(inner.clone(), 0..4).prop_map(Json::from), table(inner)]
    });
    table(tree.boxed())
}

fn as_json(node: &Node) -> Json {
    match &node.value {
        Value::Null => Json::Null,
        Value::Text(text) => text.as_str().into(),
        Value::List(items) => items.iter().map(as_json).collect(),
        Value::Table(entries) => entries.iter().map(|entry| (entry.key.clone(), as_json(entry))).collect(),
    }
}

/// `gaps` chooses among the ways of writing the same thing.
fn as_hcl(value: &Json, gaps: &mut dyn Iterator<Item = u8>) -> String {
    let string = |text: &str| Json::from(text).to_string().replace('$', "\\x24");
    match value {
        Json::Array(items) => format!("[{}]", items.iter().map(|item| as_hcl(item, gaps) + ",").collect::<String>()),
        Json::Object(entries) => {
            let entry = |(key, value): (&String, &Json)| {
                let choice = usize::from(gaps.next().unwrap());
                let mark = if value.is_object() && choice % 2 == 0 { "" } else { "=" };
                let gap = ["", ",", "\n", " # }\n", "// \"\n", "/* ]\n* */"][choice / 2 % 6];
                format!("{}{mark}{}{gap}", string(key), as_hcl(value, gaps))
            };
            format!("{{{}}}", entries.iter().map(entry).collect::<String>())
        }
        other => string(other.as_str().unwrap()),
    }
}

#[test]
fn json_is_read_as_serde_wrote_it() {
    check(tables(), |table| {
        let escaped = |next: char| match next {
            ' '..='~' => next.to_string(),
            _ => next.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")).collect(),
        };
        for text in [format!("{table:#}"), table.to_string().chars().map(escaped).collect()] {
            assert_eq!(as_json(&read_hcl(&text).unwrap()), table);
        }
    });
}

#[test]
fn layout_and_comments_do_not_change_what_hcl_means() {
    check((tables(), vec(any::<u8>(), 1..20)), |(table, gaps)| {
        let text = as_hcl(&table, &mut gaps.into_iter().cycle());
        assert_eq!(as_json(&read_hcl(&text[1..text.len() - 1]).unwrap()), table);
    });
}

#[test]
fn damage_gives_one_line_that_names_the_file_and_keeps_the_secret() {
    let hcl = "id = \"v\"\nplugin_id = \"p\"\nsecrets { a = \"hunter2\" }\nmount_options { mount_flags = [\"hunter2\"] }\n\
               capability { access_mode = \"single-node-writer\" attachment_mode = \"file-system\" }\n";
    let toml = "[volumes.v]\nmount_flags = [\"pass=hunter2\"]\nsize = \"1G\"\n[consumers.c]\nmounts = [\"v\"]\n";
    let marks = prop::sample::select(vec!["", "\"", "{", "}", "[", "=", "\\", "\n", "<<", "${", "/*", "é", "\u{1b}"]);
    check((any::<prop::sample::Index>(), 0..3usize, marks), |(place, cut, mark)| {
        for (name, text) in [("v.hcl", hcl), ("v.toml", toml)] {
            let start = place.index(text.len() - cut);
            if let Err(message) = parse_all(&[(name, &[&text[..start], mark, &text[start + cut..]].concat())]) {
                assert!(message.starts_with(name), "{message}");
                assert!(!message.contains("hunter2") && !message.contains(is_unprintable), "{message}");
            }
        }
    });
}
