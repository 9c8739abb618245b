//! Shape inference: checks each operation's inputs and tensors, and gives the widths of its outputs.

use offload_kernels::{Attention, Delta, MAX_STREAMS};

use crate::{Op, Program, TensorId};

impl Op {
    /// The widths of the outputs, if inputs of these widths fit.
    pub(super) fn output_widths(&self, program: &Program, inputs: &[usize]) -> Option<Vec<usize>> {
        let reads = |tensor: TensorId, width: usize| program[tensor].columns == width;
        let holds = |vector: Option<TensorId>, width: usize| vector.is_none_or(|vector| reads(vector, width));
        match (self, inputs) {
            (Op::Embed { table, .. }, []) => Some(vec![program[*table].columns]),
            (Op::NgramEmbed { table, scale, hash }, []) => {
                let table = &program[*table];
                let is_valid = hash.is_valid(table.matrices as u64 * table.rows as u64);
                (is_valid && holds(*scale, 1)).then(|| vec![hash.heads.len() * table.columns])
            }
            (Op::NgramGate { norms, .. }, &[x, keys, value]) => {
                (x == keys && x.is_multiple_of(value) && norms.iter().all(|&norm| reads(norm, x))).then(|| vec![x; 2])
            }
            (&Op::DilatedConvolution { shape, weights }, &[x, residual]) => {
                let fits = [x, residual] == [shape.channels; 2] && reads(weights, shape.taps * x);
                (shape.is_valid() && fits).then(|| vec![x])
            }
            (Op::Norm(norm), &[x]) => reads(norm.weight, x).then(|| vec![x]),
            (&Op::LayerNorm { norm, bias }, &[x]) => (reads(norm.weight, x) && reads(bias, x)).then(|| vec![x]),
            (&Op::HeadNorm { width, weight, .. }, &[x]) => {
                (x.is_multiple_of(width) && (holds(weight, width) || holds(weight, x))).then(|| vec![x])
            }
            (Op::Linear { projections, .. }, &[x]) => {
                projections.iter().map(|each| reads(each.weight, x).then(|| program[each.weight].rows)).collect()
            }
            (&Op::HeadLinear { weight, .. }, &[x]) => {
                let stack = &program[weight];
                (x == stack.matrices * stack.columns).then(|| vec![stack.matrices * stack.rows])
            }
            (&Op::Split { parts, first }, &[x]) => (x.is_multiple_of(parts) && (1..x).contains(&(parts * first)))
                .then(|| vec![parts * first, x - parts * first]),
            (&Op::Join { parts }, &[a, b]) => (a.is_multiple_of(parts) && b.is_multiple_of(parts)).then(|| vec![a + b]),
            (&Op::Rotate { rope, head_dim, first }, &[x]) => {
                (x.is_multiple_of(head_dim) && first + program[rope].width() <= head_dim).then(|| vec![x])
            }
            (Op::Columns(kept), &[x]) => (!kept.is_empty() && kept.end <= x).then(|| vec![kept.len()]),
            (&Op::Scale(factor), &[x]) => reads(factor, 1).then(|| vec![x]),
            (Op::ScaleByPosition(scale), &[x]) => (scale.period > 0).then(|| vec![x]),
            (Op::ImageRows(columns), _) => {
                (!columns.is_empty() && (inputs.is_empty() || inputs == [columns.len()])).then(|| vec![columns.len()])
            }
            (&Op::Clamp { low, high }, &[x]) => (low <= high).then(|| vec![x]),
            (&Op::Standardize { mean, scales, .. }, &[x]) => (reads(mean, x) && reads(scales, x)).then(|| vec![x]),
            (&Op::JoinRows(count), &[x]) => (count > 0).then(|| vec![count * x]),
            (&Op::SoftCap(cap), &[x]) => (cap > 0.0).then(|| vec![x]),
            (Op::Gate | Op::SoftplusGate, &[x, gates]) => x.is_multiple_of(gates).then(|| vec![x]),
            (&Op::Attention { shape, rope, head_norms, sinks }, &[q, ref new_kv @ ..]) => {
                let Attention { heads, kv_heads, head_dim, value_dim, .. } = shape;
                let kv_fits = new_kv.is_empty() || new_kv == [kv_heads * head_dim, kv_heads * value_dim];
                let fits = q == heads * head_dim && kv_fits;
                let norms_fit = head_norms.iter().flatten().all(|norm| reads(norm.weight, head_dim));
                let rest_fits = program[rope].width() <= head_dim && holds(sinks, heads);
                (shape.is_valid() && fits && norms_fit && rest_fits).then(|| vec![heads * value_dim])
            }
            (&Op::LatentAttention { shape, rope }, _) => {
                let widths = [shape.heads * shape.rank, shape.heads * shape.rotary, shape.rank, shape.rotary];
                (shape.is_valid() && inputs == widths && program[rope].width() == shape.rotary).then(|| vec![widths[0]])
            }
            (&Op::Compress { shape, position_bias }, _) => {
                let (width, count) = (shape.input_width(), if shape.gated { 2 } else { 1 });
                let bias_fits = holds(position_bias, shape.ratio * width) && (shape.gated || position_bias.is_none());
                (shape.is_valid() && inputs == vec![width; count] && bias_fits).then(|| vec![shape.width])
            }
            (Op::Index(shape), &[q, k, ref weights @ ..]) => {
                let fits = [q, k] == [shape.heads * shape.head_dim, shape.head_dim];
                (shape.is_valid() && fits && (weights.is_empty() || weights == [shape.heads])).then(|| vec![shape.keep])
            }
            (&Op::SparseAttention { shape, sinks }, _) => {
                let fits = inputs == shape.input_widths() && holds(sinks, shape.heads);
                (shape.is_valid() && fits).then(|| vec![shape.heads * shape.value_dim()])
            }
            (Op::DeltaAttention { shape, weights }, _) => {
                let ([q, k, v], decays) = (shape.widths(), shape.heads * shape.decays());
                let convolves = weights
                    .convolutions
                    .into_iter()
                    .zip([q, k, v])
                    .all(|(taps, width)| reads(taps, Delta::TAPS * width));
                let vectors_fit = reads(weights.rates, shape.heads)
                    && reads(weights.decay_bias, decays)
                    && reads(weights.norm.weight, shape.norm_weights())
                    && weights.mamba.is_some() == shape.is_mamba
                    && weights.mamba.is_none_or(|own| reads(own.biases, q + k + v) && reads(own.skips, shape.heads));
                (shape.is_valid() && inputs == [q, k, v, decays, shape.heads, v] && convolves && vectors_fit)
                    .then(|| vec![v])
            }
            (Op::Ffn(gated), &[x]) | (Op::Experts(gated), &[x, _]) => {
                let stacks @ [gate, up, down] = [gated.gate, gated.up, gated.down].map(|tensor| &program[tensor]);
                let fits = [gate.columns, up.columns, down.rows] == [x; 3] && [gate.rows, up.rows] == [down.columns; 2];
                let mut biases = gated.biases.into_iter().flatten().zip(stacks);
                let biases_fit = biases.all(|(bias, stack)| reads(bias, stack.matrices * stack.rows));
                (fits && biases_fit).then(|| vec![x])
            }
            (&Op::Route { router, bias, selection_bias, expert_scales, routing, .. }, &[x, ref named @ ..]) => {
                let fits = reads(router, x) && holds(bias, routing.experts) && holds(selection_bias, routing.experts);
                let identities = (routing.identities > 0).then_some(x);
                let is_valid = routing.is_valid() && holds(expert_scales, routing.stored_experts());
                let names_fit = named.is_empty() || (named == [routing.used] && routing.groups.is_none());
                (fits && is_valid && names_fit).then(|| [2 * routing.used].into_iter().chain(identities).collect())
            }
            (&Op::Repeat(count), &[x]) => (count > 0).then(|| vec![count * x]),
            (&Op::MeanOfStreams(count), &[x, ref gates @ ..]) => {
                let fits = (1..=MAX_STREAMS).contains(&count) && x.is_multiple_of(count);
                (fits && (gates.is_empty() || gates == [x])).then(|| vec![x / count])
            }
            (&Op::HyperConnection { shape, scales, bias }, &[x, logits]) => {
                let fits = shape.is_valid() && x.is_multiple_of(shape.streams) && logits == shape.logits();
                let mixing = (shape.rounds > 0).then(|| shape.logits() - shape.streams);
                (fits && reads(scales, shape.sections()) && reads(bias, logits))
                    .then(|| [x / shape.streams].into_iter().chain(mixing).collect())
            }
            (Op::AddToStreams, &[x, update, mixing]) => {
                let count = x / update;
                let fits = x.is_multiple_of(update) && count <= MAX_STREAMS;
                (fits && [count, count * (1 + count)].contains(&mixing)).then(|| vec![x])
            }
            (Op::Claim(_), &[choices]) => Some(vec![choices; 2]),
            (Op::Add { .. } | Op::Activate(_), &[a, b]) => (a == b).then(|| vec![a]),
            (Op::KeepWanted | Op::Gelu, &[x]) => Some(vec![x]),
            _ => None,
        }
    }
}
