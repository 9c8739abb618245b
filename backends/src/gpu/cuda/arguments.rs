//! The kernels' parameters. Each mirrors the struct of the same name in the CUDA source, where it is explained.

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
    EmbedArgs { table, rows, out: Address; first_token, tokens, columns, row_bytes: u32; scale: f32; padding: u32; }
    Product { weights, bias, out: Address; slot_bytes: u64; rows, width, gated: u32; scale: f32; }
    MultiplyArgs {
        products: [Product; 3];
        input, quantized, choices, slots, groups: Address;
        starts: [u32; 2];
        columns, row_bytes, items, items_per_input, experts, team_shift, paired, padding: u32;
    }
    PrepareArgs { input, addend, second, sum, weight, normed, quantized: Address; width: u32; scale, eps: f32; padding: u32; }
    MixArgs { parts, choices, out: Address; used, width: u32; }
    GatherArgs { input, indices, out: Address; width, padding: u32; }
    Piece { from, to: Address; words: u64; }
    TransferArgs { pieces: [Piece; 8]; }
    ClaimArgs { choices, slots, taken, left: Address; count, padding: u32; }
    RouteArgs { scores: Address; claim: ClaimArgs; experts, used, normalize, padding: u32; }
    GroupArgs { choices, groups: Address; count, experts: u32; }
    Cache {
        keys, values, rows, page_table: Address;
        format, plane_bytes, heads, kv_heads, head_dim, padded_dim, window: u32;
        scale: f32;
    }
    AttendArgs { cache: Cache; queries, partials, out, quantized: Address; rows, splits: u32; }
    RotateArgs {
        cache: Cache;
        q, k, v, angles: Address;
        norms: [Address; 2];
        queries: Address;
        eps: [f32; 2];
        neighbours, padding: u32;
    }
}
