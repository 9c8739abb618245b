//! Times the kernel for every format and phase on one core, and prints its share of that core's limit.
//!
//!     cargo bench -p offload-kernels -- [avx2] [Q4_K ...] [decode | prefill] [ROWS ...] [columns=2048]

use std::time::Instant;

use bytemuck::{Zeroable, cast_slice_mut};
use offload_kernels::{
    Format, Phase, Weight,
    cpu::{Activations, Isa, IsaLevel, MatmulKernel, Panel, STRIP_ROWS, Strip, WeightStrip, multiply, roofline},
};

/// More than any last-level cache that one core can use.
const POOL_BYTES: usize = 512 << 20;
/// Each figure is the best of these many runs.
const RUNS: usize = 16;
/// About how many weights a run multiplies by one row.
const RUN_WEIGHTS: usize = 1 << 25;

/// The cases to time, as the command line chose them.
struct BenchCases {
    isas: Vec<Isa>,
    formats: Vec<Format>,
    phases: Vec<Phase>,
    rows: Vec<usize>,
    columns: usize,
}

impl BenchCases {
    fn parse(words: impl Iterator<Item = String>) -> Result<BenchCases, String> {
        let (formats, phases, rows) = Default::default();
        let mut chosen = BenchCases { isas: vec![Isa::available()[0]], formats, phases, rows, columns: 2048 };
        for word in words {
            if let Some(&format) = Format::ALL.iter().find(|format| format.name().eq_ignore_ascii_case(&word)) {
                chosen.formats.push(format);
            } else if let Ok(level) = word.parse::<IsaLevel>() {
                chosen.isas = Isa::available().into_iter().filter(|isa| isa.level() == level).collect();
                chosen.isas.first().ok_or(format!("this processor lacks {word}"))?;
            } else if let Ok(rows @ 1..=4096) = word.parse() {
                chosen.rows.push(rows);
            } else if let Some(Ok(columns @ 1..=65536)) = word.strip_prefix("columns=").map(str::parse) {
                chosen.columns = columns;
            } else {
                match word.as_str() {
                    "decode" => chosen.phases.push(Phase::Decode),
                    "prefill" => chosen.phases.push(Phase::Prefill),
                    "--bench" => {}
                    _ => return Err(format!("`{word}` is not a format, an instruction set, a phase or a size")),
                }
            }
        }
        Ok(chosen)
    }
}

fn or_default<'a, T>(chosen: &'a [T], default: &'a [T]) -> &'a [T] {
    if chosen.is_empty() { default } else { chosen }
}

/// A buffer larger than any CPU cache, handed out in turn so that weights always come from RAM.
struct UncachedBytes {
    bytes: Vec<u8>,
    used: usize,
}

impl UncachedBytes {
    fn new() -> UncachedBytes {
        // Any two of these bytes make a small finite float.
        let mut rng = fastrand::Rng::with_seed(0);
        let page: Vec<u8> = (0..1 << 16).map(|_| rng.u8(0x20..0x3C)).collect();
        UncachedBytes { bytes: page.repeat(POOL_BYTES / page.len()), used: 0 }
    }

    fn take(&mut self, count: usize) -> &[u8] {
        if self.used + count > self.bytes.len() {
            self.used = 0;
        }
        self.used += count;
        &self.bytes[self.used - count..self.used]
    }
}

/// The best rate of `work`, which returns how much it did.
fn per_second(mut work: impl FnMut() -> usize) -> f64 {
    let rates = (0..RUNS).map(|_| {
        let start = Instant::now();
        work() as f64 / start.elapsed().as_secs_f64()
    });
    rates.fold(0.0, f64::max)
}

/// Multiplies as the CPU tier does: a strip from each half of the matrix at a time.
fn weights_per_second(
    isa: Isa,
    format: Format,
    phase: Phase,
    [rows, columns]: [usize; 2],
    pool: &mut UncachedBytes,
) -> f64 {
    let mut buffer =
        vec![Strip::zeroed(); (rows * Activations::row_bytes(columns, [format])).div_ceil(size_of::<Strip>())];
    let input = Activations::new(cast_slice_mut(&mut buffer), isa, phase, [rows, columns], [format]);
    let values: Vec<f32> = (0..columns).map(|column| (column as f32).sin()).collect();
    for row in 0..rows {
        #[allow(unsafe_code)]
        // SAFETY: no other thread has the activations.
        unsafe {
            input.write(row, &values)
        };
    }
    let row_numbers: Vec<u32> = (0..rows as u32).collect();
    let mut panel = bytemuck::zeroed_box::<Panel>();
    let mut outs = [vec![Strip::zeroed(); rows], vec![Strip::zeroed(); rows]];
    let half = (RUN_WEIGHTS / rows.div_ceil(16) / columns / 2).next_multiple_of(STRIP_ROWS);
    per_second(|| {
        let weight = Weight::new(format, 2 * half, columns, pool.take(2 * half * format.row_bytes(columns)));
        for first in (0..half).step_by(STRIP_ROWS) {
            let starts = [first, half + first].into_iter().zip(&mut outs);
            let strips =
                starts.map(|(start, out)| WeightStrip { weight, outputs: start..start + STRIP_ROWS, next: None, out });
            multiply(strips, &input, &row_numbers, &mut panel);
        }
        2 * half * columns
    })
}

fn main() -> Result<(), String> {
    let chosen = BenchCases::parse(std::env::args().skip(1))?;
    let mut pool = UncachedBytes::new();
    for &isa in &chosen.isas {
        print_table(isa, &chosen, &mut pool);
    }
    Ok(())
}

fn print_table(isa: Isa, chosen: &BenchCases, pool: &mut UncachedBytes) {
    let bytes_per_second = per_second(|| {
        roofline::read_all(isa, pool.take(RUN_WEIGHTS));
        RUN_WEIGHTS
    });
    println!("{isa}: one core reads {:.1} GB/s", bytes_per_second / 1e9);
    println!("{:18} {:8} {:8} {:>4} {:>12} {:>6}  limit", "kernel", "format", "phase", "rows", "G weights/s", "share");
    for &phase in or_default(&chosen.phases, &[Phase::Decode, Phase::Prefill]) {
        let usual_rows = if phase == Phase::Decode { [1, 4, 8] } else { [1, 16, 256] };
        for &format in or_default(&chosen.formats, Format::ALL) {
            let columns = chosen.columns.next_multiple_of(format.block_weights());
            let memory_limit = bytes_per_second * columns as f64 / format.row_bytes(columns) as f64;
            let multiply_adds = per_second(|| roofline::multiply_in_registers(isa, format, phase, 4 * RUN_WEIGHTS));
            for &rows in or_default(&chosen.rows, &usual_rows) {
                let rate = weights_per_second(isa, format, phase, [rows, columns], pool);
                let limit = memory_limit.min(multiply_adds / rows as f64);
                println!(
                    "{:18} {format:8} {:8} {rows:4} {:12.2} {:5.0}%  {}",
                    MatmulKernel::of(isa, format, phase).name,
                    format!("{phase:?}").to_lowercase(),
                    rate / 1e9,
                    100.0 * rate / limit,
                    if limit == memory_limit { "memory" } else { "arithmetic" },
                );
            }
        }
    }
}
