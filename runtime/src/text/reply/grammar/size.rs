//! Bounds what a JSON schema will cost, before llguidance compiles it.
//!
//! llguidance copies a schema into each branch of another that it must meet, and follows references by recursion. It
//! limits neither, so a small schema could exhaust memory or the stack.

use std::collections::{HashMap, HashSet};

use serde_json::{Map, Value};

use super::refused;
use crate::text::TextError;

/// Subschemas in one schema. No chain of references is longer, which bounds the stack.
pub(super) const MAX_SUBSCHEMAS: usize = 5_000;
/// Properties of one object. They take quadratic time.
const MAX_PROPERTIES: usize = 1_000;
/// Nodes in all the schemas of one grammar.
const MAX_NODES: usize = 200_000;
/// What a schema costs before it has any keywords.
const BASE_NODES: usize = 20;
/// So much of a constant or a name counts as a node.
const NODE_BYTES: usize = 16;
const NODES_PER_PATTERN_BYTE: usize = 4;
const NODES_PER_UNICODE_CLASS: usize = 500;
const COMPARISONS_PER_NODE: f64 = 1024.0;
const NODES_PER_REMAINDER: f64 = 10.0;

/// Keywords whose value is a schema for a part of the value, or a list of such schemas.
pub(super) const PARTS: [&str; 4] = ["items", "prefixItems", "additionalItems", "additionalProperties"];
/// Keywords whose value has such a schema for each name.
pub(super) const NAMED_PARTS: [&str; 2] = ["properties", "patternProperties"];
const SCALAR_KEYWORDS: [&str; 3] = ["type", "required", "format"];

/// The JSON pointer to what a `$ref` names. llguidance reads no escapes in it.
pub(super) fn pointer(reference: &str) -> Option<String> {
    let path = reference.strip_prefix('#')?;
    Some(if path == "/" { String::new() } else { path.replace('~', "~0") })
}

/// The number of schema nodes that a grammar may still have.
pub(super) struct NodeBudget(usize);

impl NodeBudget {
    pub fn new() -> Self {
        NodeBudget(MAX_NODES)
    }

    /// Subtracts the estimated cost of `schema`, or refuses it and subtracts nothing.
    pub fn spend(&mut self, schema: &Value) -> Result<(), TextError> {
        let mut estimator = SizeEstimator { root: schema, referenced: HashMap::new(), subschemas: 0 };
        let own = estimator.size(schema)?.nodes;
        let nodes = own + estimator.referenced.values().map(|size| size.nodes).sum::<f64>();
        let cost = nodes + BASE_NODES as f64;
        if cost > self.0 as f64 {
            return Err(refused(format!("it expands past the limit of {MAX_NODES} nodes")));
        }
        self.0 -= cost as usize;
        Ok(())
    }
}

/// Upper bounds on a compiled schema's size. They grow exponentially, so they are floats.
#[derive(Clone, Copy)]
struct SchemaSize {
    /// With each reference as one node.
    nodes: f64,
    /// With each reference replaced by what it names.
    inlined: f64,
    /// How many copies it makes of a schema that it meets.
    branches: f64,
    /// Whether it has a schema for unnamed properties, which is copied into each property that it meets.
    is_open: bool,
}

impl SchemaSize {
    fn leaf(nodes: usize) -> SchemaSize {
        SchemaSize { nodes: nodes as f64, inlined: nodes as f64, branches: 1.0, is_open: false }
    }

    /// With the schema of one of its parts.
    fn holding(self, part: SchemaSize) -> SchemaSize {
        SchemaSize { branches: self.branches.max(part.branches), ..self.or(part) }
    }

    fn or(self, other: SchemaSize) -> SchemaSize {
        SchemaSize {
            nodes: self.nodes + other.nodes,
            inlined: self.inlined + other.inlined,
            branches: self.branches + other.branches,
            is_open: self.is_open || other.is_open,
        }
    }

    /// With the work of comparing its branches in pairs.
    fn compared(self) -> SchemaSize {
        self.holding(SchemaSize::leaf((self.nodes * self.nodes / COMPARISONS_PER_NODE) as usize))
    }

    fn and(self, other: SchemaSize) -> SchemaSize {
        let copied =
            |one: SchemaSize, into: SchemaSize| one.inlined * if one.is_open { into.inlined } else { into.branches };
        let nodes = copied(self, other) + copied(other, self);
        SchemaSize { nodes, inlined: nodes, branches: self.branches * other.branches, ..self.or(other) }
    }
}

pub(super) fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

fn constant_nodes(value: &Value) -> Result<usize, TextError> {
    Ok(1 + match value {
        Value::String(text) => text.len() / NODE_BYTES,
        Value::Array(items) => items.iter().map(constant_nodes).sum::<Result<_, _>>()?,
        Value::Object(fields) => {
            check_properties(fields.len())?;
            let field = |(key, value): (&String, _)| Ok(key.len() / NODE_BYTES + constant_nodes(value)?);
            fields.iter().map(field).sum::<Result<_, TextError>>()?
        }
        _ => 0,
    })
}

/// Each item of a constant list gets its own copy of a schema for items.
fn constant(value: &Value) -> Result<SchemaSize, TextError> {
    let size = SchemaSize::leaf(constant_nodes(value)?);
    Ok(if value.is_array() || value.is_object() { SchemaSize { branches: size.nodes, ..size } } else { size })
}

/// A class such as `\p{L}` stands for hundreds of ranges.
fn pattern_nodes(pattern: &str) -> usize {
    let classes = pattern.matches("\\p").count() + pattern.matches("\\P").count();
    1 + pattern.len() * NODES_PER_PATTERN_BYTE + classes * NODES_PER_UNICODE_CLASS
}

/// The lexer has a state for each remainder of the divisor's digits. Divisors that meet are multiplied.
fn multiples(divisor: f64) -> SchemaSize {
    let mut remainders = divisor.abs();
    while remainders.fract() > 0.0 {
        remainders *= 10.0;
    }
    let nodes = 1.0 + remainders * NODES_PER_REMAINDER;
    SchemaSize { nodes, inlined: nodes, branches: remainders.max(1.0), is_open: false }
}

fn check_properties(count: usize) -> Result<(), TextError> {
    if count > MAX_PROPERTIES {
        return Err(refused(format!("an object has more than the limit of {MAX_PROPERTIES} properties")));
    }
    Ok(())
}

fn is_bound(keyword: &str) -> bool {
    ["min", "max", "exclusiveM"].iter().any(|start| keyword.starts_with(start))
}

/// Estimates a schema's compiled size, following each reference once.
struct SizeEstimator<'a> {
    root: &'a Value,
    referenced: HashMap<&'a str, SchemaSize>,
    subschemas: usize,
}

impl<'a> SizeEstimator<'a> {
    fn size(&mut self, schema: &'a Value) -> Result<SchemaSize, TextError> {
        self.subschemas += 1;
        if self.subschemas > MAX_SUBSCHEMAS {
            return Err(refused(format!("it has more than the limit of {MAX_SUBSCHEMAS} subschemas")));
        }
        let Some(keywords) = schema.as_object() else { return Ok(SchemaSize::leaf(1)) };
        // A value must meet every one of these.
        let mut conditions = Vec::from_iter(self.own_size(keywords)?);
        for (keyword, value) in keywords {
            match keyword.as_str() {
                "$ref" => conditions.push(self.reference(value.as_str().unwrap_or_default())?),
                "const" => conditions.push(constant(value)?),
                "allOf" => conditions.extend(self.sizes(list(value))?),
                "anyOf" => conditions.extend(self.sizes(list(value))?.into_iter().reduce(SchemaSize::or)),
                "oneOf" => conditions
                    .extend(self.sizes(list(value))?.into_iter().reduce(SchemaSize::or).map(SchemaSize::compared)),
                "enum" => {
                    let constants = list(value).iter().map(constant).collect::<Result<Vec<_>, _>>()?;
                    conditions.extend(constants.into_iter().reduce(SchemaSize::or));
                }
                _ => {}
            }
        }
        Ok(conditions.into_iter().reduce(SchemaSize::and).unwrap_or(SchemaSize::leaf(1)))
    }

    fn sizes(&mut self, schemas: impl IntoIterator<Item = &'a Value>) -> Result<Vec<SchemaSize>, TextError> {
        schemas.into_iter().map(|schema| self.size(schema)).collect()
    }

    fn reference(&mut self, reference: &'a str) -> Result<SchemaSize, TextError> {
        if !self.referenced.contains_key(reference) {
            // This stands in while the reference is followed, which ends a cycle.
            self.referenced.insert(reference, SchemaSize::leaf(1));
            let target = pointer(reference).and_then(|pointer| self.root.pointer(&pointer));
            let size = self.size(target.unwrap_or(&Value::Null))?;
            self.referenced.insert(reference, size);
        }
        Ok(SchemaSize { nodes: 1.0, ..self.referenced[reference] })
    }

    /// That of the keywords which describe the value directly, if there are any.
    fn own_size(&mut self, keywords: &'a Map<String, Value>) -> Result<Option<SchemaSize>, TextError> {
        let mut sizes = Vec::new();
        let mut properties = 0;
        for (keyword, value) in keywords {
            let keyword = keyword.as_str();
            if NAMED_PARTS.contains(&keyword)
                && let Some(named) = value.as_object()
            {
                properties += named.len();
                let name_bytes: usize = named.keys().map(String::len).sum();
                // Patterns are compared in pairs.
                let pattern_nodes =
                    named.keys().map(|name| pattern_nodes(name)).sum::<usize>().saturating_mul(named.len());
                let is_open = keyword == "patternProperties";
                let names = SchemaSize::leaf(if is_open { pattern_nodes } else { name_bytes / NODE_BYTES });
                sizes.push(SchemaSize { is_open, ..names });
                sizes.extend(self.sizes(named.values())?);
            } else if PARTS.contains(&keyword) {
                let part = self.sizes(list(value))?.into_iter().reduce(SchemaSize::or);
                let is_open = keyword == "additionalProperties" && value.is_object();
                sizes.extend(part.map(|part| SchemaSize { is_open: is_open || part.is_open, ..part }));
            } else if let ("pattern", Some(pattern)) = (keyword, value.as_str()) {
                sizes.push(SchemaSize::leaf(pattern_nodes(pattern)));
            } else if let ("multipleOf", Some(divisor)) = (keyword, value.as_f64()) {
                sizes.push(multiples(divisor));
            } else if SCALAR_KEYWORDS.contains(&keyword) || is_bound(keyword) {
                sizes.push(SchemaSize::leaf(constant_nodes(value)?));
            }
        }
        check_properties(properties.max(keywords.get("required").map_or(0, |names| list(names).len())))?;
        let Some(mut size) = sizes.into_iter().reduce(SchemaSize::holding) else { return Ok(None) };
        if keywords.contains_key("minProperties") || keywords.contains_key("maxProperties") {
            // llguidance then writes the object out once for each optional property.
            size = size.holding(SchemaSize::leaf(properties * properties));
        }
        if keywords.contains_key("patternProperties") && keywords.contains_key("properties") {
            size = size.and(SchemaSize { branches: properties as f64, ..SchemaSize::leaf(1) });
        }
        // Each type in a list of them is compiled with all the other keywords, even if it is named twice.
        let types = keywords.get("type").map_or(&[][..], list);
        if types.iter().collect::<HashSet<_>>().len() < types.len() {
            return Err(refused("`type` names a type twice"));
        }
        Ok(Some(size))
    }
}
