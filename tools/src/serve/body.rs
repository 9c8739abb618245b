//! Reads a request's body, within limits on its size, its time, and the count and nesting of its values.

use std::time::Duration;

use axum::{
    Json,
    body::Bytes,
    extract::{FromRequest, Request},
    http::StatusCode,
};
use bytesize::ByteSize;
use serde::de::DeserializeOwned;

use super::Failure;

/// A client that stalls holds up those that wait to be read.
const PATIENCE: Duration = Duration::from_secs(60);
/// serde_json refuses more, in words that do not name the cause.
const MOST_DEPTH: usize = 127;
/// A value of two bytes takes a hundred once it is parsed. This leaves room for a prompt of a million token ids.
const MOST_VALUES: usize = 2_000_000;

/// The router's `DefaultBodyLimit` must be `limit`.
pub async fn read(request: Request, limit: ByteSize) -> Result<Bytes, Failure> {
    let body = tokio::time::timeout(PATIENCE, Bytes::from_request(request, &())).await.map_err(|_| {
        Failure::new(StatusCode::REQUEST_TIMEOUT, format!("the request did not arrive within {} s", PATIENCE.as_secs()))
    })?;
    body.map_err(|rejection| match rejection.status() {
        status @ StatusCode::PAYLOAD_TOO_LARGE => {
            Failure::new(status, format!("the request is larger than {limit}; see --max-request"))
        }
        status => Failure::new(status, rejection.body_text()),
    })
}

pub fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T, Failure> {
    // `curl -d @FILE` sends a file as it was saved.
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    if body.starts_with(b"\xff\xfe") || body.starts_with(b"\xfe\xff") {
        return Err(Failure::invalid("the request is UTF-16; send it as UTF-8"));
    }
    check_shape(body)?;
    Json::from_bytes(body).map(|Json(body)| body).map_err(|rejection| Failure::invalid(rejection.body_text()))
}

/// Refuses JSON with too many values, or too deep, before anything is allocated for it.
fn check_shape(json: &[u8]) -> Result<(), Failure> {
    let (mut depth, mut values, mut in_string, mut bytes) = (0usize, 0, false, json.iter());
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => in_string = !in_string,
            b'\\' => _ = bytes.next(),
            _ if in_string => continue,
            b'[' | b'{' => (depth, values) = (depth + 1, values + 1),
            b']' | b'}' => depth = depth.saturating_sub(1),
            b',' => values += 1,
            _ => continue,
        }
        if depth > MOST_DEPTH {
            return Err(Failure::invalid(format!("the request is nested more than {MOST_DEPTH} deep")));
        }
        if values > MOST_VALUES {
            return Err(Failure::invalid(format!("the request has more than {MOST_VALUES} JSON values")));
        }
    }
    Ok(())
}
