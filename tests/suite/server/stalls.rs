//! Clients that stall, and the end of the server. A timeout that a test must not rely on is set to an hour.

use std::{io::Read, net::TcpStream};

use nix::{
    sys::{
        resource::{Resource, getrlimit, setrlimit},
        signal::{Signal, kill},
    },
    unistd::Pid,
};
use serde_json::json;

use super::served::*;
use crate::support::{
    command::{after, assert_mentions},
    fixtures,
};

const HALF_A_HEADER: &str = "POST /v1/chat/completions HTTP/1.1\r\nHost: loc";

/// All that the server sends until it closes the connection.
fn rest(mut stream: TcpStream) -> String {
    let mut text = String::new();
    stream.read_to_string(&mut text).unwrap();
    text
}

fn terminate(server: &TestServer) {
    kill(Pid::from_raw(server.process.id() as i32), Signal::SIGTERM).unwrap();
}

fn exit_code(server: &mut TestServer) -> Option<i32> {
    until(|| server.process.try_wait().unwrap()).code()
}

#[test]
fn silent_connections_keep_nobody_out_and_end_no_running_request() {
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, soft.max(2048), hard).unwrap();
    // The first limit is the system's, and the second the server's own.
    for (descriptors, count) in [(64, 100), (1024, 1030)] {
        let limited = |command| after("sh", &format!("ulimit -n {descriptors}"), &command);
        let server = TestServer::start(fixtures::copy("llama"), "--client-timeout 3600 --context 100000", limited);
        let _running = server.begin(CHAT, &endless(json!({ "stream": false })), None);
        server.await_count("running", 1);
        let mut silent = Vec::from_iter((0..count).map(|_| server.connect("")));
        assert_eq!(server.post(CHAT, greeting(CHAT, json!({}))).status, 200);
        assert_eq!(rest(silent.remove(0)), "");
        assert_eq!(server.get("/timings")["cancelled"], 0);
    }
}

#[test]
fn bodies_that_stall_keep_nobody_out() {
    let server = TestServer::new("--client-timeout 3600 --parallel 1 --queue 1 --max-request 2MiB");
    let _stalled = Vec::from_iter((0..72).map(|_| server.begin(CHAT, &greeting(CHAT, json!({})), Some(1))));
    let large = greeting(CHAT, json!({ "user": "u".repeat(3 << 19) }));
    assert_eq!(server.post(CHAT, &large).status, 200);

    // There is room for four of these, and a small request needs none.
    let _large = Vec::from_iter((0..5).map(|_| server.begin(CHAT, &large, Some((1 << 20) + 1))));
    until(|| server.log().contains("status 429").then_some(()));
    assert_eq!(server.post(CHAT, greeting(CHAT, json!({}))).status, 200);
}

#[test]
fn headers_and_bodies_have_a_deadline() {
    let server = TestServer::new("--client-timeout 1");
    let [header, body] = [server.connect(HALF_A_HEADER), server.begin(CHAT, &greeting(CHAT, json!({})), Some(1))];
    assert_eq!(rest(header), "");
    assert_mentions(&rest(body), &["HTTP/1.1 408", "--client-timeout"]);
}

#[test]
fn a_client_that_never_reads_loses_its_place() {
    let server = TestServer::new("--client-timeout 5 --context 100000");
    // A response repeats its tools in each of its first events, which is more than the sockets' buffers hold.
    let tools = json!([{ "type": "web_search", "filler": "f".repeat(8 << 20) }]);
    let _deaf = server.begin(RESPONSES, &endless(json!({ "messages": null, "input": "Hi", "tools": tools })), None);
    server.await_count("cancelled", 1);
}

#[test]
fn sigterm_lets_running_requests_finish_and_waits_for_no_other_client() {
    let mut server = TestServer::new("--client-timeout 3600 --shutdown-timeout 3600");
    let _stalled =
        [server.connect(""), server.connect(HALF_A_HEADER), server.begin(CHAT, &endless(json!({})), Some(1))];
    let mut running = server.begin(CHAT, &endless(json!({ "max_tokens": 1000 })), None);
    running.read_exact(&mut [0]).unwrap();
    terminate(&server);
    assert_mentions(&rest(running), &[r#""finish_reason":"length""#, "data: [DONE]"]);
    assert_eq!(exit_code(&mut server), Some(0));
}

#[test]
fn a_request_that_outlasts_the_shutdown_is_ended_by_the_deadline_or_a_second_signal() {
    for (seconds, code) in [(0, 0), (3600, 1)] {
        let mut server =
            TestServer::new(&format!("--client-timeout 3600 --shutdown-timeout {seconds} --context 100000"));
        let _deaf = server.begin(CHAT, &endless(json!({})), None);
        server.await_count("running", 1);
        terminate(&server);
        if seconds > 0 {
            until(|| server.log().contains("a second signal").then_some(()));
            terminate(&server);
        }
        assert_eq!(exit_code(&mut server), Some(code));
    }
}
