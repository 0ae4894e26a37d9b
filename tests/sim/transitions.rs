//! How often each transition of the two state machines is taken.

use std::fmt;

use crate::node::Transition;

#[derive(Default)]
pub struct TransitionCounts(Vec<(Transition, u64)>);

impl TransitionCounts {
    pub fn add(&mut self, transition: Transition, times: u64) {
        require!(transition.is_possible(), "an impossible transition: {transition}");
        match self.0.iter_mut().find(|(known, _)| *known == transition) {
            Some((_, count)) => *count += times,
            None => self.0.push((transition, times)),
        }
    }

    pub fn merge(&mut self, other: &Self) {
        other.0.iter().for_each(|(transition, times)| self.add(*transition, *times));
    }

    pub fn of(&self, transition: Transition) -> u64 {
        self.0.iter().find(|(known, _)| *known == transition).map_or(0, |(_, count)| *count)
    }
}

/// One line for each transition that there is, also those that were never taken.
impl fmt::Display for TransitionCounts {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        Transition::all()
            .into_iter()
            .try_for_each(|transition| writeln!(out, "{:10} {transition}", self.of(transition)))
    }
}

/// The transitions that take a seed in many thousands.
#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Code, Op, Request};
    use crate::plan::{SECRET, named};
    use crate::plugin::Fate;
    use crate::scenarios::{db, plan, tell};
    use crate::stage::{SECOND, mount};
    use crate::user::unmount_all;
    use crate::world::World;

    fn has_taken(world: &World, line: &str) -> bool {
        Transition::all().into_iter().any(|it| it.to_string() == line && world.transitions.of(it) > 0)
    }

    #[test]
    fn a_refused_stage_stays_refused_while_its_secret_is_missing_and_can_be_abandoned() {
        let mut plan = plan(1);
        plan.volumes[0].1.secrets.insert("password".into(), named(SECRET));
        tell(plan, |world| {
            world.fail_from_now_on(Op::Stage, Code::NotFound);
            world.begin(mount("db", "pg", "n0", false));
            world.run_for(SECOND);
            world.machines[0].has_secret = false;
            world.run_for(SECOND * 10);
            assert!(has_taken(world, "mount point Refused --> Refused: MountNotSent"));
        });
        tell(self::plan(1), |world| {
            world.fail_from_now_on(Op::Stage, Code::NotFound);
            world.script.push((Op::Unstage, Fate::Fails(Code::Internal), u64::MAX));
            world.begin(mount("db", "pg", "n0", false));
            world.run_for(SECOND * 10);
            world.begin(unmount_all(named("pg"), named("n0")));
            world.run_for(SECOND);
            world.succeed(Request::Deregister { name: db(), force: true });
            assert!(has_taken(world, "mount point Refused --> Unmounted: Abandoned"));
        });
    }

    #[test]
    fn a_target_that_was_never_mounted_can_be_abandoned() {
        tell(plan(1), |world| {
            world.script =
                vec![(Op::Publish, Fate::OkWithoutEffect, 1), (Op::Unpublish, Fate::Fails(Code::Internal), u64::MAX)];
            world.begin(mount("db", "pg", "n0", false));
            world.run_for(SECOND * 10);
            world.begin(unmount_all(named("pg"), named("n0")));
            world.run_for(SECOND);
            world.succeed(Request::Deregister { name: db(), force: true });
            assert!(has_taken(world, "mount point ReportedOnly --> Unmounted: Abandoned"));
        });
    }
}
