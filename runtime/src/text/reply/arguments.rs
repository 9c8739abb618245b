//! Converts a tool call's arguments from the model's text to JSON, using the types in the tool's schema.

use serde_json::Value;

/// Finds where a JSON object ends, as its text arrives.
#[derive(Clone, Copy, Default)]
pub(super) struct ObjectEnd {
    depth: usize,
    in_string: bool,
    is_escaped: bool,
}

impl ObjectEnd {
    /// How much of `text` completes the object, if it does.
    pub fn find(&mut self, text: &str) -> Option<usize> {
        for (index, byte) in text.bytes().enumerate() {
            match byte {
                _ if self.is_escaped => self.is_escaped = false,
                b'"' => self.in_string = !self.in_string,
                b'\\' => self.is_escaped = self.in_string,
                b'{' if !self.in_string => self.depth += 1,
                b'}' if !self.in_string => self.depth -= 1,
                _ => {}
            }
            if self.depth == 0 {
                return Some(index + 1);
            }
        }
        None
    }
}

/// A schema, and those that it combines or refers to. `root` is where its references point.
pub(super) fn branches<'a>(schema: &'a Value, root: &'a Value) -> Vec<&'a Value> {
    /// References may form a loop.
    const MAX_VISITS: usize = 64;
    let (mut branches, mut schemas) = (Vec::new(), vec![schema]);
    for _ in 0..MAX_VISITS {
        let Some(schema) = schemas.pop() else { break };
        branches.push(schema);
        schemas.extend(["anyOf", "oneOf", "allOf"].into_iter().flat_map(|key| items(&schema[key])));
        schemas.extend(schema["$ref"].as_str().and_then(|path| root.pointer(path.strip_prefix('#')?)));
    }
    branches
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// The values of a schema's own `enum` or `const`.
pub(super) fn listed_values(schema: &Value) -> impl Iterator<Item = &Value> {
    items(&schema["enum"]).chain(schema.get("const"))
}

/// The names in a schema's own `type`.
pub(super) fn named_types(schema: &Value) -> impl Iterator<Item = &str> {
    items(&schema["type"]).chain([&schema["type"]]).filter_map(Value::as_str)
}

fn type_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

/// The JSON types that any of a schema's [`branches`] allows.
pub(super) fn types<'a>(schema: &'a Value, root: &'a Value) -> Vec<&'a str> {
    let mut types = Vec::new();
    for branch in branches(schema, root) {
        types.extend(named_types(branch));
        for value in listed_values(branch) {
            types.push(type_of(value));
        }
    }
    types
}

pub(super) fn is_string(types: &[&str]) -> bool {
    !types.is_empty() && types.iter().all(|&name| name == "string")
}

/// The value that `text` stands for, where the schema allows `types`. Text that fits none of them stays a string.
pub(super) fn typed(text: &str, types: &[&str]) -> Value {
    // Some templates show earlier arguments as Python prints them.
    let json = match text.trim() {
        "True" => "true",
        "False" => "false",
        "None" => "null",
        other => other,
    };
    let fits = |value: &Value| match value {
        _ if !types.contains(&"string") => true,
        // Its quotes are part of it.
        Value::String(_) => false,
        Value::Number(_) if types.contains(&"integer") => true,
        other => types.contains(&type_of(other)),
    };
    serde_json::from_str(json).ok().filter(fits).unwrap_or_else(|| text.into())
}

/// `text` as it stands inside a JSON string.
pub(super) fn escaped(text: &str) -> String {
    let quoted = Value::from(text).to_string();
    quoted[1..quoted.len() - 1].to_owned()
}
