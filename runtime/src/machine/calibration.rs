//! Benchmarks the CPU's kernels, by running small synthetic models through the engine.

use std::{
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use offload_backends::{
    Extent, MappedFile, Weights,
    cpu::{CpuBackend, Processor},
};
use offload_kernels::{Attention, Format, KvFormat, Pairing, Phase, Rope, Routing};
use offload_placement::{
    AttentionRates, BatchLoad, Device, DeviceId, FormatRates, GatedFfn, Hardware, Limits, Norm, Op, Placement, Port,
    Program, Projection, Rates, Role, Tensor, TensorId, ValueId, lower,
};
use rayon::prelude::*;

use crate::{
    Error,
    engine::{Engine, EngineError, Input, Logits, SequenceId},
};

/// The format of the model from which the overheads of nodes and values are measured.
pub(super) const LAYER_FORMAT: Format = Format::Q4_0;
const COLUMNS: usize = 2048;
const FEW_ROWS: usize = 16;
/// Attention is timed on the last rows of this context.
const DEPTH: usize = 1024;
const ATTENDING_ROWS: usize = 128;

/// The line through two points, as its value at zero and its slope. Noise makes neither negative.
fn fit_line([(x0, y0), (x1, y1)]: [(f64, f64); 2]) -> [f64; 2] {
    let slope = ((y1 - y0) / (x1 - x0)).clamp(0.0, (y0 / x0).min(y1 / x1));
    [((y0 + y1 - slope * (x0 + x1)) / 2.0).max(0.0), slope]
}

/// A synthetic model under construction. Its tensors follow each other in the benchmark's memory, and wrap around.
struct SyntheticModel<'a> {
    memory: &'a Arc<MappedFile>,
    program: Program,
    weights: Weights,
    bytes: usize,
}

impl SyntheticModel<'_> {
    fn is_full(&self) -> bool {
        self.bytes >= self.memory.bytes().len() / 8 * 7
    }

    fn tensor(&mut self, format: Format, [matrices, rows, columns]: [usize; 3]) -> TensorId {
        let (size, room) = (rows * format.row_bytes(columns), self.memory.bytes().len());
        let extents = (0..matrices).map(|_| {
            let offset = (self.bytes % room).min(room - size);
            self.bytes += size.next_multiple_of(64);
            Extent::new(self.memory, offset)
        });
        let extents = extents.collect();
        self.weights.0.push(extents);
        let (name, role) = (self.weights.0.len().to_string(), Role::Ffn);
        self.program.add_tensor(Tensor { name, role, format, matrices, rows, columns, scale_tile: None })
    }

    fn push(&mut self, op: Op, inputs: &[ValueId]) -> ValueId {
        self.program.push::<1>(op, inputs)[0]
    }

    fn input(&mut self, width: usize) -> ValueId {
        // With BF16 here, attention is timed as it runs in the models that people use.
        let table = self.tensor(Format::BF16, [1, 2, width]);
        self.push(Op::Embed { table, scale: 1.0 }, &[])
    }

    fn linear<const N: usize>(&mut self, format: Format, x: ValueId, rows: [usize; N]) -> [ValueId; N] {
        let columns = self.program[x].width;
        let projections = rows.map(|rows| Projection { weight: self.tensor(format, [1, rows, columns]), bias: None });
        self.program.push(Op::Linear { projections: projections.into(), scale: 1.0 }, &[x])
    }

    fn norm(&mut self, x: ValueId) -> ValueId {
        let weight = self.tensor(Format::F16, [1, 1, self.program[x].width]);
        self.push(Op::Norm(Norm { weight, eps: 1e-5 }), &[x])
    }

    fn attend(&mut self, [heads, kv_heads, head_dim]: [usize; 3], inputs: [ValueId; 3]) -> ValueId {
        let frequencies = vec![0.01; head_dim / 2];
        let rope = self.program.ropes().first().map(|_| offload_placement::RopeId(0));
        let rope = rope.unwrap_or_else(|| {
            self.program.add_rope(Rope {
                pairing: Pairing::Halves,
                frequencies,
                magnitude: 1.0,
                lag: 0,
                axes: Vec::new(),
            })
        });
        // Small scores keep the softmax clear of subnormal numbers, which some processors are slow on.
        let shape =
            Attention { heads, kv_heads, head_dim, value_dim: head_dim, scale: 1e-9, window: None, is_causal: true };
        self.push(Op::Attention { shape, rope, head_norms: [None; 2], sinks: None }, &inputs)
    }

    /// A layer of a small mixture. Every row takes all experts, so that the weights do not decide the work.
    fn layer(&mut self, x: ValueId) {
        let (width, hidden, experts) = (self.program[x].width, 512, 6);
        let normed = self.norm(x);
        let inputs = self.linear(LAYER_FORMAT, normed, [width, width / 2, width / 2]);
        let attended = self.attend([width / 64, width / 128, 64], inputs);
        let [projected] = self.linear(LAYER_FORMAT, attended, [width]);
        let x = self.push(Op::Add { scale: 1e-9 }, &[x, projected]);
        let normed = self.norm(x);
        let (router, routing) =
            (self.tensor(LAYER_FORMAT, [1, experts, width]), Routing::softmax(experts, experts, true));
        let choices = self.push(
            Op::Route { router, logit_scale: 1.0, bias: None, selection_bias: None, expert_scales: None, routing },
            &[normed],
        );
        let shapes = [[experts, hidden, width], [experts, hidden, width], [experts, width, hidden]];
        let [gate, up, down] = shapes.map(|shape| self.tensor(LAYER_FORMAT, shape));
        let mixed = self.push(Op::Experts(GatedFfn::plain(gate, up, down)), &[normed, choices]);
        self.push(Op::Add { scale: 1.0 }, &[x, mixed]);
    }
}

/// A synthetic model that is loaded, and how long each of its measurements is repeated.
struct TimedModel {
    engine: Engine,
    sequence: SequenceId,
    duration: Duration,
}

impl TimedModel {
    fn run(&mut self, phase: Phase, rows: usize, depth: usize) -> Result<f64, Error> {
        self.engine.truncate(self.sequence, depth)?;
        let (tokens, start) = (&[0; DEPTH][..rows], Instant::now());
        self.engine.step(&[Input { sequence: self.sequence, tokens, phase, logits: Logits::Last }], |_| {})?;
        Ok(start.elapsed().as_secs_f64())
    }

    /// The time of `rows` after the first `depth`, which must have run. A warm-up comes first.
    fn seconds(&mut self, phase: Phase, rows: usize, depth: usize) -> Result<f64, Error> {
        self.run(phase, rows, depth)?;
        let (start, mut times) = (Instant::now(), Vec::new());
        while times.is_empty() || start.elapsed() < self.duration {
            times.push(self.run(phase, rows, depth)?);
        }
        times.sort_by(f64::total_cmp);
        // Other programs only ever add to a time.
        Ok(times[times.len() / 4])
    }
}

/// A benchmark of one processor, with more random weights than its caches hold.
pub(super) struct CpuBenchmark<'a> {
    processor: &'a Processor,
    memory: Arc<MappedFile>,
    is_thorough: bool,
}

impl<'a> CpuBenchmark<'a> {
    pub fn new(processor: &'a Processor, is_thorough: bool) -> Result<Self, Error> {
        // Caches grow with the cores.
        let wanted = (16 * processor.threads).clamp(160, 1024) << (20 + usize::from(is_thorough));
        let bytes = wanted.min((processor.free_bytes / 2).try_into().unwrap_or(usize::MAX)).max(32 << 20) / 4096 * 4096;
        // In every format, these bytes are ordinary numbers of moderate size.
        let mut random = fastrand::Rng::with_seed(0);
        let page: Vec<u8> = (0..4096).map(|_| random.u8(0x28..0x38)).collect();
        crate::thread_pool::start()?;
        let fill = |memory: &mut [u8]| memory.par_chunks_mut(page.len()).for_each(|to| to.copy_from_slice(&page));
        let name = Path::new("the weights to measure with");
        let memory = MappedFile::in_memory(name, bytes, fill).map_err(|error| crate::stored::refusal(name, error))?;
        Ok(CpuBenchmark { processor, memory: Arc::new(memory), is_thorough })
    }

    /// Loads the nodes that `build` adds to an input of `width`.
    fn load(
        &self,
        width: usize,
        kv_format: KvFormat,
        build: impl FnOnce(&mut SyntheticModel, ValueId),
    ) -> Result<TimedModel, Error> {
        let mut model =
            SyntheticModel { memory: &self.memory, program: Program::default(), weights: Weights::default(), bytes: 0 };
        let x = model.input(width);
        build(&mut model, x);
        let wanted = model.push(Op::KeepWanted, &[x]);
        model.program.add_output(Port::Logits, wanted);
        let host = self.processor.profile();
        let placement = Placement::new(vec![DeviceId::HOST; model.program.nodes().len()]);
        let limits = Limits { kv_format, ..Limits::new(DEPTH) };
        let plan = Arc::new(lower(&model.program, &Hardware::new(host, u64::MAX), &limits, &placement)?);
        let backend = CpuBackend::load(self.processor, Arc::clone(&plan), DeviceId::HOST, &model.weights);
        let backend = backend.map_err(|cause| EngineError::of_device(plan.hardware(), DeviceId::HOST, cause))?;
        let mut engine = Engine::new(plan, vec![Box::new(backend)])?;
        let duration = Duration::from_millis(if self.is_thorough { 50 } else { 10 });
        Ok(TimedModel { sequence: engine.create_sequence(), engine, duration })
    }

    /// Measures matrix products in one weight format, in decode and in prefill.
    pub fn format(&self, format: Format) -> Result<FormatRates, Error> {
        // Many threads need more rows to share.
        let rows = (COLUMNS * self.processor.threads.div_ceil(16)).min(self.memory.bytes().len() / (8 * COLUMNS));
        let products = |most: usize| {
            let timed = self.load(COLUMNS, KvFormat::default(), |model, x| {
                while model.program.nodes().len() <= most && !model.is_full() {
                    model.linear(format, x, [rows]);
                }
            })?;
            Ok::<_, Error>((timed.engine.plan().program().parameters() as f64, timed))
        };
        let (weights, mut timed) = products(usize::MAX)?;
        let decode_s = timed.seconds(Phase::Decode, 1, 0)? / weights;
        let (weights, mut timed) = products(self.processor.threads.min(16).div_ceil(2))?;
        let mut point = |rows| Ok::<_, Error>((rows as f64, timed.seconds(Phase::Prefill, rows, 0)? / weights));
        let [few, many] = [point(FEW_ROWS)?, point(Rates::BLOCK_ROWS)?];
        let unpack_s = fit_line([few, many])[0].min(many.1 / 2.0);
        Ok(FormatRates { decode_s, unpack_s, product_s: (many.1 - unpack_s) / many.0 })
    }

    /// Measures attention on two shapes: many small heads with a large KV cache, and large ones that share a small one.
    pub fn attention(&self, format: KvFormat) -> Result<AttentionRates, Error> {
        let (layers, scale) = (if self.is_thorough { 20 } else { 1 }, self.processor.threads.div_ceil(8));
        let measure = |shape @ [heads, kv_heads, head_dim]: [usize; 3]| {
            let mut timed = self.load(heads * head_dim, format, |model, q| {
                let kv = model.input(kv_heads * head_dim);
                for _ in 0..layers {
                    model.attend(shape, [q, kv, kv]);
                }
            })?;
            let (depth, products) = (DEPTH - ATTENDING_ROWS, (2 * layers * heads * head_dim) as f64);
            timed.run(Phase::Prefill, depth, 0)?;
            let seen = (ATTENDING_ROWS * (depth + ATTENDING_ROWS / 2)) as f64;
            let prefill = timed.seconds(Phase::Prefill, ATTENDING_ROWS, depth)? / (seen * products);
            let decode = timed.seconds(Phase::Decode, 1, DEPTH - 1)? / (DEPTH as f64 * products);
            Ok::<_, Error>([(0.5 / head_dim as f64, prefill), (kv_heads as f64 / heads as f64, decode)])
        };
        let [small, large] = [measure([16 * scale, 8 * scale, 64])?, measure([8 * scale, scale, 128])?];
        let [[prefill_product_s, prefill_score_s], [decode_product_s, decode_value_s]] =
            [0, 1].map(|phase| fit_line([large[phase], small[phase]]));
        Ok(AttentionRates { decode_product_s, decode_value_s, prefill_product_s, prefill_score_s })
    }

    /// Loads up to so many layers of a small mixture, as far as the weights go.
    fn layers(&self, most: usize) -> Result<TimedModel, Error> {
        self.load(1024, KvFormat::default(), |model, x| {
            for _ in 0..most {
                if !model.is_full() {
                    model.layer(x);
                }
            }
        })
    }

    /// The time that each weight takes for a prompt of 512 tokens and an answer of 128.
    pub fn request_seconds(&self) -> Result<f64, Error> {
        let seconds_per_weight = |mut timed: TimedModel, phase, rows| {
            timed.duration *= 4;
            Ok::<_, Error>(timed.seconds(phase, rows, 0)? / timed.engine.plan().program().parameters() as f64)
        };
        let prefill_s = seconds_per_weight(self.layers(1)?, Phase::Prefill, 128)?;
        let decode_s = seconds_per_weight(self.layers(256)?, Phase::Decode, 1)?;
        Ok(4.0 * prefill_s + 128.0 * decode_s)
    }

    /// Sets the costs of a node and of a value to what whole layers take beyond the kernels that `host` has rates for.
    pub fn fit_overheads(&self, host: &mut Device) -> Result<(), Error> {
        (host.launch_s, host.rates.value_s) = (0.0, 0.0);
        let fit = |mut timed: TimedModel, load: BatchLoad, host: &Device, set: fn(&mut Device)| {
            timed.duration *= 5;
            let measured = timed.seconds(load.phase, load.rows, 0)?;
            let predicted = |host: &Device| {
                timed.engine.plan().clone().with_rates_of(&Hardware::new(host.clone(), u64::MAX)).batch_seconds(&load)
            };
            let (bare, mut changed) = (predicted(host), host.clone());
            set(&mut changed);
            Ok::<_, Error>(((measured - bare) / (predicted(&changed) - bare)).max(0.0))
        };
        let decode = BatchLoad { phase: Phase::Decode, rows: 1, wanted: 1, position: 0.0 };
        host.launch_s = fit(self.layers(256)?, decode, host, |host| host.launch_s = 1.0)?;
        let prefill = BatchLoad { phase: Phase::Prefill, rows: 128, wanted: 1, position: 63.5 };
        let few = self.layers(if self.is_thorough { 4 } else { 1 })?;
        host.rates.value_s = fit(few, prefill, host, |host| host.rates.value_s = 1.0)?;
        Ok(())
    }
}
