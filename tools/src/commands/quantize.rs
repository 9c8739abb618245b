//! `offload quantize`: converts a model into one file with fewer bits.

use std::{path::PathBuf, time::Instant};

use anyhow::Result;
use clap::Args;
use offload::quantize::{Quantization, Step, save};
use serde_json::json;

use crate::{UsageError, output};

/// The arguments of `offload quantize`.
#[derive(Args)]
pub struct QuantizeCommand {
    /// A hub id (org/name, org/name:Q8_0), a folder or a model file
    model: PathBuf,
    /// The file to write, such as model.offload
    out: PathBuf,
    /// w4, w8, q8_0, q4_0 or unary:PLANES
    #[arg(long = "type", value_name = "TYPE")]
    quantization: Quantization,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

impl QuantizeCommand {
    pub fn execute(&self) -> Result<()> {
        if self.out.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("gguf") || ending == "safetensors") {
            let better = self.out.with_extension("offload");
            return Err(UsageError(format!("only offload reads the result, so name it {}", better.display())).into());
        }
        let (start, bar, mut was_downloading) = (Instant::now(), output::progress_bar(0), None);
        let saved = save(&self.model, &self.out, self.quantization, &mut |step| {
            let (Step::Downloading(progress) | Step::Converting(progress)) = step;
            let is_downloading = matches!(step, Step::Downloading(_));
            bar.set_length(progress.total);
            output::advance(&bar, progress);
            if was_downloading != Some(is_downloading) {
                was_downloading = Some(is_downloading);
                bar.reset_eta();
            }
        });
        drop(bar);
        let (saved, seconds) = (saved?, start.elapsed().as_secs_f64());
        saved.notes.iter().for_each(output::note);
        let bits = 8.0 * saved.bytes as f64 / saved.parameters as f64;
        if self.json {
            return output::print(json!({"bytes": saved.bytes, "bits_per_weight": bits, "seconds": seconds}));
        }
        let (out, size) = (self.out.display(), output::size(saved.bytes));
        output::print(format_args!("wrote {out}: {size}, {bits:.2} bits per weight, in {seconds:.1} s"))
    }
}
