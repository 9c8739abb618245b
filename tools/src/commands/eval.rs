//! `offload eval`: measures the perplexity of a text, and saves its logits.

use std::{num::NonZeroUsize, path::PathBuf};

use anyhow::{Result, anyhow, ensure};
use clap::{ArgGroup, Args};
use offload::{
    Draft, Model, Phase, PlanOptions, TextSource,
    engine::{Engine, Input, Logits, check_logits},
    hub::Want,
    internals::checkpoint::read_text,
};
use serde_json::json;

use super::npy;
use crate::{
    flags::{FollowerJob, ModelFlags, PlacementFlags, VisionFlags},
    input, output, timing,
};

/// Enough rows of logits at once to keep the matrix kernels busy.
const LOGIT_ROWS: usize = 128;

/// The arguments of `offload eval`.
#[derive(Args)]
#[command(group = ArgGroup::new("input").required(true).args(["file", "tokens"]))]
pub struct EvalCommand {
    #[command(flatten)]
    model: ModelFlags,
    /// Score this text, with no chat template
    #[arg(short, long)]
    file: Option<PathBuf>,
    /// Score the token ids in this JSON array
    #[arg(long, value_name = "FILE")]
    tokens: Option<PathBuf>,
    /// Save the logits as a float32 .npy file, a row for each token
    #[arg(long, value_name = "FILE")]
    logits: Option<PathBuf>,
    /// Rows in a batch; 1 treats every row as generated
    #[arg(long, value_name = "N")]
    batch: Option<NonZeroUsize>,
    /// Score runs of this many tokens, each from an empty context
    #[arg(long, value_name = "N")]
    window: Option<NonZeroUsize>,
    /// Show where the time went
    #[arg(long)]
    report: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    placement: PlacementFlags,
}

impl EvalCommand {
    pub fn follower_job(&self) -> FollowerJob<'_> {
        FollowerJob { model: &self.model, placement: &self.placement, draft: None, is_loaded: true }
    }

    pub fn execute(&self) -> Result<()> {
        let path = self.file.as_ref().or(self.tokens.as_ref()).expect("the parser requires one of them");
        let text = input::with_plain_line_ends(&read_text(path)?);
        let logits = self.logits.as_deref().map(|path| Draft::create(path, npy::MAGIC)).transpose()?;
        let model = if self.file.is_some() {
            self.model.note_unused_template("eval scores the text as it is");
            self.model.open(&self.placement, None, &VisionFlags::OFF)?
        } else {
            self.model.note_unused_text_flags("--tokens gives the token ids");
            self.model.open_for(Want::Weights, &self.placement, None, &VisionFlags::OFF)?
        };
        if self.report {
            self.placement.probe_ahead(&model)?;
        }
        let tokens: Vec<u32> = if self.file.is_some() {
            TextSource::new(model.checkpoint(), &self.model.text_options()).tokenizer()?.encode(&text)?
        } else {
            serde_json::from_str(&text)
                .map_err(|error| anyhow!("{}: this is not one JSON array of token ids: {error}", path.display()))?
        };
        ensure!(!tokens.is_empty(), "{}: there are no tokens to score", path.display());
        let window = self.window.map_or(usize::MAX, NonZeroUsize::get).min(tokens.len());
        ensure!(window > 1 || self.logits.is_some(), "perplexity needs at least 2 tokens in a row");

        let mut engine = self.load(&model, window)?;
        if let Some(logits) = &logits {
            let header = npy::header(tokens.len(), engine.vocabulary());
            logits.check_room((header.len() + tokens.len() * engine.vocabulary() * size_of::<f32>()) as u64)?;
            logits.write(&header)?;
        }

        let phase = if self.batch == Some(NonZeroUsize::MIN) { Phase::Decode } else { Phase::Prefill };
        let kv_format = engine.plan().limits().kv_format;
        let (mut total_loss, mut scored) = (0.0, 0);
        for tokens in tokens.chunks(window) {
            let (sequence, mut checked, mut written) = (engine.create_sequence(), Ok(()), Ok(()));
            engine.step(&[Input { sequence, tokens, phase, logits: Logits::All }], |row| {
                if checked.is_ok() {
                    checked = check_logits(row.values, kv_format);
                }
                if let (Some(logits), Ok(())) = (&logits, &written) {
                    written = logits.write(bytemuck::cast_slice(row.values));
                }
                if let Some(&next) = tokens.get(row.token + 1) {
                    total_loss += negative_log_probability(row.values, next);
                    scored += 1;
                }
            })?;
            checked?;
            written?;
            engine.release(sequence)?;
        }
        let perplexity = (scored > 0).then(|| (total_loss / f64::from(scored)).exp());
        ensure!(perplexity.is_none_or(f64::is_finite), "the perplexity overflows, so the weights must be damaged");
        if let Some(logits) = logits {
            logits.finish()?;
        }

        if self.report {
            output::tell(timing::table(engine.timings().tiers()));
        }
        match perplexity {
            _ if self.json => output::print(json!({ "perplexity": perplexity, "scored_tokens": scored })),
            Some(perplexity) => output::print(format_args!("perplexity {perplexity:.4} over {scored} tokens")),
            None => Ok(()),
        }
    }

    fn load(&self, model: &Model, window: usize) -> Result<Engine> {
        let trained = model.network().trained_context;
        let context = self.placement.options().context.unwrap_or(trained);
        ensure!(window <= context, "{window} tokens do not fit the context of {context}; use --window or --context");
        let options = PlanOptions {
            batch_rows: self.batch.map(NonZeroUsize::get),
            logit_rows: Some(self.batch.map_or(LOGIT_ROWS, NonZeroUsize::get)),
            ..self.placement.options_for(window)?
        };
        self.placement.load_engine(model, &self.placement.devices.detect()?, &options)
    }
}

fn negative_log_probability(logits: &[f32], token: u32) -> f64 {
    let largest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let total: f64 = logits.iter().map(|logit| f64::from((logit - largest).exp())).sum();
    total.ln() - f64::from(logits[token as usize] - largest)
}
