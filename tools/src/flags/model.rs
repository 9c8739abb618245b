//! The flags that name a model, its tokenizer and its chat template, and the download and opening of those.

use std::path::{Path, PathBuf};

use anyhow::Result;
use bytesize::ByteSize;
use clap::Args;
use indicatif::ProgressBar;
use offload::{
    Checkpoint, Model, TextOptions,
    hub::{Progress, Want},
    internals::{Cluster, locate_parts},
};

use super::{PlacementFlags, VisionFlags, note_unused};
use crate::{commands::plan, launch, output};

/// The model's name, `--tokenizer` and `--chat-template`.
#[derive(Args, Clone)]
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

/// Announces a download, and then shows a bar for it. Other ranks than 0 only announce it.
pub fn watcher(name: &Path) -> Box<dyn FnMut(Progress<'_>)> {
    let (name, mut bar) = (name.to_owned(), None);
    Box::new(move |progress| {
        let bar = bar.get_or_insert_with(|| {
            let announcement = format!("downloading {} ({})", name.display(), ByteSize(progress.total));
            if launch::cluster().is_some_and(|cluster| cluster.rank() > 0) {
                output::note(announcement);
                return ProgressBar::hidden();
            }
            output::tell(announcement);
            output::progress_bar(progress.total).with_position(progress.done)
        });
        output::advance(bar, progress);
    })
}

/// Opens a model's files, with a progress bar if they must be downloaded.
pub fn locate(name: &Path, want: Want) -> Result<Checkpoint> {
    Ok(offload::locate(name, want, &mut watcher(name))?)
}

impl ModelFlags {
    /// The same flags, for another model.
    pub fn with_model(&self, model: PathBuf) -> ModelFlags {
        ModelFlags { model, ..self.clone() }
    }

    pub fn checkpoint(&self, want: Want) -> Result<Checkpoint> {
        locate(&self.model, want)
    }

    /// Opens the model to run it on text, with any `draft` model or head.
    pub fn open(&self, placement: &PlacementFlags, draft: Option<&Path>, vision: &VisionFlags) -> Result<Model> {
        self.open_for(if self.tokenizer.is_some() { Want::Weights } else { Want::Everything }, placement, draft, vision)
    }

    pub fn open_for(
        &self,
        want: Want,
        placement: &PlacementFlags,
        draft: Option<&Path>,
        vision: &VisionFlags,
    ) -> Result<Model> {
        placement.check_for_running()?;
        let (model, notes) = match launch::cluster() {
            Some(cluster) => {
                vision.fetch(&self.model)?;
                let opened = self.open_parts(placement, draft, cluster)?;
                cluster.survey()?;
                opened
            }
            None => {
                plan::forecast(&self.model, placement);
                // It is the smaller download, so a mistake in its name shows sooner.
                let draft = draft.map(|name| locate(name, Want::Weights)).transpose()?;
                let checkpoint = self.checkpoint(want)?;
                placement.model(checkpoint, draft, vision.fetch(&self.model)?)?
            }
        };
        notes.iter().for_each(output::note);
        vision.remark_on(&model, &self.name());
        Ok(model)
    }

    /// Opens the model on one rank of a cluster, and measures that rank's rates for it. No weights are downloaded yet.
    pub fn open_parts(
        &self,
        placement: &PlacementFlags,
        draft: Option<&Path>,
        cluster: &Cluster,
    ) -> Result<(Model, Vec<String>)> {
        let open = |name: &Path, role: &str| {
            let (job, shown) = (format!("rank{}-{role}", cluster.rank()), name.to_owned());
            locate_parts(name, &job, Box::new(move || watcher(&shown)))
        };
        let draft = draft.map(|name| open(name, "draft")).transpose()?;
        let (model, notes) = placement.model(open(&self.model, "model")?, draft, None)?;
        placement.probe_ahead(&model)?;
        Ok((model, notes))
    }

    /// The model's name, without the folders that hold it.
    pub fn name(&self) -> String {
        let last = self.model.file_name().filter(|_| self.model.exists());
        last.unwrap_or(self.model.as_os_str()).to_string_lossy().into_owned()
    }

    /// Notes that `--chat-template` has no effect, if it was given.
    pub fn note_unused_template(&self, reason: &str) {
        note_unused(reason, &[("--chat-template", self.chat_template.is_some())]);
    }

    /// The same for `--tokenizer` too.
    pub fn note_unused_text_flags(&self, reason: &str) {
        note_unused(reason, &[("--tokenizer", self.tokenizer.is_some())]);
        self.note_unused_template(reason);
    }

    pub fn text_options(&self) -> TextOptions {
        TextOptions { tokenizer: self.tokenizer.clone(), chat_template: self.chat_template.clone() }
    }
}
