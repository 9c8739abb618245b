//! Reads Hugging Face folders: `config.json` beside one safetensors file, or shards and their index.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Component, Path, PathBuf},
    sync::Arc,
};

use jiter::serde::JiterDeserializer;
use offload_backends::{Extent, MappedFile};
use offload_kernels::Format;
use safetensors::{Dtype, tensor::Metadata};
use serde::Deserialize;

use super::{
    CheckpointError, Config, Problem, StoredTensor, StoredTensors, file,
    gguf::GgufName,
    limits::{MAX_HEADER_BYTES, MAX_PARTS, at_most},
    tensors,
};

pub(super) const EXTENSION: &str = "safetensors";
pub(crate) const WHOLE: &str = "model.safetensors";
pub(crate) const INDEX: &str = "model.safetensors.index.json";

/// The contents of `model.safetensors.index.json`.
#[derive(Deserialize)]
struct ShardIndex {
    /// The file of each tensor.
    weight_map: BTreeMap<String, String>,
}

/// The first file of the folder's GGUF model, if it has just one and no safetensors weights.
pub(super) fn only_gguf(folder: &Path) -> Result<Option<PathBuf>, CheckpointError> {
    let has = |name| folder.join(name).exists();
    if has(Config::NAME) && (has(WHOLE) || has(INDEX)) {
        return Ok(None);
    }
    Ok(match &GgufName::models(&names_with(folder, "gguf")?)[..] {
        [only] => Some(folder.join(&only.files()[0])),
        _ => None,
    })
}

/// The multi-token prediction head (`mtp-*.gguf`) for the GGUF file at `model`. The folder above is searched too, since
/// repositories give each large quantization a subfolder.
pub(super) fn head_beside(model: &Path) -> Option<PathBuf> {
    let model = std::path::absolute(model).ok()?;
    let name = GgufName::parse(model.file_name()?.to_str()?)?;
    for folder in model.ancestors().skip(1).take(2) {
        let files = names_with(folder, "gguf").unwrap_or_default();
        if let Some(head) = name.head_among(&files) {
            return Some(folder.join(&head.files()[0]));
        }
    }
    None
}

/// The `mmproj` file for the GGUF file at `model`. The folder above is searched too if the model is in a subfolder
/// named after its quantization.
pub(super) fn tower_beside(model: &Path) -> Option<PathBuf> {
    let model = std::path::absolute(model).ok()?;
    let name = GgufName::parse(model.file_name()?.to_str()?)?;
    let is_in_own_folder = model.parent()?.file_name().is_some_and(|folder| folder.eq_ignore_ascii_case(name.tag()));
    for folder in model.ancestors().skip(1).take(if is_in_own_folder { 2 } else { 1 }) {
        let files = names_with(folder, "gguf").unwrap_or_default();
        if let Some(tower) = name.tower_among(&files) {
            return Some(folder.join(&tower.files()[0]));
        }
    }
    None
}

pub(super) fn config(folder: &Path) -> Result<Config, CheckpointError> {
    let path = folder.join(Config::NAME);
    if path.is_file() {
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
    } else if folder.join(INDEX).is_file() {
        let index = folder.join(INDEX);
        let names = shard_names(&index)?;
        names.iter().try_for_each(|name| check_inside(name)).map_err(|problem| problem.at(index))?;
        names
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

/// The files that an index of shards lists.
pub(crate) fn shard_names(index: &Path) -> Result<BTreeSet<String>, CheckpointError> {
    let text = file::read_text(index)?;
    // Python wrote it, and so may have put `NaN` among its metadata.
    let mut json = JiterDeserializer::new(text.as_bytes()).with_allow_inf_nan();
    let read = ShardIndex::deserialize(&mut json).and_then(|index| json.finish().map(|()| index));
    let ShardIndex { weight_map } = read.map_err(|error| {
        Problem::Invalid(format!("this is not an index of shards: {}", error.description(text.as_bytes()))).at(index)
    })?;
    let names: BTreeSet<String> = weight_map.into_values().collect();
    at_most("shard count", names.len(), MAX_PARTS).map_err(|problem| problem.at(index))?;
    Ok(names)
}

/// Refuses a shard name that leaves the folder. Symlinks may lead anywhere, as in the Hugging Face cache.
fn check_inside(name: &str) -> Result<(), Problem> {
    let stays = Path::new(name).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
    if stays { Ok(()) } else { Err(Problem::Invalid(format!("`{name}` is outside the model's folder"))) }
}

/// Parses a safetensors header. The crate's `read_metadata` would not say how long a truncated file should be.
fn read_shard(file: &Arc<MappedFile>, tensors: &mut StoredTensors) -> Result<(), Problem> {
    let bytes = file.bytes();
    let expect = |needed| file::expect_size(bytes, needed);
    let header_start = size_of::<u64>();
    expect(header_start as u64)?;
    let header_bytes = u64::from_le_bytes(*bytes.first_chunk().expect("the length was checked"));
    if header_bytes > MAX_HEADER_BYTES as u64 {
        return Err(Problem::Invalid(format!(
            "this is not a safetensors file, or its header is past the limit of {MAX_HEADER_BYTES} bytes"
        )));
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
