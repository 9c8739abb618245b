//! Describes where a model's vision tower goes.

use offload::{Error, internals::placement::Plan};

use crate::output::size;

/// Nothing for a model without one.
pub fn description(planned: &Result<Plan, Error>) -> Option<String> {
    let plan = match planned {
        Ok(plan) => plan,
        Err(Error::NoTower) => return None,
        Err(error) => return Some(error.to_string()),
    };
    let used = plan.devices().filter(|id| plan.homes().contains(id));
    let parts = used.map(|id| format!("{} of {}", size(plan.footprint(id).total_bytes()), plan.hardware().label(id)));
    let (parts, tokens) = (Vec::from_iter(parts).join(" and "), plan.limits().logit_rows);
    Some(format!("the vision tower loads with the first image, and takes {parts} for up to {tokens} tokens at a time"))
}
