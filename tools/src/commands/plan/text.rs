//! Renders a plan for the terminal, in 80 columns.

use super::{
    layers::LayerLocation,
    overview::{BudgetUse, PlanOverview, USES},
};
use crate::output::{WIDTH, clipped, size, wrapped};

const MARKS: [char; 5] = ['#', '=', '+', ':', '.'];
const BAR_WIDTH: usize = WIDTH - 7;
const LAYERS_IN_A_LINE: usize = 70;
const LOCATIONS_IN_A_LINE: usize = 4;

/// Anything that is there at all gets a cell, at the cost of the widest part.
fn bar(budget: &BudgetUse) -> String {
    let cells = |bytes: u64| (BAR_WIDTH as f64 * bytes as f64 / budget.bytes().max(1) as f64) as usize;
    let mut widths = budget.parts.map(|bytes| cells(bytes).max(usize::from(bytes > 0)));
    let (all, widest) = (widths.iter().sum::<usize>(), widths.iter_mut().max().expect("there are parts"));
    *widest = *widest + BAR_WIDTH - all;
    MARKS.into_iter().zip(widths).flat_map(|(mark, width)| std::iter::repeat_n(mark, width)).collect()
}

fn budget(budget: &BudgetUse) -> String {
    let summary = format!("budget: {}", budget.summary());
    let label = format!("{:4} ", budget.label);
    let room = WIDTH - label.len() - summary.len();
    let parts = (0..USES.len()).filter(|&part| budget.parts[part] > 0);
    let parts: Vec<_> =
        parts.map(|part| format!("{} {} {}", MARKS[part], USES[part], size(budget.parts[part]))).collect();
    let lines = parts.chunks(if parts.join("  ").len() > BAR_WIDTH { 3 } else { USES.len() });
    let legend: String = lines.map(|line| format!("\n      {}", line.join("  "))).collect();
    format!("{label}{:room$}{summary}\n     [{}]{legend}\n", clipped(&budget.device, room - 2), bar(budget))
}

fn layer_map(overview: &PlanOverview) -> String {
    let (mut text, count) = (String::new(), overview.layers.first().map_or(0, |(_, locations)| locations.len()));
    for first in (0..count).step_by(LAYERS_IN_A_LINE) {
        let layers = first..count.min(first + LAYERS_IN_A_LINE);
        let ruler: String = layers.clone().step_by(10).map(|layer| format!("{layer:<10}")).collect();
        text += &format!("{:10}{}\n", "layer", ruler.trim_end());
        for (role, locations) in &overview.layers {
            let letters: String =
                locations[layers.clone()].iter().map(|location| location.map_or('-', LayerLocation::letter)).collect();
            text += &format!("{role:10}{letters}\n");
        }
    }
    let legend: Vec<_> =
        overview.legend().into_iter().map(|location| format!("{} {}", location.letter(), location.meaning())).collect();
    for line in legend.chunks(LOCATIONS_IN_A_LINE) {
        text += &format!("{:10}{}\n", "", line.join(", "));
    }
    text
}

/// `table` lists the roles or the tensors.
pub fn render(overview: &PlanOverview, table: &str) -> String {
    let mut parts = vec![format!("{}\n{}\n", clipped(&overview.name, WIDTH), wrapped(&overview.subtitle))];
    parts.push(format!("{table}\n"));
    parts.extend(overview.budgets.iter().map(budget));
    parts.push(layer_map(overview));
    if !overview.notes.is_empty() {
        parts.push(overview.notes.iter().map(|note| wrapped(note) + "\n").collect());
    }
    let speeds = overview
        .speeds
        .iter()
        .map(|(name, rate, slowest)| format!("\n  {name} {rate:8.1} tok/s   bottleneck: {slowest}"));
    let mut last = overview.basis.clone() + &speeds.collect::<String>();
    last.extend(overview.alone.iter().map(|line| format!("\n{}", wrapped(line))));
    if !overview.advice.is_empty() {
        last += "\n\nwhat would help";
        last.extend(overview.advice.iter().map(|advice| format!("\n{}", wrapped(&format!("  {advice}")))));
    }
    parts.push(last);
    parts.join("\n")
}
