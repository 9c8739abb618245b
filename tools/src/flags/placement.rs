//! The flags that the planner takes: context, formats, pinned tensors and devices.

use std::{num::NonZeroUsize, path::PathBuf};

use anyhow::Result;
use clap::Args;
use offload::{
    Checkpoint, KvFormat, Machine, Model, PlanOptions, VisionOptions,
    engine::Engine,
    placement::{Pin, Plan, SplitKind},
    quantize::Quantization,
};

use super::{DeviceFlags, devices::profiles};
use crate::{notes, output};

/// The flags that make the [`PlanOptions`], with those for devices.
#[derive(Args)]
#[command(next_help_heading = "Placement")]
pub struct PlacementFlags {
    /// Tokens of prompt and answer [default: to suit the model and memory]
    #[arg(short, long, alias = "ctx-size", value_name = "N", value_parser = parse_context)]
    context: Option<NonZeroUsize>,
    /// Convert the weights at load: w4, w8, q8_0, q4_0 or unary:PLANES.
    /// `plan` also takes the types of GGUF files, such as q4_k_m
    #[arg(long, value_name = "TYPE", verbatim_doc_comment)]
    quantize: Option<Quantization>,
    /// The KV cache's format: f16, f32 or q8
    #[arg(long, value_name = "FORMAT", default_value_t)]
    kv: KvFormat,
    /// Put tensors on a tier or a card, as in '*_exps.*=cpu' or
    /// 'blk.0.*=gpu:1'. The last match wins
    #[arg(long, value_name = "GLOB=TIER", verbatim_doc_comment)]
    place: Vec<Pin>,
    /// Give each of several machines a run of layers, or a share of every
    /// layer's experts [default: whichever is predicted to be faster]
    #[arg(long, value_name = "layers|experts", verbatim_doc_comment)]
    split: Option<SplitKind>,
    /// Use a plan that `offload plan --save` wrote
    #[arg(long, value_name = "FILE", conflicts_with_all = ["context", "kv", "place", "split"])]
    plan: Option<PathBuf>,
    #[command(flatten)]
    pub devices: DeviceFlags,
}

fn parse_context(text: &str) -> Result<NonZeroUsize, &'static str> {
    text.parse().map_err(|_| "give a number of tokens, such as 8192, or leave the flag out for the model's")
}

impl PlacementFlags {
    /// Refuses flags with which no model could run, before any download or work.
    pub fn check_for_running(&self) -> Result<()> {
        if let Some(quantization) = self.quantize {
            quantization.check_convertible()?;
        }
        self.devices.check()
    }

    /// Builds the model and applies `--quantize`. Returns the quantizer's notes too.
    pub fn model(
        &self,
        checkpoint: Checkpoint,
        draft: Option<Checkpoint>,
        vision: Option<VisionOptions>,
    ) -> Result<(Model, Vec<String>)> {
        let mut model = match vision {
            Some(options) => Model::with_vision(checkpoint, &options)?,
            None => Model::new(checkpoint)?,
        };
        if let Some(draft) = draft {
            model.set_drafter(draft)?;
        }
        let notes = self.quantize.map(|quantization| model.quantize(quantization)).transpose()?;
        Ok((model, notes.unwrap_or_default()))
    }

    /// Measures what a prediction for `model` needs, and no profile has.
    pub fn probe(&self, machine: &mut Machine, model: &Model) -> Result<()> {
        if profiles().is_some() {
            machine.probe(model.whole_program(), self.kv)?;
        }
        Ok(())
    }

    /// Does the same before the devices are opened, so that a report can show predicted times beside measured ones.
    pub fn probe_ahead(&self, model: &Model) -> Result<()> {
        self.probe(&mut Machine::detect(&self.devices.host_options())?, model)
    }

    pub fn options(&self) -> PlanOptions {
        let context = self.context.map(NonZeroUsize::get);
        PlanOptions {
            context,
            kv_format: self.kv,
            pins: self.place.clone(),
            split: self.split,
            saved: self.plan.clone(),
            ..PlanOptions::default()
        }
    }

    /// The options for a job of `tokens` positions, which is its context unless the user chose one.
    pub fn options_for(&self, tokens: usize) -> Result<PlanOptions> {
        let context = self.context.map_or(tokens, NonZeroUsize::get);
        anyhow::ensure!(tokens <= context, "{tokens} tokens do not fit the context of {context}");
        Ok(PlanOptions { context: Some(context), ..self.options() })
    }

    /// Loads a bare engine, and remarks on its plan.
    pub fn load_engine(&self, model: &Model, machine: &Machine, options: &PlanOptions) -> Result<Engine> {
        let engine = model.load(machine, options)?;
        notes::gpu::tell_refused_locks(machine);
        self.remark_on_split(engine.plan());
        Ok(engine)
    }

    /// Says so if the plan's context is shorter than the model could have had, or longer than it knows,
    /// or keeps attention off the GPU, or leaves the NPU idle.
    pub fn remark_on_context(&self, model: &Model, plan: &Plan, depth: usize) {
        let (context, usual, trained) =
            (plan.limits().context, model.default_context(), model.network().trained_context);
        if self.context.is_none() && self.plan.is_none() && context < usual {
            output::note(format_args!("the context is {context} tokens, since {usual} do not fit the budget"));
        } else if context > trained {
            output::note(format_args!("the model was trained for {trained} tokens of context, not {context}"));
        }
        let of_machine = |plan: &Plan| {
            let notes = [
                notes::gpu::attention_left_out(plan),
                notes::npu::idle_because(plan),
                notes::disk::remark(plan, depth),
            ];
            notes.into_iter().flatten().collect()
        };
        notes::ranks::of_each(plan, of_machine).into_iter().for_each(output::note);
        self.remark_on_split(plan);
    }

    /// Says so if a machine is idle, or there is none to split the model with.
    fn remark_on_split(&self, plan: &Plan) {
        if self.split.is_some() && plan.hardware().wire().is_none() {
            output::note("there is only one machine, so --split has no effect");
        }
        if let Some(idle) = notes::ranks::idle(plan) {
            output::note(idle);
        }
    }
}
