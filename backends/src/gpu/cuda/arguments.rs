//! The CUDA kernels' parameters. Each mirrors the struct of the same name in the CUDA source, where it is explained.

use bytemuck::{Pod, Zeroable};
use offload_kernels::gpu::Slice;

/// A pointer on the device; zero is null.
pub(super) type Address = u64;

pub(super) fn address(slice: Slice) -> Address {
    slice.buffer.0 + slice.offset as u64
}

pub(super) fn optional(slice: Option<Slice>) -> Address {
    slice.map_or(0, address)
}

macro_rules! structs {
    ($($name:ident { $($($field:ident),+: $kind:ty;)+ })+) => {$(
        #[derive(Clone, Copy, Default, Pod, Zeroable)]
        #[repr(C)]
        pub(super) struct $name { $($(pub $field: $kind,)+)+ }
    )+};
}

structs! {
    Matrix {
        data: Address;
        slot_bytes, scales_offset: u64;
        rows, row_bytes, tile_rows, tile_columns, scales_per_row, padding: u32;
    }
    EmbedArgs { table: Matrix; codebook, rows, out: Address; first_token, columns, rotated: u32; scale: f32; }
    NgramGateArgs { x, keys, value: Address; norms: [Address; 3]; sum, normed: Address; streams, width: u32; eps, least_score: f32; }
    DilatedConvolutionArgs {
        input, residual, weights, runs, states, out: Address;
        slot_floats: u64;
        channels, taps, dilation, earlier_rows: u32;
    }
    Activation { sharpness, cubic, gate_limit, limit, up_scale, up_offset: f32; }
    Product { matrix: Matrix; bias, out: Address; activation: Activation; width, gated: u32; scale: f32; padding: u32; }
    MultiplyArgs {
        products: [Product; 3];
        codebook, input, quantized, choices, slots, groups: Address;
        starts: [u32; 2];
        columns, items, items_per_input, experts, team_shift, paired: u32;
    }
    QuantizeRowsArgs { input, rotated, quantized: Address; width, padding: u32; }
    PrepareArgs { input, addend, second, sum, weight, normed, quantized: Address; width: u32; scale, eps: f32; weight_sets: u32; }
    QuantizeChosenArgs { input, slots, groups, quantized: Address; width, experts, shares, padding: u32; }
    ShortlistArgs { logits, out: Address; width, spans: u32; }
    MixArgs { parts, choices, out: Address; used, width: u32; }
    GatherArgs { input, indices, out: Address; width, padding: u32; }
    SplitArgs { input: Address; outs: [Address; 2]; widths: [u32; 2]; parts, padding: u32; }
    ColumnsArgs { input, out: Address; input_width, width, count, padding: u32; }
    ElementwiseArgs { input, operand, rows, out: Address; activation: Activation; cap, beta, low, high: f32; count, span, period, padding: u32; }
    StreamsArgs {
        input, operand, scales, bias, mixing, out: Address;
        count, width, rounds, has_matrix: u32;
        norm_eps, eps: f32;
    }
    SmallCopy { from, to: Address; words: u64; }
    TransferArgs { pieces: [SmallCopy; 8]; }
    ClaimArgs { choices, slots, taken, left: Address; count, padding: u32; }
    RouteArgs {
        logits, named, selection_bias, expert_scales: Address;
        claim: ClaimArgs;
        identity_input, identity_out: Address;
        width, experts, stored_experts, used, normalize, scoring, groups, groups_used, ranked_by: u32;
        scale: f32;
    }
    GroupArgs { choices, groups: Address; count, experts: u32; }
    Cache {
        keys, values, rows, picks, page_table: Address;
        format, heads, kv_heads, head_dim, padded_dim, plane_bytes: u32;
        value_dim, padded_value_dim, value_plane_bytes, window: u32;
        scale: f32;
        slots: u32;
    }
    VisibleGroups { ratio, keep, entries, padding: u32; }
    AttendArgs { cache: Cache; groups: VisibleGroups; queries, sinks, partials, out, quantized: Address; rows, splits: u32; }
    RotateArgs {
        cache: Cache;
        q, k, v, angles: Address;
        norms: [Address; 2];
        queries: Address;
        eps: [f32; 2];
        neighbours, rotary: u32;
    }
    LatentArgs { cache: Cache; q_rot, latent, k_rot, angles, rotated: Address; rank, rotary, neighbours, padding: u32; }
    GatheredArgs {
        attend: AttendArgs;
        compressed: Cache;
        rotated, chosen: Address;
        query_dim, shared_heads, value_head, padding: u32;
    }
    LayerNormArgs { input, weight, bias, out: Address; width: u32; eps: f32; }
    JoinArgs { inputs: [Address; 2]; out: Address; widths: [u32; 2]; parts, padding: u32; }
    RotateHeadsArgs { input, angles, out: Address; count, width, head_dim, first, rotary, neighbours: u32; }
    StoreArgs { cache: Cache; input: Address; first_head, ratio: u32; }
    CompressArgs { cache: Cache; values, gates, bias, out: Address; ratio, span, width, input_width: u32; }
    IndexArgs { cache: Cache; queries, weights, scores, out: Address; ratio, keep, stride, padding: u32; }
    DeltaArgs {
        inputs, convolutions: [Address; 3];
        decay, decay_bias, rates, beta, norm, gate, biases, skips, runs, states: Address;
        convolved: [Address; 3];
        fades, strengths, out: Address;
        slot_floats: u64;
        run_count, heads, key_heads, key_dim, value_dim, decays, tiled, silu_gate, has_floor: u32;
        decay_floor, eps: f32;
        is_mamba: u32;
    }
}

impl From<offload_kernels::Activation> for Activation {
    fn from(activation: offload_kernels::Activation) -> Self {
        let offload_kernels::Activation { sharpness, cubic, gate_limit, limit, up_scale, up_offset } = activation;
        Activation { sharpness, cubic, gate_limit, limit, up_scale, up_offset }
    }
}
