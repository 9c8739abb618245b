//! Renders a plan as one web page, with no script and nothing to fetch.

use std::path::Path;

use anyhow::Result;
use minijinja::{Environment, value::Serde};
use offload::{Draft, placement::Plan};
use serde_json::{Value, json};

use super::{
    TENSOR_COLUMNS,
    layers::LayerLocation,
    overview::{BudgetUse, PlanOverview, USES},
    tensor_rows,
};
use crate::output::size;

/// Begins the file for [`write`].
pub fn draft(path: &Path) -> Result<Draft> {
    Ok(Draft::create(path, br#"<!doctype html><meta name="generator" content="offload plan">"#)?)
}

/// A cell's letter, its meaning, and its CSS classes, as in `partly gpu card1`.
fn location_fields(location: LayerLocation) -> Value {
    json!([location.letter(), location.meaning(), location.meaning().replace(':', " card")])
}

fn budget_fields(budget: &BudgetUse) -> Value {
    let mut parts = Vec::new();
    for (name, bytes) in USES.into_iter().zip(budget.parts).filter(|&(_, bytes)| bytes > 0) {
        let per_mille = 1e3 * bytes as f64 / budget.bytes() as f64;
        parts.push(json!({ "name": name, "size": size(bytes), "share": format!("{per_mille:.2}") }));
    }
    json!({ "label": budget.label.to_string(), "device": budget.device, "summary": budget.summary(), "parts": parts })
}

pub fn write(draft: Draft, overview: &PlanOverview, plan: &Plan) -> Result<()> {
    let layers = overview
        .layers
        .iter()
        .map(|(role, locations)| json!([role, Value::from_iter(locations.iter().map(|it| it.map(location_fields)))]));
    let count = overview.layers.first().map_or(0, |(_, locations)| locations.len());
    let fields = json!({
        "name": overview.name,
        "subtitle": overview.subtitle,
        "speeds": overview.speeds.each_ref().map(|(phase, rate, slowest)| json!([phase, format!("{rate:.1}"), slowest])),
        "basis": overview.basis,
        "alone": overview.alone,
        "advice": overview.advice,
        "budgets": Value::from_iter(overview.budgets.iter().map(budget_fields)),
        "ruler": Value::from_iter((0..count).step_by(10)),
        "layers": layers.collect::<Value>(),
        "legend": Value::from_iter(overview.legend().into_iter().map(location_fields)),
        "notes": overview.notes,
        "columns": TENSOR_COLUMNS,
        "tensors": Vec::from_iter(tensor_rows(plan)),
    });
    // The ending `.html` makes minijinja escape every value.
    let page = Environment::new().render_named_str("page.html", include_str!("page.html"), Serde(fields))?;
    Ok(draft.finish_with(&page)?)
}
