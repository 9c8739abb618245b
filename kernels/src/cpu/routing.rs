//! The router's kernel: turns one row's logits into its top-k experts and their weights.

use bytemuck::Zeroable;

use super::{
    Isa,
    isa::{compiled_for, with_simd},
    rowwise::{map_vectors, sigmoid, softplus},
    simd::Simd,
};
use crate::{ExpertChoice, ExpertGroups, Routing, Scoring};

/// Chooses `routing.used` experts. `scores` holds the router's logits at first.
///
/// `expert_scales` has a factor for the weight of each stored expert.
pub fn route(
    isa: Isa,
    routing: Routing,
    scores: &mut [f32],
    selection_bias: Option<&[f32]>,
    expert_scales: Option<&[f32]>,
    choices: &mut [ExpertChoice],
) {
    score(isa, routing.scoring, scores);
    let ranked = |expert: usize| (expert, scores[expert] + selection_bias.map_or(0.0, |bias| bias[expert]));
    match routing.groups {
        None => keep_best((0..routing.experts).map(ranked), choices),
        Some(ExpertGroups { count, used, ranked_by }) => {
            let members =
                |group: usize| (group * routing.experts / count..(group + 1) * routing.experts / count).map(ranked);
            let group_ranks = (0..count).map(|group| {
                let best = &mut [ExpertChoice::zeroed(); 2][..ranked_by];
                keep_best(members(group), best);
                (group, best.iter().map(|member| member.weight).sum())
            });
            let groups = &mut [ExpertChoice::zeroed(); ExpertGroups::MAX_COUNT][..used];
            keep_best(group_ranks, groups);
            groups.sort_unstable_by_key(|group| group.expert);
            keep_best(groups.iter().flat_map(|group| members(group.expert as usize)), choices);
        }
    }
    weigh(routing, scores, expert_scales, choices);
}

/// As [`route`], but the experts whose numbers are `named` rank first, in that order.
pub fn route_to_named(
    isa: Isa,
    routing: Routing,
    scores: &mut [f32],
    named: &[f32],
    expert_scales: Option<&[f32]>,
    choices: &mut [ExpertChoice],
) {
    score(isa, routing.scoring, scores);
    // Ranking, and not copying, gives different and real experts whatever is named.
    let place = |expert: usize| named.iter().position(|&name| name == expert as f32).unwrap_or(named.len());
    keep_best((0..routing.experts).map(|expert| (expert, -(place(expert) as f32))), choices);
    weigh(routing, scores, expert_scales, choices);
}

fn weigh(routing: Routing, scores: &[f32], expert_scales: Option<&[f32]>, choices: &mut [ExpertChoice]) {
    let chosen_scores = choices.iter().map(|choice| scores[choice.expert as usize]);
    let total = if routing.normalize { chosen_scores.sum::<f32>() + Routing::LEAST_SUM } else { 1.0 };
    for choice in choices {
        choice.weight = scores[choice.expert as usize] / total * routing.scale;
        if choice.expert as usize >= routing.stored_experts() {
            choice.expert = ExpertChoice::ELSEWHERE;
        } else if let Some(scales) = expert_scales {
            choice.weight *= scales[choice.expert as usize];
        }
    }
}

fn score(isa: Isa, scoring: Scoring, logits: &mut [f32]) {
    with_simd!(floats isa, s => compiled_for!(s, match scoring {
        Scoring::Sigmoid => map_vectors!(s, logits, x => sigmoid(s, x)),
        Scoring::SqrtSoftplus => {
            map_vectors!(s, logits, x => softplus(s, x));
            for score in logits.iter_mut() {
                *score = score.sqrt();
            }
        }
        Scoring::Softmax => {
            let largest = s.splat(logits.iter().copied().fold(f32::MIN, f32::max));
            map_vectors!(s, logits, x => s.exp(s.sub(x, largest)));
            let total = s.splat(logits.iter().sum());
            map_vectors!(s, logits, x => s.div(x, total));
        }
    }))
}

/// An insertion sort of the best candidates so far, with each rank in the place of a weight. Ties keep their order.
fn keep_best(candidates: impl Iterator<Item = (usize, f32)>, best: &mut [ExpertChoice]) {
    for (seen, (index, rank)) in candidates.enumerate() {
        let mut place = seen.min(best.len());
        while place > 0 && rank > best[place - 1].weight {
            if place < best.len() {
                best[place] = best[place - 1];
            }
            place -= 1;
        }
        if let Some(choice) = best.get_mut(place) {
            *choice = ExpertChoice { expert: index as u32, weight: rank };
        }
    }
}
