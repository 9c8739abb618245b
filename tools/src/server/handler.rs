//! The handler that all protocols share: it parses a request, queues it, and sends its reply whole or streamed.

use std::sync::Arc;

use axum::{
    Json,
    extract::{Request, State},
    http::{StatusCode, Uri},
    response::{IntoResponse, Response},
};
use offload::{Generation, Prompt};
use tokio::sync::{OwnedSemaphorePermit, mpsc, oneshot};

use super::{
    Failure, Server,
    http::{BusyGuard, IdleClock},
    models::ModelLease,
    reply::{Reply, ReplyWriter},
    request::{ParsedRequest, RequestBody, unread},
    stream,
    worker::{AnswerUpdate, GenerationJob, WorkerCommand},
};
use crate::output;

/// An API such as `/v1/messages`. It only translates requests and replies.
pub trait Protocol: ReplyWriter + Sized {
    /// Parses a request, and makes the writer of its reply.
    fn read(body: &RequestBody) -> Result<(ParsedRequest, Self), Failure>;
}

/// What a request holds while it runs or waits: its place in the queue, and its model.
pub struct Admission {
    pub lease: ModelLease,
    /// The name that the client has for the model.
    pub name: String,
    _permit: OwnedSemaphorePermit,
    _busy: Option<BusyGuard>,
}

impl Server {
    /// Admits a request, parses it with `read`, waits for its model, and then calls `work`, which may tokenize.
    pub(super) async fn prepare<R: Send + 'static, T: Send + 'static>(
        &self,
        request: Request,
        read: fn(&RequestBody) -> Result<R, Failure>,
        work: fn(R, &Admission) -> Result<T, Failure>,
    ) -> Result<(T, Admission), Failure> {
        let (mut head, body) = request.into_parts();
        let bytes = self.bodies.receive(body).await?;
        let permit = Arc::clone(&self.request_permits).try_acquire_owned().map_err(|_| {
            let cause = format!("{} requests are running or waiting already; see --queue", self.max_requests);
            Failure::new(StatusCode::TOO_MANY_REQUESTS, cause)
        })?;
        let _busy = head.extensions.remove().map(IdleClock::busy);
        let defaults = Arc::clone(&self.defaults);
        let parse = move || {
            let body = RequestBody::parse(bytes, defaults)?;
            let (name, asked) = read_all(&body, read, &head.uri)?;
            Ok((name, asked, permit))
        };
        let (name, asked, _permit) = self.off_thread(parse).await?;
        let lease = self.models.lease(self.models.find(name.as_deref())?).await?;
        let name = name.unwrap_or_else(|| self.models.names[lease.model].clone());
        let admission = Admission { lease, name, _permit, _busy };
        self.off_thread(move || Ok((work(asked, &admission)?, admission))).await
    }

    /// Keeps slow work off the thread that streams.
    async fn off_thread<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, Failure> {
        let (sender, outcome) = oneshot::channel();
        self.preparers.spawn_fifo(move || {
            // Nobody waits for it if the client has gone.
            if !sender.is_closed() {
                let _ = sender.send(work());
            }
        });
        let crashed = |_| Failure::new(StatusCode::INTERNAL_SERVER_ERROR, "the server failed to read the request");
        outcome.await.map_err(crashed)?
    }
}

/// The name of a request's model, and what `read` makes of the rest.
fn read_all<R>(
    body: &RequestBody,
    read: fn(&RequestBody) -> Result<R, Failure>,
    uri: &Uri,
) -> Result<(Option<String>, R), Failure> {
    let (asked, model) = (read(body)?, body.get("model"));
    let name = if model.is_given() && model.value != "" { Some(model.name()?.to_owned()) } else { None };
    unread::check(body)?;
    if let Some(omissions) = body.omissions() {
        output::note(format_args!("left out of a request for {}: {omissions}", uri.path()));
    }
    Ok((name, asked))
}

pub async fn answer<P: Protocol>(State(server): State<Arc<Server>>, uri: Uri, request: Request) -> Response {
    respond::<P>(&server, &uri, request).await.unwrap_or_else(|failure| failure.at(&uri))
}

/// An empty reply for each answer that is asked for. Prompts that are not there count as empty.
fn replies(parsed: &ParsedRequest, prompts: &[Prompt], admission: &Admission) -> Vec<Reply> {
    let first = Reply::new(admission.name.clone(), Arc::clone(&admission.lease.prompter), parsed.client_tools.clone());
    let reply = |index: usize| {
        let tokens = prompts.get(index / parsed.copies).map_or(&[][..], |prompt| &prompt.token_ids);
        let echo = parsed.echoes.then(|| parsed.inputs[index / parsed.copies].text(tokens, &first.prompter).into());
        first.sibling(index, tokens.len(), !index.is_multiple_of(parsed.copies), echo)
    };
    (0..parsed.inputs.len() * parsed.copies).map(reply).collect()
}

async fn respond<P: Protocol>(server: &Arc<Server>, uri: &Uri, request: Request) -> Result<Response, Failure> {
    let prepared = server.prepare(request, P::read, |(mut parsed, writer), admission| {
        let prompts = parsed.prompts(&admission.lease);
        let replies = replies(&parsed, prompts.as_deref().unwrap_or_default(), admission);
        Ok((prompts, replies, ParsedRequest { inputs: Vec::new(), ..parsed }, writer))
    });
    let ((prompts, replies, parsed, writer), admission) = prepared.await?;
    let ParsedRequest { request, copies, grammar_field, streams, interval, .. } = parsed;
    let (updates, mut inbox) = mpsc::unbounded_channel();
    match prompts {
        Ok(prompts) => {
            let job = GenerationJob { prompts, copies, request, updates, grammar_field, admission };
            server.commands.send(WorkerCommand::Answer(Box::new(job))).map_err(|_| Failure::unavailable())?;
        }
        Err(failure) if streams && P::STREAMS_OVERFLOW && failure.is_past_context() => {
            let _ = updates.send((0, AnswerUpdate::Ended(Err(failure))));
        }
        Err(failure) => return Err(failure),
    }
    if streams {
        return Ok(stream::respond(replies, writer, inbox, interval, uri.clone()));
    }
    // If the client goes, this future is dropped, and with it the inbox.
    let mut answers: Vec<(usize, Box<Generation>)> = Vec::new();
    while answers.len() < replies.len() {
        if let (index, AnswerUpdate::Ended(outcome)) = inbox.recv().await.ok_or_else(Failure::unavailable)? {
            answers.push((index, outcome?));
        }
    }
    answers.sort_unstable_by_key(|(index, _)| *index);
    let write = move || {
        let filled = replies.into_iter().zip(answers).map(|(reply, (_, answer))| reply.filled(*answer));
        Ok(Json(writer.whole(&Vec::from_iter(filled))?).into_response())
    };
    server.off_thread(write).await
}
