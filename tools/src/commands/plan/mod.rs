//! `offload plan`: shows where every tensor would go, and predicts the speed.

mod html;
mod json;
mod layers;
mod overview;
mod quantizations;
mod target;
mod text;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};
use clap::Args;
use offload::{
    Error, Model, PlanOptions,
    hub::HubError,
    internals::placement::{Hardware, Label, Plan, Prediction, Tensor, TensorId, Tier},
    stored,
};
use serde_json::json;

pub use self::{
    json::{to_json, tower},
    quantizations::forecast,
};
use self::{
    overview::PlanOverview,
    quantizations::QuantizationPlan,
    target::{TargetFlags, TargetHardware},
};
use crate::{
    flags::{FollowerJob, ModelFlags, PlacementFlags, SpeculationFlags, VisionFlags},
    notes,
    output::{self, size},
};

const TENSOR_COLUMNS: [&str; 6] = ["tensor", "role", "tier", "format", "shape", "size"];

/// The arguments of `offload plan`.
#[derive(Args)]
#[command(mut_arg("model", |model| model.help("A hub id, a folder, a GGUF file or a bare config.json")))]
pub struct PlanCommand {
    #[command(flatten)]
    model: ModelFlags,
    #[command(flatten)]
    target: TargetFlags,
    /// Predict with this many tokens already in the context
    #[arg(short, long, value_name = "N", default_value_t = 0)]
    depth: usize,
    /// List every tensor
    #[arg(long)]
    tensors: bool,
    /// Save the plan, for --plan
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    /// Write the plan as one web page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    placement: PlacementFlags,
    #[command(flatten)]
    speculation: SpeculationFlags,
    #[command(flatten)]
    vision: VisionFlags,
}

impl PlanCommand {
    pub fn follower_job(&self) -> Option<FollowerJob<'_>> {
        let follower_job =
            FollowerJob { model: &self.model, placement: &self.placement, draft: None, is_loaded: false };
        self.target.is_here().then_some(follower_job)
    }

    pub fn execute(&self) -> Result<()> {
        let saved = self.save.as_deref().map(stored::plan_draft).transpose()?;
        let page = self.html.as_deref().map(html::draft).transpose()?;
        let (name, devices) = (&self.model.model, &self.placement.devices);
        devices.check()?;
        self.model.note_unused_text_flags("a plan reads no text");
        let mut target = self.target.target(devices)?;
        self.remark_on_devices(target.hardware());
        let quantizations = self.quantizations(&mut target)?;
        let listed = (!quantizations.is_empty()).then(|| quantizations::table(&quantizations, self.depth) + "\n");
        let (model, plan, notes) = match (self.plan(name, &mut target), &listed) {
            // The list answers the question even where the repository has no usual file, or that one does not fit.
            (Err(error), Some(table)) if self.save.is_none() && self.html.is_none() && is_covered_by_list(&error) => {
                let list = json!({ "quantizations": quantizations::json(&quantizations, self.depth) });
                return output::print(if self.json { list.to_string() } else { table.trim_end().to_owned() });
            }
            (planned, _) => planned?,
        };
        notes.iter().for_each(output::note);
        self.placement.remark_on_context(&model, &plan, self.depth);
        self.speculation.remark_on(&model, &plan, &self.placement);
        self.vision.remark_on(&model, &self.model.name());
        if let Err(refusal) = model.check_room(&plan) {
            output::note(format_args!(
                "this plan runs only from a GGUF file or a file that `offload quantize` wrote, since {refusal}"
            ));
        }

        let advice = model.advice(&plan, self.depth);
        let file = model.checkpoint().path.file_name().filter(|_| listed.is_some());
        let mut title = file.map_or(self.model.name(), |file| file.to_string_lossy().into_owned());
        title += &self.target.suffix();
        let alone = plan.hardware().wire().map(|_| self.alone(&model, &plan));
        let tower = model.plan_tower(&plan, &self.hardware(&target), &self.placement.options());
        let mut overview = PlanOverview {
            alone: alone.map(alone_in_words),
            ..PlanOverview::new(title, &model, &plan, self.depth, &advice)
        };
        overview.notes.extend(notes::tower::description(&tower));
        if let Some(draft) = saved {
            model.save_plan(&plan, draft)?;
        }
        if let Some(draft) = page {
            html::write(draft, &overview, &plan)?;
        }
        if self.json {
            let mut fields = to_json(&model, &plan, plan.predict(self.depth));
            fields["bottleneck"] = json::bottlenecks(&plan, self.depth);
            fields["drafter"] = notes::drafter::json(&plan, self.depth);
            fields["tower"] = json::tower(tower.as_ref().ok());
            fields["alone"] = alone.flatten().map(json::speeds).into();
            fields["advice"] = advice.iter().map(json::advice).collect();
            fields["quantizations"] = quantizations::json(&quantizations, self.depth);
            return output::print(fields);
        }
        if let Some(listed) = listed {
            output::print(listed)?;
        }
        let table = if self.tensors { output::table(TENSOR_COLUMNS, 4, tensor_rows(&plan)) } else { role_table(&plan) };
        output::print(text::render(&overview, &table))
    }

    /// The speeds of a cluster's first machine by itself, with the same context, if it has a plan for that.
    fn alone(&self, model: &Model, plan: &Plan) -> Option<Prediction> {
        let options = PlanOptions { context: Some(plan.limits().context), ..self.placement.options() };
        Some(model.plan(&plan.hardware().filtered(|_| true), &options).ok()?.predict(self.depth))
    }

    fn remark_on_devices(&self, found: &Hardware) {
        let planned = self.placement.devices.options().with_estimated_cards(found.clone());
        let lack = if found.find(Tier::Gpu.into()).is_none() { "there is no GPU" } else { "there is no further GPU" };
        for card in planned.ids().skip(found.devices().len()) {
            let (budget, name) = (size(planned.memory(card).budget_bytes), &planned[card].name);
            output::note(format_args!("{lack}, so this plan is for a card of {budget} ({name})"));
        }
        self.placement.devices.remark_on_budgets(&planned);
    }

    /// Each quantization of a GGUF repository that has several, the smallest first.
    fn quantizations(&self, target: &mut TargetHardware) -> Result<Vec<QuantizationPlan>> {
        let mut tags = offload::quantizations(&self.model.model)?;
        if tags.len() < 2 {
            return Ok(Vec::new());
        }
        output::tell(format_args!("reading the headers of {} quantizations", tags.len()));
        tags.sort_by_key(|&(_, bytes)| bytes);
        let each = tags.into_iter().map(|(tag, bytes)| {
            let id = format!("{}:{tag}", self.model.model.display());
            QuantizationPlan { plan: self.plan(id.as_ref(), target).map(|(_, plan, _)| plan), tag, bytes }
        });
        Ok(each.collect())
    }

    fn hardware(&self, target: &TargetHardware) -> Hardware {
        self.placement.devices.options().with_estimated_cards(target.hardware().clone())
    }

    fn plan(&self, name: &Path, target: &mut TargetHardware) -> Result<(Model, Plan, Vec<String>)> {
        let draft = self.speculation.draft().map(offload::outline).transpose()?;
        let vision = self.vision.options(target.hardware().wire().is_none(), |name| Ok(offload::outline(name)?))?;
        let (model, notes) = self.placement.model(offload::outline(name)?, draft, vision)?;
        if let TargetHardware::Here(machine) = target {
            self.placement.probe(machine, &model)?;
        }
        let options = PlanOptions { drafter: self.speculation.speculate.drafter_choice(), ..self.placement.options() };
        let plan = model.plan(&self.hardware(target), &options)?;
        let (depth, context) = (self.depth, plan.limits().context);
        ensure!(depth <= context, "a depth of {depth} does not fit the context of {context}; raise --context");
        Ok((model, plan, notes))
    }
}

fn alone_in_words(alone: Option<Prediction>) -> String {
    let Some(Prediction { prefill_tokens_per_s: prompt, decode_tokens_per_s: answer }) = alone else {
        return "rank 0 alone has no room for it".into();
    };
    format!("rank 0 alone: prompt {prompt:.1} tok/s, answer {answer:.1} tok/s")
}

fn is_covered_by_list(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(Error::Plan(_) | Error::Download { cause: HubError::ChooseTag { .. }, .. }))
}

/// Each tensor in the program's order, with a device that holds it and the number of its matrices there.
fn holders(plan: &Plan) -> impl Iterator<Item = (TensorId, Label, usize)> {
    let mut held = BTreeSet::new();
    for plan in plan.machines() {
        for device in plan.hardware().local_ids() {
            let (label, tensors) = (plan.hardware().label(device), plan.tensors_on(device).into_iter());
            held.extend(tensors.map(|id| (id, label, plan.matrices_on(device, id).len())));
        }
        held.extend(plan.disk().tensors().map(|id| (id, plan.hardware().disk_label(), plan.program()[id].matrices)));
    }
    held.into_iter()
}

/// A tensor that two devices hold is listed for each, with the experts that it has there.
fn placed(plan: &Plan) -> impl Iterator<Item = (Tensor, Label)> {
    holders(plan).map(|(id, device, matrices)| (Tensor { matrices, ..plan.program()[id].clone() }, device))
}

fn tensor_rows(plan: &Plan) -> impl Iterator<Item = [String; 6]> {
    placed(plan).map(|(tensor, tier)| {
        let sides = [tensor.matrices, tensor.rows].into_iter().filter(|&side| side > 1).chain([tensor.columns]);
        let shape = sides.map(|side| side.to_string()).collect::<Vec<_>>().join("x");
        let role = tensor.role.name().to_owned();
        [tensor.name.clone(), role, tier.to_string(), tensor.format.to_string(), shape, size(tensor.bytes())]
    })
}

fn role_table(plan: &Plan) -> String {
    let mut groups: BTreeMap<_, Vec<Tensor>> = BTreeMap::new();
    for (tensor, tier) in placed(plan) {
        groups.entry((tensor.role, tier)).or_default().push(tensor);
    }
    let rows = groups.into_iter().map(|((role, tier), tensors)| {
        let formats = Vec::from_iter(tensors.iter().map(|tensor| tensor.format.name()).collect::<BTreeSet<_>>());
        let bytes = tensors.iter().map(|tensor| tensor.bytes()).sum();
        [role.name().to_owned(), tier.to_string(), formats.join(" "), tensors.len().to_string(), size(bytes)]
    });
    output::table(["role", "tier", "formats", "tensors", "size"], 3, rows)
}
