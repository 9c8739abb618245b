//! What only the `offload` command and the tests need. It is no part of the library's interface, and changes freely.

pub use offload_placement as placement;

use crate::{Prompt, text::TextError};
pub use crate::{
    cluster::{Cluster, Transport},
    locate::locate_parts,
    machine::Board,
    vision::{ImageEncoder, Pixels},
};

/// How many of the tokens of `reply` the prompt's grammar allows, from the first on. Logits have `vocabulary` values.
pub fn allowed_length(prompt: &Prompt, reply: &[u32], vocabulary: usize) -> Result<usize, TextError> {
    let Some(mut constraint) = prompt.constraint.clone() else { return Ok(reply.len()) };
    for (length, &token) in reply.iter().enumerate() {
        let mut logits = vec![0.0; vocabulary];
        constraint.mask(&mut logits)?;
        if !logits.get(token as usize).is_some_and(|logit| logit.is_finite()) {
            return Ok(length);
        }
        constraint.accept(token)?;
    }
    Ok(reply.len())
}

/// The readers of each container.
pub mod checkpoint {
    pub use crate::checkpoint::*;
}

/// The families' programs.
pub mod models {
    pub use crate::models::*;
}
