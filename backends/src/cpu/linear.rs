//! Products of every row with whole matrices.

use offload_kernels::{
    Weight,
    cpu::{Activations, STRIP_ROWS, multiply},
};

use super::{
    memory::{Table, block},
    workers::{BLOCK_ROWS, Workers},
};

/// The most matrices that share one operation's pieces. More take turns.
pub(super) const MOST_TOGETHER: usize = 4;

/// `out = scale * (weight x) + bias`.
#[derive(Clone, Copy)]
pub(super) struct Target<'a> {
    pub weight: Weight<'a>,
    pub scale: f32,
    pub bias: Option<&'a [f32]>,
    /// Written by nothing else meanwhile.
    pub out: Table<'a, f32>,
}

/// Multiplies the first `rows` of `input` by each target. Returns the bytes of weights read.
pub(super) fn project<'a>(
    workers: &mut Workers<'_>,
    input: &Activations<'_>,
    rows: usize,
    targets: impl IntoIterator<Item = Target<'a>>,
) -> u64 {
    let (mut targets, counting, mut bytes) = (targets.into_iter().peekable(), workers.counting, 0);
    while targets.peek().is_some() {
        let together: [_; MOST_TOGETHER] = std::array::from_fn(|_| targets.next());
        let strips_of = |target: &Target<'_>| target.weight.rows().div_ceil(STRIP_ROWS);
        let strips: usize = together.iter().flatten().map(strips_of).sum();
        bytes += together.iter().flatten().map(|target| target.weight.bytes().len() as u64).sum::<u64>();
        workers.team.run(rows.div_ceil(BLOCK_ROWS) * strips, |piece, scratch| {
            let (rows, mut strip) = (block(piece / strips, BLOCK_ROWS, rows), piece % strips);
            let mut candidates = together.iter().flatten();
            let target =
                candidates.find(|target| strip.checked_sub(strips_of(target)).map(|rest| strip = rest).is_none());
            let Target { weight, scale, bias, out } = *target.expect("a strip belongs to a target");
            let (columns, products) = (block(strip, STRIP_ROWS, weight.rows()), &mut scratch.strips[0][..rows.len()]);
            multiply(weight, columns.start, input, &counting[rows.clone()], products, &mut scratch.panel);
            for (row, product) in rows.zip(products) {
                // SAFETY: each block of rows and strip of columns is one piece's.
                let out = unsafe { out.cells(row, columns.clone()) };
                out.iter_mut().zip(&product.0).for_each(|(out, product)| *out = scale * product);
                if let Some(bias) = bias {
                    out.iter_mut().zip(&bias[columns.clone()]).for_each(|(out, bias)| *out += bias);
                }
            }
        });
    }
    bytes
}
