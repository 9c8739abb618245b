// GEMM with asynchronous copies, from sm_80 on, for the formats that have a scale for each group of 32 weights.
//
// A block takes 128 rows of weights and 128 items, in panels of four groups. Asynchronous copies bring the next panel
// of inputs, and the next span of weights as they are stored, while the tensor cores work on this one. So no thread
// waits for memory or holds what it loads, and a weight is unpacked once for 128 items.
#pragma once
#include "tiles.cuh"

constexpr u32 PIPELINED_ITEMS = 128;
// A span is a whole number of blocks in every format.
constexpr u32 PANEL_GROUPS = 4, SPAN_GROUPS = 8;
// What a block may have on every card from sm_80 on. The launch asks for this much.
constexpr u32 PIPELINED_SHARED_BYTES = 99 * 1024;
// Eight neighbouring threads copy a row.
constexpr u32 COPIERS = 8, COPIED_ROWS = GEMM_THREADS / COPIERS;

template <typename F> constexpr bool IS_PIPELINED = HAS_ASYNC_COPIES && F::INTEGER && !F::ROW_SCALE;

struct alignas(8) TwoFloats {
    float first, second;
};

// Four groups of 128 rows, of weights or of inputs. Eight neighbouring rows of half a group are contiguous, so
// `load_matrices` meets each bank once. The padding does the same for the copies, which go along a row.
template <u32 PLANES> struct BytePanel {
    static constexpr u32 CODE_ROWS = TILE_ROWS + 1, FACTOR_ROWS = TILE_ROWS + 4, PLANE = PANEL_GROUPS * FACTOR_ROWS;
    Quad<u32> halves[2 * PANEL_GROUPS][CODE_ROWS];
    // An input's are as in `Quantized`. A weight's are the scales of its halves and then their minimums, if those
    // differ, or else its scale and its minimum.
    alignas(16) TwoFloats factors[PLANES][PANEL_GROUPS][FACTOR_ROWS];
};

// A tile's rows in the matrix.
struct TileRows {
    const u8* start;
    u32 row_bytes, last;

    // Rows past the end repeat the last.
    DEVICE u32 offset(u32 row) const { return least(row, last) * row_bytes; }
};

// A span of each row of a tile, as it is stored. Copies must be aligned, so a row keeps its place within a word.
template <typename F> struct StoredSpans {
    static constexpr u32 BYTES = SPAN_GROUPS / F::GROUPS * F::BYTES;
    static constexpr u32 CHUNK = F::BYTES % 16 == 0 ? 16 : 4, MOST_SKEW = F::BYTES % 4 == 0 ? 0 : 3;
    // An odd number, so that the same byte of neighbouring rows lies in different banks.
    static constexpr u32 CHUNKS = (MOST_SKEW + BYTES + CHUNK - 1) / CHUNK | 1;
    alignas(16) u8 rows[TILE_ROWS][CHUNKS * CHUNK];

    DEVICE void start_copy(TileRows tile, u32 span) {
        const u32 bytes = least(BYTES, tile.row_bytes - span * BYTES), own = thread_index() % COPIERS * CHUNK;
        UNROLL for (u32 turn = 0; turn < TILE_ROWS / COPIED_ROWS; turn++) {
            const u32 row = thread_index() / COPIERS + turn * COPIED_ROWS;
            const u32 offset = tile.offset(row) + span * BYTES, skew = offset & MOST_SKEW;
            const u8* from = tile.start + (offset - skew + own);
            UNROLL for (u32 at = 0; at < CHUNKS * CHUNK; at += COPIERS * CHUNK) {
                if (at + own < skew + bytes) copy_async<CHUNK>(rows[row] + own + at, from + at);
            }
        }
    }

    DEVICE const u8* row(TileRows tile, u32 span, u32 index) const {
        return rows[index] + ((tile.offset(index) + span * BYTES) & MOST_SKEW);
    }
};

// A warp multiplies 32 rows by up to four slabs of sixteen items. The two warps of those rows take slabs in turn, so
// that all warps have work from seventeen items on.
constexpr u32 SLABS = 4, SLAB_SPACING = 32;
// By slab, eight items, sixteen rows, and then as `mma` leaves them.
typedef float SlabSums[SLABS][2][2][4];
DEVICE u32 warp_first_row() { return 32 * (thread_index() / WARP % 4); }
DEVICE u32 warp_first_item() { return 16 * (thread_index() / WARP / 4); }

template <typename F> struct Pipeline {
    // A minimum that is a whole number of steps is taken off the codes, once for all items.
    static constexpr bool HAS_MIN = F::HAS_MIN && F::ZERO == 0;
    static constexpr u32 PLANES = F::HALVES && HAS_MIN ? 2 : 1;
    typedef BytePanel<PLANES> Panel;
    static constexpr u32 ROOM = PIPELINED_SHARED_BYTES - 8 * PIPELINED_ITEMS - 3 * sizeof(Panel);
    static constexpr u32 SPAN_STAGES = ROOM >= 2 * sizeof(StoredSpans<F>) ? 2 : 1;

    Panel weights, inputs[2];
    StoredSpans<F> spans[SPAN_STAGES];

    // `starts` has the first group of each item's input.
    DEVICE void start_input_copy(const MultiplyArgs& args, const u32* starts, u32 count, u32 panel) {
        const u32 own = thread_index() % COPIERS, half = own % 2, group = panel * PANEL_GROUPS + own / 2;
        Panel& to = inputs[panel % 2];
        UNROLL for (u32 turn = 0; turn < PIPELINED_ITEMS / COPIED_ROWS; turn++) {
            const u32 item = thread_index() / COPIERS + turn * COPIED_ROWS;
            if (item >= count || group >= args.columns / GROUP) continue;
            const Quantized& from = args.quantized[starts[item] + group];
            copy_async<16>(&to.halves[own][item], from.q + 4 * half);
            if (half < PLANES) copy_async<8>(&to.factors[half][own / 2][item], &from.scale + 2 * half);
        }
    }

    // A thread takes two neighbouring groups, which often share bytes. Those past a row's end are never multiplied.
    DEVICE void unpack(const MultiplyArgs& args, TileRows tile, u32 panel) {
        const u32 row = thread_index() % TILE_ROWS, span = panel / 2;
        const u8* stored = spans[span % SPAN_STAGES].row(tile, span, row);
        Unpacked two[2];
        const u32 first = 2 * (thread_index() / TILE_ROWS % 2);
        UNROLL for (u32 i = 0; i < 2; i++)
            two[i] = unpack_group<F>(stored, PANEL_GROUPS * (panel % 2) | first | i, args.codebook);
        UNROLL for (u32 i = 0; i < 2; i++) put_weights(row, first + i, two[i]);
    }

    DEVICE void put_weights(u32 row, u32 group, const Unpacked& w) {
        UNROLL for (u32 half = 0; half < 2; half++) {
            Quad<u32> codes;
            UNROLL for (u32 i = 0; i < 4; i++) {
                const u32 word = w.q[4 * half + i];
                codes.at[i] = F::ZERO ? (word + (128 - F::ZERO) * 0x01010101) ^ 0x80808080 : word;
            }
            weights.halves[2 * group + half][row] = codes;
        }
        weights.factors[0][group][row] = {w.scale[0], F::HALVES ? w.scale[1] : w.min[0]};
        if constexpr (PLANES == 2) weights.factors[1][group][row] = {w.min[0], w.min[1]};
    }

    // `FULL` promises that every slab has items. With no branch between slabs, their instructions overlap.
    template <bool FULL> DEVICE void multiply(const Panel& panel, u32 groups, u32 count, SlabSums& sums) const {
        // The lanes name rows and halves in the order in which `mma_s8` takes its registers, so none is moved.
        const u32 lane = thread_index() % WARP, first_row = warp_first_row(), first_item = warp_first_item();
        const Quad<u32>* weight_codes = &weights.halves[lane / 16][first_row + lane % 16];
        const Quad<u32>* input_codes = &panel.halves[lane / 8 % 2][first_item + lane / 16 * 8 + lane % 8];
        const TwoFloats* weight_factors = &weights.factors[0][0][first_row + lane / 4];
        const TwoFloats* input_factors = &panel.factors[0][0][first_item + 2 * (lane % 4)];
        NO_UNROLL for (u32 group = 0; group < groups; group++) {
            Quad<u32> a[2];
            TwoFloats w[4][PLANES];
            UNROLL for (u32 m = 0; m < 2; m++) a[m] = load_matrices(weight_codes + 16 * m);
            UNROLL for (u32 r = 0; r < 4; r++)
                UNROLL for (u32 plane = 0; plane < PLANES; plane++)
                    w[r][plane] = weight_factors[plane * Panel::PLANE + 8 * r];
            UNROLL for (u32 slab = 0; slab < SLABS; slab++) {
                if (!FULL && first_item + SLAB_SPACING * slab >= count) break;
                const Quad<u32> b = load_matrices(input_codes + SLAB_SPACING * slab);
                UNROLL for (u32 n = 0; n < 2; n++) {
                    const u32 item = SLAB_SPACING * slab + 8 * n;
                    Quad<float> x[PLANES];
                    UNROLL for (u32 plane = 0; plane < PLANES; plane++)
                        x[plane] = *(const Quad<float>*)(input_factors + plane * Panel::PLANE + item);
                    UNROLL for (u32 m = 0; m < 2; m++)
                        add_product(a[m], w + 2 * m, {b.at[2 * n], b.at[2 * n + 1]}, x, sums[slab][n][m]);
                }
            }
            weight_codes += 2 * Panel::CODE_ROWS, input_codes += 2 * Panel::CODE_ROWS;
            weight_factors += Panel::FACTOR_ROWS, input_factors += Panel::FACTOR_ROWS;
        }
    }

    // One group of sixteen rows and eight items. `x` has the factors of this lane's two items.
    static DEVICE void add_product(Quad<u32> a, const TwoFloats (*w)[PLANES], TwoWords b,
                                   const Quad<float> (&x)[PLANES], float (&sums)[4]) {
        int dots[2][4];
        biased_dots<F>({a.at[0], a.at[2]}, {a.at[1], a.at[3]}, b, dots);
        UNROLL for (u32 i = 0; i < 4; i++) {
            const TwoFloats (&own)[PLANES] = w[i / 2];
            const u32 item = 2 * (i % 2);
            sums[i] += x[0].at[item] * scale_biased(own[0].first, dots[0][i]);
            if constexpr (F::HALVES) sums[i] += x[0].at[item] * scale_biased(own[0].second, dots[1][i]);
            if constexpr (PLANES == 2) {
                sums[i] = sums[i] - own[1].first * x[1].at[item] - own[1].second * x[1].at[item + 1];
            } else if constexpr (HAS_MIN) {
                sums[i] -= own[0].second * x[0].at[item + 1];
            }
        }
    }

    // Each turn commits two groups of copies, which may be empty: inputs, and then weights.
    DEVICE void run(const MultiplyArgs& args, TileRows tile, const u32* starts, u32 count, SlabSums& sums) {
        const u32 groups = args.columns / GROUP;
        spans[0].start_copy(tile, 0);
        start_input_copy(args, starts, count, 0);
        commit_copies();
        NO_UNROLL for (u32 panel = 0; panel * PANEL_GROUPS < groups; panel++) {
            // In the middle of a span, the next one may stay under way.
            if (panel % 2 == 0) wait_for_copies<0>();
            else wait_for_copies<1>();
            sync_block();
            start_input_copy(args, starts, count, panel + 1);
            commit_copies();
            unpack(args, tile, panel);
            sync_block();
            // A single stage is free only once both of its panels are unpacked.
            const u32 next_span = panel / 2 + 1;
            if (panel % 2 == 2 - SPAN_STAGES && next_span * SPAN_GROUPS < groups) {
                spans[next_span % SPAN_STAGES].start_copy(tile, next_span);
            }
            commit_copies();
            const u32 own_groups = least(PANEL_GROUPS, groups - panel * PANEL_GROUPS);
            const bool is_full = warp_first_item() + SLAB_SPACING * (SLABS - 1) < count;
            if (is_full) multiply<true>(inputs[panel % 2], own_groups, count, sums);
            else multiply<false>(inputs[panel % 2], own_groups, count, sums);
        }
    }
};

template <typename F> DEVICE void gemm_pipelined(const MultiplyArgs& args) {
    struct Shared {
        union {
            Pipeline<F> pipeline;
            TileResults<PIPELINED_ITEMS> results;
        };
        u32 items[PIPELINED_ITEMS], starts[PIPELINED_ITEMS];
    };
    static_assert(sizeof(Shared) <= PIPELINED_SHARED_BYTES);
    Shared& shared = dynamic_shared<Shared>();
    const ItemRange range = ItemRange::of(args);
    u32 tile = block_y();
    const Product& product = find_product(args, tile);
    const Matrix& matrix = product.matrix;
    const u32 thread = thread_index(), lane = thread % WARP, first_row = tile * TILE_ROWS;
    const TileRows rows = {matrix.row(range.slot, first_row).bytes, matrix.row_bytes, matrix.rows - 1 - first_row};

    const u32 stride = blocks_x() * PIPELINED_ITEMS;
    for (u32 first = range.begin + block_x() * PIPELINED_ITEMS; first < range.end; first += stride) {
        const u32 count = least(range.end - first, PIPELINED_ITEMS);
        sync_block();
        if (thread < PIPELINED_ITEMS) {
            const u32 item = range.item(args, first + thread);
            shared.items[thread] = item;
            shared.starts[thread] = item / args.items_per_input * (args.columns / GROUP);
        }
        sync_block();
        SlabSums sums = {};
        shared.pipeline.run(args, rows, shared.starts, count, sums);
        sync_block();
        UNROLL for (u32 slab = 0; slab < SLABS; slab++)
            UNROLL for (u32 n = 0; n < 2; n++)
                UNROLL for (u32 m = 0; m < 2; m++)
                    UNROLL for (u32 i = 0; i < 4; i++) {
                        const u32 item = warp_first_item() + SLAB_SPACING * slab + 8 * n + 2 * (lane % 4) + i % 2;
                        const u32 row = warp_first_row() + 16 * m + 8 * (i / 2) + lane / 4;
                        shared.results.sums[item][row] = sums[slab][n][m][i];
                    }
        sync_block();
        shared.results.template store<F>(product, range.slot, tile, shared.items, nullptr, count);
    }
}
