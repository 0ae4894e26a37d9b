//! The Docker volume driver, with the habits of both engines. tests/containers has the real ones.

#[cfg(feature = "cluster")]
mod cluster;
mod engine;
mod mounts;
mod socket;
mod volumes;

use engine::Engine;

use crate::harness::*;

fn start(rig: &Rig) -> (Agent, Plugin, Engine) {
    let san = rig.plugin(Offer::default()).started();
    let mut agent = rig.agent("n1").with_plugin("san", &san);
    let engine = Engine::of(&mut agent);
    (agent.started(), san, engine)
}

/// The same, with the volume `data`.
fn start_with_volume(rig: &Rig) -> (Agent, Plugin, Engine) {
    let (agent, san, engine) = start(rig);
    engine.create("data", on_san()).unwrap();
    (agent, san, engine)
}

fn on_san() -> Value {
    json!({ "plugin": "san" })
}

fn claims(agent: &Agent, volume: &str, field: &str) -> Vec<String> {
    let volume = agent.volume(volume);
    volume["claims"].as_array().unwrap().iter().map(|claim| claim[field].as_str().unwrap().into()).collect()
}
