//! Commands and their parameters as constant tables, which cost less room than code that builds them.

use clap::{ArgMatches, Command};

pub use super::param::Param;
use super::{Invocation, Outcome};

pub type Action = fn(&Invocation) -> Outcome;

#[derive(Clone, Copy)]
pub struct Verb {
    name: &'static str,
    about: &'static str,
    /// In lists, so that commands can share some.
    params: &'static [&'static [Param]],
    /// Those that follow from a table elsewhere. They come first.
    flags: fn() -> Vec<Param>,
    help: &'static str,
    members: &'static [Verb],
    action: Option<Action>,
}

impl Verb {
    pub const fn new(name: &'static str, about: &'static str, action: Action) -> Self {
        Self { action: Some(action), ..Self::family(name, about, &[]) }
    }

    pub const fn family(name: &'static str, about: &'static str, members: &'static [Verb]) -> Self {
        Self { name, about, params: &[], flags: Vec::new, help: "", members, action: None }
    }

    pub const fn params(self, params: &'static [&'static [Param]]) -> Self {
        Self { params, ..self }
    }

    pub const fn flags(self, flags: fn() -> Vec<Param>) -> Self {
        Self { flags, ..self }
    }

    /// Rules and examples, shown after the parameters.
    pub const fn help(self, help: &'static str) -> Self {
        Self { help, ..self }
    }

    pub fn command(&self) -> Command {
        let is_family = self.action.is_none();
        let mut command = Command::new(self.name).about(self.about);
        command = command.subcommand_required(is_family).arg_required_else_help(is_family);
        if !self.help.is_empty() {
            command = command.after_help(self.help);
        }
        command = match self.name {
            "ls" => command.alias("list"),
            "rm" => command.alias("remove").alias("delete"),
            "unmount" => command.alias("umount"),
            _ => command,
        };
        command
            .args((self.flags)().iter().chain(self.params.iter().copied().flatten()).map(Param::arg))
            .subcommands(self.members.iter().map(Self::command))
    }

    /// The command that was named, and its parameters.
    pub fn find<'a>(&self, matches: &'a ArgMatches) -> Option<(Action, &'a ArgMatches)> {
        match matches.subcommand() {
            Some((name, matches)) => self.members.iter().find(|member| member.name == name)?.find(matches),
            None => Some((self.action?, matches)),
        }
    }
}
