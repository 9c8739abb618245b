//! `/metrics`, in Prometheus's text format.

use std::sync::Arc;

use axum::{extract::State, http::header::CONTENT_TYPE, response::IntoResponse};
use offload::engine::PhaseTotals;

use super::{Server, models::ModelStatus, stats::ModelStats};
use crate::timing::PHASES;

/// A name, what it means, and how to read it. A name that ends in `_total` is a counter's.
type Metric<T> = (&'static str, &'static str, fn(&T) -> f64);

const MODEL_METRICS: [Metric<ModelStats>; 10] = [
    ("answers_running", "Answers that are being worked on.", |it| it.running as f64),
    ("answers_waiting", "Answers that wait for room, or for their model.", |it| it.waiting as f64),
    ("requests_answered_total", "Requests that were answered.", |it| it.answered as f64),
    ("requests_cancelled_total", "Requests whose client left.", |it| it.cancelled as f64),
    ("prompt_tokens_total", "Tokens of prompts, cached or not.", |it| it.prompt_tokens as f64),
    ("cached_tokens_total", "Tokens of prompts that a cache had.", |it| it.cached_tokens as f64),
    ("generated_tokens_total", "Tokens of answers.", |it| it.generated_tokens as f64),
    ("drafted_tokens_total", "Tokens that were drafted.", |it| it.drafted_tokens as f64),
    ("accepted_tokens_total", "Drafted tokens that were right.", |it| it.accepted_tokens as f64),
    ("model_loads_total", "Times that the model was loaded.", |it| it.loads as f64),
];
const TIER_METRICS: [Metric<PhaseTotals>; 3] = [
    ("tier_busy_seconds_total", "Time that a tier worked.", |it| it.busy_s),
    ("tier_wait_seconds_total", "Time that a tier waited for others.", |it| it.wait_s.max(0.0)),
    ("tier_read_bytes_total", "Bytes that a tier read.", |it| it.bytes_read as f64),
];
const LOADED: Metric<ModelStatus> = ("model_loaded", "Whether the model is loaded.", |it| it.loaded.is_some().into());

fn label(name: &str, value: &str) -> String {
    format!("{name}=\"{}\"", value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n"))
}

/// A metric's header, and a line for each of these sources with its labels.
fn render<T>((name, help, read): Metric<T>, sources: &[(String, &T)]) -> String {
    let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
    let mut text = format!("# HELP offload_{name} {help}\n# TYPE offload_{name} {kind}\n");
    for (labels, source) in sources {
        text += &format!("offload_{name}{{{labels}}} {}\n", read(source));
    }
    text
}

pub async fn metrics(State(server): State<Arc<Server>>) -> impl IntoResponse {
    let statuses: Vec<ModelStatus> = (0..server.models.names.len()).map(|model| server.models.status(model)).collect();
    let models: Vec<_> = server.models.names.iter().map(|name| label("model", name)).zip(&statuses).collect();
    let stats: Vec<_> = models.iter().map(|(labels, status)| (labels.clone(), &status.stats)).collect();
    let mut phases = Vec::new();
    for (model, stats) in &stats {
        for tier in &stats.tiers {
            let labels =
                |phase| format!("{model},{},{}", label("tier", &tier.label.to_string()), label("phase", phase));
            phases.extend(PHASES.map(labels).into_iter().zip(&tier.phases));
        }
    }
    let of_models = MODEL_METRICS.map(|metric| render(metric, &stats)).concat();
    let of_tiers = TIER_METRICS.map(|metric| render(metric, &phases)).concat();
    ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], render(LOADED, &models) + &of_models + &of_tiers)
}
