//! The cost model of expert routing: how many experts a batch activates, and how often an expert cache hits.

use offload_kernels::Phase;

/// The share of `experts` that at least one of `rows` rows chooses, when each takes `used` of them at random.
pub(crate) fn active_share(experts: f64, used: f64, rows: f64) -> f64 {
    1.0 - (1.0 - used / experts).powf(rows)
}

/// The hit rate of an expert cache, given the share of the experts that it has `room` for.
pub(crate) fn hit_rate(phase: Phase, room: f64) -> f64 {
    match phase {
        // Text favours some experts: room for a quarter of them serves about half of the choices.
        Phase::Decode => room.min(1.0).sqrt(),
        // A prompt reads nearly every expert once, however popular.
        Phase::Prefill => room.min(1.0),
    }
}
