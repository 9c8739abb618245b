//! Resolves a model's name, a path or a hub id, to a checkpoint, and downloads it if need be.

use std::{
    io,
    path::{Path, PathBuf},
};

use crate::{
    Error, Model, TextOptions, TextSource,
    checkpoint::{Checkpoint, Config},
    hub::{Hub, HubError, ModelId, Progress, ProgressFactory, Want},
    local::kept_by_another_program,
    models::{is_only_a_head, is_only_a_tower},
};

/// Names with these endings are files, although `models/small.gguf` reads like a hub id too.
const FILE_ENDINGS: [&str; 5] = [".gguf", ".offload", ".json", ".safetensors", ".bin"];

/// Where a model's files are: on this machine, or on the hub.
pub(crate) enum CheckpointLocation {
    Local(PathBuf),
    Hub(ModelId),
}

/// A path comes first, then the hub's cache, then the folders of other programs, and only then a download.
pub(crate) fn location_of(name: &Path) -> Result<CheckpointLocation, Error> {
    let id = match hub_id(name) {
        Ok(None) => return Ok(CheckpointLocation::Local(name.to_owned())),
        Ok(Some(id)) if Hub::from_env().is_ok_and(|hub| hub.has(&id)) => return Ok(CheckpointLocation::Hub(id)),
        Ok(Some(id)) => Ok(CheckpointLocation::Hub(id)),
        Err(error) => Err(error),
    };
    kept_by_another_program(name).map_or(id, |(_, model)| Ok(CheckpointLocation::Local(model.path)))
}

/// The hub id that `name` is, unless it is a local path.
fn hub_id(name: &Path) -> Result<Option<ModelId>, Error> {
    // Opening gives the reason if the path cannot even be looked at. To Windows, an address is no valid name.
    if name.try_exists().unwrap_or_else(|error| error.kind() != io::ErrorKind::InvalidFilename) {
        return Ok(None);
    }
    let text = name.to_str().unwrap_or_default();
    if ModelId::within_address(text).is_some() {
        return text.parse().map(Some).map_err(failure(name));
    }
    let is_file = !text.contains(':') && FILE_ENDINGS.iter().any(|ending| text.ends_with(ending));
    match text.parse() {
        Ok(id) if !is_file => Ok(Some(id)),
        _ => Err(Error::NotFound(name.to_owned())),
    }
}

/// Opens a local file or folder, or else a hub id, of which it downloads what the cache lacks.
///
/// A model whose small files or headers show that it cannot run is refused before its weights are downloaded.
pub fn locate(name: &Path, want: Want, progress: &mut dyn FnMut(Progress<'_>)) -> Result<Checkpoint, Error> {
    let id = match location_of(name)? {
        CheckpointLocation::Local(path) => return Ok(Checkpoint::open(&path)?),
        CheckpointLocation::Hub(id) => id,
    };
    let vet = |path: &Path| check_outline(path, want).map_err(|error| HubError::Refused(error.to_string()));
    let fetched = Hub::from_env().and_then(|hub| match want {
        Want::SmallFiles => hub.fetch(&id, want, progress),
        Want::Everything | Want::Weights => hub.fetch_vetted(&id, want, Some(&vet), progress),
    });
    open_fetched(fetched.map_err(failure(name))?, want)
}

/// After [`locate`], downloads what a hub model needs besides to see images, such as its `mmproj` file.
pub fn locate_tower(name: &Path, progress: &mut dyn FnMut(Progress<'_>)) -> Result<(), Error> {
    let CheckpointLocation::Hub(id) = location_of(name)? else { return Ok(()) };
    Hub::from_env().and_then(|hub| hub.fetch_vision(&id, progress)).map_err(failure(name))
}

/// Like [`locate`], for a rank of a cluster. Of a hub id, a file of weights is downloaded only when a load needs it.
///
/// Models that are open together, on one host, need different names for their `job`.
pub fn locate_parts(name: &Path, job: &str, watcher: ProgressFactory) -> Result<Checkpoint, Error> {
    let id = match location_of(name)? {
        CheckpointLocation::Local(path) => return Ok(Checkpoint::open(&path)?),
        CheckpointLocation::Hub(id) => id,
    };
    let parts = Hub::from_env().and_then(|hub| hub.parts(&id, job, watcher)).map_err(failure(name))?;
    parts.fetch(&Checkpoint::open(&parts.path())?.setting_files())?;
    let checkpoint = Checkpoint::open(&parts.path())?;
    Ok(Checkpoint { parts: Some(parts), ..checkpoint })
}

fn check_outline(path: &Path, want: Want) -> Result<(), Error> {
    let checkpoint = open_outline(path)?;
    // A head or a tower can be judged only beside its model.
    if want == Want::Weights && (is_only_a_head(&checkpoint) || is_only_a_tower(&checkpoint)) {
        return Ok(());
    }
    let model = Model::new(checkpoint)?;
    if want == Want::Everything {
        TextSource::new(model.checkpoint(), &TextOptions::default()).tokenizer()?;
    }
    Ok(())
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
    let id = match location_of(name)? {
        CheckpointLocation::Local(path) => return Ok(Checkpoint::open(&path)?),
        CheckpointLocation::Hub(id) => id,
    };
    let hub = Hub::from_env().map_err(failure(name))?;
    open_outline(hub.outline(&id).map_err(failure(name))?.path())
}

/// Opens a folder that lacks its weights, or GGUF files that have only their headers.
fn open_outline(path: &Path) -> Result<Checkpoint, Error> {
    let mut checkpoint = open_fetched(path.to_owned(), Want::SmallFiles)?;
    // They would read as zeros, and a plan does not depend on them.
    if let Some(tensors) = &mut checkpoint.tensors {
        tensors.retain(|name, tensor| !tensor.is_setting(name));
    }
    Ok(checkpoint)
}

/// How much [`locate`] would download to run the model.
pub fn download_bytes(name: &Path) -> Result<u64, Error> {
    let CheckpointLocation::Hub(id) = location_of(name)? else { return Ok(0) };
    Hub::from_env().and_then(|hub| hub.missing_bytes(&id)).map_err(failure(name))
}

/// The tag and the size of each model, if `name` is a GGUF repository on the hub and has no tag itself.
pub fn quantizations(name: &Path) -> Result<Vec<(String, u64)>, Error> {
    let CheckpointLocation::Hub(id) = location_of(name)? else { return Ok(Vec::new()) };
    Hub::from_env().and_then(|hub| hub.quantizations(&id)).map_err(failure(name))
}
