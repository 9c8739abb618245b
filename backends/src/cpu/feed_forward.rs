//! Gated feed-forward blocks, dense and routed.

use bytemuck::{cast_slice, cast_slice_mut};
use offload_kernels::{
    Choice,
    cpu::{Activations, STRIP_ROWS, Strip, StripOf, apply_gate, multiply},
};
use offload_placement::Gated;

use super::{
    Workspace,
    groups::Groups,
    linear::{Target, project},
    memory::{Input, Table, block},
    workers::Workers,
};

/// Rows of one strip that a piece of the experts' sum adds up, at least.
const SUMS_PER_PIECE: usize = 128;

fn expert_bytes(workers: &Workers<'_>, gated: Gated) -> u64 {
    gated.tensors().map(|tensor| workers.graph[tensor].matrix_bytes()).iter().sum()
}

/// The biases of gate, up and down.
fn biases<'a>(workers: &Workers<'a>, gated: Gated) -> Option<[&'a [f32]; 3]> {
    gated.biases.map(|biases| biases.map(|bias| workers.vector(bias)))
}

fn add_bias(strip: &mut Strip, bias: &[f32]) {
    strip.0.iter_mut().zip(bias).for_each(|(value, bias)| *value += bias);
}

/// Returns the bytes of weights read.
pub(super) fn dense(
    workers: &mut Workers<'_>,
    space: &mut Workspace,
    gated: Gated,
    x: Input<'_>,
    out: Table<'_, f32>,
) -> u64 {
    space.groups.all_to_one(x.rows());
    let hidden = activate(workers, gated, x, &space.groups, [&mut space.input, &mut space.hidden]);
    let target = Target {
        weight: workers.matrix(gated.down, 0),
        scale: 1.0,
        bias: biases(workers, gated).map(|[_, _, down]| down),
        out,
    };
    project(workers, &hidden, x.rows(), [target]);
    expert_bytes(workers, gated)
}

/// Returns the bytes of weights read.
pub(super) fn routed(
    workers: &mut Workers<'_>,
    space: &mut Workspace,
    gated: Gated,
    [x, choices]: [Input<'_>; 2],
    out: Table<'_, f32>,
) -> u64 {
    let (choices, used): (&[Choice], _) = (cast_slice(choices.values), choices.width / 2);
    let woken = space.groups.sort(choices, used);
    let (groups, strips) = (&space.groups, out.width.div_ceil(STRIP_ROWS));
    let places = groups.rows.len();
    // Strip by strip, so that each product writes one unbroken run.
    let results: &mut [Strip] = cast_slice_mut(&mut space.partial[..strips * places * size_of::<Strip>()]);
    if woken > 0 {
        let hidden = activate(workers, gated, x, groups, [&mut space.input, &mut space.hidden]);
        let (table, graph, files, counting) =
            (Table::new(results, strips, places), workers.graph, &workers.tensors.files, workers.counting);
        let sharing = workers.sharing(groups.groups.len() * strips);
        let pieces = sharing.pieces(strips);
        workers.team.run(groups.groups.len() * pieces, |piece, scratch| {
            let group = &groups.groups[piece / pieces];
            let weight = files.matrix(graph, gated.down, group.expert);
            let parts = sharing.strips(piece % pieces, strips).map(|strip| StripOf {
                weight,
                first: strip * STRIP_ROWS,
                // SAFETY: each group and strip is one piece's.
                out: unsafe { table.cells(strip, group.places.clone()) },
            });
            multiply(parts, &hidden, &counting[group.places.clone()], &mut scratch.panel);
        });
    }

    let (results, strips_per_piece) = (&*results, SUMS_PER_PIECE.div_ceil(x.rows()));
    let bias = biases(workers, gated).map(|[_, _, down]| down);
    workers.team.run(strips.div_ceil(strips_per_piece), |piece, _| {
        for strip in block(piece, strips_per_piece, strips) {
            let (results, columns) = (&results[strip * places..], block(strip, STRIP_ROWS, out.width));
            for (row, (choices, places)) in choices.chunks(used).zip(groups.places.chunks(used)).enumerate() {
                // In the router's order, so that a row's sum does not depend on its batch.
                let mut sum = [0.0; STRIP_ROWS];
                for (choice, &place) in
                    choices.iter().zip(places).filter(|(choice, _)| choice.expert != Choice::ELSEWHERE)
                {
                    let mut result = results[place as usize];
                    if let Some(bias) = bias {
                        add_bias(&mut result, &bias[choice.expert as usize * out.width..][columns.clone()]);
                    }
                    sum.iter_mut().zip(&result.0).for_each(|(sum, value)| *sum += choice.weight * value);
                }
                // SAFETY: each strip of columns is one piece's.
                unsafe { out.cells(row, columns.clone()) }.copy_from_slice(&sum[..columns.len()]);
            }
        }
    });
    woken as u64 * expert_bytes(workers, gated)
}

/// `activation(gate x, up x)` for each place of the groups, encoded for `down` as it is made.
fn activate<'b>(
    workers: &mut Workers<'_>,
    gated: Gated,
    x: Input<'_>,
    groups: &Groups,
    [input_buffer, hidden_buffer]: [&'b mut [u8]; 2],
) -> Activations<'b> {
    let input = workers.encode(x, input_buffer, [gated.gate, gated.up].into_iter());
    let hidden = workers.activations(hidden_buffer, groups.rows.len(), [gated.down].into_iter());
    let (isa, graph, files) = (workers.isa, workers.graph, &workers.tensors.files);
    let (width, biases) = (graph[gated.gate].rows, biases(workers, gated));
    let strips = width.div_ceil(STRIP_ROWS);
    workers.team.run(groups.groups.len() * strips, |piece, scratch| {
        let (group, columns) = (&groups.groups[piece / strips], block(piece % strips, STRIP_ROWS, width));
        let rows = &groups.rows[group.places.clone()];
        let [gate, up] = scratch.strips.each_mut().map(|strips| &mut strips[..rows.len()]);
        let parts = [(gated.gate, &mut *gate), (gated.up, &mut *up)].map(|(tensor, out)| StripOf {
            weight: files.matrix(graph, tensor, group.expert),
            first: columns.start,
            out,
        });
        multiply(parts, &input, rows, &mut scratch.panel);
        for (strips, bias) in [&mut *gate, &mut *up].into_iter().zip(biases.into_iter().flatten()) {
            strips.iter_mut().for_each(|strip| add_bias(strip, &bias[group.expert * width..][columns.clone()]));
        }
        apply_gate(isa, gated.activation, gate, up);
        for (place, strip) in group.places.clone().zip(gate) {
            // SAFETY: each group and strip is one piece's, and nothing multiplies `hidden` yet.
            unsafe { hidden.write_part(place, columns.start, &strip.0[..columns.len()]) };
        }
    });
    if hidden.needs_finishing() {
        // SAFETY: each row goes to one thread, and nothing multiplies `hidden` yet.
        workers.for_rows(groups.rows.len(), |place| unsafe { hidden.finish(place) });
    }
    hidden
}
