//! The CUDA launches of an n-gram embedding's gate and convolution.

use offload_kernels::{
    LEAST_NGRAM_SCORE,
    gpu::{ConvolveDilated, GateNgram},
};

use super::{
    arguments::{DilatedConvolutionArgs, NgramGateArgs, address},
    launches::CallList,
};

const THREADS: u32 = 256;

impl CallList {
    pub fn gate_ngram(&mut self, gate: &GateNgram) {
        let arguments = NgramGateArgs {
            x: address(gate.x),
            keys: address(gate.keys),
            value: address(gate.value),
            norms: gate.norms.map(address),
            sum: address(gate.sum),
            normed: address(gate.normed),
            streams: gate.streams as u32,
            width: gate.width as u32,
            eps: gate.eps,
            least_score: LEAST_NGRAM_SCORE,
        };
        self.launch(["ngram", "ngram_gate"], [gate.rows, gate.streams, 1], THREADS, arguments);
    }

    pub fn convolve_dilated(&mut self, convolve: &ConvolveDilated) {
        let shape = convolve.shape;
        let arguments = DilatedConvolutionArgs {
            input: address(convolve.input),
            residual: address(convolve.residual),
            weights: address(convolve.weights),
            runs: address(convolve.run_table),
            states: address(convolve.states),
            out: address(convolve.out),
            slot_floats: shape.state_bytes() as u64 / 4,
            channels: shape.channels as u32,
            taps: shape.taps as u32,
            dilation: shape.dilation as u32,
            earlier_rows: shape.earlier_rows() as u32,
        };
        let grid = [convolve.runs, shape.channels.div_ceil(THREADS as usize), 1];
        self.launch(["ngram", "ngram_convolve"], grid, THREADS, arguments);
    }
}
