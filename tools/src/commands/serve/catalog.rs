//! Turns the model names and folders on the command line into the list of models to serve.

use std::path::PathBuf;

use anyhow::Result;
use offload::{Checkpoint, local::models_in};

use crate::{
    UsageError,
    flags::{GeneratorFlags, ModelFlags},
    launch, output,
    server::ServedModel,
};

/// The models to serve. Each of several is opened once, so that a mistake shows now, and no request waits
/// for a download.
pub fn find(first: &ModelFlags, more: &[PathBuf], flags: &GeneratorFlags) -> Result<Vec<ServedModel>> {
    let named: Vec<ModelFlags> =
        [&first.model].into_iter().chain(more).map(|it| first.with_model(it.clone())).collect();
    if more.is_empty() && models_in_folder(first).is_empty() {
        return Ok(vec![ServedModel { name: first.name(), flags: first.clone() }]);
    }
    refuse_single_model_flags(first, flags)?;
    let mut models = Vec::new();
    for model in &named {
        let found = models_in_folder(model);
        if found.is_empty() {
            flags.open(model)?;
            let is_ambiguous = named.iter().filter(|other| other.name() == model.name()).count() > 1;
            let name = if is_ambiguous { model.model.display().to_string() } else { model.name() };
            models.push(ServedModel { name, flags: model.clone() });
        }
        for served in found {
            match flags.open(&served.flags) {
                Ok(_) => models.push(served),
                Err(error) => output::note(format_args!("{} is not served: {error}", served.name)),
            }
        }
    }
    anyhow::ensure!(!models.is_empty(), "none of the models in {} can be served", first.model.display());
    let repeats = |index: &usize| models[..*index].iter().any(|earlier| earlier.name == models[*index].name);
    match (0..models.len()).find(repeats) {
        Some(index) => Err(UsageError(format!("two models have the name {}", models[index].name)).into()),
        None => Ok(models),
    }
}

/// The models in a folder that is no model itself.
fn models_in_folder(folder: &ModelFlags) -> Vec<ServedModel> {
    let found = models_in(&folder.model);
    let is_itself = found.iter().any(|model| model.name.is_empty());
    if is_itself || found.len() == 1 && Checkpoint::open(&folder.model).is_ok() {
        return Vec::new();
    }
    found.into_iter().map(|model| ServedModel { name: model.name, flags: folder.with_model(model.path) }).collect()
}

fn refuse_single_model_flags(model: &ModelFlags, flags: &GeneratorFlags) -> Result<(), UsageError> {
    let text = model.text_options();
    let uses = [
        ("--tokenizer", text.tokenizer.is_some()),
        ("--chat-template", text.chat_template.is_some()),
        ("--draft", flags.speculation.draft().is_some()),
        ("--mmproj", flags.vision.names_a_tower()),
        ("--plan", flags.placement.options().saved.is_some()),
        ("a server on several machines", launch::cluster().is_some()),
    ];
    match uses.into_iter().find(|&(_, is_used)| is_used) {
        Some((what, _)) => Err(UsageError(format!("{what} is for one model, so name only that one"))),
        None => Ok(()),
    }
}
