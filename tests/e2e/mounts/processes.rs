//! Commands and hooks that are not where, or not as alive as, the records say.

use std::process::Command;

use crate::harness::*;

#[test]
fn exec_runs_nothing_where_the_volume_does_not_show() {
    isolated(|rig| {
        let (berth, _san) = rig.usual();
        let ran = rig.root.join("ran");
        berth.create("db");
        let exec = |propagation: &str, option: &str| {
            let mut command = Command::new("unshare");
            command
                .args(["--mount", "--propagation", propagation, BERTH, "exec", "db"])
                .args(option.split_whitespace());
            command.args(["--", "touch"]).arg(&ran).env("BERTH_SOCKET", berth.dir.join("run/berth.sock"));
            Running::start(command, b"")
        };
        for option in [String::new(), format!("--at {}/srv", rig.root.display())] {
            assert_has(&exec("private", &option).expect(1).stderr, "mount namespace");
            assert!(!ran.exists());
            until(|| berth.is_down("db"));
            exec("slave", &option).expect(0);
            std::fs::remove_file(&ran).unwrap();
        }
    });
}

#[test]
fn an_exec_that_is_killed_while_it_waits_leaves_the_line() {
    isolated(|rig| {
        let (mut berth, _san) = rig.usual();
        berth.create("db");
        berth.mount("db --for app");
        for restarts in [false, true] {
            let mut job = berth.spawn("exec db --queue -- true");
            until(|| berth.queue().starts_with("exec-"));
            job.child.kill().unwrap();
            job.finish();
            if restarts {
                berth.kill();
                berth.start();
            }
            until_equal(|| berth.queue(), "");
        }
    });
}

#[test]
fn a_start_hook_of_an_earlier_agent_ends_before_the_next_hook_begins() {
    isolated(|rig| {
        let (mut berth, _san) = rig.usual();
        let (trace, go) = (rig.root.join("trace"), rig.root.join("go"));
        let (shown_trace, shown_go) = (trace.display(), go.display());
        write(&trace, "");
        let wait = format!("[ $1 = stop ] || until [ -e {shown_go} ]; do sleep 0.05; done");
        berth.hook("app", &format!("echo \"($1\" >> {shown_trace}; {wait}; echo ')' >> {shown_trace}"));
        berth.create("db");
        berth.mount("db --for app");
        until_equal(|| read(&trace), "(start\n");
        berth.kill();
        berth.start();
        berth.fails(4, "unmount --for app --timeout 500ms");
        assert_eq!(read(&trace), "(start\n");
        write(&go, "");
        berth.ok("unmount --for app");
        assert_eq!(read(&trace).replace("(start\n)\n", ""), "(stop\n)\n");
    });
}
