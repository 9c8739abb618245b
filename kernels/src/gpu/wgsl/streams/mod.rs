//! The WGSL launches of hyper-connections, with which a model has several residual streams.

use super::launch::{Launch, MAX_THREADS, launch};
use crate::gpu::{MixStreams, StreamStep};

pub(super) fn streams(&MixStreams { input, rows, count, width, step, out }: &MixStreams) -> Launch {
    let launch = match step {
        StreamStep::Repeat => launch!("repeat", 128).items(rows * width),
        StreamStep::Mean { gates } => launch!("mean", 128)
            .flag("GATED", gates.is_some())
            .buffer("gates", "f32", gates.unwrap_or(input))
            .items(rows * width),
        StreamStep::Connect { shape, logits, scales, bias, mixing } => {
            let spans = width.div_ceil(4 * MAX_THREADS);
            let row_blocks = spans + usize::from(mixing.is_some());
            launch!("connect", MAX_THREADS)
                .file(include_str!("../reduce.wgsl"))
                .buffer("logits", "f32", logits)
                .weights("scales", "f32", scales)
                .weights("bias", "f32", bias)
                .buffer("mixing", "f32", mixing.unwrap_or(out))
                .number("spans", spans)
                .number("row_blocks", row_blocks)
                .number("logits", shape.logits())
                .number("rounds", shape.rounds)
                .float("norm_eps", shape.norm_eps)
                .float("eps", shape.eps)
                .blocks(rows * row_blocks)
        }
        StreamStep::Add { update, mixing, has_matrix } => launch!("add_to_streams", 128)
            .flag("HAS_MATRIX", has_matrix)
            .buffer("update", "f32", update)
            .buffer("mixing", "f32", mixing)
            .items(rows * width),
    };
    launch.constant("STREAMS", count).buffer("input", "f32", input).buffer("out", "f32", out).number("width", width)
}
