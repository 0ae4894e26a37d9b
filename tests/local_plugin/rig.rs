//! `berth plugin serve-local` in namespaces of its own, and the CSI calls to drive it.

use std::fs;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::thread::sleep;
use std::time::{Duration, Instant};

use grpcio::{Channel, ChannelBuilder, Environment, RpcStatusCode};
use tempfile::TempDir;

use crate::freeze::{is_ours, thaw};
use crate::proto::csi::volume_capability::access_mode::Mode;
use crate::proto::csi::*;
use crate::proto::csi_grpc::{ControllerClient, GroupControllerClient, IdentityClient, NodeClient};

pub const MIB: i64 = 1 << 20;
pub const NOBODY: u32 = 65534;

pub struct Rig {
    pub dir: PathBuf,
    user: Option<u32>,
    plugin: Option<Child>,
    channel: Option<Channel>,
    temporary: Option<TempDir>,
}

/// A volume, and how the test uses it.
#[derive(Clone)]
pub struct Vol {
    pub id: String,
    pub capability: VolumeCapability,
    pub staging: PathBuf,
    pub target: PathBuf,
    pub image: PathBuf,
}

impl Rig {
    /// The plugin as root. `disk` is shell that mounts something at `data`. `None` where that cannot be done.
    pub fn as_root(disk: &str) -> Option<Rig> {
        let can_attach = fs::OpenOptions::new().write(true).open("/dev/loop-control").is_ok();
        // SAFETY: this moves only the calling thread, and the processes it starts, to new namespaces.
        if !can_attach || unsafe { libc::unshare(libc::CLONE_NEWNS | libc::CLONE_NEWNET) } != 0 {
            assert!(std::env::var_os("CI").is_none_or(|ci| ci != "true"), "this test needs root and loop devices");
            let test = std::thread::current().name().unwrap_or_default().to_owned();
            io::stderr().write_all(format!("NOT RUN: {test}: it needs root and loop devices\n").as_bytes()).unwrap();
            return None;
        }
        let mut rig = Rig::new(None);
        rig.sh(&format!("mount --make-rprivate /; mkdir data; {disk}"));
        rig.start();
        Some(rig)
    }

    pub fn as_ordinary_user() -> Rig {
        let mut rig = Rig::new(rustix::process::geteuid().is_root().then_some(NOBODY));
        rig.start();
        rig
    }

    fn new(user: Option<u32>) -> Rig {
        let temporary = tempfile::tempdir_in("/tmp").unwrap();
        std::os::unix::fs::chown(temporary.path(), user, user).unwrap();
        Rig { dir: temporary.path().into(), user, plugin: None, channel: None, temporary: Some(temporary) }
    }

    pub fn command(&self, program: &Path) -> Command {
        let mut command = Command::new(program);
        let path = format!("{}/bin:{}:/usr/sbin:/sbin", self.dir.display(), std::env::var("PATH").unwrap());
        command.current_dir(&self.dir).env("PATH", path);
        if let Some(user) = self.user {
            command.uid(user).gid(user);
        }
        command
    }

    pub fn start(&mut self) {
        // Through a descriptor, since another user may not be able to reach the build directory.
        let program = fs::File::open(env!("CARGO_BIN_EXE_berth")).unwrap();
        let mut command = self.command(Path::new("/proc/self/fd/0"));
        command.args(["plugin", "serve-local", "--endpoint", "csi.sock", "--dir", "data"]);
        self.plugin = Some(command.stdin(program).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());
        let socket = self.dir.join("csi.sock");
        wait_until("the plugin listens", || std::os::unix::net::UnixStream::connect(&socket).is_ok());
        let builder = ChannelBuilder::new(Arc::new(Environment::new(1))).use_local_subchannel_pool(true);
        self.channel = Some(builder.connect(&format!("unix://{}", socket.display())));
    }

    pub fn kill(&mut self) {
        if let Some(mut plugin) = self.plugin.take() {
            plugin.kill().and_then(|()| plugin.wait()).unwrap();
        }
    }

    /// Runs shell in the rig's directory, as the plugin's user, and returns its output.
    pub fn sh(&self, script: &str) -> String {
        self.try_sh(script).unwrap_or_else(|said| panic!("{script}: {said}"))
    }

    pub fn try_sh(&self, script: &str) -> Result<String, String> {
        let output = self.command(Path::new("sh")).args(["-ec", script]).output().unwrap();
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim().to_owned();
        if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
    }

    /// Puts shell in the place of a program. It finds the program itself in `$real`.
    pub fn wrap(&self, program: &str, script: &str) {
        let real = self.sh(&format!("mkdir -p bin; rm -f bin/{program}; command -v {program}"));
        // Written by a child, since a file that one of our threads has open for writing cannot be run.
        self.sh(&format!("cat >bin/{program} <<'END'\n#!/bin/sh\nreal={real}\n{script}\nEND\nchmod +x bin/{program}"));
    }

    /// Stops a filesystem as the loss of its disk would, with nothing flushed.
    pub fn shut_down(&self, point: &str) {
        const FS_IOC_SHUTDOWN: u32 = 0x8004_587d;
        const NO_LOG_FLUSH: u32 = 2;
        let point = self.dir.join(point);
        assert!(is_ours(&point, &self.dir), "{} is not on one of this test's loop devices", point.display());
        let top = fs::File::open(point).unwrap();
        // SAFETY: the descriptor is open, and the request reads one `u32`.
        assert_eq!(unsafe { libc::ioctl(top.as_raw_fd(), FS_IOC_SHUTDOWN as _, &NO_LOG_FLUSH) }, 0);
    }

    /// A directory volume under a plugin that would make an image. It is made while there is no loop driver.
    pub fn directory(&self, name: &str) -> Vol {
        self.sh("mount --bind /proc/version /dev/loop-control; mount -o remount,bind,ro /dev/loop-control");
        let made = self.create(request(name, "", 1));
        self.sh("umount /dev/loop-control");
        made.unwrap()
    }

    /// The loop devices on this rig's volumes.
    pub fn loop_devices(&self) -> Vec<String> {
        let volumes = self.dir.join("data/volumes");
        let on_ours = |device: &fs::DirEntry| {
            fs::read_to_string(device.path().join("loop/backing_file"))
                .is_ok_and(|file| Path::new(&file).starts_with(&volumes))
        };
        let devices = fs::read_dir("/sys/block").unwrap().flatten().filter(on_ours);
        devices.map(|device| format!("/dev/{}", device.file_name().display())).collect()
    }

    pub fn identity(&self) -> IdentityClient {
        IdentityClient::new(self.channel.clone().unwrap())
    }

    pub fn controller(&self) -> ControllerClient {
        ControllerClient::new(self.channel.clone().unwrap())
    }

    pub fn groups(&self) -> GroupControllerClient {
        GroupControllerClient::new(self.channel.clone().unwrap())
    }

    pub fn node(&self) -> NodeClient {
        NodeClient::new(self.channel.clone().unwrap())
    }

    /// The volume is then staged at `NAME.staging` and published at `NAME`.
    pub fn create(&self, request: CreateVolumeRequest) -> grpcio::Result<Vol> {
        let id = self.controller().create_volume(&request)?.volume.volume_id.clone();
        self.sh(&format!("mkdir -p {id}.staging"));
        Ok(Vol {
            capability: request.volume_capabilities[0].clone(),
            staging: self.dir.join(format!("{id}.staging")),
            target: self.dir.join(&id),
            image: self.dir.join(format!("data/volumes/{id}/image")),
            id,
        })
    }

    pub fn mounted(&self, request: CreateVolumeRequest) -> Vol {
        let volume = self.create(request).unwrap();
        self.up(&volume);
        volume
    }

    pub fn stage(&self, volume: &Vol) -> grpcio::Result<()> {
        let request = NodeStageVolumeRequest {
            volume_id: volume.id.clone(),
            staging_target_path: text(&volume.staging),
            volume_capability: Some(volume.capability.clone()).into(),
            ..Default::default()
        };
        self.node().node_stage_volume(&request).map(drop)
    }

    pub fn publish(&self, volume: &Vol, readonly: bool) -> grpcio::Result<()> {
        let request = NodePublishVolumeRequest {
            volume_id: volume.id.clone(),
            staging_target_path: text(&volume.staging),
            target_path: text(&volume.target),
            volume_capability: Some(volume.capability.clone()).into(),
            readonly,
            ..Default::default()
        };
        self.node().node_publish_volume(&request).map(drop)
    }

    pub fn unpublish(&self, volume: &Vol) -> grpcio::Result<()> {
        let (volume_id, target_path) = (volume.id.clone(), text(&volume.target));
        let request = NodeUnpublishVolumeRequest { volume_id, target_path, ..Default::default() };
        self.node().node_unpublish_volume(&request).map(drop)
    }

    pub fn unstage(&self, volume: &Vol) -> grpcio::Result<()> {
        let (volume_id, staging_target_path) = (volume.id.clone(), text(&volume.staging));
        let request = NodeUnstageVolumeRequest { volume_id, staging_target_path, ..Default::default() };
        self.node().node_unstage_volume(&request).map(drop)
    }

    pub fn up(&self, volume: &Vol) {
        self.stage(volume).and_then(|()| self.publish(volume, false)).unwrap();
    }

    pub fn down(&self, volume: &Vol) {
        self.unpublish(volume).and_then(|()| self.unstage(volume)).unwrap();
    }

    pub fn delete(&self, volume: &Vol) -> grpcio::Result<()> {
        self.controller()
            .delete_volume(&DeleteVolumeRequest { volume_id: volume.id.clone(), ..Default::default() })
            .map(drop)
    }

    pub fn snapshot(&self, volume: &Vol, name: &str) -> grpcio::Result<String> {
        let request =
            CreateSnapshotRequest { source_volume_id: volume.id.clone(), name: name.into(), ..Default::default() };
        Ok(self.controller().create_snapshot(&request)?.snapshot.snapshot_id.clone())
    }

    pub fn expand_image(&self, volume: &Vol, mebibytes: i64) -> grpcio::Result<()> {
        let mut request = ControllerExpandVolumeRequest { volume_id: volume.id.clone(), ..Default::default() };
        request.capacity_range.mut_or_insert_default().required_bytes = mebibytes * MIB;
        self.controller().controller_expand_volume(&request).map(drop)
    }

    pub fn expand_on_node(&self, volume: &Vol) -> grpcio::Result<()> {
        let (volume_id, volume_path) = (volume.id.clone(), text(&volume.target));
        self.node()
            .node_expand_volume(&NodeExpandVolumeRequest { volume_id, volume_path, ..Default::default() })
            .map(drop)
    }

    pub fn stats(&self, volume: &Vol) -> NodeGetVolumeStatsResponse {
        let (volume_id, volume_path) = (volume.id.clone(), text(&volume.target));
        self.node()
            .node_get_volume_stats(&NodeGetVolumeStatsRequest { volume_id, volume_path, ..Default::default() })
            .unwrap()
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        self.kill();
        let entries = fs::read_dir(&self.dir).unwrap().flatten().map(|entry| entry.path());
        entries.filter(|point| is_ours(point, &self.dir)).for_each(|point| _ = thaw(&point, &self.dir));
        // Loop devices outlive the namespace. A mount that will not go keeps the directory.
        let detach: String = self.loop_devices().iter().map(|device| format!("losetup -d {device} || :;")).collect();
        let points = "grep -o \" $PWD/[^ ]*\" /proc/self/mounts | tac";
        let script = format!("{detach} for point in $({points}); do umount -l $point; done");
        if self.try_sh(&script).is_err() {
            std::mem::forget(self.temporary.take());
        }
    }
}

/// What the volume's image takes on the disk.
pub fn allocated(volume: &Vol) -> i64 {
    volume.image.metadata().unwrap().blocks() as i64 * 512
}

/// `kind` is `block`, or a filesystem, or empty for the default one.
pub fn request(name: &str, kind: &str, mebibytes: i64) -> CreateVolumeRequest {
    let mut capability = VolumeCapability::new();
    capability.access_mode.mut_or_insert_default().mode = Mode::SINGLE_NODE_WRITER.into();
    match kind {
        "block" => capability.set_block(Default::default()),
        fs_type => capability.mut_mount().fs_type = fs_type.into(),
    }
    let mut request =
        CreateVolumeRequest { name: name.into(), volume_capabilities: vec![capability], ..Default::default() };
    request.capacity_range.mut_or_insert_default().required_bytes = mebibytes * MIB;
    request
}

pub fn with_params(mut request: CreateVolumeRequest, params: &[(&str, &str)]) -> CreateVolumeRequest {
    request.parameters.extend(params.iter().map(|&(key, value)| (key.into(), value.into())));
    request
}

pub fn from_snapshot(mut request: CreateVolumeRequest, snapshot: &str) -> CreateVolumeRequest {
    request.volume_content_source.mut_or_insert_default().mut_snapshot().snapshot_id = snapshot.into();
    request
}

pub fn from_volume(mut request: CreateVolumeRequest, volume: &Vol) -> CreateVolumeRequest {
    request.volume_content_source.mut_or_insert_default().mut_volume().volume_id.clone_from(&volume.id);
    request
}

#[track_caller]
pub fn assert_refused<T>(result: grpcio::Result<T>, code: RpcStatusCode, words: &str) {
    match result {
        Err(grpcio::Error::RpcFailure(status)) => {
            assert!(
                status.code() == code && status.message().contains(words),
                "expected {code} {words:?}, got {status}"
            );
        }
        other => panic!("expected {code} {words:?}, got {:?}", other.map(drop)),
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(120);
    while !holds() {
        assert!(Instant::now() < deadline, "timed out waiting until {what}");
        sleep(Duration::from_millis(20));
    }
}

fn text(path: &Path) -> String {
    path.to_str().unwrap().into()
}
