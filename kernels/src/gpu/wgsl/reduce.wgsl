// Sums and maxima over a block of at least ADDERS threads. Every thread must make the call.

const ADDERS = 16u;

var<workgroup> unreduced: array<f32, THREADS>;
var<workgroup> partly_reduced: array<f32, ADDERS>;

fn block_reduce(is_sum: bool, own: f32, thread: u32) -> f32 {
    unreduced[thread] = own;
    workgroupBarrier();
    if thread < ADDERS {
        var part = own;
        for (var other = ADDERS; other < THREADS; other += ADDERS) {
            part = select(max(part, unreduced[thread + other]), part + unreduced[thread + other], is_sum);
        }
        partly_reduced[thread] = part;
    }
    workgroupBarrier();
    var whole = partly_reduced[0];
    for (var adder = 1u; adder < ADDERS; adder++) {
        whole = select(max(whole, partly_reduced[adder]), whole + partly_reduced[adder], is_sum);
    }
    return whole;
}

fn block_sum(own: f32, thread: u32) -> f32 {
    return block_reduce(true, own, thread);
}

fn block_max(own: f32, thread: u32) -> f32 {
    return block_reduce(false, own, thread);
}
