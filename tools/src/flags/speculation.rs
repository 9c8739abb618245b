//! The flags for speculative decoding, which `run`, `serve` and `plan` share.

use std::path::{Path, PathBuf};

use clap::Args;
use offload::{DrafterChoice, Model, Speculation, placement::Plan};

use super::PlacementFlags;
use crate::{notes, output};

fn parse_speculation(choice: &str) -> Result<Speculation, &'static str> {
    match choice {
        "auto" => Ok(Speculation::Auto),
        "off" => Ok(Speculation::Off),
        count => count.parse().map(Speculation::Fixed).map_err(|_| "expected auto, off or a number of tokens"),
    }
}

/// `--speculate` and `--draft`.
#[derive(Args)]
#[command(next_help_heading = "Speculation")]
pub struct SpeculationFlags {
    /// Guess tokens with a multi-token head and from repeats
    #[arg(long, value_name = "auto|off|N", default_value = "auto", value_parser = parse_speculation)]
    pub speculate: Speculation,
    /// Guess with this smaller model of the same vocabulary, or this head
    #[arg(long, alias = "model-draft", value_name = "MODEL")]
    draft: Option<PathBuf>,
}

impl SpeculationFlags {
    /// The drafter that the user has named. A saved plan may need it even where nothing is to be guessed.
    pub fn draft(&self) -> Option<&Path> {
        self.draft.as_deref()
    }

    /// Says so if the model has a drafter that its plan lacks.
    pub fn remark_on(&self, model: &Model, plan: &Plan, placement: &PlacementFlags) {
        if self.speculate.drafter_choice() != DrafterChoice::Off {
            let is_saved = placement.options().saved.is_some();
            if let Some(reason) = notes::drafter::left_out(model, plan, is_saved) {
                output::note(reason);
            }
        } else if self.draft.is_some() {
            output::note("--draft has no effect while --speculate is off");
        }
    }
}
