// The entry point of every shader, and the helpers that all of them share.
//
// `Launch` declares the constants, `args` and the buffers, and the shader defines `run`. As in CUDA, a *block* is a
// workgroup. A *team* is some neighbouring threads of a block that share a job, and a *lane* is a thread's place in it.
//
// The products' loops test their condition at the end. After a test at the start, lavapipe runs the body once more.

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    let block = args.start_block + id.y * GRID_WIDTH + id.x;
    if block < args.end_block {
        run(block, thread);
    }
}

const ELSEWHERE = 0xffffffffu;
const ABSENT = 0xffffffffu;
// Below any score. Some drivers assume that there are no infinities.
const LOWEST = -1e30;

struct RowEntry { token: u32, position: u32, pages: u32, ahead: u32 }
struct Choice { expert: u32, weight: f32 }

var<workgroup> broadcast_word: u32;

// Returns a value that all threads of the block already agree on, in a form that the compiler knows to be uniform.
// FXC rejects a barrier that depends on a value from a writable buffer, unless the value has been through this.
fn broadcast(value: u32, thread: u32) -> u32 {
    if thread == 0u {
        broadcast_word = value;
    }
    return workgroupUniformLoad(&broadcast_word);
}

fn div_ceil(a: u32, b: u32) -> u32 {
    return (a + b - 1u) / b;
}

// Unlike `max`, this keeps NaN, which must reach the logits to be noticed.
fn larger_magnitude(a: f32, b: f32) -> f32 {
    return bitcast<f32>(max(bitcast<u32>(a) & 0x7fffffffu, bitcast<u32>(b) & 0x7fffffffu));
}

fn largest_magnitude(values: vec4f) -> f32 {
    return larger_magnitude(larger_magnitude(values.x, values.y), larger_magnitude(values.z, values.w));
}

fn sigmoid(x: f32) -> f32 {
    // The limit keeps the exponential finite.
    return 1.0 / (1.0 + exp(min(-x, 80.0)));
}

fn softplus(x: f32) -> f32 {
    // Near one a logarithm has few right digits, so its series stands in.
    let small = exp(-abs(x));
    let series = small * (1.0 - small * (1.0 / 2.0 - small * (1.0 / 3.0 - small / 4.0)));
    return max(x, 0.0) + select(log(1.0 + small), series, small < 0.05);
}

fn halves(low: u32, high: u32) -> vec4f {
    return vec4f(unpack2x16float(low), unpack2x16float(high));
}

// Four values as signed bytes, in steps of `scale`.
fn to_bytes(values: vec4f, scale: f32) -> u32 {
    return pack4xI8(vec4i(round(values * select(0.0, 1.0 / scale, scale > 1e-37))));
}
