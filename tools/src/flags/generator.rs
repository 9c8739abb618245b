//! The flags that a generator is loaded with, which `run` and `serve` share.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use offload::{CacheFolder, Generator, Model, Options};

use super::{FollowerJob, ModelFlags, PlacementFlags, SpeculationFlags, VisionFlags, devices::parse_size};
use crate::output;

/// The flags for the prompt cache, speculation, images and placement.
#[derive(Args)]
#[command(next_help_heading = "Prompt cache")]
pub struct GeneratorFlags {
    /// Keep what has been read of prompts in this folder, for later runs
    #[arg(long, value_name = "DIR")]
    cache_dir: Option<PathBuf>,
    /// The most that it may hold
    #[arg(long, value_name = "SIZE", default_value = "16GiB", value_parser = parse_size, requires = "cache_dir")]
    cache_size: u64,
    #[command(flatten)]
    pub speculation: SpeculationFlags,
    #[command(flatten)]
    pub vision: VisionFlags,
    #[command(flatten)]
    pub placement: PlacementFlags,
}

impl GeneratorFlags {
    pub fn follower_job<'a>(&'a self, model: &'a ModelFlags) -> FollowerJob<'a> {
        FollowerJob { model, placement: &self.placement, draft: self.speculation.draft(), is_loaded: true }
    }

    /// The options for one answer at a time. This locks `--cache-dir` for the process.
    pub fn options(&self, model: &ModelFlags) -> Result<Options> {
        Ok(Options {
            devices: self.placement.devices.options(),
            plan: self.placement.options(),
            text: model.text_options(),
            speculation: self.speculation.speculate,
            parallel: None,
            cache: self.cache_dir.as_deref().map(|folder| CacheFolder::open(folder, self.cache_size)).transpose()?,
        })
    }

    pub fn open(&self, model: &ModelFlags) -> Result<Model> {
        self.open_with(model, &self.vision)
    }

    pub fn open_with(&self, model: &ModelFlags, vision: &VisionFlags) -> Result<Model> {
        model.open(&self.placement, self.speculation.draft(), vision)
    }

    /// Loads a model, and remarks on its plan.
    pub fn load(&self, model: &Model, options: &Options) -> Result<Generator> {
        let generator = Generator::load(model, options)?;
        self.placement.devices.remark_on(generator.machine());
        crate::notes::gpu::tell_refused_locks(generator.machine());
        self.placement.remark_on_context(model, generator.engine().plan(), 0);
        self.speculation.remark_on(model, generator.engine().plan(), &self.placement);
        if let (Ok(_), Some(reason)) = (model.tower(), generator.prompter().why_no_images()) {
            output::note(format_args!("the model will see no images: {reason}"));
        }
        Ok(generator)
    }
}
