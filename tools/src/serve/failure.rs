//! Why a request got no answer, in the form that its protocol gives errors.

use axum::{
    Json,
    http::{StatusCode, Uri},
    response::{IntoResponse, Response},
};
use offload::{Error, engine::EngineError, text::TextError};
use serde_json::{Value, json};

#[derive(Clone, Debug)]
pub struct Failure {
    status: StatusCode,
    code: Option<&'static str>,
    pub message: String,
}

impl Failure {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        let code = match status {
            StatusCode::UNAUTHORIZED => Some("invalid_api_key"),
            StatusCode::TOO_MANY_REQUESTS => Some("rate_limit_exceeded"),
            _ => None,
        };
        Failure { status, code, message: message.into() }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Failure::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn unavailable() -> Self {
        Failure::new(StatusCode::SERVICE_UNAVAILABLE, "the model has stopped")
    }

    pub fn for_openai(&self) -> Value {
        let kind = if self.status.is_server_error() { "server_error" } else { "invalid_request_error" };
        json!({ "error": { "message": self.message, "type": kind, "param": null, "code": self.code } })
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
        json!({ "type": "error", "error": { "type": kind, "message": self.message, "code": self.code } })
    }

    /// The response to a request for `uri`.
    pub fn at(self, uri: &Uri) -> Response {
        let body = if uri.path().starts_with("/v1/messages") { self.for_anthropic() } else { self.for_openai() };
        (self.status, Json(body)).into_response()
    }
}

impl From<&Error> for Failure {
    fn from(error: &Error) -> Self {
        match error {
            // Agents look for this code, or for these words, and then shorten their conversation.
            Error::PromptTooLong { tokens, context } => Failure {
                code: Some("context_length_exceeded"),
                ..Failure::invalid(format!(
                    "prompt is too long: {tokens} tokens > {} maximum, for a context of {context}",
                    context - 1
                ))
            },
            Error::Text(TextError::NoCandidate) => Failure::new(StatusCode::INTERNAL_SERVER_ERROR, error.to_string()),
            Error::EmptyPrompt | Error::Text(_) | Error::Engine(EngineError::UnknownToken { .. }) => {
                Failure::invalid(error.to_string())
            }
            _ => Failure::new(StatusCode::INTERNAL_SERVER_ERROR, error.to_string()),
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Failure::from(&error)
    }
}
