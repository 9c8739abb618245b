// The router of a mixture of experts: its top-k, the division of its choices between devices, and their sort by expert.
#pragma once
#include "basics.cuh"

constexpr u32 MAX_EXPERTS = 1024, MAX_GROUPS = 64, ROUTING_THREADS = 256;
constexpr float LEAST_SUM = 1.0e-20f;

struct ClaimArgs {
    Choice* choices;
    const u32* slots;
    Choice *taken, *left;
    u32 count, padding;
};

DEVICE void store_claimed(const ClaimArgs& args, u32 index, Choice choice, bool present) {
    args.taken[index] = {present ? choice.expert : ELSEWHERE, choice.weight};
    args.left[index] = {present ? ELSEWHERE : choice.expert, choice.weight};
}

KERNEL(claim, ROUTING_THREADS, ClaimArgs) {
    const u32 index = block_x() * ROUTING_THREADS + thread_index();
    if (index >= args.count) return;
    const Choice choice = args.choices[index];
    store_claimed(args, index, choice, choice.expert != ELSEWHERE && args.slots[choice.expert] != ABSENT);
}

enum Scoring : u32 { SOFTMAX, SIGMOID, SQRT_SOFTPLUS };

struct RouteArgs {
    const float *logits, *named, *selection_bias, *expert_scales;
    // The choices go here. If there are slots, they are claimed too.
    ClaimArgs claim;
    // Null unless some experts return their input, which is `width` wide.
    const float* identity_input;
    float* identity_out;
    u32 width, experts, stored_experts, used, normalize, scoring;
    // There may be no groups.
    u32 groups, groups_used, ranked_by;
    float scale;
};

// Below `LOWEST`, and so below every expert that may be chosen.
constexpr float EXCLUDED = -3.4e38f;

// How many of `count` keys beat number `own`. Those after them, up to a multiple of four, must be `EXCLUDED`.
DEVICE u32 place_of(const Quad<float>* keys, u32 count, u32 own) {
    const float key = keys[own / 4].at[own % 4];
    u32 place = 0;
    for (u32 other = 0; other < count; other += 4) {
        const Quad<float> four = keys[other / 4];
        UNROLL for (u32 i = 0; i < 4; i++) place += other + i < own ? four.at[i] >= key : four.at[i] > key;
    }
    return place;
}

DEVICE void exclude_worse_groups(const RouteArgs& args, float* keys) {
    SHARED Quad<float> ranks[MAX_GROUPS / 4];
    SHARED bool excluded[MAX_GROUPS];
    const u32 group = thread_index(), size = args.experts / args.groups;
    float best = LOWEST, second = LOWEST;
    NO_UNROLL for (u32 i = 0; i < size && group < args.groups; i++) {
        second = larger(second, smaller(best, keys[group * size + i]));
        best = larger(best, keys[group * size + i]);
    }
    const float rank = larger(best + (args.ranked_by == 2 ? second : 0.0f), LOWEST);
    if (group < MAX_GROUPS) ranks[group / 4].at[group % 4] = group < args.groups ? rank : EXCLUDED;
    sync_block();
    if (group < args.groups) excluded[group] = place_of(ranks, args.groups, group) >= args.groups_used;
    sync_block();
    NO_UNROLL for (u32 expert = thread_index(); expert < args.experts; expert += ROUTING_THREADS) {
        if (excluded[expert / size]) keys[expert] = EXCLUDED;
    }
    sync_block();
}

// Before any division by the sum of a softmax.
DEVICE float score_of(u32 scoring, float logit, float peak) {
    if (scoring == SOFTMAX) return exponential(logit - peak);
    if (scoring == SIGMOID) return sigmoid(logit);
    // The floor keeps the inverse root finite.
    const float square = at_least(softplus(logit), 1.0e-37f);
    return square * inverse_sqrt(square);
}

// The earlier a row names an expert, the higher its key.
DEVICE float key_by_name(const RouteArgs& args, u32 row, u32 expert) {
    u32 key = 0;
    NO_UNROLL for (u32 place = 0; place < args.used; place++)
        if (args.named[(u64)row * args.used + place] == (float)expert) key = most(key, args.used - place);
    return key;
}

// A block per row. Each expert counts those that beat it, which takes no round per choice.
KERNEL(route, ROUTING_THREADS, RouteArgs) {
    constexpr u32 HELD = MAX_EXPERTS / ROUTING_THREADS;
    SHARED Quad<float> keys[MAX_EXPERTS / 4];
    SHARED float scratch[4][ROUTING_THREADS / WARP];
    const u32 row = block_x();
    float logits[HELD], scores[HELD], biases[HELD], peak = LOWEST, sum = 0;
    bool present[HELD];
    UNROLL for (u32 i = 0; i < HELD; i++) {
        const u32 expert = thread_index() + i * ROUTING_THREADS;
        const bool real = expert < args.experts;
        logits[i] = real ? at_least(args.logits[(u64)row * args.experts + expert], LOWEST) : EXCLUDED;
        biases[i] = real && args.selection_bias ? args.selection_bias[expert] : 0.0f;
        present[i] = expert < args.stored_experts && args.claim.slots && args.claim.slots[expert] != ABSENT;
    }
    UNROLL for (u32 i = 0; i < HELD; i++) peak = larger(peak, logits[i]);
    peak = block_max<ROUTING_THREADS>(peak, scratch[0]);
    UNROLL for (u32 i = 0; i < HELD; i++) sum += scores[i] = score_of(args.scoring, logits[i], peak);
    const float share = args.scoring == SOFTMAX ? 1.0f / block_sum<ROUTING_THREADS>(sum, scratch[1]) : 1.0f;
    UNROLL for (u32 i = 0; i < HELD; i++) {
        const u32 expert = thread_index() + i * ROUTING_THREADS;
        scores[i] *= share;
        // Logits tell experts apart even where their scores round alike.
        float key = args.selection_bias || args.groups ? scores[i] + biases[i] : logits[i];
        if (args.named) key = key_by_name(args, row, expert);
        keys[expert / 4].at[expert % 4] = expert < args.experts ? larger(key, LOWEST) : EXCLUDED;
    }
    sync_block();
    if (args.groups) exclude_worse_groups(args, (float*)keys);

    u32 places[HELD];
    float chosen = 0, returned = 0;
    UNROLL for (u32 i = 0; i < HELD; i++) {
        const u32 expert = thread_index() + i * ROUTING_THREADS;
        places[i] = expert < args.experts ? place_of(keys, args.experts, expert) : args.used;
        if (places[i] < args.used) chosen += scores[i], returned += expert < args.stored_experts ? 0.0f : scores[i];
    }
    const float factor =
        args.normalize ? args.scale / (block_sum<ROUTING_THREADS>(chosen, scratch[2]) + LEAST_SUM) : args.scale;
    UNROLL for (u32 i = 0; i < HELD; i++) {
        if (places[i] >= args.used) continue;
        const u32 expert = thread_index() + i * ROUTING_THREADS, index = row * args.used + places[i];
        Choice choice = {expert < args.stored_experts ? expert : ELSEWHERE, scores[i] * factor};
        if (args.expert_scales && choice.expert != ELSEWHERE) choice.weight *= args.expert_scales[expert];
        args.claim.choices[index] = choice;
        if (args.claim.slots) store_claimed(args.claim, index, choice, present[i]);
    }
    if (!args.identity_out) return;
    returned = factor * block_sum<ROUTING_THREADS>(returned, scratch[3]);
    const u64 start = (u64)row * args.width;
    NO_UNROLL for (u32 column = 4 * thread_index(); column < args.width; column += 4 * ROUTING_THREADS) {
        Quad<float> four = load_four<false>(args.identity_input + start, column, args.width);
        UNROLL for (u32 i = 0; i < 4; i++) four.at[i] *= returned;
        store_four(args.identity_out + start, column, args.width, four);
    }
}

struct GroupArgs {
    const Choice* choices;
    u32* groups;
    u32 count, experts;
};

// A counting sort, in one block.
KERNEL(group, ROUTING_THREADS, GroupArgs) {
    SHARED u32 counts[MAX_EXPERTS], cursors[MAX_EXPERTS + 1];
    for (u32 expert = thread_index(); expert < args.experts; expert += ROUTING_THREADS) counts[expert] = 0;
    sync_block();
    for (u32 index = thread_index(); index < args.count; index += ROUTING_THREADS) {
        if (args.choices[index].expert != ELSEWHERE) atomic_add(&counts[args.choices[index].expert], 1);
    }
    sync_block();
    for (u32 expert = thread_index(); expert <= args.experts; expert += ROUTING_THREADS) {
        u32 start = 0;
        for (u32 earlier = 0; earlier < expert; earlier++) start += counts[earlier];
        args.groups[expert] = cursors[expert] = start;
    }
    sync_block();
    for (u32 index = thread_index(); index < args.count; index += ROUTING_THREADS) {
        const u32 expert = args.choices[index].expert;
        if (expert != ELSEWHERE) args.groups[args.experts + 1 + atomic_add(&cursors[expert], 1)] = index;
    }
}
