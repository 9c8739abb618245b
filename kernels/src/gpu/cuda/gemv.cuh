// The product for a few input rows, where memory limits the speed.
//
// A team of one, two or four warps takes four rows of weights and one input row, so that each activation
// loaded serves four weights, and narrow matrices still fill the device.
#pragma once
#include "product.cuh"

constexpr u32 GEMV_THREADS = 128, TEAM_ROWS = 4;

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

// Adds this thread's share of each row's dot product to `sums`.
template <typename F, bool WHOLE> DEVICE void dot_rows(const MultiplyArgs& args, const Row (&rows)[TEAM_ROWS],
                                                       u32 input_row, u32 member, u32 members,
                                                       float (&sums)[TEAM_ROWS]) {
    const u32 columns = args.columns;
    if constexpr (F::INTEGER) {
        const Quantized* input = args.quantized + (u64)input_row * (columns / GROUP);
        NO_UNROLL for (u32 group = member; group < columns / GROUP; group += members) {
            Unpacked w[TEAM_ROWS];
            UNROLL for (u32 r = 0; r < TEAM_ROWS; r++) w[r] = unpack_group<F>(rows[r].bytes, group, args.codebook);
            const Quantized x = input[group];
            UNROLL for (u32 r = 0; r < TEAM_ROWS; r++) sums[r] += dot_group<F>(w[r], x);
        }
    } else {
        constexpr u32 COUNT = Stored<F>::COUNT, AHEAD = 32 / sizeof(Stored<F>::words);
        const float* input = args.input + (u64)input_row * columns;
        NO_UNROLL for (u32 column = member * COUNT; column < columns; column += AHEAD * members * COUNT) {
            Stored<F> w[AHEAD][TEAM_ROWS];
            UNROLL for (u32 step = 0; step < AHEAD; step++) {
                const u32 at = column + step * members * COUNT;
                UNROLL for (u32 r = 0; r < TEAM_ROWS; r++)
                    w[step][r] = Stored<F>::template load<WHOLE>(rows[r], at, columns);
            }
            UNROLL for (u32 step = 0; step < AHEAD; step++)
                UNROLL for (u32 i = 0; i < COUNT; i += 4) {
                    const Quad<float> x = load_four<WHOLE>(input, column + step * members * COUNT + i, columns);
                    UNROLL for (u32 r = 0; r < TEAM_ROWS; r++) {
                        UNROLL for (u32 j = 0; j < 4; j++) sums[r] += w[step][r].at(i + j) * x.at[j];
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

// Blocks that read the same weights are neighbours, so that the cache serves all but the first.
template <typename F> DEVICE void gemv(const MultiplyArgs& args) {
    SHARED float partial[GEMV_THREADS / WARP][TEAM_ROWS];
    const u32 item = block_x();
    u32 tile = block_y() + block_z() * 32768;
    u32 expert = 0, slot = 0;
    if (args.choices) {
        expert = args.choices[item].expert;
        if (expert == ELSEWHERE || (slot = args.slots[expert]) == ABSENT) return;
    }
    const Product& product = find_product(args, tile);
    const Product& second = args.paired ? args.products[1] : product;
    const u32 warp = thread_index() / WARP, lane = thread_index() % WARP;
    const u32 members = WARP << args.team_shift, member = thread_index() & (members - 1);
    const u32 team = (tile * (GEMV_THREADS / WARP) + warp) >> args.team_shift;
    const u32 outputs = args.paired ? TEAM_ROWS / 2 : TEAM_ROWS, first = team * outputs;

    const u32 last = product.matrix.rows - 1;
    Row rows[TEAM_ROWS];
    UNROLL for (u32 r = 0; r < TEAM_ROWS; r++) {
        rows[r] = (r < TEAM_ROWS / 2 ? product : second).matrix.row(slot, least(first + (r & (outputs - 1)), last));
    }
    float sums[TEAM_ROWS] = {};
    const u32 input_row = args.items_per_input == 1 ? item : item / args.items_per_input;
    if (F::INTEGER || args.columns % 8 == 0) dot_rows<F, true>(args, rows, input_row, member, members, sums);
    else dot_rows<F, false>(args, rows, input_row, member, members, sums);
    const float sum = sum_rows(sums, lane);
    if (lane % 8 == 0) partial[warp][lane / 8] = sum;
    sync_block();

    const u32 row = first + member;
    if (member >= outputs || row > last) return;
    const Finish finish = Finish::of<F>(product, expert, slot, row), up = Finish::of<F>(second, expert, slot, row);
    float total = 0, gated = 0;
    NO_UNROLL for (u32 other = warp; other < warp + (1 << args.team_shift); other++) {
        total += partial[other][member];
        gated += partial[other][member | 2];
    }
    float& out = product.out[(u64)item * product.width + row];
    if (second.gated) out = second.activation(args.paired ? finish(total) : out, up(args.paired ? gated : total));
    else out = finish(total);
}
