//! `offload run`: answers one prompt, or chats.

use std::{ops::ControlFlow, path::PathBuf};

use anyhow::Result;
use clap::Args;
use offload::{
    Generation, Generator, Image, Prompt,
    text::{Conversation, Turn},
};
use serde_json::json;

use super::chat;
use crate::{
    flags::{AnswerFlags, FollowerJob, GeneratorFlags, ModelFlags, VisionFlags},
    input::PromptFlags,
    output, show_answer, signals,
    trace::{self, TraceFlag},
};

/// The arguments of `offload run`.
#[derive(Args)]
#[command(mut_arg("prompt", |prompt| prompt.help("The text, which follows any that is piped in [default: a chat]")))]
#[command(mut_arg("raw", |raw| raw.conflicts_with_all(["json_schema", "json_schema_file", "think_budget", "image"])))]
pub struct RunCommand {
    #[command(flatten)]
    model: ModelFlags,
    #[command(flatten)]
    prompt: PromptFlags,
    /// Show the model this PNG, JPEG, WebP or GIF file. May be repeated
    #[arg(long, value_name = "FILE")]
    image: Vec<PathBuf>,
    /// Show in more detail where the time went
    #[arg(long)]
    report: bool,
    #[command(flatten)]
    trace: TraceFlag,
    /// Print one JSON object at the end instead of streaming
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    answer: AnswerFlags,
    #[command(flatten)]
    generator: GeneratorFlags,
}

impl RunCommand {
    pub fn follower_job(&self) -> FollowerJob<'_> {
        self.generator.follower_job(&self.model)
    }

    pub fn execute(&self) -> Result<()> {
        let request = self.answer.request()?;
        let mut conversation = Conversation { schema: self.answer.schema()?, ..self.prompt.opening() };
        let trace = self.trace.draft()?;
        let images: Vec<Image> = self.image.iter().map(|path| Image::open(path)).collect::<Result<_, _>>()?;
        let markers: String = images.into_iter().map(|image| conversation.attach(image)).collect();
        let for_images = (!markers.is_empty()).then(|| self.generator.vision.for_images()).transpose()?;
        if self.prompt.is_left_to_terminal() && !self.prompt.raw && !self.json {
            let mut generator = self.load(trace.is_some(), for_images.as_ref().unwrap_or(&self.generator.vision))?;
            chat::converse(&mut generator, &conversation, markers, &request, self.report)?;
            return trace::write(trace, generator.engine());
        }
        let text = self.prompt.read_prompt()?;
        if self.prompt.raw {
            self.model.note_unused_template("--raw uses no template");
        }
        let vision = match for_images {
            Some(vision) => vision,
            None => self.generator.vision.for_text_only()?,
        };
        let mut generator = self.load(trace.is_some(), &vision)?;
        let prompt = if conversation.schema.is_some() || !markers.is_empty() {
            conversation.turns.push(Turn::User(markers + &text));
            generator.prompter().conversation(&conversation)?
        } else {
            let chat = self.prompt.encode_chat(&text, |chat| generator.chat_prompt(chat))?;
            chat.map_or_else(|| generator.raw_prompt(&text), Ok)?
        };
        let answer = if self.json {
            let answer = generator.generate(&prompt, &request, |_| ControlFlow::Continue(()))?;
            output::print(to_json(&prompt, &answer))?;
            answer
        } else {
            signals::stop_answers(1);
            show_answer::stream(&mut generator, &prompt, &request)?
        };
        show_answer::remark_if_full(&generator, &prompt, &answer);
        show_answer::tell_timing(&prompt, &answer, self.report);
        trace::write(trace, generator.engine())?;
        // A signal runs no destructor, and the engine saves what its expert caches have learnt as it is dropped.
        drop(generator);
        signals::end_if_stopped();
        Ok(())
    }

    fn load(&self, is_traced: bool, vision: &VisionFlags) -> Result<Generator> {
        let options = self.generator.options(&self.model)?;
        let model = self.generator.open_with(&self.model, vision)?;
        if self.report {
            self.generator.placement.probe_ahead(&model)?;
        }
        let mut generator = self.generator.load(&model, &options)?;
        if is_traced {
            generator.keep_records();
        }
        Ok(generator)
    }
}

fn to_json(prompt: &Prompt, answer: &Generation) -> serde_json::Value {
    json!({
        "text": answer.text,
        "token_ids": answer.token_ids,
        "prompt_token_ids": prompt.token_ids,
        "finish_reason": answer.finish_reason.name(),
        "timing": show_answer::timing_json(answer),
    })
}
