//! Feed-forward blocks: dense networks, and mixtures of experts with their routers.
//!
//! A family lists routed experts before what runs beside them and adds them last, so that devices can overlap.

use offload_kernels::{Activation, ExpertGroups, Routing, Scoring};
use offload_placement::GatedFfn;

use super::*;
use crate::models::tensors::{DENSE, ROUTED, SHARED};

/// The width and activation of a feed-forward network or an expert. It is gated unless that is ReLU or plain GELU.
#[derive(Clone, Copy, Debug)]
pub struct Ffn {
    pub width: usize,
    pub activation: Activation,
}

impl Ffn {
    pub fn silu(width: usize) -> Ffn {
        Ffn { width, activation: Activation::SILU }
    }

    /// `down(relu(up(x))²)`.
    pub fn squared_relu(width: usize) -> Ffn {
        Ffn { width, activation: Activation::RELU }
    }
}

/// The configuration of a layer's routed experts and their router.
#[derive(Clone, Copy, Debug)]
pub struct Experts {
    pub ffn: Ffn,
    pub routing: Routing,
    /// Whether the router and the experts have biases.
    pub biases: bool,
    /// Whether there is a bias that only affects which experts are chosen.
    pub selection_bias: bool,
}

impl Experts {
    /// Reads SwiGLU experts with softmax routing. `normalize` makes the chosen experts' weights add up to one.
    pub fn read(layer: &Builder, width_name: &str, normalize: bool) -> Result<Experts> {
        let own_width = layer.settings.item("{arch}.expert_feed_forward_length", layer.index())?;
        let width = own_width.filter(|&width| width > 0).map_or_else(|| layer.size(width_name), Ok)?;
        let count = layer.settings.require("num_local_experts")?;
        let used = layer.size("num_experts_per_tok")?;
        let routing = Routing::softmax(count, used, normalize);
        Ok(Experts { ffn: Ffn::silu(width), routing, biases: false, selection_bias: false })
    }

    /// The same experts, scored by a sigmoid and chosen with a selection bias.
    pub fn by_biased_sigmoid(self) -> Experts {
        Experts { routing: Routing { scoring: Scoring::Sigmoid, ..self.routing }, selection_bias: true, ..self }
    }
}

impl Builder<'_> {
    /// The usual dense network: SwiGLU, `intermediate_size` wide.
    pub fn swiglu(&self, x: ValueId) -> Result<ValueId> {
        self.dense(Ffn::silu(self.size("intermediate_size")?), x)
    }

    pub fn dense(&self, ffn: Ffn, x: ValueId) -> Result<ValueId> {
        Ok(self.node(Op::Ffn(self.gated(ffn, DENSE, Role::Ffn, 1, false, x)?), &[x]))
    }

    /// `down(gelu(up(x)))`, with biases. The first of the `stems` is not used.
    pub fn biased_gelu(&self, stems: &[&'static str; 3], x: ValueId) -> Result<ValueId> {
        let ffn = Ffn { width: self.size("intermediate_size")?, activation: Activation::PLAIN_GELU };
        Ok(self.node(Op::Ffn(self.gated(ffn, stems, Role::Ffn, 1, true, x)?), &[x]))
    }

    /// The expert that every row passes through.
    pub fn shared_expert(&self, ffn: Ffn, x: ValueId) -> Result<ValueId> {
        Ok(self.node(Op::Ffn(self.gated(ffn, SHARED, Role::Ffn, 1, false, x)?), &[x]))
    }

    /// The weighted sum of the experts that the router chooses for each row of `x`.
    pub fn experts(&self, experts: &Experts, x: ValueId) -> Result<ValueId> {
        self.chosen_experts(experts, x, self.node(self.router(experts)?, &[x]))
    }

    /// The operation that chooses experts.
    pub fn router(&self, experts: &Experts) -> Result<Op> {
        let routing = experts.routing;
        check_routing(routing)?;
        let router = self.matrix("ffn_gate_inp", Role::Router, [routing.experts, self.width]);
        let selection_bias = self.vector("exp_probs_b", Role::Router, routing.experts).bias();
        Ok(Op::Route {
            logit_scale: 1.0,
            expert_scales: None,
            router: self.bind(router)?,
            bias: self.bind_if(experts.biases, router.bias())?,
            selection_bias: self.bind_if(experts.selection_bias, selection_bias)?,
            routing,
        })
    }

    /// The weighted sum of the experts in `choices`, which is a router's output.
    pub fn chosen_experts(&self, experts: &Experts, x: ValueId, choices: ValueId) -> Result<ValueId> {
        let gated =
            self.gated(experts.ffn, ROUTED, Role::Expert, experts.routing.stored_experts(), experts.biases, x)?;
        Ok(self.node(Op::Experts(gated), &[x, choices]))
    }

    fn gated(
        &self,
        ffn: Ffn,
        stems: &[&'static str; 3],
        role: Role,
        matrices: usize,
        biases: bool,
        x: ValueId,
    ) -> Result<GatedFfn> {
        within("feed-forward size", ffn.width, MAX_WIDTH)?;
        finite("SwiGLU's limit or alpha", &[ffn.activation.sharpness, ffn.activation.limit.ln()])?;
        let [gate, up, down] = *stems;
        let outer = self.width_of(x);
        let inner = ffn.width;
        let siblings = [(gate, inner), (up, inner)];
        let requests = [(gate, [inner, outer]), (up, [inner, outer]), (down, [outer, inner])]
            .map(|(stem, shape)| TensorRequest { matrices, siblings: &siblings, ..self.matrix(stem, role, shape) });
        if [Activation::RELU, Activation::PLAIN_GELU].contains(&ffn.activation) {
            let [_, up, down] = requests;
            let biases = self.bind_if(biases, up.bias())?.zip(self.bind_if(biases, down.bias())?);
            let (up, biases) = (self.bind(up)?, biases.map(|(up, down)| [up, up, down]));
            return Ok(GatedFfn { gate: up, up, down: self.bind(down)?, biases, activation: ffn.activation });
        }
        let [gate, up, down] = self.bind_three(requests)?;
        let biases = biases.then(|| self.bind_three(requests.map(TensorRequest::bias))).transpose()?;
        Ok(GatedFfn { gate, up, down, biases, activation: ffn.activation })
    }

    fn bind_three(&self, [gate, up, down]: [TensorRequest<'_>; 3]) -> Result<[TensorId; 3]> {
        Ok([self.bind(gate)?, self.bind(up)?, self.bind(down)?])
    }
}

fn check_routing(routing: Routing) -> Result<()> {
    let Routing { experts, used, groups, scale, .. } = routing;
    within("number of experts", experts, MAX_EXPERTS)?;
    within("number of experts with weights", routing.stored_experts(), experts)?;
    within("number of experts per token", used, experts)?;
    finite("the scale of the experts' weights", &[scale])?;
    match groups {
        Some(ExpertGroups { count, used: kept, .. }) if !routing.is_valid() => {
            Err(Problem::Unsupported(format!("choosing {used} of {experts} experts from {kept} of {count} groups")))
        }
        _ => Ok(()),
    }
}
