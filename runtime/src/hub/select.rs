//! Which of a repository's files make up the model that was asked for.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::PathBuf;

use serde::Deserialize;

use super::listing::Listing;
use super::{HubError, ModelId, Want};

pub(super) const CONFIG: &str = "config.json";
const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
/// What a model's folder has besides its weights.
pub(crate) const SMALL_FILES: [&str; 9] = [
    CONFIG,
    "generation_config.json",
    "tokenizer.json",
    "tiktoken.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/default.jinja",
    "additional_chat_templates/tool_use.jinja",
];
const DEFAULT_TAG: &str = "Q4_K_M";

pub(super) struct Selection {
    /// Each is in the listing.
    pub files: Vec<String>,
    pub is_gguf: bool,
}

impl Selection {
    /// `locate` gives the local path of the shard index, if one is needed.
    pub fn new(
        listing: &Listing,
        id: &ModelId,
        want: Want,
        locate: impl FnOnce(&str) -> Result<PathBuf, HubError>,
    ) -> Result<Self, HubError> {
        let has = |name: &str| listing.files.contains_key(name);
        let ggufs = gguf_models(listing);
        let is_folder = has_safetensors(listing) || (has(CONFIG) && want == Want::SmallFiles && ggufs.is_empty());
        let is_gguf = id.tag.is_some() || !is_folder;

        let mut files: Vec<String> = SMALL_FILES.into_iter().filter(|name| has(name)).map(str::to_owned).collect();
        match want {
            _ if is_gguf => files = choose_gguf(&ggufs, id)?.files(),
            Want::SmallFiles => {}
            Want::Everything if has(WEIGHTS) => files.push(WEIGHTS.to_owned()),
            Want::Everything => files.extend([INDEX.to_owned()].into_iter().chain(shards(locate(INDEX)?)?)),
        }
        match files.iter().find(|name| !has(name)) {
            Some(file) => Err(HubError::MissingFile { repository: id.repository.clone(), file: file.clone() }),
            None => Ok(Self { files, is_gguf }),
        }
    }

    /// What to open, given the folder that holds the files.
    pub fn path_in(&self, snapshot: PathBuf) -> PathBuf {
        if self.is_gguf { snapshot.join(&self.files[0]) } else { snapshot }
    }
}

fn has_safetensors(listing: &Listing) -> bool {
    let has = |name: &str| listing.files.contains_key(name);
    has(CONFIG) && (has(WEIGHTS) || has(INDEX))
}

pub(super) fn is_weights(name: &str) -> bool {
    name != INDEX && !SMALL_FILES.contains(&name)
}

fn shards(index: PathBuf) -> Result<BTreeSet<String>, HubError> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let bytes = fs::read(&index).map_err(HubError::at(&index))?;
    let index: Index = serde_json::from_slice(&bytes).map_err(|error| HubError::bad_answer(INDEX, error))?;
    Ok(index.weight_map.into_values().collect())
}

/// One GGUF model, whole or in numbered parts.
struct Gguf<'a> {
    /// The path, less the part's number and the extension.
    stem: &'a str,
    parts: Option<u32>,
}

impl<'a> Gguf<'a> {
    fn from_path(path: &'a str) -> Option<Self> {
        let stem = path.strip_suffix(".gguf")?;
        let number = |text: &str| text.parse::<u32>().ok().filter(|&number| text.len() == 5 && number > 0);
        let split = || {
            let (rest, parts) = stem.rsplit_once("-of-")?;
            let (stem, part) = rest.rsplit_once('-')?;
            number(part).and(Some(Self { stem, parts: Some(number(parts)?) }))
        };
        Some(split().unwrap_or(Self { stem, parts: None }))
    }

    fn files(&self) -> Vec<String> {
        match self.parts {
            None => vec![format!("{}.gguf", self.stem)],
            Some(parts) => (1..=parts).map(|part| format!("{}-{part:05}-of-{parts:05}.gguf", self.stem)).collect(),
        }
    }

    /// The end of the name, where publishers put the quantization: `Q4_K_M`, `UD-Q4_K_XL`.
    fn tag(&self) -> &'a str {
        let start = self.stem.rfind(['-', '.', '/']).map_or(0, |separator| separator + 1);
        &self.stem[self.stem[..start].strip_suffix("UD-").map_or(start, str::len)..]
    }

    fn has_word(&self, word: &str) -> bool {
        let (stem, word) = (self.stem.to_ascii_lowercase(), word.to_ascii_lowercase());
        stem.match_indices(&word).any(|(start, _)| {
            let (before, after) = (&stem[..start], &stem[start + word.len()..]);
            (before.is_empty() || before.ends_with(['-', '.', '/', '_']))
                && (after.is_empty() || after.starts_with(['-', '.', '/']))
        })
    }
}

/// The language models among the GGUF files. One that is there both whole and in parts counts once, as whole.
fn gguf_models(listing: &Listing) -> Vec<Gguf<'_>> {
    let is_companion = |path: &str| {
        let name = path.rsplit('/').next().unwrap_or(path).to_ascii_lowercase();
        name.contains("mmproj") || name.starts_with("imatrix") || name.starts_with("mtp-")
    };
    let mut models: Vec<_> =
        listing.files.keys().filter(|path| !is_companion(path)).filter_map(|path| Gguf::from_path(path)).collect();
    models.sort_by_key(|model| (model.stem, model.parts));
    models.dedup_by_key(|model| model.stem);
    models
}

fn choose_gguf<'a>(models: &'a [Gguf<'a>], id: &ModelId) -> Result<&'a Gguf<'a>, HubError> {
    let tag = match (&id.tag, models) {
        (None, []) => return Err(HubError::NoWeights(id.repository.clone())),
        (Some(_), []) => return Err(HubError::NoGguf(id.repository.clone())),
        (None, [only]) => return Ok(only),
        (None, _) => DEFAULT_TAG,
        (Some(tag), _) => Gguf::from_path(tag).map_or(tag.as_str(), |file| file.stem),
    };
    let from_closest: [&dyn Fn(&Gguf) -> bool; 3] =
        [&|model| model.stem.eq_ignore_ascii_case(tag), &|model| model.tag().eq_ignore_ascii_case(tag), &|model| {
            model.has_word(tag)
        }];
    let matching = |rule: &dyn Fn(&Gguf) -> bool| models.iter().filter(|model| rule(model)).collect::<Vec<_>>();
    let candidates = match from_closest.into_iter().map(matching).find(|found| !found.is_empty()) {
        Some(found) if found.len() == 1 => return Ok(found[0]),
        Some(found) => found,
        None => models.iter().collect(),
    };
    let tags = candidates.into_iter().map(|model| shortest_tag(models, model)).collect();
    Err(HubError::ChooseTag { id: id.to_string(), tags })
}

fn shortest_tag(models: &[Gguf<'_>], model: &Gguf<'_>) -> String {
    let is_shared = models.iter().filter(|other| other.tag().eq_ignore_ascii_case(model.tag())).count() > 1;
    if is_shared { model.stem } else { model.tag() }.to_owned()
}

/// The tag and the size of each GGUF model, unless the repository is one of safetensors.
pub(super) fn quantizations(listing: &Listing) -> Vec<(String, u64)> {
    let models = if has_safetensors(listing) { Vec::new() } else { gguf_models(listing) };
    models.iter().map(|model| (shortest_tag(&models, model), listing.bytes_of(&model.files()))).collect()
}
