//! Range checks on a model's hyperparameters, made before they reach the program or a kernel.

use super::*;

/// Refuses a `value` outside `1..=most`.
pub fn within(what: &str, value: usize, most: usize) -> Result<()> {
    if value == 0 { Err(Problem::Invalid(format!("the {what} is 0"))) } else { at_most(what, value, most) }
}

pub fn even_within(what: &str, value: usize, most: usize) -> Result<()> {
    within(what, value, most)?;
    if value.is_multiple_of(2) { Ok(()) } else { Err(Problem::Unsupported(format!("an odd {what} ({value})"))) }
}

/// Refuses `shared` heads (KV heads, for example) that do not divide the query `heads`.
pub fn shared_evenly(heads: usize, kind: &str, shared: usize) -> Result<()> {
    within("head count", heads, MAX_HEADS)?;
    within(&format!("{kind} head count"), shared, heads)?;
    if !heads.is_multiple_of(shared) {
        return Err(Problem::Invalid(format!("{heads} heads cannot share {shared} {kind} heads")));
    }
    Ok(())
}

pub fn finite(what: &str, values: &[f32]) -> Result<()> {
    if !values.iter().all(|value| value.is_finite()) {
        return Err(Problem::Invalid(format!("{what} is out of range")));
    }
    Ok(())
}
