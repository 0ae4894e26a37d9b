//! One row of totals over all records. A page that is whole but stale passes every checksum, and fails these.
//!
//! Triggers keep the row, so it stays true under an earlier release that knows nothing of it.

use rusqlite::Connection;

use super::flaw::Flaw;

/// Each object's name, and the statement that makes it.
const SCHEMA: [(&str, &str); 4] = [
    ("totals", "CREATE TABLE totals (changes, checksums, local_changes, commits, counted)"),
    // A row that INSERT OR REPLACE displaces fires no trigger of its own.
    (
        "on_insert",
        "CREATE TRIGGER on_insert BEFORE INSERT ON records BEGIN UPDATE totals SET changes = changes + 1, counted = 0, \
         checksums = checksums + new.checksum - ifnull((SELECT checksum FROM records WHERE key = new.key), 0); END",
    ),
    (
        "on_update",
        "CREATE TRIGGER on_update AFTER UPDATE ON records WHEN new.checksum != old.checksum BEGIN UPDATE totals SET \
         changes = changes + 1, counted = 0, checksums = checksums + new.checksum - old.checksum; END",
    ),
    (
        "on_delete",
        "CREATE TRIGGER on_delete AFTER DELETE ON records BEGIN UPDATE totals SET changes = changes + 1, counted = 0, \
         checksums = checksums - old.checksum; END",
    ),
];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    /// Rises with each record that is added, changed or deleted.
    pub changes: u64,
    /// The sum of the checksums of all records.
    pub checksums: u64,
    /// Rises with each commit that is counted in the built-in plugin's data directory.
    pub local_changes: u64,
    /// An agent that keeps a count beside the database wrote last, and has not closed it. The log may hold more.
    pub counted: bool,
}

impl Totals {
    /// `None` if only an earlier release has had the database.
    pub fn verified(connection: &Connection) -> Result<Option<Self>, Flaw> {
        let mut present = 0;
        for (name, expected) in SCHEMA {
            let mut query = connection.prepare("SELECT sql = ?2 FROM sqlite_schema WHERE name = ?1")?;
            let mut rows = query.query([name, expected])?;
            if let Some(row) = rows.next()? {
                if !row.get::<_, bool>(0)? {
                    return Err(Flaw::Damaged(format!("the definition of {name} has changed")));
                }
                present += 1;
            }
        }
        match present {
            0 => Ok(None),
            all if all == SCHEMA.len() => Ok(Some(Self::read(connection)?)),
            _ => Err(Flaw::Damaged("a part of its schema is missing".into())),
        }
    }

    pub fn install(connection: &Connection) -> rusqlite::Result<()> {
        for (_, statement) in SCHEMA {
            connection.execute_batch(statement)?;
        }
        connection.execute_batch("INSERT INTO totals SELECT 0, ifnull(sum(checksum), 0), 0, 0, 0 FROM records")
    }

    /// Ends a transaction's work. `commits` makes sure that it writes a page, even if it changes no record.
    pub fn advance(connection: &Connection, step: Step) -> rusqlite::Result<Self> {
        let update = "UPDATE totals SET changes = changes + ?1, local_changes = local_changes + ?2, counted = ?3, \
                      commits = commits + 1";
        connection.prepare_cached(update)?.execute((step.changes, step.local_changes, step.counted))?;
        Self::read(connection)
    }

    fn read(connection: &Connection) -> rusqlite::Result<Self> {
        let mut query = connection.prepare_cached("SELECT changes, checksums, local_changes, counted FROM totals")?;
        query.query_row([], |row| {
            Ok(Self { changes: row.get(0)?, checksums: row.get(1)?, local_changes: row.get(2)?, counted: row.get(3)? })
        })
    }
}

/// What a commit does to the totals, besides what the triggers do.
#[derive(Clone, Copy, Default)]
pub struct Step {
    pub changes: u64,
    pub local_changes: u64,
    pub counted: bool,
}
