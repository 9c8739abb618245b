//! Saves a plan to a file and restores it. The file has the planner's inputs, and the device of each tensor.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use offload_placement::{DeviceId, Hardware, Label, Limits, Pin, Plan, Program, Tier};
use serde::{Deserialize, Serialize};

use crate::{
    ClusterError, Draft, Error, Model, PlanOptions,
    checkpoint::limits::{MAX_CONTEXT, MAX_PINS, at_most},
    files::{saved_devices::MatchedDevices, stored_hardware::StoredHardware},
    stored,
};

/// Few enough that a pattern which lists them is quick to compile and to match.
const NAMES_PER_PIN: usize = 256;

/// The file's JSON.
#[derive(Serialize, Deserialize)]
struct SavedPlan {
    family: String,
    parameters: u64,
    fingerprint: String,
    context: usize,
    kv: String,
    place: Vec<String>,
    /// The devices that it uses.
    hardware: StoredHardware,
    /// Each with the label of its device among those.
    tensors: BTreeMap<String, String>,
}

/// A checksum of the tensors' names, formats and shapes, which are all that a plan depends on.
fn fingerprint(program: &Program) -> String {
    let each = program.tensors().iter();
    let mut lines: Vec<String> =
        each.map(|it| format!("{} {} {} {} {}\n", it.name, it.format, it.matrices, it.rows, it.columns)).collect();
    lines.sort();
    stored::checksum(lines.concat())
}

/// The tensors that one device has to itself. How the others are cached or shared follows from the budgets.
fn sole_homes(plan: &Plan) -> BTreeMap<String, Label> {
    let mut homes = vec![BTreeSet::new(); plan.program().tensors().len()];
    for device in plan.devices() {
        for tensor in plan.nodes_on(device).flat_map(|(_, node)| node.op.tensors()) {
            homes[tensor.0].insert(plan.hardware().label(device));
        }
    }
    for tensor in plan.disk().tensors() {
        if homes[tensor.0].remove(&Tier::Cpu.into()) {
            homes[tensor.0].insert(Tier::Disk.into());
        }
    }
    let sole = plan.program().tensors().iter().zip(homes).filter(|(_, devices)| devices.len() == 1);
    sole.filter_map(|(tensor, devices)| Some((tensor.name.clone(), *devices.first()?))).collect()
}

/// Pins that send every tensor to its home.
fn pins_to(homes: &BTreeMap<String, Label>) -> Result<Vec<Pin>, String> {
    let mut names: BTreeMap<Label, Vec<&str>> = BTreeMap::new();
    for (name, &home) in homes {
        names.entry(home).or_default().push(name);
    }
    let groups = names.iter().flat_map(|(home, names)| names.chunks(NAMES_PER_PIN).map(move |some| (home, some)));
    groups.map(|(home, names)| format!("{{{}}}={home}", names.join(",")).parse()).collect()
}

/// What a card is called once those that `plan` does not use are left out.
fn label_among_used(plan: &Plan, label: Label) -> Label {
    let Some(card) = label.index.and(plan.hardware().find(label)) else { return label };
    let used: Vec<DeviceId> = plan.hardware().of_tier(Tier::Gpu).filter(|id| plan.homes().contains(id)).collect();
    Label { index: used.iter().position(|&id| id == card).filter(|_| used.len() > 1), ..label }
}

impl SavedPlan {
    fn restore(&self, model: &Model, actual: &Hardware, options: &PlanOptions) -> Result<Plan, String> {
        let SavedPlan { family, parameters, context, .. } = self;
        let is_meant =
            |program: &&Program| family == model.network().family && self.fingerprint == fingerprint(program);
        let Some(program) = [&model.network().program, model.whole_program()].into_iter().find(is_meant) else {
            return Err(format!(
                "it was made for another model, or another --quantize or --draft: {family} with {parameters} parameters"
            ));
        };
        let needed = options.context.unwrap_or(1);
        if !(needed..=MAX_CONTEXT).contains(context) {
            return Err(format!("its context of {context} tokens is not from {needed} to {MAX_CONTEXT}"));
        }
        let names: BTreeSet<&String> = program.tensors().iter().map(|tensor| &tensor.name).collect();
        if let Some(name) = self.tensors.keys().find(|name| !names.contains(name)) {
            return Err(format!("the model has no tensor `{name}`"));
        }
        at_most("pattern count", self.place.len(), MAX_PINS).map_err(|problem| problem.to_string())?;
        let pins = self.place.iter().map(|pin| pin.parse()).collect::<Result<_, _>>()?;
        let limits = Limits { kv_format: self.kv.parse()?, pins, ..options.limits(*context) };
        let homes = self.tensors.iter().map(|(name, home)| Ok((name.clone(), home.parse()?)));
        let homes: BTreeMap<String, Label> = homes.collect::<Result<_, String>>()?;
        let MatchedDevices { as_saved, as_found } = MatchedDevices::new(self.hardware.read()?, actual)?;
        // The same inputs give the same plan, unless the planner, a budget or the file has changed since.
        let again = offload_placement::plan(program, &as_saved, &limits).ok();
        let plan = match again.filter(|plan| sole_homes(plan) == homes) {
            Some(plan) => plan,
            None => offload_placement::plan(program, &as_saved, &Limits { pins: pins_to(&homes)?, ..limits })
                .map_err(|error| error.to_string())?,
        };
        Ok(plan.with_rates_of(&as_found))
    }
}

impl Model {
    /// Saves one of its plans in a [`stored::plan_draft`], for [`PlanOptions::saved`].
    pub fn save_plan(&self, plan: &Plan, draft: Draft) -> Result<(), Error> {
        if plan.hardware().wire().is_some() {
            return Err(ClusterError::SavedPlan.into());
        }
        let used = plan.hardware().filtered(|id| plan.homes().contains(&id));
        let label = |label| label_among_used(plan, label).to_string();
        let pins = plan.limits().pins.iter().map(|pin| format!("{}={}", pin.pattern.glob(), label(pin.device)));
        let saved = SavedPlan {
            family: self.network().family.to_owned(),
            parameters: plan.program().parameters(),
            fingerprint: fingerprint(plan.program()),
            context: plan.limits().context,
            kv: plan.limits().kv_format.to_string(),
            place: pins.collect(),
            hardware: StoredHardware::new(&used),
            tensors: sole_homes(plan).into_iter().map(|(name, home)| (name, label(home))).collect(),
        };
        stored::write(draft, "plan", stored::version_for(&used), &saved)
    }

    pub(crate) fn restore_plan(&self, path: &Path, hardware: &Hardware, options: &PlanOptions) -> Result<Plan, Error> {
        let saved: SavedPlan = stored::read(path, "plan")?;
        let refused = |problem| stored::refusal(path, format_args!("this plan cannot be used: {problem}"));
        saved.restore(self, hardware, options).map_err(refused)
    }
}
