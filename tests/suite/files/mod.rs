//! Tests the reading and writing of model files.

#[cfg(unix)]
mod changed;
mod containers;
mod file_types;
mod limits;
mod quantize;
