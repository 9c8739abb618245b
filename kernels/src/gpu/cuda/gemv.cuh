// GEMV: the product for a few input rows, which is memory-bound. An *item* is a row of the result.
//
// A team of one, two or four warps takes four rows of weights and up to eight items, so that each activation
// loaded serves four weights, each weight serves every item, and narrow matrices still fill the device.
#pragma once
#include "product.cuh"

constexpr u32 GEMV_THREADS = 128, TEAM_ROWS = 4, FEW_ITEMS = 8;

template <typename F> DEVICE float dot_group(const Unpacked& w, const Quantized& x) {
    int halves[2] = {};
    UNROLL for (u32 i = 0; i < 8; i++)
        halves[F::HALVES ? i / 4 : 0] = dp4a(w.q[i], x.q[i], halves[F::HALVES ? i / 4 : 0]);
    if constexpr (F::HALVES && !F::HAS_MIN) {
        return x.scale * (w.scale[0] * halves[0] + w.scale[1] * halves[1]);
    } else if constexpr (F::HALVES) {
        return x.scale * (w.scale[0] * halves[0] + w.scale[1] * halves[1]) - w.min[0] * x.sum[0] - w.min[1] * x.sum[1];
    } else {
        return x.scale * w.scale[0] * halves[0] - (F::HAS_MIN ? w.min[0] * x.total : 0.0f);
    }
}

// Adds this thread's share of each row's dot product with the first `count` input rows to `sums`.
template <typename F, bool WHOLE, u32 ITEMS>
DEVICE void dot_rows(const MultiplyArgs& args, const Row (&rows)[TEAM_ROWS], const u32 (&input_rows)[ITEMS], u32 count,
                     u32 member, u32 members, float (&sums)[ITEMS][TEAM_ROWS]) {
    const u32 columns = args.columns;
    if constexpr (F::INTEGER) {
        NO_UNROLL for (u32 group = member; group < columns / GROUP; group += members) {
            Unpacked w[TEAM_ROWS];
            UNROLL for (u32 r = 0; r < TEAM_ROWS; r++) w[r] = unpack_group<F>(rows[r].bytes, group, args.codebook);
            UNROLL for (u32 item = 0; item < ITEMS; item++) {
                if (item > 0 && item >= count) break;
                const Quantized x = args.quantized[input_rows[item] * (columns / GROUP) + group];
                UNROLL for (u32 r = 0; r < TEAM_ROWS; r++) sums[item][r] += dot_group<F>(w[r], x);
            }
        }
    } else {
        // Several items leave no registers to load ahead.
        constexpr u32 COUNT = FloatWeights<F>::COUNT, AHEAD = ITEMS > 1 ? 1 : 32 / sizeof(FloatWeights<F>::words);
        NO_UNROLL for (u32 column = member * COUNT; column < columns; column += AHEAD * members * COUNT) {
            FloatWeights<F> w[AHEAD][TEAM_ROWS];
            UNROLL for (u32 step = 0; step < AHEAD; step++) {
                const u32 at = column + step * members * COUNT;
                UNROLL for (u32 r = 0; r < TEAM_ROWS; r++)
                    w[step][r] = FloatWeights<F>::template load<WHOLE>(rows[r], at, columns);
            }
            UNROLL for (u32 item = 0; item < ITEMS; item++) {
                if (item > 0 && item >= count) break;
                const float* input = args.input + (u64)input_rows[item] * columns;
                UNROLL for (u32 step = 0; step < AHEAD; step++)
                    UNROLL for (u32 i = 0; i < COUNT; i += 4) {
                        const Quad<float> x = load_four<WHOLE>(input, column + step * members * COUNT + i, columns);
                        UNROLL for (u32 r = 0; r < TEAM_ROWS; r++) {
                            UNROLL for (u32 j = 0; j < 4; j++) sums[item][r] += w[step][r].at(i + j) * x.at[j];
                        }
                    }
            }
        }
    }
}

// Lane `8 * r` gets the warp's sum of `sums[r]`. Halving the values held at each step saves most shuffles.
DEVICE float sum_rows(const float (&sums)[TEAM_ROWS], u32 lane) {
    const bool upper = lane & 16, odd = lane & 8;
    const float first = (upper ? sums[2] : sums[0]) + shuffle_xor(upper ? sums[0] : sums[2], 16);
    const float second = (upper ? sums[3] : sums[1]) + shuffle_xor(upper ? sums[1] : sums[3], 16);
    return lanes_sum<8>((odd ? second : first) + shuffle_xor(odd ? first : second, 8));
}

// This thread's team, and its place in it.
struct Team {
    // The two differ if they are paired. Then the team has two rows of each.
    const Product &product, &second;
    u32 members, member, outputs, first_output;

    static DEVICE Team of(const MultiplyArgs& args) {
        u32 tile = block_y() + block_z() * 32768;
        const Product& product = find_product(args, tile);
        const u32 members = WARP << args.team_shift, outputs = args.paired ? TEAM_ROWS / 2 : TEAM_ROWS;
        const u32 team = (tile * (GEMV_THREADS / WARP) + thread_index() / WARP) >> args.team_shift;
        const Product& second = args.paired ? args.products[1] : product;
        return {product, second, members, thread_index() & (members - 1), outputs, team * outputs};
    }

    // Rows past the end repeat the last.
    DEVICE Row row(u32 slot, u32 r) const {
        const u32 index = least(first_output + (r & (outputs - 1)), product.matrix.rows - 1);
        return (r < TEAM_ROWS / 2 ? product : second).matrix.row(slot, index);
    }
};

// No kernel writes weights, so a block that was launched early can keep memory busy while the small kernels before it
// run. An expert's slot is not known until they have ended.
template <typename F> DEVICE void prefetch_weights(const MultiplyArgs& args) {
    // 40 KiB for a block: the resident blocks of the largest card then fill about half of its second cache.
    constexpr u32 LINE_BYTES = 128, WARP_LINES = 20;
    if (!F::INTEGER || args.choices) return;
    const Team team = Team::of(args);
    const u32 offset = team.member * LINE_BYTES;
    if (team.member >= WARP_LINES << args.team_shift || offset >= team.product.matrix.row_bytes) return;
    UNROLL for (u32 r = 0; r < TEAM_ROWS; r++) prefetch(team.row(0, r).bytes + offset);
}

// The matrix that an item meets. One that is not routed counts as expert 0.
struct ChosenExpert {
    u32 expert, slot;

    static DEVICE ChosenExpert by(const MultiplyArgs& args, u32 item) {
        if (!args.choices) return {};
        const u32 expert = args.choices[item].expert;
        return {expert, expert == ELSEWHERE ? ABSENT : args.slots[expert]};
    }
};

// Makes the team's results for `count` items, which all meet one matrix.
template <typename F, u32 ITEMS>
DEVICE void multiply_items(const MultiplyArgs& args, ChosenExpert chosen, const u32* items, u32 count) {
    SHARED float partial[ITEMS][GEMV_THREADS / WARP][TEAM_ROWS];
    const Team team = Team::of(args);
    const u32 warp = thread_index() / WARP, lane = thread_index() % WARP;
    Row rows[TEAM_ROWS];
    UNROLL for (u32 r = 0; r < TEAM_ROWS; r++) rows[r] = team.row(chosen.slot, r);
    u32 input_rows[ITEMS];
    UNROLL for (u32 i = 0; i < ITEMS; i++) input_rows[i] = items[least(i, count - 1)];
    if (args.items_per_input > 1) {
        UNROLL for (u32 i = 0; i < ITEMS; i++) input_rows[i] /= args.items_per_input;
    }
    float sums[ITEMS][TEAM_ROWS] = {};
    const bool is_whole = F::INTEGER || args.columns % 8 == 0;
    if (is_whole) dot_rows<F, true>(args, rows, input_rows, count, team.member, team.members, sums);
    else dot_rows<F, false>(args, rows, input_rows, count, team.member, team.members, sums);
    UNROLL for (u32 i = 0; i < ITEMS; i++) {
        if (i >= count) break;
        const float sum = sum_rows(sums[i], lane);
        if (lane % 8 == 0) partial[i][warp][lane / 8] = sum;
    }
    sync_block();

    // A member of the team's first warp for each result.
    const u32 i = team.member / TEAM_ROWS, r = team.member % TEAM_ROWS, row = team.first_output + r;
    const Product &product = team.product, &second = team.second;
    if (i >= count || r >= team.outputs || row >= product.matrix.rows) return;
    const Epilogue finish = Epilogue::of<F>(product, chosen.expert, chosen.slot, row);
    const Epilogue up = Epilogue::of<F>(second, chosen.expert, chosen.slot, row);
    const u32 own = ITEMS > 1 ? i : 0;
    float total = 0, gated = 0;
    NO_UNROLL for (u32 other = warp; other < warp + (1 << args.team_shift); other++) {
        total += partial[own][other][r];
        gated += partial[own][other][r | 2];
    }
    float& out = product.out[(u64)items[own] * product.width + row];
    if (second.gated) out = second.activation(args.paired ? finish(total) : out, up(args.paired ? gated : total));
    else out = finish(total);
}

// For one row of the batch. The grid's first axis counts items.
template <typename F> DEVICE void gemv(const MultiplyArgs& args) {
    const u32 item = block_x();
    const ChosenExpert chosen = ChosenExpert::by(args, item);
    if (chosen.slot != ABSENT) multiply_items<F, 1>(args, chosen, &item, 1);
}

// For several rows. The grid's first axis counts eights of items, or for experts single choices. The block of an
// expert's first choice, within a window of as many choices as it has threads, takes all of that expert's there.
template <typename F> DEVICE void gemv_few(const MultiplyArgs& args) {
    SHARED u32 items[GEMV_THREADS], count;
    SHARED bool is_first;
    const u32 thread = thread_index(), own = args.choices ? block_x() : block_x() * FEW_ITEMS;
    const ChosenExpert chosen = ChosenExpert::by(args, own);
    if (chosen.slot == ABSENT) return;
    if (thread == 0) {
        count = args.choices ? 0 : least(FEW_ITEMS, args.items - own);
        is_first = true;
    }
    items[thread] = own + thread;
    sync_block();
    if (args.choices) {
        const u32 other = own - own % GEMV_THREADS + thread;
        if (other < args.items && args.choices[other].expert == chosen.expert) {
            items[atomic_add(&count, 1)] = other;
            if (other < own) is_first = false;
        }
        sync_block();
        if (!is_first) return;
    }
    NO_UNROLL for (u32 first = 0; first < count; first += FEW_ITEMS) {
        if (first > 0) sync_block();
        multiply_items<F, FEW_ITEMS>(args, chosen, items + first, least(FEW_ITEMS, count - first));
    }
}
