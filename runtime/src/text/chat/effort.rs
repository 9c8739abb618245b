//! Maps a requested `reasoning_effort` to the nearest that the chat template accepts.

use serde_json::{Map, Value};

/// The protocols' words, from the least effort to the most.
const EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];
/// A template may pass these on to its model without naming them.
const USUAL_EFFORTS: [&str; 3] = ["low", "medium", "high"];
/// The variable that callers set, and then what other templates call it.
const NAMES: [&str; 3] = ["reasoning_effort", "thinking_effort", "reasoning_strength"];

/// Mistral's templates have no switch for thinking but the effort, which they write into the model's settings.
pub(super) fn follow_switch(source: &str, variables: &mut Map<String, Value>) {
    if let Some(thinks) = variables.get("enable_thinking").and_then(Value::as_bool)
        && source.contains("[MODEL_SETTINGS]")
    {
        variables.entry(NAMES[0]).or_insert(if thinks { "high" } else { "none" }.into());
    }
}

/// Whether a template takes each of [`EFFORTS`].
pub(super) struct Efforts([bool; EFFORTS.len()]);

impl Efforts {
    /// `renders` says whether the template, whose text is `source`, works with some variables.
    pub fn probe(source: &str, renders: impl Fn(Map<String, Value>) -> bool) -> Self {
        let has_effort = NAMES.iter().any(|name| source.contains(name));
        Efforts(EFFORTS.map(|effort| {
            let is_named = ['"', '\''].iter().any(|quote| source.contains(&format!("{quote}{effort}{quote}")));
            let variables = NAMES.iter().map(|&name| (name.to_owned(), effort.into())).collect();
            has_effort && (is_named || USUAL_EFFORTS.contains(&effort)) && renders(variables)
        }))
    }

    /// Of two that are equally near, the higher is taken. A word that no protocol has is left as it is.
    pub fn fit(&self, variables: &mut Map<String, Value>) {
        let [own_name, other_names @ ..] = NAMES;
        let Some(asked) = variables.get(own_name).and_then(|word| EFFORTS.iter().position(|each| word == each)) else {
            return;
        };
        let taken = (0..EFFORTS.len()).rev().filter(|&index| self.0[index]);
        let Some(nearest) = taken.min_by_key(|index| index.abs_diff(asked)) else { return };
        variables.insert(own_name.into(), EFFORTS[nearest].into());
        for name in other_names {
            variables.entry(name).or_insert(EFFORTS[nearest].into());
        }
    }
}
