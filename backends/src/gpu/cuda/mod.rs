//! The CUDA API, for NVIDIA cards. It needs only the driver, which compiles the embedded PTX.

#[allow(unsafe_code)]
mod adapters;
mod arguments;
mod attention;
#[allow(unsafe_code)]
mod device;
#[allow(unsafe_code)]
mod driver;
mod experts;
mod launches;
#[allow(unsafe_code)]
mod locked;
#[allow(unsafe_code)]
mod modules;
mod ngram;
mod products;
mod rows;
mod sparse;
mod streams;
#[allow(unsafe_code)]
mod uploader;

pub use adapters::{adapters, open};
