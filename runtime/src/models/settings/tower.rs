//! The settings of a vision tower: a `config.json`'s `vision_config`, or the keys of an `mmproj` file.

use super::*;
use crate::models::families::towers::TowerFamily;

/// Where a folder says how images are resized. The newer file holds what the older does in a section.
pub(crate) const PROCESSOR_FILES: [&str; 2] = ["processor_config.json", "preprocessor_config.json"];
const ARCHITECTURE: &str = "clip";

impl<'a> ModelSettings<'a> {
    /// Finds a checkpoint's vision tower, if it has one.
    pub fn open_tower(checkpoint: &'a Checkpoint) -> Result<Option<(Self, &'static TowerFamily)>> {
        match (&checkpoint.settings, &checkpoint.tensors) {
            (checkpoint::CheckpointConfig::Config(outer), _) => {
                let Some(vision) = outer.section("vision_config")? else { return Ok(None) };
                let tower = TowerFamily::named(outer.require("model_type")?)?;
                let inherited = ["scale_factor", "dtype", "torch_dtype"]
                    .map(|key| outer.value(key).map(|value| (key, value.clone())));
                let stated = vision.with(inherited.into_iter().flatten().collect());
                Ok(Some((ModelSettings::new(&tower.family, stated, json!({ "rms_norm_eps": 1e-6 })), tower)))
            }
            (checkpoint::CheckpointConfig::Gguf(metadata), Some(tensors))
                if metadata.get("clip.has_vision_encoder")? == Some(true) =>
            {
                let kind = metadata
                    .get("clip.vision.projector_type")?
                    .map_or_else(|| metadata.require("clip.projector_type"), Ok)?;
                let tower = TowerFamily::named(kind)?;
                let settings = ModelSettings::new(&tower.family, metadata.settings(ARCHITECTURE)?, json!({}));
                Ok(Some((ModelSettings { gguf: Some((ARCHITECTURE, tensors)), ..settings }, tower)))
            }
            _ => Ok(None),
        }
    }

    /// The settings of the folder's image processor. They are empty if it has none.
    pub fn image_processor(&self) -> Result<Config> {
        let path = self.stated.path();
        let read = |name: &str| {
            let file = path.with_file_name(name);
            (path.ends_with(Config::NAME) && checkpoint::exists(&file)).then(|| Config::read(&file)).transpose()
        };
        let newer = read(PROCESSOR_FILES[0])?.map(|whole| whole.section("image_processor")).transpose()?.flatten();
        Ok(newer.or(read(PROCESSOR_FILES[1])?).unwrap_or_else(|| Config::empty(path)))
    }
}
