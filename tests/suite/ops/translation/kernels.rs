//! Kernels that between them reach every shader, with every weight format and every option that changes its source.
//!
//! They are never run, so their slices only need to tell weights from values.

use offload_kernels::{
    Activation, Attention, Compressed, Compression, Delta, DilatedConvolution, Format, HyperConnection, Indexer,
    KvFormat, Latent, MAX_STREAMS, Pairing, Phase, PositionScale, Routing, Sparse, SparseValues, Visible,
    gpu::{self, Buffer, Function, Kernel, Matrix, Slice, StreamStep},
};

const WEIGHTS: Slice = Slice { buffer: Buffer(0), offset: 0, bytes: 1 << 28 };
const VALUES: Slice = Slice { buffer: Buffer(1), ..WEIGHTS };
const ROWS: usize = 2;
const PHASES: [Phase; 2] = [Phase::Decode, Phase::Prefill];

pub fn all() -> Vec<Kernel> {
    let mut kernels = Vec::from_iter(matrices().into_iter().flat_map(readers_of));
    kernels.extend(norms_and_quantization());
    kernels.extend(row_copies());
    kernels.extend(elementwise());
    // The options are independent of each other, so they are all given or all left out.
    for has_options in [false, true] {
        kernels.extend(routing(has_options));
        kernels.extend(streams(has_options));
        kernels.extend([compressor(has_options), recurrence(has_options)]);
        for format in KvFormat::ALL {
            kernels.extend(attention(format, has_options));
            kernels.extend(sparse_attention(format, has_options));
        }
    }
    kernels.extend(KvFormat::ALL.map(latent_attention));
    kernels.extend(ngrams());
    kernels
}

/// One of each format. Float formats also get rows that are not whole vectors, and two formats get side scales.
fn matrices() -> Vec<Matrix> {
    let matrix =
        |format| Matrix { data: WEIGHTS, format, rows: 256, columns: 1024, scale_tile: None, is_scattered: false };
    let mut matrices = Vec::new();
    for &format in Format::ALL {
        matrices.push(matrix(format));
        if !format.is_integer() {
            matrices.push(Matrix { columns: 1023, ..matrix(format) });
        }
    }
    matrices.push(Matrix { scale_tile: Some([128, 128]), ..matrix(Format::F8_E4M3) });
    matrices.push(Matrix { scale_tile: Some([256, 1024]), ..matrix(Format::NVFP4) });
    matrices
}

/// The embedding lookup, GEMV for one row and for several, and GEMM.
fn readers_of(matrix: Matrix) -> [Kernel; 4] {
    let codebooks = Some(WEIGHTS);
    let multiply = |phase, rows| {
        let products = vec![gpu::Product::plain(matrix, VALUES)];
        let quantized = Some(VALUES);
        Kernel::Multiply(gpu::Multiply { phase, rows, input: VALUES, quantized, products, codebooks, routed: None })
    };
    let embed =
        gpu::Embed { table: matrix, codebooks, first_token: 0, scale: 1.0, row_table: VALUES, rows: ROWS, out: VALUES };
    [Kernel::Embed(embed), multiply(Phase::Decode, 1), multiply(Phase::Decode, ROWS), multiply(Phase::Prefill, ROWS)]
}

fn norms_and_quantization() -> Vec<Kernel> {
    let (input, rows, width, quantized) = (VALUES, ROWS, 4096, VALUES);
    let prepare = |width, has_options: bool, quantized| {
        let sum =
            Some(gpu::ResidualAdd { addend: VALUES, second: has_options.then_some(VALUES), scale: 1.0, out: VALUES });
        let norm = Some(gpu::Normalize { weight: has_options.then_some(WEIGHTS), sets: 1, eps: 1e-6, out: VALUES });
        Kernel::Prepare(gpu::Prepare { input, rows, width, sum, norm, quantized })
    };
    vec![
        prepare(width, true, Some(quantized)),
        prepare(width, false, None),
        prepare(width - 1, true, None),
        Kernel::Prepare(gpu::Prepare { input, rows, width, sum: None, norm: None, quantized: Some(quantized) }),
        Kernel::QuantizeRows(gpu::QuantizeRows { input, rows, width, rotated: Some(VALUES), quantized }),
        Kernel::QuantizeChosen(gpu::QuantizeChosen {
            input,
            count: rows,
            width,
            experts: 8,
            slots: VALUES,
            groups: VALUES,
            quantized,
        }),
        Kernel::LayerNorm(gpu::LayerNorm {
            input,
            rows,
            width,
            weight: WEIGHTS,
            bias: WEIGHTS,
            eps: 1e-6,
            out: VALUES,
        }),
    ]
}

fn row_copies() -> [Kernel; 6] {
    let (input, rows, width, out) = (VALUES, ROWS, 64, VALUES);
    [
        Kernel::GatherRows(gpu::GatherRows { input, indices: VALUES, rows, width, out }),
        Kernel::SplitParts(gpu::SplitParts { input, parts: rows, widths: [width; 2], outs: [out; 2] }),
        Kernel::JoinParts(gpu::JoinParts { inputs: [input; 2], parts: rows, widths: [width; 2], out }),
        Kernel::SliceColumns(gpu::SliceColumns { input, rows, input_width: 2 * width, first: 1, width, out }),
        Kernel::Shortlist(gpu::Shortlist { logits: input, rows, width, out }),
        Kernel::CopyPage { pages: VALUES, page_bytes: 4096, from: 0, to: 1 },
    ]
}

fn elementwise() -> [Kernel; 9] {
    let functions = [
        Function::Gate { gates: VALUES, span: 1 },
        Function::SoftplusGate { gates: VALUES, span: 1 },
        Function::Activate { activation: Activation::SILU, up: VALUES },
        Function::Activate { activation: Activation::GELU, up: VALUES },
        Function::Activate { activation: Activation::RELU, up: VALUES },
        Function::Scale { factor: WEIGHTS },
        Function::ScaleByPosition { scale: PositionScale { beta: 0.1, period: 8192 }, row_table: VALUES, width: 64 },
        Function::SoftCap { cap: 30.0 },
        Function::Clamp { low: -1.0, high: 1.0 },
    ];
    functions.map(|function| Kernel::Elementwise(gpu::Elementwise { input: VALUES, count: 128, function, out: VALUES }))
}

fn routing(has_options: bool) -> [Kernel; 4] {
    let (choices, rows, experts, used) = (VALUES, ROWS, 128, 8);
    [
        Kernel::Route(gpu::Route {
            scores: VALUES,
            named: has_options.then_some(VALUES),
            selection_bias: has_options.then_some(WEIGHTS),
            expert_scales: has_options.then_some(WEIGHTS),
            rows,
            routing: Routing::softmax(experts, used, true),
            choices,
            identity: has_options.then_some(gpu::IdentityExperts { input: VALUES, width: 1024, out: VALUES }),
        }),
        Kernel::Claim(gpu::Claim { choices, count: rows * used, slots: VALUES, taken: VALUES, left: VALUES }),
        Kernel::GroupChoices(gpu::GroupChoices { choices, count: rows * used, experts, groups: VALUES }),
        Kernel::MixExperts(gpu::MixExperts { parts: VALUES, choices, rows, used, width: 64, out: VALUES }),
    ]
}

fn streams(has_options: bool) -> [Kernel; 4] {
    let count = if has_options { MAX_STREAMS } else { 2 };
    let shape = HyperConnection { streams: count, norm_eps: 1e-6, eps: 1e-6, rounds: 20 };
    let steps = [
        StreamStep::Repeat,
        StreamStep::Mean { gates: has_options.then_some(VALUES) },
        StreamStep::Connect { shape, logits: VALUES, scales: WEIGHTS, bias: WEIGHTS, mixing: Some(VALUES) },
        StreamStep::Add { update: VALUES, mixing: VALUES, has_matrix: has_options },
    ];
    steps.map(|step| {
        Kernel::MixStreams(gpu::MixStreams { input: VALUES, rows: ROWS, count, width: 64, step, out: VALUES })
    })
}

fn attention(format: KvFormat, has_options: bool) -> [Kernel; 3] {
    let head_dim = if has_options { Attention::MAX_HEAD_DIM } else { 128 };
    let shape =
        Attention { heads: 8, kv_heads: 2, head_dim, value_dim: head_dim, scale: 0.1, window: None, is_causal: true };
    let cache = gpu::KvCache { keys: VALUES, values: VALUES, format, shape };
    let (row_table, page_table, rows, queries) = (VALUES, VALUES, ROWS, VALUES);
    let (picks, sinks) = (has_options.then_some(VALUES), has_options.then_some(WEIGHTS));
    let rotate = Kernel::Rotate(gpu::Rotate {
        q: VALUES,
        new_kv: Some([VALUES; 2]),
        head_norms: [has_options.then_some((WEIGHTS, 1e-6)); 2],
        rotary: head_dim,
        angles: VALUES,
        pairing: Pairing::Halves,
        row_table,
        picks,
        page_table,
        rows,
        cache,
        queries,
    });
    let (partials, out) = (VALUES, VALUES);
    let [decode, prefill] = PHASES.map(|phase| {
        Kernel::Attend(gpu::Attend { phase, queries, row_table, picks, page_table, rows, cache, sinks, partials, out })
    });
    [rotate, decode, prefill]
}

fn latent_attention(format: KvFormat) -> Kernel {
    Kernel::AttendLatent(gpu::AttendLatent {
        phase: Phase::Decode,
        shape: Latent { heads: 16, rank: Latent::MAX_RANK, rotary: Latent::MAX_ROTARY, scale: 0.1 },
        q: VALUES,
        q_rot: VALUES,
        latent: VALUES,
        k_rot: VALUES,
        angles: VALUES,
        pairing: Pairing::Neighbours,
        row_table: VALUES,
        page_table: VALUES,
        rows: ROWS,
        cache: VALUES,
        format,
        rotated: VALUES,
        partials: VALUES,
        out: VALUES,
    })
}

fn sparse_attention(format: KvFormat, has_options: bool) -> [Kernel; 4] {
    let (row_table, rows, head_dim, out) = (VALUES, ROWS, 128, VALUES);
    let cache_of = |shape| gpu::EntryCache { pages: VALUES, page_table: VALUES, shape };
    let indexer = Indexer { heads: 32, head_dim, ratio: 4, keep: 512 };
    let keys = cache_of(indexer.kv_shape(format));
    let compressed = has_options.then_some(Compressed { ratio: indexer.ratio, keep: Some(indexer.keep) });
    let shape = Sparse {
        heads: 16,
        kv_heads: 1,
        key_dim: head_dim,
        values: if has_options { SparseValues::Latent(head_dim) } else { SparseValues::Separate },
        scale: 0.1,
        visible: Visible::Window { size: 128, compressed },
    };
    [
        Kernel::RotateHeads(gpu::RotateHeads {
            input: VALUES,
            rows,
            width: head_dim,
            head_dim,
            rotated_dims: 64..head_dim,
            angles: VALUES,
            pairing: Pairing::Neighbours,
            out,
        }),
        Kernel::StoreEntries(gpu::StoreEntries { input: VALUES, heads: 0..1, row_table, rows, cache: keys }),
        Kernel::Index(gpu::SelectGroups {
            shape: indexer,
            queries: VALUES,
            weights: has_options.then_some(VALUES),
            row_table,
            rows,
            cache: keys,
            most_groups: 4096,
            scores: VALUES,
            out,
        }),
        Kernel::AttendSparse(gpu::AttendSparse {
            phase: Phase::Decode,
            shape,
            queries: VALUES,
            row_table,
            rows,
            cache: cache_of(shape.kv_shape(format)),
            compressed: shape.compressed_shape(format).map(cache_of),
            chosen: has_options.then_some(VALUES),
            sinks: has_options.then_some(WEIGHTS),
            partials: VALUES,
            out,
        }),
    ]
}

fn compressor(is_gated: bool) -> Kernel {
    let shape = Compression { ratio: 4, width: 128, gated: is_gated, overlaps: is_gated };
    Kernel::Compress(gpu::Compress {
        shape,
        values: VALUES,
        gates: is_gated.then_some(VALUES),
        bias: is_gated.then_some(WEIGHTS),
        row_table: VALUES,
        rows: ROWS,
        cache: gpu::EntryCache { pages: VALUES, page_table: VALUES, shape: shape.kv_shape() },
        out: VALUES,
    })
}

fn recurrence(is_mamba: bool) -> Kernel {
    Kernel::AttendDelta(gpu::AttendDelta {
        shape: Delta { is_mamba, ..Delta::mamba(8, 2, 128, 64) },
        inputs: [VALUES; 3],
        convolutions: [WEIGHTS; 3],
        decay: VALUES,
        decay_bias: WEIGHTS,
        rates: WEIGHTS,
        beta: VALUES,
        norm: (WEIGHTS, 1e-6),
        biases: is_mamba.then_some(WEIGHTS),
        skips: is_mamba.then_some(WEIGHTS),
        gate: VALUES,
        rows: ROWS,
        run_table: VALUES,
        runs: 1,
        states: VALUES,
        scratch: VALUES,
        out: VALUES,
    })
}

fn ngrams() -> [Kernel; 2] {
    [
        Kernel::GateNgram(gpu::GateNgram {
            x: VALUES,
            keys: VALUES,
            value: VALUES,
            norms: [WEIGHTS; 3],
            eps: 1e-6,
            rows: ROWS,
            streams: 4,
            width: 64,
            sum: VALUES,
            normed: VALUES,
        }),
        Kernel::ConvolveDilated(gpu::ConvolveDilated {
            shape: DilatedConvolution { channels: 256, taps: 4, dilation: 3 },
            input: VALUES,
            residual: VALUES,
            weights: WEIGHTS,
            run_table: VALUES,
            runs: 1,
            states: VALUES,
            out: VALUES,
        }),
    ]
}
