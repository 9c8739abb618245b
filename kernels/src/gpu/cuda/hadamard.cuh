// The sign flips and the Hadamard transform of `rotation::rotate`. A thread holds four neighbouring values of a row.
#pragma once
#include "basics.cuh"

constexpr u32 MAX_HADAMARD = 1024;

DEVICE Quad<float> flip_signs(Quad<float> four, u32 column) {
    UNROLL for (u32 i = 0; i < 4; i++) {
        const u32 hash = (column + i + 1) * 0x9e3779b1;
        four.at[i] = as_float(as_bits(four.at[i]) ^ ((hash ^ hash >> 15) * 0x85ebca77 & 0x80000000));
    }
    return four;
}

// The Walsh-Hadamard transform of each block of a row of `width`. The thread block holds whole ones, and all of it
// calls this. `exchange` has a place for each thread.
DEVICE Quad<float> hadamard(Quad<float> four, u32 width, Quad<float>* exchange) {
    const u32 size = (width | MAX_HADAMARD) & -(width | MAX_HADAMARD), thread = thread_index();
    const float (&x)[4] = four.at, a = x[0] + x[1], b = x[0] - x[1], c = x[2] + x[3], d = x[2] - x[3];
    four = {{a + c, b + d, a - c, b - d}};
    NO_UNROLL for (u32 distance = 1; 4 * distance < size; distance *= 2) {
        Quad<float> other;
        if (distance < WARP) {
            UNROLL for (u32 i = 0; i < 4; i++) other.at[i] = shuffle_xor(four.at[i], distance);
        } else {
            exchange[thread] = four;
            sync_block();
            other = exchange[thread ^ distance];
            sync_block();
        }
        UNROLL for (u32 i = 0; i < 4; i++) four.at[i] = other.at[i] + (thread & distance ? -four.at[i] : four.at[i]);
    }
    UNROLL for (u32 i = 0; i < 4; i++) four.at[i] *= inverse_sqrt(size);
    return four;
}
