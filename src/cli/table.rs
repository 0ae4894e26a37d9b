//! Lays results out as aligned columns, or as a JSON array.

use serde::Serialize;

use super::{Invocation, Outcome, output};
pub use crate::config::volume_keys::{show_pairs as pairs, show_topologies as topologies};
use crate::model::{format_size, printable};
use crate::proto::berth as pb;

/// Longer cells push their row out of line, instead of widening every row.
const WIDEST_COLUMN: usize = 64;

/// Makes every cell printable.
#[derive(Default)]
pub struct Table(Vec<Vec<String>>);

impl Table {
    pub fn with_header(header: &[&str]) -> Self {
        let mut table = Self::default();
        table.row(header);
        table
    }

    pub fn row(&mut self, cells: &[&str]) {
        self.0.push(cells.iter().map(|cell| if cell.is_empty() { "-".into() } else { printable(cell) }).collect());
    }

    /// A line of a description, left out if there is nothing to say.
    pub fn field(&mut self, label: &str, value: &str) -> &mut Self {
        if !value.is_empty() {
            self.row(&[&format!("{label}:"), value]);
        }
        self
    }

    pub fn render(&self) -> String {
        let mut widths = Vec::new();
        for row in &self.0 {
            widths.resize(widths.len().max(row.len()), 0);
            for (width, cell) in widths.iter_mut().zip(row) {
                *width = cell.chars().count().min(WIDEST_COLUMN).max(*width);
            }
        }
        let line = |row: &Vec<String>| {
            let padded: String = row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
            padded.trim_end().to_owned() + "\n"
        };
        self.0.iter().map(line).collect()
    }

    /// After a blank line, and only if there is more than the header.
    pub fn section(&self) -> String {
        if self.0.len() > 1 { "\n".to_owned() + &self.render() } else { String::new() }
    }
}

/// A list that arrives in pages. JSON leaves with each page, and a table keeps only its cells.
pub enum Listing {
    Json { started: bool },
    Plain(Table),
}

impl Listing {
    pub fn new(invocation: &Invocation, header: &[&str]) -> Self {
        if invocation.json { Self::Json { started: false } } else { Self::Plain(Table::with_header(header)) }
    }

    pub fn page<T: Serialize>(&mut self, entries: &[T], row: fn(&mut Table, &T)) -> Outcome {
        let mut text = String::new();
        for entry in entries {
            match self {
                Self::Plain(table) => row(table, entry),
                Self::Json { started } => {
                    text += if std::mem::replace(started, true) { ",\n  " } else { "[\n  " };
                    text += &output::json(entry).replace('\n', "\n  ");
                }
            }
        }
        output::print(&text)
    }

    pub fn finish(self) -> Outcome {
        match self {
            Self::Json { started } => output::print(if started { "\n]\n" } else { "[]\n" }),
            Self::Plain(table) => output::print(&table.render()),
        }
    }

    pub fn finish_with<T: Serialize>(mut self, entries: &[T], row: fn(&mut Table, &T)) -> Outcome {
        self.page(entries, row)?;
        self.finish()
    }
}

pub fn text(text: &Option<String>) -> &str {
    text.as_deref().unwrap_or_default()
}

/// Zero stands for unknown.
pub fn size(bytes: u64) -> String {
    if bytes == 0 { String::new() } else { format_size(bytes) }
}

pub fn yes_no(truth: bool) -> &'static str {
    if truth { "yes" } else { "no" }
}

pub fn error(error: Option<&pb::Error>) -> String {
    error.map(|error| format!("{error}{}", if error.given_up { "; given up" } else { "" })).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_line_up_and_cells_stay_on_their_line() {
        let mut table = Table::with_header(&["NAME", "ID", "NOTE"]);
        table.row(&["média", "", "a\nb"]);
        assert_eq!(table.render(), "NAME   ID  NOTE\nmédia  -   a\\nb\n");
    }
}
