//! `offload plan`: where every tensor would go, and how fast that should be.

mod html;
mod json;
mod layers;
mod offers;
mod picture;
mod text;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use anyhow::{Result, bail, ensure};
use clap::Args;
use offload::{
    Error, Machine, Model, PlanOptions,
    hub::HubError,
    internals::placement::{Hardware, Label, Plan, Tensor, TensorId, Tier},
    stored,
};
use serde_json::json;

pub use self::{json::to_json, offers::forecast};
use self::{offers::Offer, picture::Picture};
use crate::{
    flags::{ModelFlags, PlacementFlags, SpeculationFlags},
    notes,
    output::{self, size},
};

const TENSOR_COLUMNS: [&str; 6] = ["tensor", "role", "tier", "format", "shape", "size"];

#[derive(Args)]
#[command(mut_arg("model", |model| model.help("A hub id, a folder, a GGUF file or a bare config.json")))]
pub struct ShowPlan {
    #[command(flatten)]
    model: ModelFlags,
    /// Plan for a saved profile, or for a preset: rtx3060-32g,
    /// rtx3090x2-64g, rtx4090-64g, rtx5090-128g, h100-128g, m4-max-64g,
    /// strix-halo-128g, epyc-512g, rk3588-16g or laptop-16g
    #[arg(long, value_name = "PRESET|FILE", conflicts_with = "threads", verbatim_doc_comment)]
    hardware: Option<PathBuf>,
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
}

/// What is planned for.
enum Target {
    Here(Box<Machine>),
    Elsewhere(Hardware),
}

impl Target {
    fn hardware(&self) -> &Hardware {
        match self {
            Target::Here(machine) => machine.hardware(),
            Target::Elsewhere(hardware) => hardware,
        }
    }
}

fn named_hardware(name: &Path) -> Result<Hardware> {
    match name.to_str().and_then(Hardware::preset) {
        Some(preset) => Ok(preset),
        None if name.exists() => Ok(stored::read_profile(name)?),
        None => {
            let presets = Vec::from_iter(Hardware::preset_names()).join(", ");
            bail!("{} is neither a file nor a preset; these are: {presets}", name.display())
        }
    }
}

impl ShowPlan {
    pub fn execute(&self) -> Result<()> {
        let saved = self.save.as_deref().map(stored::plan_draft).transpose()?;
        let page = self.html.as_deref().map(html::draft).transpose()?;
        let (name, devices) = (&self.model.model, &self.placement.devices);
        devices.check()?;
        let mut target = match &self.hardware {
            Some(hardware) => Target::Elsewhere(devices.options().apply_to(&named_hardware(hardware)?)?),
            None => Target::Here(Box::new(Machine::detect(&devices.options()).inspect(notes::gpu::tell_rejected)?)),
        };
        self.remark_on_devices(target.hardware());
        let offers = self.offers(&mut target)?;
        let listed = (!offers.is_empty()).then(|| offers::table(&offers, self.depth) + "\n");
        let (model, plan, notes) = match (self.plan(name, &mut target), &listed) {
            // The list answers the question even where the repository has no usual file, or that one does not fit.
            (Err(error), Some(table)) if self.save.is_none() && self.html.is_none() && is_covered_by_list(&error) => {
                let list = json!({ "quantizations": offers::json(&offers, self.depth) });
                return output::print(if self.json { list.to_string() } else { table.trim_end().to_owned() });
            }
            (planned, _) => planned?,
        };
        notes.iter().for_each(output::note);
        self.placement.remark_on_context(&model, &plan, self.depth);
        self.speculation.remark_on(&model, &plan, &self.placement);
        if let Err(refusal) = model.check_room(&plan) {
            output::note(format_args!(
                "this plan runs only from a GGUF file or a file that `offload quantize` wrote, since {refusal}"
            ));
        }

        let advice = model.advice(&plan, self.depth);
        let file = model.checkpoint().path.file_name().filter(|_| listed.is_some());
        let mut title = file.map_or(self.model.name(), |file| file.to_string_lossy().into_owned());
        title.extend(self.hardware.as_ref().map(|hardware| format!(" on {}", hardware.display())));
        let picture = Picture::new(title, &model, &plan, self.depth, &advice);
        saved.map_or(Ok(()), |draft| model.save_plan(&plan, draft))?;
        page.map_or(Ok(()), |draft| html::write(draft, &picture, &plan))?;
        if self.json {
            let mut fields = to_json(&model, &plan, plan.predict(self.depth));
            fields["bottleneck"] = json::bottlenecks(&plan, self.depth);
            fields["drafter"] = notes::drafter::json(&plan, self.depth);
            fields["advice"] = advice.iter().map(json::advice).collect();
            fields["quantizations"] = offers::json(&offers, self.depth);
            return output::print(fields);
        }
        listed.iter().try_for_each(output::print)?;
        let table = if self.tensors { output::table(TENSOR_COLUMNS, 4, tensor_rows(&plan)) } else { role_table(&plan) };
        output::print(text::render(&picture, &table))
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
    fn offers(&self, target: &mut Target) -> Result<Vec<Offer>> {
        let mut tags = offload::quantizations(&self.model.model)?;
        if tags.len() < 2 {
            return Ok(Vec::new());
        }
        output::tell(format_args!("reading the headers of {} quantizations", tags.len()));
        tags.sort_by_key(|&(_, bytes)| bytes);
        let each = tags.into_iter().map(|(tag, bytes)| {
            let id = format!("{}:{tag}", self.model.model.display());
            Offer { plan: self.plan(id.as_ref(), target).map(|(_, plan, _)| plan), tag, bytes }
        });
        Ok(each.collect())
    }

    fn plan(&self, name: &Path, target: &mut Target) -> Result<(Model, Plan, Vec<String>)> {
        let draft = self.speculation.draft().map(offload::outline).transpose()?;
        let (model, notes) = self.placement.model(offload::outline(name)?, draft)?;
        if let Target::Here(machine) = target {
            self.placement.probe(machine, &model)?;
        }
        let hardware = self.placement.devices.options().with_estimated_cards(target.hardware().clone());
        let options = PlanOptions { drafter: self.speculation.speculate.drafter_choice(), ..self.placement.options() };
        let plan = model.plan(&hardware, &options)?;
        let (depth, context) = (self.depth, plan.limits().context);
        ensure!(depth <= context, "a depth of {depth} does not fit the context of {context}; raise --context");
        Ok((model, plan, notes))
    }
}

fn is_covered_by_list(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(Error::Plan(_) | Error::Download { cause: HubError::ChooseTag { .. }, .. }))
}

/// Each tensor in the program's order, with a device that holds it and the number of its matrices there.
fn holders(plan: &Plan) -> impl Iterator<Item = (TensorId, Label, usize)> {
    let homes = plan.devices().flat_map(|device| plan.tensors_on(device).into_iter().map(move |id| (id, device)));
    let held = homes.map(|(id, device)| (id, plan.hardware().label(device), plan.matrices_on(device, id).len()));
    let on_disk = plan.disk().tensors().map(|id| (id, Tier::Disk.into(), plan.program()[id].matrices));
    held.chain(on_disk).collect::<BTreeSet<_>>().into_iter()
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
