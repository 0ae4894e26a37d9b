//! The least that a CSI caller on grpcio can be: it probes the plugin at the socket it is given, and then idles.
//! The benchmark takes its size, memory and wakeups as the floor.

mod proto {
    include!(concat!(env!("OUT_DIR"), "/proto.rs"));
}

use std::error::Error;
use std::sync::Arc;
use std::{env, thread};

use grpcio::{ChannelBuilder, Environment};

fn main() -> Result<(), Box<dyn Error>> {
    let socket = env::args().nth(1).ok_or("usage: floor SOCKET")?;
    let builder = ChannelBuilder::new(Arc::new(Environment::new(1))).default_authority("localhost");
    let plugin = proto::csi_grpc::IdentityClient::new(builder.connect(&format!("unix:{socket}")));
    plugin.probe(&Default::default())?;
    loop {
        thread::park();
    }
}
