//! Ollama's models. `manifests/HOST/NAMESPACE/NAME/TAG` lists a model's layers, one of which is a GGUF file in `blobs`.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use serde_json::Value;

use super::LocalModel;
use crate::checkpoint::{limits::MAX_SETTINGS_BYTES, read_text_up_to};

const WEIGHTS: &str = "application/vnd.ollama.image.model";
/// Where its service on Linux keeps them.
const SERVICE_FOLDER: &str = "/usr/share/ollama/.ollama/models";

pub(super) fn models() -> Vec<LocalModel> {
    let roots = match env::var_os("OLLAMA_MODELS").filter(|folder| !folder.is_empty()) {
        Some(folder) => vec![PathBuf::from(folder)],
        None => {
            let in_home = env::home_dir().map(|home| home.join(".ollama/models"));
            in_home.into_iter().chain([SERVICE_FOLDER.into()]).collect()
        }
    };
    let children = |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut models = Vec::new();
    for root in roots {
        let manifests = children(root.join("manifests")).flat_map(children).flat_map(children).flat_map(children);
        models.extend(manifests.filter_map(|manifest| read(&root, &manifest)));
    }
    models.sort_by(|a, b| a.name.cmp(&b.name));
    models
}

fn read(root: &Path, manifest: &Path) -> Option<LocalModel> {
    let parts: Vec<&str> = manifest.iter().rev().take(4).map(|part| part.to_str()).collect::<Option<_>>()?;
    let name = match parts[..] {
        [tag, name, "library", _] => format!("{name}:{tag}"),
        [tag, name, namespace, host @ "hf.co"] => format!("{host}/{namespace}/{name}:{tag}"),
        [tag, name, namespace, _] => format!("{namespace}/{name}:{tag}"),
        _ => return None,
    };
    let manifest: Value = serde_json::from_str(&read_text_up_to(manifest, MAX_SETTINGS_BYTES).ok()?).ok()?;
    let layer = manifest["layers"].as_array()?.iter().find(|layer| layer["mediaType"] == WEIGHTS)?;
    let digest = layer["digest"].as_str()?.strip_prefix("sha256:")?;
    // Other characters could lead out of the folder.
    if !digest.bytes().all(|digit| digit.is_ascii_hexdigit()) {
        return None;
    }
    let path = root.join("blobs").join(format!("sha256-{digest}"));
    let bytes = fs::metadata(&path).ok().map(|metadata| metadata.len());
    Some(LocalModel { name, path, bytes: bytes.unwrap_or(0), is_whole: bytes.is_some() })
}
