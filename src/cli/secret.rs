//! `berth secret`.

use std::io::{self, IsTerminal, Read};

use rustix::termios::{LocalModes, OptionalActions, SpecialCodeIndex, tcgetattr, tcsetattr};
use zeroize::Zeroizing;

use super::grammar::{Param, Verb};
use super::invocation::NO_WAIT;
use super::table::Listing;
use super::{Invocation, Outcome, output};
use crate::api::{Error, requests, rpc};
use crate::proto::berth as pb;
use crate::{host, limits};

const NAME: Param = Param::operand("NAME", "The secret");

pub const SECRET: Verb = Verb::family(
    "secret",
    "Store the secrets that plugins are sent",
    &[
        Verb::new("set", "Store a secret, read from standard input", set).params(&[&[NAME, NO_WAIT]]).help(
            "\
One line ending is dropped. Claims that had failed are tried again.

Examples:
  berth secret set san-login < password.txt
  berth volume create db --plugin san --secret password=san-login",
        ),
        Verb::new("ls", "List the names of secrets", list).help("Examples:\n  berth secret ls"),
        Verb::new("rm", "Remove a secret", |given| given.act(rpc::DELETE_SECRET, given.name_request(&NAME)?))
            .params(&[&[NAME, NO_WAIT]])
            .help("Refused while a volume or snapshot refers to it.\n\nExamples:\n  berth secret rm san-login"),
    ],
);

/// Enough to tell that a value is too long.
const READ_BYTES: usize = 2 * limits::CSI_MAP_BYTES;
const CTRL_C: u8 = 3;

fn set(given: &Invocation) -> Outcome {
    let name = requests::name("secret", &given.name(&NAME)?)?;
    let mut value = Zeroizing::new(Vec::with_capacity(2 * READ_BYTES));
    let read = if io::stdin().is_terminal() {
        prompt(&format!("Value of {name}: "), &mut value)
    } else {
        io::stdin().take(READ_BYTES as u64).read_to_end(&mut value).map(drop)
    };
    read.map_err(|error| Error::invalid(format!("cannot read the value from standard input: {error}")))?;
    host::check_secret(&name, &value).map_err(Error::invalid)?;
    given.act(
        rpc::SET_SECRET,
        pb::SetSecretRequest { name: name.to_string(), value: value.to_vec(), ..Default::default() },
    )
}

/// Reads one line without echo. Ctrl-C ends the line instead of the process, so that the echo always comes back.
fn prompt(question: &str, value: &mut Vec<u8>) -> io::Result<()> {
    let stdin = io::stdin();
    let usual = tcgetattr(&stdin)?;
    let mut silent = usual.clone();
    silent.local_modes.remove(LocalModes::ECHO | LocalModes::ISIG);
    silent.special_codes[SpecialCodeIndex::VEOL] = CTRL_C;
    tcsetattr(&stdin, OptionalActions::Now, &silent)?;
    output::to_stderr(question);
    value.resize(READ_BYTES, 0);
    let read = rustix::io::read(&stdin, &mut value[..]);
    tcsetattr(&stdin, OptionalActions::Flush, &usual)?;
    output::to_stderr("\n");
    value.truncate(read?);
    // Ctrl-D gives nothing at all, where an empty value gives a line ending.
    if value.last().is_none_or(|last| *last == CTRL_C) { Err(io::Error::other("interrupted")) } else { Ok(()) }
}

fn list(given: &Invocation) -> Outcome {
    let secrets = given.get(rpc::LIST_SECRETS, pb::Wait::new())?.secrets;
    Listing::new(given, &["NAME", "SOURCE"])
        .finish_with(&secrets, |table, secret| table.row(&[&secret.name, &secret.source]))
}
