// The sign flips and the Hadamard transform that rotate rows for `w4` and `w8`. A thread holds four neighbouring
// values.

// Double buffering saves a barrier in each round.
var<workgroup> exchanged: array<array<vec4f, THREADS>, 2>;

// -1 for each of four columns for which `rotation::flips` holds, and otherwise 1.
fn signs_from(column: u32) -> vec4f {
    let hash = (column + vec4u(1u, 2u, 3u, 4u)) * 0x9e3779b1u;
    return 1.0 - 2.0 * vec4f(((hash ^ (hash >> vec4u(15u))) * 0x85ebca77u) >> vec4u(31u));
}

// The orthonormal Walsh-Hadamard transform of each `args.span` values. Every thread of the block must call it.
fn transformed(given: vec4f, thread: u32) -> vec4f {
    let pairs = given.xxzz + vec4f(1.0, -1.0, 1.0, -1.0) * given.yyww;
    var own = pairs.xyxy + vec4f(1.0, 1.0, -1.0, -1.0) * pairs.zwzw;
    for (var round = 0u; (4u << round) < args.span; round++) {
        exchanged[round % 2u][thread] = own;
        workgroupBarrier();
        own = exchanged[round % 2u][thread ^ (1u << round)] + select(own, -own, (thread & (1u << round)) != 0u);
    }
    return args.normalizer * own;
}
