//! Checks the API key, `Host` and `Origin`, so that strangers and their web pages cannot use the server.

use std::{net::IpAddr, sync::Arc};

use axum::{
    extract::{Request, State},
    http::{HeaderMap, HeaderValue, Method, StatusCode, header, uri::Authority},
    middleware::Next,
    response::{IntoResponse, Response},
};

use crate::server::{Failure, page};

/// The key, host names and CORS origins that the server accepts.
pub struct AccessControl {
    pub key: Option<String>,
    /// On loopback, the names to answer to beside loopback's own. Elsewhere the key protects, and any name will do.
    pub hosts: Option<Vec<String>>,
    /// Where other web pages than ours may come from. `*` stands for anywhere.
    pub origins: Vec<String>,
}

/// Compares in constant time.
fn is_same(given: &str, key: &str) -> bool {
    let difference =
        given.bytes().zip(key.bytes()).fold(0, |difference, (a, b)| std::hint::black_box(difference | (a ^ b)));
    given.len() == key.len() && difference == 0
}

/// The answer to a CORS preflight request, which a browser sends without the key.
fn preflight(asked: &HeaderMap) -> Response {
    let allowed = [("access-control-allow-methods", "GET, POST"), ("access-control-max-age", "600")];
    let mut response = (StatusCode::NO_CONTENT, allowed).into_response();
    if let Some(names) = asked.get(header::ACCESS_CONTROL_REQUEST_HEADERS) {
        response.headers_mut().insert(header::ACCESS_CONTROL_ALLOW_HEADERS, names.clone());
    }
    response
}

impl AccessControl {
    pub async fn check(State(guard): State<Arc<AccessControl>>, request: Request, next: Next) -> Response {
        let origin = request.headers().get(header::ORIGIN).filter(|origin| guard.admits(origin)).cloned();
        let mut response = if origin.is_some() && request.method() == Method::OPTIONS {
            preflight(request.headers())
        } else if let Some(failure) = guard.refusal(request.headers(), request.uri().path(), origin.is_some()) {
            failure.at(request.uri())
        } else {
            next.run(request).await
        };
        if let Some(origin) = origin {
            response.headers_mut().insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
            response.headers_mut().insert(header::VARY, HeaderValue::from_static("Origin"));
        }
        response
    }

    fn admits(&self, origin: &HeaderValue) -> bool {
        self.origins.iter().any(|allowed| allowed == "*" || origin == allowed)
    }

    fn refusal(&self, headers: &HeaderMap, path: &str, is_admitted: bool) -> Option<Failure> {
        let header = |name| headers.get(name).map(|value| value.to_str().unwrap_or_default());
        let host = header("host").unwrap_or_default();
        if !self.answers_to(host) {
            return Some(Failure::new(StatusCode::FORBIDDEN, "the Host header names another server; see --allow-host"));
        }
        // A page may post to any address, even though it cannot read the answer.
        let page = header("origin").filter(|&origin| origin == "null" || origin.starts_with("http"));
        let is_foreign = page.is_some_and(|origin| origin.split_once("://").is_none_or(|(_, from)| from != host));
        if self.key.is_none() && is_foreign && !is_admitted {
            return Some(Failure::new(
                StatusCode::FORBIDDEN,
                "requests from other web pages are refused; see --allow-origin",
            ));
        }
        let is_public = matches!(path, "/health" | "/v1/health") || page::has(path);
        let key = self.key.as_deref().filter(|_| !is_public)?;
        let bearer = header("authorization").and_then(|value| value.split_once(' '));
        let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, token)| token);
        let is_known = bearer.into_iter().chain(header("x-api-key")).any(|given| is_same(given, key));
        (!is_known).then(|| Failure::new(StatusCode::UNAUTHORIZED, "the API key is missing or wrong"))
    }

    /// Guards against DNS rebinding: a page whose own name has been pointed at loopback still sends that name.
    fn answers_to(&self, host: &str) -> bool {
        let Some(allowed) = &self.hosts else { return true };
        host.parse::<Authority>().is_ok_and(|authority| {
            let name = authority.host().trim_matches(['[', ']']);
            let mut names = allowed.iter().map(String::as_str).chain(["localhost"]);
            name.parse().is_ok_and(|address: IpAddr| address.is_loopback())
                || names.any(|allowed| allowed.eq_ignore_ascii_case(name))
        })
    }
}
