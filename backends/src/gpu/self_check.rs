//! A GPU's self-check at first use: a matrix product and attention, compared with the CPU's results.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use offload_kernels::{
    Attention, Format, KvFormat, Pairing, Phase, Weight,
    cpu::dequantize,
    gpu::{
        Attend, FEW_ROWS, Kernel, KvCache, Matrix, Multiply, Prepare, Product, Rotate, RowEntry, Slice, partials_bytes,
        quantized_bytes,
    },
};

use super::{GpuCommand, GpuDevice};
use crate::BackendError;

/// The most common format, so that the driver seldom compiles kernels for the check alone.
pub(super) const FORMAT: Format = Format::Q4_K;

/// A device under its self-check.
struct GpuSelfCheck<'a>(&'a mut dyn GpuDevice);

/// Fails unless products and attention, in both phases, give what the CPU computes.
pub fn check(device: &mut dyn GpuDevice) -> Result<(), BackendError> {
    let mut gpu = GpuSelfCheck(device);
    gpu.check_products()?;
    gpu.check_attention()?;
    device.clear()
}

/// Numbers between -1 and 1 with no short period.
fn varied(count: usize) -> Vec<f32> {
    (0..count).map(|index| (index * index % 251) as f32 / 125.0 - 1.0).collect()
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// The kernels that quantize `input`, and multiply it by `matrix`.
pub(super) fn product_kernels(
    phase: Phase,
    rows: usize,
    matrix: Matrix,
    [input, quantized, out]: [Slice; 3],
) -> [Kernel; 2] {
    let quantized = Some(quantized);
    let products = vec![Product::plain(matrix, out)];
    [
        Kernel::Prepare(Prepare { input, rows, width: matrix.columns, sum: None, norm: None, quantized }),
        Kernel::Multiply(Multiply { phase, rows, input, quantized, products, codebooks: None, routed: None }),
    ]
}

impl GpuSelfCheck<'_> {
    fn run(&mut self, commands: &[GpuCommand]) -> Result<(), BackendError> {
        let submission = self.0.submit(commands)?;
        self.0.wait(submission)
    }

    fn upload<T: Pod>(&mut self, values: &[T]) -> Result<Slice, BackendError> {
        let (to, from) = (self.0.allocate(size_of_val(values))?, self.0.allocate_inbound(size_of_val(values))?);
        self.0.write(from, 0, cast_slice(values))?;
        self.run(&[GpuCommand::Receive { from, offset: 0, to }])?;
        Ok(to)
    }

    /// Fails unless `kernels` write what is `expected` to the buffer that they are given.
    fn expect(
        &mut self,
        what: &str,
        expected: &[f32],
        kernels: impl Fn(Slice) -> [Kernel; 2],
    ) -> Result<(), BackendError> {
        let mut found = vec![f32::NAN; expected.len()];
        let (from, to) = (self.upload(&found)?, self.0.allocate_outbound(4 * found.len())?);
        let [first, second] = kernels(from).map(GpuCommand::Run);
        self.run(&[first, second, GpuCommand::Send { from, to, offset: 0 }])?;
        self.0.read(to, 0, cast_slice_mut(&mut found))?;
        let error: f32 = found.iter().zip(expected).map(|(found, expected)| (found - expected).powi(2)).sum();
        let close = error <= 1e-3 * dot(expected, expected);
        if close { Ok(()) } else { Err(BackendError::Failed(format!("its {what} differ from the CPU's"))) }
    }

    fn check_products(&mut self) -> Result<(), BackendError> {
        let (rows, outputs, columns) = (FEW_ROWS + 1, 20, 512);
        let mut bytes: Vec<u8> =
            (0..outputs * FORMAT.row_bytes(columns)).map(|index| (index * index / 7) as u8).collect();
        // Each block's scale and minimum: 2^-8 and 2^-5.
        bytes.chunks_mut(FORMAT.block_bytes()).for_each(|block| block[..4].copy_from_slice(&[0, 0x1c, 0, 0x28]));
        let (x, mut weights) = (varied(rows * columns), vec![0.0; outputs * columns]);
        for (row, values) in weights.chunks_mut(columns).enumerate() {
            dequantize(Weight::new(FORMAT, outputs, columns, &bytes), row, values);
        }
        let expected = x.chunks(columns).flat_map(|x| weights.chunks(columns).map(move |row| dot(row, x)));
        let expected: Vec<f32> = expected.collect();
        let matrix = Matrix {
            data: self.upload(&bytes)?,
            format: FORMAT,
            rows: outputs,
            columns,
            scale_tile: None,
            is_scattered: false,
        };
        let (input, quantized) = (self.upload(&x)?, self.0.allocate(quantized_bytes(rows, columns))?);
        // Each of these has a kernel of its own.
        for (phase, rows) in [(Phase::Prefill, rows), (Phase::Decode, rows), (Phase::Decode, 1)] {
            let expected = &expected[..rows * outputs];
            self.expect("matrix products", expected, |out| {
                product_kernels(phase, rows, matrix, [input, quantized, out])
            })?;
        }
        Ok(())
    }

    fn check_attention(&mut self) -> Result<(), BackendError> {
        let (rows, dim) = (5, 64);
        let shape = Attention {
            heads: 1,
            kv_heads: 1,
            head_dim: dim,
            value_dim: dim,
            scale: 0.25,
            window: None,
            is_causal: true,
        };
        // It serves as queries, keys and values, and is turned by no angle.
        let x = varied(rows * dim);
        let expected = (0..rows).flat_map(|row| {
            let (query, seen) = (&x[row * dim..][..dim], x.chunks(dim).take(row + 1));
            let weights: Vec<f32> = seen.clone().map(|key| (shape.scale * dot(query, key)).exp()).collect();
            let total: f32 = weights.iter().sum();
            (0..dim).map(move |at| seen.clone().zip(&weights).map(|(value, weight)| value[at] * weight / total).sum())
        });
        let expected: Vec<f32> = expected.collect();
        let entries =
            Vec::from_iter((0..rows as u32).map(|position| RowEntry { token: 0, position, pages: 0, ahead: 0 }));
        let (row_table, page_table, q) = (self.upload(&entries)?, self.upload(&[0_u32])?, self.upload(&x)?);
        let angles = self.upload(&[[1.0_f32; 32], [0.0; 32]].repeat(rows))?;
        let plane = shape.kv_shape(KvFormat::F16).plane_bytes();
        let cache =
            KvCache { keys: self.0.allocate(plane)?, values: self.0.allocate(plane)?, format: KvFormat::F16, shape };
        let (queries, partials) = (self.0.allocate(q.bytes)?, self.0.allocate(partials_bytes(&shape))?);
        let (pairing, head_norms) = (Pairing::Halves, [None; 2]);
        let rotate = Rotate {
            q,
            new_kv: Some([q, q]),
            head_norms,
            rotary: dim,
            angles,
            pairing,
            row_table,
            picks: None,
            page_table,
            rows,
            cache,
            queries,
        };
        [Phase::Prefill, Phase::Decode].into_iter().try_for_each(|phase| {
            let attend = |out| Attend {
                phase,
                queries,
                row_table,
                picks: None,
                page_table,
                rows,
                cache,
                sinks: None,
                partials,
                out,
            };
            self.expect("results of attention", &expected, |out| {
                [Kernel::Rotate(rotate.clone()), Kernel::Attend(attend(out))]
            })
        })
    }
}
