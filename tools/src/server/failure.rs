//! The server's errors, for the log and in each protocol's JSON.

use axum::{
    Json,
    http::{StatusCode, Uri},
    response::{IntoResponse, Response},
};
use offload::{Error, engine::EngineError, text::TextError};
use serde_json::{Value, json};

use crate::output;

/// Agents look for this code, or for the words "prompt is too long", and then shorten their conversation.
const TOO_LONG: &str = "context_length_exceeded";

/// An error response: its status, its message and the field at fault.
#[derive(Clone, Debug)]
pub struct Failure {
    status: StatusCode,
    code: Option<&'static str>,
    /// The path of the field at fault, such as `messages[2].role`.
    field: Option<String>,
    /// It is logged, so it never quotes the request.
    cause: String,
    /// It may quote the request, so only the client sees it.
    detail: Option<String>,
}

impl Failure {
    pub fn new(status: StatusCode, cause: impl Into<String>) -> Self {
        let code = match status {
            StatusCode::UNAUTHORIZED => Some("invalid_api_key"),
            StatusCode::TOO_MANY_REQUESTS => Some("rate_limit_exceeded"),
            _ => None,
        };
        Failure { status, code, field: None, cause: cause.into(), detail: None }
    }

    /// A fault of the body as a whole.
    pub fn invalid(cause: impl Into<String>) -> Self {
        Failure::new(StatusCode::BAD_REQUEST, cause)
    }

    /// A fault of one field. The message is its name, followed by `problem`.
    pub fn of_field(field: &str, problem: &str) -> Self {
        Failure { field: Some(field.to_owned()), ..Failure::invalid(format!("`{field}` {problem}")) }
    }

    /// `served` lists the names that would do.
    pub fn unknown_model(served: &str) -> Self {
        let failure = Failure::of_field("model", &format!("names none of the models here, which are {served}"));
        Failure { status: StatusCode::NOT_FOUND, code: Some("model_not_found"), ..failure }
    }

    pub fn unavailable() -> Self {
        Failure::new(StatusCode::SERVICE_UNAVAILABLE, "the model has stopped")
    }

    /// Names the field behind an error of the library's, unless it has one or the fault is the server's.
    pub fn blaming(self, field: &str) -> Self {
        if self.status.is_server_error() || self.field.is_some() {
            return self;
        }
        Failure { field: Some(field.to_owned()), cause: format!("{} (in `{field}`)", self.cause), ..self }
    }

    pub fn is_past_context(&self) -> bool {
        self.code == Some(TOO_LONG)
    }

    /// Its code in a `response.failed` event. Clients try again unless the code tells them that it is no use.
    pub fn response_code(&self) -> &'static str {
        self.code.unwrap_or(if self.status.is_server_error() { "server_error" } else { "invalid_prompt" })
    }

    pub fn message(&self) -> String {
        match &self.detail {
            Some(detail) => format!("{}: {detail}", self.cause),
            None => self.cause.clone(),
        }
    }

    pub fn for_openai(&self) -> Value {
        let kind = if self.status.is_server_error() { "server_error" } else { "invalid_request_error" };
        json!({ "error": { "message": self.message(), "type": kind, "param": self.field, "code": self.code } })
    }

    pub fn for_anthropic(&self) -> Value {
        let kind = match self.status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::FORBIDDEN => "permission_error",
            StatusCode::NOT_FOUND => "not_found_error",
            StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "api_error",
            _ => "invalid_request_error",
        };
        json!({ "type": "error", "error": { "type": kind, "message": self.message(), "code": self.code } })
    }

    pub fn log(&self, uri: &Uri) {
        let path = output::clipped(uri.path(), output::WIDTH);
        output::tell(format_args!("status {} for {path}: {}", self.status.as_u16(), self.cause));
    }

    /// Logs it, and makes the response to a request for `uri`.
    pub fn at(self, uri: &Uri) -> Response {
        self.log(uri);
        let is_anthropic = uri.path().trim_start_matches("/v1").starts_with("/messages");
        let body = if is_anthropic { self.for_anthropic() } else { self.for_openai() };
        (self.status, Json(body)).into_response()
    }
}

impl From<&Error> for Failure {
    fn from(error: &Error) -> Self {
        let message = error.to_string();
        let too_long = |cause| Failure { code: Some(TOO_LONG), ..Failure::invalid(cause) };
        match error {
            Error::PromptTooLong { tokens, context } => {
                let most = context - 1;
                too_long(format!("prompt is too long: {tokens} tokens > {most} maximum, for a context of {context}"))
            }
            Error::Text(TextError::TooLong(_)) => too_long(message),
            Error::Text(TextError::NoCandidate | TextError::File(_)) => {
                Failure::new(StatusCode::INTERNAL_SERVER_ERROR, message)
            }
            // What follows the colon comes from a template, a grammar or a tokenizer, which may quote their input.
            Error::Text(_) => match message.split_once(": ") {
                Some((cause, detail)) => Failure { detail: Some(detail.to_owned()), ..Failure::invalid(cause) },
                None => Failure::invalid(message),
            },
            Error::Image { name, problem } => Failure::of_field(name, &format!("cannot be shown: {problem}")),
            Error::EmptyPrompt | Error::Engine(EngineError::UnknownToken { .. }) => Failure::invalid(message),
            _ => Failure::new(StatusCode::INTERNAL_SERVER_ERROR, message),
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Failure::from(&error)
    }
}
