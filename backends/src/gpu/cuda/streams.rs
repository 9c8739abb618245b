//! The CUDA launches of hyper-connections, which work on several residual streams.

use offload_kernels::gpu::{MixStreams, StreamStep};

use super::{
    arguments::{StreamsArgs, address, optional},
    launches::CallList,
};

const STREAM_THREADS: usize = 256;

impl CallList {
    pub(super) fn streams(&mut self, &MixStreams { input, rows, count, width, step, out }: &MixStreams) {
        let [input, out] = [input, out].map(address);
        let common = StreamsArgs { input, out, count: count as u32, width: width as u32, ..Default::default() };
        let spans = width.div_ceil(STREAM_THREADS);
        let (name, row_blocks, arguments) = match step {
            StreamStep::Repeat => ("streams_repeat", spans, common),
            StreamStep::Mean { gates } => ("streams_mean", spans, StreamsArgs { operand: optional(gates), ..common }),
            StreamStep::Connect { shape, logits, scales, bias, mixing } => {
                let arguments = StreamsArgs {
                    operand: address(logits),
                    scales: address(scales),
                    bias: address(bias),
                    mixing: optional(mixing),
                    rounds: shape.rounds as u32,
                    norm_eps: shape.norm_eps,
                    eps: shape.eps,
                    ..common
                };
                ("streams_connect", spans.div_ceil(4) + usize::from(mixing.is_some()), arguments)
            }
            StreamStep::Add { update, mixing, has_matrix } => {
                let [operand, mixing] = [update, mixing].map(address);
                ("streams_add", spans, StreamsArgs { operand, mixing, has_matrix: has_matrix.into(), ..common })
            }
        };
        self.launch(["streams", name], [rows, row_blocks, 1], STREAM_THREADS as u32, arguments);
    }
}
