//! Sends an answer as server-sent events while it is generated.

use std::{collections::BTreeSet, convert::Infallible, mem, time::Duration};

use axum::{
    http::Uri,
    response::{IntoResponse, Response, Sse, sse::Event},
};
use offload::FinishReason;
use tokio::{
    sync::mpsc::{self, UnboundedReceiver},
    time::{Instant, sleep, timeout_at},
};
use tokio_stream::{StreamExt, wrappers::ReceiverStream};

use super::{
    Failure,
    reply::{Reply, ReplyStep, ReplyWriter},
    worker::AnswerUpdate,
};

/// A stream is never silent for longer, so that its client does not give up during a long prompt.
const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(10);

/// Updates from the worker thread, each with the index of its answer.
type Inbox = UnboundedReceiver<(usize, AnswerUpdate)>;

/// The response that streams what arrives in `inbox`.
pub fn respond(replies: Vec<Reply>, writer: impl ReplyWriter, inbox: Inbox, interval: Duration, uri: Uri) -> Response {
    let (events, outbox) = mpsc::channel(64);
    let stream = SseStream {
        replies,
        current: 0,
        writer,
        events,
        interval,
        next_keep_alive: Instant::now() + KEEP_ALIVE_INTERVAL,
    };
    tokio::spawn(stream.run(inbox, uri));
    Sse::new(ReceiverStream::new(outbox).map(Ok::<_, Infallible>)).into_response()
}

/// Turns a request's updates into events. Its methods return `None` once the client has gone.
struct SseStream<W> {
    replies: Vec<Reply>,
    /// The reply that events are about.
    current: usize,
    writer: W,
    events: mpsc::Sender<Event>,
    /// How long events gather before they are sent together.
    interval: Duration,
    next_keep_alive: Instant,
}

impl<W: ReplyWriter> SseStream<W> {
    async fn run(mut self, inbox: Inbox, uri: Uri) -> Option<()> {
        for index in 0..self.replies.len() {
            self.current = index;
            self.emit(ReplyStep::Start).await?;
        }
        match self.relay(inbox).await? {
            Ok(()) => self.emit(ReplyStep::Done).await?,
            Err(failure) => {
                failure.log(&uri);
                self.emit(ReplyStep::Failure(&failure)).await?;
            }
        }
        if W::SAYS_DONE {
            self.events.send(Event::default().data("[DONE]")).await.ok()?;
        }
        Some(())
    }

    /// Passes updates on until every answer has ended, or one has failed.
    async fn relay(&mut self, mut inbox: Inbox) -> Option<Result<(), Failure>> {
        let mut unfinished = BTreeSet::from_iter(0..self.replies.len());
        while let Some(&first) = unfinished.first() {
            if inbox.is_empty() && !self.interval.is_zero() {
                sleep(self.interval).await;
            }
            let received = tokio::select! {
                received = timeout_at(self.next_keep_alive, inbox.recv()) => received,
                () = self.events.closed() => return None,
            };
            let Ok(received) = received else {
                self.current = first;
                self.emit(ReplyStep::KeepAlive).await?;
                continue;
            };
            let Some((index, update)) = received else { return Some(Err(Failure::unavailable())) };
            self.current = index;
            match update {
                AnswerUpdate::Piece { part, kind, text, logprobs } => {
                    if part == self.reply().items.len() {
                        self.close_item(false).await?;
                        self.reply().open(&kind);
                        self.emit(ReplyStep::Open(part)).await?;
                    }
                    self.reply().logprobs.extend(logprobs);
                    let added = self.reply().push(&text);
                    self.emit_text(part, &added).await?;
                }
                AnswerUpdate::Ended(Ok(mut answer)) => {
                    self.reply().logprobs = mem::take(&mut answer.logprobs);
                    self.close_item(answer.finish_reason == FinishReason::Length).await?;
                    self.emit(ReplyStep::End(&answer)).await?;
                    unfinished.remove(&index);
                }
                AnswerUpdate::Ended(Err(failure)) => return Some(Err(failure)),
            }
        }
        Some(Ok(()))
    }

    fn reply(&mut self) -> &mut Reply {
        &mut self.replies[self.current]
    }

    async fn close_item(&mut self, is_cut: bool) -> Option<()> {
        let Some(last) = self.reply().items.len().checked_sub(1) else { return Some(()) };
        let added = self.reply().close(is_cut);
        self.emit_text(last, &added).await?;
        self.emit(ReplyStep::Close(last)).await
    }

    async fn emit_text(&mut self, index: usize, text: &str) -> Option<()> {
        if text.is_empty() { Some(()) } else { self.emit(ReplyStep::Text(index, text)).await }
    }

    async fn emit(&mut self, step: ReplyStep<'_>) -> Option<()> {
        for data in self.writer.events(&self.replies[self.current], step) {
            let name = data["type"].as_str().filter(|_| W::NAMES_EVENTS);
            let event = name.map_or_else(Event::default, |name| Event::default().event(name));
            self.events.send(event.data(data.to_string())).await.ok()?;
            self.next_keep_alive = Instant::now() + KEEP_ALIVE_INTERVAL;
        }
        Some(())
    }
}
