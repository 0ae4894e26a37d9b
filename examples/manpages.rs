//! Writes a manual page for each command: `cargo run --example manpages -- DIR`.

use std::error::Error;

fn main() -> Result<(), Box<dyn Error>> {
    let dir = std::env::args_os().nth(1).ok_or("usage: manpages DIR")?;
    std::fs::create_dir_all(&dir)?;
    Ok(clap_mangen::generate_to(berth::command_line(), dir)?)
}
