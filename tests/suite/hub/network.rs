//! Range requests, rate limits, expired tokens and proxies.

use std::{
    fs,
    io::{self, Read, Write},
    net::{Ipv4Addr, TcpListener, TcpStream},
    sync::{
        Arc, Barrier,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    thread,
};

use offload::hub::{HubError, Progress, Want};

use super::{FOLDER, HubFixture};
use crate::support::{
    command::{assert_mentions, expect_exit, json_of, offload},
    fixtures::path,
};

const MIB: usize = 1 << 20;
const HUB: usize = 0;
const STORAGE: usize = 1;

fn with_file_of(bytes: usize) -> HubFixture {
    let (fixture, mut content) = (HubFixture::new(&[]), vec![0; bytes]);
    fastrand::Rng::with_seed(0).fill(&mut content);
    fixture.server.state().files.insert("m.gguf".into(), content);
    fixture
}

fn with_real_model() -> HubFixture {
    let fixture = HubFixture::new(&[]);
    fixture.server.state().files.insert("m.gguf".into(), fs::read(path("llama.gguf")).unwrap());
    fixture
}

#[track_caller]
fn assert_arrives(fixture: &HubFixture) {
    let fetched = fs::read(fixture.fetch("org/name").unwrap()).unwrap();
    assert!(fetched == fixture.server.state().files["m.gguf"]);
}

fn waits(fixture: &HubFixture) -> Vec<u64> {
    std::mem::take(&mut fixture.waits.lock().unwrap())
}

#[test]
fn a_large_file_comes_in_eight_ranges_at_once_with_one_request_to_the_hub() {
    let fixture = with_file_of(8 * MIB);
    fixture.server.state().gathers = Some(Arc::new(Barrier::new(8)));
    assert_arrives(&fixture);
    assert_eq!(fixture.server.state().requests.iter().filter(|asked| asked.path.contains("resolve")).count(), 1 + 8);
    let mut offsets = fixture.transfers();
    offsets.sort();
    assert_eq!(offsets, Vec::from_iter((0..8).map(|piece| piece * MIB)));
}

#[test]
fn no_range_is_larger_than_16_mib_and_progress_only_grows() {
    let (fixture, mut reports) = (with_file_of(130 * MIB), Vec::new());
    let mut record = |progress: Progress| reports.push(progress.done as usize);
    fixture.hub(&[]).fetch(&"org/name".parse().unwrap(), Want::Everything, &mut record).unwrap();
    assert!(reports.is_sorted() && reports.last() == Some(&(130 * MIB)));
    let requests = &fixture.server.state().requests;
    let sizes = requests.iter().filter(|asked| asked.is_for_storage).map(|asked| asked.end.unwrap() - asked.offset);
    assert!(sizes.clone().all(|size| size <= 16 * MIB));
    assert_eq!(sizes.sum::<usize>(), 130 * MIB);
}

#[test]
fn small_files_and_headers_are_asked_for_in_bounded_ranges_too() {
    let (folder, gguf) = (HubFixture::new(&FOLDER), with_real_model());
    folder.fetch("org/name").unwrap();
    // `plan` reads only the header, and `run` reads it before the whole file.
    for (subcommand, flags) in [("plan", "--gpu off"), ("run", "Hi -n 1 --gpu off")] {
        json_of(gguf.server.serve(&mut offload(subcommand, "org/name", flags), gguf.home.path()));
    }
    for fixture in [folder, gguf] {
        let requests = &fixture.server.state().requests;
        let for_bytes = Vec::from_iter(requests.iter().filter(|request| !request.path.starts_with("/api/")));
        assert!(for_bytes.len() >= 6 && for_bytes.iter().all(|request| request.end.is_some()), "{for_bytes:?}");
    }
}

#[test]
fn a_server_without_ranges_is_asked_once() {
    let fixture = with_file_of(3 * MIB);
    fixture.server.state().ignores_ranges = true;
    assert_arrives(&fixture);
    assert_eq!(fixture.transfers(), [0]);
}

#[test]
fn a_break_in_a_later_range_keeps_all_before_it() {
    let (fixture, cut) = (with_file_of(4 * MIB), 2 * MIB + 5);
    fixture.server.state().cut_at = Some(cut);
    assert_mentions(&fixture.error("org/name"), &[&format!("{cut} of")]);
    assert_eq!(waits(&fixture), [1, 2, 4, 8, 8]);
    fixture.server.state().cut_at = None;
    fixture.transfers();
    assert_arrives(&fixture);
    assert_eq!(fixture.transfers(), [cut, cut + MIB]);
}

#[test]
fn an_expired_address_and_a_refused_range_are_asked_for_again() {
    for refusals in [&[None, Some("403 Forbidden")][..], &[None, Some("503 Busy"), Some("503 Busy"), Some("403 No")]] {
        let fixture = with_file_of(4 * MIB);
        fixture.server.state().next_refusals[STORAGE].extend(refusals);
        assert_arrives(&fixture);
    }
}

#[test]
fn the_client_waits_as_it_is_told() {
    // The first is huggingface_hub's own example, for which it waits a second longer too.
    for (refusal, seconds) in [
        ("429 Slow\r\nratelimit: \"api\";r=0;t=55\r\nratelimit-policy: \"fixed window\";\"api\";q=500;w=300", 56),
        ("429 Slow\r\nratelimit: \"api\";r=9;t=55\r\nretry-after: 7", 8),
        ("503 Busy\r\nretry-after: 30", 31),
        ("503 Busy\r\nretry-after: Sun, 06 Nov 1994 08:49:37 GMT", 1),
        ("502 Bad Gateway", 1),
    ] {
        // The hub is asked for the commit, then for its list of files, and then for a file.
        for (server, earlier_requests) in [(HUB, 0), (HUB, 1), (HUB, 2), (STORAGE, 0)] {
            let fixture = with_file_of(1000);
            fixture.server.state().next_refusals[server].extend(vec![None; earlier_requests]);
            fixture.server.state().next_refusals[server].push_back(Some(refusal));
            assert_arrives(&fixture);
            assert_eq!(waits(&fixture), [seconds], "{refusal}");
        }
    }
    let fixture = with_file_of(2 * MIB);
    fixture.server.state().next_refusals[STORAGE].extend([None, Some("429 Slow\r\nretry-after: 7")]);
    assert_arrives(&fixture);
    assert_eq!(waits(&fixture), [8]);
}

#[test]
fn waiting_has_an_end() {
    let fixture = with_file_of(1000);
    for (refusal, expected) in [
        ("429 Slow\r\nretry-after: 9", &[10; 5][..]),
        ("429 Slow\r\nretry-after: 86400", &[]),
        ("403 No\r\nretry-after: 9", &[]),
    ] {
        fixture.server.state().refusal = Some(refusal);
        assert_mentions(&fixture.error("org/name"), &[&format!("status {}", &refusal[..3])]);
        assert_eq!(waits(&fixture), expected);
    }
}

#[test]
fn an_expired_token_is_left_out_with_a_note() {
    for is_stored in [false, true] {
        let fixture = with_real_model();
        fixture.server.state().refuses_tokens = true;
        let mut command = offload("tokenize", "org/name", "Hi");
        fixture.server.serve(&mut command, fixture.home.path());
        if is_stored {
            fs::write(fixture.home.path().join("token"), "secret").unwrap();
        } else {
            command.env("HF_TOKEN", "secret");
        }
        let notes = expect_exit(0, command.output().unwrap()).1;
        assert!(notes.contains("refused your access token") && !notes.contains("secret"), "{notes}");
        assert_eq!(fixture.server.state().requests.iter().filter(|asked| asked.authorization.is_some()).count(), 1);
    }
}

/// A proxy on a loopback port, which passes each connection to `attend`. Returns its address and its count of those.
fn start_proxy(scheme: &str, attend: fn(TcpStream) -> io::Result<u64>) -> (String, Arc<AtomicUsize>) {
    let (listener, connections) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(AtomicUsize::new(0)));
    let (address, counted) = (format!("{scheme}://{}", listener.local_addr().unwrap()), Arc::clone(&connections));
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            counted.fetch_add(1, SeqCst);
            thread::spawn(move || attend(client));
        }
    });
    (address, connections)
}

/// Copies bytes both ways between `client` and the mock hub's `port`, after sending that `first`.
fn relay(mut client: TcpStream, port: u16, first: &[u8]) -> io::Result<u64> {
    let mut server = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
    server.write_all(first)?;
    let (mut from, mut to) = (client.try_clone()?, server.try_clone()?);
    thread::spawn(move || io::copy(&mut from, &mut to));
    io::copy(&mut server, &mut client)
}

fn speak_socks5(mut client: TcpStream) -> io::Result<u64> {
    let (mut greeting, mut request) = ([0; 3], [0; 10]);
    client.read_exact(&mut greeting)?;
    client.write_all(&[5, 0])?;
    client.read_exact(&mut request)?;
    client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0])?;
    relay(client, u16::from_be_bytes([request[8], request[9]]), b"")
}

/// A request to an HTTP proxy begins with `GET http://HOST:PORT/PATH`.
fn speak_http(mut client: TcpStream) -> io::Result<u64> {
    let (mut head, mut byte) = (String::new(), [0]);
    while !head.ends_with("\r\n\r\n") {
        client.read_exact(&mut byte)?;
        head.push(byte[0].into());
    }
    let (port, rest) = head.strip_prefix("GET http://127.0.0.1:").unwrap().split_once('/').unwrap();
    relay(client, port.parse().unwrap(), format!("GET /{rest}").as_bytes())
}

#[test]
fn a_proxy_that_is_set_carries_every_request() {
    for (proxy, connections) in [start_proxy("socks5", speak_socks5), start_proxy("http", speak_http)] {
        for (variables, is_used) in [
            (&[("ALL_PROXY", &*proxy)][..], true),
            (&[("ALL_PROXY", "not an address"), ("http_proxy", &proxy)], true),
            (&[("HTTPS_PROXY", &proxy), ("NO_PROXY", "example.com,")], true),
            (&[("ALL_PROXY", &proxy), ("no_proxy", "example.com, 127.0.0.1")], false),
        ] {
            let fixture = HubFixture::new(&["m.gguf"]);
            fixture.fetch_with("org/name", variables).unwrap();
            let expected = if is_used { fixture.server.state().requests.len() } else { 0 };
            assert_eq!(connections.swap(0, SeqCst), expected, "{variables:?}");
        }
    }
}

#[test]
fn a_proxy_that_hangs_up_is_not_passed_over() {
    for scheme in ["socks5", "http"] {
        let (fixture, (proxy, connections)) = (HubFixture::new(&["m.gguf"]), start_proxy(scheme, |_| Ok(0)));
        let error = fixture.fetch_with("org/name", &[("ALL_PROXY", &proxy)]).unwrap_err();
        assert!(matches!(error, HubError::Unreachable { .. }), "{error}");
        assert!(connections.load(SeqCst) > 0 && fixture.server.state().requests.is_empty());
    }
}

#[test]
fn an_https_hub_takes_https_proxy_before_all_proxy() {
    let [(own, to_own), (general, to_general)] = ["http", "socks5"].map(|scheme| start_proxy(scheme, |_| Ok(0)));
    let fixture = HubFixture::new(&["m.gguf"]);
    let endpoint = fixture.server.endpoint.replace("http:", "https:");
    let variables = [("HF_ENDPOINT", &*endpoint), ("ALL_PROXY", &general), ("HTTPS_PROXY", &own)];
    fixture.fetch_with("org/name", &variables).unwrap_err();
    assert_eq!([to_own.load(SeqCst), to_general.load(SeqCst)], [1, 0]);
}

#[test]
fn a_proxy_that_cannot_be_used_is_not_passed_over() {
    let fixture = HubFixture::new(&["m.gguf"]);
    let error = fixture.fetch_with("org/name", &[("ALL_PROXY", "ftp://user:secret@127.0.0.1")]).unwrap_err();
    assert!(matches!(error, HubError::BadSetting { variable: "ALL_PROXY", .. }), "{error}");
    assert!(!error.to_string().contains("secret") && fixture.server.state().requests.is_empty());
}
