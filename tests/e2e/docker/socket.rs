//! Who can reach the socket, and what a bad client can do there.

use std::os::unix::fs::PermissionsExt;

use super::*;

#[test]
fn the_socket_is_closed_to_others_and_replaces_no_file() {
    isolated(|rig| {
        let (mut agent, _san, engine) = start(rig);
        assert_eq!(engine.socket.metadata().unwrap().permissions().mode() & 0o777, 0o600);
        agent.stop();
        assert!(!engine.socket.exists());
        write(&engine.socket, "precious");
        agent.launch();
        assert!(!agent.exited().success());
        assert_eq!(read(&engine.socket), "precious");
    });
}

#[test]
fn stuck_clients_hold_up_no_other() {
    isolated(|rig| {
        let (_agent, _san, engine) = start_with_volume(rig);
        let beginnings = ["", "POST /Volume", "POST /VolumeDriver.Get HTTP/1.1\r\nContent-Length: 9\r\n\r\n{"];
        let stuck: Vec<_> = beginnings.iter().cycle().take(300).map(|bytes| engine.send_bytes(bytes)).collect();
        engine.get("data").unwrap();
        assert!(stuck.into_iter().all(|client| client.closed_without_a_word()));
    });
}

#[test]
fn bad_requests_are_refused_but_a_get_that_lost_its_body_is_not_answered() {
    isolated(|rig| {
        let (_agent, _san, engine) = start_with_volume(rig);
        let post =
            |verb: &str, rest: &str| engine.send_bytes(&format!("POST /VolumeDriver.{verb} HTTP/1.1\r\n{rest}\r\n"));
        assert_has(&post("Create", "Content-Length: 99999999\r\n").answer().unwrap_err(), "65536");
        assert_has(&post("Remove", "").answer().unwrap_err(), "Name");
        assert_has(&post("Format", "").answer().unwrap_err(), "not a call");
        assert!(post("Get", "").closed_without_a_word());
        assert_eq!(engine.names(), ["data"]);
    });
}
