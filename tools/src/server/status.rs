//! `/models`, `/plan` and `/timings`, which describe the models and load none.

use std::sync::Arc;

use axum::{
    Json,
    extract::{Path, State},
    http::{StatusCode, Uri},
    response::{IntoResponse, Response},
    routing::{MethodRouter, get},
};
use serde_json::{Value, json};

use super::{Failure, Server, models::ModelStatus, protocols::merged};
use crate::progress;

/// Describes one model as JSON.
type View = fn(&Server, usize) -> Result<Value, Failure>;

/// Shows a view of the model that the path ends in, or else of the one that was used last.
pub fn of_model(view: View) -> MethodRouter<Arc<Server>> {
    get(async move |State(server): State<Arc<Server>>, name: Option<Path<String>>, uri: Uri| -> Response {
        let model = name.map_or_else(|| Ok(server.models.latest()), |name| server.models.find(Some(&name)));
        let shown = model.and_then(|model| view(&server, model));
        shown.map_or_else(|failure| failure.at(&uri), |shown| Json(shown).into_response())
    })
}

/// With the fields of both protocols.
pub fn model(server: &Server, model: usize) -> Result<Value, Failure> {
    let (name, loaded) = (&server.models.names[model], server.models.status(model).loaded);
    Ok(json!({
        "id": name,
        "object": "model",
        "type": "model",
        "display_name": name,
        "created": server.started,
        "created_at": "1970-01-01T00:00:00Z",
        "owned_by": "offload",
        "loaded": loaded.is_some(),
        "context_length": loaded.map(|loaded| loaded.context),
    }))
}

pub async fn models(State(server): State<Arc<Server>>) -> Json<Value> {
    let names = &server.models.names;
    let data: Vec<Value> = (0..names.len()).flat_map(|index| model(&server, index)).collect();
    Json(json!({ "object": "list", "data": data, "has_more": false, "first_id": names[0], "last_id": names.last() }))
}

pub fn plan(server: &Server, model: usize) -> Result<Value, Failure> {
    let absent = || Failure::new(StatusCode::NOT_FOUND, "the model is not loaded, so it has no plan yet");
    Ok(server.models.status(model).loaded.ok_or_else(absent)?.plan.clone())
}

pub fn timings(server: &Server, model: usize) -> Result<Value, Failure> {
    let ModelStatus { loaded, stats } = server.models.status(model);
    let state =
        json!({ "model": server.models.names[model], "loaded": loaded.is_some(), "progress": progress::json() });
    Ok(merged(stats.json(), state))
}
