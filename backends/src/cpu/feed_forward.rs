//! Runs feed-forward blocks: dense ones, and mixtures of experts.

use bytemuck::{cast_slice, cast_slice_mut};
use offload_kernels::{
    ExpertChoice,
    cpu::{
        Activations, STRIP_ROWS, Strip, WeightStrip, activate_in_place, apply_gate, multiply, prefetch,
        weighted_sum_of_strips,
    },
};
use offload_placement::{GatedFfn, TensorId};

use super::{
    groups::ExpertRows,
    linear::{LinearOutput, STORES_AHEAD, find_in_lists, project},
    matmul_split::MatmulSplit,
    memory::{InputRows, SharedTable, block},
    workers::{SharedBuffers, Workers},
};

/// Rows of one strip that a piece of the experts' sum adds up, at least.
const SUMS_PER_PIECE: usize = 128;

/// How many of the experts' results are fetched before they are added up, at least.
const MIX_AHEAD: usize = 32;

fn expert_bytes(workers: &Workers<'_>, gated: GatedFfn) -> u64 {
    gated.tensors().map(|tensor| workers.program[tensor].matrix_bytes()).sum()
}

/// The biases of gate, up and down.
fn biases<'a>(workers: &Workers<'a>, gated: GatedFfn) -> Option<[&'a [f32]; 3]> {
    gated.biases.map(|biases| biases.map(|bias| workers.vector(bias)))
}

fn add_bias(strip: &mut Strip, bias: &[f32]) {
    strip.0.iter_mut().zip(bias).for_each(|(value, bias)| *value += bias);
}

/// Runs a dense block. Returns the bytes of weights read.
pub(super) fn dense(
    workers: &mut Workers<'_>,
    space: &mut SharedBuffers,
    gated: GatedFfn,
    x: InputRows<'_>,
    out: SharedTable<'_, f32>,
) -> u64 {
    space.groups.all_to_one(x.rows());
    let buffers = encode(workers, gated, x, x.rows(), [&mut space.input, &mut space.hidden]);
    activate(workers, gated, &space.groups.groups, &space.groups.rows, &buffers);
    let target = LinearOutput {
        first: 0,
        weight: workers.matrix(gated.down, 0),
        scale: 1.0,
        bias: biases(workers, gated).map(|[_, _, down]| down),
        out,
    };
    project(workers, &buffers[1], x.rows(), [target]);
    expert_bytes(workers, gated)
}

/// Runs each row through the experts that it chose, and adds their weighted results. Returns the bytes of weights read.
///
/// Experts run in passes. Given the groups that are left, `next_pass` moves those that can run to the front and counts
/// them, or gives up.
pub(crate) fn routed(
    workers: &mut Workers<'_>,
    space: &mut SharedBuffers,
    gated: GatedFfn,
    [x, choices]: [InputRows<'_>; 2],
    out: SharedTable<'_, f32>,
    mut next_pass: impl FnMut(&mut [ExpertRows]) -> Option<usize>,
) -> u64 {
    let (choices, used): (&[ExpertChoice], _) = (cast_slice(choices.values), choices.width / 2);
    let active_experts = space.groups.sort(choices, used);
    let (groups, strips) = (&mut space.groups, out.width.div_ceil(STRIP_ROWS));
    let places = groups.rows.len();
    // Strip by strip, so that each product writes one unbroken run.
    let results: &mut [Strip] = cast_slice_mut(&mut space.partial[..strips * places * size_of::<Strip>()]);
    if active_experts > 0 {
        let buffers = encode(workers, gated, x, places, [&mut space.input, &mut space.hidden]);
        let table = SharedTable::new(results, strips, places);
        let mut left = &mut groups.groups[..];
        while !left.is_empty() {
            let Some(ready) = next_pass(left) else { return 0 };
            let pass;
            (pass, left) = left.split_at_mut(ready);
            activate(workers, gated, pass, &groups.rows, &buffers);
            project_down(workers, gated, pass, &buffers[1], table);
        }
    }

    let results = &*results;
    let strips_per_piece = SUMS_PER_PIECE.div_ceil(x.rows());
    let (isa, ahead) = (workers.isa, MIX_AHEAD.next_multiple_of(places.max(1)));
    workers.team.run(strips.div_ceil(strips_per_piece), |piece, _| {
        for strip in block(piece, strips_per_piece, strips) {
            let results = &results[strip * places..];
            let columns = block(strip, STRIP_ROWS, out.width);
            for (row, (choices, places)) in choices.chunks(used).zip(groups.places.chunks(used)).enumerate() {
                // Rows take a strip's results in no order, so each fetches its share of a later strip's.
                let later = results.as_ptr().wrapping_add(ahead + row * used);
                prefetch(later.cast(), used * size_of::<Strip>());
                out.prefetch(row + STORES_AHEAD, columns.clone());
                // In the router's order, so that a row's sum does not depend on its batch.
                let here = choices.iter().zip(places).filter(|(choice, _)| choice.expert != ExpertChoice::ELSEWHERE);
                let parts = here.map(|(choice, &place)| (choice.weight, &results[place as usize]));
                let sum = weighted_sum_of_strips(isa, parts);
                // SAFETY: each strip of columns is one piece's.
                sum.store(1.0, unsafe { out.cells(row, columns.clone()) });
            }
        }
    });
    active_experts as u64 * expert_bytes(workers, gated)
}

/// Encodes `x` for gate and up, and lays out so many `places` of hidden rows for down.
fn encode<'b>(
    workers: &mut Workers<'_>,
    gated: GatedFfn,
    x: InputRows<'_>,
    places: usize,
    [input, hidden]: [&'b mut [u8]; 2],
) -> [Activations<'b>; 2] {
    let input = workers.encode(x, input, gated.first_tensors());
    [input, workers.activations(hidden, places, [gated.down].into_iter())]
}

/// Multiplies the groups' hidden rows by down. `results` has a row for each strip, and a column for each place.
fn project_down(
    workers: &mut Workers<'_>,
    gated: GatedFfn,
    groups: &[ExpertRows],
    hidden: &Activations<'_>,
    results: SharedTable<'_, Strip>,
) {
    let program = workers.program;
    let files = &workers.tensors.files;
    let row_indices = workers.row_indices;
    let (width, biases) = (program[gated.down].rows, biases(workers, gated));
    let min_rows = groups.iter().map(|group| group.places.len()).min().unwrap_or(0);
    let split = MatmulSplit::whole_strips(workers.team.threads(), min_rows, groups.len() * width);
    let pieces = split.pieces(width);
    workers.team.run(groups.len() * pieces, |piece, scratch| {
        let group = &groups[piece / pieces];
        let weight = files.matrix(program, gated.down, group.expert);
        // SAFETY: each group and strip is one piece's, and `multiply` has let go of it before the bias is added.
        let results_of = |first: usize| unsafe { results.cells(first / STRIP_ROWS, group.places.clone()) };
        let strips = split.strips(piece % pieces, width);
        let next_group = groups.get(piece / pieces + 1).filter(|_| (piece + 1).is_multiple_of(pieces));
        let starts = split.starts(next_group.map(|group| files.matrix(program, gated.down, group.expert)));
        let parts = strips.clone().zip(starts);
        let parts = parts.map(|(outputs, next)| WeightStrip { weight, next, out: results_of(outputs.start), outputs });
        multiply(parts, hidden, &row_indices[group.places.clone()], &mut scratch.panel);
        if let Some([_, _, bias]) = biases {
            for strip in strips {
                let bias = &bias[group.expert * width..][strip.clone()];
                for result in results_of(strip.start) {
                    add_bias(result, bias);
                }
            }
        }
    });
}

/// Hidden values in a piece of [`activate`].
pub(super) fn piece_rows(gated: GatedFfn) -> usize {
    if gated.has_gate() { STRIP_ROWS } else { 2 * STRIP_ROWS }
}

/// The two strips that such a piece reads side by side: one of gate and one of up, or two of up.
pub(super) fn piece_strips(gated: GatedFfn, piece: usize) -> [(TensorId, usize); 2] {
    if gated.has_gate() {
        [(gated.gate, piece), (gated.up, piece)]
    } else {
        [(gated.up, 2 * piece), (gated.up, 2 * piece + 1)]
    }
}

/// `activation(gate x, up x)` for each place of the groups, encoded for `down` as it is made. `rows` has each place's.
fn activate(
    workers: &mut Workers<'_>,
    gated: GatedFfn,
    groups: &[ExpertRows],
    rows: &[u32],
    [input, hidden]: &[Activations<'_>; 2],
) {
    let isa = workers.isa;
    let program = workers.program;
    let files = &workers.tensors.files;
    let (width, biases) = (program[gated.gate].rows, biases(workers, gated));
    let pieces = width.div_ceil(piece_rows(gated));
    // The next weights are this node's own, so the next node's are not yet worth fetching.
    let node = workers.team.node.take();
    workers.team.run(groups.len() * pieces, |piece, scratch| {
        let group = &groups[piece / pieces];
        let strips = piece_strips(gated, piece % pieces);
        let rows = &rows[group.places.clone()];
        let mut outs = scratch.strips.each_mut().map(|strips| &mut strips[..rows.len()]);
        let next_group = groups.get(piece / pieces + 1).filter(|_| (piece + 1).is_multiple_of(pieces));
        let present = || strips.into_iter().filter(|(_, strip)| strip * STRIP_ROWS < width);
        let parts = present().zip(piece_strips(gated, 0)).zip(&mut outs).map(|(((tensor, strip), (_, first)), out)| {
            let next = next_group.map(|group| files.matrix(program, tensor, group.expert));
            WeightStrip {
                weight: files.matrix(program, tensor, group.expert),
                outputs: block(strip, STRIP_ROWS, width),
                next: next.map(|next| next.slice(first * STRIP_ROWS..width).bytes()),
                out,
            }
        });
        multiply(parts, input, rows, &mut scratch.panel);
        // SAFETY: each group and strip is one piece's, and nothing multiplies `hidden` yet.
        let write = |columns, values: &mut [Strip]| unsafe { hidden.write_strips(group.places.start, columns, values) };
        if gated.has_gate() {
            let ([gate, up], columns) = (outs, block(piece % pieces, STRIP_ROWS, width));
            for (strips, bias) in [&mut *gate, &mut *up].into_iter().zip(biases.into_iter().flatten()) {
                for strip in &mut *strips {
                    add_bias(strip, &bias[group.expert * width..][columns.clone()]);
                }
            }
            apply_gate(isa, gated.activation, gate, up);
            write(columns, gate);
        } else {
            for ((_, strip), up) in present().zip(outs) {
                let columns = block(strip, STRIP_ROWS, width);
                if let Some([_, bias, _]) = biases {
                    for strip in &mut *up {
                        add_bias(strip, &bias[group.expert * width..][columns.clone()]);
                    }
                }
                activate_in_place(isa, gated.activation, up);
                write(columns, up);
            }
        }
    });
    if hidden.needs_finishing() {
        let count = groups.iter().map(|group| group.places.len()).sum();
        workers.for_rows(count, |index| {
            let (group, index) =
                find_in_lists(groups.iter().map(|group| group.places.len()), index).expect("a group has the place");
            // SAFETY: each place goes to one thread, and nothing multiplies it yet.
            unsafe { hidden.finish(groups[group].places.start + index) };
        });
    }
    workers.team.node = node;
}
