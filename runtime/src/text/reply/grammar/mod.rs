//! Constrained decoding with llguidance: grammars that force a reply to fit a JSON schema or to call a tool.

mod bare_keys;
mod lark;
mod relax;
mod size;

use std::{
    fmt, panic,
    sync::{Arc, OnceLock},
    thread,
};

use llguidance::{
    Matcher, ParserFactory,
    api::TopLevelGrammar,
    toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie},
};
use serde_json::Value;

use super::ReplyFormat;
use crate::text::{TextError, Tokenizer, Tool};
use lark::Lark;
use size::NodeBudget;

/// Enough for the longest chain of references that [`size`] allows, without optimisation. Only what is used is touched.
const STACK_BYTES: usize = 256 << 20;

/// Compiles grammars for one vocabulary.
pub(crate) struct GrammarCompiler {
    tokenizer: Tokenizer,
    vocabulary: usize,
    end_tokens: Vec<u32>,
    /// It takes a while to build, and most runs never need it.
    factory: OnceLock<Result<ParserFactory, String>>,
}

/// The state of a grammar during one reply, which masks the tokens that may not come next.
pub(crate) struct Constraint(Matcher);

fn refused(error: impl ToString) -> TextError {
    // After its first line, llguidance quotes the grammar and its own state.
    TextError::Grammar(error.to_string().lines().next().unwrap_or_default().to_owned())
}

impl GrammarCompiler {
    /// For logits of length `vocabulary`.
    pub fn new(tokenizer: &Tokenizer, vocabulary: usize, end_tokens: &[u32]) -> Self {
        let end_tokens = end_tokens.iter().copied().filter(|&token| (token as usize) < vocabulary).collect();
        GrammarCompiler { tokenizer: tokenizer.clone(), vocabulary, end_tokens, factory: OnceLock::new() }
    }

    fn build_factory(&self) -> Result<ParserFactory, String> {
        let word = |token| match self.tokenizer.bytes_of(token) {
            // Laguna's end token has text, and would be allowed inside a string.
            bytes if !bytes.is_empty() && !self.end_tokens.contains(&token) => bytes.to_vec(),
            _ => [&[TokTrie::SPECIAL_TOKEN_MARKER], format!("<{token}>").as_bytes()].concat(),
        };
        let words: Vec<Vec<u8>> = (0..self.vocabulary as u32).map(word).collect();
        let &end = self.end_tokens.first().ok_or("the model has no end token")?;
        let trie = TokTrie::from(&TokRxInfo::new(self.vocabulary as u32, end), &words);
        let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie.with_eos_tokens(&self.end_tokens)));
        let mut factory = ParserFactory::new_simple(&environment).map_err(|error| error.to_string())?;
        factory.quiet();
        // A whole chain of references ends at one token, and each link is an item there.
        factory.limits_mut().max_items_in_row += size::MAX_SUBSCHEMAS;
        Ok(factory)
    }

    /// After any thinking, the reply must be a value that fits `schema`, or else calls of the format's tools.
    pub fn compile(&self, format: &ReplyFormat, schema: Option<&Value>) -> Result<Constraint, TextError> {
        thread::scope(|scope| {
            let thread = thread::Builder::new().name("grammar".into()).stack_size(STACK_BYTES);
            let compiling = thread.spawn_scoped(scope, || self.compile_leniently(format, schema));
            let compiling = compiling.map_err(crate::Error::Thread).map_err(refused)?;
            compiling.join().unwrap_or_else(|payload| panic::resume_unwind(payload))
        })
    }

    /// An answer's schema is enforced exactly. A tool's is relaxed if need be, since refusing it would fail every
    /// request.
    fn compile_leniently(&self, format: &ReplyFormat, schema: Option<&Value>) -> Result<Constraint, TextError> {
        let exact = self.build(format, &format.tools, schema, &mut NodeBudget::new());
        if exact.is_ok() || format.tools.is_empty() {
            return exact;
        }
        let mut budget = NodeBudget::new();
        let tools: Vec<Tool> = format.tools.iter().map(|tool| self.enforceable(format, tool, &mut budget)).collect();
        self.build(format, &tools, schema, &mut NodeBudget::new())
    }

    /// `tool` with the strictest form of its schema that compiles. All attempts are paid for from `budget`.
    fn enforceable(&self, format: &ReplyFormat, tool: &Tool, budget: &mut NodeBudget) -> Tool {
        let with = |parameters| Tool { name: tool.name.clone(), description: String::new(), parameters };
        let pruned = budget.spend(&tool.parameters).is_ok().then(|| relax::pruned(&tool.parameters));
        for parameters in pruned.into_iter().chain([relax::outline(&tool.parameters, usize::MAX)]) {
            let candidate = with(parameters);
            if self.build(format, std::slice::from_ref(&candidate), None, budget).is_ok() {
                return candidate;
            }
        }
        with(relax::outline(&tool.parameters, 1))
    }

    fn build(
        &self,
        format: &ReplyFormat,
        tools: &[Tool],
        schema: Option<&Value>,
        budget: &mut NodeBudget,
    ) -> Result<Constraint, TextError> {
        let grammar = TopLevelGrammar::from_lark(Lark::write(format, tools, schema, budget)?);
        let factory = self.factory.get_or_init(|| self.build_factory()).as_ref().map_err(refused)?;
        let mut matcher = Matcher::new(Ok(factory.create_parser(grammar).map_err(refused)?));
        matcher.compute_mask().map_err(refused)?;
        Ok(Constraint(matcher))
    }
}

impl Constraint {
    /// Sets the logit of every token that the grammar does not allow next to negative infinity.
    pub fn mask(&mut self, logits: &mut [f32]) -> Result<(), TextError> {
        let allowed = self.0.compute_mask_or_eos().map_err(refused)?;
        for (token, logit) in (0..).zip(logits) {
            if !allowed.is_allowed(token) {
                *logit = f32::NEG_INFINITY;
            }
        }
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
