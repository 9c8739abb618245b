//! Starts rayon's global pool, which would otherwise panic at its first use if the system refused its threads.

use std::{error::Error as _, io, sync::LazyLock};

use rayon::ThreadPoolBuilder;

use crate::Error;

/// Rayon tries only once, so a refusal is kept. An error with no source means that the pool runs already.
static REFUSAL: LazyLock<Option<String>> = LazyLock::new(|| {
    let error = ThreadPoolBuilder::new().build_global().err()?;
    error.source().map(ToString::to_string)
});

/// Must succeed before a parallel iterator runs outside a pool of its own.
pub(crate) fn start() -> Result<(), Error> {
    match &*REFUSAL {
        Some(refusal) => Err(Error::Thread(io::Error::other(refusal.clone()))),
        None => Ok(()),
    }
}
