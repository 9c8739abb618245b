//! Turns text and conversations into prompts. It works on any thread, while the engine is busy.

use std::{
    cell::Cell,
    sync::{Arc, OnceLock},
};

use offload_placement::{Plan, Port};

use super::{Prompt, Request, image_prompter::ImagePrompter, prompt_images::PromptImages};
use crate::{
    Error, ImageError, TextSource,
    engine::EngineError,
    text::{
        Chat, Conversation, Dialect, GrammarCompiler, Infill, Pooling, Sampling, StopStrings, Tokenizer, ToolChoice,
        Turn,
    },
    vision::VisionTower,
};

/// What changes in a system message, such as the date, tends to stand this close to its end.
const VOLATILE_TOKENS: usize = 128;

/// Makes prompts with a loaded model's tokenizer and chat template.
pub struct Prompter {
    source: TextSource,
    pub(super) tokenizer: Tokenizer,
    pub(super) end_tokens: Vec<u32>,
    pub(super) sampling: Sampling,
    pub(super) context: usize,
    pub(super) vocabulary: usize,
    /// Whether a sequence can go back only to lengths that were saved.
    needs_saved_states: bool,
    has_hidden_rows: bool,
    dialect: OnceLock<Dialect>,
    grammars: GrammarCompiler,
    /// Or else why it can be shown no images.
    image_prompter: Result<ImagePrompter, String>,
}

impl Prompter {
    pub(super) fn new(
        source: TextSource,
        tokenizer: Tokenizer,
        plan: &Plan,
        tower: Result<Arc<VisionTower>, Error>,
    ) -> Result<Self, Error> {
        let end_tokens = source.end_tokens(&tokenizer)?;
        let vocabulary = plan.program()[plan.program().logits()].width;
        Ok(Prompter {
            grammars: GrammarCompiler::new(&tokenizer, vocabulary, &end_tokens),
            sampling: source.sampling()?,
            context: plan.limits().context,
            needs_saved_states: plan.needs_saved_states(),
            has_hidden_rows: plan.limits().outputs.contains(&Port::Hidden),
            dialect: OnceLock::new(),
            image_prompter: tower
                .and_then(|tower| ImagePrompter::new(tower, &tokenizer))
                .map_err(|error| error.to_string()),
            source,
            tokenizer,
            end_tokens,
            vocabulary,
        })
    }

    /// The model's way of writing conversations. A model without a template has none.
    pub fn dialect(&self) -> Result<&Dialect, Error> {
        if let Some(dialect) = self.dialect.get() {
            return Ok(dialect);
        }
        let template = self.source.chat_template()?;
        Ok(self.dialect.get_or_init(|| Dialect::new(template, &self.tokenizer)))
    }

    /// The prompt for carrying on `text`, with the tokens that the tokenizer adds to any text.
    pub fn raw(&self, text: &str) -> Result<Prompt, Error> {
        self.tokenizer.refuse_overflow(&[text], self.context)?;
        Ok(Prompt { is_continued: !text.is_empty(), ..Prompt::from_tokens(self.tokenizer.encode(text)?) })
    }

    /// Why the model takes no images, if it takes none.
    pub fn why_no_images(&self) -> Option<&str> {
        self.image_prompter.as_ref().err().map(String::as_str)
    }

    /// The model's tokenizer.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// How the model's embeddings are pooled, if its files say.
    pub fn pooling(&self) -> Result<Option<Pooling>, Error> {
        Ok(self.source.pooling()?)
    }

    /// The prompt for filling a gap in a file.
    pub fn infill(&self, infill: &Infill) -> Result<Prompt, Error> {
        let files = infill.files.iter().flat_map(|(name, text)| [name, text]);
        let texts = [&infill.prefix, &infill.suffix, &infill.opening].into_iter().chain(files);
        self.tokenizer.refuse_overflow(&Vec::from_iter(texts.map(String::as_str)), self.context)?;
        let [token_ids, end_tokens] = infill.encode(&self.tokenizer)?;
        Ok(Prompt { end_tokens, ..Prompt::from_tokens(token_ids) })
    }

    /// The prompt for the next message of a chat, which the template gets as it is. The answer is plain text,
    /// unless that would run the model's thinking into it.
    pub fn chat(&self, chat: &Chat) -> Result<Prompt, Error> {
        let dialect = self.dialect()?;
        let texts: Vec<&str> = chat.messages.iter().map(|message| &*message.content).collect();
        self.tokenizer.refuse_overflow(&texts, self.context)?;
        let token_ids = self.encode(&dialect.template().render_escaped(&self.tokenizer, chat)?)?;
        let format = dialect.reply_format(&Conversation::default(), &token_ids)?;
        let (format, inline_thinking) = if format.hides_marks() { (Some(format), None) } else { (None, Some(format)) };
        Ok(Prompt { token_ids, format, inline_thinking, ..Prompt::default() })
    }

    /// The prompt for the next turn of a conversation. The answer comes in parts, held to any schema or tool choice.
    pub fn conversation(&self, conversation: &Conversation) -> Result<Prompt, Error> {
        let dialect = self.dialect()?;
        let texts: Vec<&str> = conversation.turns.iter().map(Turn::text).collect();
        self.tokenizer.refuse_overflow(&texts, self.context)?;
        let (token_ids, images) = self.encode_with_images(conversation)?;
        self.check_length(token_ids.len())?;
        if let Ok(image_prompter) = &self.image_prompter {
            image_prompter.check(&images)?;
        }
        let format = dialect.reply_format(conversation, &token_ids)?;
        let constraint = match (&conversation.tool_choice, &conversation.schema) {
            (ToolChoice::Required | ToolChoice::Named(_), _) => Some(self.grammars.compile(&format, None)?),
            (_, Some(schema)) => Some(self.grammars.compile(&format, Some(schema))?),
            (_, None) => None,
        };
        let mut boundaries = if self.needs_saved_states {
            dialect.boundaries(conversation, &token_ids, |other| Some(self.encode_with_images(other).ok()?.0))
        } else {
            Vec::new()
        };
        boundaries.extend(boundaries.first().and_then(|instructions| instructions.checked_sub(VOLATILE_TOKENS)));
        let is_continued = !conversation.opening.is_empty();
        Ok(Prompt {
            token_ids,
            is_continued,
            format: Some(format),
            boundaries,
            constraint,
            images,
            ..Prompt::default()
        })
    }

    /// The tokens in the prompt for a conversation, even one past the context. Above 1 MiB it may be slightly high.
    pub fn count(&self, conversation: &Conversation) -> Result<usize, Error> {
        let (text, in_text) = (self.dialect()?.render_escaped(conversation)?, Cell::new(0));
        let count = |text: &str| {
            in_text.set(in_text.get() + self.tokenizer.count(text)?);
            Ok(Vec::new())
        };
        let (of_images, _) = self.lay_out(&text, conversation, count)?;
        Ok(of_images.len() + in_text.get())
    }

    fn encode_with_images(&self, conversation: &Conversation) -> Result<(Vec<u32>, PromptImages), Error> {
        self.lay_out(&self.dialect()?.render_escaped(conversation)?, conversation, |text| self.encode(text))
    }

    /// The tokens of what the template wrote for a conversation, where `encode` gives those of text.
    fn lay_out(
        &self,
        text: &str,
        conversation: &Conversation,
        encode: impl Fn(&str) -> Result<Vec<u32>, Error>,
    ) -> Result<(Vec<u32>, PromptImages), Error> {
        match (&self.image_prompter, conversation.images.iter().find(|image| text.contains(&image.marker()))) {
            (_, None) => Ok((encode(text)?, PromptImages::default())),
            (Ok(image_prompter), Some(_)) => image_prompter.lay_out(text, &conversation.images, encode),
            (Err(reason), Some(image)) => Err(image.error(ImageError::Unseen(reason.clone()))),
        }
    }

    /// Refuses what [`Generator::submit`](super::Generator::submit) would refuse.
    pub fn check(&self, prompt: &Prompt, request: &Request) -> Result<(), Error> {
        self.check_length(prompt.token_ids.len())?;
        let mut tokens = prompt.token_ids.iter().chain(request.logit_bias.iter().map(|(token, _)| token));
        if let Some(&token) = tokens.find(|&&token| token as usize >= self.vocabulary) {
            return Err(EngineError::UnknownToken { token, vocabulary: self.vocabulary }.into());
        }
        if prompt.images.spans.last().is_some_and(|span| span.positions().end >= prompt.token_ids.len()) {
            return Err(EngineError::Image("the prompt ends before it does").into());
        }
        if request.pooling.is_some() && !self.has_hidden_rows {
            return Err(Error::NoHiddenRows);
        }
        StopStrings::new(&request.stop)?;
        Ok(request.sampling.or(self.sampling).validate()?)
    }

    /// Those that the logits have a place for.
    pub(super) fn suppressed_tokens(&self) -> impl Iterator<Item = u32> {
        self.tokenizer.suppressed_tokens().iter().copied().filter(|&token| (token as usize) < self.vocabulary)
    }

    /// The ids of what a template wrote, which may be far more than the messages.
    fn encode(&self, escaped: &str) -> Result<Vec<u32>, Error> {
        self.tokenizer.refuse_overflow(&[escaped], self.context)?;
        Ok(self.tokenizer.encode_escaped(escaped)?)
    }

    fn check_length(&self, tokens: usize) -> Result<(), Error> {
        match tokens {
            0 => Err(Error::EmptyPrompt),
            _ if tokens >= self.context => Err(Error::PromptTooLong { tokens, context: self.context }),
            _ => Ok(()),
        }
    }
}
