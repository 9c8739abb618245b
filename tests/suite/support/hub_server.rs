//! A mock of the hub on a loopback port. Like the real one, it pages its lists and redirects large files to
//! another server.

use std::collections::{BTreeMap, VecDeque};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, Barrier, Mutex, MutexGuard};
use std::thread;

use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use serde_json::{Value, json};

const FILES_PER_PAGE: usize = 4;

/// A request that the mock has received.
#[derive(Debug)]
pub struct MockHubRequest {
    pub is_for_storage: bool,
    pub path: String,
    pub authorization: Option<String>,
    pub offset: usize,
    /// Where the range ends, if one was asked for.
    pub end: Option<usize>,
}

/// What the server holds, how it misbehaves, and what it was asked.
#[derive(Default)]
pub struct MockHubState {
    pub commit: String,
    pub files: BTreeMap<String, Vec<u8>>,
    pub requests: Vec<MockHubRequest>,
    /// A status line and headers to answer everything with.
    pub refusal: Option<&'static str>,
    /// Such answers for the next requests to the hub, and for the next to its storage. None lets one through.
    pub next_refusals: [VecDeque<Option<&'static str>>; 2],
    /// Answers 401 to any request with a token.
    pub refuses_tokens: bool,
    /// Holds back the last byte of each range until so many are under way.
    pub gathers: Option<Arc<Barrier>>,
    /// Hangs up at this offset of every large file.
    pub cut_at: Option<usize>,
    /// Keeps the connection open there instead, for as long as the client does.
    pub stalls: bool,
    /// Sends every request to the other server, which sends it back.
    pub detours: bool,
    pub ignores_ranges: bool,
    pub corrupts: bool,
    /// Lists this size for every large file.
    pub claimed_size: Option<u64>,
    /// Called before each answer.
    pub watch: Option<Box<dyn Fn() + Send>>,
}

/// A running mock hub, with a second port that stands for its storage.
pub struct MockHub {
    pub endpoint: String,
    state: Arc<Mutex<MockHubState>>,
}

impl MockHub {
    /// Serves the repository `org/name`.
    pub fn start(names: &[&str]) -> Self {
        let files = names.iter().map(|&name| (name.to_owned(), content_of(name))).collect();
        let state = Arc::new(Mutex::new(MockHubState { commit: "a".repeat(40), files, ..MockHubState::default() }));
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [endpoint, storage] = listeners.each_ref().map(|port| format!("http://{}", port.local_addr().unwrap()));
        for (listener, is_storage) in listeners.into_iter().zip([false, true]) {
            let (state, hosts) = (state.clone(), [endpoint.clone(), storage.clone()]);
            thread::spawn(move || {
                for stream in listener.incoming().flatten() {
                    let (state, hosts) = (state.clone(), hosts.clone());
                    thread::spawn(move || attend(stream, is_storage, &state, &hosts));
                }
            });
        }
        Self { endpoint, state }
    }

    /// Points `command` at this hub, with `home` for its cache.
    pub fn serve<'a>(&self, command: &'a mut Command, home: &Path) -> &'a mut Command {
        command.env_clear().env("HF_ENDPOINT", &self.endpoint).env("HF_HOME", home).env("OFFLOAD_PROFILES", "off")
    }

    pub fn state(&self) -> MutexGuard<'_, MockHubState> {
        self.state.lock().unwrap()
    }
}

/// The client may hang up at any point.
fn attend(mut stream: TcpStream, is_storage: bool, state: &Mutex<MockHubState>, hosts: &[String; 2]) -> Option<()> {
    let request = read_request(&stream, is_storage)?;
    let mut state = state.lock().unwrap();
    let answer = state.answer(request, hosts);
    let (stalls, gathers) = (is_storage && state.stalls, state.gathers.clone().filter(|_| is_storage));
    drop(state);
    let (start, end) = answer.split_at(answer.len() - usize::from(gathers.is_some()));
    stream.write_all(start).ok()?;
    if let Some(barrier) = gathers {
        barrier.wait();
    }
    stream.write_all(end).ok()?;
    if stalls {
        let _ = stream.read(&mut [0]);
    }
    Some(())
}

pub fn content_of(name: &str) -> Vec<u8> {
    name.bytes().cycle().take(1000).collect()
}

fn is_large(name: &str) -> bool {
    name.ends_with(".gguf") || name.ends_with(".safetensors") || name.ends_with(".model")
}

pub fn checksum(name: &str, content: &[u8]) -> String {
    let sum = if is_large(name) {
        digest(&SHA256, content)
    } else {
        digest(&SHA1_FOR_LEGACY_USE_ONLY, &[format!("blob {}\0", content.len()).as_bytes(), content].concat())
    };
    sum.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

fn read_request(stream: &TcpStream, is_for_storage: bool) -> Option<MockHubRequest> {
    let lines: Vec<String> =
        BufReader::new(stream).lines().map_while(Result::ok).take_while(|l| !l.is_empty()).collect();
    let header = |prefix: &str| lines.iter().find_map(|line| line.strip_prefix(prefix));
    let range = header("range: bytes=").and_then(|range| range.split_once('-'));
    Some(MockHubRequest {
        is_for_storage,
        path: lines.first()?.split(' ').nth(1)?.to_owned(),
        authorization: header("authorization: ").map(str::to_owned),
        offset: range.map_or(0, |(first, _)| first.parse().unwrap()),
        end: range.and_then(|(_, last)| Some(last.parse::<usize>().ok()? + 1)),
    })
}

fn response(head: &str, body: &[u8]) -> Vec<u8> {
    [format!("HTTP/1.1 {head}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n", body.len()).as_bytes(), body]
        .concat()
}

impl MockHubState {
    fn answer(&mut self, request: MockHubRequest, [hub, storage]: &[String; 2]) -> Vec<u8> {
        if let Some(watch) = &self.watch {
            watch();
        }
        let (path, is_back) = request.path.strip_prefix("/back").map_or((&*request.path, false), |path| (path, true));
        let redirect = |to: String| response(&format!("302 Found\r\nlocation: {to}"), b"");
        let file = path.strip_prefix(&format!("/org/name/resolve/{}/", self.commit));
        let refusal = self.next_refusals[usize::from(request.is_for_storage)].pop_front().flatten().or(self.refusal);
        let answer = match (refusal, file) {
            (Some(refusal), _) => response(refusal, b""),
            _ if self.refuses_tokens && request.authorization.is_some() => response("401 Unauthorized", b""),
            _ if path.starts_with("/away") => redirect(format!("{hub}/back{}", &path["/away".len()..])),
            // Without a scheme, as an address may be.
            _ if self.detours && !is_back && !request.is_for_storage => {
                redirect(format!("{}/away{path}", &storage["http:".len()..]))
            }
            (_, Some(name)) if request.is_for_storage => self.large_file(&name.replace("%20", " "), &request),
            (_, Some(name)) if is_large(name) => redirect(format!("{storage}{path}")),
            (_, Some(name)) => response(&format!("307 Temporary Redirect\r\nlocation: /small/{name}"), b""),
            _ if path.starts_with("/small/") => response("200 OK", &self.files[&path["/small/".len()..]]),
            _ if path == "/api/models/org/name/revision/main" => {
                response("200 OK", json!({"sha": self.commit}).to_string().as_bytes())
            }
            _ if path.starts_with(&format!("/api/models/org/name/tree/{}?recursive=true", self.commit)) => {
                self.page(path)
            }
            _ => response("401 Unauthorized", b""),
        };
        self.requests.push(request);
        answer
    }

    fn page(&self, path: &str) -> Vec<u8> {
        let (path, first) = path.split_once("&cursor=").map_or((path, 0), |(path, at)| (path, at.parse().unwrap()));
        let entry = |(name, content): (&String, &Vec<u8>)| {
            let (oid, size) = (checksum(name, content), content.len() as u64);
            if !is_large(name) {
                return json!({"type": "file", "path": name, "oid": oid, "size": size});
            }
            let size = self.claimed_size.unwrap_or(size);
            json!({"type": "file", "path": name, "oid": "0".repeat(40), "size": size, "lfs": {"oid": oid, "size": size}})
        };
        let entries: Value = self.files.iter().skip(first).take(FILES_PER_PAGE).map(entry).collect();
        let next = first + FILES_PER_PAGE;
        let link = format!("200 OK\r\nlink: <{path}&cursor={next}>; rel=\"next\"");
        response(if next < self.files.len() { &link } else { "200 OK" }, entries.to_string().as_bytes())
    }

    fn large_file(&self, name: &str, request: &MockHubRequest) -> Vec<u8> {
        // So the real one answers for a very large file.
        let Some(end) = request.end else { return response("400 Bad Request", b"") };
        let size = self.files[name].len();
        let sent = if self.ignores_ranges { 0..size } else { request.offset..end.min(size) };
        if sent.is_empty() {
            return response("416 Range Not Satisfiable", b"");
        }
        let mut content = self.files[name][sent.clone()].to_vec();
        content[0] ^= u8::from(self.corrupts);
        let partial = format!("206 Partial Content\r\ncontent-range: bytes {}-{}/{size}", sent.start, sent.end - 1);
        let mut answer = response(if self.ignores_ranges { "200 OK" } else { &partial }, &content);
        let withheld = self.cut_at.filter(|cut| sent.contains(cut)).map_or(0, |cut| sent.end - cut);
        answer.truncate(answer.len() - withheld);
        answer
    }
}
