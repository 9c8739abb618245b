//! Chooses a home for every node.

use crate::{DeviceId, Graph, Hardware, Limits, Node, Plan, PlanError, Tier, gpu_search::Filling, npu_search};

/// Places `graph` on `hardware`, within every device's budget.
pub fn plan(graph: &Graph, hardware: &Hardware, limits: &Limits) -> Result<Plan, PlanError> {
    let limits = &with_affordable_states(graph, hardware, limits);
    let pinned = pinned_homes(graph, hardware, limits)?;
    match hardware.devices.iter().position(|device| device.tier == Tier::Npu) {
        Some(npu) => npu_search::plan(graph, hardware, limits, &pinned, DeviceId(npu)),
        None => without_npu(graph, hardware, limits, &pinned),
    }
}

/// Places `graph` on the host and a GPU, if there is one.
pub(crate) fn without_npu(
    graph: &Graph,
    hardware: &Hardware,
    limits: &Limits,
    pinned: &[Option<DeviceId>],
) -> Result<Plan, PlanError> {
    let Some(gpu) = hardware.devices.iter().position(|device| device.tier == Tier::Gpu).map(DeviceId) else {
        return Plan::with_homes(graph.clone(), hardware.clone(), limits.clone(), vec![DeviceId::HOST; pinned.len()]);
    };
    let empty = Filling::new(graph, hardware, limits, pinned, gpu);
    let mut stages = empty.clone().stages().rev().map(Plan::checked);
    // The fullest GPU leaves the host the least, so its error is the one to report.
    let fullest = stages.next().expect("there is always a first stage");
    if fullest.is_ok() && hardware[gpu].required {
        return fullest;
    }
    let searched = empty.searched().map(Plan::checked);
    fastest(fullest.iter().cloned().chain(stages.chain(searched).flatten())).map_or(fullest, Ok)
}

/// The first of those predicted to be fastest.
pub(crate) fn fastest(plans: impl Iterator<Item = Plan>) -> Option<Plan> {
    plans.map(|plan| (plan.typical_seconds(), plan)).min_by(|(a, _), (b, _)| a.total_cmp(b)).map(|(_, plan)| plan)
}

/// The largest count up to `most` whose `excess` is not positive, given that larger ones need more. Zero if there is none.
///
/// Each try costs a whole plan. Memory grows about evenly with the count, so the first few are aimed along a line.
pub(crate) fn largest(most: usize, mut excess: impl FnMut(usize) -> f64) -> usize {
    const AIMED_TRIES: usize = 6;
    // Each is a count with its excess.
    let (mut fitting, mut failing) = ((0, f64::NAN), (most + 1, f64::NAN));
    for tries in 0.. {
        let (gap, share) = (failing.0 - fitting.0, fitting.1 / (fitting.1 - failing.1));
        let step = match tries {
            _ if gap == 1 => break,
            0 => most,
            1 => 1,
            _ if tries < AIMED_TRIES && failing.1.is_finite() => ((share * gap as f64) as usize).clamp(1, gap - 1),
            _ => gap / 2,
        };
        let tried = (fitting.0 + step, excess(fitting.0 + step));
        *if tried.1 <= 0.0 { &mut fitting } else { &mut failing } = tried;
    }
    fitting.0
}

/// What the block at `index` gets when `total` are dealt evenly to so many `blocks`.
pub(crate) fn dealt(total: usize, index: usize, blocks: usize) -> usize {
    (total + blocks - 1 - index) / blocks
}

/// The limits with longer batches that are worth trying where weights are streamed, the longest first.
/// Streaming costs the same for any number of rows.
pub(crate) fn longer_batches(limits: &Limits) -> impl Iterator<Item = Limits> {
    let may_grow = limits.batch_rows == Limits::USUAL_BATCH_ROWS && limits.context > limits.batch_rows;
    let lengths = [2048, 1024].into_iter().filter(move |_| may_grow);
    lengths.map(|rows| Limits { batch_rows: limits.context.min(rows), ..limits.clone() })
}

/// Saved states only spare work, so they get a small share of the memory that holds them.
fn with_affordable_states(graph: &Graph, hardware: &Hardware, limits: &Limits) -> Limits {
    let holders = hardware.devices.iter().filter(|device| [Tier::Cpu, Tier::Gpu].contains(&device.tier));
    let room = holders.map(|device| device.budget_bytes / 32).min().unwrap_or(0);
    let affordable = room.checked_div(limits.saved_state_bytes(graph) as u64).unwrap_or(0);
    Limits { saved_states: (limits.saved_states as u64).min(affordable) as usize, ..limits.clone() }
}

/// The device that the user's pins give each node, if any.
fn pinned_homes(graph: &Graph, hardware: &Hardware, limits: &Limits) -> Result<Vec<Option<DeviceId>>, PlanError> {
    let mut tensor_homes = vec![None; graph.tensors.len()];
    for pin in &limits.pins {
        let pattern = pin.pattern.glob().to_string();
        let runs_on = if pin.tier == Tier::Disk { Tier::Cpu } else { pin.tier };
        let Some(device) = hardware.devices.iter().position(|device| device.tier == runs_on) else {
            return Err(PlanError::AbsentTier { pattern, tier: pin.tier });
        };
        let named =
            graph.tensors.iter().zip(&mut tensor_homes).filter(|(tensor, _)| pin.pattern.is_match(&tensor.name));
        if named.map(|(_, home)| *home = Some(DeviceId(device))).count() == 0 {
            return Err(PlanError::UnmatchedPin(pattern));
        }
    }
    crate::disk_search::check_disk_pins(graph, limits)?;
    let mut value_homes = vec![None; graph.values.len()];
    let node_homes = graph.nodes.iter().map(|node| {
        let home = match pin_of_tensors(graph, node, &tensor_homes)? {
            // Users name tensors, so attention with its cache, and a sum, go where all their inputs were sent.
            None if node.op.attends() || node.op.tensors().is_empty() => {
                node.inputs.iter().map(|input| value_homes[input.0]).reduce(|a, b| a.filter(|_| a == b)).flatten()
            }
            home => home,
        };
        node.outputs.iter().for_each(|output| value_homes[output.0] = home);
        Ok(home)
    });
    node_homes.collect()
}

fn pin_of_tensors(graph: &Graph, node: &Node, homes: &[Option<DeviceId>]) -> Result<Option<DeviceId>, PlanError> {
    let mut pinned = node.op.tensors().into_iter().filter_map(|tensor| Some((&graph[tensor].name, homes[tensor.0]?)));
    let Some((first, home)) = pinned.next() else { return Ok(None) };
    match pinned.find(|(_, other)| *other != home) {
        Some((second, _)) => Err(PlanError::SplitNode(first.clone(), second.clone())),
        None => Ok(Some(home)),
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn the_largest_count_is_found_whatever_the_curve_and_along_a_line_in_four_tries() {
        type Curve = fn(f64) -> f64;
        let curves: [(Curve, usize); 4] = [
            (|x| 7.0 * x + 50.0, 4),
            (f64::sqrt, 16),
            (|x| x.powi(4), 16),
            (|x| if x < 700.0 { x } else { f64::INFINITY }, 16),
        ];
        for ((needed, most_tries), most) in
            curves.into_iter().flat_map(|curve| [0, 1, 2, 1000].map(|most| (curve, most)))
        {
            for budget in (0..40).map(|power| 2f64.powi(power) - 1.0) {
                let (excess, tries) = (|count: usize| needed(count as f64) - budget, Cell::new(0));
                let found = largest(most, |count| {
                    tries.set(tries.get() + 1);
                    excess(count)
                });
                assert_eq!(found, (1..=most).rfind(|&count| excess(count) <= 0.0).unwrap_or(0));
                assert!(tries.get() <= most_tries, "{} tries for {found} of {most}", tries.get());
            }
        }
    }
}
