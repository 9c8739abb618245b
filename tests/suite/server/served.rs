//! A running server with the `llama` fixture, and a client for it.

use std::{
    fs::{self, File},
    io::Write,
    net::TcpStream,
    process::{Child, Command, Stdio},
    sync::LazyLock,
    thread,
    time::{Duration, Instant},
};

use serde_json::{Value, json};
use tempfile::TempDir;
use ureq::{Agent, http::Request};

use crate::support::{command::offload, fixtures};

pub const CHAT: &str = "/v1/chat/completions";
pub const COMPLETIONS: &str = "/v1/completions";
pub const RESPONSES: &str = "/v1/responses";
pub const MESSAGES: &str = "/v1/messages";
/// The protocols for conversations.
pub const CONVERSATIONS: [&str; 3] = [CHAT, RESPONSES, MESSAGES];
/// Only a server that hangs takes this long.
pub const PATIENCE: Duration = Duration::from_secs(300);

/// A question, and the 24 tokens with which transformers answers it.
pub static REFERENCE: LazyLock<Value> =
    LazyLock::new(|| serde_json::from_slice(&fs::read(fixtures::path("llama.chat.json")).unwrap()).unwrap());

/// The fixture's tokens from here on are merges of bytes.
const FIRST_MERGE: usize = 259;
const END_TOKEN: usize = 2;

/// A running `offload serve`, which is killed when this is dropped.
pub struct TestServer {
    pub process: Child,
    pub port: u16,
    pub folder: TempDir,
    agent: Agent,
}

/// A response's status and body.
#[derive(Debug)]
pub struct HttpReply {
    pub status: u16,
    pub text: String,
}

/// Waits for something that another process does.
#[track_caller]
pub fn until<T>(mut look: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(start.elapsed() < PATIENCE, "it never happened");
        thread::sleep(Duration::from_millis(10));
    }
}

pub fn user(content: impl Into<Value>) -> Value {
    json!({ "role": "user", "content": content.into() })
}

pub fn with(mut body: Value, more: Value) -> Value {
    body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    body
}

/// The least request that `path` takes, for one token, with `more` fields.
pub fn greeting(path: &str, more: Value) -> Value {
    let body = match path {
        COMPLETIONS => json!({ "prompt": "Hi", "max_tokens": 1 }),
        RESPONSES => json!({ "input": [user("Hi")], "max_tokens": 1 }),
        _ => json!({ "messages": [user("Hi")], "max_tokens": 1 }),
    };
    with(body, more)
}

/// The field that has a conversation's turns.
pub fn turns_field(path: &str) -> &'static str {
    if path == RESPONSES { "input" } else { "messages" }
}

/// A request for one token after these `turns`.
pub fn asking(path: &str, turns: Value) -> Value {
    greeting(path, json!({ turns_field(path): turns }))
}

/// A request for an answer that lasts until the context is full.
pub fn endless(more: Value) -> Value {
    with(greeting(CHAT, json!({ "max_tokens": -1, "ignore_eos": true, "stream": true })), more)
}

/// Fields with which a [`TestServer::scripted`] model says these of its pieces in order, and ends.
pub fn saying(pieces: impl IntoIterator<Item = usize>) -> Value {
    let tokens = pieces.into_iter().map(|piece| FIRST_MERGE + piece).chain([END_TOKEN]);
    let biases = Vec::from_iter(tokens.zip(0..).map(|(token, place)| json!([token, 10_000 - 100 * place])));
    json!({ "logit_bias": biases, "presence_penalty": 100_000, "max_tokens": -1 })
}

impl TestServer {
    pub fn new(flags: &str) -> TestServer {
        TestServer::start(fixtures::copy("llama"), flags, |command| command)
    }

    pub fn with_template(template: &str) -> TestServer {
        let folder = fixtures::copy("llama");
        fs::write(folder.path().join("chat_template.jinja"), template).unwrap();
        TestServer::start(folder, "", |command| command)
    }

    /// The fixture with a token for each of `pieces`, which are ASCII. See [`saying`].
    pub fn scripted(pieces: &[&str]) -> TestServer {
        TestServer::scripted_with_template(pieces, None)
    }

    pub fn scripted_with_template(pieces: &[&str], template: Option<&str>) -> TestServer {
        let folder = fixtures::copy("llama");
        if let Some(template) = template {
            fs::write(folder.path().join("chat_template.jinja"), template).unwrap();
        }
        let file = folder.path().join("tokenizer.json");
        let mut tokenizer: Value = serde_json::from_slice(&fs::read(&file).unwrap()).unwrap();
        let vocabulary = tokenizer["model"]["vocab"].as_object_mut().unwrap();
        vocabulary.retain(|_, id| id.as_u64().unwrap() < FIRST_MERGE as u64);
        for (piece, id) in pieces.iter().zip(FIRST_MERGE..) {
            assert_eq!(vocabulary.insert(piece.replace(' ', "Ġ").replace('\n', "Ċ"), id.into()), None);
        }
        tokenizer["model"]["merges"] = json!([]);
        fs::write(file, tokenizer.to_string()).unwrap();
        TestServer::start(folder, "", |command| command)
    }

    /// Serves the model in `folder`, with the command that `wrap` makes of the server's.
    pub fn start(folder: TempDir, flags: &str, wrap: impl FnOnce(Command) -> Command) -> TestServer {
        let context = if flags.contains("--context") { "" } else { "--context 2048" };
        let flags = format!("--gpu off --kv f32 --threads 1 --temperature 0 --port 0 {context} {flags}");
        let mut command = wrap(offload("serve", folder.path(), &flags));
        let log = File::create(folder.path().join("log")).unwrap();
        let process = command.env_remove("OFFLOAD_API_KEY").stdin(Stdio::null()).stderr(log).spawn().unwrap();
        let config = Agent::config_builder().proxy(None).http_status_as_error(false).timeout_global(Some(PATIENCE));
        let mut served = TestServer { process, port: 0, folder, agent: config.max_idle_connections(0).build().into() };
        served.port = until(|| {
            assert_eq!(served.process.try_wait().unwrap(), None, "{}", served.log());
            served.log().split_once("http://127.0.0.1:")?.1.split_once(',')?.0.parse().ok()
        });
        served
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.folder.path().join("log")).unwrap()
    }

    /// What `action` returns, and what it adds to the log.
    pub fn logging<T>(&self, action: impl FnOnce() -> T) -> (T, String) {
        let before = self.log().len();
        (action(), self.log().split_off(before))
    }

    /// A GET if there is no body.
    pub fn send(&self, path: &str, headers: &[(&str, &str)], body: &[u8]) -> Result<HttpReply, ureq::Error> {
        let mut request = Request::builder().uri(format!("http://127.0.0.1:{}{path}", self.port));
        for (name, value) in headers {
            request = request.header(*name, *value);
        }
        let mut response = self.agent.run(request.method(if body.is_empty() { "GET" } else { "POST" }).body(body)?)?;
        let text = response.body_mut().with_config().read_to_string()?;
        Ok(HttpReply { status: response.status().as_u16(), text })
    }

    pub fn get(&self, path: &str) -> Value {
        self.send(path, &[], &[]).unwrap().json()
    }

    pub fn post(&self, path: &str, body: impl ToString) -> HttpReply {
        self.send(path, &[], body.to_string().as_bytes()).unwrap()
    }

    /// A connection that has sent `bytes`, and reads nothing by itself.
    pub fn connect(&self, bytes: &str) -> TcpStream {
        let mut stream = TcpStream::connect(("127.0.0.1", self.port)).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.write_all(bytes.as_bytes()).unwrap();
        stream
    }

    /// A connection that has sent the first `sent` bytes of a request's body, or all of it.
    pub fn begin(&self, path: &str, body: &Value, sent: Option<usize>) -> TcpStream {
        let body = body.to_string();
        let head = format!("POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {}\r\n\r\n", body.len());
        self.connect(&(head + &body[..sent.unwrap_or(body.len())]))
    }

    /// Waits until `/timings` has this count.
    #[track_caller]
    pub fn await_count(&self, key: &str, count: usize) {
        until(|| (self.get("/timings")[key] == count).then_some(()));
    }

    /// Fails unless a request has the same prompt as the chat request `plain`: as many tokens, all from the cache.
    #[track_caller]
    pub fn assert_same_prompt(&self, path: &str, body: impl ToString, plain: Value) {
        let [tokens, _] = self.post(path, body).prompt_tokens();
        // The last token is always read again, for its logits.
        assert_eq!(self.post(CHAT, greeting(CHAT, plain)).prompt_tokens(), [tokens, tokens - 1], "at {path}");
    }

    /// Fails unless a request gets status 400, with `field` named in the error and in one line of the log.
    #[track_caller]
    pub fn assert_refused(&self, path: &str, body: Value, field: &str) -> Value {
        let (reply, log) = self.logging(|| self.post(path, &body));
        assert_eq!(reply.status, 400, "{body} at {path}: {}", reply.text);
        let (error, name) = (reply.error(), format!("`{field}`"));
        assert!(error["message"].as_str().unwrap().contains(&name), "{name} is not in {error}");
        assert!(path == MESSAGES || error["param"] == field, "{error}");
        assert_eq!(
            log.lines().filter(|line| line.starts_with("status 400") && line.contains(&name)).count(),
            1,
            "{log}"
        );
        error
    }
}

impl Drop for TestServer {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

impl HttpReply {
    #[track_caller]
    pub fn json(&self) -> Value {
        assert_eq!(self.status, 200, "{}", self.text);
        serde_json::from_str(&self.text).unwrap()
    }

    pub fn error(&self) -> Value {
        serde_json::from_str::<Value>(&self.text).unwrap()["error"].take()
    }

    /// The data of a stream's events, without `[DONE]`.
    #[track_caller]
    pub fn events(&self) -> Vec<Value> {
        assert_eq!(self.status, 200, "{}", self.text);
        let data = self.text.lines().filter_map(|line| line.strip_prefix("data: "));
        data.filter(|data| *data != "[DONE]").map(|data| serde_json::from_str(data).unwrap()).collect()
    }

    /// The strings that the events have at `pointer`, joined.
    #[track_caller]
    pub fn streamed(&self, pointer: &str) -> String {
        self.events().iter().filter_map(|event| event.pointer(pointer)?.as_str()).collect()
    }

    /// How many tokens the prompt has, and how many of them were cached.
    #[track_caller]
    pub fn prompt_tokens(&self) -> [u64; 2] {
        let usage = self.json()["usage"].take();
        let count = |pointer| usage.pointer(pointer).and_then(Value::as_u64);
        let anthropic = count("/cache_read_input_tokens");
        let tokens = count("/prompt_tokens").or(count("/input_tokens")).unwrap() + anthropic.unwrap_or(0);
        let openai = count("/prompt_tokens_details/cached_tokens").or(count("/input_tokens_details/cached_tokens"));
        [tokens, anthropic.or(openai).unwrap()]
    }
}
