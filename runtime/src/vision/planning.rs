//! Plans a vision tower and the text model into the same memory.

use offload_kernels::KvFormat;
use offload_placement::{DeviceId, Hardware, Limits, Pin, Plan, PlanError, Port, Program, Tier};

use super::VisionTower;
use crate::{Error, Model, PlanOptions};

impl VisionTower {
    fn most_patches(&self) -> usize {
        self.preprocessing.most_tokens() * self.preprocessing.group.pow(2)
    }

    /// The RAM that the largest image takes outside the plan: its patches' values, twice while they are made.
    fn input_bytes(&self) -> u64 {
        (2 * size_of::<f32>() * self.most_patches() * self.preprocessing.width(&self.program)) as u64
    }

    /// Places it on `hardware`, with room for the largest image. `options` has only its own pins.
    fn plan(&self, hardware: &Hardware, options: &PlanOptions, has_gpus: bool) -> Result<Plan, PlanError> {
        let mut hardware = hardware.filtered(|id| has_gpus && hardware[id].tier == Tier::Gpu);
        take(&mut hardware, DeviceId::HOST, self.input_bytes());
        let limits = Limits {
            // One layer's cache is too small to be worth eight bits.
            kv_format: if options.kv_format == KvFormat::Q8 { KvFormat::F16 } else { options.kv_format },
            batch_rows: self.most_patches(),
            logit_rows: self.preprocessing.most_tokens(),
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
        tower: &VisionTower,
        hardware: &Hardware,
        options: &PlanOptions,
    ) -> Result<Plan, Error> {
        let own = tower.own_options(options, self.whole_program());
        let is_pinned_to_gpu = own.pins.iter().any(|pin| pin.device.tier == Tier::Gpu);
        let mut text = options.clone();
        text.pins.retain(|pin| names_any(pin, self.whole_program()) || !names_any(pin, &tower.program));
        if self.network().program.sees_images_whole() {
            text.batch_rows =
                Some(text.batch_rows.unwrap_or(Limits::USUAL_BATCH_ROWS).max(tower.preprocessing.most_tokens()));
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
