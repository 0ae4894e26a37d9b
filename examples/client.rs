//! Takes a volume through its whole life on a running agent: `cargo run --example client`.

use std::error::Error;
use std::fs;

use berth::{Client, MountOptions, NewVolume};

fn main() -> Result<(), Box<dyn Error>> {
    let berth = Client::connect(Client::default_socket())?;
    berth.create_volume("client-example", &NewVolume { size_bytes: Some(32 << 20), ..NewVolume::default() })?;

    let path = berth.mount("client-example", "example", &MountOptions::default())?;
    fs::write(path.join("greeting"), "hello\n")?;
    println!("wrote to {}", path.display());
    for volume in berth.volumes()? {
        println!("{} is {} and used by {:?}", volume.name, volume.state, volume.consumers);
    }

    berth.unmount("client-example", "example")?;
    Ok(berth.remove_volume("client-example")?)
}
