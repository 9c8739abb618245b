//! The CPU tier: a team of threads that multiplies weights in place, in their mapped files.

#[allow(unsafe_code)]
mod angles;
#[allow(unsafe_code)]
pub(crate) mod arena;
#[allow(unsafe_code)]
mod attention;
mod backend;
mod cgroup;
#[allow(unsafe_code)]
mod delta;
#[allow(unsafe_code)]
mod fast_cores;
#[allow(unsafe_code)]
pub(crate) mod feed_forward;
pub(crate) mod free_memory;
pub(crate) mod groups;
#[allow(unsafe_code)]
mod head_linear;
#[allow(unsafe_code)]
pub(crate) mod linear;
#[allow(unsafe_code)]
pub(crate) mod lookup;
mod matmul_split;
#[allow(unsafe_code)]
pub(crate) mod memory;
#[allow(unsafe_code)]
mod ngram;
#[allow(unsafe_code)]
pub(crate) mod nodes;
mod prefetch;
mod processor;
#[allow(unsafe_code)]
mod routing;
#[allow(unsafe_code)]
mod team;
#[allow(unsafe_code)]
mod topology;
#[allow(unsafe_code)]
pub(crate) mod workers;

pub use backend::CpuBackend;
pub(crate) use backend::unpack_vectors;
pub use processor::Processor;
pub use topology::Topology;
