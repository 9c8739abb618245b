//! Hyper-connections: several residual streams in one row. Each block reads a mix of them, and adds its result to each.

use offload_kernels::{HyperConnection, MAX_STREAMS};

use super::*;

/// A model's residual streams: how many there are, and how blocks mix them.
#[derive(Clone, Copy)]
pub struct ResidualStreams {
    pub count: usize,
    mixer: StreamMixer,
}

/// How the residual streams are mixed into a block's input.
#[derive(Clone, Copy)]
enum StreamMixer {
    /// Qwen4's: a gate for each value, through this rank. It also does the work of a block's norm.
    LowRank(usize),
    /// DeepSeek's mHC: a weight for each stream, and a matrix that mixes the streams themselves.
    Sinkhorn(HyperConnection),
}

/// A low-rank mixer's errors reach every stream, so it keeps as many bits as attention does.
const MIXER_ROLE: Role = Role::Attention;

/// A place where the streams are mixed, and the stems of the mixer's tensors there.
struct MixerSite {
    unit: UnitKind,
    /// Its norm, the two halves of its gates, and the gates of the block's result.
    low_rank: [&'static str; 4],
    /// mHC's matrix, bias and scales, and the norm that follows.
    sinkhorn: [&'static str; 4],
}

const ATTENTION: MixerSite = MixerSite {
    unit: UnitKind::Attention,
    low_rank: ["hc_attn_norm", "hc_attn_down", "hc_attn_up", "hc_attn_inject"],
    sinkhorn: ["hc_attn_fn", "hc_attn_base", "hc_attn_scale", "attn_norm"],
};
const FEED_FORWARD: MixerSite = MixerSite {
    unit: UnitKind::FeedForward,
    low_rank: ["hc_ffn_norm", "hc_ffn_down", "hc_ffn_up", "hc_ffn_inject"],
    sinkhorn: ["hc_ffn_fn", "hc_ffn_base", "hc_ffn_scale", "ffn_norm"],
};
const HEAD: MixerSite = MixerSite {
    unit: UnitKind::Head,
    low_rank: ["output_hc_norm", "output_hc_down", "output_hc_up", "output_hc_inject"],
    sinkhorn: ["output_hc_fn", "output_hc_base", "output_hc_scale", "output_norm"],
};
const DRAFT_HEAD: MixerSite = MixerSite {
    unit: UnitKind::Head,
    low_rank: ["nextn.hc_head_norm", "nextn.hc_head_down", "nextn.hc_head_up", "nextn.hc_head_inject"],
    sinkhorn: ["nextn.hc_head_fn", "nextn.hc_head_base", "nextn.hc_head_scale", HEAD_NORM],
};

/// A block's input, and the weights with which its result is added to the streams. The LM head has none.
type MixedInput = (ValueId, Option<ValueId>);

impl ResidualStreams {
    /// Qwen4's, by `hc_count` and `hc_lowrank`.
    pub fn low_rank(model: &Builder) -> Result<ResidualStreams> {
        let rank = model.settings.require("hc_lowrank")?;
        within("hc_lowrank", rank, MAX_WIDTH)?;
        Ok(ResidualStreams { count: count(model, "hc_count")?, mixer: StreamMixer::LowRank(rank) })
    }

    /// DeepSeek's, by `hc_mult`, `hc_sinkhorn_iters` and `hc_eps`.
    pub fn sinkhorn(model: &Builder) -> Result<ResidualStreams> {
        let count = count(model, "hc_mult")?;
        let rounds = model.settings.require("hc_sinkhorn_iters")?;
        let eps = model.settings.require::<f32>("hc_eps")?;
        within("hc_sinkhorn_iters", rounds, HyperConnection::MAX_ROUNDS)?;
        finite("hc_eps", &[eps.sqrt()])?;
        let shape = HyperConnection { streams: count, norm_eps: model.eps, eps, rounds };
        Ok(ResidualStreams { count, mixer: StreamMixer::Sinkhorn(shape) })
    }

    /// Each stream starts as `x`. The first layer makes the copies, so that they need not travel to it.
    pub fn start(&self, model: &Builder, x: ValueId) -> ValueId {
        model.layer(0).enter(UnitKind::Attention);
        model.node(Op::Repeat(self.count), &[x])
    }

    /// Wraps a layer's attention `block`, which gets a normed mix of the streams. Returns the new streams.
    pub fn attention(
        &self,
        layer: &Builder,
        streams: ValueId,
        block: impl FnOnce(ValueId) -> Result<ValueId>,
    ) -> Result<ValueId> {
        layer.state.borrow_mut().residual = Some(streams);
        self.around(layer, &ATTENTION, streams, block)
    }

    /// Like [`ResidualStreams::attention`], for the feed-forward block.
    pub fn feed_forward(
        &self,
        layer: &Builder,
        streams: ValueId,
        block: impl FnOnce(ValueId) -> Result<ValueId>,
    ) -> Result<ValueId> {
        self.around(layer, &FEED_FORWARD, streams, block)
    }

    /// The logits, through a last mixer.
    pub fn head(&self, model: &Builder, streams: ValueId) -> Result<ValueId> {
        model.output_features(streams);
        let (hidden, _) = self.read(model, &HEAD, streams)?;
        model.logits(hidden, 1.0)
    }

    /// Like [`ResidualStreams::head`], for a multi-token head, which has a mixer of its own.
    pub fn head_output(&self, layer: &Builder, streams: ValueId) -> Result<ValueId> {
        layer.output_features(streams);
        let (hidden, _) = self.read(layer, &DRAFT_HEAD, streams)?;
        layer.logits_of_head(hidden)
    }

    /// The plain mean of the streams.
    pub fn mean(&self, model: &Builder, streams: ValueId) -> ValueId {
        model.node(Op::MeanOfStreams(self.count), &[streams])
    }

    /// Norms each stream by itself, with weights of its own.
    pub fn norm(&self, builder: &Builder, stem: &'static str, streams: ValueId) -> Result<ValueId> {
        let Norm { weight, eps } = builder.norm_weights(stem, self.count * builder.width)?;
        Ok(builder.node(Op::HeadNorm { width: builder.width, weight: Some(weight), eps }, &[streams]))
    }

    fn around(
        &self,
        layer: &Builder,
        site: &MixerSite,
        streams: ValueId,
        block: impl FnOnce(ValueId) -> Result<ValueId>,
    ) -> Result<ValueId> {
        let (x, mixing) = self.read(layer, site, streams)?;
        let update = block(x)?;
        Ok(layer.node(Op::AddToStreams, &[streams, update, mixing.expect("a block's mixer has gates")]))
    }

    fn read(&self, builder: &Builder, site: &MixerSite, streams: ValueId) -> Result<MixedInput> {
        builder.enter(site.unit);
        match self.mixer {
            StreamMixer::LowRank(rank) => self.read_gated(builder, site, rank, streams),
            StreamMixer::Sinkhorn(shape) => read_weighted(builder, site, shape, streams),
        }
    }

    fn read_gated(&self, builder: &Builder, site: &MixerSite, rank: usize, streams: ValueId) -> Result<MixedInput> {
        let [norm, down, up, inject] = site.low_rank;
        let wide = self.count * builder.width;
        let normed = self.norm(builder, norm, streams)?;
        let siblings = [(down, rank), (inject, self.count)];
        let projection = |(stem, outputs): MatrixSpec| -> Result<Projection> {
            let matrix = TensorRequest { siblings: &siblings, ..builder.matrix(stem, MIXER_ROLE, [outputs, wide]) };
            Ok(Projection { weight: builder.bind(matrix)?, bias: None })
        };
        let low = projection(siblings[0])?;
        let scale = 1.0 / self.count as f32;
        let (low, mixing) = if site.unit == UnitKind::Head {
            (builder.product(low.weight, scale, normed), None)
        } else {
            let projections = vec![low, projection(siblings[1])?];
            let [low, mixing] = builder.push(Op::Linear { projections, scale }, &[normed]);
            (low, Some(mixing))
        };
        // SiLU: each value is its own gate.
        let gates = builder.linear(up, MIXER_ROLE, wide, builder.node(Op::Gate, &[low, low]))?;
        Ok((builder.node(Op::MeanOfStreams(self.count), &[normed, gates]), mixing))
    }
}

fn count(model: &Builder, name: &str) -> Result<usize> {
    let count = model.settings.require(name)?;
    within("number of residual streams", count, MAX_STREAMS)?;
    within("size of all residual streams", count * model.width, MAX_WIDTH)?;
    Ok(count)
}

fn read_weighted(builder: &Builder, site: &MixerSite, shape: HyperConnection, streams: ValueId) -> Result<MixedInput> {
    let [matrix, bias, scales, norm] = site.sinkhorn;
    let is_head = site.unit == UnitKind::Head;
    let shape = if is_head { HyperConnection { rounds: 0, ..shape } } else { shape };
    // The norm before this product is one factor, which the few logits take in place of the wide row.
    let logits = builder.linear(matrix, Role::Router, shape.logits(), streams)?;
    let bias = builder.bind(builder.vector(bias, Role::Router, shape.logits()))?;
    let scales = builder.bind(builder.vector(scales, Role::Router, shape.sections()))?;
    let op = Op::HyperConnection { shape, scales, bias };
    let (x, mixing) = if is_head {
        (builder.node(op, &[streams, logits]), None)
    } else {
        let [x, mixing] = builder.push(op, &[streams, logits]);
        (x, Some(mixing))
    };
    Ok((builder.norm(norm, x)?, mixing))
}
