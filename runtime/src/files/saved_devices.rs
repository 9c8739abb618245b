//! Matches the devices of a saved plan to those that the machine has now.

use std::cmp::Reverse;

use offload_placement::{DeviceId, Hardware};

/// For each of the `saved` devices, a different one of `actual`: that of the same name, or else one that is as large.
fn counterparts(saved: &Hardware, actual: &Hardware) -> Result<Vec<DeviceId>, String> {
    let has_namesake = |id: DeviceId| actual.devices().iter().any(|device| device.name == saved[id].name);
    let mut in_order: Vec<DeviceId> = saved.ids().collect();
    in_order.sort_by_key(|&id| (!has_namesake(id), Reverse(saved.memory(id).budget_bytes)));

    let mut found = vec![None; in_order.len()];
    for id in in_order {
        let tier = saved[id].tier;
        let free = actual.of_tier(tier).filter(|&other| !found.contains(&Some(other)));
        let best = free.min_by_key(|&other| {
            let lacking_bytes = saved.memory(id).budget_bytes.saturating_sub(actual.memory(other).budget_bytes);
            (actual[other].name != saved[id].name, lacking_bytes, other.0.abs_diff(id.0))
        });
        if best.is_none() {
            return Err(match (saved.of_tier(tier).count(), actual.of_tier(tier).count()) {
                (_, 0) => format!("it needs the {tier} tier, but no such device is in use"),
                (needed, in_use) => {
                    format!("it needs {needed} devices of the {tier} tier, but this machine uses only {in_use}")
                }
            });
        }
        found[id.0] = best;
    }
    Ok(found.into_iter().flatten().collect())
}

/// A saved plan's devices, within the memory that their counterparts have now.
pub(super) struct MatchedDevices {
    /// With the saved names and rates, from which the same plan follows again.
    pub as_saved: Hardware,
    /// With the counterparts' names and rates.
    pub as_found: Hardware,
}

impl MatchedDevices {
    pub fn new(mut as_saved: Hardware, actual: &Hardware) -> Result<MatchedDevices, String> {
        let counterparts = counterparts(&as_saved, actual)?;
        for (id, &other) in as_saved.ids().zip(&counterparts) {
            let (memory, found) = (as_saved.memory_mut(id), actual.memory(other));
            memory.budget_bytes = memory.budget_bytes.min(found.budget_bytes);
            memory.max_buffer_bytes = memory.max_buffer_bytes.min(found.max_buffer_bytes);
            memory.shares_ram = found.shares_ram;
        }
        let mut as_found = as_saved.clone();
        for (id, &other) in as_saved.ids().zip(&counterparts) {
            as_found[id] = actual[other].clone();
            *as_found.link_mut(id) = *actual.link(other);
        }
        Ok(MatchedDevices { as_saved, as_found })
    }
}
