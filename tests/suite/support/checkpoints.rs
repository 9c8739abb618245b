//! Assertions on model files: that one is refused, or that it holds the same model as another.

use std::path::Path;

use offload::{
    Checkpoint, Model, Phase,
    internals::{models::Network, placement::TensorId},
};

use super::{
    command::assert_mentions,
    fixtures::{EXACT, Fixture, cpu, limits, load},
};

pub fn network_at(path: &Path) -> Network {
    Network::build(&Checkpoint::open(path).unwrap()).unwrap()
}

/// Fails unless opening `path` gives an error that has every one of `parts`.
#[track_caller]
pub fn assert_open_fails(path: &Path, parts: &[&str]) {
    assert_mentions(&Model::open(path).expect_err("it should be refused").to_string(), parts);
}

/// Fails unless the model at `path` has the fixture's graph, and the same bytes in each matrix.
#[track_caller]
pub fn assert_same_model(path: &Path, fixture: &str) {
    let [ours, theirs] = [network_at(path), Fixture::named(fixture).network()];
    assert!(ours.program == theirs.program, "{fixture}");
    for (id, tensor) in ours.program.tensors().iter().enumerate() {
        for matrix in 0..tensor.matrices {
            let [ours, theirs] = [&ours, &theirs].map(|network| {
                network.weights.as_ref().unwrap().matrix(&network.program, TensorId(id), matrix).bytes()
            });
            assert!(ours == theirs, "{}", tensor.name);
        }
    }
}

/// Fails unless two variants of a fixture give the same logits for its reference tokens, within [`EXACT`].
#[track_caller]
pub fn assert_same_logits(fixture: &str, expected: &Path, actual: &Path) {
    let mut reference = Fixture::named(fixture).reference();
    let [expected, logits] = [expected, actual].map(|path| {
        let mut engine = load(&network_at(path), &cpu(), &limits());
        reference.run(&mut engine, Phase::Prefill)
    });
    reference.logits = expected;
    assert!(reference.distance(&logits) <= EXACT);
}
