//! Runs linear layers: multiplies all rows by one or more matrices, on all threads.

use offload_kernels::{
    Weight,
    cpu::{Activations, WeightStrip, multiply},
};

use super::{
    matmul_split::MatmulSplit,
    memory::{SharedTable, block},
    workers::Workers,
};

/// The most matrices that share one operation's pieces. More take turns.
pub(super) const MAX_FUSED_MATRICES: usize = 4;

/// How many rows ahead a strip's place in the output is fetched. Its rows lie too far apart for the processor to guess.
pub(super) const STORES_AHEAD: usize = 16;

/// One matrix of a linear layer, and where its product goes: `out = scale * (weight x) + bias`.
#[derive(Clone, Copy)]
pub(crate) struct LinearOutput<'a> {
    pub weight: Weight<'a>,
    pub scale: f32,
    pub bias: Option<&'a [f32]>,
    /// Written by nothing else meanwhile.
    pub out: SharedTable<'a, f32>,
    /// The column of `out` that the matrix's first row makes.
    pub first: usize,
}

/// Which of several lists with these `lengths` holds item `index` of them all, and the item's place in it.
pub(super) fn find_in_lists(lengths: impl Iterator<Item = usize>, mut index: usize) -> Option<(usize, usize)> {
    for (list, length) in lengths.enumerate() {
        if index < length {
            return Some((list, index));
        }
        index -= length;
    }
    None
}

/// Multiplies the first `rows` of `input` by each target. Returns the bytes of weights read.
pub(crate) fn project<'a>(
    workers: &mut Workers<'_>,
    input: &Activations<'_>,
    rows: usize,
    targets: impl IntoIterator<Item = LinearOutput<'a>>,
) -> u64 {
    let mut targets = targets.into_iter().peekable();
    let row_indices = workers.row_indices;
    let mut bytes = 0;
    while targets.peek().is_some() {
        let together: [_; MAX_FUSED_MATRICES] = std::array::from_fn(|_| targets.next());
        let outputs = together.iter().flatten().map(|target| target.weight.rows()).sum();
        let split = MatmulSplit::new(workers.team.threads(), rows, outputs);
        let pieces_of = |target: &LinearOutput<'_>| split.pieces(target.weight.rows());
        let pieces: usize = together.iter().flatten().map(pieces_of).sum();
        bytes += together.iter().flatten().map(|target| target.weight.bytes().len() as u64).sum::<u64>();
        workers.team.run(split.blocks(rows) * pieces, |piece, scratch| {
            let rows = block(piece / pieces, split.block_rows, rows);
            let (index, own_piece) = find_in_lists(together.iter().flatten().map(pieces_of), piece % pieces)
                .expect("a target has the piece");
            let mut rest = together[index..].iter().flatten();
            let target @ &LinearOutput { weight, scale, bias, out, first } = rest.next().expect("it was located");
            // Within a matrix, the next piece's strips follow this one's.
            let following = rest.next().filter(|_| own_piece + 1 == pieces_of(target)).map(|next| next.weight);
            let strips = split.strips(own_piece, weight.rows());
            let parts = strips.clone().zip(split.starts(following)).zip(&mut scratch.strips);
            let parts =
                parts.map(|((outputs, next), out)| WeightStrip { weight, outputs, next, out: &mut out[..rows.len()] });
            multiply(parts, input, &row_indices[rows.clone()], &mut scratch.panel);
            for (columns, products) in strips.zip(&scratch.strips) {
                let places = first + columns.start..first + columns.end;
                for (row, product) in rows.clone().zip(products) {
                    out.prefetch(row + STORES_AHEAD, places.clone());
                    // SAFETY: each block of rows and strip of columns is one piece's.
                    let out = unsafe { out.cells(row, places.clone()) };
                    product.store(scale, out);
                    if let Some(bias) = bias {
                        out.iter_mut().zip(&bias[columns.clone()]).for_each(|(out, bias)| *out += bias);
                    }
                }
            }
        });
    }
    bytes
}
