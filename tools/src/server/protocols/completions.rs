//! OpenAI's `/v1/completions`.

use offload::{Generation, text::Infill};
use serde_json::Value;

use super::{
    envelope::{Envelope, EnvelopeNames},
    logprobs::{LogprobsFormat, MOST_TOP_LOGPROBS},
};
use crate::server::{
    Failure,
    handler::Protocol,
    reply::{Reply, ReplyStep, ReplyWriter},
    request::{self, ParsedRequest, PromptInput, RequestBody},
};

/// What the API gives a completion that names no limit. A model that is not chatting may never end by itself.
const DEFAULT_TOKENS: usize = 16;
const NAMES: EnvelopeNames = EnvelopeNames {
    id_prefix: "cmpl",
    whole: ["text_completion", "text"],
    chunk: ["text_completion", "text"],
    logprobs: LogprobsFormat::Completion,
};

/// The [`Protocol`] of `/v1/completions`.
pub struct Completions(Envelope);

impl Protocol for Completions {
    fn read(body: &RequestBody) -> Result<(ParsedRequest, Self), Failure> {
        let mut inputs = request::texts_or_tokens(&body.get("prompt"))?;
        let (echoes, suffix) = (body.get("echo").boolean()?.unwrap_or(false), body.get("suffix"));
        if let Some(text) = suffix.string()?.filter(|text| !text.is_empty()) {
            inputs = match (&inputs[..], echoes) {
                ([PromptInput::Text(prefix)], false) => {
                    let infill = Infill { prefix: prefix.clone(), suffix: text.to_owned(), ..Infill::default() };
                    vec![PromptInput::Infill(Box::new(infill))]
                }
                _ => return Err(suffix.wrong("needs one string as the prompt, and no `echo`")),
            };
        }
        let copies = request::copies(body, inputs.len())?;
        let mut parsed =
            ParsedRequest { copies, echoes, ..ParsedRequest::new(body, inputs, "prompt", Some(DEFAULT_TOKENS))? };
        let logprobs = body.get("logprobs");
        parsed.request.logprobs = match logprobs.value {
            Value::Bool(is_wanted) => is_wanted.then_some(0),
            _ => logprobs.count(0..=MOST_TOP_LOGPROBS)?,
        };
        parsed.request.scores_prompt = echoes;
        let envelope = Envelope::new(body, &NAMES, parsed.request.logprobs.is_some())?;
        Ok((parsed, Completions(envelope)))
    }
}

impl ReplyWriter for Completions {
    const SAYS_DONE: bool = true;

    fn whole(&self, answers: &[(Reply, Generation)]) -> Result<Value, Failure> {
        let text = |reply: &Reply, answer: &Generation| {
            let echo = reply.echo.as_deref().unwrap_or_default();
            Value::from(format!("{echo}{}", answer.text))
        };
        Ok(self.0.whole(answers, text))
    }

    fn events(&mut self, reply: &Reply, step: ReplyStep<'_>) -> Vec<Value> {
        let text = match step {
            ReplyStep::Start => reply.echo.as_deref(),
            ReplyStep::Text(_, text) => Some(text),
            ReplyStep::KeepAlive | ReplyStep::End(_) => Some(""),
            ReplyStep::Open(_) | ReplyStep::Close(_) | ReplyStep::Done | ReplyStep::Failure(_) => None,
        };
        self.0.chunks(reply, text.map(Value::from), &step)
    }
}
