//! Parses a request's JSON into prompts and settings. Nothing in it is dropped in silence: a field is honoured,
//! refused by name, or left out with a line in the log.

mod content;
pub mod conversation;
mod custom_input;
mod field;
mod history;
mod images;
mod inputs;
mod json;
mod settings;
mod tools;
pub mod unread;

use std::{sync::Arc, time::Duration};

use offload::{
    Error, Prompt, Prompter, Request,
    engine::EngineError,
    text::{Conversation, Infill, TextError},
};

use super::{Failure, models::LoadedModel};
pub use content::MessageContent;
pub use custom_input::CustomInput;
pub use field::{Field, RequestBody};
pub use history::ChatHistory;
use images::ImageChecks;
pub use inputs::{copies, texts_or_tokens};
use tools::ToolSet;
pub use tools::{ClientTool, ClientTools, ToolKind};

const MOST_INTERVAL_MS: usize = 1000;

/// The values, from the server's flags, of the fields that a request leaves out.
pub struct RequestDefaults {
    pub request: Request,
    /// Its template variables and its schema.
    pub conversation: Conversation,
}

/// A request in the form that all protocols share, before it is tokenized.
pub struct ParsedRequest {
    pub inputs: Vec<PromptInput>,
    /// How many answers each of those gets: OpenAI's `n`.
    pub copies: usize,
    pub request: Request,
    pub streams: bool,
    /// How long a stream's events may gather, for a client that should not be woken for every token.
    pub interval: Duration,
    /// Whether each answer begins with its prompt.
    pub echoes: bool,
    /// Whether it wants embeddings.
    pub embeds: bool,
    pub client_tools: Arc<ClientTools>,
    /// The field that an error in the grammar comes from.
    pub grammar_field: &'static str,
    pub input_field: &'static str,
    pub stop_field: &'static str,
    pub image_checks: ImageChecks,
}

/// One prompt of a request, before it is tokenized.
pub enum PromptInput {
    Conversation(Box<Conversation>),
    Text(String),
    Tokens(Vec<u32>),
    Infill(Box<Infill>),
}

impl PromptInput {
    /// Its text, given the tokens of its prompt.
    pub fn text(&self, tokens: &[u32], prompter: &Prompter) -> String {
        if let PromptInput::Text(text) = self { text.clone() } else { prompter.tokenizer().decode(tokens) }
    }
}

impl ParsedRequest {
    /// One answer to each input, with these settings.
    pub fn plain(inputs: Vec<PromptInput>, input_field: &'static str, request: Request) -> Self {
        ParsedRequest {
            inputs,
            copies: 1,
            request,
            streams: false,
            interval: Duration::ZERO,
            echoes: false,
            embeds: false,
            client_tools: Arc::default(),
            grammar_field: input_field,
            input_field,
            stop_field: "stop",
            image_checks: ImageChecks::default(),
        }
    }

    /// The same with the body's settings. `default_tokens` is the limit if neither it nor the server has one.
    pub fn new(
        body: &RequestBody,
        inputs: Vec<PromptInput>,
        input_field: &'static str,
        default_tokens: Option<usize>,
    ) -> Result<Self, Failure> {
        let request = settings::read(body, default_tokens)?;
        let interval_ms = body.get("stream_interval_ms").count(0..=MOST_INTERVAL_MS)?.unwrap_or(0);
        Ok(ParsedRequest {
            interval: Duration::from_millis(interval_ms as u64),
            streams: body.get("stream").boolean()?.unwrap_or(false),
            stop_field: if body.get("stop").is_given() { "stop" } else { "stop_sequences" },
            ..ParsedRequest::plain(inputs, input_field, request)
        })
    }

    /// Its prompts, which the model's generator will take.
    pub fn prompts(&mut self, LoadedModel { prompter, pooling, .. }: &LoadedModel) -> Result<Vec<Prompt>, Failure> {
        if self.embeds {
            let pooling = if pooling.is_some() { *pooling } else { prompter.pooling()? };
            self.request.pooling = Some(pooling.unwrap_or_default());
        }
        let (image_checks, request) = (&self.image_checks, &self.request);
        let prompt = |input: &mut PromptInput| {
            let prompt = match input {
                PromptInput::Conversation(conversation) => {
                    image_checks.encode(conversation, prompter, Prompter::conversation)?
                }
                PromptInput::Text(text) => prompter.raw(text)?,
                PromptInput::Tokens(tokens) => Prompt::from_tokens(tokens.clone()),
                PromptInput::Infill(infill) => prompter.infill(infill)?,
            };
            prompter.check(&prompt, request)?;
            Ok(prompt)
        };
        let prompts: Result<Vec<Prompt>, Error> = self.inputs.iter_mut().map(prompt).collect();
        let prompts = prompts.map_err(|error| self.blame(error))?;
        inputs::check_echo(self, &prompts)?;
        Ok(prompts)
    }

    /// The tokens in the prompt for its conversation.
    pub fn count(&mut self, prompter: &Prompter) -> Result<usize, Failure> {
        let [PromptInput::Conversation(conversation)] = &mut self.inputs[..] else {
            unreachable!("only messages are counted")
        };
        self.image_checks.encode(conversation, prompter, Prompter::count).map_err(|error| self.blame(error))
    }

    /// An error of the library's, with the field that it comes from.
    fn blame(&self, error: Error) -> Failure {
        let is_biased = |token: u32| self.request.logit_bias.iter().any(|&(biased, _)| biased == token);
        let field = match &error {
            Error::Text(TextError::Grammar(_)) => self.grammar_field,
            Error::Text(TextError::NoInfill) if self.input_field == "prompt" => "suffix",
            Error::Text(TextError::AbsentTool) => "tool_choice",
            Error::Text(TextError::LongStop { .. }) => self.stop_field,
            Error::Engine(EngineError::UnknownToken { token, .. }) if is_biased(*token) => "logit_bias",
            _ => self.input_field,
        };
        Failure::from(error).blaming(field)
    }
}
