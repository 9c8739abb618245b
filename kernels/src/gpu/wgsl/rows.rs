//! The launches that work row by row, or on a router's choices.

use super::launch::{Launch, MAX_THREADS, launch};
use crate::gpu::{Claim, Gather, Group, MAX_EXPERTS, Mix, Prepare, Route};

pub(super) fn prepare(prepare: &Prepare) -> Launch {
    let Prepare { input, rows, sum, norm, quantized, .. } = *prepare;
    let (values, width) =
        if prepare.width.is_multiple_of(4) { ("vec4f", prepare.width / 4) } else { ("f32", prepare.width) };
    let threads = width.div_ceil(8).next_power_of_two().clamp(32, MAX_THREADS);
    let row_blocks = width.div_ceil(8 * threads);
    let second = sum.and_then(|sum| sum.second);
    // A stage that is left out still needs its names bound, and never touches them.
    let launch = launch!("prepare", threads)
        .declare(format_args!("alias Values = {values};"))
        .flag("SUM", sum.is_some())
        .flag("SECOND", second.is_some())
        .flag("NORM", norm.is_some())
        .flag("QUANTIZE", quantized.is_some())
        .buffer("input", "Values", input)
        .buffer("addend", "Values", sum.map_or(input, |sum| sum.addend))
        .buffer("second", "Values", second.unwrap_or(input))
        .buffer("sum_out", "Values", sum.map_or(input, |sum| sum.out))
        .buffer("norm_out", "Values", norm.map_or(input, |norm| norm.out))
        .buffer("quantized", "vec4u", quantized.unwrap_or(input))
        .number("width", width)
        .number("row_blocks", row_blocks)
        .float("scale", sum.map_or(0.0, |sum| sum.scale))
        .float("eps", norm.map_or(0.0, |norm| norm.eps))
        .blocks(rows * row_blocks);
    match norm {
        Some(norm) => launch.weights("norm_weight", "Values", norm.weight),
        None => launch.buffer("norm_weight", "Values", input),
    }
}

pub(super) fn route(route: &Route) -> Launch {
    let routing = route.routing;
    launch!("route", routing.experts.next_power_of_two().clamp(32, MAX_THREADS))
        .constant("MAX_EXPERTS", MAX_EXPERTS)
        .buffer("scores", "u32", route.scores)
        .buffer("choices", "Choice", route.choices)
        .number("experts", routing.experts)
        .number("used", routing.used)
        .number("counted", if routing.normalize { routing.used } else { routing.experts })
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

pub(super) fn group(group: &Group) -> Launch {
    launch!("group", MAX_THREADS)
        .constant("MAX_EXPERTS", MAX_EXPERTS)
        .buffer("choices", "Choice", group.choices)
        .buffer("groups", "u32", group.groups)
        .number("count", group.count)
        .number("experts", group.experts)
        .blocks(1)
}

pub(super) fn mix(mix: &Mix) -> Launch {
    launch!("mix", 128)
        .buffer("parts", "f32", mix.parts)
        .buffer("choices", "Choice", mix.choices)
        .buffer("out", "f32", mix.out)
        .number("used", mix.used)
        .number("width", mix.width)
        .items(mix.rows * mix.width)
}

pub(super) fn gather(gather: &Gather) -> Launch {
    launch!("gather", 128)
        .buffer("input", "u32", gather.input)
        .buffer("indices", "u32", gather.indices)
        .buffer("out", "u32", gather.out)
        .number("width", gather.width)
        .items(gather.rows * gather.width)
}
