//! The built-in plugin over CSI itself, on real loop devices: the calls, orders and crashes that the agent's own tests
//! cannot bring about.

mod copies;
mod directories;
#[path = "../support/freeze.rs"]
mod freeze;
mod growth;
mod holders;
mod images;
mod limits;
mod rig;
mod views;

mod proto {
    include!(concat!(env!("OUT_DIR"), "/proto.rs"));
}
