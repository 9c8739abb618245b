//! The CUDA launches around a mixture of experts' products: routing, sorting by expert, and the weighted sum.

use offload_kernels::{
    Scoring,
    gpu::{Claim, GroupChoices, MixExperts, Route},
};

use super::{
    arguments::{ClaimArgs, GroupArgs, MixArgs, RouteArgs, address, optional},
    launches::CallList,
};

const ROUTING_THREADS: u32 = 256;

fn claim_arguments(claim: &Claim) -> ClaimArgs {
    let [choices, slots, taken, left] = [claim.choices, claim.slots, claim.taken, claim.left].map(address);
    ClaimArgs { choices, slots, taken, left, count: claim.count as u32, padding: 0 }
}

impl CallList {
    /// With `claim`, the same launch divides the choices too.
    pub fn route(&mut self, route: &Route, claim: Option<&Claim>) {
        let unclaimed = ClaimArgs { choices: address(route.choices), ..ClaimArgs::default() };
        let (routing, identity) = (route.routing, route.identity);
        let groups = routing.groups.map_or([0; 3], |groups| [groups.count, groups.used, groups.ranked_by]);
        let [groups, groups_used, ranked_by] = groups.map(|count| count as u32);
        let arguments = RouteArgs {
            logits: address(route.scores),
            named: optional(route.named),
            selection_bias: optional(route.selection_bias),
            expert_scales: optional(route.expert_scales),
            claim: claim.map_or(unclaimed, claim_arguments),
            identity_input: optional(identity.map(|identity| identity.input)),
            identity_out: optional(identity.map(|identity| identity.out)),
            width: identity.map_or(0, |identity| identity.width as u32),
            experts: routing.experts as u32,
            stored_experts: routing.stored_experts() as u32,
            used: routing.used as u32,
            normalize: routing.normalize.into(),
            scoring: match routing.scoring {
                Scoring::Softmax => 0,
                Scoring::Sigmoid => 1,
                Scoring::SqrtSoftplus => 2,
            },
            groups,
            groups_used,
            ranked_by,
            scale: routing.scale,
        };
        self.common("route", [route.rows, 1, 1], ROUTING_THREADS, arguments);
    }

    pub fn claim(&mut self, claim: &Claim) {
        let blocks = claim.count.div_ceil(ROUTING_THREADS as usize);
        self.common("claim", [blocks, 1, 1], ROUTING_THREADS, claim_arguments(claim));
    }

    pub fn group(&mut self, group: &GroupChoices) {
        let [choices, groups] = [group.choices, group.groups].map(address);
        let arguments = GroupArgs { choices, groups, count: group.count as u32, experts: group.experts as u32 };
        self.common("group", [1; 3], ROUTING_THREADS, arguments);
    }

    pub fn mix(&mut self, mix: &MixExperts) {
        let [parts, choices, out] = [mix.parts, mix.choices, mix.out].map(address);
        let arguments = MixArgs { parts, choices, out, used: mix.used as u32, width: mix.width as u32 };
        self.by_rows("mix", mix.rows, mix.width, arguments);
    }
}
