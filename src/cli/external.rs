//! Lists of what a plugin itself has, walked so that a plugin that pages wrongly can neither hang nor mislead us.

use std::collections::BTreeSet;
use std::time::Instant;

use super::grammar::Param;
use super::table::{Listing, Table, pairs, size, text, yes_no};
use super::{Invocation, Outcome, output};
use crate::api::rpc::{self, Rpc};
use crate::api::{Error, ErrorKind};
use crate::limits;
use crate::model::{Invalid, format_duration, printable, quoted};
use crate::proto::berth as pb;

pub const PLUGIN: Param = Param::value("plugin", "PLUGIN", "Only those of this plugin");
pub const EXTERNAL: Param = Param::switch("external", "List what the plugin itself has").needs(PLUGIN);
const PAGE_SIZE: Param = Param::value("page-size", "N", "Ask the plugin for pages of this size").needs(EXTERNAL);
const PAGE_TOKEN: Param =
    Param::value("page-token", "TOKEN", "Get only this page ('' for the first); the next token goes to stderr")
        .needs(EXTERNAL);
pub const PARAMS: &[Param] = &[EXTERNAL, PAGE_SIZE, PAGE_TOKEN];

pub struct Kind {
    rpc: Rpc<pb::ListRequest, pb::ExternalPage>,
    header: &'static [&'static str],
    row: fn(&mut Table, &pb::External),
}

pub const VOLUMES: Kind = Kind {
    rpc: rpc::LIST_EXTERNAL_VOLUMES,
    header: &["EXTERNAL ID", "SIZE", "SOURCE", "NODES", "CONDITION", "CONTEXT"],
    row: |table, entry| {
        let source = entry.source_snapshot.as_deref().unwrap_or(text(&entry.source_volume));
        let condition = match entry.abnormal {
            Some(true) => format!("abnormal: {}", text(&entry.condition)),
            Some(false) => "normal".into(),
            None => String::new(),
        };
        let (size, nodes) = (size(entry.size_bytes), entry.nodes.join(","));
        table.row(&[&entry.external_id, &size, source, &nodes, &condition, &pairs(&entry.context)]);
    },
};

pub const SNAPSHOTS: Kind = Kind {
    rpc: rpc::LIST_EXTERNAL_SNAPSHOTS,
    header: &["EXTERNAL ID", "SOURCE", "READY", "SIZE", "CREATED", "GROUP"],
    row: |table, entry| {
        let (ready, size) = (yes_no(entry.ready == Some(true)), size(entry.size_bytes));
        let (source, created) = (text(&entry.source_volume), text(&entry.created));
        table.row(&[&entry.external_id, source, ready, &size, created, text(&entry.group_id)]);
    },
};

impl Kind {
    pub fn print(&self, given: &Invocation, entries: &[pb::External]) -> Outcome {
        Listing::new(given, self.header).finish_with(entries, self.row)
    }
}

fn page_size(text: &str) -> Result<u32, Invalid> {
    let size = text.trim().parse::<i32>().ok().and_then(|size| u32::try_from(size).ok());
    size.ok_or_else(|| Invalid(format!("{} is not a number from 0 to {}", quoted(text), i32::MAX)))
}

pub fn list(given: &Invocation, kind: &Kind, mut request: pb::ListRequest) -> Outcome {
    request.page_size = given.parsed(&PAGE_SIZE, page_size)?.pop().unwrap_or(0);
    let deadline = Instant::now() + given.change_timeout();
    let mut fetch = |token: &str, can_restart| {
        if Instant::now() > deadline && !token.is_empty() {
            let timeout = format_duration(given.change_timeout());
            return Err(ErrorKind::TimedOut.because(format!("the plugin's list did not end within {timeout}")));
        }
        request.page_token = token.into();
        request.can_restart = can_restart;
        given.connection()?.get(kind.rpc, &mut request, deadline.saturating_duration_since(Instant::now()))
    };
    let Some(token) = given.text(&PAGE_TOKEN)? else { return kind.print(given, &walk(&mut fetch)?) };
    let page = fetch(&token, false)?;
    kind.print(given, &page.entries)?;
    if !page.next_page_token.is_empty() {
        output::note(&format!("next page token: {}", printable(&page.next_page_token)));
    }
    Ok(())
}

/// Takes a token, and whether the walk would start again if the plugin says that the list has outgrown it.
type Fetch<'a> = &'a mut dyn FnMut(&str, bool) -> Result<pb::ExternalPage, Error>;

/// All of the list, each entry once. A list that cannot be had whole is an error, since a part would pass for it.
fn walk(fetch: Fetch) -> Result<Vec<pb::External>, Error> {
    for restarts_left in (0..=limits::LIST_RESTARTS).rev() {
        if let Some(entries) = walk_once(fetch, restarts_left > 0)? {
            return Ok(entries);
        }
    }
    Err(Error::refused("the plugin's list changes faster than it can be read; try again".into()))
}

/// `None` if the walk must start again.
fn walk_once(fetch: Fetch, can_restart: bool) -> Result<Option<Vec<pb::External>>, Error> {
    let (mut entries, mut ids, mut tokens) = (Vec::new(), BTreeSet::new(), BTreeSet::new());
    let (mut token, mut barren_pages) = (String::new(), 0);
    loop {
        let page = fetch(&token, can_restart)?;
        if page.restart {
            return Ok(None);
        }
        let known = entries.len();
        entries.extend(page.entries.into_iter().filter(|entry| ids.insert(entry.external_id.clone())));
        barren_pages = if entries.len() == known { barren_pages + 1 } else { 0 };
        token = page.next_page_token;
        let fault = if token.is_empty() {
            return Ok(Some(entries));
        } else if !tokens.insert(token.clone()) {
            format!("it gave the page token {} twice", quoted(&token))
        } else if barren_pages >= limits::BARREN_PAGES {
            format!("{barren_pages} pages in a row had nothing new")
        } else if entries.len().max(tokens.len()) > limits::EXTERNAL_ENTRIES {
            format!("it has more than {} entries or pages", limits::EXTERNAL_ENTRIES)
        } else {
            continue;
        };
        return Err(Error::refused(format!(
            "the plugin's list does not end: {fault}; take it a page at a time with --page-token ''"
        )));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn page(ids: &str, next: &str) -> Result<pb::ExternalPage, Error> {
        let entries = ids.chars().map(|id| pb::External { external_id: id.into(), ..Default::default() }).collect();
        Ok(pb::ExternalPage { entries, next_page_token: next.into(), ..Default::default() })
    }

    fn walked(fetch: Fetch) -> String {
        walk(fetch).map_or_else(|error| error.message, |all| all.into_iter().map(|entry| entry.external_id).collect())
    }

    #[test]
    fn overlapping_and_empty_pages_give_each_entry_once() {
        let mut fetch = |token: &str, _| match token {
            "" => page("ab", "1"),
            "1" => page("", "2"),
            _ => page("bc", ""),
        };
        assert_eq!(walked(&mut fetch), "abc");
    }

    #[test]
    fn a_list_that_never_ends_is_an_error() {
        assert!(walked(&mut |_, _| page("a", "again")).contains("\"again\" twice"));
        let mut tokens = 0..;
        assert!(walked(&mut |_, _| page("", &tokens.next().unwrap().to_string())).contains("nothing new"));
    }

    #[test]
    fn an_outgrown_token_starts_the_walk_again_but_not_for_ever() {
        let with_aborts = |mut aborts: usize| {
            walked(&mut |token, can_restart| match (token, aborts) {
                ("", 0) => page("a", "1"),
                ("", _) => page("x", "1"),
                (_, 0) => page("b", ""),
                _ if can_restart => {
                    aborts -= 1;
                    Ok(pb::ExternalPage { restart: true, ..Default::default() })
                }
                _ => Err(Error::refused("ListVolumes failed with ABORTED: stale".into())),
            })
        };
        assert_eq!(with_aborts(limits::LIST_RESTARTS), "ab");
        assert!(with_aborts(limits::LIST_RESTARTS + 1).contains("stale"));
    }
}
