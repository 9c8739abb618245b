//! The flags for sampling, stopping and JSON schemas. To `serve` they are the defaults of requests.

use std::path::PathBuf;

use anyhow::{Result, anyhow};
use clap::{Args, builder::NonEmptyStringValueParser};
use offload::{Request, internals::checkpoint::read_text, text::Sampling};
use serde_json::{Map, Value};

use super::template::parse_object;
use crate::UsageError;

/// The largest bias or penalty. It outweighs any logit, and sums of it stay finite.
pub const MOST_BIAS: f32 = 1e6;

/// The flags that make a [`Request`].
#[derive(Args)]
#[command(next_help_heading = "The answer")]
pub struct AnswerFlags {
    /// The most tokens to generate [default: until the context is full]
    #[arg(short = 'n', long, aliases = ["predict", "n-predict"], value_name = "N")]
    max_tokens: Option<usize>,
    /// The most tokens of thinking, after which the model must answer
    #[arg(long, alias = "reasoning-budget", value_name = "N")]
    think_budget: Option<usize>,
    /// End the answer before this text. May be repeated
    #[arg(long, alias = "reverse-prompt", value_name = "TEXT", allow_hyphen_values = true)]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    stop: Vec<String>,
    /// Go on past the model's end tokens
    #[arg(long)]
    ignore_eos: bool,
    /// Hold the answer to this JSON schema; {} stands for any object
    #[arg(short = 'j', long, value_name = "JSON", value_parser = parse_object)]
    json_schema: Option<Map<String, Value>>,
    /// The same, from a file
    #[arg(long, value_name = "FILE", conflicts_with = "json_schema")]
    json_schema_file: Option<PathBuf>,
    #[command(flatten)]
    sampling: SamplingFlags,
}

/// The sampler's flags.
#[derive(Args)]
#[command(next_help_heading = "Sampling (the defaults are the model's)")]
struct SamplingFlags {
    /// 0 always takes the likeliest token
    #[arg(long, alias = "temp", value_name = "T", allow_negative_numbers = true)]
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
    /// Taken from the logit of each token that the answer has used
    #[arg(long, value_name = "AMOUNT", allow_negative_numbers = true, value_parser = parse_bias)]
    presence_penalty: Option<f32>,
    /// Taken from it for each time that the answer has used it
    #[arg(long, value_name = "AMOUNT", allow_negative_numbers = true, value_parser = parse_bias)]
    frequency_penalty: Option<f32>,
    /// Add to a token's logit, as in 15043+1 or 15043-inf. May be repeated
    #[arg(short, long, value_name = "ID+AMOUNT", value_parser = parse_token_bias)]
    logit_bias: Vec<(u32, f32)>,
    /// Makes the answer repeatable
    #[arg(short, long, value_name = "N")]
    seed: Option<u64>,
}

fn parse_bias(text: &str) -> Result<f32, String> {
    let bias = text.parse::<f32>().ok().filter(|bias| bias.abs() <= MOST_BIAS);
    bias.ok_or_else(|| format!("give a number from -{MOST_BIAS} to {MOST_BIAS}"))
}

fn parse_token_bias(text: &str) -> Result<(u32, f32), String> {
    let usage = || "give a token's id and a signed amount, as in 15043+1 or 15043-inf".to_owned();
    let (token, bias) = text.split_at(text.find(['+', '-']).ok_or_else(usage)?);
    let bias = if bias.eq_ignore_ascii_case("-inf") { -MOST_BIAS } else { parse_bias(bias)? };
    Ok((token.parse().map_err(|_| usage())?, bias))
}

impl AnswerFlags {
    pub fn request(&self) -> Result<Request, UsageError> {
        let SamplingFlags { temperature, top_k, top_p, min_p, repeat_penalty, seed, .. } = self.sampling;
        let sampling = Sampling { temperature, top_k, top_p, min_p, repeat_penalty, seed };
        sampling.validate().map_err(|error| UsageError(error.to_string()))?;
        Ok(Request {
            max_tokens: self.max_tokens,
            sampling,
            presence_penalty: self.sampling.presence_penalty.unwrap_or(0.0),
            frequency_penalty: self.sampling.frequency_penalty.unwrap_or(0.0),
            logit_bias: self.sampling.logit_bias.clone(),
            stop: self.stop.clone(),
            ignore_eos: self.ignore_eos,
            thinking_budget: self.think_budget,
            ..Request::default()
        })
    }

    /// What the answer must fit.
    pub fn schema(&self) -> Result<Option<Value>> {
        let mut schema = self.json_schema.clone();
        if let Some(path) = &self.json_schema_file {
            let parsed = parse_object(&read_text(path)?);
            schema = Some(parsed.map_err(|problem| anyhow!("{}: {problem}", path.display()))?);
        }
        if let Some(any) = schema.as_mut().filter(|schema| schema.is_empty()) {
            any.insert("type".into(), "object".into());
        }
        Ok(schema.map(Value::Object))
    }
}
