//! The command line. Each module declares some commands as tables, next to the functions that carry them out.

mod apply;
mod claims;
mod cluster;
mod exec;
mod external;
mod grammar;
mod invocation;
mod node;
mod outcome;
mod output;
mod param;
mod plugin;
mod process;
mod reload;
mod report;
mod schedule;
mod secret;
mod snapshot;
mod spec;
mod state;
mod status;
mod table;
mod volume;

use std::process::ExitCode;

use clap_complete::aot::{Bash, Fish, Generator, Zsh};

use grammar::{Param, Verb};
use invocation::{Invocation, JSON, SOCKET, TIMEOUT};
use outcome::{Outcome, Stop};

use crate::api::{Error, ErrorKind, VERSION};
use crate::model::{Invalid, STATE_FORMAT, quoted};

const SHELL: Param = Param::operand("SHELL", "bash, zsh or fish");
const COMPLETIONS: Verb = Verb::new("completions", "Print a shell's completion script", completions)
    .params(&[&[SHELL]])
    .help("Examples:\n  berth completions bash > /etc/bash_completion.d/berth");

static BERTH: Verb = Verb::family(
    "berth",
    "Volume management for storage appliances, on any CSI plugin",
    &[
        process::RUN,
        process::CHECK,
        state::STATE,
        status::STATUS,
        reload::RELOAD,
        process::SHUTDOWN,
        volume::VOLUME,
        claims::MOUNT,
        claims::UNMOUNT,
        claims::WAIT,
        claims::MOVE,
        exec::EXEC,
        snapshot::SNAPSHOT,
        schedule::SCHEDULE,
        plugin::PLUGIN,
        secret::SECRET,
        apply::APPLY,
        node::NODE,
        cluster::CLUSTER,
        status::EVENTS,
        status::METRICS,
        report::REPORT,
        COMPLETIONS,
    ],
)
.params(&[&[JSON, SOCKET, TIMEOUT]])
.help(
    "\
Examples:
  berth run &
  berth volume create db --size 10GiB
  berth mount db --for postgres

Exit status:
  0  done
  1  refused or failed
  2  the command line or an input file is wrong; nothing was changed
  3  no agent answers
  4  not done within --timeout; the work goes on",
);

/// The grammar of the command line, for manual pages and completions.
pub fn command_line() -> clap::Command {
    let version: &str = format!("{VERSION}, CSI 1.12, state format {STATE_FORMAT}").leak();
    BERTH.command().version(version)
}

/// Runs the `berth` program with this process's arguments.
pub fn main() -> ExitCode {
    crate::agent::make_threads_small();
    match exec::gate().unwrap_or_else(dispatch) {
        Ok(()) => ExitCode::SUCCESS,
        Err(Stop::Status(status)) => status.into(),
        Err(Stop::Failed(error)) => {
            output::note(&format!("berth: {error}"));
            (error.kind() as u8).into()
        }
    }
}

fn completions(given: &Invocation) -> Outcome {
    let name = given.text(&SHELL)?.unwrap_or_default();
    let shell: &dyn Generator = match name.to_ascii_lowercase().as_str() {
        "bash" => &Bash,
        "zsh" => &Zsh,
        "fish" => &Fish,
        _ => return Err(Invalid(format!("{} is not one of: bash, zsh, fish", quoted(&name))).into()),
    };
    let (mut command, mut script) = (command_line().bin_name("berth"), Vec::new());
    command.build();
    shell.generate(&command, &mut script);
    given.show(&String::from_utf8_lossy(&script).into_owned(), String::clone)
}

fn dispatch() -> Outcome {
    let matches = command_line().try_get_matches().or_else(|complaint| {
        let text = complaint.to_string();
        if complaint.use_stderr() {
            output::note(&text);
            return Err(Stop::Status(ErrorKind::Invalid as u8));
        }
        output::print(&text).and(Err(Stop::Status(0)))
    })?;
    let (action, matches) = BERTH.find(&matches).ok_or_else(|| Error::invalid("name a command".into()))?;
    action(&Invocation::new(matches)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn visit(command: &clap::Command, each: &mut dyn FnMut(&clap::Command)) {
        each(command);
        command.get_subcommands().for_each(|command| visit(command, each));
    }

    #[test]
    fn the_grammar_is_consistent_and_every_example_parses() {
        command_line().debug_assert();
        visit(&command_line(), &mut |command| {
            let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
            let examples: Vec<_> = help.lines().filter_map(|line| line.strip_prefix("  berth ")).collect();
            assert!(command.has_subcommands() || !examples.is_empty(), "{command} has no example");
            for example in examples {
                let words = example.split(' ').take_while(|word| !["&", "<", ">"].contains(word));
                if let Err(complaint) = command_line().try_get_matches_from(["berth"].into_iter().chain(words)) {
                    panic!("{example}: {complaint}");
                }
            }
        });
    }
}
