//! Hugging Face folders: `config.json` beside one safetensors file, or several and their index.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Component, Path},
    sync::Arc,
};

use offload_backends::{Extent, MappedFile};
use offload_kernels::Format;
use safetensors::{Dtype, tensor::Metadata};

use super::{CheckpointError, Config, Problem, StoredTensor, StoredTensors, file, tensors};

pub(super) const EXTENSION: &str = "safetensors";
const WHOLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

pub(super) fn config(folder: &Path) -> Result<Config, CheckpointError> {
    let path = folder.join("config.json");
    if path.exists() {
        return Config::read(&path);
    }
    let advice = match names_with(folder, "gguf")?.join(", ") {
        names if names.is_empty() => String::new(),
        names => format!("; name one of its GGUF files instead: {names}"),
    };
    Err(Problem::Invalid(format!("the folder has no config.json{advice}")).at(folder))
}

/// The folder's tensors, unless it has no weight files.
pub(super) fn tensors(folder: &Path) -> Result<Option<StoredTensors>, CheckpointError> {
    let names = if folder.join(WHOLE).exists() {
        BTreeSet::from([WHOLE.to_owned()])
    } else if folder.join(INDEX).exists() {
        shard_names(&Config::read(&folder.join(INDEX))?)?
    } else if let Some(name) = names_with(folder, EXTENSION)?.first() {
        return Err(Problem::Invalid(format!("the folder has {name}, but neither {WHOLE} nor {INDEX}")).at(folder));
    } else {
        return Ok(None);
    };
    let mut tensors = StoredTensors::new();
    for name in names {
        let file = file::map_part(&folder.join(name))?;
        read_shard(&file, &mut tensors).map_err(|problem| problem.at(file.path()))?;
    }
    Ok(Some(tensors))
}

fn names_with(folder: &Path, extension: &str) -> Result<Vec<String>, CheckpointError> {
    let entries = fs::read_dir(folder).map_err(|error| Problem::Io(error).at(folder))?;
    let names = entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
    let mut names: Vec<String> =
        names.filter(|name| name.rsplit_once('.').is_some_and(|(_, end)| end == extension)).collect();
    names.sort();
    Ok(names)
}

fn shard_names(index: &Config) -> Result<BTreeSet<String>, CheckpointError> {
    let names: BTreeSet<String> = index.require::<BTreeMap<String, String>>("weight_map")?.into_values().collect();
    let is_inside = |name: &str| Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
    match names.iter().find(|name| !is_inside(name)) {
        Some(name) => Err(Problem::Invalid(format!("`{name}` is outside the model's folder")).at(index.path())),
        None => Ok(names),
    }
}

/// The crate's own `read_metadata` does not say how long a cut file should have been.
fn read_shard(file: &Arc<MappedFile>, tensors: &mut StoredTensors) -> Result<(), Problem> {
    let (bytes, actual) = (file.bytes(), file.bytes().len() as u64);
    let expect = |needed: u64| if needed > actual { Err(Problem::Truncated { actual, needed }) } else { Ok(()) };
    let header_start = size_of::<u64>();
    expect(header_start as u64)?;
    let header_bytes = u64::from_le_bytes(*bytes.first_chunk().expect("the length was checked"));
    if header_bytes > MAX_HEADER_BYTES {
        return Err(Problem::Invalid("this is not a safetensors file".into()));
    }
    let data = header_start + header_bytes as usize;
    expect(data as u64)?;
    let header: Metadata = serde_json::from_slice(&bytes[header_start..data])
        .map_err(|error| Problem::Invalid(format!("the safetensors header is damaged: {error}")))?;
    expect((data as u64).saturating_add(header.data_len() as u64))?;

    for (name, info) in header.tensors() {
        let format = match info.dtype {
            Dtype::F32 => Ok(Format::F32),
            Dtype::F16 => Ok(Format::F16),
            Dtype::BF16 => Ok(Format::BF16),
            Dtype::F8_E4M3 => Ok(Format::F8_E4M3),
            other => Err(other.to_string()),
        };
        let start = Extent::new(file, data + info.data_offsets.0);
        tensors::insert(tensors, &name, StoredTensor { shape: info.shape.clone(), format, start })?;
    }
    Ok(())
}
