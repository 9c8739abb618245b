//! Finds a model's vision tower, and builds its program.

use std::{collections::BTreeSet, num::NonZeroUsize, path::PathBuf};

use offload_backends::Weights;
use offload_kernels::KvFormat;
use offload_placement::{DeviceId, Hardware, Limits, Pin, Plan, PlanError, Port, Program, TensorId, Tier};

use super::{Intake, Markup};
use crate::{
    Checkpoint, Error, Model, Observer, PlanOptions, checkpoint::Problem, models::TowerNetwork,
    weight_sources::WeightSources,
};

/// How [`Model::with_vision`] finds and sizes a vision tower.
#[derive(Debug, Default)]
pub struct VisionOptions {
    /// An `mmproj` file, or a whole model, whose tower is taken. By default it is the model's own, or the one beside it.
    pub tower: Option<Checkpoint>,
    /// The most tokens of an image, in place of the model's own limit.
    pub most_tokens: Option<NonZeroUsize>,
    /// Whether images are sure to come. The model must then have a tower, and it gets its RAM whatever that costs.
    pub is_required: bool,
}

/// A vision tower's program and files. No weight has been read yet.
#[derive(Debug)]
pub struct Tower {
    pub program: Program,
    pub intake: Intake,
    pub markup: Markup,
    /// Differs between towers that could give other rows for the same image.
    pub identity: String,
    pub(crate) image_rows: usize,
    is_required: bool,
    path: PathBuf,
    sources: WeightSources,
}

impl Tower {
    /// The tower for the model of `text`, or why it has none.
    pub(crate) fn open(text: &Checkpoint, options: &VisionOptions) -> Result<Tower, Error> {
        let beside = if options.tower.is_none() { text.tower_beside()? } else { None };
        let checkpoint = options.tower.as_ref().or(beside.as_ref()).unwrap_or(text);
        let Some(TowerNetwork { program, weights, rewrites, mut intake, markup, image_rows }) =
            TowerNetwork::outline(checkpoint, text)?
        else {
            let absent = || Problem::Invalid("it has no vision tower".into()).at(&checkpoint.path).into();
            return Err(if options.tower.is_some() { absent() } else { Error::NoTower });
        };
        if let Some(tokens) = options.most_tokens {
            intake.sizing = intake.sizing.within(tokens.get(), intake.cell());
            intake.check().map_err(|problem| problem.at(&checkpoint.path))?;
        }
        Ok(Tower {
            identity: format!("{:?} {:?} {intake:?}", checkpoint.weight_files(), checkpoint.weight_stamps()),
            is_required: options.is_required,
            path: checkpoint.path.clone(),
            sources: WeightSources::new(weights, rewrites),
            program,
            intake,
            markup,
            image_rows,
        })
    }

    pub(super) fn weights(&self, observer: &Observer) -> Result<Weights, Error> {
        let all = BTreeSet::from_iter((0..self.program.tensors().len()).map(TensorId));
        self.sources.make(&self.program, &all, &self.path, observer)
    }

    fn most_patches(&self) -> usize {
        self.intake.most_tokens() * self.intake.group.pow(2)
    }

    /// The RAM that the largest image takes outside the plan: its patches' values, twice while they are made.
    fn input_bytes(&self) -> u64 {
        (2 * size_of::<f32>() * self.most_patches() * self.intake.width(&self.program)) as u64
    }

    /// Places it on `hardware`, with room for the largest image. `options` has only its own pins.
    fn plan(&self, hardware: &Hardware, options: &PlanOptions, has_gpus: bool) -> Result<Plan, PlanError> {
        let mut hardware = hardware.filtered(|id| has_gpus && hardware[id].tier == Tier::Gpu);
        take(&mut hardware, DeviceId::HOST, self.input_bytes());
        let limits = Limits {
            // One layer's cache is too small to be worth eight bits.
            kv_format: if options.kv_format == KvFormat::Q8 { KvFormat::F16 } else { options.kv_format },
            batch_rows: self.most_patches(),
            logit_rows: self.intake.most_tokens(),
            outputs: vec![Port::Embeddings],
            pins: options.pins.clone(),
            ..Limits::new(self.most_patches())
        };
        offload_placement::plan(&self.program, &hardware, &limits)
    }

    /// `options` with the pins that are meant for it. One such as `*attn*=gpu` is meant for the `text` model.
    fn own_options(&self, options: &PlanOptions, text: &Program) -> PlanOptions {
        let mut own = options.clone();
        own.pins.retain(|pin| match pin.device.tier {
            // It has no matrix that an NPU takes.
            Tier::Npu => false,
            Tier::Gpu if names_any(pin, text) => false,
            _ => names_any(pin, &self.program),
        });
        own
    }
}

fn names_any(pin: &Pin, program: &Program) -> bool {
    program.tensors().iter().any(|tensor| pin.pattern.is_match(&tensor.name))
}

fn take(hardware: &mut Hardware, id: DeviceId, bytes: u64) {
    let budget = &mut hardware.memory_mut(id).budget_bytes;
    *budget = budget.saturating_sub(bytes);
}

/// `hardware`, less what a plan takes. The plan's devices are among its own.
fn left_by(plan: &Plan, hardware: &Hardware) -> Hardware {
    let mut left = hardware.clone();
    for id in plan.hardware().local_ids() {
        let is_same = |other: &DeviceId| hardware[*other].name == plan.hardware()[id].name;
        let own = hardware.ids().skip(id.0).find(is_same).unwrap_or(id);
        take(&mut left, own, plan.taken_bytes(id));
    }
    left
}

impl Model {
    /// Plans the text model in what the tower leaves.
    ///
    /// The tower gets RAM first, but VRAM only where it is pinned. Unless it is required, it gets none if
    /// the text model would then need the disk, or have a shorter context.
    pub(crate) fn plan_beside_tower(
        &self,
        tower: &Tower,
        hardware: &Hardware,
        options: &PlanOptions,
    ) -> Result<Plan, Error> {
        let own = tower.own_options(options, self.whole_program());
        let is_pinned_to_gpu = own.pins.iter().any(|pin| pin.device.tier == Tier::Gpu);
        let mut text = options.clone();
        text.pins.retain(|pin| names_any(pin, self.whole_program()) || !names_any(pin, &tower.program));
        if self.network().program.sees_images_whole() {
            text.batch_rows = Some(text.batch_rows.unwrap_or(Limits::USUAL_BATCH_ROWS).max(tower.intake.most_tokens()));
        }
        let with_room = tower.plan(hardware, &own, is_pinned_to_gpu).map_err(Error::from).and_then(|reserved| {
            let mut left = left_by(&reserved, hardware);
            take(&mut left, DeviceId::HOST, tower.input_bytes());
            self.plan_text(&left, &text)
        });
        if tower.is_required || is_pinned_to_gpu {
            let Err(Error::Plan(cause @ PlanError::OverBudget { .. })) = with_room else { return with_room };
            // The tower is not to blame if the text model does not fit alone.
            self.plan_text(hardware, &text)?;
            return Err(Error::NoRoomBesideTower(cause));
        }
        match with_room.ok().filter(|plan| !plan.disk().has_blocks()) {
            Some(plan) if plan.limits().context == options.context.unwrap_or(self.default_context()) => Ok(plan),
            shortened => {
                let alone = self.plan_text(hardware, &text)?;
                Ok(shortened.filter(|plan| plan.limits().context == alone.limits().context).unwrap_or(alone))
            }
        }
    }

    /// The plan of its vision tower, in what `plan` leaves of the `hardware` that it was made for.
    pub fn plan_tower(&self, plan: &Plan, hardware: &Hardware, options: &PlanOptions) -> Result<Plan, Error> {
        let tower = self.tower()?;
        let own = tower.own_options(options, self.whole_program());
        tower.plan(&left_by(plan, hardware), &own, true).map_err(|error| match error {
            PlanError::OverBudget { .. } => Error::NoRoomForTower,
            other => other.into(),
        })
    }
}
