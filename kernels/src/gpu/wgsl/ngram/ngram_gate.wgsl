// Gates an n-gram embedding and adds it to the residual streams. A block takes one stream of one row.

fn run(block: u32, thread: u32) {
    let start = block * args.width;
    let value_start = block / args.streams * args.width;
    let weight_start = block % args.streams * args.width;
    var squares = vec3f(0.0);
    var product = 0.0;
    for (var i = thread; i < args.width; i += THREADS) {
        let own = vec3f(x[start + i], keys[start + i], value[value_start + i]);
        squares += own * own;
        product += own.x * x_norm[weight_start + i] * own.y * key_norm[weight_start + i];
    }
    let width = f32(args.width);
    let x_factor = inverseSqrt(block_sum(squares.x, thread) / width + args.eps);
    let key_factor = inverseSqrt(block_sum(squares.y, thread) / width + args.eps);
    let value_square = block_sum(squares.z, thread) / width;
    let score = block_sum(product, thread) * x_factor * key_factor * inverseSqrt(width);
    let gate = sigmoid(sign(score) * sqrt(larger_magnitude(score, LEAST_SCORE)));
    let factor = gate * inverseSqrt(gate * gate * value_square + args.eps);
    for (var i = thread; i < args.width; i += THREADS) {
        sum[start + i] = x[start + i] + gate * value[value_start + i];
        normed[start + i] = value[value_start + i] * factor * value_norm[weight_start + i];
    }
}
