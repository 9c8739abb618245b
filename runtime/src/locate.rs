//! Turns the name that a user gives a model into its files.

use std::path::{Path, PathBuf};

use crate::{
    Error,
    checkpoint::{Checkpoint, Config},
    hub::{Hub, HubError, ModelId, Progress, Want},
};

/// Names with these endings are files, although `models/small.gguf` reads like a hub id too.
const FILE_ENDINGS: [&str; 5] = [".gguf", ".offload", ".json", ".safetensors", ".bin"];

/// The hub id that `name` is, unless it is a local path.
pub(crate) fn hub_id(name: &Path) -> Result<Option<ModelId>, Error> {
    // Opening gives the reason if the path cannot even be looked at.
    if name.try_exists().unwrap_or(true) {
        return Ok(None);
    }
    let is_file = |text: &&str| !text.contains(':') && FILE_ENDINGS.iter().any(|ending| text.ends_with(ending));
    let id = name.to_str().filter(|text| !is_file(text)).and_then(|text| text.parse::<ModelId>().ok());
    id.map(Some).ok_or_else(|| Error::NotFound(name.to_owned()))
}

/// Opens a local file or folder, or else a hub id, of which it downloads what the cache lacks.
pub fn locate(name: &Path, want: Want, progress: &mut dyn FnMut(Progress<'_>)) -> Result<Checkpoint, Error> {
    let Some(id) = hub_id(name)? else { return Ok(Checkpoint::open(name)?) };
    let fetched = Hub::from_env().and_then(|hub| hub.fetch(&id, want, progress));
    open_fetched(fetched.map_err(failure(name))?, want)
}

fn failure(name: &Path) -> impl Fn(HubError) -> Error {
    |cause| Error::Download { name: name.to_owned(), cause }
}

fn open_fetched(mut path: PathBuf, want: Want) -> Result<Checkpoint, Error> {
    if want == Want::SmallFiles && path.is_dir() {
        // The cache may hold only some of the weights.
        path.push(Config::NAME);
    }
    Ok(Checkpoint::open(&path)?)
}

/// Opens a model only to plan it. Of a hub id, no weights are downloaded, so those of the result must not be read.
pub fn outline(name: &Path) -> Result<Checkpoint, Error> {
    let Some(id) = hub_id(name)? else { return Ok(Checkpoint::open(name)?) };
    let hub = Hub::from_env().map_err(failure(name))?;
    let files = hub.outline(&id).map_err(failure(name))?;
    let mut checkpoint = open_fetched(files.path().to_owned(), Want::SmallFiles)?;
    // They would read as zeros, and a plan does not depend on them.
    checkpoint.tensors.iter_mut().for_each(|tensors| tensors.retain(|name, tensor| !tensor.is_setting(name)));
    Ok(checkpoint)
}

/// How much [`locate`] would download to run the model.
pub fn download_bytes(name: &Path) -> Result<u64, Error> {
    let Some(id) = hub_id(name)? else { return Ok(0) };
    Hub::from_env().and_then(|hub| hub.missing_bytes(&id)).map_err(failure(name))
}

/// The tag and the size of each model, if `name` is a GGUF repository on the hub and has no tag itself.
pub fn quantizations(name: &Path) -> Result<Vec<(String, u64)>, Error> {
    let Some(id) = hub_id(name)? else { return Ok(Vec::new()) };
    Hub::from_env().and_then(|hub| hub.quantizations(&id)).map_err(failure(name))
}
