//! A test case: a tiny graph with random weights, which can run on any backend.

use std::{collections::HashMap, io::Write, num::NonZero, ops::Range, sync::Arc};

use fastrand::Rng;
use offload_backends::{
    Backend, Batch, Extent, Frame, Job, MappedFile, Row, Weights,
    cpu::{CpuBackend, Processor},
    gpu::{Api, GpuBackend},
};
use offload_kernels::{Format, KvFormat, Phase};
use offload_placement::{
    Accelerator, Device, DeviceId, GraphId, Hardware, Limits, Link, Memory, Op, Placement, Plan, Port, Program, Role,
    Rows, Tensor, TensorId, Tier, ValueId, lower,
};

use crate::{gpu::apis, support::numbers::random_matrix};

/// The backend on which a case runs.
#[derive(Clone, Copy)]
pub enum TestBackend {
    Cpu,
    Gpu(Api),
}

/// Positions in each of a case's two sequences.
pub const CONTEXT: usize = 640;

/// A program under construction, with its weights both as stored and as the reference unpacks them.
pub struct GraphCase {
    pub program: Program,
    pub rng: Rng,
    pub kv_format: KvFormat,
    /// The largest buffer that a GPU is allowed.
    pub max_buffer_bytes: u64,
    file: Vec<u8>,
    /// Where each tensor's matrices lie in the file.
    offsets: Vec<Vec<usize>>,
    values: Vec<Vec<Vec<f32>>>,
    /// Where the side scales of a matrix lie, by its own offset.
    scales: HashMap<usize, usize>,
}

impl GraphCase {
    pub fn new() -> GraphCase {
        let (program, kv_format, file, offsets, values, scales) = Default::default();
        GraphCase {
            program,
            rng: Rng::with_seed(1),
            kv_format,
            max_buffer_bytes: u64::MAX,
            file,
            offsets,
            values,
            scales,
        }
    }

    fn store(&mut self, role: Role, format: Format, rows: usize, matrices: Vec<(Vec<u8>, Vec<f32>)>) -> TensorId {
        let (stored, values): (Vec<_>, Vec<_>) = matrices.into_iter().unzip();
        let (name, columns) = (format!("tensor {}", self.values.len()), values[0].len() / rows);
        let append = |bytes: Vec<u8>| {
            self.file.extend(&bytes);
            self.file.len() - bytes.len()
        };
        self.offsets.push(stored.into_iter().map(append).collect());
        let tensor = Tensor { name, role, format, matrices: values.len(), rows, columns, scale_tile: None };
        self.values.push(values);
        self.program.add_tensor(tensor)
    }

    /// A stack of random matrices.
    pub fn random(&mut self, role: Role, format: Format, [count, rows, columns]: [usize; 3]) -> TensorId {
        let matrices = (0..count).map(|_| random_matrix(format, [rows, columns], &mut self.rng)).collect();
        self.store(role, format, rows, matrices)
    }

    /// Gives each of a tensor's matrices random side scales.
    pub fn scale(&mut self, tensor: TensorId, tile: [usize; 2]) {
        let Tensor { rows, columns, .. } = self.program[tensor];
        let across = columns.div_ceil(tile[1]);
        self.program.set_format(tensor, self.program[tensor].format, Some(tile));
        for (&offset, values) in self.offsets[tensor.0].iter().zip(&mut self.values[tensor.0]) {
            let scales: Vec<f32> = (0..rows.div_ceil(tile[0]) * across).map(|_| 0.5 + self.rng.f32()).collect();
            for (index, value) in values.iter_mut().enumerate() {
                *value *= scales[index / columns / tile[0] * across + index % columns / tile[1]];
            }
            self.scales.insert(offset, self.file.len());
            self.file.extend(bytemuck::cast_slice::<_, u8>(&scales));
        }
    }

    /// A matrix of `count` rows that `draw` makes.
    pub fn drawn(&mut self, role: Role, count: usize, draw: impl Fn(&mut Rng) -> Vec<f32>) -> TensorId {
        let values: Vec<f32> = (0..count).flat_map(|_| draw(&mut self.rng)).collect();
        self.store(role, Format::F32, count, vec![(bytemuck::cast_slice(&values).to_vec(), values)])
    }

    /// A value that holds, for each of `tokens`, a row that `draw` makes.
    pub fn input(&mut self, tokens: usize, draw: impl Fn(&mut Rng) -> Vec<f32>) -> (ValueId, Vec<Vec<f32>>) {
        let table = self.drawn(Role::Embedding, tokens, draw);
        let rows = self.matrix(table, 0).chunks(self.program[table].columns).map(<[f32]>::to_vec).collect();
        (self.push(Op::Embed { table, scale: 1.0 }, &[]), rows)
    }

    pub fn push(&mut self, op: Op, inputs: &[ValueId]) -> ValueId {
        let [output] = self.program.push(op, inputs);
        output
    }

    /// The weights of one matrix, as the reference unpacks them.
    pub fn matrix(&self, tensor: TensorId, index: usize) -> &[f32] {
        &self.values[tensor.0][index]
    }

    /// Where every tensor lies, in a file that is mapped.
    pub fn weights(&self) -> Weights {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        file.write_all(&self.file).unwrap();
        let mapped = Arc::new(MappedFile::open(file.path()).unwrap());
        let extent = |offset: &usize| Extent {
            scales: self.scales.get(offset).map(|&scales| (Arc::clone(&mapped), scales)),
            ..Extent::new(&mapped, *offset)
        };
        Weights(self.offsets.iter().map(|offsets| offsets.iter().map(extent).collect()).collect())
    }

    /// Runs batches in order, and returns `result` for each of their wanted rows.
    /// `None` if the device is missing.
    pub fn run(&self, tested: TestBackend, result: ValueId, batches: &[Batch]) -> Option<Vec<Vec<f32>>> {
        let weights = self.weights();
        let mut program = self.program.clone();
        let [wanted] =
            if program[result].rows == Rows::Wanted { [result] } else { program.push(Op::KeepWanted, &[result]) };
        program.add_output(Port::Logits, wanted);
        let rows = batches.iter().map(|batch| batch.rows.len()).max().unwrap();
        let kv_format = self.kv_format;
        let limits = Limits { sequences: 2, kv_format, batch_rows: rows, logit_rows: rows, ..Limits::new(CONTEXT) };
        let (plan, mut backend) = load(tested, program, limits, &weights, self.max_buffer_bytes)?;

        let width = self.program[result].width;
        let mut results = Vec::new();
        for batch in batches {
            let mut frame = Frame::new(&plan, 0);
            frame.batch = batch.clone();
            let frame = Arc::new(frame);
            let ticket = backend.start(Job { segment: 0, frame: Arc::clone(&frame) }).unwrap();
            backend.finish(ticket).unwrap();
            let logits = frame.mailboxes.read(plan.schedule().output(GraphId::TEXT, Port::Logits).unwrap().mailbox);
            results.extend(logits.chunks(width).take(batch.wanted.len()).map(<[f32]>::to_vec));
        }
        Some(results)
    }
}

fn load(
    tested: TestBackend,
    program: Program,
    limits: Limits,
    weights: &Weights,
    max_buffer_bytes: u64,
) -> Option<(Arc<Plan>, Box<dyn Backend>)> {
    let processor = Processor::detect(NonZero::new(2), None, &Default::default());
    let mut hardware = Hardware::new(processor.profile(), u64::MAX);
    // Every node runs on the last device.
    let plan = |hardware: &Hardware| {
        let homes = vec![hardware.ids().next_back().unwrap(); program.nodes().len()];
        Arc::new(lower(&program, hardware, &limits, &Placement::new(homes)).unwrap())
    };
    let TestBackend::Gpu(api) = tested else {
        let plan = plan(&hardware);
        return Some((
            Arc::clone(&plan),
            Box::new(CpuBackend::load(&processor, plan, DeviceId::HOST, weights).unwrap()),
        ));
    };
    let device = apis::open(api)?;
    hardware.attach(Accelerator {
        device: Device { tier: Tier::Gpu, ..processor.profile() },
        memory: Memory { max_buffer_bytes, ..Memory::new(u64::MAX) },
        link: Link { bytes_per_s: 1e10, latency_s: 1e-5 },
    });
    let plan = plan(&hardware);
    let backend =
        GpuBackend::load(device, Arc::default(), (Arc::clone(&plan), DeviceId(1)), (weights, &Default::default()), 1)
            .unwrap();
    Some((plan, Box::new(backend)))
}

/// Consecutive rows of one sequence. The token at a position is `first_token + position`.
pub struct TokenRun<'a> {
    pub positions: Range<usize>,
    pub first_token: usize,
    pub pages: &'a [u32],
}

/// A batch in which every row is wanted.
pub fn batch(phase: Phase, runs: &[TokenRun<'_>]) -> Batch {
    let mut batch = Batch::new(&Limits::new(CONTEXT));
    batch.reset(phase);
    for run in runs {
        let pages = batch.paging[0].table.len() as u32;
        let row = |at: usize| Row { token: (run.first_token + at) as u32, position: at as u32, pages };
        batch.rows.extend(run.positions.clone().map(row));
        batch.paging.iter_mut().for_each(|paging| paging.table.extend(run.pages));
    }
    batch.wanted.extend(0..batch.rows.len() as u32);
    batch
}
