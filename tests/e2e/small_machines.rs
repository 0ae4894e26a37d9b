//! Under a low limit the agent works, or refuses and names the limit.

use rustix::process::Resource;

use crate::harness::*;

#[test]
fn an_agent_with_too_few_files_or_too_little_address_space_does_not_start() {
    isolated(|rig| {
        let mut berth = rig.agent("n1");
        for (resource, most, cure) in [
            (Resource::Nofile, 16, "ulimit -n"),
            (Resource::As, 100 << 20, "ulimit -v"),
            (Resource::Data, 64 << 20, "ulimit -d"),
        ] {
            berth.limits = vec![(resource, most)];
            berth.launch();
            assert_eq!(berth.exited().code(), Some(1));
            assert_has(&berth.log(), cure);
        }
        assert!(!berth.dir.join("state").exists());
    });
}

#[test]
fn a_crowd_is_served_in_the_least_address_space() {
    isolated(|rig| {
        let san = rig.plugin(Offer::default()).started();
        let mut berth = rig.agent("n1").with_plugin("san", &san);
        berth.limits = vec![(Resource::As, 128 << 20)];
        berth.start();
        for line in ["volume create vN --plugin san", "mount vN --for cN", "unmount --for cN", "volume rm vN"] {
            let crowd: Vec<_> = (0..60).map(|number| berth.spawn(&line.replace('N', &number.to_string()))).collect();
            crowd.into_iter().for_each(|client| drop(client.expect(0)));
        }
        berth.await_no_problem();
    });
}

#[test]
fn clients_that_wait_leave_the_agent_the_files_that_their_work_needs() {
    isolated(|rig| {
        let san = rig.plugin(Offer::default());
        let mut berth = rig.agent("n1").with_plugin("san", &san);
        berth.limits = vec![(Resource::Nofile, 64)];
        berth.start();
        let mut crowd: Vec<_> =
            (0..60).map(|number| berth.spawn(&format!("volume create v{number} --plugin san --timeout 5m"))).collect();
        until(|| crowd.iter_mut().filter_map(|client| client.child.try_wait().unwrap()).count() >= 52);
        san.start();
        let (served, refused): (Vec<_>, Vec<_>) =
            crowd.into_iter().map(Running::finish).partition(|ended| ended.code == Some(0));
        assert!(!served.is_empty() && served.len() == berth.volumes().len());
        refused.iter().for_each(|ended| assert_has(&ended.stderr, "the limit of 64 open files"));
    });
}
