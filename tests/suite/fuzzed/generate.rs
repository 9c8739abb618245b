//! Generates random JSON schemas and Jinja templates. Mutated bytes are seldom valid, and so test only their parsers.

use fastrand::Rng;
use serde_json::{Map, Value, json};

use super::{parsers::FuzzTarget, prompts};

/// Makes one random input for a fuzz target.
type InputGenerator = fn(&mut Rng) -> String;

pub const GENERATORS: [(&str, InputGenerator, FuzzTarget); 2] =
    [("schema", schema_document, prompts::schema), ("template", template, prompts::template)];

/// The seed of the `schema` target.
pub const SCHEMA: &str = r##"{
    "type": "object", "required": ["a"], "additionalProperties": false,
    "properties": { "a": { "$ref": "#/$defs/list" }, "b": { "type": "string", "pattern": "^a{2,3}$", "maxLength": 9 } },
    "$defs": { "list": { "type": "array", "maxItems": 3, "items": { "anyOf": [{ "enum": [1, 2] }, { "minimum": 5 }] } } }
}"##;

fn pick<'a>(random: &mut Rng, choices: &[&'a str]) -> &'a str {
    random.choice(choices).unwrap()
}

/// A random count, which is mostly small.
fn count(random: &mut Rng) -> usize {
    if random.u8(..12) == 0 { 1 << random.u8(..13) } else { random.usize(1..4) }
}

fn number(random: &mut Rng) -> Value {
    match random.u8(..8) {
        0 => json!(random.choice([-1.0, 0.5, 0.001, 1e-30, 1e18, -1e300, 1e308]).unwrap()),
        1 | 2 => json!((1_u64 << random.u8(..64)) - 1),
        _ => json!(random.u8(..20)),
    }
}

fn pattern(random: &mut Rng, depth: usize) -> String {
    if depth == 0 {
        return pick(random, &["a", ".", "\\w", "[^b]", "\\p{L}", "^", "$", "\\b", "\\1", "(?=a)", ".*a"]).into();
    }
    let (inner, other) = (pattern(random, depth - 1), pattern(random, depth - 1));
    match random.u8(..4) {
        0 => format!("({inner}){{{}}}", count(random)),
        1 => format!("({inner})*"),
        2 => format!("({inner}|{other})"),
        _ => inner + &other,
    }
}

/// A random schema, most of whose references point to `next`.
fn schema(random: &mut Rng, depth: usize, next: &str) -> Value {
    let mut keywords = Map::new();
    for _ in 0..random.usize(1..4) {
        let (keyword, value) = keyword(random, depth, next);
        keywords.insert(keyword.into(), value);
    }
    keywords.into()
}

fn keyword(random: &mut Rng, depth: usize, next: &str) -> (&'static str, Value) {
    const TYPES: [&str; 7] = ["object", "array", "string", "integer", "number", "boolean", "null"];
    let several = |random: &mut Rng| -> Vec<Value> {
        let count = count(random);
        (0..count).map(|_| schema(random, if count > 4 { 0 } else { depth - 1 }, next)).collect()
    };
    match random.u8(..if depth == 0 { 9 } else { 16 }) {
        0 => ("type", pick(random, &TYPES).into()),
        1 | 2 => ("$ref", pick(random, &[next, next, next, next, next, "#", "#/$defs/d0"]).into()),
        3 => (pick(random, &["minimum", "maximum", "exclusiveMinimum", "multipleOf"]), number(random)),
        4 => {
            let bounds = ["minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"];
            (pick(random, &bounds), number(random))
        }
        5 => ("pattern", pattern(&mut random.fork(), random.usize(..4)).into()),
        6 => (
            "enum",
            (0..count(random)).map(|index| json!([index, index.to_string(), [index]])[index % 3].take()).collect(),
        ),
        7 => ("required", (0..count(random)).map(|index| format!("p{index}")).collect()),
        8 => ("format", pick(random, &["date-time", "email", "uuid", "ipv6", "duration"]).into()),
        9..=11 => (pick(random, &["allOf", "anyOf", "oneOf", "prefixItems"]), several(random).into()),
        12 => (pick(random, &["items", "additionalProperties"]), schema(random, depth - 1, next)),
        _ => {
            let named = several(random).into_iter().enumerate().map(|(index, each)| (format!("p{index}"), each));
            (pick(random, &["properties", "properties", "properties", "patternProperties"]), named.collect())
        }
    }
}

/// A chain of definitions of one shape, since costs that multiply show only over many links.
fn schema_document(random: &mut Rng) -> String {
    let mut document = schema(random, 2, "#/$defs/d0");
    let link = schema(random, 2, "NEXT").to_string();
    let links = random.choice([1, 3, 12, 40, 300, 3000]).unwrap().min(1_000_000 / link.len());
    let mut definitions = Map::new();
    for index in 0..links {
        let text = link.replace("NEXT", &format!("#/$defs/d{}", index + 1));
        definitions.insert(format!("d{index}"), serde_json::from_str(&text).unwrap());
    }
    definitions.insert(format!("d{links}"), json!({}));
    document["$defs"] = definitions.into();
    document.to_string()
}

const VALUES: [&str; 22] = [
    "messages",
    "messages[0]",
    "messages[-1].content",
    "tools",
    "ns.x",
    "ns.x",
    "ns.x",
    "x",
    "x",
    "ns",
    "loop",
    "none",
    "0",
    "-1",
    "3",
    "99999",
    "9223372036854775807",
    "1e308",
    "'é a\\n'",
    "'%9999s{0}'",
    "range(999)",
    "''",
];
const OPERATORS: [&str; 13] = ["+", "+", "~", "~", "*", "**", "//", "%", "-", "==", "<", "in", "or"];
const FILTERS: [&str; 27] = [
    "list", "string", "tojson", "length", "sort", "unique", "reverse", "first", "last", "items", "dictsort", "sum",
    "max", "trim", "upper", "title", "safe", "e", "int", "abs", "join", "indent", "batch", "slice", "format", "round",
    "groupby",
];
const METHODS: [&str; 14] = [
    "split",
    "rsplit",
    "splitlines",
    "strip",
    "join",
    "format",
    "replace",
    "count",
    "find",
    "startswith",
    "get",
    "items",
    "title",
    "removeprefix",
];

fn expression(random: &mut Rng, depth: usize) -> String {
    if depth == 0 {
        return pick(random, &VALUES).into();
    }
    let [a, b, c] = [depth - 1, random.usize(..depth), 0].map(|depth| expression(random, depth));
    match random.u8(..14) {
        0..=2 => format!("({a} {} {b})", pick(random, &OPERATORS)),
        3 | 4 => format!("({a} | {})", pick(random, &FILTERS)),
        5 => format!("({a} | {}({b}))", pick(random, &FILTERS)),
        6 => format!("({a} | map('{}') | list)", pick(random, &FILTERS)),
        7 => format!("({a} | select('{}', {b}) | list)", pick(random, &["in", "eq", "lt"])),
        8 => {
            format!("({a} | string).{}({})", pick(random, &METHODS), [&b, "", &format!("{b}, {c}")][random.usize(..3)])
        }
        9 => format!("({a} | string | replace('', {b} | string))"),
        10 => format!("[{a}, {b}]"),
        11 => format!("{{{c}: {a}}}"),
        12 => format!("({a})[{}]", [format!("{b}:{c}"), format!("::{c}"), c][random.usize(..3)]),
        _ => format!("{}({a})", pick(random, &["m", "m", "range", "namespace", "dict", "strftime_now"])),
    }
}

fn statement(random: &mut Rng, depth: usize) -> String {
    let value = expression(&mut random.fork(), random.usize(..3));
    let body = |random: &mut Rng| (0..random.usize(1..3)).map(|_| statement(random, depth - 1)).collect::<String>();
    match random.u8(..if depth == 0 { 4 } else { 9 }) {
        0 => format!("{{{{ {value} }}}}"),
        1 => format!("{{% set x = {value} %}}"),
        2 | 3 => format!("{{% set ns.x = {value} %}}"),
        4 => format!("{{% for x in {value} %}}{}{{% endfor %}}", body(random)),
        5 | 6 => format!("{{% for _ in range({}) %}}{}{{% endfor %}}", count(random) * 20, body(random)),
        7 => format!("{{% if {value} %}}{}{{% endif %}}", body(random)),
        _ => format!("{{% set x %}}{}{{% endset %}}", body(random)),
    }
}

fn template(random: &mut Rng) -> String {
    let start = format!("{{% set x = messages %}}{{% set ns = namespace(x={}) %}}", expression(random, 0));
    format!("{start}{{% macro m(x) %}}{}{{% endmacro %}}{}", statement(random, 1), statement(random, 2))
}
