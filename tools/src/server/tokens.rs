//! `/tokenize`, `/detokenize` and `/messages/count_tokens`.

use std::sync::Arc;

use axum::{
    Json,
    extract::{Request, State},
    http::Uri,
    response::{IntoResponse, Response},
};
use bytesize::ByteSize;
use offload::Error;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    Failure, Server,
    handler::{Admission, Protocol},
    protocols::Messages,
    request::RequestBody,
};

/// No context is longer, and a tokenizer takes a hundred times its text's memory.
const MOST_TEXT: ByteSize = ByteSize::mib(2);

fn respond(outcome: Result<(Value, Admission), Failure>, uri: &Uri) -> Response {
    outcome.map_or_else(|failure| failure.at(uri), |(value, _)| Json(value).into_response())
}

pub async fn count(State(server): State<Arc<Server>>, uri: Uri, request: Request) -> Response {
    let counted = server.prepare(request, Messages::read, |(mut parsed, _), admission| {
        Ok(json!({ "input_tokens": parsed.count(&admission.lease.prompter)? }))
    });
    respond(counted.await, &uri)
}

/// The fields of a request to `/tokenize`.
struct TokenizeRequest {
    text: String,
    adds_special: bool,
    with_pieces: bool,
}

fn read_text(body: &RequestBody) -> Result<TokenizeRequest, Failure> {
    let (field, parses_special) = (body.first(&["content", "prompt"]), body.get("parse_special"));
    let text = field.required_string()?;
    if text.len() as u64 > MOST_TEXT.0 {
        return Err(field.wrong(&format!("may have at most {MOST_TEXT}")));
    }
    if parses_special.boolean()? == Some(false) {
        return Err(parses_special.wrong("may not be false here"));
    }
    Ok(TokenizeRequest {
        text: text.to_owned(),
        adds_special: body.first(&["add_special", "add_special_tokens"]).boolean()?.unwrap_or(false),
        with_pieces: body.get("with_pieces").boolean()?.unwrap_or(false),
    })
}

pub async fn tokenize(State(server): State<Arc<Server>>, uri: Uri, request: Request) -> Response {
    let tokenized =
        server.prepare(request, read_text, |TokenizeRequest { text, adds_special, with_pieces }, admission| {
            let tokenizer = admission.lease.prompter.tokenizer();
            let ids = if adds_special { tokenizer.encode(&text) } else { tokenizer.encode_bare(&text) };
            let describe = |id: u32| match (with_pieces, str::from_utf8(tokenizer.spelling(id))) {
                (false, _) => json!(id),
                (true, Ok(piece)) => json!({ "id": id, "piece": piece }),
                (true, Err(_)) => json!({ "id": id, "piece": tokenizer.spelling(id) }),
            };
            let tokens: Value = ids.map_err(Error::from)?.into_iter().map(describe).collect();
            // `json!` would copy them.
            Ok(Value::from_iter([("tokens", tokens)]))
        });
    respond(tokenized.await, &uri)
}

fn read_tokens(body: &RequestBody) -> Result<Vec<u32>, Failure> {
    let field = body.get("tokens");
    Vec::deserialize(field.value).map_err(|_| field.wrong("must be a list of token ids"))
}

pub async fn detokenize(State(server): State<Arc<Server>>, uri: Uri, request: Request) -> Response {
    let spelled = server.prepare(request, read_tokens, |tokens, admission| {
        let tokenizer = admission.lease.prompter.tokenizer();
        if tokens.iter().any(|&token| token as usize >= tokenizer.vocabulary()) {
            return Err(Failure::of_field("tokens", &format!("must be ids below {}", tokenizer.vocabulary())));
        }
        let bytes: Vec<u8> = tokens.iter().flat_map(|&token| tokenizer.spelling(token)).copied().collect();
        Ok(json!({ "content": String::from_utf8_lossy(&bytes) }))
    });
    respond(spelled.await, &uri)
}
