//! The WGSL kernels for wgpu, and the shader launches that make up each of them.
//!
//! A shader is a few of the files here, after declarations that [`Launch`] writes: its constants, its `args` and its
//! buffers. So each name is given once, beside its value. No shader uses subgroups, whose width differs between cards.

mod attention;
mod cost;
mod launch;
mod matmul;
mod ngram;
mod recurrent;
mod rows;
mod streams;

pub use cost::{Cost, WorkgroupCost};
use launch::launch;
pub use launch::{
    Binding, Launch, MAX_ARGUMENT_BYTES, MAX_BINDINGS, MAX_THREADS, READ_AHEAD, WORKGROUP_BYTES, dispatch_of,
};

use super::{Kernel, Slice};

/// The launches that run `kernel`, in order.
pub fn launches(kernel: &Kernel) -> Vec<Launch> {
    match kernel {
        Kernel::Embed(embed) => vec![matmul::embed(embed)],
        Kernel::GateNgram(gate) => vec![ngram::gate(gate)],
        Kernel::ConvolveDilated(convolve) => vec![ngram::convolve(convolve)],
        Kernel::Prepare(prepare) => vec![rows::prepare(prepare, false)],
        Kernel::QuantizeRows(quantize) => rows::quantize_rows(quantize),
        Kernel::QuantizeChosen(quantize) => vec![rows::quantize_chosen(quantize)],
        Kernel::Multiply(multiply) => matmul::multiply(multiply),
        Kernel::Rotate(rotate) => vec![attention::rotate(rotate)],
        Kernel::Attend(attend) => attention::attend(attend),
        Kernel::AttendLatent(attend) => attention::attend_latent(attend),
        Kernel::LayerNorm(norm) => vec![rows::layer_norm(norm)],
        Kernel::JoinParts(join) => vec![rows::join(join)],
        Kernel::RotateHeads(rotate) => vec![attention::rotate_heads(rotate)],
        Kernel::StoreEntries(store) => vec![attention::store(store)],
        Kernel::Compress(compress) => attention::compress(compress),
        Kernel::Index(index) => attention::index(index),
        Kernel::AttendSparse(attend) => attention::attend_sparse(attend),
        Kernel::AttendDelta(attend) => recurrent::attend_delta(attend),
        Kernel::Route(route) => vec![rows::route(route)],
        Kernel::Claim(claim) => vec![rows::claim(claim)],
        Kernel::GroupChoices(group) => vec![rows::group(group)],
        Kernel::MixExperts(mix) => vec![rows::mix(mix)],
        Kernel::GatherRows(gather) => vec![rows::gather(gather)],
        Kernel::SplitParts(split) => vec![rows::split(split)],
        Kernel::SliceColumns(columns) => vec![rows::columns(columns)],
        Kernel::Elementwise(elementwise) => vec![rows::elementwise(elementwise)],
        Kernel::MixStreams(step) => vec![streams::streams(step)],
        Kernel::Shortlist(shortlist) => vec![rows::shortlist(shortlist)],
        &Kernel::CopyPage { pages, page_bytes, from, to } => vec![attention::copy_page(pages, page_bytes, from, to)],
    }
}

/// The launch that adds one to the first word of `counter`.
pub fn increment(counter: Slice) -> Launch {
    launch!("increment", 1).buffer("counter", "u32", counter).blocks(1)
}
