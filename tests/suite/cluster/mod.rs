//! Tests one model on several machines. The ranks are threads, except in the tests that use `mpirun`.

mod answers;
mod faults;
mod launchers;
#[cfg(all(feature = "mpi", target_os = "linux"))]
mod mpirun;
mod ranks;
