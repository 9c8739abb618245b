// Sorts a router's choices by expert, with a counting sort in one block.

var<workgroup> counts: array<atomic<u32>, MAX_EXPERTS>;
var<workgroup> next_places: array<atomic<u32>, MAX_EXPERTS + 1u>;

fn run(block: u32, thread: u32) {
    for (var expert = thread; expert < args.experts; expert += THREADS) {
        atomicStore(&counts[expert], 0u);
    }
    workgroupBarrier();
    for (var index = thread; index < args.count; index += THREADS) {
        if choices[index].expert != ELSEWHERE {
            atomicAdd(&counts[choices[index].expert], 1u);
        }
    }
    workgroupBarrier();
    for (var expert = thread; expert <= args.experts; expert += THREADS) {
        var start = 0u;
        for (var earlier = 0u; earlier < expert; earlier++) {
            start += atomicLoad(&counts[earlier]);
        }
        groups[expert] = start;
        atomicStore(&next_places[expert], start);
    }
    workgroupBarrier();
    for (var index = thread; index < args.count; index += THREADS) {
        if choices[index].expert != ELSEWHERE {
            groups[args.experts + 1u + atomicAdd(&next_places[choices[index].expert], 1u)] = index;
        }
    }
}
