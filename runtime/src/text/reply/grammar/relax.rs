//! Relaxes a tool's JSON schema, for when it cannot be enforced as it is.

use std::collections::HashSet;

use llguidance::{
    derivre::{RegexAst, RegexBuilder},
    regex_to_lark,
};
use serde_json::{Map, Value};

use super::size::{NAMED_PARTS, PARTS, pointer};

pub(super) const TYPES: [&str; 7] = ["null", "boolean", "integer", "number", "string", "array", "object"];

/// Whether llguidance can compile `pattern`. It cannot compile lookarounds or backreferences.
fn is_regular(pattern: &str) -> bool {
    RegexBuilder::new().mk(&RegexAst::SearchRegex(regex_to_lark(pattern, "dw"))).is_ok()
}

/// `schema` without the patterns that cannot be compiled, and the references that lead nowhere.
pub(super) fn pruned(schema: &Value) -> Value {
    let mut pruned = schema.clone();
    // Definitions that nothing refers to have not been paid for, and are not looked at.
    let (mut pointers, mut seen) = (vec![String::new()], HashSet::new());
    while let Some(pointer) = pointers.pop() {
        let is_new = seen.insert(pointer.clone());
        if is_new && let Some(target) = pruned.pointer_mut(&pointer) {
            prune(target, schema, &mut pointers);
        }
    }
    pruned
}

/// Adds the targets of its references to `pointers`.
fn prune(schema: &mut Value, root: &Value, pointers: &mut Vec<String>) {
    if let Value::Array(schemas) = schema {
        for schema in schemas {
            prune(schema, root, pointers);
        }
        return;
    }
    let Value::Object(keywords) = schema else { return };
    let target = |reference: &Value| pointer(reference.as_str()?).filter(|pointer| root.pointer(pointer).is_some());
    pointers.extend(keywords.get("$ref").and_then(target));
    keywords.retain(|keyword, value| match keyword.as_str() {
        "pattern" => value.as_str().is_some_and(is_regular),
        "$ref" => target(value).is_some(),
        _ => true,
    });
    let patterns = keywords.get("patternProperties").and_then(Value::as_object);
    if patterns.is_some_and(|patterns| !patterns.keys().all(|pattern| is_regular(pattern))) {
        keywords.shift_remove("patternProperties");
        keywords.insert("additionalProperties".into(), true.into());
    }
    for (keyword, value) in keywords {
        let keyword = keyword.as_str();
        if NAMED_PARTS.contains(&keyword) {
            for schema in value.as_object_mut().into_iter().flat_map(Map::values_mut) {
                prune(schema, root, pointers);
            }
        } else if PARTS.contains(&keyword) || ["allOf", "anyOf", "oneOf"].contains(&keyword) {
            prune(value, root, pointers);
        }
    }
}

/// Only the types, property names and enums of `schema`, to a depth of `levels`.
pub(super) fn outline(schema: &Value, levels: usize) -> Value {
    let mut kept = Map::new();
    let Some(deeper) = levels.checked_sub(1) else { return kept.into() };
    for (keyword, value) in schema.as_object().into_iter().flatten() {
        let value = match (keyword.as_str(), value) {
            ("type", Value::String(name)) if TYPES.contains(&name.as_str()) => value.clone(),
            ("required", Value::Array(names)) => names.iter().filter(|name| name.is_string()).cloned().collect(),
            ("enum", Value::Array(choices)) if !choices.is_empty() => value.clone(),
            ("items", Value::Object(_)) => outline(value, deeper),
            ("properties", Value::Object(properties)) => {
                properties.iter().map(|(name, schema)| (name.clone(), outline(schema, deeper))).collect()
            }
            _ => continue,
        };
        kept.insert(keyword.clone(), value);
    }
    kept.into()
}
