//! `offload run`: answers one prompt.

use std::{
    io::{self, Write},
    ops::ControlFlow,
};

use anyhow::Result;
use clap::{Args, builder::NonEmptyStringValueParser};
use offload::{Generation, Generator, Options, Prompt, Request, hub::Want, text::Sampling};
use serde_json::json;

use crate::{
    WrongCall,
    flags::{ModelFlags, PlacementFlags},
    input::{self, PromptFlags},
    output, timing,
};

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    model: ModelFlags,
    #[command(flatten)]
    prompt: PromptFlags,
    /// The most tokens to generate [default: until the context is full]
    #[arg(short = 'n', long, value_name = "N")]
    max_tokens: Option<usize>,
    /// End the answer before this text. May be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, value_parser = NonEmptyStringValueParser::new())]
    stop: Vec<String>,
    /// Go on past the model's end tokens
    #[arg(long)]
    ignore_eos: bool,
    /// No tokens are drafted either way
    #[arg(long = "speculate", value_name = "CHOICE", value_parser = ["auto", "off"])]
    _speculate: Option<String>,
    /// Show in more detail where the time went
    #[arg(long)]
    report: bool,
    /// Print one JSON object at the end instead of streaming
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    sampling: SamplingFlags,
    #[command(flatten)]
    placement: PlacementFlags,
}

#[derive(Args)]
#[command(next_help_heading = "Sampling (the defaults are the model's)")]
struct SamplingFlags {
    /// 0 always takes the likeliest token
    #[arg(long, value_name = "T", allow_negative_numbers = true)]
    temperature: Option<f32>,
    /// Choose among this many tokens; 0 for all
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Choose among the likeliest tokens that add up to this probability
    #[arg(long, value_name = "P")]
    top_p: Option<f32>,
    /// Drop tokens below this share of the likeliest one's probability
    #[arg(long, value_name = "P")]
    min_p: Option<f32>,
    /// Above 1, makes tokens that have appeared less likely
    #[arg(long, value_name = "FACTOR")]
    repeat_penalty: Option<f32>,
    /// Makes the answer repeatable
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
}

impl SamplingFlags {
    fn sampling(&self) -> Result<Sampling, WrongCall> {
        let SamplingFlags { temperature, top_k, top_p, min_p, repeat_penalty, seed } = *self;
        let sampling = Sampling { temperature, top_k, top_p, min_p, repeat_penalty, seed };
        sampling.validate().map_err(|error| WrongCall(error.to_string()))?;
        Ok(sampling)
    }
}

impl Run {
    pub fn execute(&self) -> Result<()> {
        let request = Request {
            max_tokens: self.max_tokens,
            sampling: self.sampling.sampling()?,
            stop: self.stop.clone(),
            ignore_eos: self.ignore_eos,
        };
        let text = input::with_plain_line_ends(&self.prompt.read()?);
        // Raw text may be blank, where the tokenizer adds a token to start from.
        if !self.prompt.raw && text.trim().is_empty() {
            return Err(offload::Error::EmptyPrompt.into());
        }

        let model = self.model.open(Want::Everything, &self.placement)?;
        let options = Options {
            devices: self.placement.devices.options(),
            plan: self.placement.options(),
            text: self.model.text_options(),
        };
        let mut generator = Generator::load(&model, &options)?;
        crate::gpu_notes::tell_rejected(generator.machine());
        self.placement.remark_on_context(&model, generator.engine().plan());
        let chat = self.prompt.encode_chat(&text, |chat| generator.chat_prompt(chat))?;
        let prompt = chat.map_or_else(|| generator.raw_prompt(&text), Ok)?;

        let answer = if self.json {
            let answer = generator.generate(&prompt, &request, |_| ControlFlow::Continue(()))?;
            output::print(to_json(&prompt, &answer))?;
            answer
        } else {
            stream(&mut generator, &prompt, &request)?
        };
        self.tell_timing(&prompt, &answer, generator.engine().plan().limits.context);
        Ok(())
    }

    fn tell_timing(&self, prompt: &Prompt, answer: &Generation, context: usize) {
        let (read, written, timing) = (prompt.token_ids.len(), answer.token_ids.len(), &answer.timing);
        if read + written == context {
            output::tell(format_args!("note: the context of {context} tokens is full"));
        }
        if self.report {
            output::tell(format_args!(
                "loaded in {:.3} s, first token {:.3} s later",
                timing.load_s, timing.first_token_s
            ));
            output::tell(timing::table(&timing.tiers));
        }
        output::tell(format_args!(
            "prompt {read} at {:.1} tok/s, answer {written} at {:.1} tok/s; {}",
            timing.prefill_tokens_per_s,
            timing.decode_tokens_per_s,
            timing::summary(&timing.tiers)
        ));
    }
}

fn stream(generator: &mut Generator, prompt: &Prompt, request: &Request) -> Result<Generation> {
    let (mut stdout, mut written) = (io::stdout().lock(), Ok(()));
    let answer = generator.generate(prompt, request, |text| {
        written = stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush());
        if written.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    })?;
    written?;
    writeln!(stdout)?;
    Ok(answer)
}

fn to_json(prompt: &Prompt, answer: &Generation) -> serde_json::Value {
    let timing = &answer.timing;
    json!({
        "text": answer.text,
        "token_ids": answer.token_ids,
        "prompt_token_ids": prompt.token_ids,
        "finish_reason": answer.finish_reason.name(),
        "timing": {
            "load_s": timing.load_s,
            "first_token_s": timing.first_token_s,
            "prefill_tokens_per_s": timing.prefill_tokens_per_s,
            "decode_tokens_per_s": timing.decode_tokens_per_s,
            "tiers": timing::json(&timing.tiers),
        },
    })
}
