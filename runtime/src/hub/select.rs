//! Chooses which of a repository's files to download for a model's id.

use std::path::PathBuf;

use super::listing::Listing;
use super::{HubError, ModelId, Want};
use crate::checkpoint::Config;
use crate::checkpoint::folder::{INDEX, WHOLE, shard_names};
use crate::checkpoint::gguf::GgufName;
use crate::models::PROCESSOR_FILES;
use crate::text::{POOLING_FILES, TOKENIZER_FILES};

pub(super) const CONFIG: &str = Config::NAME;
/// What a model's folder has besides its weights and its tokenizer.
const SETTINGS_FILES: [&str; 11] = [
    CONFIG,
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/default.jinja",
    "additional_chat_templates/tool_use.jinja",
    "tokenizer-compat/chat_template.jinja",
    POOLING_FILES[0],
    POOLING_FILES[1],
];
const DEFAULT_TAG: &str = "Q4_K_M";

/// The files that make up one model.
pub(super) struct FileSelection {
    /// Each is in the listing.
    pub files: Vec<String>,
    pub is_gguf: bool,
    /// How many of them the model cannot do without. The others are its multi-token head.
    pub needed: usize,
}

impl FileSelection {
    /// `locate` gives the local path of the shard index, if one is needed.
    pub fn new(
        listing: &Listing,
        id: &ModelId,
        want: Want,
        locate: impl FnOnce(&str) -> Result<PathBuf, HubError>,
    ) -> Result<Self, HubError> {
        let has = |name: &str| listing.files.contains_key(name);
        let ggufs = GgufName::models(listing.files.keys());
        let is_folder = has_safetensors(listing) || (has(CONFIG) && want == Want::SmallFiles && ggufs.is_empty());
        let is_gguf = id.tag.is_some() || !is_folder;

        let mut files: Vec<String> = small_files(has).into_iter().map(str::to_owned).collect();
        let mut head = None;
        match want {
            _ if is_gguf => (files, head) = gguf_files(listing, &ggufs, id)?,
            Want::SmallFiles => {}
            _ if has(WHOLE) => files.push(WHOLE.to_owned()),
            _ => files.extend([INDEX.to_owned()].into_iter().chain(shard_names(&locate(INDEX)?)?)),
        }
        if let Some(file) = files.iter().find(|name| !has(name)) {
            return Err(HubError::MissingFile { repository: id.repository.clone(), file: file.clone() });
        }
        let needed = files.len();
        if let Some(head) = head.filter(|head| head.iter().all(|name| has(name))) {
            files.extend(head);
        }
        Ok(Self { files, is_gguf, needed })
    }

    /// Its files, less the weights.
    pub fn small_files(&self) -> Vec<String> {
        self.files.iter().filter(|name| !is_weights(name)).cloned().collect()
    }

    /// What to open, given the folder that holds the files.
    pub fn path_in(&self, snapshot: PathBuf) -> PathBuf {
        if self.is_gguf { snapshot.join(&self.files[0]) } else { snapshot }
    }
}

/// What a model needs besides to see images: the settings of its image processor, or its `mmproj` file.
pub(super) fn vision_files(listing: &Listing, id: &ModelId) -> Vec<String> {
    if id.tag.is_none() && has_safetensors(listing) {
        return PROCESSOR_FILES
            .into_iter()
            .map(str::to_owned)
            .filter(|name| listing.files.contains_key(name))
            .collect();
    }
    let models = GgufName::models(listing.files.keys());
    let tower = choose_gguf(&models, id).ok().and_then(|model| model.tower_among(listing.files.keys()));
    tower.into_iter().flat_map(|tower| tower.files()).filter(|name| listing.files.contains_key(name)).collect()
}

/// The files that a model needs besides its weights, of those that its folder has. One tokenizer is enough.
pub(crate) fn small_files(has: impl Fn(&str) -> bool) -> Vec<&'static str> {
    let tokenizer = TOKENIZER_FILES.into_iter().find(|name| has(name));
    SETTINGS_FILES.into_iter().filter(|name| has(name)).chain(tokenizer).collect()
}

fn has_safetensors(listing: &Listing) -> bool {
    let has = |name: &str| listing.files.contains_key(name);
    has(CONFIG) && (has(WHOLE) || has(INDEX))
}

pub(super) fn is_weights(name: &str) -> bool {
    name != INDEX && !SETTINGS_FILES.contains(&name) && !TOKENIZER_FILES.contains(&name)
}

fn has_word(model: &GgufName<'_>, word: &str) -> bool {
    let (stem, word) = (model.stem.to_ascii_lowercase(), word.to_ascii_lowercase());
    stem.match_indices(&word).any(|(start, _)| {
        let (before, after) = (&stem[..start], &stem[start + word.len()..]);
        (before.is_empty() || before.ends_with(['-', '.', '/', '_']))
            && (after.is_empty() || after.starts_with(['-', '.', '/']))
    })
}

/// The files of the GGUF model that `id` names, and those of its head. A tag may also name a head or a tower.
fn gguf_files(
    listing: &Listing,
    models: &[GgufName<'_>],
    id: &ModelId,
) -> Result<(Vec<String>, Option<Vec<String>>), HubError> {
    let named = id.tag.as_deref().filter(|tag| listing.files.contains_key(*tag)).and_then(GgufName::parse);
    if let Some(head) = named.filter(|name| name.is_head() || name.is_tower()) {
        return Ok((head.files(), None));
    }
    let model = choose_gguf(models, id)?;
    Ok((model.files(), model.head_among(listing.files.keys()).map(|head| head.files())))
}

fn choose_gguf<'a>(models: &'a [GgufName<'a>], id: &ModelId) -> Result<&'a GgufName<'a>, HubError> {
    let tag = match (&id.tag, models) {
        (None, []) => return Err(HubError::NoWeights(id.repository.clone())),
        (Some(_), []) => return Err(HubError::NoGguf(id.repository.clone())),
        (None, [only]) => return Ok(only),
        (None, _) => DEFAULT_TAG,
        (Some(tag), _) => GgufName::parse(tag).map_or(tag.as_str(), |file| file.stem),
    };
    let strictest_first: [fn(&GgufName, &str) -> bool; 3] = [
        |model, tag| model.stem.eq_ignore_ascii_case(tag),
        |model, tag| model.tag().eq_ignore_ascii_case(tag),
        has_word,
    ];
    let matching = |rule: fn(&GgufName, &str) -> bool| Vec::from_iter(models.iter().filter(|model| rule(model, tag)));
    let candidates = match strictest_first.into_iter().map(matching).find(|found| !found.is_empty()) {
        Some(found) if found.len() == 1 => return Ok(found[0]),
        Some(found) => found,
        None => models.iter().collect(),
    };
    let tags = candidates.into_iter().map(|model| shortest_tag(models, model)).collect();
    Err(HubError::ChooseTag { id: id.to_string(), tags })
}

pub(super) fn shortest_tag(models: &[GgufName<'_>], model: &GgufName<'_>) -> String {
    let is_shared = models.iter().filter(|other| other.tag().eq_ignore_ascii_case(model.tag())).count() > 1;
    if is_shared { model.stem } else { model.tag() }.to_owned()
}

/// The tag and the size of each GGUF model, unless the repository is one of safetensors.
pub(super) fn quantizations(listing: &Listing) -> Vec<(String, u64)> {
    let models = if has_safetensors(listing) { Vec::new() } else { GgufName::models(listing.files.keys()) };
    models.iter().map(|model| (shortest_tag(&models, model), listing.bytes_of(&model.files()))).collect()
}
