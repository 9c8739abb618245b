//! Suggests settings that would make a plan faster, by planning again with each change.

use offload_kernels::KvFormat;
use offload_placement::{DeviceId, Hardware, Limits, Plan, Program, Tier};
use rayon::prelude::*;

use crate::{
    Model,
    quantize::{Quantization, QuantizationRecipe},
};

/// A smaller gain is within the error of a prediction.
const LEAST_GAIN: f64 = 0.04;
const SHORTEST_CONTEXT: usize = 4096;

/// A change of settings that a user could make.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Change {
    /// Store the KV cache in this format.
    Kv(KvFormat),
    /// Provide for this many tokens.
    Context(usize),
    /// Convert the weights.
    Quantize(Quantization),
    /// Give a tier this budget. Several cards share it in the proportions of their own.
    Budget(Tier, u64),
    /// Leave every tensor to the planner.
    NoPins,
}

/// A change of settings, with its predicted gain in speed and memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Advice {
    /// What to do.
    pub change: Change,
    /// By how much it shrinks the weights and the KV cache.
    pub freed_bytes: u64,
    /// The share by which prompts get faster.
    pub prefill_gain: f64,
    /// The share by which answers get faster.
    pub decode_gain: f64,
}

impl Advice {
    fn pays(&self) -> bool {
        self.decode_gain >= LEAST_GAIN || self.prefill_gain >= LEAST_GAIN && self.decode_gain >= 0.0
    }
}

impl Model {
    /// The changes to one of its plans that pay with `depth` tokens in the context, the best for answers first.
    ///
    /// Of the shorter contexts, it gives the largest power of two that pays. There are none for several machines.
    pub fn advice(&self, plan: &Plan, depth: usize) -> Vec<Advice> {
        if plan.hardware().wire().is_some() {
            return Vec::new();
        }
        let adviser = Adviser { program: self.program_of(plan), plan, depth };
        let changes = adviser.other_changes();
        let try_out = |&change: &Change| adviser.try_out(change);
        let (mut advice, others): (Vec<Advice>, Vec<Advice>) = match crate::thread_pool::start() {
            Ok(()) => rayon::join(|| adviser.smaller_cache(), || changes.par_iter().filter_map(try_out).collect()),
            Err(_) => (adviser.smaller_cache(), changes.iter().filter_map(try_out).collect()),
        };
        advice.extend(others);
        advice.sort_by(|a, b| b.decode_gain.total_cmp(&a.decode_gain));
        advice
    }
}

/// Tries changes to one plan. Each try costs a whole search.
struct Adviser<'a> {
    /// The model's own, as it was before planning.
    program: &'a Program,
    plan: &'a Plan,
    depth: usize,
}

impl Adviser<'_> {
    /// Whether the model is spread over several memories, so that room in the fastest is worth something.
    fn is_split(&self) -> bool {
        let homes = self.plan.homes();
        let has_choice = self.plan.hardware().devices().len() > 1;
        let is_on_one_accelerator = homes.iter().all(|&home| home == homes[0] && home != DeviceId::HOST);
        self.plan.disk().has_blocks() || has_choice && !is_on_one_accelerator
    }

    /// The KV format and the context that pay.
    fn smaller_cache(&self) -> Vec<Advice> {
        let is_q8 = self.plan.limits().kv_format == KvFormat::Q8;
        let format = if is_q8 { None } else { self.try_out(Change::Kv(KvFormat::Q8)) };
        // Q8 frees about as much as half the context does.
        let half_may_pay = is_q8 || format.is_some();
        let context = if self.is_split() { self.largest_context(half_may_pay) } else { None };
        format.into_iter().chain(context).collect()
    }

    /// Bisects the powers of two. The first try is at the end where one try is likely to settle it: the largest if that
    /// may pay, and otherwise the shortest, which shows whether any does.
    fn largest_context(&self, half_may_pay: bool) -> Option<Advice> {
        let shortest = SHORTEST_CONTEXT.max((self.depth + SHORTEST_CONTEXT / 2).next_power_of_two());
        let doubling = std::iter::successors(Some(shortest), |context| context.checked_mul(2));
        let contexts: Vec<usize> = doubling.take_while(|&context| context < self.plan.limits().context).collect();
        let mut undecided = 0..contexts.len();
        let mut next = if half_may_pay { contexts.len().checked_sub(1)? } else { 0 };
        let mut best = None;
        while !undecided.is_empty() {
            match self.try_out(Change::Context(contexts[next])) {
                Some(advice) => {
                    best = Some(advice);
                    undecided.start = next + 1;
                }
                None => undecided.end = next,
            }
            next = undecided.start.midpoint(undecided.end);
        }
        best
    }

    fn other_changes(&self) -> Vec<Change> {
        let plan = self.plan;
        let fewer_bits = if plan.npu_device().is_some() { Quantization::W4 } else { Quantization::Q4_0 };
        let more_ram = budget_of(plan.hardware(), Tier::Cpu).saturating_mul(2);
        let changes = [
            // Below 8 bits a weight, converting again would cost too much accuracy.
            (weight_bytes(plan) >= plan.program().parameters()).then_some(Change::Quantize(fewer_bits)),
            plan.disk().has_blocks().then_some(Change::Budget(Tier::Cpu, more_ram)),
            self.more_vram().filter(|_| self.is_split()),
            (!plan.limits().pins.is_empty()).then_some(Change::NoPins),
        ];
        changes.into_iter().flatten().collect()
    }

    /// Twice as much on every card. A GPU whose memory is a part of RAM cannot have more than that.
    fn more_vram(&self) -> Option<Change> {
        let hardware = self.plan.hardware();
        let vram = budget_of(hardware, Tier::Gpu);
        let shares_ram = hardware.of_tier(Tier::Gpu).all(|card| hardware.memory(card).shares_ram);
        let most = if shares_ram { budget_of(hardware, Tier::Cpu) } else { u64::MAX };
        let more = vram.saturating_mul(2).min(most);
        (more > vram).then_some(Change::Budget(Tier::Gpu, more))
    }

    /// What the change brings, if it pays.
    fn try_out(&self, change: Change) -> Option<Advice> {
        let changed = replan(self.program.clone(), self.plan, change)?;
        let [before, after] = [self.plan, &changed].map(|plan| plan.predict(self.depth));
        // These only move things, although the new plan may keep fewer saved states.
        let only_moves = matches!(change, Change::Budget(..) | Change::NoPins);
        let advice = Advice {
            change,
            freed_bytes: if only_moves { 0 } else { held_bytes(self.plan).saturating_sub(held_bytes(&changed)) },
            prefill_gain: after.prefill_tokens_per_s / before.prefill_tokens_per_s - 1.0,
            decode_gain: after.decode_tokens_per_s / before.decode_tokens_per_s - 1.0,
        };
        advice.pays().then_some(advice)
    }
}

fn weight_bytes(plan: &Plan) -> u64 {
    plan.program().tensors().iter().map(|tensor| tensor.bytes()).sum()
}

fn held_bytes(plan: &Plan) -> u64 {
    plan.devices().map(|id| plan.footprint(id).kv_bytes).fold(weight_bytes(plan), u64::saturating_add)
}

/// That of all the tier's devices together.
fn budget_of(hardware: &Hardware, tier: Tier) -> u64 {
    hardware.of_tier(tier).map(|id| hardware.memory(id).budget_bytes).fold(0, u64::saturating_add)
}

fn set_budget(hardware: &mut Hardware, tier: Tier, bytes: u64) {
    let before = u128::from(budget_of(hardware, tier).max(1));
    for id in Vec::from_iter(hardware.of_tier(tier)) {
        let budget = &mut hardware.memory_mut(id).budget_bytes;
        *budget = (u128::from(*budget) * u128::from(bytes) / before) as u64;
    }
}

fn replan(mut program: Program, plan: &Plan, change: Change) -> Option<Plan> {
    let mut hardware = plan.hardware().clone();
    let batch_rows = plan.limits().batch_rows.min(Limits::USUAL_BATCH_ROWS);
    let mut limits = Limits { batch_rows, ..plan.limits().clone() };
    match change {
        Change::Kv(format) => limits.kv_format = format,
        Change::Context(tokens) => limits.context = tokens,
        Change::Quantize(quantization) => QuantizationRecipe::new(&program, quantization).ok()?.apply_to(&mut program),
        Change::Budget(tier, bytes) => set_budget(&mut hardware, tier, bytes),
        Change::NoPins => limits.pins.clear(),
    }
    offload_placement::plan(&program, &hardware, &limits).ok()
}
