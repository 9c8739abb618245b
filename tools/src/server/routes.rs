//! Maps the server's paths to their handlers.

use std::{future, sync::Arc};

use axum::{
    Json, Router,
    http::{StatusCode, Uri},
    middleware,
    routing::{get, post},
};
use serde_json::json;

use super::{
    Failure, Server,
    handler::answer,
    http::AccessControl,
    metrics::metrics,
    page,
    protocols::{ChatCompletions, Completions, Embeddings, FillInMiddle, Messages, Responses},
    status::{self, of_model},
    tokens,
};

/// Each path is served with `/v1` and without, since clients differ on whether a base address has it.
pub fn routes(server: Server, guard: AccessControl) -> Router {
    let refuse = |status, cause: &'static str| move |uri: Uri| future::ready(Failure::new(status, cause).at(&uri));
    let mut router = page::routes();
    for (path, handler) in [
        ("/chat/completions", post(answer::<ChatCompletions>)),
        ("/completions", post(answer::<Completions>)),
        ("/responses", post(answer::<Responses>)),
        ("/messages", post(answer::<Messages>)),
        ("/embeddings", post(answer::<Embeddings>)),
        ("/infill", post(answer::<FillInMiddle>)),
        ("/messages/count_tokens", post(tokens::count)),
        ("/tokenize", post(tokens::tokenize)),
        ("/detokenize", post(tokens::detokenize)),
        ("/models", get(status::models)),
        ("/models/{*name}", of_model(status::model)),
        ("/plan", of_model(status::plan)),
        ("/plan/{*name}", of_model(status::plan)),
        ("/timings", of_model(status::timings)),
        ("/timings/{*name}", of_model(status::timings)),
        ("/metrics", get(metrics)),
        ("/health", get(async || Json(json!({ "status": "ok" })))),
    ] {
        router = router.route(&format!("/v1{path}"), handler.clone()).route(path, handler);
    }
    router
        .fallback(refuse(StatusCode::NOT_FOUND, "this path is not served here"))
        .method_not_allowed_fallback(refuse(StatusCode::METHOD_NOT_ALLOWED, "this path takes another method"))
        .layer(middleware::from_fn_with_state(Arc::new(guard), AccessControl::check))
        .with_state(Arc::new(server))
}
