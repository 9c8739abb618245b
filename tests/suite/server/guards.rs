//! API keys, hosts and origins, and the limits on a request.

use std::io::Read;

use serde_json::{Value, json};

use super::served::*;
use crate::support::command::{assert_mentions, assert_refused, offload};

/// The status of a request, which must be in the log unless it is 200.
fn status(server: &TestServer, path: &str, headers: &[(&str, &str)], body: &[u8]) -> u16 {
    let (reply, log) = server.logging(|| server.send(path, headers, body).unwrap());
    assert_eq!(log.starts_with(&format!("status {} for {path}: ", reply.status)), reply.status != 200, "{log}");
    reply.status
}

#[test]
fn other_hosts_web_pages_and_wrong_requests_are_refused_and_logged() {
    let server = TestServer::new("--max-request 2KiB --allow-host proxy.test");
    let hosts = ["localhost:1", "[::1]", "proxy.test", "other.test", "localhost.other.test"];
    assert_eq!(hosts.map(|host| status(&server, "/health", &[("host", host)], b"")), [200, 200, 200, 403, 403]);
    assert_eq!(status(&server, CHAT, &[("origin", "https://other.test")], b"{}"), 403);
    assert_eq!(
        [&b""[..], b"{", b"[]", &[b' '; 3000]].map(|body| status(&server, CHAT, &[], body)),
        [405, 400, 400, 413]
    );
    assert_eq!(status(&server, "/v1/images", &[], b"{}"), 404);

    let mut reply = String::new();
    server.connect("This is no HTTP\r\n\r\n").read_to_string(&mut reply).unwrap();
    assert!(reply.starts_with("HTTP/1.1 400"), "{reply}");
    until(|| server.log().contains("status 400 for a request that is not valid HTTP").then_some(()));
}

#[test]
fn a_key_is_needed_for_all_but_health_and_off_loopback() {
    let server = TestServer::new("--api-key right");
    for (header, expected) in [
        (("authorization", "Bearer right"), 200),
        (("x-api-key", "right"), 200),
        (("authorization", "Bearer wrong"), 401),
        (("accept", "*/*"), 401),
    ] {
        assert_eq!(["/v1/models", "/models"].map(|path| status(&server, path, &[header], b"")), [expected; 2]);
    }
    assert_eq!(["/health", "/v1/health"].map(|path| status(&server, path, &[], b"")), [200; 2]);
    assert_eq!(server.post("/messages", json!({})).error()["type"], "authentication_error");
    // It is refused before anything listens.
    let mut open = offload("serve", "absent.gguf", "--host 0.0.0.0 --port 0");
    assert_refused(open.env_remove("OFFLOAD_API_KEY"), 2, &["--api-key"]);
}

#[test]
fn a_body_past_a_limit_or_in_another_encoding_is_refused_with_the_cause() {
    let server = TestServer::new("--context 8192");
    let nested =
        |depth| (1..depth).fold(json!({ "type": "null" }), |items, _| json!({ "type": "array", "items": items }));
    let asking = |more: Value| greeting(CHAT, more).to_string().into_bytes();
    let plain = greeting(CHAT, json!({})).to_string();
    for (body, cause) in [
        (asking(json!({ "json_schema": nested(127) })), "nested more than 127"),
        (format!("{{\"unknown\": [{}0]}}", "0,".repeat(2_000_000)).into_bytes(), "more than 2000000 JSON values"),
        ("\u{feff}{}".encode_utf16().flat_map(u16::to_le_bytes).collect(), "UTF-16"),
        (b"{\"prompt\": \"caf\xe9\"}".to_vec(), "UTF-8"),
    ] {
        let reply = server.send(CHAT, &[], &body).unwrap();
        assert_eq!(reply.status, 400);
        assert_mentions(&reply.text, &[cause]);
    }
    for body in [
        format!("\u{feff}{plain}").into_bytes(),
        asking(json!({ "tools": [{ "function": { "name": "f", "parameters": nested(123) } }] })),
        asking(json!({ "messages": [user(format!("\\\"{}", "[".repeat(200)))] })),
    ] {
        assert_eq!(status(&server, CHAT, &[], &body), 200);
    }
    // Whether or not so deep a schema can be enforced, the server lives on.
    assert!([200, 400].contains(&status(&server, CHAT, &[], &asking(json!({ "json_schema": nested(126) })))));
}

#[test]
fn a_response_repeats_its_tools_unless_they_are_huge() {
    let server = TestServer::new("");
    for (count, repeated) in [(3, 3), (30_000, 0)] {
        let body = greeting(RESPONSES, json!({ "tools": vec![json!({ "type": "web_search" }); count] }));
        assert_eq!(server.post(RESPONSES, body).json()["tools"].as_array().unwrap().len(), repeated);
    }
    assert_mentions(&server.log(), &["`tools[7]` (a built-in tool) and 29992 more"]);
}

#[test]
fn a_full_queue_is_refused_and_a_client_that_leaves_frees_its_place() {
    let server = TestServer::new("--parallel 1 --queue 1 --context 100000");
    let clients = [true, false].map(|streams| server.begin(CHAT, &endless(json!({ "stream": streams })), None));
    server.await_count("running", 1);
    server.await_count("waiting", 1);
    assert_eq!(server.post(RESPONSES, json!({ "input": "Hi" })).status, 429);
    drop(clients);
    server.await_count("cancelled", 2);
    assert_eq!(server.post(CHAT, greeting(CHAT, json!({}))).status, 200);
}

#[test]
fn its_own_page_and_allowed_origins_are_admitted() {
    let head = |server: &TestServer, request: &str, origin: &str| {
        let asking = "Access-Control-Request-Headers: authorization\r\nConnection: close";
        let request = format!("{request} HTTP/1.1\r\nHost: localhost:1\r\nOrigin: {origin}\r\n{asking}\r\n\r\n");
        let mut reply = String::new();
        server.connect(&request).read_to_string(&mut reply).unwrap();
        reply
    };
    let open = TestServer::new("--allow-origin HTTP://App.test:80/");
    assert_mentions(&head(&open, "GET /models", "http://localhost:1"), &["200 OK"]);
    assert_mentions(&head(&open, "GET /models", "http://app.test"), &["200 OK", "allow-origin: http://app.test"]);
    for stranger in ["http://localhost:2", "http://app.test.other.test", "https://app.test", "null"] {
        for request in ["GET /models", "OPTIONS /models"] {
            let reply = head(&open, request, stranger);
            assert!(reply.contains("403 Forbidden") && !reply.contains("access-control"), "{reply}");
        }
    }
    let locked = TestServer::new("--allow-origin http://app.test --api-key right");
    assert_mentions(&head(&locked, "OPTIONS /models", "http://app.test"), &["204", "allow-headers: authorization"]);
    assert_mentions(&head(&locked, "GET /models", "http://app.test"), &["401", "allow-origin: http://app.test"]);
    assert_mentions(&head(&locked, "GET /", "http://localhost:1"), &["200 OK", "default-src 'none'", "<title>"]);
    assert_refused(&mut offload("serve", "absent.gguf", "--allow-origin app.test"), 2, &["a scheme and a host"]);
}
