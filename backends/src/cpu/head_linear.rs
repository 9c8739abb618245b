//! Multiplies each head of a row by a matrix of its own, as latent attention does around its cache.

use bytemuck::cast_slice_mut;
use offload_kernels::cpu::{Activations, WeightStrip, multiply};
use offload_placement::{CpuWorkspace, TensorId};

use super::{
    linear::{LinearOutput, project},
    matmul_split::MatmulSplit,
    memory::{InputRows, SharedTable, block},
    workers::{BLOCK_ROWS, ScratchBuffer, Workers},
};

/// Multiplies each head of `x` by its matrix of `stack`. Returns the bytes of weights read.
pub(super) fn project_heads(
    workers: &mut Workers<'_>,
    buffer: &mut [u8],
    stack: TensorId,
    scale: f32,
    x: InputRows<'_>,
    out: SharedTable<'_, f32>,
) -> u64 {
    let (tensor, rows) = (&workers.program[stack], x.rows());
    if tensor.columns <= CpuWorkspace::NARROW_HEAD {
        return project_narrow_heads(workers, stack, scale, x, out);
    }
    // Such heads are few and large, so all threads share each.
    for head in 0..tensor.matrices {
        let input = workers.activations(buffer, rows, [stack].into_iter());
        // SAFETY: each row goes to one thread, and nothing multiplies meanwhile.
        workers.for_rows(rows, |row| unsafe { input.write(row, &x.row(row)[block(head, tensor.columns, x.width)]) });
        let target =
            LinearOutput { weight: workers.matrix(stack, head), scale, bias: None, out, first: head * tensor.rows };
        project(workers, &input, rows, [target]);
    }
    tensor.bytes()
}

/// The matrices are small, so a piece encodes its own rows of one head.
fn project_narrow_heads(
    workers: &mut Workers<'_>,
    stack: TensorId,
    scale: f32,
    x: InputRows<'_>,
    out: SharedTable<'_, f32>,
) -> u64 {
    let Workers { isa, phase, program, tensors, row_indices, .. } = *workers;
    let (tensor, rows) = (&program[stack], x.rows());
    let max_rows = BLOCK_ROWS.min(size_of::<ScratchBuffer>() / Activations::row_bytes(tensor.columns, [tensor.format]));
    let blocks = rows.div_ceil(max_rows);
    let split = MatmulSplit::whole_strips(1, rows, tensor.rows);
    workers.team.run(tensor.matrices * blocks, |piece, scratch| {
        let head = piece / blocks;
        let rows = block(piece % blocks, rows.div_ceil(blocks), rows);
        let size = [rows.len(), tensor.columns];
        let input = Activations::new(cast_slice_mut(&mut scratch.buffer), isa, phase, size, [tensor.format]);
        for (index, row) in rows.clone().enumerate() {
            // SAFETY: the buffer is this thread's.
            unsafe { input.write(index, &x.row(row)[block(head, tensor.columns, x.width)]) };
        }
        let weight = tensors.files.matrix(program, stack, head);
        for piece in 0..split.pieces(tensor.rows) {
            let strips = split.strips(piece, tensor.rows);
            let parts = strips.clone().zip(&mut scratch.strips);
            let parts =
                parts.map(|(outputs, out)| WeightStrip { weight, outputs, next: None, out: &mut out[..rows.len()] });
            multiply(parts, &input, &row_indices[..rows.len()], &mut scratch.panel);
            for (columns, products) in strips.zip(&scratch.strips) {
                let start = head * tensor.rows;
                for (row, product) in rows.clone().zip(products) {
                    // SAFETY: each head and block of rows is one piece's.
                    let out = unsafe { out.cells(row, start + columns.start..start + columns.end) };
                    product.store(scale, out);
                }
            }
        }
    });
    tensor.bytes()
}
