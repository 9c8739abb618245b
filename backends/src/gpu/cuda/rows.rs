//! The CUDA launches that treat each row on its own: norms, quantization, copies, elementwise functions and top-k.

use offload_kernels::{
    Pairing, PositionScale,
    gpu::{
        Elementwise, Function, GatherRows, JoinParts, LayerNorm, Prepare, QuantizeChosen, QuantizeRows, RotateHeads,
        Shortlist, SliceColumns, SplitParts,
    },
};

use super::{
    arguments::{
        ColumnsArgs, ElementwiseArgs, GatherArgs, JoinArgs, LayerNormArgs, PrepareArgs, QuantizeChosenArgs,
        QuantizeRowsArgs, RotateHeadsArgs, ShortlistArgs, SplitArgs, address, optional,
    },
    launches::{CallList, ROW_THREADS},
};

const SHORTLIST_THREADS: u32 = 256;
const MAX_QUANTIZE_THREADS: usize = 1024;

impl CallList {
    pub fn elementwise(&mut self, &Elementwise { input, count, function, out }: &Elementwise) {
        let common =
            ElementwiseArgs { input: address(input), out: address(out), count: count as u32, ..Default::default() };
        let (name, arguments) = match function {
            Function::Gate { gates, span } => {
                ("gate", ElementwiseArgs { operand: address(gates), span: span as u32, ..common })
            }
            Function::SoftplusGate { gates, span } => {
                ("softplus_gate", ElementwiseArgs { operand: address(gates), span: span as u32, ..common })
            }
            Function::Activate { activation, up } => {
                ("activate", ElementwiseArgs { operand: address(up), activation: activation.into(), ..common })
            }
            Function::Scale { factor } => ("scale", ElementwiseArgs { operand: address(factor), ..common }),
            Function::ScaleByPosition { scale: PositionScale { beta, period }, row_table, width } => {
                let (rows, span) = (address(row_table), width as u32);
                ("scale_by_position", ElementwiseArgs { rows, span, beta, period, ..common })
            }
            Function::SoftCap { cap } => ("soft_cap", ElementwiseArgs { cap, ..common }),
            Function::Clamp { low, high } => ("clamp", ElementwiseArgs { low, high, ..common }),
        };
        self.by_values(name, count, arguments);
    }

    pub fn prepare(&mut self, prepare: &Prepare) {
        let (sum, norm) = (prepare.sum, prepare.norm);
        let arguments = PrepareArgs {
            input: address(prepare.input),
            addend: optional(sum.map(|sum| sum.addend)),
            second: optional(sum.and_then(|sum| sum.second)),
            sum: optional(sum.map(|sum| sum.out)),
            weight: optional(norm.and_then(|norm| norm.weight)),
            normed: optional(norm.map(|norm| norm.out)),
            quantized: optional(prepare.quantized),
            width: prepare.width as u32,
            scale: sum.map_or(0.0, |sum| sum.scale),
            eps: norm.map_or(0.0, |norm| norm.eps),
            weight_sets: norm.map_or(1, |norm| norm.sets as u32),
        };
        self.by_rows("prepare", prepare.rows, prepare.width, arguments);
    }

    pub fn layer_norm(&mut self, norm: &LayerNorm) {
        let [input, weight, bias, out] = [norm.input, norm.weight, norm.bias, norm.out].map(address);
        let arguments = LayerNormArgs { input, weight, bias, out, width: norm.width as u32, eps: norm.eps };
        self.common("layer_norm", [norm.rows, 1, 1], ROW_THREADS, arguments);
    }

    pub fn join(&mut self, join: &JoinParts) {
        let (inputs, widths) = (join.inputs.map(address), join.widths.map(|width| width as u32));
        let arguments = JoinArgs { inputs, out: address(join.out), widths, parts: join.parts as u32, padding: 0 };
        self.by_values("join", join.parts * (join.widths[0] + join.widths[1]), arguments);
    }

    pub fn rotate_heads(&mut self, rotate: &RotateHeads) {
        let count = rotate.rows * rotate.width;
        let arguments = RotateHeadsArgs {
            input: address(rotate.input),
            angles: address(rotate.angles),
            out: address(rotate.out),
            count: count as u32,
            width: rotate.width as u32,
            head_dim: rotate.head_dim as u32,
            first: rotate.rotated_dims.start as u32,
            rotary: rotate.rotated_dims.len() as u32,
            neighbours: (rotate.pairing == Pairing::Neighbours).into(),
        };
        self.by_values("rotate_heads", count, arguments);
    }

    pub fn quantize_rows(&mut self, quantize: &QuantizeRows) {
        let ([input, quantized], rotated) =
            ([quantize.input, quantize.quantized].map(address), optional(quantize.rotated));
        let arguments = QuantizeRowsArgs { input, rotated, quantized, width: quantize.width as u32, padding: 0 };
        let threads = (quantize.width / 4).next_multiple_of(32).min(MAX_QUANTIZE_THREADS);
        self.common("quantize_rows", [quantize.rows, 1, 1], threads as u32, arguments);
    }

    pub fn quantize_chosen(&mut self, quantize: &QuantizeChosen) {
        let [input, slots, groups, quantized] =
            [quantize.input, quantize.slots, quantize.groups, quantize.quantized].map(address);
        let [width, experts, shares] = [quantize.width, quantize.experts, quantize.shares()].map(|count| count as u32);
        let arguments = QuantizeChosenArgs { input, slots, groups, quantized, width, experts, shares, padding: 0 };
        self.by_rows("quantize_chosen", quantize.experts * quantize.shares(), quantize.width, arguments);
    }

    pub fn gather(&mut self, gather: &GatherRows) {
        let [input, indices, out] = [gather.input, gather.indices, gather.out].map(address);
        let arguments = GatherArgs { input, indices, out, width: gather.width as u32, padding: 0 };
        self.by_rows("gather", gather.rows, gather.width, arguments);
    }

    pub fn split(&mut self, split: &SplitParts) {
        let (input, outs, widths) =
            (address(split.input), split.outs.map(address), split.widths.map(|width| width as u32));
        let arguments = SplitArgs { input, outs, widths, parts: split.parts as u32, padding: 0 };
        self.by_values("split", split.parts * (split.widths[0] + split.widths[1]), arguments);
    }

    pub fn columns(&mut self, columns: &SliceColumns) {
        let count = columns.rows * columns.width;
        let arguments = ColumnsArgs {
            input: address(columns.input) + 4 * columns.first as u64,
            out: address(columns.out),
            input_width: columns.input_width as u32,
            width: columns.width as u32,
            count: count as u32,
            padding: 0,
        };
        self.by_values("columns", count, arguments);
    }

    pub fn shortlist(&mut self, shortlist: &Shortlist) {
        let [logits, out] = [shortlist.logits, shortlist.out].map(address);
        let spans = shortlist.width.div_ceil(Shortlist::SPAN);
        let arguments = ShortlistArgs { logits, out, width: shortlist.width as u32, spans: spans as u32 };
        self.common("shortlist", [shortlist.rows, spans, 1], SHORTLIST_THREADS, arguments);
    }
}
