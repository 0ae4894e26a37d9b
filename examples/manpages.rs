//! Writes a manual page for each command, and the shells' completions: `cargo run --example manpages -- DIR`.

use std::error::Error;

use clap_complete::aot::{Bash, Fish, Zsh, generate_to};

fn main() -> Result<(), Box<dyn Error>> {
    let dir = std::env::args_os().nth(1).ok_or("usage: manpages DIR")?;
    std::fs::create_dir_all(&dir)?;
    generate_to(Bash, &mut berth::command_line(), "berth", &dir)?;
    generate_to(Fish, &mut berth::command_line(), "berth", &dir)?;
    generate_to(Zsh, &mut berth::command_line(), "berth", &dir)?;
    Ok(clap_mangen::generate_to(berth::command_line(), dir)?)
}
