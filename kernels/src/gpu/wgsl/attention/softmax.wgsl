// A thread's online softmax, for four queries: one in each place of a vector. `peak` is the highest score so far.

var<private> peak: vec4f;
var<private> total: vec4f;
// Unnormalised, for each value of this thread's chunk.
var<private> mixed: array<vec4f, 8>;

fn reset_softmax() {
    peak = vec4f(LOWEST);
    total = vec4f();
    mixed = array<vec4f, 8>();
}

// Rescales what has been added so far, for scores of up to `highest`.
fn raise_peak(highest: vec4f) {
    let rescale = exp(peak - highest);
    peak = highest;
    total *= rescale;
    for (var i = 0u; i < 8u; i++) {
        mixed[i] *= rescale;
    }
}

// Adds a position whose score is `peak + log(share)`.
fn add_position(share: vec4f, value: Chunk) {
    total += share;
    for (var i = 0u; i < 8u; i++) {
        mixed[i] = fma(share, vec4f(value[i / 4u][i % 4u]), mixed[i]);
    }
}
