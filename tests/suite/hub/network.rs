//! Ranges, waits, expired tokens and proxies.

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

use super::Setup;
use crate::support::{
    command::{assert_mentions, ending_with, offload},
    fixtures::path,
};

const MIB: usize = 1 << 20;
const HUB: usize = 0;
const STORAGE: usize = 1;

fn with_file_of(bytes: usize) -> Setup {
    let (setup, mut content) = (Setup::new(&[]), vec![0; bytes]);
    fastrand::Rng::with_seed(0).fill(&mut content);
    setup.server.state().files.insert("m.gguf".into(), content);
    setup
}

#[track_caller]
fn assert_arrives(setup: &Setup) {
    let fetched = fs::read(setup.fetch("org/name").unwrap()).unwrap();
    assert!(fetched == setup.server.state().files["m.gguf"]);
}

fn waits(setup: &Setup) -> Vec<u64> {
    std::mem::take(&mut setup.waits.lock().unwrap())
}

#[test]
fn a_large_file_comes_in_eight_ranges_at_once_with_one_request_to_the_hub() {
    let setup = with_file_of(8 * MIB);
    setup.server.state().gathers = Some(Arc::new(Barrier::new(8)));
    assert_arrives(&setup);
    assert_eq!(setup.server.state().requests.iter().filter(|asked| asked.path.contains("resolve")).count(), 1 + 8);
    let mut offsets = setup.transfers();
    offsets.sort();
    assert_eq!(offsets, Vec::from_iter((0..8).map(|piece| piece * MIB)));
}

#[test]
fn no_range_is_larger_than_16_mib_and_progress_only_grows() {
    let (setup, mut reports) = (with_file_of(130 * MIB), Vec::new());
    let mut record = |progress: Progress| reports.push(progress.done as usize);
    setup.hub(&[]).fetch(&"org/name".parse().unwrap(), Want::Everything, &mut record).unwrap();
    assert!(reports.is_sorted() && reports.last() == Some(&(130 * MIB)));
    let requests = &setup.server.state().requests;
    let sizes = requests.iter().filter(|asked| asked.is_for_storage).map(|asked| asked.end.unwrap() - asked.offset);
    assert!(sizes.clone().all(|size| size <= 16 * MIB));
    assert_eq!(sizes.sum::<usize>(), 130 * MIB);
}

#[test]
fn a_server_without_ranges_is_asked_once() {
    let setup = with_file_of(3 * MIB);
    setup.server.state().ignores_ranges = true;
    assert_arrives(&setup);
    assert_eq!(setup.transfers(), [0]);
}

#[test]
fn a_break_in_a_later_range_keeps_all_before_it() {
    let (setup, cut) = (with_file_of(4 * MIB), 2 * MIB + 5);
    setup.server.state().cut_at = Some(cut);
    assert_mentions(&setup.error("org/name"), &[&format!("{cut} of")]);
    assert_eq!(waits(&setup), [1, 2, 4, 8, 8]);
    setup.server.state().cut_at = None;
    setup.transfers();
    assert_arrives(&setup);
    assert_eq!(setup.transfers(), [cut, cut + MIB]);
}

#[test]
fn an_expired_address_and_a_refused_range_are_asked_for_again() {
    for refusals in [&[None, Some("403 Forbidden")][..], &[None, Some("503 Busy"), Some("503 Busy"), Some("403 No")]] {
        let setup = with_file_of(4 * MIB);
        setup.server.state().next_refusals[STORAGE].extend(refusals);
        assert_arrives(&setup);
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
        for server in [HUB, STORAGE] {
            let setup = with_file_of(1000);
            setup.server.state().next_refusals[server].push_back(Some(refusal));
            assert_arrives(&setup);
            assert_eq!(waits(&setup), [seconds], "{refusal}");
        }
    }
    let setup = with_file_of(2 * MIB);
    setup.server.state().next_refusals[STORAGE].extend([None, Some("429 Slow\r\nretry-after: 7")]);
    assert_arrives(&setup);
    assert_eq!(waits(&setup), [8]);
}

#[test]
fn waiting_has_an_end() {
    let setup = with_file_of(1000);
    for (refusal, expected) in [
        ("429 Slow\r\nretry-after: 9", &[10; 5][..]),
        ("429 Slow\r\nretry-after: 86400", &[]),
        ("403 No\r\nretry-after: 9", &[]),
    ] {
        setup.server.state().refusal = Some(refusal);
        assert_mentions(&setup.error("org/name"), &[&format!("status {}", &refusal[..3])]);
        assert_eq!(waits(&setup), expected);
    }
}

#[test]
fn an_expired_token_is_left_out_with_a_note() {
    let setup = Setup::new(&[]);
    setup.server.state().files.insert("m.gguf".into(), fs::read(path("llama.gguf")).unwrap());
    setup.server.state().refuses_tokens = true;
    let mut command = offload("tokenize", "org/name", "Hi");
    let output = setup.server.serve(&mut command, setup.home.path()).env("HF_TOKEN", "secret").output().unwrap();
    let notes = ending_with(0, output).1;
    assert!(notes.contains("refused your access token") && !notes.contains("secret"), "{notes}");
    assert_eq!(setup.server.state().requests.iter().filter(|asked| asked.authorization.is_some()).count(), 1);
}

/// A SOCKS5 proxy for loopback addresses. Returns its address, and its count of connections.
fn socks_proxy() -> (String, Arc<AtomicUsize>) {
    fn relay(mut client: TcpStream) -> io::Result<u64> {
        let (mut greeting, mut request) = ([0; 3], [0; 10]);
        client.read_exact(&mut greeting)?;
        client.write_all(&[5, 0])?;
        client.read_exact(&mut request)?;
        let mut server = TcpStream::connect((Ipv4Addr::LOCALHOST, u16::from_be_bytes([request[8], request[9]])))?;
        client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0])?;
        let (mut from, mut to) = (client.try_clone()?, server.try_clone()?);
        thread::spawn(move || io::copy(&mut from, &mut to));
        io::copy(&mut server, &mut client)
    }
    let (listener, connections) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(AtomicUsize::new(0)));
    let (address, counted) = (format!("socks5://{}", listener.local_addr().unwrap()), Arc::clone(&connections));
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            counted.fetch_add(1, SeqCst);
            thread::spawn(move || relay(client));
        }
    });
    (address, connections)
}

#[test]
fn a_proxy_that_is_set_carries_every_request() {
    let (proxy, connections) = socks_proxy();
    for (variables, is_used) in [
        (&[("ALL_PROXY", &*proxy)][..], true),
        (&[("ALL_PROXY", "not an address"), ("http_proxy", &proxy)], true),
        (&[("HTTPS_PROXY", &proxy), ("NO_PROXY", "example.com,")], true),
        (&[("ALL_PROXY", &proxy), ("no_proxy", "example.com, 127.0.0.1")], false),
    ] {
        let setup = Setup::new(&["m.gguf"]);
        setup.fetch_with("org/name", variables).unwrap();
        let expected = if is_used { setup.server.state().requests.len() } else { 0 };
        assert_eq!(connections.swap(0, SeqCst), expected, "{variables:?}");
    }
}

#[test]
fn a_proxy_that_cannot_be_used_is_not_passed_over() {
    let setup = Setup::new(&["m.gguf"]);
    let error = setup.fetch_with("org/name", &[("ALL_PROXY", "ftp://user:secret@127.0.0.1")]).unwrap_err();
    assert!(matches!(error, HubError::BadSetting { variable: "ALL_PROXY", .. }), "{error}");
    assert!(!error.to_string().contains("secret") && setup.server.state().requests.is_empty());
}
