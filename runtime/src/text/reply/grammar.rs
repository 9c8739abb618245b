//! Grammars that hold a reply to a JSON schema or to a tool call, enforced by llguidance.

use std::{
    fmt::{self, Write},
    sync::{Arc, OnceLock},
};

use llguidance::{
    Matcher, ParserFactory,
    api::TopLevelGrammar,
    toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie},
};
use serde_json::{Value, json};

use super::{
    Marks, ReplyFormat,
    arguments::{is_string, types},
    syntax::{Body, Tags},
};
use crate::text::{TextError, Tokenizer, Tool};

/// Each tagged argument repeats its tool's definitions, so a grammar can be far larger than its request.
const MOST_GRAMMAR_BYTES: usize = 16 << 20;

/// Compiles grammars for one vocabulary.
pub(crate) struct Grammars {
    tokenizer: Tokenizer,
    vocabulary: usize,
    end_tokens: Vec<u32>,
    /// It takes a while to build, and most runs never need it.
    factory: OnceLock<Result<ParserFactory, String>>,
}

/// The tokens that a grammar allows next.
pub(crate) struct Constraint(Matcher);

fn refused(error: impl ToString) -> TextError {
    // After its first line, llguidance quotes the grammar and its own state.
    TextError::Grammar(error.to_string().lines().next().unwrap_or_default().to_owned())
}

impl Grammars {
    /// For logits of length `vocabulary`.
    pub fn new(tokenizer: &Tokenizer, vocabulary: usize, end_tokens: &[u32]) -> Self {
        let end_tokens = end_tokens.iter().copied().filter(|&token| (token as usize) < vocabulary).collect();
        Grammars { tokenizer: tokenizer.clone(), vocabulary, end_tokens, factory: OnceLock::new() }
    }

    fn build_factory(&self) -> Result<ParserFactory, String> {
        let word = |token| match self.tokenizer.bytes_of(token) {
            [] => [&[TokTrie::SPECIAL_TOKEN_MARKER], format!("<{token}>").as_bytes()].concat(),
            bytes => bytes.to_vec(),
        };
        let words: Vec<Vec<u8>> = (0..self.vocabulary as u32).map(word).collect();
        let &end = self.end_tokens.first().ok_or("the model has no end token")?;
        let trie = TokTrie::from(&TokRxInfo::new(self.vocabulary as u32, end), &words);
        let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie.with_eos_tokens(&self.end_tokens)));
        let mut factory = ParserFactory::new_simple(&environment).map_err(|error| error.to_string())?;
        factory.quiet();
        Ok(factory)
    }

    /// After any thinking, the reply must be a value that fits `schema`, or else calls of the format's tools.
    pub fn compile(&self, format: &ReplyFormat, schema: Option<&Value>) -> Result<Constraint, TextError> {
        let grammar = TopLevelGrammar::from_lark(Lark::write(format, schema)?);
        let factory = self.factory.get_or_init(|| self.build_factory()).as_ref().map_err(refused)?;
        let mut matcher = Matcher::new(Ok(factory.create_parser(grammar).map_err(refused)?));
        matcher.compute_mask().map_err(refused)?;
        Ok(Constraint(matcher))
    }
}

impl Constraint {
    /// Takes away the chance of every token that the grammar does not allow next.
    pub fn mask(&mut self, logits: &mut [f32]) -> Result<(), TextError> {
        let allowed = self.0.compute_mask_or_eos().map_err(refused)?;
        let banned = (0..).zip(logits).filter(|(token, _)| !allowed.is_allowed(*token));
        banned.for_each(|(_, logit)| *logit = f32::NEG_INFINITY);
        Ok(())
    }

    pub fn accept(&mut self, token: u32) -> Result<(), TextError> {
        if self.0.is_stopped() { Ok(()) } else { self.0.consume_token(token).map_err(refused) }
    }
}

impl Clone for Constraint {
    fn clone(&self) -> Self {
        Constraint(self.0.deep_clone())
    }
}

impl fmt::Debug for Constraint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Constraint")
    }
}

/// Writes a grammar in llguidance's dialect of Lark. Each method returns an expression.
struct Lark<'a> {
    marks: &'a Marks,
    rules: String,
    count: usize,
}

impl Lark<'_> {
    fn write(format: &ReplyFormat, schema: Option<&Value>) -> Result<String, TextError> {
        let mut lark = Lark { marks: &format.marks, rules: String::new(), count: 0 };
        let syntax = format.marks.syntax;
        let [next_message, answer] = syntax.channels.unwrap_or_default();
        let thinking = format.marks.thinking.map_or(String::new(), |[open, close]| {
            let space = if syntax.channels.is_some() { "" } else { "SPACE?" };
            let thought = format!("{} {space}", lark.until(&[close, next_message].concat()));
            if format.starts_in_thinking { thought } else { format!("({} {thought})?", lark.literal(open)) }
        });
        let mut choices = Vec::new();
        if let Some(schema) = schema {
            choices.push(format!("{} {}", lark.literal(answer), lark.json(schema, false)?));
        }
        if !format.tools.is_empty() {
            let calls = format.tools.iter().map(|tool| lark.call(tool)).collect::<Result<Vec<_>, _>>()?;
            let call = lark.rule("", &calls.join(" | "));
            let [first, separator, last] =
                [syntax.section[0], syntax.separator, syntax.section[1]].map(|text| lark.literal(text));
            let is_single = format.has_one_call || syntax.channels.is_some();
            let more = if is_single { String::new() } else { format!("({separator} {call})*") };
            choices.push(format!("{first} {call} {more} {last}"));
        }
        let terminals = "TEXT: /(.|\\n)*/\nSPACE: /[ \\n]{1,4}/";
        Ok(format!("start: {thinking} ({})\n{}{terminals}\n", choices.join(" | "), lark.rules))
    }

    fn rule(&mut self, attributes: &str, body: &str) -> String {
        self.count += 1;
        let _ = writeln!(self.rules, "rule_{}{attributes}: {body}", self.count);
        format!("rule_{}", self.count)
    }

    /// Where the first control token in `text` starts, its id and its length.
    fn control_in(&self, text: &str) -> Option<(usize, u32, usize)> {
        self.marks.controls.iter().filter_map(|&(token, tag)| Some((text.find(tag)?, token, tag.len()))).min()
    }

    fn literal(&self, marks: &str) -> String {
        self.around(marks, "", "")
    }

    /// `text` between marks. It is the user's, so a control token's spelling in it stays text.
    fn around(&self, before: &str, text: &str, after: &str) -> String {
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
    fn until(&mut self, end: &str) -> String {
        match self.control_in(end) {
            Some((start, ..)) => format!("TEXT {}", self.literal(&end[start..])),
            None => self.rule("[lazy]", &format!("TEXT {}", json!(end))),
        }
    }

    /// A lenient one passes over the keywords that cannot be enforced.
    fn json(&mut self, schema: &Value, is_lenient: bool) -> Result<String, TextError> {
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
        let rule = self.rule("", &format!("%json {}", Value::Object(schema)));
        if self.rules.len() > MOST_GRAMMAR_BYTES {
            return Err(refused(format!("its grammar is larger than {} MiB", MOST_GRAMMAR_BYTES >> 20)));
        }
        Ok(rule)
    }

    fn call(&mut self, tool: &Tool) -> Result<String, TextError> {
        let arguments = match self.marks.syntax.body {
            Body::Tagged(_, tags) => self.tagged(&tool.parameters, tags)?,
            Body::Object { .. } | Body::Named(_) => {
                let mut schema = tool.parameters.clone();
                if let Some(fields) = schema.as_object_mut() {
                    fields.insert("type".into(), "object".into());
                    fields.entry("additionalProperties").or_insert(false.into());
                }
                self.json(&schema, true)?
            }
        };
        let [opening, name, before, after] = self.marks.syntax.call(&tool.name);
        Ok(format!("{} {arguments} {}", self.around(&opening, &name, &before), self.literal(&after)))
    }

    fn tagged(&mut self, parameters: &Value, tags: Tags) -> Result<String, TextError> {
        let mut arguments = String::new();
        for (key, schema) in parameters["properties"].as_object().into_iter().flatten() {
            let end = tags.value[1];
            let value = match (is_string(&types(schema, parameters)), schema["enum"].as_array()) {
                (true, Some(words)) if !words.is_empty() => {
                    let words = words.iter().filter_map(Value::as_str).map(|word| self.around("", word, end));
                    format!("({})", words.collect::<Vec<_>>().join(" | "))
                }
                (true, _) => self.until(end),
                (false, _) => {
                    let mut schema = schema.as_object().cloned().unwrap_or_default();
                    let definitions = ["$defs", "definitions"].into_iter();
                    schema.extend(definitions.filter_map(|key| Some((key.to_owned(), parameters.get(key)?.clone()))));
                    format!("{} {}", self.json(&schema.into(), true)?, self.literal(end))
                }
            };
            let is_required = parameters["required"].as_array().is_some_and(|keys| keys.contains(&json!(key)));
            let optional = if is_required { "" } else { "?" };
            let key = self.around(tags.key[0], key, &[tags.key[1], tags.value[0]].concat());
            let _ = write!(arguments, " ({key} {value}){optional}");
        }
        Ok(arguments)
    }
}
