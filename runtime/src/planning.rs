//! Plans a model, and chooses its context where the user has not.

use std::path::PathBuf;

use offload_kernels::{KvFormat, PAGE_TOKENS};
use offload_placement::{
    DeviceId, Hardware, Limits, Pin, Plan, PlanError, Port, Program, Role, SplitKind, TensorId, Tier,
};

use crate::{ClusterError, DrafterChoice, Error, Model, checkpoint::limits::MAX_CONTEXT};

/// The longest context that a model gets unasked.
const DEFAULT_CONTEXT: usize = 32_768;
/// The default context is divided by up to this to keep a model off the disk.
const MOST_SHORTENED: usize = 8;
/// Beside a disk tier, the KV cache of a default context takes at most one part in this many of RAM.
const KV_SHARE_BESIDE_DISK: u64 = 4;
/// A drafter must promise this much more speed, since its guesses may be worse than is usual.
const LEAST_GAIN_OF_DRAFTER: f64 = 1.05;

/// The context length, the KV cache format and the other settings of a plan. The defaults suit one answer at a time.
#[derive(Clone, Debug, Default)]
pub struct PlanOptions {
    /// Positions in a sequence. By default [`Model::default_context`], or less where RAM is short.
    pub context: Option<usize>,
    /// How the KV cache is stored.
    pub kv_format: KvFormat,
    /// Tensors whose tier is not left to the planner.
    pub pins: Vec<Pin>,
    /// Overrides [`Limits::batch_rows`].
    pub batch_rows: Option<usize>,
    /// Overrides [`Limits::logit_rows`].
    pub logit_rows: Option<usize>,
    /// Overrides [`Limits::sequences`].
    pub sequences: Option<usize>,
    /// See [`Limits::sharers`].
    pub sharers: usize,
    /// Whether each row of logits comes with its [`LogitsRow::hidden`](crate::engine::LogitsRow::hidden).
    pub hidden: bool,
    /// Whether the model's multi-token head, or what [`Model::set_drafter`] gave it, is planned too.
    pub drafter: DrafterChoice,
    /// How the model is divided between several machines, if that is not left to the planner.
    pub split: Option<SplitKind>,
    /// A file from [`Model::save_plan`], which then gives the context, the KV format, the pins and that choice.
    pub saved: Option<PathBuf>,
}

impl PlanOptions {
    pub(crate) fn limits(&self, context: usize) -> Limits {
        let usual = Limits::new(context);
        Limits {
            kv_format: self.kv_format,
            pins: self.pins.clone(),
            batch_rows: self.batch_rows.unwrap_or(usual.batch_rows).clamp(1, context),
            logit_rows: self.logit_rows.unwrap_or(usual.logit_rows).max(1),
            sequences: self.sequences.unwrap_or(usual.sequences).max(1),
            sharers: self.sharers,
            split: self.split,
            outputs: if self.hidden { vec![Port::Logits, Port::Hidden] } else { vec![Port::Logits] },
            ..usual
        }
    }
}

impl Model {
    /// The context that it was trained for, up to 32,768.
    pub fn default_context(&self) -> usize {
        self.network().trained_context.min(DEFAULT_CONTEXT)
    }

    /// Places it on `hardware`. The plan's budgets leave out what is set aside for a vision tower.
    pub fn plan(&self, hardware: &Hardware, options: &PlanOptions) -> Result<Plan, Error> {
        match self.tower() {
            Ok(_) if hardware.wire().is_some() => Err(ClusterError::Images.into()),
            Ok(tower) => self.plan_beside_tower(tower, hardware, options),
            Err(_) => self.plan_text(hardware, options),
        }
    }

    pub(crate) fn plan_text(&self, hardware: &Hardware, options: &PlanOptions) -> Result<Plan, Error> {
        match &options.saved {
            Some(_) if hardware.wire().is_some() => return Err(ClusterError::SavedPlan.into()),
            Some(path) => return self.restore_plan(path, hardware, options),
            None => {}
        }
        // Each rank would have to make all the experts to keep its share of them.
        let split = options.split.or(self.makes_experts().then_some(SplitKind::Layers));
        let options = &PlanOptions { split, ..options.clone() };
        let Some(drafter) = self.drafter().filter(|_| options.drafter != DrafterChoice::Off) else {
            return self.plan_program(&self.network().program, hardware, options);
        };
        if options.drafter == DrafterChoice::On {
            return self.plan_program(&drafter.program, hardware, options);
        }
        let plain = match self.plan_program(&self.network().program, hardware, options) {
            // The pattern may name the drafter's tensors.
            Err(Error::Plan(PlanError::UnmatchedPin(_))) => {
                return self.plan_program(&drafter.program, hardware, options);
            }
            plain => plain?,
        };
        let drafted = offload_placement::plan(&drafter.program, hardware, &options.limits(plain.limits().context));
        let pays = |drafted: &Plan| {
            let guesses = drafted.drafting(0).map_or(0, |drafting| drafting.guesses);
            let gain = plain.typical_seconds() / drafted.typical_seconds_with(guesses);
            gain >= LEAST_GAIN_OF_DRAFTER && (self.check_room(drafted).is_ok() || self.check_room(&plain).is_err())
        };
        Ok(drafted.ok().filter(pays).unwrap_or(plain))
    }

    fn makes_experts(&self) -> bool {
        let mut tensors = self.network().program.tensors().iter().enumerate();
        tensors.any(|(id, tensor)| tensor.role == Role::Expert && tensor.matrices > 1 && self.is_made(TensorId(id)))
    }

    /// Whether a plan leaves nothing on disk but embedding tables, which cost too little to give up any context for.
    /// Such a table must be in a file. It must not be tied to the head either, even if that is on another rank.
    fn is_in_ram(&self, plan: &Plan) -> bool {
        let is_tied = |table| plan.local_nodes().any(|node| node.op.matrices().contains(&table));
        plan.machines().into_iter().all(|machine| {
            let has_tied_table = machine.disk().tables.iter().any(|table| is_tied(table.lookup.table));
            !machine.disk().has_blocks() && !self.has_made_on_disk(machine) && !has_tied_table
        })
    }

    /// Plans for the context that the user has asked for, or else for the default one, shortened where RAM is short.
    fn plan_program(&self, program: &Program, hardware: &Hardware, options: &PlanOptions) -> Result<Plan, Error> {
        let context = options.context.unwrap_or(self.default_context());
        if !(1..=MAX_CONTEXT).contains(&context) {
            return Err(Error::ContextRange(context));
        }
        let plan_for = |context| offload_placement::plan(program, hardware, &options.limits(context));
        let whole = plan_for(context);
        let is_in_ram = |plan: &Plan| self.is_in_ram(plan);
        let is_short = match &whole {
            Ok(plan) => !is_in_ram(plan),
            Err(error) => matches!(error, PlanError::OverBudget { .. }),
        };
        if options.context.is_some() || !is_short {
            return Ok(whole?);
        }
        let contexts: Vec<usize> = (PAGE_TOKENS..context).step_by(PAGE_TOKENS).chain([context]).collect();
        // A GPU that must be filled needs no search, and leaves RAM the least.
        let mut filled = hardware.clone();
        for card in hardware.of_tier(Tier::Gpu) {
            filled[card].required = true;
        }
        let outline = |context| offload_placement::plan(program, &filled, &options.limits(context));
        let longest = |contexts: &[usize], suits: &dyn Fn(&Plan) -> bool| {
            let suits = |&context: &usize| outline(context).is_ok_and(|plan| suits(&plan));
            let (shortest, others) = contexts.split_first().filter(|(shortest, _)| suits(shortest))?;
            plan_for(*others[..others.partition_point(suits)].last().unwrap_or(shortest)).ok()
        };
        let long_enough = contexts.partition_point(|&each| each < context / MOST_SHORTENED);
        if let Some(plan) = longest(&contexts[long_enough..], &is_in_ram) {
            return Ok(plan);
        }
        let host = DeviceId::HOST;
        let has_small_cache =
            |it: &Plan| it.footprint(host).kv_bytes <= it.allowance_bytes(host) / KV_SHARE_BESIDE_DISK;
        let leaves_room = |plan: &Plan| plan.machines().into_iter().all(has_small_cache);
        let with_disk = whole.ok().filter(leaves_room).or_else(|| longest(&contexts, &leaves_room));
        match with_disk.or_else(|| longest(&contexts, &is_in_ram)) {
            Some(plan) => Ok(plan),
            // If none fits, the error is that of the shortest.
            None => Ok(plan_for(contexts[0])?),
        }
    }
}
