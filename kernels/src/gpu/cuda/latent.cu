// Latent attention: all heads share one key for each position, and its first `rank` values are the value too.
//
// This fills its cache. `gathered.cu` attends to it, as to a list of every position.
#include "cache.cuh"

constexpr u32 LATENT_THREADS = 128;

struct LatentArgs {
    Cache cache;
    const float *q_rot, *latent, *k_rot, *angles;
    float* rotated;
    u32 rank, rotary, neighbours, padding;
};

// Caches a row's key, and rotates its queries. A thread takes one value, and the key has the first warps.
KERNEL(latent_cache, LATENT_THREADS, LatentArgs) {
    const Cache& cache = args.cache;
    const u32 row = block_x(), own = block_y() * LATENT_THREADS + thread_index();
    const u32 key_threads = (cache.padded_dim + WARP - 1) / WARP * WARP;
    const auto with_rope = [&](const float* head, u32 dim) {
        const RopePair pair = RopePair::of(dim, args.rotary, args.neighbours, args.angles + (u64)row * args.rotary);
        return head[dim] * pair.cosine + head[pair.partner] * pair.sine;
    };
    if (own < key_threads) {
        const RowEntry entry = cache.rows[row];
        float value = 0;
        if (own < args.rank) value = args.latent[(u64)row * args.rank + own];
        else if (own < cache.head_dim) value = with_rope(args.k_rot + (u64)row * args.rotary, own - args.rank);
        cache.store(cache.plane(entry, entry.position, 0), entry.position, own, value);
    } else if (const u32 head = (own - key_threads) / args.rotary; head < cache.heads) {
        const u64 start = ((u64)row * cache.heads + head) * args.rotary;
        const u32 dim = (own - key_threads) % args.rotary;
        args.rotated[start + dim] = with_rope(args.q_rot + start, dim);
    }
}
