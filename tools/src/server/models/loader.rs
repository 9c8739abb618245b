//! Opens and loads the served models, and says what each takes of the memory budgets.

use std::sync::Arc;

use anyhow::Result;
use offload::{
    Generator, Machine, Model, Options, Prompter, TextSource,
    placement::{DeviceId, Hardware, Plan},
    text::Pooling,
};
use serde_json::Value;

use crate::{
    commands::plan,
    flags::{GeneratorFlags, ModelFlags},
};

/// A model that pools every row of a text reads it in batches of this many.
const POOLED_ROWS: usize = 128;

/// A model that the server lists, whether or not it is loaded.
pub struct ServedModel {
    /// What requests call it.
    pub name: String,
    pub flags: ModelFlags,
}

/// The served models, and the flags with which they are loaded.
pub struct ModelLoader<'a> {
    pub served_models: Vec<ServedModel>,
    flags: &'a GeneratorFlags,
    options: Options,
    pooling: Option<Pooling>,
    /// The budgets that several models share, as they were before any was loaded.
    shared: Option<Hardware>,
}

/// A model that is about to be loaded.
pub struct OpenedModel {
    model: Model,
    options: Options,
    /// What it will take of each budget.
    pub bytes: Vec<u64>,
}

/// What the handlers need of a loaded model. Its generator is with the worker thread.
pub struct LoadedModel {
    pub prompter: Arc<Prompter>,
    /// As `offload plan --json` shows it.
    pub plan: Value,
    pub context: usize,
    /// The value of `--pooling`.
    pub pooling: Option<Pooling>,
    /// What it takes of each budget.
    pub bytes: Vec<u64>,
}

/// What a model's plan and that of its vision tower take of each device's budget.
fn budget_use(plan: &Plan, tower: Option<&Plan>) -> Vec<u64> {
    let of_tower = |id: DeviceId| {
        tower.filter(|tower| tower.devices().any(|own| own == id)).map_or(0, |tower| tower.taken_bytes(id))
    };
    plan.hardware().local_ids().map(|id| plan.taken_bytes(id) + of_tower(id)).collect()
}

impl<'a> ModelLoader<'a> {
    pub fn new(
        served_models: Vec<ServedModel>,
        flags: &'a GeneratorFlags,
        mut options: Options,
        pooling: Option<Pooling>,
    ) -> Result<Self> {
        options.plan.hidden = true;
        let shared = (served_models.len() > 1).then(|| Machine::detect(&options.devices)).transpose()?;
        let shared = shared.map(|machine| machine.hardware().clone());
        if let Some(hardware) = &shared {
            // What is free shrinks with each model that is loaded.
            options.devices.ram = Some(hardware.memory(DeviceId::HOST).budget_bytes);
            options.plan.sequences = Some(1);
        }
        Ok(ModelLoader { served_models, flags, options, pooling, shared })
    }

    /// Whether models that take so much fit together.
    pub fn fit<'b>(&self, models: impl Iterator<Item = &'b [u64]> + Clone) -> bool {
        self.shared.iter().all(|hardware| {
            let total = |device: usize| models.clone().filter_map(|bytes| bytes.get(device)).sum::<u64>();
            hardware.local_ids().enumerate().all(|(device, id)| total(device) <= hardware.memory(id).budget_bytes)
        })
    }

    pub fn open(&self, index: usize) -> Result<OpenedModel> {
        let model = self.flags.open(&self.served_models[index].flags)?;
        let mut options = self.options.clone();
        // If the model's files are at fault, a request for an embedding hears of it.
        let own_pooling = || TextSource::new(model.checkpoint(), &options.text).pooling().ok().flatten();
        if self.pooling.or_else(own_pooling).is_some_and(|pooling| pooling != Pooling::Last) {
            options.plan.logit_rows = Some(POOLED_ROWS);
        }
        let Some(hardware) = &self.shared else { return Ok(OpenedModel { model, options, bytes: Vec::new() }) };
        let mut planned = options.plan_options(&model, hardware)?;
        if options.plan.context.is_none() {
            // The longest context that fits would leave no room for another model.
            planned.context = planned.context.map(|longest| longest.min(model.default_context()));
        }
        let plan = model.plan(hardware, &planned)?;
        let bytes = budget_use(&plan, model.plan_tower(&plan, hardware, &planned).as_ref().ok());
        options.plan.context = planned.context;
        Ok(OpenedModel { model, options, bytes })
    }

    pub fn load(&self, OpenedModel { model, options, .. }: OpenedModel) -> Result<(Generator, LoadedModel)> {
        let generator = self.flags.load(&model, &options)?;
        let (plan, prompter) = (generator.engine().plan(), Arc::clone(generator.prompter()));
        // The template is read now, while a descriptor is surely free. Completions need none, so it may be missing.
        let _ = prompter.dialect();
        let mut described = plan::to_json(&model, plan, plan.predict(0));
        described["tower"] = plan::tower(generator.tower_plan());
        let loaded = LoadedModel {
            plan: described,
            context: plan.limits().context,
            pooling: self.pooling,
            bytes: budget_use(plan, generator.tower_plan()),
            prompter,
        };
        Ok((generator, loaded))
    }
}
