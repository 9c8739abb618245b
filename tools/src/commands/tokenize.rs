//! `offload tokenize`: prints the token ids of a prompt.

use anyhow::Result;
use clap::Args;
use offload::{TextSource, hub::Want};
use serde_json::json;

use crate::{flags::ModelFlags, input::PromptFlags, output};

/// The arguments of `offload tokenize`.
#[derive(Args)]
#[command(mut_arg("raw", |raw| raw.help("Use no chat template, add no tokens and keep line ends as they are")))]
pub struct TokenizeCommand {
    #[command(flatten)]
    model: ModelFlags,
    #[command(flatten)]
    prompt: PromptFlags,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

impl TokenizeCommand {
    pub fn execute(&self) -> Result<()> {
        let text = if self.prompt.raw { self.prompt.read()? } else { self.prompt.read_prompt()? };
        let source = TextSource::new(&self.model.checkpoint(Want::SmallFiles)?, &self.model.text_options());
        let tokenizer = source.tokenizer()?;
        let token_ids = if self.prompt.raw {
            self.model.note_unused_template("--raw uses no template");
            tokenizer.encode_bare(&text)?
        } else {
            let chat =
                self.prompt.encode_chat(&text, |chat| Ok(source.chat_template()?.encode(&tokenizer, chat)?))?;
            chat.map_or_else(|| tokenizer.encode(&text), Ok)?
        };
        if self.json {
            return output::print(json!({ "token_ids": token_ids }));
        }
        output::print(token_ids.iter().map(u32::to_string).collect::<Vec<_>>().join(" "))
    }
}
