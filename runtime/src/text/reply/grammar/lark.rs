//! Writes the grammar of a reply, in llguidance's dialect of Lark.

use std::fmt::Write;

use serde_json::{Value, json};

use super::{bare_keys, refused, size::NodeBudget};
use crate::text::{
    TextError, Tool,
    reply::{
        ReplyFormat, ReplyMarks, ReplyStart,
        arguments::{branches, is_string, listed_values, named_types, types},
        syntax::{ArgumentTags, CallBody},
    },
};

/// Each tagged argument repeats its tool's definitions, so a grammar can be far larger than its request.
const MAX_GRAMMAR_BYTES: usize = 16 << 20;

/// Whether `properties` has every argument that the rest of the schema may ask for.
fn names_all(parameters: &Value) -> bool {
    let is_composed = ["$ref", "allOf", "anyOf", "oneOf"].iter().any(|keyword| parameters.get(keyword).is_some());
    let mut required = parameters["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
    !is_composed && required.all(|name| parameters["properties"].get(name).is_some())
}

/// The expressions for one tagged argument's value and its closing tag: for strings, and for other types.
#[derive(Default)]
struct TaggedValues {
    strings: Vec<String>,
    others: Vec<String>,
}

/// Collects the rules of a Lark grammar. Most methods return an expression.
pub(super) struct Lark<'a> {
    marks: &'a ReplyMarks,
    budget: &'a mut NodeBudget,
    rules: String,
    count: usize,
}

impl Lark<'_> {
    /// After any thinking, a value that fits `schema`, or else calls of `tools`.
    pub fn write(
        format: &ReplyFormat,
        tools: &[Tool],
        schema: Option<&Value>,
        budget: &mut NodeBudget,
    ) -> Result<String, TextError> {
        let mut lark = Lark { marks: &format.marks, budget, rules: String::new(), count: 0 };
        let syntax = format.marks.syntax;
        let [_, answer] = syntax.channels.unwrap_or_default();
        let thinking = lark.thinking(format.start);
        let mut choices = Vec::new();
        if let Some(schema) = schema {
            choices.push(format!("{} {}", lark.literal(answer), lark.json(schema, false)?));
        }
        if !tools.is_empty() {
            let calls = tools.iter().map(|tool| lark.call(tool)).collect::<Result<Vec<_>, _>>()?;
            let call = lark.rule("", &calls.join(" | "));
            let [first, separator, last] =
                [syntax.section[0], syntax.separator, syntax.section[1]].map(|text| lark.literal(text));
            // Step 3.5 leaves out the line end that Qwen has between two calls. Nemotron has one after the last too.
            let is_optional = syntax.separator == "\n";
            let separator = if is_optional { format!("{separator}?") } else { separator };
            let ending = if is_optional { &separator } else { "" };
            let is_single = format.has_one_call || syntax.channels.is_some();
            let more = if is_single { String::new() } else { format!("({separator} {call})*") };
            choices.push(format!("{first} {call} {more} {ending} {last}"));
        }
        let terminals = "TEXT: /(.|\\n)*/\nSPACE: /[ \\n]{1,4}/";
        Ok(format!("start: {thinking} ({})\n{}{terminals}\n", choices.join(" | "), lark.rules))
    }

    fn thinking(&mut self, start: ReplyStart) -> String {
        let Some([open, close]) = self.marks.thinking else { return String::new() };
        let syntax = self.marks.syntax;
        let [next_message, _] = syntax.channels.unwrap_or_default();
        let space = if syntax.channels.is_some() { "" } else { "SPACE?" };
        let end = [close, next_message].concat();
        match start {
            ReplyStart::Fresh => {
                let opening = self.literal(&[syntax.before_thinking, open].concat());
                format!("({opening} {} {space})?", self.until(&end))
            }
            ReplyStart::InThinking => format!("{} {space}", self.until(&end)),
            ReplyStart::AfterThinking => space.to_owned(),
        }
    }

    pub fn rule(&mut self, attributes: &str, body: &str) -> String {
        let name = self.new_name();
        self.define(&format!("{name}{attributes}"), body);
        name
    }

    /// The name for a rule that is defined later, so that it can refer to itself.
    pub fn new_name(&mut self) -> String {
        self.count += 1;
        format!("rule_{}", self.count)
    }

    pub fn define(&mut self, name: &str, body: &str) {
        let _ = writeln!(self.rules, "{name}: {body}");
    }

    pub fn check_size(&self) -> Result<(), TextError> {
        if self.rules.len() > MAX_GRAMMAR_BYTES {
            return Err(refused(format!("its grammar is larger than {} MiB", MAX_GRAMMAR_BYTES >> 20)));
        }
        Ok(())
    }

    /// Where the first control token in `text` starts, its id and its length.
    fn control_in(&self, text: &str) -> Option<(usize, u32, usize)> {
        self.marks.controls.iter().filter_map(|&(token, tag)| Some((text.find(tag)?, token, tag.len()))).min()
    }

    pub fn literal(&self, marks: &str) -> String {
        self.around(marks, "", "")
    }

    /// `text` between marks. It is the user's, so a control token's spelling in it stays text.
    pub fn around(&self, before: &str, text: &str, after: &str) -> String {
        let plain = |text: &str| if text.is_empty() { String::new() } else { json!(text).to_string() };
        if let Some((start, token, length)) = self.control_in(before) {
            format!("{} <[{token}]> {}", plain(&before[..start]), self.around(&before[start + length..], text, after))
        } else if let Some((start, ..)) = self.control_in(after) {
            format!("{} {}", plain(&[before, text, &after[..start]].concat()), self.literal(&after[start..]))
        } else {
            plain(&[before, text, after].concat())
        }
    }

    /// Any text, and then `end`.
    pub fn until(&mut self, end: &str) -> String {
        match self.control_in(end) {
            Some((start, ..)) if end[..start].trim().is_empty() => format!("TEXT {}", self.literal(&end[start..])),
            // The token is inside the tag, so the text must end with the tag's start.
            Some((start, ..)) => {
                let text = self.new_name().to_uppercase();
                self.define(&text, &format!("TEXT {}", json!(end[..start])));
                format!("{text} {}", self.literal(&end[start..]))
            }
            None => self.rule("[lazy]", &format!("TEXT {}", json!(end))),
        }
    }

    /// A rule for JSON that fits `schema`. If `is_lenient`, keywords that cannot be enforced are ignored.
    pub fn json(&mut self, schema: &Value, is_lenient: bool) -> Result<String, TextError> {
        let mut schema = schema.as_object().cloned().ok_or_else(|| refused("it is not a JSON object"))?;
        // Free white space would let a model pad its answer for ever.
        let options = json!({
            "whitespace_flexible": false,
            "item_separator": ", ",
            "key_separator": ": ",
            "coerce_one_of": true,
            "lenient": is_lenient,
        });
        schema.insert("x-guidance".into(), options);
        let schema = Value::Object(schema);
        self.budget.spend(&schema)?;
        let rule = self.rule("", &format!("%json {schema}"));
        self.check_size()?;
        Ok(rule)
    }

    fn call(&mut self, tool: &Tool) -> Result<String, TextError> {
        let arguments = match self.marks.syntax.body {
            CallBody::Tagged(_, tags) => self.tagged(&tool.parameters, tags)?,
            CallBody::BareKeys(_) => {
                self.budget.spend(&tool.parameters)?;
                bare_keys::arguments(self, &tool.parameters)?
            }
            CallBody::Object { .. } | CallBody::Named(_) => {
                let mut schema = tool.parameters.clone();
                if let Some(fields) = schema.as_object_mut() {
                    fields.insert("type".into(), "object".into());
                    fields.entry("additionalProperties").or_insert((!names_all(&tool.parameters)).into());
                }
                self.json(&schema, true)?
            }
        };
        let [opening, name, before, after] = self.marks.syntax.call(&tool.name);
        Ok(format!("{} {arguments} {}", self.around(&opening, &name, &before), self.literal(&after)))
    }

    fn tagged(&mut self, parameters: &Value, tags: ArgumentTags) -> Result<String, TextError> {
        // A string gets no schema of its own, so the strings are paid for here.
        self.budget.spend(parameters)?;
        let mut arguments = String::new();
        for (key, schema) in parameters["properties"].as_object().into_iter().flatten() {
            let argument = self.tagged_argument(key, schema, parameters, tags)?;
            let is_required = parameters["required"].as_array().is_some_and(|keys| keys.contains(&json!(key)));
            let optional = if is_required { "" } else { "?" };
            let _ = write!(arguments, " ({argument}){optional}");
        }
        // DeepSeek V3.2 writes an empty line for no arguments.
        if tags.kinds.is_some() {
            arguments.push_str(r#" "\n"?"#);
        }
        Ok(arguments)
    }

    fn tagged_argument(
        &mut self,
        key: &str,
        schema: &Value,
        parameters: &Value,
        tags: ArgumentTags,
    ) -> Result<String, TextError> {
        let TaggedValues { mut strings, mut others } = self.tagged_values(schema, parameters, tags)?;
        if tags.kinds.is_none() {
            strings.append(&mut others);
        }
        let mut choices = Vec::new();
        for (is_string, values) in [(true, strings), (false, others)] {
            if !values.is_empty() {
                let opening = self.around(tags.key[0], key, &tags.after_key(is_string));
                choices.push(format!("{opening} {}", self.rule("", &values.join(" | "))));
            }
        }
        self.check_size()?;
        Ok(choices.join(" | "))
    }

    /// A string has no quotes, even where other types are allowed too.
    fn tagged_values(
        &mut self,
        schema: &Value,
        parameters: &Value,
        tags: ArgumentTags,
    ) -> Result<TaggedValues, TextError> {
        let (mut values, end) = (TaggedValues::default(), tags.value[1]);
        let types = types(schema, parameters);
        if !types.contains(&"string") {
            values.others.push(self.json_value(schema, parameters, end)?);
            // A value of any type may be marked as a string.
            if types.is_empty() && tags.kinds.is_some() {
                values.strings.push(self.until(end));
            }
            return Ok(values);
        }
        // A list of values narrows all that the schema combines or refers to.
        let is_listed = |schema: &Value| listed_values(schema).next().is_some();
        let branches = if is_listed(schema) { vec![schema] } else { branches(schema, parameters) };
        let (listed, open): (Vec<&Value>, Vec<&Value>) = branches.into_iter().partition(|branch| is_listed(branch));
        if open.iter().any(|branch| named_types(branch).any(|name| name == "string")) {
            values.strings.push(self.until(end));
            // Any text covers the other types too, unless they are marked.
            if tags.kinds.is_some() && !is_string(&types) {
                values.others.push(self.json_value(schema, parameters, end)?);
            }
            return Ok(values);
        }
        for branch in listed {
            // Many arguments may refer to one list.
            if !std::ptr::eq(branch, schema) {
                self.budget.spend(branch)?;
            }
            for value in listed_values(branch) {
                let choices = if value.is_string() { &mut values.strings } else { &mut values.others };
                choices.push(self.around("", &ArgumentTags::text_of(value), end));
            }
        }
        for branch in open.into_iter().filter(|branch| named_types(branch).next().is_some()) {
            values.others.push(self.json_value(branch, parameters, end)?);
        }
        Ok(values)
    }

    fn json_value(&mut self, schema: &Value, parameters: &Value, end: &str) -> Result<String, TextError> {
        let mut schema = schema.as_object().cloned().unwrap_or_default();
        let definitions = ["$defs", "definitions"].into_iter();
        schema.extend(definitions.filter_map(|key| Some((key.to_owned(), parameters.get(key)?.clone()))));
        Ok(format!("{} {}", self.json(&schema.into(), true)?, self.literal(end)))
    }
}
