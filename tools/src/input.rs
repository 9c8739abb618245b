//! Reads a command's prompt from an argument, a file or standard input.

use std::{
    io,
    path::{Path, PathBuf},
};

use anyhow::Result;
use clap::Args;
use offload::{
    internals::checkpoint::{read_text, read_text_from},
    text::{Chat, Conversation, Message, Turn},
};

use crate::{UsageError, flags::TemplateFlags, launch::StdinKind, output};

/// The prompt, and the flags that say how it goes into the chat template.
#[derive(Args)]
pub struct PromptFlags {
    /// The text, which follows any that is piped in or in --file
    prompt: Option<String>,
    /// Read text from a file
    #[arg(short, long)]
    file: Option<PathBuf>,
    /// A system message to go before it
    #[arg(long, alias = "system-prompt", value_name = "TEXT", conflicts_with = "raw", allow_hyphen_values = true)]
    system: Option<String>,
    #[command(flatten)]
    template: TemplateFlags,
    /// Use no chat template
    #[arg(long, conflicts_with_all = ["think", "reasoning_effort", "chat_template_kwargs"])]
    pub raw: bool,
}

/// Models are trained on text whose lines end in LF, however the user's editor ends them.
pub fn with_plain_line_ends(text: &str) -> String {
    text.replace("\r\n", "\n").replace('\r', "\n")
}

impl PromptFlags {
    /// Whether there is no text, and a user at a terminal.
    pub fn is_left_to_terminal(&self) -> bool {
        self.prompt.is_none() && self.file.is_none() && StdinKind::find() == StdinKind::Terminal
    }

    /// What is piped in, then the file, then the argument, less any byte-order marks. Raw text is joined as it is,
    /// and the parts of a message by a blank line.
    pub fn read(&self) -> Result<String> {
        if self.is_left_to_terminal() {
            return Err(UsageError("give the text as an argument, with -f FILE or through a pipe".into()).into());
        }
        let names_stdin = |path: &Path| path == "-" || path == "/dev/stdin";
        let mut parts = Vec::new();
        let is_needed = self.file.as_deref().map_or(self.prompt.is_none(), names_stdin);
        match StdinKind::find() {
            stdin if is_needed || stdin == StdinKind::Data => {
                parts.push(read_text_from(io::stdin(), Path::new("standard input"))?);
            }
            StdinKind::Unknown => output::note("behind this launcher, text that is piped in is read only with `-f -`"),
            _ => {}
        }
        if let Some(path) = self.file.as_deref().filter(|path| !names_stdin(path)) {
            parts.push(read_text(path)?);
        }
        if !self.raw {
            // Editors and `echo` end a text with white space that its writer never meant.
            for part in &mut parts {
                part.truncate(part.trim_end().len());
            }
        }
        parts.extend(self.prompt.clone());
        parts.retain(|part| !part.is_empty());
        Ok(parts.join(if self.raw { "" } else { "\n\n" }))
    }

    /// The text with plain line ends. Only raw text may be blank, since the tokenizer may add a token to start from.
    pub fn read_prompt(&self) -> Result<String> {
        let text = with_plain_line_ends(&self.read()?);
        if !self.raw && text.trim().is_empty() { Err(offload::Error::EmptyPrompt.into()) } else { Ok(text) }
    }

    /// A chat before the user's first message.
    pub fn opening(&self) -> Conversation {
        let turns = Vec::from_iter(self.system.iter().map(|text| Turn::System(with_plain_line_ends(text))));
        Conversation { turns, ..self.template.conversation() }
    }

    /// Encodes `text` as the user's message in a chat. `None` means that it is to be taken raw.
    pub fn encode_chat<T>(
        &self,
        text: &str,
        encode: impl FnOnce(&Chat) -> Result<T, offload::Error>,
    ) -> Result<Option<T>> {
        if self.raw {
            return Ok(None);
        }
        let Conversation { turns, variables, .. } = self.opening();
        let needs_template = !turns.is_empty() || !variables.is_empty();
        let messages = turns.iter().map(|system| Message::system(system.text())).chain([Message::user(text)]);
        match encode(&Chat { variables, ..Chat::new(messages.collect()) }) {
            Err(offload::Error::Text(offload::text::TextError::NoTemplate)) if !needs_template => {
                output::note("the model has no chat template, so the text is taken as it is");
                Ok(None)
            }
            outcome => Ok(Some(outcome?)),
        }
    }
}
