//! The kernels around a mixture of experts' products: routing, sorting by expert, and the weighted sum.

use crate::{Routing, gpu::Slice};

/// The router's top-k: chooses each row's experts as [`Routing`] says. Whatever the scores, NaN included, every choice
/// names a real expert, except that the choice of a zero-computation expert is `ExpertChoice::ELSEWHERE`.
#[derive(Clone, Debug, PartialEq)]
pub struct Route {
    /// `rows` by `routing.experts`, as logits.
    pub scores: Slice,
    /// `rows` by `routing.used` of `f32`: the experts that rank first, in order, whatever their scores.
    pub named: Option<Slice>,
    /// An `f32` per expert, which counts for its rank but not for its weight.
    pub selection_bias: Option<Slice>,
    /// An `f32` per stored expert, which multiplies its weight last.
    pub expert_scales: Option<Slice>,
    /// How many rows.
    pub rows: usize,
    /// At most [`MAX_EXPERTS`](crate::gpu::MAX_EXPERTS).
    pub routing: Routing,
    /// `rows * routing.used` of [`ExpertChoice`](crate::ExpertChoice).
    pub choices: Slice,
    /// Given if the routing has zero-computation experts.
    pub identity: Option<IdentityExperts>,
}

/// The zero-computation experts of a [`Route`]: `out[r]` is `input[r]` times the summed weights of those that row `r`
/// chose.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct IdentityExperts {
    /// Rows of `width`.
    pub input: Slice,
    /// Values per row.
    pub width: usize,
    /// Shaped like `input`.
    pub out: Slice,
}

/// Divides a router's choices into those whose expert is on this GPU, and those that are left to another device.
///
/// Each choice is copied to both outputs, with `ExpertChoice::ELSEWHERE` for its expert in the one that does not get it.
/// Neither gets a choice that is `ExpertChoice::ELSEWHERE` already.
#[derive(Clone, Debug, PartialEq)]
pub struct Claim {
    /// From [`Route`].
    pub choices: Slice,
    /// Rows times choices per row.
    pub count: usize,
    /// A slot per expert.
    pub slots: Slice,
    /// Gets the choices whose slot is not [`ABSENT`](crate::gpu::ABSENT).
    pub taken: Slice,
    /// Gets the others.
    pub left: Slice,
}

/// Sorts a router's choices by expert, leaving out `ExpertChoice::ELSEWHERE`.
#[derive(Clone, Debug, PartialEq)]
pub struct GroupChoices {
    /// From [`Route`] or [`Claim`].
    pub choices: Slice,
    /// Rows times choices per row.
    pub count: usize,
    /// Experts to choose from.
    pub experts: usize,
    /// `experts + 1` starts, then a list: `list[starts[e]..starts[e + 1]]` are the indices of expert `e`'s choices,
    /// in any order.
    pub groups: Slice,
}

/// Adds up the experts' outputs: `out[r]` is the sum, in order, of `choices[c].weight * parts[c]` over row `r`'s
/// choices.
///
/// The part of a choice that is `ExpertChoice::ELSEWHERE` is not read.
#[derive(Clone, Debug, PartialEq)]
pub struct MixExperts {
    /// `rows * used` by `width`.
    pub parts: Slice,
    /// `rows * used` of [`ExpertChoice`](crate::ExpertChoice).
    pub choices: Slice,
    /// How many rows.
    pub rows: usize,
    /// Choices per row.
    pub used: usize,
    /// Values per row.
    pub width: usize,
    /// `rows` by `width`.
    pub out: Slice,
}
