//! `offload bench`: measures the speed of prefill and decode, as llama-bench does.

use std::{num::NonZeroUsize, time::Instant};

use anyhow::Result;
use clap::Args;
use offload::{
    Phase,
    engine::{Engine, Input, Logits, SequenceId, TierTotals},
    hub::Want,
    placement::Prediction,
};
use serde_json::json;

use crate::{
    UsageError,
    flags::{FollowerJob, ModelFlags, PlacementFlags, VisionFlags, note_unused},
    output, timing,
    trace::{self, TraceFlag},
};

/// The arguments of `offload bench`.
#[derive(Args)]
pub struct BenchCommand {
    #[command(flatten)]
    model: ModelFlags,
    /// Tokens in the prompt test; 0 skips it
    #[arg(short, long, alias = "n-prompt", value_name = "N", default_value_t = Prediction::PROMPT_TOKENS)]
    prompt: usize,
    /// Tokens in the generation test; 0 skips it
    #[arg(short = 'n', long, alias = "n-gen", value_name = "N", default_value_t = Prediction::GENERATED_TOKENS)]
    generate: usize,
    /// Tokens already in the context when each test starts
    #[arg(short, long, alias = "n-depth", value_name = "N", default_value_t = 0)]
    depth: usize,
    /// Tokens in each step of the generation test
    #[arg(long, value_name = "N", default_value = "1")]
    rows: NonZeroUsize,
    /// Runs of each test
    #[arg(short, long, alias = "repetitions", value_name = "N", default_value = "3")]
    repeats: NonZeroUsize,
    /// Show where each test's time went
    #[arg(long)]
    report: bool,
    #[command(flatten)]
    trace: TraceFlag,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    placement: PlacementFlags,
}

/// The speed of one test over its runs, in tokens per second. All is zero or empty if it was skipped.
#[derive(Default)]
struct BenchResult {
    mean: f64,
    deviation: f64,
    tiers: Vec<TierTotals>,
}

/// Feeds random tokens to one sequence, so that routing varies as it does on text.
struct BenchRunner {
    engine: Engine,
    sequence: SequenceId,
    random: fastrand::Rng,
    generated_rows: usize,
}

impl BenchRunner {
    /// The seconds that `count` tokens take after the first `depth`, which stay.
    fn time(&mut self, phase: Phase, count: usize, depth: usize) -> Result<f64> {
        // A recurrent state that could not be saved is recomputed.
        let kept = self.engine.truncate(self.sequence, depth)?;
        self.append(Phase::Prefill, depth - kept)?;
        self.engine.save_state(self.sequence)?;
        self.append(phase, count)
    }

    /// The seconds that `count` more tokens take.
    fn append(&mut self, phase: Phase, count: usize) -> Result<f64> {
        let vocabulary = self.engine.vocabulary() as u32;
        let tokens: Vec<u32> = (0..count).map(|_| self.random.u32(..vocabulary)).collect();
        let start = Instant::now();
        let (rows, logits) =
            if phase == Phase::Decode { (self.generated_rows, Logits::All) } else { (usize::MAX, Logits::Last) };
        for tokens in tokens.chunks(rows) {
            self.engine.step(&[Input { sequence: self.sequence, tokens, phase, logits }], |_| {})?;
        }
        Ok(start.elapsed().as_secs_f64())
    }

    fn measure(&mut self, phase: Phase, count: usize, bench: &BenchCommand) -> Result<BenchResult> {
        if count == 0 {
            return Ok(BenchResult::default());
        }
        self.engine.reset_timings();
        let runs = (0..bench.repeats.get()).map(|_| Ok(count as f64 / self.time(phase, count, bench.depth)?));
        let rates = runs.collect::<Result<Vec<f64>>>()?;
        let mean = rates.iter().sum::<f64>() / rates.len() as f64;
        let squares: f64 = rates.iter().map(|rate| (rate - mean).powi(2)).sum();
        let deviation = (squares / (rates.len() - 1).max(1) as f64).sqrt();
        Ok(BenchResult { mean, deviation, tiers: self.engine.timings().tiers().to_vec() })
    }
}

impl BenchCommand {
    pub fn follower_job(&self) -> FollowerJob<'_> {
        FollowerJob { model: &self.model, placement: &self.placement, draft: None, is_loaded: true }
    }

    pub fn execute(&self) -> Result<()> {
        if self.prompt == 0 && self.generate == 0 {
            return Err(UsageError("with -p 0 and -n 0 there is nothing to measure".into()).into());
        }
        self.model.note_unused_text_flags("bench runs on random tokens");
        if self.generate == 0 {
            note_unused("-n 0 skips the generation test", &[("--rows", self.rows.get() > 1)]);
        }
        let options = self.placement.options_for(self.depth.saturating_add(self.prompt.max(self.generate)))?;
        let trace = self.trace.draft()?;
        let model = self.model.open_for(Want::Weights, &self.placement, None, &VisionFlags::OFF)?;
        let mut machine = self.placement.devices.detect()?;
        if self.report {
            self.placement.probe(&mut machine, &model)?;
        }
        let mut engine = self.placement.load_engine(&model, &machine, &options)?;
        engine.discard_expert_rates();
        for device in engine.plan().hardware().devices().iter().filter(|device| device.software) {
            output::note(format_args!("{} is software, so these are not a card's speeds", device.name));
        }
        let (sequence, random) = (engine.create_sequence(), fastrand::Rng::with_seed(0));
        let mut runner = BenchRunner { engine, sequence, random, generated_rows: self.rows.get() };

        // One warm-up, and then the tokens that both tests start from.
        runner.time(Phase::Prefill, self.prompt, 0)?;
        runner.time(Phase::Decode, self.generate.min(1), 0)?;
        runner.time(Phase::Prefill, self.depth, 0)?;
        if trace.is_some() {
            runner.engine.keep_records();
        }
        let prefill = runner.measure(Phase::Prefill, self.prompt, self)?;
        let decode = runner.measure(Phase::Decode, self.generate, self)?;
        // Neither is lost if the other cannot be written.
        let printed = self.print(&prefill, &decode);
        trace::write(trace, &runner.engine).and(printed)
    }

    fn print(&self, prefill: &BenchResult, decode: &BenchResult) -> Result<()> {
        let tests = [("prefill", self.prompt, prefill), ("decode", self.generate, decode)];
        let tests = tests.into_iter().filter(|(_, tokens, _)| *tokens > 0);
        for (name, _, speed) in tests.clone().filter(|_| self.report) {
            output::tell(format_args!("{name}, all runs:\n{}\n", timing::table(&speed.tiers)));
        }
        if self.json {
            return output::print(json!({
                "prefill_tokens_per_s": prefill.mean,
                "decode_tokens_per_s": decode.mean,
                "prefill_deviation": prefill.deviation,
                "decode_deviation": decode.deviation,
                "prefill_tiers": timing::json(&prefill.tiers),
                "decode_tiers": timing::json(&decode.tiers),
            }));
        }
        let rows = tests.map(|(name, tokens, speed)| {
            let [mean, deviation] = [speed.mean, speed.deviation].map(|rate| format!("{rate:.1}"));
            [name.to_owned(), tokens.to_string(), self.depth.to_string(), mean, deviation]
        });
        output::print(output::table(["test", "tokens", "depth", "tok/s", "deviation"], 1, rows))
    }
}
