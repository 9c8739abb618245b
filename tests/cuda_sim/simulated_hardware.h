// The CUDA intrinsics of `hardware.cuh`, in plain C++. Those that involve other threads call the simulated driver.
//
// It includes nothing, so that a module compiles quickly.
#pragma once

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace simulator {

// These four mirror `src/driver/abi.rs`.
enum class Stop : u32 { Exit, SyncBlock, Shuffle, MmaS8, MmaF16, MmaBf16, LoadMatrices };

struct Lane {
    u32 thread, block[3], blocks_x, block_threads, shared_bytes;
    u32 operands[3], results[4];
    struct Copies* copies;
};

struct DriverServices {
    Lane* (*lane)();
    void (*stop)(Lane*, Stop);
    void (*fault)(const char* what, const char* file, u32 line);
    u16 (*float_to_half)(float);
    const float* halves;
};

struct KernelEntry {
    void (*run)(const void*);
    u32 max_threads, argument_bytes;
};

static const DriverServices* host;

// Calls can be merged, since the answer never changes while a thread runs.
__attribute__((const, noinline)) static Lane* lane() { return host->lane(); }

template <typename T> static inline void mma(Stop stop, T (&sums)[4], u32 a0, u32 a1, u32 b) {
    Lane* self = lane();
    self->operands[0] = a0, self->operands[1] = a1, self->operands[2] = b;
    __builtin_memcpy(self->results, sums, sizeof sums);
    host->stop(self, stop);
    __builtin_memcpy(sums, self->results, sizeof sums);
}

// A thread's asynchronous copies that are under way, oldest first. A copy may land at any moment until its wait.
// So its destination is spoiled when it starts, and gets its bytes only at the wait.
struct Copies {
    struct Copy {
        void* to;
        const void* from;
        u32 bytes, group;
    } pending[128];
    u32 count = 0, committed = 0;
};

template <typename Args> static void run_thread(void (*kernel)(const Args&), const void* args) {
    Copies copies;
    lane()->copies = &copies;
    kernel(*static_cast<const Args*>(args));
    if (copies.count > 0) host->fault("a copy that is never waited for", __FILE__, __LINE__);
}

static inline void need_sm_80() {
    if (ARCHITECTURE < 80) host->fault("an instruction that needs sm_80", __FILE__, __LINE__);
}

// How the compiler's checks say where they failed.
struct Location {
    const char* file;
    u32 line;
};

}  // namespace simulator

EXPORT void connect_host(const simulator::DriverServices* host) { simulator::host = host; }

// Shared memory is all the thread-local storage that a module has. This is an address within it.
EXPORT char* shared_memory() {
    static thread_local char anchor;
    return &anchor;
}

extern "C" void __ubsan_handle_type_mismatch_v1_abort(void* at, void*) {
    auto place = static_cast<simulator::Location*>(at);
    simulator::host->fault("a misaligned access", place->file, place->line);
    __builtin_unreachable();
}

extern "C" void __ubsan_handle_out_of_bounds_abort(void* at, void*) {
    auto place = static_cast<simulator::Location*>(at);
    simulator::host->fault("an index outside its array", place->file, place->line);
    __builtin_unreachable();
}

#define NAMED_KERNEL(name, threads, blocks, Args, ahead)                                             \
    static void run_##name(const Args& args);                                                        \
    static void start_##name(const Args& args) { ahead(args), run_##name(args); }                    \
    EXPORT const simulator::KernelEntry entry_##name = {                                                   \
        [](const void* args) { simulator::run_thread(start_##name, args); }, threads, sizeof(Args)}; \
    static void run_##name(const Args& args)
#define DEVICE inline
#define SHARED static thread_local
#define UNROLL
#define NO_UNROLL

DEVICE u32 thread_index() { return simulator::lane()->thread; }
DEVICE u32 block_threads() { return simulator::lane()->block_threads; }
DEVICE u32 block_x() { return simulator::lane()->block[0]; }
DEVICE u32 block_y() { return simulator::lane()->block[1]; }
DEVICE u32 block_z() { return simulator::lane()->block[2]; }
DEVICE u32 blocks_x() { return simulator::lane()->blocks_x; }

DEVICE void sync_block() { simulator::host->stop(simulator::lane(), simulator::Stop::SyncBlock); }

template <typename T> DEVICE T shuffle(T value, u32 lane) {
    simulator::Lane* self = simulator::lane();
    self->operands[0] = __builtin_bit_cast(u32, value), self->operands[1] = lane;
    simulator::host->stop(self, simulator::Stop::Shuffle);
    return __builtin_bit_cast(T, self->results[0]);
}

template <typename T> DEVICE T shuffle_xor(T value, u32 mask) { return shuffle(value, thread_index() ^ mask); }
DEVICE u32 atomic_add(u32* place, u32 amount) { return __atomic_fetch_add(place, amount, __ATOMIC_RELAXED); }

// It reads, so that an address outside every allocation is noticed.
DEVICE void prefetch(const void* address) { *(const volatile u8*)address; }

template <typename T> DEVICE T& dynamic_shared() {
    static thread_local T memory;
    const bool fits = sizeof(T) <= simulator::lane()->shared_bytes;
    if (!fits) simulator::host->fault("more shared memory than the launch asked for", __FILE__, __LINE__);
    return memory;
}

constexpr bool HAS_ASYNC_COPIES = ARCHITECTURE >= 80;

template <u32 BYTES> DEVICE void copy_async(void* to, const void* from) {
    static_assert(BYTES == 4 || BYTES == 8 || BYTES == 16);
    simulator::need_sm_80();
    if (((u64)to | (u64)from) % BYTES) simulator::host->fault("a misaligned copy", __FILE__, __LINE__);
    simulator::Copies& copies = *simulator::lane()->copies;
    copies.pending[copies.count++] = {to, from, BYTES, copies.committed};
    __builtin_memset(to, 0xff, BYTES);
}

DEVICE void commit_copies() {
    simulator::need_sm_80();
    simulator::lane()->copies->committed++;
}

template <u32 LATEST> DEVICE void wait_for_copies() {
    simulator::need_sm_80();
    simulator::Copies& copies = *simulator::lane()->copies;
    u32 kept = 0;
    for (u32 i = 0; i < copies.count; i++) {
        const simulator::Copies::Copy copy = copies.pending[i];
        if (copy.group + LATEST < copies.committed) __builtin_memcpy(copy.to, copy.from, copy.bytes);
        else copies.pending[kept++] = copy;
    }
    copies.count = kept;
}

DEVICE Quad<u32> load_matrices(const Quad<u32>* own) {
    simulator::Lane* self = simulator::lane();
    Quad<u32> words = *own;
    __builtin_memcpy(self->results, words.at, sizeof words);
    simulator::host->stop(self, simulator::Stop::LoadMatrices);
    __builtin_memcpy(words.at, self->results, sizeof words);
    return words;
}

DEVICE u32 count_bits(u32 word) {
    u32 count = 0;
    for (; word; word &= word - 1) count++;
    return count;
}

DEVICE float as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
DEVICE u32 as_bits(float value) { return __builtin_bit_cast(u32, value); }

DEVICE int round_to_int(float value) {
    if (value != value) return 0;
    if (value >= 0x1p31f) return 0x7fffffff;
    return value <= -0x1p31f ? -0x7fffffff - 1 : (int)__builtin_rintf(value);
}

DEVICE float multiply_add(float a, float b, float c) { return (double)a * b + c; }
DEVICE float log_one_plus(float value) { return __builtin_log1pf(value); }
DEVICE float exponential(float value) { return __builtin_expf(value); }
DEVICE float inverse_sqrt(float value) { return 1.0f / __builtin_sqrtf(value); }
DEVICE float larger(float a, float b) { return a > b || b != b ? a : b; }
DEVICE float smaller(float a, float b) { return a < b || b != b ? a : b; }
DEVICE float magnitude(float value) { return __builtin_fabsf(value); }
DEVICE float half_to_float(u16 bits) { return simulator::host->halves[bits]; }
DEVICE u16 float_to_half(float value) { return simulator::host->float_to_half(value); }

DEVICE int dp4a(u32 a, u32 b, int sum) {
    for (u32 shift = 0; shift < 32; shift += 8) sum += (signed char)(a >> shift) * (signed char)(b >> shift);
    return sum;
}

DEVICE u32 pick_bytes(u32 low, u32 high, u32 picks) {
    u64 both = (u64)high << 32 | low;
    u32 picked = 0;
    for (u32 i = 0; i < 4; i++) picked |= (u32)(u8)(both >> 8 * (picks >> 4 * i & 7)) << 8 * i;
    return picked;
}

// The architecture is that of the PTX which the product chose.
constexpr bool HAS_BF16_MMA = ARCHITECTURE >= 80;

DEVICE void mma_s8(int (&sums)[4], u32 a0, u32 a1, u32 b) { simulator::mma(simulator::Stop::MmaS8, sums, a0, a1, b); }

DEVICE void mma_f16(float (&sums)[4], u32 a0, u32 a1, u32 b) {
    simulator::mma(simulator::Stop::MmaF16, sums, a0, a1, b);
}

DEVICE u32 pack_bfloats(float low, float high) {
    const auto narrow = [](u32 bits) { return (bits + 0x7fff + (bits >> 16 & 1)) >> 16; };
    return narrow(as_bits(low)) | narrow(as_bits(high)) << 16;
}

DEVICE void mma_bf16(float (&sums)[4], u32 a0, u32 a1, u32 b) {
    simulator::need_sm_80();
    simulator::mma(simulator::Stop::MmaBf16, sums, a0, a1, b);
}
