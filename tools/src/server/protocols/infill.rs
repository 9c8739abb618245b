//! llama-server's `/infill`, with which editors fill in the middle of a file.

use offload::{FinishReason, Generation, text::Infill};
use serde_json::{Value, json};

use crate::server::{
    Failure,
    handler::Protocol,
    reply::{Reply, ReplyStep, ReplyWriter},
    request::{Field, ParsedRequest, PromptInput, RequestBody},
};

/// llama.vim sends these with every request, so a refusal would shut it out.
const LEFT_OUT: [&str; 4] = ["n_indent", "samplers", "t_max_prompt_ms", "t_max_predict_ms"];

/// The [`Protocol`] of `/infill`.
pub struct FillInMiddle;

fn text_of(field: &Field<'_>) -> Result<String, Failure> {
    Ok(field.string()?.unwrap_or_default().to_owned())
}

impl Protocol for FillInMiddle {
    fn read(body: &RequestBody) -> Result<(ParsedRequest, Self), Failure> {
        let file =
            |file: Field<'_>| Ok((text_of(&file.get("filename"))?, file.get("text").required_string()?.to_owned()));
        let infill = Infill {
            prefix: body.get("input_prefix").required_string()?.to_owned(),
            suffix: body.get("input_suffix").required_string()?.to_owned(),
            opening: text_of(&body.get("prompt"))?,
            files: body.get("input_extra").items()?.map(file).collect::<Result<_, Failure>>()?,
        };
        for path in LEFT_OUT {
            let field = body.get(path);
            if field.is_given() {
                field.leave_out("not supported");
            }
        }
        Ok((ParsedRequest::new(body, vec![PromptInput::Infill(Box::new(infill))], "input_prefix", None)?, FillInMiddle))
    }
}

fn ending(reply: &Reply, answer: &Generation, content: &str) -> Value {
    let stop_type = match (answer.finish_reason, &answer.stop) {
        (FinishReason::Length, _) => "limit",
        (FinishReason::Stop, Some(_)) => "word",
        (FinishReason::Stop, None) => "eos",
    };
    let (timing, cached, written) = (&answer.timing, answer.savings.cached_tokens, answer.token_ids.len());
    let decode_s = written.saturating_sub(1) as f64 / timing.decode_tokens_per_s.max(f64::MIN_POSITIVE);
    json!({
        "content": content,
        "model": reply.model,
        "stop": true,
        "stop_type": stop_type,
        "stopping_word": answer.stop.as_deref().unwrap_or_default(),
        "tokens_evaluated": reply.prompt_tokens,
        "tokens_predicted": written,
        "tokens_cached": cached,
        "truncated": false,
        "timings": {
            "cache_n": cached,
            "prompt_n": reply.prompt_tokens - cached,
            "prompt_ms": 1e3 * timing.first_token_s,
            "prompt_per_second": timing.prefill_tokens_per_s,
            "predicted_n": written,
            "predicted_ms": 1e3 * decode_s,
            "predicted_per_second": timing.decode_tokens_per_s,
        },
    })
}

impl ReplyWriter for FillInMiddle {
    fn whole(&self, answers: &[(Reply, Generation)]) -> Result<Value, Failure> {
        let (reply, answer) = &answers[0];
        Ok(ending(reply, answer, &answer.text))
    }

    fn events(&mut self, reply: &Reply, step: ReplyStep<'_>) -> Vec<Value> {
        vec![match step {
            ReplyStep::Text(_, text) => json!({ "content": text, "stop": false }),
            ReplyStep::KeepAlive => json!({ "content": "", "stop": false }),
            ReplyStep::End(answer) => ending(reply, answer, ""),
            ReplyStep::Failure(failure) => failure.for_openai(),
            ReplyStep::Start | ReplyStep::Open(_) | ReplyStep::Close(_) | ReplyStep::Done => return Vec::new(),
        }]
    }
}
