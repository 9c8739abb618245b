//! Turns the name that a user gives a model into its files.

use std::path::Path;

use crate::{
    Error,
    checkpoint::Checkpoint,
    hub::{Hub, ModelId, Progress, Want},
};

/// Names with these endings are files, although `models/small.gguf` reads like a hub id too.
const FILE_ENDINGS: [&str; 4] = [".gguf", ".json", ".safetensors", ".bin"];

/// Opens a local file or folder, or else a hub id, of which it downloads what the cache lacks.
pub fn locate(name: &Path, want: Want, progress: &mut dyn FnMut(Progress<'_>)) -> Result<Checkpoint, Error> {
    // Opening gives the reason if the path cannot even be looked at.
    if name.try_exists().unwrap_or(true) {
        return Ok(Checkpoint::open(name)?);
    }
    let is_file = |text: &&str| !text.contains(':') && FILE_ENDINGS.iter().any(|ending| text.ends_with(ending));
    let id = name.to_str().filter(|text| !is_file(text)).and_then(|text| text.parse::<ModelId>().ok());
    let id = id.ok_or_else(|| Error::NotFound(name.to_owned()))?;
    let fetched = Hub::from_env().and_then(|hub| hub.fetch(&id, want, progress));
    let mut path = fetched.map_err(|cause| Error::Download { name: name.to_owned(), cause })?;
    if want == Want::SmallFiles && path.is_dir() {
        // The cache may hold only some of the weights.
        path.push("config.json");
    }
    Ok(Checkpoint::open(&path)?)
}
