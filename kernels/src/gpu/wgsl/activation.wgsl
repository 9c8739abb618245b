// The gated activation of a feed-forward network: SwiGLU, GeGLU or ReLU, with optional limits.

// Unlike `min`, this keeps NaN.
fn at_most(value: f32, limit: f32) -> f32 {
    return select(value, limit, value > limit);
}

fn activated(gate: f32, up: f32) -> f32 {
    if IS_RELU {
        // The sigmoid here never quite reaches zero.
        return max(gate, 0.0) * up;
    }
    let limited = at_most(gate, GATE_LIMIT);
    let clamped = at_most(-at_most(-up, LIMIT), LIMIT);
    let slope = SHARPNESS + CUBIC * limited * limited;
    return at_most(limited * sigmoid(slope * limited), LIMIT) * (UP_SCALE * clamped + UP_OFFSET);
}
