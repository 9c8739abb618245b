//! The flags that name a model and its text files.

use std::path::{Path, PathBuf};

use anyhow::Result;
use bytesize::ByteSize;
use clap::Args;
use offload::{
    Checkpoint, Model, TextOptions,
    hub::{Progress, Want},
};

use super::PlacementFlags;
use crate::{commands::plan, output};

#[derive(Args)]
pub struct ModelFlags {
    /// A hub id (org/name:Q4_K_M), a folder, or a GGUF or llama2.c file
    pub model: PathBuf,
    /// Use this tokenizer.json or tokenizer.bin instead of the model's
    #[arg(long, value_name = "FILE", help_heading = "Text")]
    tokenizer: Option<PathBuf>,
    /// Use this Jinja template instead of the model's
    #[arg(long, alias = "chat-template-file", value_name = "FILE", help_heading = "Text")]
    chat_template: Option<PathBuf>,
}

fn locate(name: &Path, want: Want) -> Result<Checkpoint> {
    let mut bar = None;
    let mut show = |progress: Progress<'_>| {
        let bar = bar.get_or_insert_with(|| {
            output::tell(format_args!("downloading {} ({})", name.display(), ByteSize(progress.total)));
            output::progress_bar(progress.total).with_position(progress.done)
        });
        output::advance(bar, progress);
    };
    Ok(offload::locate(name, want, &mut show)?)
}

impl ModelFlags {
    /// Opens the model's files, with a progress bar if they must be downloaded.
    pub fn checkpoint(&self, want: Want) -> Result<Checkpoint> {
        locate(&self.model, want)
    }

    /// Opens the model to run it on text, with any `draft` model or head.
    pub fn open(&self, placement: &PlacementFlags, draft: Option<&Path>) -> Result<Model> {
        self.open_for(if self.tokenizer.is_some() { Want::Weights } else { Want::Everything }, placement, draft)
    }

    pub fn open_for(&self, want: Want, placement: &PlacementFlags, draft: Option<&Path>) -> Result<Model> {
        placement.check_for_running()?;
        plan::forecast(&self.model, placement);
        // It is the smaller download, so a slip in its name shows sooner.
        let draft = draft.map(|name| locate(name, Want::Weights)).transpose()?;
        let (model, notes) = placement.model(self.checkpoint(want)?, draft)?;
        notes.iter().for_each(output::note);
        Ok(model)
    }

    /// The model's name, without the folders that hold it.
    pub fn name(&self) -> String {
        let last = self.model.file_name().filter(|_| self.model.exists());
        last.unwrap_or(self.model.as_os_str()).to_string_lossy().into_owned()
    }

    pub fn text_options(&self) -> TextOptions {
        TextOptions { tokenizer: self.tokenizer.clone(), chat_template: self.chat_template.clone() }
    }
}
