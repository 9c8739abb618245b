//! The WGSL launches that treat each row on its own: norms, quantization, copies, routing and top-k.

use super::launch::{Launch, MAX_THREADS, launch};
use crate::{
    ExpertGroups, Routing, Scoring,
    gpu::{
        Claim, Elementwise, Function, GatherRows, GroupChoices, JoinParts, LayerNorm, MAX_EXPERTS, MixExperts, Prepare,
        QuantizeChosen, QuantizeRows, Route, Shortlist, SliceColumns, SplitParts,
    },
    rotation,
};

/// A thread holds four values, and a workgroup the longest block of the rotation.
pub(super) const HADAMARD_THREADS: usize = rotation::MAX_BLOCK / 4;

impl Launch {
    /// What `hadamard.wgsl` needs for rows of `columns`.
    pub(super) fn hadamard(self, columns: usize) -> Launch {
        let span = rotation::block(columns);
        self.file(include_str!("hadamard.wgsl")).number("span", span).float("normalizer", (span as f32).sqrt().recip())
    }
}

pub(super) fn quantize_rows(quantize: &QuantizeRows) -> Vec<Launch> {
    let QuantizeRows { input, rows, width, rotated, quantized } = *quantize;
    let mut launches = Vec::new();
    if let Some(out) = rotated {
        let rotate = launch!("rotate_rows", HADAMARD_THREADS)
            .hadamard(width)
            .buffer("input", "vec4f", input)
            .buffer("out", "vec4f", out)
            .number("columns", width)
            .items(rows * width / 4);
        launches.push(rotate);
    }
    let (input, quantized) = (rotated.unwrap_or(input), Some(quantized));
    launches.push(prepare(&Prepare { input, rows, width, sum: None, norm: None, quantized }, true));
    launches
}

pub(super) fn quantize_chosen(quantize: &QuantizeChosen) -> Launch {
    launch!("quantize_chosen", 128)
        .file(include_str!("quantize.wgsl"))
        .buffer("input", "Values", quantize.input)
        .buffer("slots", "u32", quantize.slots)
        .buffer("groups", "u32", quantize.groups)
        .buffer("quantized", "vec4u", quantize.quantized)
        .number("width", quantize.width / 4)
        .number("experts", quantize.experts)
        .number("shares", quantize.shares())
        .blocks(quantize.experts * quantize.shares())
}

/// With `one_scale`, it only quantizes, as [`QuantizeRows`] does.
pub(super) fn prepare(prepare: &Prepare, one_scale: bool) -> Launch {
    let Prepare { input, rows, sum, norm, quantized, .. } = *prepare;
    let (values, width) =
        if prepare.width.is_multiple_of(4) { ("vec4f", prepare.width / 4) } else { ("f32", prepare.width) };
    let threads = width.div_ceil(8).next_power_of_two().clamp(32, MAX_THREADS);
    let row_blocks = width.div_ceil(8 * threads);
    let second = sum.and_then(|sum| sum.second);
    let weight = norm.and_then(|norm| norm.weight);
    // A stage that is left out still needs its names bound, and never touches them.
    let launch = launch!("prepare", threads)
        .file(include_str!("../reduce.wgsl"))
        .file(include_str!("quantize.wgsl"))
        .declare(format_args!("alias Values = {values};"))
        .flag("SUM", sum.is_some())
        .flag("SECOND", second.is_some())
        .flag("NORM", norm.is_some())
        .flag("WEIGHTED", weight.is_some())
        .flag("QUANTIZE", quantized.is_some())
        .flag("ONE_SCALE", one_scale)
        .buffer("input", "Values", input)
        .buffer("addend", "Values", sum.map_or(input, |sum| sum.addend))
        .buffer("second", "Values", second.unwrap_or(input))
        .buffer("sum_out", "Values", sum.map_or(input, |sum| sum.out))
        .buffer("norm_out", "Values", norm.map_or(input, |norm| norm.out))
        .buffer("quantized", "vec4u", quantized.unwrap_or(input))
        .number("width", width)
        .number("row_blocks", row_blocks)
        .float("scale", sum.map_or(0.0, |sum| sum.scale))
        .number("weight_sets", norm.map_or(1, |norm| norm.sets))
        .float("eps", norm.map_or(0.0, |norm| norm.eps))
        .blocks(rows * row_blocks);
    match weight {
        Some(weight) => launch.weights("norm_weight", "Values", weight),
        None => launch.buffer("norm_weight", "Values", input),
    }
}

pub(super) fn route(route: &Route) -> Launch {
    let (routing, identity) = (route.routing, route.identity);
    let [groups, groups_used, ranked_by] =
        routing.groups.map_or([0; 3], |each| [each.count, each.used, each.ranked_by]);
    let widest = routing.experts.max(identity.map_or(0, |identity| identity.width));
    launch!("route", widest.next_power_of_two().clamp(32, MAX_THREADS))
        .file(include_str!("../reduce.wgsl"))
        .constant("MAX_EXPERTS", MAX_EXPERTS)
        .constant("MAX_GROUPS", ExpertGroups::MAX_COUNT)
        .factor("LEAST_SUM", Routing::LEAST_SUM)
        .flag("HAS_NAMED", route.named.is_some())
        .buffer("scores", "u32", route.scores)
        .buffer("named_experts", "f32", route.named.unwrap_or(route.scores))
        .optional_weights("selection_bias", route.selection_bias)
        .optional_weights("expert_scales", route.expert_scales)
        .buffer("choices", "Choice", route.choices)
        .buffer("input", "f32", identity.map_or(route.scores, |identity| identity.input))
        .buffer("out", "f32", identity.map_or(route.scores, |identity| identity.out))
        .number("width", identity.map_or(0, |identity| identity.width))
        .number("experts", routing.experts)
        .number("real_experts", routing.stored_experts())
        .number("used", routing.used)
        .number("softmax", usize::from(routing.scoring == Scoring::Softmax))
        .number("sqrt_softplus", usize::from(routing.scoring == Scoring::SqrtSoftplus))
        .number("normalize", usize::from(routing.normalize))
        .number("groups", groups)
        .number("groups_used", groups_used)
        .number("ranked_by", ranked_by)
        .float("scale", routing.scale)
        .blocks(route.rows)
}

pub(super) fn claim(claim: &Claim) -> Launch {
    launch!("claim", 64)
        .buffer("choices", "Choice", claim.choices)
        .buffer("slots", "u32", claim.slots)
        .buffer("taken", "Choice", claim.taken)
        .buffer("left", "Choice", claim.left)
        .items(claim.count)
}

pub(super) fn group(group: &GroupChoices) -> Launch {
    launch!("group", MAX_THREADS)
        .constant("MAX_EXPERTS", MAX_EXPERTS)
        .buffer("choices", "Choice", group.choices)
        .buffer("groups", "u32", group.groups)
        .number("count", group.count)
        .number("experts", group.experts)
        .blocks(1)
}

pub(super) fn mix(mix: &MixExperts) -> Launch {
    launch!("mix", 128)
        .buffer("parts", "f32", mix.parts)
        .buffer("choices", "Choice", mix.choices)
        .buffer("out", "f32", mix.out)
        .number("used", mix.used)
        .number("width", mix.width)
        .items(mix.rows * mix.width)
}

pub(super) fn gather(gather: &GatherRows) -> Launch {
    launch!("gather", 128)
        .buffer("input", "u32", gather.input)
        .buffer("indices", "u32", gather.indices)
        .buffer("out", "u32", gather.out)
        .number("width", gather.width)
        .items(gather.rows * gather.width)
}

pub(super) fn split(split: &SplitParts) -> Launch {
    let width = split.widths[0] + split.widths[1];
    launch!("split", 128)
        .buffer("input", "u32", split.input)
        .buffer("starts", "u32", split.outs[0])
        .buffer("ends", "u32", split.outs[1])
        .number("width", width)
        .number("first", split.widths[0])
        .items(split.parts * width)
}

pub(super) fn join(join: &JoinParts) -> Launch {
    let width = join.widths[0] + join.widths[1];
    launch!("join", 128)
        .buffer("starts", "u32", join.inputs[0])
        .buffer("ends", "u32", join.inputs[1])
        .buffer("out", "u32", join.out)
        .number("width", width)
        .number("first", join.widths[0])
        .items(join.parts * width)
}

pub(super) fn layer_norm(norm: &LayerNorm) -> Launch {
    launch!("layer_norm", 128)
        .file(include_str!("../reduce.wgsl"))
        .buffer("input", "f32", norm.input)
        .weights("weight", "f32", norm.weight)
        .weights("bias", "f32", norm.bias)
        .buffer("out", "f32", norm.out)
        .number("width", norm.width)
        .float("eps", norm.eps)
        .blocks(norm.rows)
}

pub(super) fn columns(columns: &SliceColumns) -> Launch {
    launch!("columns", 128)
        .buffer("input", "u32", columns.input)
        .buffer("out", "u32", columns.out)
        .number("input_width", columns.input_width)
        .number("first", columns.first)
        .number("width", columns.width)
        .items(columns.rows * columns.width)
}

pub(super) fn elementwise(elementwise: &Elementwise) -> Launch {
    let launch = match elementwise.function {
        Function::Gate { gates, span } => launch!("gate", 128).buffer("gates", "f32", gates).number("span", span),
        Function::SoftplusGate { gates, span } => {
            launch!("softplus_gate", 128).buffer("gates", "f32", gates).number("span", span)
        }
        Function::Activate { activation, up } => {
            launch!("activate", 128).activation(activation).buffer("up", "f32", up)
        }
        Function::Scale { factor } => launch!("scale", 128).weights("factor", "f32", factor),
        Function::ScaleByPosition { scale, row_table, width } => launch!("scale_by_position", 128)
            .buffer("row_table", "RowEntry", row_table)
            .number("width", width)
            .number("period", scale.period as usize)
            .float("beta", scale.beta),
        Function::SoftCap { cap } => launch!("soft_cap", 128).float("cap", cap),
        Function::Clamp { low, high } => launch!("clamp", 128).float("low", low).float("high", high),
    };
    launch
        .file(include_str!("elementwise.wgsl"))
        .buffer("input", "f32", elementwise.input)
        .buffer("out", "f32", elementwise.out)
        .items(elementwise.count)
}

pub(super) fn shortlist(shortlist: &Shortlist) -> Launch {
    launch!("shortlist", MAX_THREADS)
        .constant("SPAN", Shortlist::SPAN)
        .constant("KEPT", Shortlist::KEPT)
        .buffer("logits", "u32", shortlist.logits)
        .buffer("out", "vec2u", shortlist.out)
        .number("width", shortlist.width)
        .blocks(shortlist.rows * shortlist.width.div_ceil(Shortlist::SPAN))
}
