//! A container engine's side of the volume plugin protocol.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use crate::harness::*;

pub struct Engine {
    pub socket: PathBuf,
}

/// A call whose answer has not been read. Dropping it hangs up.
pub struct Sent(pub UnixStream);

impl Engine {
    /// Gives an agent that is not started yet a socket for the engine.
    pub fn of(agent: &mut Agent) -> Self {
        let socket = agent.dir.join("plugins/berth.sock");
        agent.set("docker", "socket", &socket);
        Self { socket }
    }

    pub fn listens(&self) -> bool {
        UnixStream::connect(&self.socket).is_ok()
    }

    pub fn send_bytes(&self, bytes: &str) -> Sent {
        let mut stream = UnixStream::connect(&self.socket).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.write_all(bytes.as_bytes()).unwrap();
        Sent(stream)
    }

    pub fn send(&self, verb: &str, body: Value) -> Sent {
        let body = body.to_string();
        self.send_bytes(&format!("POST /VolumeDriver.{verb} HTTP/1.1\r\nContent-Length: {}\r\n\r\n{body}", body.len()))
    }

    pub fn call(&self, verb: &str, body: Value) -> Result<Value, String> {
        self.send(verb, body).answer()
    }

    pub fn create(&self, name: &str, options: Value) -> Result<(), String> {
        self.call("Create", json!({ "Name": name, "Opts": options })).map(drop)
    }

    pub fn get(&self, name: &str) -> Result<Value, String> {
        self.call("Get", json!({ "Name": name })).map(|reply| reply["Volume"].clone())
    }

    pub fn names(&self) -> Vec<String> {
        let reply = self.call("List", json!({})).unwrap();
        reply["Volumes"].as_array().unwrap().iter().map(|volume| volume["Name"].as_str().unwrap().into()).collect()
    }

    pub fn mount(&self, name: &str, id: &str) -> Result<PathBuf, String> {
        self.call("Mount", json!({ "Name": name, "ID": id })).map(|reply| reply["Mountpoint"].as_str().unwrap().into())
    }

    pub fn unmount(&self, name: &str, id: &str) {
        self.call("Unmount", json!({ "Name": name, "ID": id })).unwrap();
    }

    pub fn remove(&self, name: &str) -> Result<(), String> {
        self.call("Remove", json!({ "Name": name })).map(drop)
    }
}

impl Sent {
    pub fn answer(self) -> Result<Value, String> {
        let mut input = BufReader::new(self.0);
        let head: Vec<_> = input.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
        let length = head.iter().find_map(|line| line.strip_prefix("Content-Length: ")).expect("there is no answer");
        let reply: Value = serde_json::from_reader(input.take(length.parse().unwrap())).unwrap();
        if head[0].contains(" 200 ") { Ok(reply) } else { Err(reply["Err"].as_str().unwrap().into()) }
    }

    /// Waits for the answer, and leaves it unread.
    pub fn await_answer(&self) {
        until(|| rustix::io::ioctl_fionread(&self.0).unwrap() > 0);
    }

    pub fn closed_without_a_word(mut self) -> bool {
        self.0.read(&mut [0]).map_or_else(|error| error.kind() == io::ErrorKind::ConnectionReset, |read| read == 0)
    }
}
