//! A stand-in for the hub on a loopback port. Like the real one, it pages its lists and redirects large files to
//! another server.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use serde_json::{Value, json};

const FILES_PER_PAGE: usize = 4;

#[derive(Debug)]
pub struct Request {
    pub is_for_storage: bool,
    pub path: String,
    pub authorization: Option<String>,
    pub offset: usize,
}

/// What the server holds, how it misbehaves, and what it was asked.
#[derive(Default)]
pub struct State {
    pub commit: String,
    pub files: BTreeMap<String, Vec<u8>>,
    pub requests: Vec<Request>,
    /// A status line and headers to answer everything with.
    pub refusal: Option<&'static str>,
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

pub struct Server {
    pub endpoint: String,
    state: Arc<Mutex<State>>,
}

impl Server {
    /// Serves the repository `org/name`.
    pub fn start(names: &[&str]) -> Self {
        let files = names.iter().map(|&name| (name.to_owned(), content_of(name))).collect();
        let state = Arc::new(Mutex::new(State { commit: "a".repeat(40), files, ..State::default() }));
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [endpoint, storage] = listeners.each_ref().map(|port| format!("http://{}", port.local_addr().unwrap()));
        for (listener, is_storage) in listeners.into_iter().zip([false, true]) {
            let (state, hosts) = (state.clone(), [endpoint.clone(), storage.clone()]);
            thread::spawn(move || {
                for mut stream in listener.incoming().flatten() {
                    // The client may hang up at any point.
                    let Some(request) = read_request(&stream, is_storage) else { continue };
                    let mut state = state.lock().unwrap();
                    let (answer, stalls) = (state.answer(request, &hosts), is_storage && state.stalls);
                    drop(state);
                    if stream.write_all(&answer).is_ok() && stalls {
                        let _ = stream.read(&mut [0]);
                    }
                }
            });
        }
        Self { endpoint, state }
    }

    /// Points `command` at this hub, with `home` for its cache.
    pub fn serve<'a>(&self, command: &'a mut Command, home: &Path) -> &'a mut Command {
        command.env_clear().env("HF_ENDPOINT", &self.endpoint).env("HF_HOME", home).env("OFFLOAD_PROFILES", "off")
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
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

fn read_request(stream: &TcpStream, is_for_storage: bool) -> Option<Request> {
    let lines: Vec<String> =
        BufReader::new(stream).lines().map_while(Result::ok).take_while(|l| !l.is_empty()).collect();
    let header = |prefix: &str| lines.iter().find_map(|line| line.strip_prefix(prefix));
    Some(Request {
        is_for_storage,
        path: lines.first()?.split(' ').nth(1)?.to_owned(),
        authorization: header("authorization: ").map(str::to_owned),
        offset: header("range: bytes=").map_or(0, |range| range.trim_end_matches('-').parse().unwrap()),
    })
}

fn response(head: &str, body: &[u8]) -> Vec<u8> {
    [format!("HTTP/1.1 {head}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n", body.len()).as_bytes(), body]
        .concat()
}

impl State {
    fn answer(&mut self, request: Request, [hub, storage]: &[String; 2]) -> Vec<u8> {
        self.watch.iter().for_each(|watch| watch());
        let (path, is_back) = request.path.strip_prefix("/back").map_or((&*request.path, false), |path| (path, true));
        let redirect = |to: String| response(&format!("302 Found\r\nlocation: {to}"), b"");
        let file = path.strip_prefix(&format!("/org/name/resolve/{}/", self.commit));
        let answer = match (self.refusal, file) {
            (Some(refusal), _) => response(refusal, b""),
            _ if path.starts_with("/away") => redirect(format!("{hub}/back{}", &path["/away".len()..])),
            // Without a scheme, as an address may be.
            _ if self.detours && !is_back && !request.is_for_storage => {
                redirect(format!("{}/away{path}", &storage["http:".len()..]))
            }
            (_, Some(name)) if request.is_for_storage => self.large_file(&name.replace("%20", " "), request.offset),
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

    fn large_file(&self, name: &str, offset: usize) -> Vec<u8> {
        let mut content = self.files[name].clone();
        content[0] ^= u8::from(self.corrupts);
        let size = content.len();
        let range = format!("206 Partial Content\r\ncontent-range: bytes {offset}-{}/{size}", size - 1);
        let mut answer = match offset {
            1.. if !self.ignores_ranges => response(&range, &content[offset..]),
            _ => response("200 OK", &content),
        };
        answer.truncate(answer.len() - self.cut_at.map_or(0, |cut| size - cut));
        answer
    }
}
