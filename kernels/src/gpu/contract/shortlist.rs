//! The top-k kernel, which lets a GPU send the host only its highest logits.

use bytemuck::{Pod, Zeroable};

use crate::gpu::Slice;

/// A token with its logit.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct TokenLogit {
    /// The column of the logit.
    pub token: u32,
    /// Its value, bit for bit.
    pub logit: f32,
}

/// A partial top-k: cuts each row of logits into spans of [`Shortlist::SPAN`], and lists the [`Shortlist::KEPT`]
/// highest of each, in order.
///
/// Of equal values the earlier ranks higher. Any that is not finite ranks above all others, so that it is noticed.
/// A span that has too few values fills its list with the row's last one.
#[derive(Clone, Debug, PartialEq)]
pub struct Shortlist {
    /// `rows` by `width`.
    pub logits: Slice,
    /// How many rows.
    pub rows: usize,
    /// Values per row.
    pub width: usize,
    /// `rows` by [`Shortlist::candidates`] of [`TokenLogit`].
    pub out: Slice,
}

impl Shortlist {
    /// The values that one block sorts.
    pub const SPAN: usize = 2048;
    /// How many of them it lists.
    pub const KEPT: usize = 64;

    /// How many are listed of a row of `width`.
    pub const fn candidates(width: usize) -> usize {
        width.div_ceil(Shortlist::SPAN) * Shortlist::KEPT
    }
}
