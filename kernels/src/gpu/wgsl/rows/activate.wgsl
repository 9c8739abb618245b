// A gated activation on its own. The input is the gate.

fn apply(x: f32, index: u32) -> f32 {
    return activated(x, up[index]);
}
