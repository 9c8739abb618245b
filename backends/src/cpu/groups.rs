//! Sorts a batch's choices by expert, so that each expert is read once.

use std::ops::Range;

use offload_kernels::ExpertChoice;

use super::workers::BLOCK_ROWS;

/// The rows that chose one expert, or one block of them if they are many.
pub(crate) struct ExpertRows {
    pub expert: usize,
    /// Its part of the sorted order.
    pub places: Range<usize>,
}

/// A batch's choices, sorted by expert. A place is an index in that order. Sorting allocates nothing.
pub(crate) struct ChoicesByExpert {
    pub groups: Vec<ExpertRows>,
    /// The row at each place of the sorted order.
    pub rows: Vec<u32>,
    /// The place of each choice that runs here.
    pub places: Vec<u32>,
    /// For each expert, its count of choices, and then its next free place.
    tallies: Vec<usize>,
}

impl ChoicesByExpert {
    pub fn with_capacity(choices: usize, experts: usize) -> Self {
        ChoicesByExpert {
            groups: Vec::with_capacity(experts + choices.div_ceil(BLOCK_ROWS)),
            rows: Vec::with_capacity(choices),
            places: vec![0; choices],
            tallies: vec![0; experts],
        }
    }

    fn add_groups(groups: &mut Vec<ExpertRows>, expert: usize, places: Range<usize>) {
        let starts = places.clone().step_by(BLOCK_ROWS);
        groups.extend(starts.map(|start| ExpertRows { expert, places: start..places.end.min(start + BLOCK_ROWS) }));
    }

    /// Gives every row to expert 0, as in a dense block.
    pub fn all_to_one(&mut self, rows: usize) {
        self.groups.clear();
        Self::add_groups(&mut self.groups, 0, 0..rows);
        self.rows.clear();
        self.rows.extend(0..rows as u32);
    }

    /// Sorts the `used` choices of each row. Returns how many different experts they name.
    pub fn sort(&mut self, choices: &[ExpertChoice], used: usize) -> usize {
        let here = || choices.iter().enumerate().filter(|(_, choice)| choice.expert != ExpertChoice::ELSEWHERE);
        self.tallies.fill(0);
        for (_, choice) in here() {
            self.tallies[choice.expert as usize] += 1;
        }
        let active_experts = self.tallies.iter().filter(|&&count| count > 0).count();

        self.groups.clear();
        let mut end = 0;
        for (expert, tally) in self.tallies.iter_mut().enumerate() {
            let places = end..end + *tally;
            (*tally, end) = (places.start, places.end);
            Self::add_groups(&mut self.groups, expert, places);
        }
        self.rows.resize(end, 0);
        for (index, choice) in here() {
            let place = &mut self.tallies[choice.expert as usize];
            (self.rows[*place], self.places[index]) = ((index / used) as u32, *place as u32);
            *place += 1;
        }
        active_experts
    }
}
