//! Cuts a list of GPU work into submissions that each end well before the system's watchdog would.
//!
//! Windows and amdgpu reset a card that spends two seconds on one submission, and the desktop stands still meanwhile.

use std::ops::Range;

use offload_kernels::gpu::wgsl::WorkgroupCost;

use crate::gpu::Speeds;

/// The most predicted work in one submission.
const SUBMISSION_S: f64 = 0.1;
/// The host's and the device's own time for a dispatch or a copy.
const COMMAND_S: f64 = 10e-6;
/// The unit in which copies are cut.
pub(super) const COPY_UNIT_BYTES: usize = 64 << 10;

/// The work of a dispatch or of a copy, as equal units that can run apart.
#[derive(Clone, Copy)]
pub(super) enum DivisibleWork {
    Dispatch { workgroups: usize, cost: WorkgroupCost },
    Copy { bytes: usize },
}

impl DivisibleWork {
    /// The number of its units, and the predicted time of each.
    fn units(&self, speeds: &Speeds, depth: usize) -> (usize, f64) {
        match *self {
            DivisibleWork::Dispatch { workgroups, cost } => {
                let cost = cost.at(depth);
                (workgroups, cost.ops / speeds.ops_per_s + cost.bytes / speeds.read_bytes_per_s)
            }
            DivisibleWork::Copy { bytes } => {
                (bytes.div_ceil(COPY_UNIT_BYTES), bytes.min(COPY_UNIT_BYTES) as f64 / speeds.link.bytes_per_s)
            }
        }
    }
}

/// A range of the workgroups or copy units of one command, which is given by its index.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct CommandPart {
    pub command: usize,
    pub units: Range<usize>,
}

/// The parts of each submission, of which there is at least one. A unit that is too long by itself goes alone.
pub(super) fn cut(
    commands: impl Iterator<Item = DivisibleWork>,
    speeds: &Speeds,
    depth: usize,
) -> Vec<Vec<CommandPart>> {
    let (mut submissions, mut parts) = (Vec::new(), Vec::new());
    let mut seconds = 0.0;
    for (command, work) in commands.enumerate() {
        let (units, unit_s) = work.units(speeds, depth);
        let mut done = 0;
        while done < units {
            // A command that fits a submission stays whole, since a small dispatch leaves most of a card idle.
            let rest_s = COMMAND_S + (units - done) as f64 * unit_s;
            if seconds + rest_s > SUBMISSION_S && !parts.is_empty() {
                submissions.push(std::mem::take(&mut parts));
                seconds = 0.0;
            }
            let fitting = ((SUBMISSION_S - COMMAND_S) / unit_s).max(1.0) as usize;
            let dispatches = (units - done).div_ceil(fitting);
            let count = (units - done).div_ceil(dispatches);
            parts.push(CommandPart { command, units: done..done + count });
            seconds += COMMAND_S + count as f64 * unit_s;
            done += count;
        }
    }
    submissions.push(parts);
    submissions
}

#[cfg(test)]
mod tests {
    use offload_kernels::{
        Attention, Format, KvFormat, Phase,
        gpu::{Attend, Buffer, Kernel, KvCache, Matrix, Multiply, Product, Slice, wgsl},
    };
    use offload_placement::Link;

    use super::*;

    const ANY: Slice = Slice { buffer: Buffer(0), offset: 0, bytes: 1 << 30 };

    fn card(ops_per_s: f64) -> Speeds {
        let link = Link { bytes_per_s: 1e10, latency_s: 1e-4 };
        Speeds { read_bytes_per_s: ops_per_s / 40.0, ops_per_s, link, max_buffer_bytes: 1 << 31 }
    }

    fn product(phase: Phase, rows: usize, [outputs, columns]: [usize; 2]) -> Kernel {
        let format = Format::Q4_K;
        let matrix = Matrix { data: ANY, format, rows: outputs, columns, scale_tile: None, is_scattered: false };
        let products = vec![Product::plain(matrix, ANY)];
        let quantized = Some(ANY);
        Kernel::Multiply(Multiply { phase, rows, input: ANY, quantized, products, codebooks: None, routed: None })
    }

    /// With 64 heads of 128 values, and room for half a million positions.
    fn attention(phase: Phase, rows: usize, window: Option<usize>) -> Kernel {
        let (heads, kv_heads, head_dim) = (64, 8, 128);
        let shape = Attention { heads, kv_heads, head_dim, value_dim: head_dim, scale: 1.0, window, is_causal: true };
        let cache = KvCache { keys: ANY, values: ANY, format: KvFormat::F16, shape };
        let [queries, row_table, page_table, partials, out] = [ANY; 5];
        let (picks, sinks) = (None, None);
        Kernel::Attend(Attend { phase, queries, row_table, picks, page_table, rows, cache, sinks, partials, out })
    }

    /// Checks that the submissions are short and hold all the work once and in order, and counts them.
    fn submissions(kernels: &[Kernel], speeds: &Speeds, depth: usize) -> usize {
        let launches = kernels.iter().flat_map(wgsl::launches);
        let mut commands = vec![DivisibleWork::Copy { bytes: 100 << 10 }];
        for launch in launches {
            commands.push(DivisibleWork::Dispatch { workgroups: launch.workgroups(), cost: launch.workgroup_cost() });
        }
        let submissions = cut(commands.iter().copied(), speeds, depth);
        let (mut command, mut done) = (0, 0);
        for parts in &submissions {
            let mut seconds = 0.0;
            for part in parts {
                assert_eq!((part.command, part.units.start), (command, done));
                let (units, unit_s) = commands[command].units(speeds, depth);
                seconds += part.units.len() as f64 * unit_s;
                (command, done) = if part.units.end == units { (command + 1, 0) } else { (command, part.units.end) };
            }
            assert!(seconds <= 0.1, "{seconds} s at depth {depth}");
        }
        assert_eq!(command, commands.len());
        submissions.len()
    }

    #[test]
    fn no_submission_holds_more_than_100_ms_at_any_size_or_depth() {
        for ops_per_s in [5e11, 1e13, 2e14] {
            for (rows, width) in [(16, 2048), (512, 8192), (4096, 16384)] {
                for depth in [rows, 32 << 10, 500_000] {
                    let layer =
                        [product(Phase::Prefill, rows, [4 * width, width]), attention(Phase::Prefill, rows, None)];
                    let count = submissions(&layer, &card(ops_per_s), depth);
                    // The textbook counts: two operations for a weight, and four for a key's value in each head.
                    let ops = 2 * rows * 4 * width * width + 4 * rows * depth * 64 * 128;
                    assert!(count as f64 >= ops as f64 / ops_per_s / 0.1, "{count} for {ops} at {ops_per_s}");
                }
            }
        }
    }

    #[test]
    fn decode_is_cut_only_where_the_context_makes_it_long() {
        let layers = |window| {
            let layer = [product(Phase::Decode, 1, [8192, 8192]), attention(Phase::Decode, 1, window)];
            Vec::from_iter(layer.into_iter().cycle().take(2 * 80))
        };
        assert_eq!(submissions(&layers(None), &card(1e13), 2048), 1);
        assert_eq!(submissions(&layers(Some(1024)), &card(1e13), 500_000), 1);
        // The keys and values are 164 GB, which this card reads in 0.66 s.
        assert!(submissions(&layers(None), &card(1e13), 500_000) >= 7);
    }

    #[test]
    fn a_long_copy_is_cut_too() {
        let submissions = cut([DivisibleWork::Copy { bytes: 2_500_000_000 }].into_iter(), &card(1e13), 1);
        assert_eq!(submissions.len(), 3);
    }
}
