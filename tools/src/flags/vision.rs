//! The flags for a model's vision tower.

use std::{
    num::NonZeroUsize,
    path::{Path, PathBuf},
};

use anyhow::Result;
use clap::{Args, ValueEnum};
use offload::{Checkpoint, Model, VisionOptions, hub::Want};

use super::{
    model::{locate, watcher},
    note_unused,
};
use crate::{UsageError, launch, output};

/// The value of `--vision`.
#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum VisionMode {
    Auto,
    On,
    Off,
}

/// The flags that make the [`VisionOptions`].
#[derive(Args, Clone)]
#[command(next_help_heading = "Images")]
pub struct VisionFlags {
    /// Set RAM aside for the model's vision tower: if there is some to spare,
    /// always, or never
    #[arg(long, value_name = "auto|on|off", default_value = "auto", hide_possible_values = true, verbatim_doc_comment)]
    vision: VisionMode,
    /// The tower of a GGUF model [default: the mmproj file beside it]
    #[arg(long, value_name = "FILE")]
    mmproj: Option<PathBuf>,
    /// The most tokens of an image [default: the model's, up to 4096]
    #[arg(long, value_name = "N")]
    image_max_tokens: Option<NonZeroUsize>,
}

impl VisionFlags {
    pub const OFF: VisionFlags = VisionFlags { vision: VisionMode::Off, mmproj: None, image_max_tokens: None };

    /// The flags for a prompt with images, which requires the tower.
    pub fn for_images(&self) -> Result<VisionFlags, UsageError> {
        match self.vision {
            VisionMode::Off => Err(UsageError("--image needs the vision tower, so leave out --vision off".into())),
            _ => Ok(VisionFlags { vision: VisionMode::On, ..self.clone() }),
        }
    }

    /// The flags for a prompt without images, which needs no tower. Notes those that it leaves without effect.
    pub fn for_text_only(&self) -> Result<VisionFlags, UsageError> {
        self.check()?;
        let flags = [
            ("--mmproj", self.mmproj.is_some()),
            ("--vision on", self.vision == VisionMode::On),
            ("--image-max-tokens", self.image_max_tokens.is_some()),
        ];
        note_unused("there is no --image", &flags);
        Ok(VisionFlags::OFF)
    }

    /// Notes a limit on images for a model that will see none. The other flags are refused for such a model.
    pub fn remark_on(&self, model: &Model, name: &str) {
        if model.tower().is_err() {
            let reason = format!("{name} runs without a vision tower");
            note_unused(&reason, &[("--image-max-tokens", self.image_max_tokens.is_some())]);
        }
    }

    fn check(&self) -> Result<(), UsageError> {
        if self.vision == VisionMode::Off && self.mmproj.is_some() {
            return Err(UsageError("--mmproj has no use with --vision off".into()));
        }
        Ok(())
    }

    pub fn names_a_tower(&self) -> bool {
        self.mmproj.is_some()
    }

    /// `None` if no tower is to be used. `open` opens the one that is named.
    pub fn options(
        &self,
        is_one_machine: bool,
        open: impl Fn(&Path) -> Result<Checkpoint>,
    ) -> Result<Option<VisionOptions>> {
        self.check()?;
        let is_required = self.vision == VisionMode::On;
        if !is_one_machine && (is_required || self.mmproj.is_some()) {
            return Err(offload::ClusterError::Images.into());
        }
        if !is_one_machine || self.vision == VisionMode::Off {
            return Ok(None);
        }
        let tower = self.mmproj.as_deref().map(open).transpose()?;
        Ok(Some(VisionOptions { tower, most_tokens: self.image_max_tokens, is_required }))
    }

    /// The same for a model that is to run, once it has been downloaded. This downloads its tower.
    pub fn fetch(&self, model: &Path) -> Result<Option<VisionOptions>> {
        let options = self.options(launch::cluster().is_none(), |name| locate(name, Want::Weights))?;
        if options.as_ref().is_some_and(|options| options.tower.is_none()) {
            match offload::locate_tower(model, &mut watcher(model)) {
                Err(error) if self.vision == VisionMode::Auto => {
                    output::note(format_args!("the model will see no images: {error}"));
                    return Ok(None);
                }
                outcome => outcome?,
            }
        }
        Ok(options)
    }
}
