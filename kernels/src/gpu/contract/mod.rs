//! The arguments and the meaning of every GPU kernel, which the CUDA and WGSL versions both implement.

mod attention;
mod experts;
mod matmul;
mod ngram;
mod norms;
mod recurrent;
mod rows;
mod shortlist;
mod sparse;
mod streams;

use bytemuck::{Pod, Zeroable};

pub use self::{
    attention::*, experts::*, matmul::*, ngram::*, norms::*, recurrent::*, rows::*, shortlist::*, sparse::*, streams::*,
};
use super::Slice;

/// One operation on a GPU, with its operands. It sees all that earlier kernels wrote. Row counts are never zero.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs, reason = "each variant is described by its arguments")]
pub enum Kernel {
    Embed(Embed),
    GateNgram(GateNgram),
    ConvolveDilated(ConvolveDilated),
    Prepare(Prepare),
    QuantizeRows(QuantizeRows),
    QuantizeChosen(QuantizeChosen),
    Multiply(Multiply),
    Rotate(Rotate),
    Attend(Attend),
    AttendLatent(AttendLatent),
    LayerNorm(LayerNorm),
    JoinParts(JoinParts),
    RotateHeads(RotateHeads),
    StoreEntries(StoreEntries),
    Compress(Compress),
    Index(SelectGroups),
    AttendSparse(AttendSparse),
    AttendDelta(AttendDelta),
    Route(Route),
    Claim(Claim),
    GroupChoices(GroupChoices),
    MixExperts(MixExperts),
    GatherRows(GatherRows),
    SplitParts(SplitParts),
    SliceColumns(SliceColumns),
    Elementwise(Elementwise),
    MixStreams(MixStreams),
    Shortlist(Shortlist),
    /// Copies one page of a cache's keys, values or latents onto another. `page_bytes` is a multiple of 16.
    CopyPage {
        pages: Slice,
        page_bytes: usize,
        from: u32,
        to: u32,
    },
}

/// The token, position and KV pages of one row of a batch. A *row table* has one for each row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct RowEntry {
    /// Its token.
    pub token: u32,
    /// Its position in its sequence. A sequence's rows are adjacent, and their positions count up by one.
    pub position: u32,
    /// Where its sequence starts in the page table: position `p` lies in page `page_table[pages + p / PAGE_TOKENS]`.
    pub pages: u32,
    /// How many later positions it sees too. Only [`Attend`] uses this, and only for a prompt.
    pub ahead: u32,
}
