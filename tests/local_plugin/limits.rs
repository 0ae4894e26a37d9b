//! What a snapshot may cost: its pause, and the data disk's reserve.

use grpcio::RpcStatusCode as Code;

use crate::proto::csi::*;
use crate::rig::*;

fn snapshot(rig: &Rig, volume: &Vol, name: &str, param: (&str, &str)) -> grpcio::Result<()> {
    let request = CreateSnapshotRequest {
        source_volume_id: volume.id.clone(),
        name: name.into(),
        parameters: [(param.0.into(), param.1.into())].into(),
        ..Default::default()
    };
    rig.controller().create_snapshot(&request).map(drop)
}

#[test]
fn a_snapshot_that_outlasts_its_pause_is_given_up_and_thaws() {
    let Some(rig) = Rig::as_root("") else { return };
    let volume = rig.mounted(request("db", "", 16));
    assert_refused(snapshot(&rig, &volume, "s", ("max_pause", "1ns")), Code::FAILED_PRECONDITION, "max_pause");
    assert_eq!(rig.sh("timeout 60 touch db/written; find data/snapshots data/scratch -mindepth 1"), "");
    snapshot(&rig, &volume, "s", ("max_pause", "1h")).unwrap();
    rig.down(&volume);
    snapshot(&rig, &volume, "with-no-writer", ("max_pause", "1ns")).unwrap();
}

#[test]
fn snapshots_that_keep_the_reserve_stop_while_their_volume_can_still_be_overwritten() {
    for (mkfs, how) in [("mkfs.xfs", "reflinks"), ("mkfs.ext4", "copies")] {
        let disk = format!("truncate -s 320M disk; {mkfs} -q disk; mount -o loop disk data");
        let Some(rig) = Rig::as_root(&disk) else { return };
        assert_eq!(rig.identity().get_plugin_info(&Default::default()).unwrap().manifest["snapshots"], how);
        let volume = rig.mounted(request("db", "", 64));
        let overwrite = || rig.sh("yes | dd of=db/file bs=1M count=40 iflag=fullblock conv=notrunc,fsync status=none");
        let refusal = (0..10).find_map(|number| {
            overwrite();
            snapshot(&rig, &volume, &format!("s{number}"), ("keep_reserve", "true")).err().filter(|_| number > 0)
        });
        assert_refused::<()>(Err(refusal.unwrap()), Code::RESOURCE_EXHAUSTED, "not enough space");
        overwrite();
        let free: i64 = rig.sh("df -B1 --output=avail data | tail -1").parse().unwrap();
        assert!(free >= 15 * MIB, "{how} left {free} bytes");
    }
}
