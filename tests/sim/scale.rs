//! Large installations: what a cluster costs as it grows, and what placing one claim costs.

use std::time::{Duration, Instant};

use crate::model::{Answer, Ask, NodeVerb, Request, Scope, Sharing, WaitOptions};
use crate::plan::{Plan, named};
use crate::run::LULL;
use crate::stage::{SECOND, mount};
use crate::user::{PATIENT, Verb, unmount_all};
use crate::world::World;

/// Unshared volumes `v0`, `v1` and so on, all in the group `pool`, not created yet.
fn installation(nodes: usize, volumes: usize) -> World {
    let mut plan = Plan::quiet(nodes);
    for index in 0..volumes {
        plan.add_volume(&format!("v{index}"), Scope::Single, Sharing::None).group = Some(named("pool"));
    }
    let mut world = World::quiet(plan);
    world.watchful = false;
    world.run_for(SECOND * 10);
    world
}

impl World {
    /// Asks in waves of a hundred, spread over the nodes, and waits until each is done.
    fn succeed_all(&mut self, count: usize, request: impl Fn(&mut Self, usize) -> Request) {
        for wave in (0..count).step_by(100) {
            let first = self.ledger.commands.len();
            for index in wave..count.min(wave + 100) {
                let request = request(self, index);
                self.ask(index % self.plan.nodes, Ask::Change(request), PATIENT);
            }
            self.run_until(LULL, |world| !world.ledger.commands[first..].iter().rev().any(|command| command.is_open()));
            for command in self.ledger.commands.drain(first..) {
                require!(
                    matches!(command.answer, Some(Answer::Done(_))),
                    "not done: {:?}, {:?}",
                    command.ask,
                    command.answer
                );
            }
        }
    }

    fn measure(&mut self, what: &str, work: impl FnOnce(&mut Self)) -> String {
        let (began, now, revision, writes) = (Instant::now(), self.now, self.etcd.revision, self.etcd.writes);
        let before = self.tally;
        work(self);
        format!(
            "{what:28} {:>8} {:>8} {:>8} {:>10} {:>10.1} {:>8.1}\n",
            self.tally.calls - before.calls,
            self.etcd.revision - revision,
            self.etcd.writes - writes,
            self.tally.turns - before.turns,
            (self.now - now).as_secs_f64(),
            began.elapsed().as_secs_f64(),
        )
    }
}

/// Takes a cluster through its life, checking each step, and tells what each cost.
pub fn cluster(nodes: usize, volumes: usize) -> String {
    let world = &mut installation(nodes, volumes);
    let mut table = format!("{nodes} nodes, {volumes} volumes\n{:28}", "");
    table += "    calls     txns     keys      turns  fake secs real secs\n";
    table += &world
        .measure("create all", |world| world.succeed_all(volumes, |world, index| world.create(index, Verb::Create)));
    let anywhere = |_: &mut World, index| {
        let mut request = mount(&format!("v{index}"), &format!("c{index}"), "n0", false);
        if let Request::Mount { mount_request, .. } = &mut request {
            mount_request.node = None;
        }
        request
    };
    table += &world.measure("mount all, on any node", |world| world.succeed_all(volumes, anywhere));
    world.run_for(LULL);
    let bytes: usize =
        world.etcd.records.values().map(|(record, ..)| record.encode().map_or(0, |body| body.len())).sum();
    let stored = format!("etcd holds {} keys and {bytes} bytes while all are mounted", world.etcd.records.len());
    table += &world.measure("idle for an hour", |world| {
        let writes = world.writes();
        world.run_for(SECOND * 3600);
        require!(world.writes() == writes, "an idle cluster writes");
    });
    let old = world.leader().unwrap_or_else(|| violated!("there is no leader"));
    table += &world.measure("elect another leader", |world| {
        world.isolate(old, true);
        world.revoke_leases(old);
        require!(world.run_until(LULL, |world| world.leader().is_some()), "no node takes over");
        world.run_for(SECOND);
    });
    table += &world.measure("fence the old one, and move", |world| {
        let fence = Request::Node { name: world.machines[old].name.clone(), verb: NodeVerb::Fence };
        world.ask((old + 1) % nodes, Ask::Change(fence), PATIENT);
        let up = |world: &World| (0..volumes).all(|lun| world.mounts.of(lun).iter().any(|mount| mount.is_bind()));
        require!((0..6000).any(|_| (world.run_for(SECOND / 10), up(world)).1), "consumers do not move");
    });
    world.rejoin(old);
    world.run_for(LULL);
    let claims: Vec<_> = world.stored_volumes().iter().flat_map(|volume| volume.claims.clone()).collect();
    let unmount = |_: &mut World, index: usize| unmount_all(claims[index].consumer.clone(), claims[index].node.clone());
    table += &world.measure("unmount all", |world| world.succeed_all(volumes, unmount));
    let remove = |_: &mut World, index| Request::DeleteVolume { name: named(&format!("v{index}")) };
    table += &world.measure("remove all", |world| world.succeed_all(volumes, remove));
    world.run_for(LULL);
    world.check_nothing_left();
    table + &stored
}

/// The median time to accept one claim, among so many volumes of which half are taken.
fn placement_cost(volumes: usize, by_group: bool) -> Duration {
    let mut world = installation(1, volumes);
    world.succeed_all(volumes, |world, index| world.create(index, Verb::Create));
    world.succeed_all(volumes / 2, |_, index| mount("group:pool", &format!("c{index}"), "n0", false));
    let stored = world.stored_volumes();
    let free: Vec<_> =
        stored.iter().filter(|volume| volume.claims.is_empty()).map(|volume| volume.name.to_string()).collect();
    let sample = |round: usize| {
        let request = mount(if by_group { "group:pool" } else { &free[round % free.len()] }, "probe", "n0", false);
        let began = Instant::now();
        let answer = world.command(request, WaitOptions { until_done: false, ..PATIENT });
        let took = began.elapsed();
        require!(matches!(answer, Answer::Pending { .. }), "a claim is not placed: {answer:?}");
        world.run_for(SECOND);
        world.succeed(unmount_all(named("probe"), named("n0")));
        took
    };
    let mut samples: Vec<_> = (0..2001).map(sample).collect();
    samples.sort();
    samples[samples.len() / 2]
}

pub fn placement() -> String {
    let line = |(how, by_group)| {
        let (few, many) = (placement_cost(100, by_group), placement_cost(10_000, by_group));
        format!(
            "by {how}: {few:.1?} among 100 volumes, {many:.1?} among 10,000, ratio {:.2}",
            many.div_duration_f64(few)
        )
    };
    [("name", false), ("group", true)].map(line).join("\n")
}
