//! The CUDA launches of RoPE, and of ordinary, latent and delta attention.

use offload_kernels::{
    KvFormat, KvShape, Pairing, Phase,
    gpu::{Attend, AttendDelta, AttendLatent, KvCache, Rotate, Slice, attention_splits},
};

use super::{
    arguments::{Address, AttendArgs, Cache, DeltaArgs, LatentArgs, RotateArgs, VisibleGroups, address, optional},
    launches::CallList,
};

/// In a block of every kernel here but `combine`.
pub(super) const THREADS: u32 = 128;
pub(super) const WARPS: usize = 4;

/// A cache with no window, whose values are its keys.
pub(super) fn cache(stored: KvShape, [keys, row_table, page_table]: [Slice; 3], heads: usize, scale: f32) -> Cache {
    Cache {
        keys: address(keys),
        values: address(keys),
        rows: address(row_table),
        picks: 0,
        page_table: address(page_table),
        format: match stored.format {
            KvFormat::F32 => 0,
            KvFormat::F16 => 1,
            KvFormat::Q8 => 2,
        },
        plane_bytes: stored.plane_bytes() as u32,
        heads: heads as u32,
        kv_heads: stored.heads as u32,
        head_dim: stored.head_dim as u32,
        padded_dim: stored.padded_dim() as u32,
        value_dim: stored.value_dim as u32,
        padded_value_dim: stored.values().padded_dim() as u32,
        value_plane_bytes: stored.values().plane_bytes() as u32,
        window: u32::MAX,
        scale,
        slots: stored.slots() as u32,
    }
}

fn kv_cache(
    &KvCache { keys, values, format, shape }: &KvCache,
    row_table: Slice,
    picks: Option<Slice>,
    page_table: Slice,
) -> Cache {
    Cache {
        picks: optional(picks),
        values: address(values),
        window: shape.window.and_then(|window| window.try_into().ok()).unwrap_or(u32::MAX),
        ..cache(shape.kv_shape(format), [keys, row_table, page_table], shape.heads, shape.scale)
    }
}

impl CallList {
    pub fn rotate(&mut self, rotate: &Rotate) {
        let [q, angles, queries] = [rotate.q, rotate.angles, rotate.queries].map(address);
        let [k, v] = rotate.new_kv.map_or([0; 2], |new_kv| new_kv.map(address));
        let arguments = RotateArgs {
            cache: kv_cache(&rotate.cache, rotate.row_table, rotate.picks, rotate.page_table),
            q,
            k,
            v,
            angles,
            norms: rotate.head_norms.map(|norm| norm.map_or(0, |(weight, _)| address(weight))),
            queries,
            eps: rotate.head_norms.map(|norm| norm.map_or(0.0, |(_, eps)| eps)),
            neighbours: (rotate.pairing == Pairing::Neighbours).into(),
            rotary: rotate.rotary as u32,
        };
        let shape = rotate.cache.shape;
        let heads = shape.heads + rotate.new_kv.map_or(0, |_| 2 * shape.kv_heads);
        let name = if shape.head_dim <= 256 { "rotate_256" } else { "rotate_512" };
        self.common(name, [rotate.rows, heads.div_ceil(WARPS), 1], THREADS, arguments);
    }

    pub fn attend(&mut self, attend: &Attend, quantized: Option<Slice>) {
        let (shape, format, rows) = (attend.cache.shape, attend.cache.format, attend.rows);
        let splits = attention_splits(attend.phase, rows);
        let arguments = AttendArgs {
            cache: kv_cache(&attend.cache, attend.row_table, attend.picks, attend.page_table),
            groups: VisibleGroups::default(),
            queries: address(attend.queries),
            sinks: optional(attend.sinks),
            partials: address(attend.partials),
            out: address(attend.out),
            quantized: optional(quantized),
            rows: rows as u32,
            splits: splits as u32,
        };
        let dim = shape.head_dim.next_power_of_two().max(64);
        // Tensor cores would round an exact cache to halves.
        if attend.phase == Phase::Prefill && format != KvFormat::F32 {
            let tile_rows = if dim <= 256 { 64 } else { 32 };
            return self.common(
                &format!("attend_tiled_{dim}"),
                [shape.heads, rows.div_ceil(tile_rows), 1],
                THREADS,
                arguments,
            );
        }
        let head_blocks = shape.kv_heads * (shape.heads / shape.kv_heads).div_ceil(4);
        self.common(&format!("attend_split_{format}_{dim}"), [head_blocks, splits, rows], THREADS, arguments);
        self.combine(arguments);
    }

    pub fn combine(&mut self, arguments: AttendArgs) {
        if arguments.splits > 1 {
            let grid = [arguments.cache.value_dim.div_ceil(32), arguments.cache.heads, arguments.rows];
            self.common("combine", grid.map(|blocks| blocks as usize), 256, arguments);
        }
    }

    pub fn attend_latent(&mut self, attend: &AttendLatent) {
        let (shape, stored) = (attend.shape, attend.shape.kv_shape(attend.format));
        let arguments = LatentArgs {
            cache: cache(stored, [attend.cache, attend.row_table, attend.page_table], shape.heads, shape.scale),
            q_rot: address(attend.q_rot),
            latent: address(attend.latent),
            k_rot: address(attend.k_rot),
            angles: address(attend.angles),
            rotated: address(attend.rotated),
            rank: shape.rank as u32,
            rotary: shape.rotary as u32,
            neighbours: (attend.pairing == Pairing::Neighbours).into(),
            padding: 0,
        };
        let values = stored.padded_dim().next_multiple_of(32) + shape.heads * shape.rotary;
        let grid = [attend.rows, values.div_ceil(THREADS as usize), 1];
        self.launch(["latent", "latent_cache"], grid, THREADS, arguments);
        self.attend_list(&attend.as_sparse(), Some(attend.rotated));
    }

    pub fn attend_delta(&mut self, attend: &AttendDelta) {
        let (shape, rows) = (attend.shape, attend.rows);
        // The parts of the scratch. What is loaded in fours comes first, and so stays aligned.
        let [q_width, k_width, v_width] = shape.widths();
        let after = |start: Address, width: usize| start + (4 * rows * width) as u64;
        let q = address(attend.scratch);
        let k = after(q, q_width);
        let fades = after(k, k_width);
        let v = after(fades, shape.heads * shape.decays());
        let strengths = after(v, v_width);
        let arguments = DeltaArgs {
            inputs: attend.inputs.map(address),
            convolutions: attend.convolutions.map(address),
            decay: address(attend.decay),
            decay_bias: address(attend.decay_bias),
            rates: address(attend.rates),
            beta: address(attend.beta),
            norm: address(attend.norm.0),
            gate: address(attend.gate),
            biases: optional(attend.biases),
            skips: optional(attend.skips),
            runs: address(attend.run_table),
            states: address(attend.states),
            convolved: [q, k, v],
            fades,
            strengths,
            out: address(attend.out),
            slot_floats: shape.state_bytes() as u64 / 4,
            run_count: attend.runs as u32,
            heads: shape.heads as u32,
            key_heads: shape.key_heads as u32,
            key_dim: shape.key_dim as u32,
            value_dim: shape.value_dim as u32,
            decays: shape.decays() as u32,
            tiled: shape.tiled.into(),
            silu_gate: shape.silu_gate.into(),
            has_floor: shape.decay_floor.is_some().into(),
            decay_floor: shape.decay_floor.unwrap_or_default(),
            eps: attend.norm.1,
            is_mamba: shape.is_mamba.into(),
        };
        let (scans, finish, finish_blocks) = if shape.is_mamba {
            (["delta_scan_mamba_128", "delta_scan_mamba_256"], "delta_finish_mamba", shape.key_heads)
        } else {
            (["delta_scan_128", "delta_scan_256"], "delta_finish", shape.heads.div_ceil(WARPS))
        };
        let scan = scans[usize::from(shape.key_dim > 128)];
        for (name, grid) in [
            ("delta_prepare", [rows, (2 * (shape.key_heads + shape.heads)).div_ceil(WARPS), 1]),
            (scan, [shape.value_dim.div_ceil(16), shape.heads, attend.runs]),
            (finish, [rows, finish_blocks, 1]),
        ] {
            self.launch(["delta", name], grid, THREADS, arguments);
        }
    }
}
