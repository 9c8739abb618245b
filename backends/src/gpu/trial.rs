//! A device's first use: a short check against the CPU's arithmetic, and a measure of its speed.

use std::time::Instant;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use offload_kernels::{
    Attention, Format, KvFormat, Pairing, Phase, Weight,
    cpu::dequantize,
    gpu::{
        Attend, FEW_ROWS, Kernel, KvCache, Matrix, Multiply, Prepare, Product, Rotate, RowEntry, Slice, partials_bytes,
        quantized_bytes,
    },
};
use offload_placement::Link;

use super::{Command, Device};
use crate::BackendError;

/// The most common format, so that the driver seldom compiles kernels for the trial alone.
const FORMAT: Format = Format::Q4_K;
const PHASES: [Phase; 2] = [Phase::Prefill, Phase::Decode];

/// What a device reaches with our kernels.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Speeds {
    /// Reading weights in a decode product.
    pub read_bytes_per_s: f64,
    /// Multiplications and additions in a prefill product.
    pub ops_per_s: f64,
    /// The way to the host.
    pub link: Link,
    /// The largest buffer that its API can allocate and bind.
    pub max_buffer_bytes: u64,
}

impl Speeds {
    /// An old integrated GPU, which is assumed until a device has been timed.
    pub const SLOW_GPU: Speeds = Speeds {
        read_bytes_per_s: 1e10,
        ops_per_s: 2.5e11,
        link: Link { bytes_per_s: 1e9, latency_s: 1e-4 },
        max_buffer_bytes: u64::MAX,
    };

    /// The time that each Q4_K weight takes for a prompt of 512 tokens and an answer of 128.
    pub fn request_seconds(&self) -> f64 {
        let weight_bytes = FORMAT.block_bytes() as f64 / FORMAT.block_weights() as f64;
        512.0 * 2.0 / self.ops_per_s + 128.0 * weight_bytes / self.read_bytes_per_s
    }
}

/// A device while it is checked or timed.
struct Trial<'a>(&'a mut dyn Device);

/// Fails unless products and attention, in both phases, give what the CPU computes.
pub fn check(device: &mut dyn Device) -> Result<(), BackendError> {
    let mut trial = Trial(device);
    trial.check_products()?;
    trial.check_attention()?;
    device.clear()
}

/// Times a few large operations, which takes some tens of milliseconds.
pub fn measure(device: &mut dyn Device) -> Result<Speeds, BackendError> {
    let speeds = Trial(device).measure()?;
    device.clear().map(|()| speeds)
}

/// Numbers between -1 and 1 with no short period.
fn varied(count: usize) -> Vec<f32> {
    (0..count).map(|index| (index * index % 251) as f32 / 125.0 - 1.0).collect()
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

impl Trial<'_> {
    fn run(&mut self, commands: &[Command]) -> Result<(), BackendError> {
        let submission = self.0.submit(commands)?;
        self.0.wait(submission)
    }

    fn filled<T: Pod>(&mut self, values: &[T]) -> Result<Slice, BackendError> {
        let (to, from) = (self.0.allocate(size_of_val(values))?, self.0.allocate_inbound(size_of_val(values))?);
        self.0.write(from, 0, cast_slice(values))?;
        self.run(&[Command::Receive { from, offset: 0, to }]).map(|()| to)
    }

    /// Runs `kernels`, which get somewhere to put their result.
    fn expect(
        &mut self,
        what: &str,
        expected: &[f32],
        kernels: impl Fn(Slice) -> [Kernel; 2],
    ) -> Result<(), BackendError> {
        let mut found = vec![f32::NAN; expected.len()];
        let (from, to) = (self.filled(&found)?, self.0.allocate_outbound(4 * found.len())?);
        let [first, second] = kernels(from).map(Command::Run);
        self.run(&[first, second, Command::Send { from, to, offset: 0 }])?;
        self.0.read(to, 0, cast_slice_mut(&mut found))?;
        let error: f32 = found.iter().zip(expected).map(|(found, expected)| (found - expected).powi(2)).sum();
        let close = error <= 1e-3 * dot(expected, expected);
        if close { Ok(()) } else { Err(BackendError::Failed(format!("its {what} differ from the CPU's"))) }
    }

    /// Rounds `input`, and multiplies it by `matrix`.
    fn product(phase: Phase, rows: usize, matrix: Matrix, [input, quantized, out]: [Slice; 3]) -> [Kernel; 2] {
        let quantized = Some(quantized);
        let products = vec![Product::plain(matrix, out)];
        [
            Kernel::Prepare(Prepare { input, rows, width: matrix.columns, sum: None, norm: None, quantized }),
            Kernel::Multiply(Multiply { phase, rows, input, quantized, products, codebooks: None, routed: None }),
        ]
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
            data: self.filled(&bytes)?,
            format: FORMAT,
            rows: outputs,
            columns,
            scale_tile: None,
            is_scattered: false,
        };
        let (input, quantized) = (self.filled(&x)?, self.0.allocate(quantized_bytes(rows, columns))?);
        // Each of these has a kernel of its own.
        [(Phase::Prefill, rows), (Phase::Decode, rows), (Phase::Decode, 1)].into_iter().try_for_each(|(phase, rows)| {
            let expected = &expected[..rows * outputs];
            self.expect("matrix products", expected, |out| Self::product(phase, rows, matrix, [input, quantized, out]))
        })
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
        let (row_table, page_table, q) = (self.filled(&entries)?, self.filled(&[0_u32])?, self.filled(&x)?);
        let angles = self.filled(&[[1.0_f32; 32], [0.0; 32]].repeat(rows))?;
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
        PHASES.into_iter().try_for_each(|phase| {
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

    /// The best of three runs, since the first finds the card's clocks low.
    fn seconds(&mut self, commands: &[Command]) -> Result<f64, BackendError> {
        let recording = self.0.record(commands)?;
        (0..3).try_fold(f64::MAX, |least, _| {
            let (start, submission) = (Instant::now(), self.0.replay(recording)?);
            self.0.wait(submission).map(|()| start.elapsed().as_secs_f64().min(least))
        })
    }

    fn measure(&mut self) -> Result<Speeds, BackendError> {
        // The weights outgrow a card's caches. What they hold does not matter.
        let (outputs, columns, rows, link_bytes) = (48 << 10, 4096, 256, 8 << 20);
        let data = self.0.allocate(outputs * FORMAT.row_bytes(columns))?;
        let [input, quantized, out] =
            [self.0.allocate(link_bytes)?, self.0.allocate(link_bytes)?, self.0.allocate(link_bytes)?];
        let (from, to) = (self.0.allocate_inbound(link_bytes)?, self.0.allocate_outbound(4)?);
        let word = input.part(0, 4);
        let latency_s = self
            .seconds(&[Command::Receive { from, offset: 0, to: word }, Command::Send { from: word, to, offset: 0 }])?;
        let mut beyond_latency =
            |commands: &[Command]| self.seconds(commands).map(|all| (all - latency_s).max(all / 2.0));
        let mut product = |phase, rows, outputs| {
            let matrix = Matrix { data, format: FORMAT, rows: outputs, columns, scale_tile: None, is_scattered: false };
            beyond_latency(&Self::product(phase, rows, matrix, [input, quantized, out]).map(Command::Run))
        };
        let read_bytes_per_s = data.bytes as f64 / product(Phase::Decode, 1, outputs)?;
        let ops_per_s = 2.0 * (rows * 2 * columns * columns) as f64 / product(Phase::Prefill, rows, 2 * columns)?;
        let bytes_per_s = link_bytes as f64 / beyond_latency(&[Command::Receive { from, offset: 0, to: input }])?;
        let max_buffer_bytes = self.0.max_buffer_bytes() as u64;
        let link = Link { bytes_per_s, latency_s };
        Ok(Speeds { read_bytes_per_s, ops_per_s, link, max_buffer_bytes })
    }
}
