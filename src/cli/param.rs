//! A flag or an operand of a command.

use clap::builder::ValueParser;
use clap::{Arg, ArgAction};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Form {
    Switch,
    Flag,
    Operand,
    /// Everything after `--`.
    Rest,
}

#[derive(Clone, Copy)]
pub struct Param {
    pub id: &'static str,
    placeholder: &'static str,
    help: &'static str,
    form: Form,
    required: bool,
    many: bool,
    global: bool,
    needs: Option<&'static str>,
    excludes: Option<&'static str>,
}

impl Param {
    const fn new(form: Form, id: &'static str, placeholder: &'static str, help: &'static str) -> Self {
        Self { id, placeholder, help, form, required: false, many: false, global: false, needs: None, excludes: None }
    }

    pub const fn switch(name: &'static str, help: &'static str) -> Self {
        Self::new(Form::Switch, name, "", help)
    }

    pub const fn value(name: &'static str, placeholder: &'static str, help: &'static str) -> Self {
        Self::new(Form::Flag, name, placeholder, help)
    }

    pub const fn operand(placeholder: &'static str, help: &'static str) -> Self {
        Self::new(Form::Operand, placeholder, placeholder, help).required(true)
    }

    pub const fn rest(placeholder: &'static str, help: &'static str) -> Self {
        Self::new(Form::Rest, placeholder, placeholder, help).required(true).many()
    }

    pub const fn required(self, required: bool) -> Self {
        Self { required, ..self }
    }

    pub const fn many(self) -> Self {
        Self { many: true, ..self }
    }

    pub const fn global(self) -> Self {
        Self { global: true, ..self }
    }

    pub const fn needs(self, other: Self) -> Self {
        Self { needs: Some(other.id), ..self }
    }

    pub const fn excludes(self, other: Self) -> Self {
        Self { excludes: Some(other.id), ..self }
    }

    /// As the user writes it.
    pub fn label(&self) -> String {
        if matches!(self.form, Form::Switch | Form::Flag) { format!("--{}", self.id) } else { self.id.into() }
    }

    pub fn arg(&self) -> Arg {
        let repeats = if self.many && self.form == Form::Flag { " (repeatable)" } else { "" };
        let mut arg = Arg::new(self.id).help([self.help, repeats].concat()).required(self.required);
        if self.global {
            arg = arg.global(true).help_heading("Global options");
        }
        if let Some(other) = self.needs {
            arg = arg.requires(other);
        }
        arg = arg.conflicts_with_all(self.excludes);
        if self.form == Form::Switch {
            return arg.long(self.id).action(ArgAction::SetTrue).overrides_with(self.id);
        }
        arg = arg.value_name(self.placeholder).value_parser(ValueParser::os_string());
        arg = arg.action(if self.many { ArgAction::Append } else { ArgAction::Set });
        match self.form {
            // So that `--size -1` is called a bad size, not an unknown flag.
            Form::Flag => arg.long(self.id).allow_negative_numbers(true),
            form => arg.last(form == Form::Rest),
        }
    }
}
