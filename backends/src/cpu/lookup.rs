//! Runs embedding lookups, of tokens and of n-grams.

use offload_kernels::{Weight, cpu::dequantize};
use offload_placement::{Lookup, Node, Op, Tensor};

use super::nodes::SegmentRun;
use crate::Batch;

/// Where a batch's `row` finds its `read`-th embedding in `table`: the matrix, and the row in that.
pub(crate) fn locate(op: &Op, table: &Tensor, batch: &Batch, [row, read]: [usize; 2]) -> [usize; 2] {
    let token = batch.rows[row].token;
    let index = match op {
        Op::NgramEmbed { hash, .. } => hash.row(read, token, &batch.earlier_tokens[row]),
        _ => u64::from(token),
    };
    [index / table.rows as u64, index % table.rows as u64].map(|place| place as usize)
}

impl SegmentRun<'_> {
    /// Runs a lookup. For a table on disk, `fetched` has the rows that it reads, in order. Returns their bytes.
    pub fn look_up(&mut self, node: &Node, fetched: Option<&[u8]>) -> u64 {
        let Self { workers, values, batch, .. } = self;
        let Lookup { table: id, reads } = node.op.lookup().expect("the node is a lookup");
        let program = workers.program;
        let files = &workers.tensors.files;
        let rows = batch.rows.len();
        let (table, out) = (&program[id], values.output(node.outputs[0]));
        let scale = match node.op {
            Op::Embed { scale, .. } => scale,
            Op::NgramEmbed { scale: Some(scale), .. } => workers.vector(scale)[0],
            _ => 1.0,
        };
        let fetched = fetched.map(|bytes| Weight::new(table.format, rows * reads, table.columns, bytes));
        workers.for_rows(rows, |row| {
            // SAFETY: each row goes to one thread.
            let out = unsafe { out.row(row) };
            for (read, part) in out.chunks_mut(table.columns).enumerate() {
                if let Some(fetched) = fetched {
                    dequantize(fetched, row * reads + read, part);
                } else {
                    let [matrix, stored_row] = locate(&node.op, table, batch, [row, read]);
                    dequantize(files.matrix(program, id, matrix), stored_row, part);
                }
            }
            out.iter_mut().for_each(|value| *value *= scale);
        });
        (rows * reads * table.row_bytes()) as u64
    }
}
