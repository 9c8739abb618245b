//! The grammar of arguments in [Gemma's notation](crate::text::reply::bare_keys), from their JSON schema.
//!
//! llguidance knows schemas only for JSON, so it is left just the numbers.

use std::{collections::HashMap, ptr};

use serde_json::{Map, Value};

use super::{
    lark::Lark,
    refused,
    relax::TYPES,
    size::{list, pointer},
};
use crate::text::{
    TextError,
    reply::bare_keys::{QUOTE, needs_no_quotes, sort_fields},
};

/// Of the schemas that one value must meet through `$ref` and `allOf`, no more are looked at.
const MAX_CONDITIONS: usize = 64;
/// A bound on a length above this is passed over, or lowered to it.
const LONGEST_COUNTED: u64 = 1 << 16;
const NUMBER_KEYWORDS: [&str; 5] = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"];
/// A schema with nothing else only refers to others.
const INERT_KEYWORDS: [&str; 5] = ["$ref", "allOf", "title", "description", "default"];
/// A key that no schema names, with its colon.
const FREE_KEY: &str = r"/[A-Za-z0-9_][A-Za-z0-9_.\-]*:/";
const COMMA: &str = r#"",""#;

/// The expression for a tool's arguments.
pub(super) fn arguments(lark: &mut Lark<'_>, parameters: &Value) -> Result<String, TextError> {
    let conditions = Conditions::of(parameters, parameters);
    let mut writer = ArgumentGrammar { lark, root: parameters, rules: HashMap::new() };
    let branches: Vec<_> = conditions.branches().iter().map(|branch| Conditions::of(branch, parameters)).collect();
    let shapes = if branches.is_empty() { vec![conditions] } else { branches };
    let objects = shapes.iter().map(|shape| writer.object(shape, false));
    Ok(any_of(objects.collect::<Result<_, _>>()?))
}

fn any_of(expressions: Vec<String>) -> String {
    format!("({})", expressions.join(" | "))
}

/// The schemas that one value must all meet. Where several have a keyword, the first counts.
struct Conditions<'a>(Vec<&'a Value>);

impl<'a> Conditions<'a> {
    fn of(schema: &'a Value, root: &'a Value) -> Self {
        let (mut found, mut waiting) = (Vec::new(), vec![schema]);
        for _ in 0..MAX_CONDITIONS {
            let Some(schema) = waiting.pop() else { break };
            let mut keywords = schema.as_object().into_iter().flat_map(Map::keys);
            if keywords.any(|keyword| !INERT_KEYWORDS.contains(&keyword.as_str())) {
                found.push(schema);
            }
            waiting.extend(schema["allOf"].as_array().into_iter().flatten().rev().take(MAX_CONDITIONS));
            waiting.extend(schema["$ref"].as_str().and_then(pointer).and_then(|pointer| root.pointer(&pointer)));
        }
        Conditions(found)
    }

    fn all(&self, keyword: &str) -> impl Iterator<Item = &'a Value> {
        self.0.iter().filter_map(move |schema| schema.get(keyword))
    }

    fn get(&self, keyword: &str) -> Option<&'a Value> {
        self.all(keyword).next()
    }

    /// Its alternatives, unless it has a shape of its own that they only narrow.
    fn branches(&self) -> &'a [Value] {
        let has_shape = self.get("properties").or(self.get("items")).is_some();
        let branches = self.get("anyOf").or(self.get("oneOf")).and_then(Value::as_array);
        branches.filter(|_| !has_shape).map_or(&[], Vec::as_slice)
    }

    fn types(&self) -> Vec<&'a str> {
        let named = self.get("type").map_or(&[][..], list).iter().filter_map(Value::as_str);
        let mut types: Vec<&str> = named.filter(|name| TYPES.contains(name)).collect();
        if types.is_empty() {
            types.extend(self.get("properties").map(|_| "object"));
            types.extend(self.get("items").map(|_| "array"));
        }
        if types.is_empty() {
            types.extend(TYPES.into_iter().filter(|&name| name != "integer"));
        }
        types
    }

    /// The least and the most of something.
    fn bounds(&self, [least, most]: [&str; 2]) -> Result<(u64, Option<u64>), TextError> {
        let bound = |keyword| self.get(keyword).and_then(Value::as_u64);
        let low = bound(least).unwrap_or(0).min(LONGEST_COUNTED);
        let high = bound(most).filter(|&high| high <= LONGEST_COUNTED);
        if high.is_some_and(|high| high < low) {
            return Err(refused(format!("`{most}` is below `{least}`")));
        }
        Ok((low, high))
    }
}

fn repeated(least: u64, most: Option<u64>) -> String {
    format!("{{{least},{}}}", most.map_or(String::new(), |most| most.to_string()))
}

/// Writes the grammar of one tool's arguments in Gemma's notation. Each method returns a Lark expression.
struct ArgumentGrammar<'a, 'b> {
    lark: &'a mut Lark<'b>,
    root: &'a Value,
    /// The rule for each list of conditions, by their addresses. This also ends a cycle of references.
    rules: HashMap<Vec<*const Value>, String>,
}

impl<'a> ArgumentGrammar<'a, '_> {
    fn value(&mut self, schema: &'a Value) -> Result<String, TextError> {
        let conditions = Conditions::of(schema, self.root);
        let addresses: Vec<_> = conditions.0.iter().map(|&schema| ptr::from_ref(schema)).collect();
        if let Some(name) = self.rules.get(&addresses) {
            return Ok(name.clone());
        }
        let name = self.lark.new_name();
        self.rules.insert(addresses, name.clone());
        let body = any_of(self.choices(&conditions)?);
        self.lark.define(&name, &body);
        self.lark.check_size()?;
        Ok(name)
    }

    fn choices(&mut self, conditions: &Conditions<'a>) -> Result<Vec<String>, TextError> {
        if let Some(constant) = conditions.get("const") {
            return Ok(vec![self.constant(constant)]);
        }
        if let Some(constants) = conditions.get("enum").and_then(Value::as_array).filter(|list| !list.is_empty()) {
            return Ok(constants.iter().map(|constant| self.constant(constant)).collect());
        }
        if !conditions.branches().is_empty() {
            return conditions.branches().iter().map(|branch| self.value(branch)).collect();
        }
        conditions.types().into_iter().map(|name| self.of_type(name, conditions)).collect()
    }

    fn of_type(&mut self, name: &str, conditions: &Conditions<'a>) -> Result<String, TextError> {
        match name {
            "null" => Ok(r#""null""#.into()),
            "boolean" => Ok(r#""true" | "false""#.into()),
            "string" => self.string(conditions),
            "array" => self.array(conditions),
            "object" => self.object(conditions, true),
            _ => {
                let bounds = NUMBER_KEYWORDS.iter().filter_map(|&keyword| Some((keyword, conditions.get(keyword)?)));
                let mut schema: Map<_, _> = bounds.map(|(keyword, value)| (keyword.into(), value.clone())).collect();
                schema.insert("type".into(), name.into());
                self.lark.json(&schema.into(), true)
            }
        }
    }

    fn constant(&self, value: &Value) -> String {
        let joined = |items: Vec<String>| items.join(&format!(" {COMMA} "));
        match value {
            Value::String(text) => self.quoted(text),
            Value::Array(items) => {
                format!(r#""[" {} "]""#, joined(items.iter().map(|item| self.constant(item)).collect()))
            }
            Value::Object(object) => {
                let mut fields: Vec<_> = object.iter().map(|(key, value)| (key.as_str(), value)).collect();
                sort_fields(&mut fields);
                let fields = fields.iter().map(|(key, value)| format!("{} {}", self.key(key), self.constant(value)));
                format!(r#""{{" {} "}}""#, joined(fields.collect()))
            }
            scalar => format!("\"{scalar}\""),
        }
    }

    fn quoted(&self, text: &str) -> String {
        format!("{} {}", self.lark.literal(QUOTE), self.lark.around("", text, QUOTE))
    }

    /// With its colon.
    fn key(&self, key: &str) -> String {
        if needs_no_quotes(key) { self.lark.around("", key, ":") } else { format!(r#"{} ":""#, self.quoted(key)) }
    }

    fn string(&mut self, conditions: &Conditions<'a>) -> Result<String, TextError> {
        let quote = self.lark.literal(QUOTE);
        Ok(match conditions.bounds(["minLength", "maxLength"])? {
            (0, None) => format!("{quote} {}", self.lark.until(QUOTE)),
            (least, most) => format!("{quote} /(.|\\n){}/ {quote}", repeated(least, most)),
        })
    }

    fn array(&mut self, conditions: &Conditions<'a>) -> Result<String, TextError> {
        let items = conditions.get("items").unwrap_or(&Value::Null);
        if let Some(tuple) = conditions.get("prefixItems").unwrap_or(items).as_array() {
            let items = tuple.iter().map(|item| self.value(item)).collect::<Result<Vec<_>, _>>()?;
            return Ok(format!(r#""[" {} "]""#, items.join(&format!(" {COMMA} "))));
        }
        let item = self.value(items)?;
        let (least, most) = conditions.bounds(["minItems", "maxItems"])?;
        let items = match most {
            Some(0) => return Ok(r#""[" "]""#.into()),
            Some(1) => item,
            _ => format!("{item} ({COMMA} {item}){}", repeated(least.saturating_sub(1), most.map(|most| most - 1))),
        };
        Ok(format!(r#""[" ({items}){} "]""#, if least == 0 { "?" } else { "" }))
    }

    /// One that names no property takes any if its schema says so, or else if it `is_open`.
    fn object(&mut self, conditions: &Conditions<'a>, is_open: bool) -> Result<String, TextError> {
        let required: Vec<&str> = conditions.all("required").flat_map(list).filter_map(Value::as_str).collect();
        let named = conditions.all("properties").filter_map(Value::as_object).flatten();
        let mut fields: Vec<_> = named.map(|(key, schema)| (key.as_str(), schema)).collect();
        fields.extend(required.iter().map(|&key| (key, &Value::Null)));
        fields.sort_by_key(|&(key, _)| key);
        fields.dedup_by_key(|&mut (key, _)| key);
        sort_fields(&mut fields);

        let others = conditions.get("additionalProperties");
        let body = match others.map_or(is_open, |others| others != false) {
            _ if !fields.is_empty() => self.fields(&fields, &required)?,
            true => {
                let field = format!("{FREE_KEY} {}", self.value(others.unwrap_or(&Value::Null))?);
                format!("({field} ({COMMA} {field})*)?")
            }
            false => String::new(),
        };
        Ok(format!(r#""{{" {body} "}}""#))
    }

    /// These fields in their order, with commas between those that are present.
    fn fields(&mut self, fields: &[(&str, &'a Value)], required: &[&str]) -> Result<String, TextError> {
        // Going backwards: the ways to begin at this field or a later one, and what may follow an earlier field.
        let (mut beginnings, mut rest) = (Vec::new(), String::new());
        for &(key, schema) in fields.iter().rev() {
            let field = format!("{} {}", self.key(key), self.value(schema)?);
            let is_required = required.contains(&key);
            if is_required {
                beginnings.clear();
            }
            beginnings.push(format!("{field} {rest}"));
            let optional = if is_required { "" } else { "?" };
            rest = self.lark.rule("", &format!("({COMMA} {field}){optional} {rest}"));
        }
        Ok(any_of(beginnings) + if required.is_empty() { "?" } else { "" })
    }
}
