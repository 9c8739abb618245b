//! One request and its answer, whole or streamed. A protocol only translates at both ends.

use std::{convert::Infallible, sync::Arc, time::Duration};

use axum::{
    Json,
    extract::{self, State},
    http::{StatusCode, Uri},
    response::{IntoResponse, Response, Sse, sse},
};
use offload::{
    FinishReason, Generation, Prompt, Request,
    text::{Conversation, Part, PartKind},
};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::sync::{
    OwnedSemaphorePermit,
    mpsc::{self, UnboundedReceiver},
};
use tokio_stream::{StreamExt, wrappers::ReceiverStream};

use super::{
    Failure, Server, body, fields,
    worker::{Client, Job, Update},
};

/// A stream is never silent for longer, so that its client does not give up during a long prompt.
const PULSE: Duration = Duration::from_secs(10);
/// Each costs time for every token.
const MOST_STOPS: usize = 64;

/// The body of a request in one protocol.
pub trait Protocol: DeserializeOwned + 'static {
    type Writer: Writer;

    fn translate(self) -> Result<(Ask, Self::Writer), Failure>;
}

/// A request, whatever its protocol.
pub struct Ask {
    pub input: Input,
    pub request: Request,
    pub streams: bool,
}

pub enum Input {
    Conversation(Box<Conversation>),
    Text(String),
    Tokens(Vec<u32>),
}

/// An answer so far.
pub struct Exchange {
    /// Unique to it. Each protocol puts its own prefixes before it.
    pub id: String,
    pub created: u64,
    pub model: String,
    pub prompt_tokens: usize,
    pub parts: Vec<Part>,
}

impl Exchange {
    /// The id of the call, or other item, that a part is.
    pub fn part_id(&self, prefix: &str, part: usize) -> String {
        format!("{prefix}_{}{part}", self.id)
    }
}

/// Whether the client should now run tools.
pub fn ends_in_calls(answer: &Generation) -> bool {
    answer.finish_reason == FinishReason::Stop && answer.parts.iter().any(|part| matches!(part.kind, PartKind::Call(_)))
}

/// What happens in a stream.
pub enum Moment<'a> {
    Start,
    /// Nothing has happened for a while.
    Pulse,
    /// The part with this index begins, and is still empty.
    Open(usize),
    Text(usize, &'a str),
    Close(usize),
    End(&'a Generation),
    Failure(&'a Failure),
}

/// Writes an answer in one protocol.
pub trait Writer: Send + 'static {
    /// Whether events are named after their `type`. If not, the stream ends with `[DONE]`.
    const NAMES_EVENTS: bool;

    fn whole(&self, exchange: &Exchange, answer: &Generation) -> Value;

    fn events(&mut self, exchange: &Exchange, moment: Moment<'_>) -> Vec<Value>;
}

impl Server {
    /// Reads a request and works on it, off the thread that streams. It takes one of the places.
    pub async fn prepare<P: Protocol, T: Send + 'static>(
        self: &Arc<Self>,
        request: extract::Request,
        work: impl FnOnce(&Server, Ask, P::Writer) -> Result<T, Failure> + Send + 'static,
    ) -> Result<(T, OwnedSemaphorePermit), Failure> {
        // Bodies in memory are no more than the places, and as many again that are being read.
        let reader = self.readers.acquire().await.map_err(|_| Failure::unavailable())?;
        let body = body::read(request, self.max_request).await?;
        drop(reader);
        let place = Arc::clone(&self.places).try_acquire_owned().map_err(|_| {
            let message = format!("{} requests are running or waiting already; see --queue", self.place_count);
            Failure::new(StatusCode::TOO_MANY_REQUESTS, message)
        })?;
        let server = Arc::clone(self);
        let prepared = tokio::task::spawn_blocking(move || {
            let (ask, writer) = body::parse::<P>(&body)?.translate()?;
            Ok((work(&server, ask, writer)?, place))
        });
        prepared.await.map_err(|error| Failure::new(StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))?
    }

    fn prompt(&self, input: Input, request: &Request) -> Result<Prompt, Failure> {
        if request.stop.len() > MOST_STOPS {
            return Err(Failure::invalid(format!("there may be at most {MOST_STOPS} stop strings")));
        }
        let prompt = match input {
            Input::Conversation(conversation) => self.prompter.conversation(&conversation)?,
            Input::Text(text) => self.prompter.raw(&text)?,
            Input::Tokens(tokens) => Prompt::from_tokens(tokens),
        };
        self.prompter.check(&prompt, request)?;
        Ok(prompt)
    }
}

pub async fn answer<P: Protocol>(State(server): State<Arc<Server>>, uri: Uri, request: extract::Request) -> Response {
    respond::<P>(&server, request).await.unwrap_or_else(|failure| failure.at(&uri))
}

async fn respond<P: Protocol>(server: &Arc<Server>, request: extract::Request) -> Result<Response, Failure> {
    let prepared = server.prepare::<P, _>(request, |server, Ask { input, request, streams }, writer| {
        let request = Request { sampling: request.sampling.or(server.sampling), ..request };
        Ok((server.prompt(input, &request)?, request, streams, writer))
    });
    let ((prompt, request, streams, writer), _place) = prepared.await?;
    let ((updates, mut inbox), prompt_tokens) = (mpsc::unbounded_channel(), prompt.token_ids.len());
    let job = Job { prompt, request, client: Client { updates, prompt_tokens, _place } };
    server.jobs.send(job).map_err(|_| Failure::unavailable())?;

    let id = std::iter::repeat_with(fastrand::alphanumeric).take(22).collect();
    let exchange =
        Exchange { id, created: fields::now(), model: server.name.clone(), prompt_tokens, parts: Vec::new() };
    if streams {
        let (events, outbox) = mpsc::channel(16);
        tokio::spawn(Stream { exchange, writer, events }.run(inbox));
        return Ok(Sse::new(ReceiverStream::new(outbox).map(Ok::<_, Infallible>)).into_response());
    }
    // If the client goes, this future is dropped, and with it the inbox.
    loop {
        if let Update::Ended(outcome) = inbox.recv().await.ok_or_else(Failure::unavailable)? {
            let answer = outcome?;
            return Ok(
                Json(writer.whole(&Exchange { parts: answer.parts.clone(), ..exchange }, &answer)).into_response()
            );
        }
    }
}

struct Stream<W> {
    exchange: Exchange,
    writer: W,
    events: mpsc::Sender<sse::Event>,
}

impl<W: Writer> Stream<W> {
    /// `None` means that the client has gone.
    async fn tell(&mut self, moment: Moment<'_>) -> Option<()> {
        for data in self.writer.events(&self.exchange, moment) {
            let name = data["type"].as_str().filter(|_| W::NAMES_EVENTS);
            let event = name.map_or_else(sse::Event::default, |name| sse::Event::default().event(name));
            self.events.send(event.data(data.to_string())).await.ok()?;
        }
        Some(())
    }

    async fn close_part(&mut self) -> Option<()> {
        let Some(last) = self.exchange.parts.len().checked_sub(1) else { return Some(()) };
        self.tell(Moment::Close(last)).await
    }

    async fn run(mut self, mut inbox: UnboundedReceiver<Update>) -> Option<()> {
        self.tell(Moment::Start).await?;
        let outcome = loop {
            let update = tokio::select! {
                update = tokio::time::timeout(PULSE, inbox.recv()) => update,
                () = self.events.closed() => return None,
            };
            match update {
                Err(_) => self.tell(Moment::Pulse).await?,
                Ok(None) => break Err(Failure::unavailable()),
                Ok(Some(Update::Ended(outcome))) => break outcome,
                Ok(Some(Update::Piece { part, kind, text })) => {
                    if part == self.exchange.parts.len() {
                        self.close_part().await?;
                        self.exchange.parts.push(Part { kind, text: String::new() });
                        self.tell(Moment::Open(part)).await?;
                    }
                    if !text.is_empty() {
                        self.exchange.parts[part].text.push_str(&text);
                        self.tell(Moment::Text(part, &text)).await?;
                    }
                }
            }
        };
        match outcome {
            Ok(answer) => {
                self.close_part().await?;
                self.tell(Moment::End(&answer)).await?;
            }
            Err(failure) => self.tell(Moment::Failure(&failure)).await?,
        }
        if W::NAMES_EVENTS { Some(()) } else { self.events.send(sse::Event::default().data("[DONE]")).await.ok() }
    }
}
