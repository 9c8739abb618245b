//! The parameters of a mixture of experts' router, and the choices that it makes.

use bytemuck::{Pod, Zeroable};

/// The function that turns a router's logits into scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scoring {
    /// Over all experts. With [`Routing::normalize`] this is also a softmax over the chosen logits alone.
    Softmax,
    /// Of each logit.
    Sigmoid,
    /// `sqrt(ln(1 + exp(logit)))`.
    SqrtSoftplus,
}

/// Group-limited routing: a row chooses only among its best groups of neighbouring experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ExpertGroups {
    /// Groups of equal size, at most [`ExpertGroups::MAX_COUNT`].
    pub count: usize,
    /// Groups chosen per row. Ties go to the lower index.
    pub used: usize,
    /// A group's rank is the sum of this many of its best experts' ranks: 1 or 2.
    pub ranked_by: usize,
}

impl ExpertGroups {
    /// The most groups that the kernels take.
    pub const MAX_COUNT: usize = 64;
}

/// The parameters of a top-k router: it takes the experts of highest rank, and weights them by their scores.
///
/// An expert's rank is its score, plus its selection bias if the router has one. Ties go to the lower index.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Routing {
    /// Experts to choose from, identities included.
    pub experts: usize,
    /// Experts chosen per row.
    pub used: usize,
    /// Whether the chosen scores are divided by their sum plus [`Routing::LEAST_SUM`].
    pub normalize: bool,
    /// How logits become scores.
    pub scoring: Scoring,
    /// The groups, if only some may be chosen from.
    pub groups: Option<ExpertGroups>,
    /// Multiplies each weight, last.
    pub scale: f32,
    /// How many of the last experts have no weights and return their input.
    /// Their choices keep their weights and are marked [`ExpertChoice::ELSEWHERE`].
    pub identities: usize,
}

impl Routing {
    /// Keeps a sum of scores that have all underflowed from dividing by zero.
    pub const LEAST_SUM: f32 = 1e-20;

    /// The most probable experts of a softmax, and nothing more.
    pub const fn softmax(experts: usize, used: usize, normalize: bool) -> Routing {
        Routing { experts, used, normalize, scoring: Scoring::Softmax, groups: None, scale: 1.0, identities: 0 }
    }

    /// The experts that have weights.
    pub const fn stored_experts(&self) -> usize {
        self.experts - self.identities
    }

    /// Whether the numbers fit each other, so that every row finds its experts.
    pub fn is_valid(&self) -> bool {
        let groups_fit = self.groups.is_none_or(|ExpertGroups { count, used, ranked_by }| {
            (1..=ExpertGroups::MAX_COUNT).contains(&count)
                && self.experts.is_multiple_of(count)
                && (1..=count).contains(&used)
                && (1..=2.min(self.experts / count)).contains(&ranked_by)
                && self.used <= used * (self.experts / count)
        });
        (1..=self.experts).contains(&self.used) && self.identities < self.experts && groups_fit
    }
}

/// One expert chosen for one row, with its weight. A router writes `used` of these per row, the highest rank first.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct ExpertChoice {
    /// The expert's index, or [`ExpertChoice::ELSEWHERE`].
    pub expert: u32,
    /// Multiplies the expert's output.
    pub weight: f32,
}

impl ExpertChoice {
    /// Stands for an expert that another device runs, or that has no weights.
    pub const ELSEWHERE: u32 = u32::MAX;
}
