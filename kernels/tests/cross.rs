//! Runs the suite's CPU kernel tests without the rest of the workspace, so that they can be cross-compiled.

#[allow(unsafe_code)]
#[path = "../../tests/suite/ops/cpu_kernels.rs"]
mod cpu_kernels;
#[allow(dead_code, reason = "the rest of the suite uses the rest")]
#[path = "../../tests/suite/support/numbers.rs"]
mod numbers;
#[path = "../../tests/suite/support/seeded.rs"]
mod seeded;

mod support {
    pub(crate) use super::{numbers, seeded};
}
