//! An agent that has no right to mount, as an ordinary user's has none.

use crate::harness::*;

/// The programs that this thread starts from now on have no capabilities.
fn renounce_privileges() {
    for capability in 0..64 as libc::c_ulong {
        // SAFETY: this request takes a number, and refuses one that the kernel does not know.
        unsafe { libc::prctl(libc::PR_CAPBSET_DROP, capability, 0, 0, 0) };
    }
}

#[test]
fn the_built_in_plugin_gives_directories_and_what_needs_a_mount_is_refused() {
    isolated(|rig| {
        renounce_privileges();
        let mut berth = rig.agent("n1").started();
        berth.ok("volume create db --size 8MiB --sharing all");
        let path = berth.mount("db --for app");
        write(path.join("row"), "kept");
        assert_eq!(mounts_under(&rig.root).len(), 0);
        for flags in ["--read-only".into(), format!("--at {}/srv", rig.root.display())] {
            assert_has(&berth.fails(1, &format!("mount db --for other {flags}")), "may not mount");
        }
        berth.fails(1, "volume create lun --size 8MiB --block");

        berth.kill();
        berth.start();
        assert_eq!(berth.claims("db"), "app:mounted");
        berth.cut_power(&[]);
        berth.start();
        assert_eq!(berth.ok("wait --for app").trim_end(), path.to_str().unwrap());
        berth.ok("snapshot create db nightly");
        berth.ok("unmount --for app");
        berth.ok("volume rm db");
        assert!(!path.exists());
        berth.ok("volume create again --from-snapshot nightly");
        assert_eq!(berth.ok("exec again -- sh -c 'cat $BERTH_PATH/row'"), "kept");
    });
}

#[test]
fn consumers_share_the_target_that_a_privileged_plugin_mounts() {
    isolated(|rig| {
        let san = rig.plugin(Offer::default()).started();
        renounce_privileges();
        let berth = rig.agent("n1").with_plugin("san", &san).started();
        berth.create("db --sharing all");
        let paths = ["one", "two"].map(|consumer| berth.mount(&format!("db --for {consumer}")));
        assert!(paths.iter().all(|path| path.as_os_str() == &*rig.array.seen(rpc::PUBLISH)[0].target_path));
        berth.ok("unmount --for one");
        write(paths[1].join("row"), "kept");
        assert_eq!(read(rig.array.only().data.join("row")), "kept");
        berth.ok("unmount --for two");
        berth.ok("volume rm db");
        rig.assert_clean();
    });
}
