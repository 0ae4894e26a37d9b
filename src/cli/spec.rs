//! The flags that describe a volume, made from the tables of `config::volume_keys`.

use super::Invocation;
use super::grammar::Param;
use crate::config::volume_keys::{self, Commands, EXTERNAL_ID, Field, Given, Key, PLUGIN};
use crate::model::{Invalid, Map, parse_segments};
use crate::proto::berth as pb;

pub const PARAM: Param = value(&volume_keys::PARAMS).many();
pub const MUTABLE_PARAM: Param = value(&volume_keys::MUTABLE_PARAMS).many();
pub const SECRET: Param = value(&volume_keys::SECRETS).many();
pub const SIZE: Param = value(&volume_keys::SIZE);
pub const MAX_SIZE: Param = value(&volume_keys::MAX_SIZE);

const fn value(key: &Key) -> Param {
    Param::value(key.flag, key.placeholder, key.help)
}

fn flag((key, field): &(Key, Field)) -> Param {
    match field {
        Field::Switch(_) | Field::OptionalSwitch(_) => Param::switch(key.flag, key.help),
        _ if field.repeats() => value(key).many(),
        _ => value(key),
    }
}

pub fn create_flags() -> Vec<Param> {
    let mut spec = pb::VolumeSpec::default();
    volume_keys::of_spec(&mut spec).iter().filter(|(key, _)| key.commands != Commands::Register).map(flag).collect()
}

pub fn register_flags() -> Vec<Param> {
    let flag = |row: &(Key, Field)| match row.0.flag {
        name if name == PLUGIN.flag => Param::value(name, PLUGIN.placeholder, "The plugin that has it").required(true),
        name => flag(row).required(name == EXTERNAL_ID.flag),
    };
    let mut spec = pb::VolumeSpec::default();
    volume_keys::of_spec(&mut spec).iter().filter(|(key, _)| key.commands != Commands::Create).map(flag).collect()
}

pub fn update_flags() -> Vec<Param> {
    volume_keys::of_update(&mut Default::default()).iter().map(flag).collect()
}

impl Given for Invocation<'_> {
    type Error = Invalid;

    fn switch(&self, key: &Key) -> Result<bool, Invalid> {
        Ok(self.has(&value(key)))
    }

    fn text(&self, key: &Key) -> Result<Option<String>, Invalid> {
        self.text(&value(key))
    }

    fn list(&self, key: &Key) -> Result<Vec<String>, Invalid> {
        self.texts(&value(key))
    }

    fn pairs(&self, key: &Key) -> Result<Map, Invalid> {
        self.pairs(&value(key))
    }

    fn topologies(&self, key: &Key) -> Result<Vec<Map>, Invalid> {
        self.parsed(&value(key), parse_segments)
    }

    fn blame(&self, _: &Key, invalid: Invalid) -> Invalid {
        invalid
    }
}
