//! The models on this machine: in the hub's cache, in the folders of Ollama and LM Studio, or in any folder.

mod folder;
mod ollama;

use std::{
    env,
    path::{Path, PathBuf},
};

pub use folder::models_in;

use crate::{
    checkpoint::gguf::GgufName,
    hub::{Hub, HubError},
};

/// Below the home folder.
const LM_STUDIO_FOLDERS: [&str; 2] = [".lmstudio/models", ".cache/lm-studio/models"];

/// The program whose folder has a local model. offload deletes only from the hub's cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ModelStore {
    /// The hub's cache, which offload downloads into.
    Hub,
    /// Ollama.
    Ollama,
    /// LM Studio.
    LmStudio,
}

impl ModelStore {
    /// The name shown to users.
    pub fn name(self) -> &'static str {
        match self {
            ModelStore::Hub => "hub cache",
            ModelStore::Ollama => "Ollama",
            ModelStore::LmStudio => "LM Studio",
        }
    }
}

/// A model whose files are on this machine.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LocalModel {
    /// The name that opens it, as in `offload run NAME`.
    pub name: String,
    /// Its folder, or its first file.
    pub path: PathBuf,
    /// Its size on disk.
    pub bytes: u64,
    /// Whether all its files are here.
    pub is_whole: bool,
}

/// Every model that can be opened by name, with the store that has it.
pub fn list() -> Result<Vec<(ModelStore, LocalModel)>, HubError> {
    let downloaded = Hub::from_env()?.downloads().into_iter().map(|model| (ModelStore::Hub, model));
    Ok(downloaded.chain(of_other_programs()).collect())
}

fn of_other_programs() -> impl Iterator<Item = (ModelStore, LocalModel)> {
    let folders = LM_STUDIO_FOLDERS.into_iter().filter_map(|folder| Some(env::home_dir()?.join(folder)));
    let lm_studio =
        folders.flat_map(|folder| models_in(&folder)).map(|model| (ModelStore::LmStudio, named_as_on_hub(model)));
    ollama::models().into_iter().map(|model| (ModelStore::Ollama, model)).chain(lm_studio)
}

/// LM Studio keeps a repository `org/name` in a folder of that name.
fn named_as_on_hub(model: LocalModel) -> LocalModel {
    let parts: Vec<&str> = model.name.splitn(3, '/').collect();
    let name = match (&parts[..], GgufName::parse(&model.name)) {
        ([org, name, _], Some(file)) => format!("{org}/{name}:{}", file.tag()),
        _ => return model,
    };
    LocalModel { name, ..model }
}

/// The model that another program keeps under this name. Ollama's may lack its `:latest`.
pub fn kept_by_another_program(name: &Path) -> Option<(ModelStore, LocalModel)> {
    let name = name.to_str()?;
    let is_named = |own: &str| {
        [Some(own), own.strip_suffix(":latest")].into_iter().flatten().any(|it| it.eq_ignore_ascii_case(name))
    };
    of_other_programs().find(|(_, model)| model.is_whole && is_named(&model.name))
}
