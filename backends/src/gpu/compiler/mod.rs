//! Compiles a segment's nodes into GPU commands: kernels, and copies to and from the host.

mod attention;
mod experts;
mod ngram;
mod products;
mod rows;
mod sparse;
mod streams;

use offload_kernels::{
    Phase, SequenceRun,
    gpu::{Embed, Function, InputQuantization, Kernel, RowEntry, Shortlist, Slice},
};
use offload_placement::{Node, NodeId, Op, Plan, Program, Region, Rows, Segment, TensorId, Transfer, ValueId};

use super::{GpuCommand, reads::ReadCounter, storage::GpuStorage};
use crate::Job;

/// All that a segment's commands depend on, apart from page copies. Batches with equal shapes can share a recording.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct SegmentShape {
    pub segment: usize,
    pub frame: usize,
    pub phase: Phase,
    pub rows: usize,
    pub wanted: usize,
    /// Sequences, if the device keeps recurrent state. Otherwise their number makes no difference.
    pub runs: usize,
    /// The logits of which it sends only the likeliest.
    pub shortlisted: Option<ValueId>,
}

impl SegmentShape {
    pub fn of(job: &Job, plan: &Plan, storage: &GpuStorage) -> SegmentShape {
        let (batch, segment, frame) = (&job.frame.batch, job.segment, job.frame.index);
        let runs = if storage.is_recurrent() { batch.runs.len() } else { 0 };
        let logits = plan.shortlisted(&plan.schedule().segments[segment]).filter(|_| batch.needs_only_likeliest);
        let (rows, wanted, shortlisted) = (batch.rows.len(), batch.wanted.len(), logits.map(|logits| logits.value));
        SegmentShape { segment, frame, phase: batch.phase, rows, wanted, runs, shortlisted }
    }

    pub fn count(&self, rows: Rows) -> usize {
        if rows == Rows::All { self.rows } else { self.wanted }
    }
}

/// Builds the commands of one segment, for batches of one [`SegmentShape`].
pub(super) struct Compiler<'a> {
    plan: &'a Plan,
    program: &'a Program,
    storage: &'a GpuStorage,
    segment: &'a Segment,
    shape: SegmentShape,
    /// For each pool.
    page_copies: [&'a [(u32, u32)]; 2],
    /// The value that [`Region::Quantized`] holds, and how it was rounded.
    quantized: Option<(ValueId, InputQuantization)>,
    /// Those not yet taken to be run.
    pub commands: Vec<GpuCommand>,
    /// What all its kernels so far read.
    pub reads: ReadCounter,
}

impl<'a> Compiler<'a> {
    /// Starts with what the segment receives. A batch's first segment also gets its tables.
    pub fn new(
        plan: &'a Plan,
        storage: &'a GpuStorage,
        shape: SegmentShape,
        page_copies: [&'a [(u32, u32)]; 2],
    ) -> Self {
        let (program, segments) = (plan.program(), &plan.schedule().segments);
        let segment = &segments[shape.segment];
        let mut compiler = Compiler {
            plan,
            program,
            storage,
            segment,
            shape,
            page_copies,
            quantized: None,
            commands: Vec::new(),
            reads: ReadCounter::default(),
        };
        if segment.is_first {
            compiler.receive_tables();
        }
        for transfer in &segment.receives {
            if compiler.rows(transfer.value) > 0 {
                let (from, to) =
                    (storage.ports[shape.frame].inbound[&transfer.mailbox], compiler.value(transfer.value));
                compiler.commands.push(GpuCommand::Receive { from, offset: 0, to });
            }
        }
        compiler
    }

    /// Ends with what the segment sends.
    pub fn finish(mut self) -> Vec<GpuCommand> {
        for &Transfer { value, mailbox } in &self.segment.sends {
            if self.rows(value) > 0 {
                let from =
                    if self.shape.shortlisted == Some(value) { self.shortlist(value) } else { self.value(value) };
                let to = self.storage.ports[self.shape.frame].outbound[&mailbox];
                self.commands.push(GpuCommand::Send { from, to, offset: 0 });
            }
        }
        self.commands
    }

    /// Returns where the lists are.
    fn shortlist(&mut self, logits: ValueId) -> Slice {
        let (rows, width) = (self.rows(logits), self.program[logits].width);
        let out = self.storage[Region::Hidden].part(0, self.plan.shortlist_bytes(logits, rows));
        self.run(Kernel::Shortlist(Shortlist { logits: self.value(logits), rows, width, out }));
        out
    }

    fn receive_tables(&mut self) {
        let SegmentShape { frame, rows, wanted, runs, .. } = self.shape;
        for &region in self.storage.tables.keys() {
            let bytes = match region {
                Region::RowTable(own) | Region::LookaheadTable(own) if own == frame => rows * size_of::<RowEntry>(),
                Region::Wanted(own) if own == frame => 4 * wanted,
                Region::Angles(own, rope) if own == frame => 4 * rows * self.program[rope].width(),
                Region::RunTable(own) if own == frame => runs * size_of::<SequenceRun>(),
                Region::PageTable(own, _) if own == frame => 4 * self.plan.limits().kv_pages(),
                Region::SlotTables => self.storage[region].bytes,
                _ => 0,
            };
            self.receive_table(region, bytes);
        }
    }

    /// Brings the start of a table from its staging.
    fn receive_table(&mut self, region: Region, bytes: usize) {
        if bytes > 0 {
            let (from, to) = (self.storage.tables[&region], self.storage[region].part(0, bytes));
            self.commands.push(GpuCommand::Receive { from, offset: 0, to });
        }
    }

    pub fn rows(&self, value: ValueId) -> usize {
        self.shape.count(self.program[value].rows)
    }

    fn value(&self, value: ValueId) -> Slice {
        self.storage.value(self.shape.frame, value, 4 * self.rows(value) * self.program[value].width)
    }

    /// A node's inputs, its output, and their rows.
    fn operands<const N: usize>(&self, id: NodeId) -> ([Slice; N], Slice, usize) {
        let node = &self.program[id];
        let out = node.outputs[0];
        (std::array::from_fn(|input| self.value(node.inputs[input])), self.value(out), self.rows(out))
    }

    fn row_table(&self) -> Slice {
        self.storage[Region::RowTable(self.shape.frame)]
    }

    fn vector(&self, tensor: TensorId) -> Slice {
        self.storage[Region::Vector(tensor)]
    }

    fn run(&mut self, kernel: Kernel) {
        self.reads.add(&kernel, self.storage);
        self.commands.push(GpuCommand::Run(kernel));
    }

    /// Compiles some of the segment's nodes, in order.
    pub fn nodes(&mut self, mut ids: &[NodeId]) {
        while let [id, ..] = *ids {
            let node = &self.program[id];
            let taken = match node.op {
                _ if self.rows(node.outputs[0]) == 0 => 1,
                Op::Add { .. } | Op::Norm(_) => self.sum_and_norm(ids),
                _ => {
                    self.node(id, node);
                    1
                }
            };
            ids = &ids[taken..];
        }
    }

    fn node(&mut self, id: NodeId, node: &Node) {
        let (storage, frame) = (self.storage, self.shape.frame);
        let (rows, out) = (self.rows(node.outputs[0]), self.value(node.outputs[0]));
        match node.op {
            Op::Embed { table, scale } => {
                for (first_token, table) in storage.matrix(self.plan, table) {
                    let (row_table, codebooks) = (self.row_table(), storage.get(Region::Codebooks));
                    self.run(Kernel::Embed(Embed { table, codebooks, first_token, scale, row_table, rows, out }));
                }
            }
            Op::NgramGate { norms, eps } => self.ngram_gate(node, norms, eps),
            Op::DilatedConvolution { shape, weights } => self.dilated_convolution(node, shape, weights),
            Op::Linear { ref projections, scale } => self.linear(node, projections, scale),
            Op::HeadLinear { weight, scale } => self.head_linear(node, weight, scale),
            Op::Attention { shape, rope, head_norms, sinks } => self.attention(id, shape, rope, head_norms, sinks),
            Op::LatentAttention { shape, rope } => self.latent_attention(id, shape, rope),
            Op::LayerNorm { norm, bias } => self.layer_norm(id, norm, bias),
            Op::Join { parts } => self.join(id, parts),
            Op::Rotate { rope, head_dim, first } => self.rotate_heads(id, rope, head_dim, first),
            Op::Compress { shape, position_bias } => self.compress(id, shape, position_bias),
            Op::Index(shape) => self.index(id, shape),
            Op::SparseAttention { shape, sinks } => self.sparse_attention(id, shape, sinks),
            Op::DeltaAttention { shape, weights } => self.delta_attention(id, shape, weights),
            Op::Ffn(gated) => {
                let first = gated.first_tensors().map(|tensor| self.products(tensor, storage[Region::Hidden]));
                let products = first.chain([self.products(gated.down, out)]).collect();
                self.gated(node, gated, products, None);
            }
            Op::Route { .. } => self.route(node),
            Op::Claim(gated) => {
                self.claim(node, self.slot_table(gated));
                self.send_choices(node);
            }
            Op::Experts(gated) => {
                self.held_experts(node, gated);
                self.mix(node);
                if let Some(to) = storage.choices_staging(frame, id, rows) {
                    self.commands.push(GpuCommand::Send { from: self.value(node.inputs[1]), to, offset: 0 });
                }
            }
            Op::KeepWanted => self.keep_wanted(node),
            Op::Split { parts, .. } => self.split(node, parts),
            Op::HeadNorm { width, weight, eps } => self.head_norm(id, width, weight, eps),
            Op::Columns(ref kept) => self.columns(id, kept.clone()),
            Op::Gate => {
                let gates = self.value(node.inputs[1]);
                self.elementwise(node, Function::Gate { gates, span: out.bytes / gates.bytes });
            }
            Op::SoftplusGate => {
                let gates = self.value(node.inputs[1]);
                self.elementwise(node, Function::SoftplusGate { gates, span: out.bytes / gates.bytes });
            }
            Op::Activate(activation) => {
                self.elementwise(node, Function::Activate { activation, up: self.value(node.inputs[1]) })
            }
            Op::Scale(factor) => self.elementwise(node, Function::Scale { factor: self.vector(factor) }),
            Op::ScaleByPosition(scale) => {
                let (row_table, width) = (self.row_table(), self.program[node.inputs[0]].width);
                self.elementwise(node, Function::ScaleByPosition { scale, row_table, width });
            }
            Op::Repeat(_) | Op::MeanOfStreams(_) | Op::HyperConnection { .. } | Op::AddToStreams => self.streams(node),
            Op::Clamp { low, high } => self.elementwise(node, Function::Clamp { low, high }),
            Op::SoftCap(cap) => self.elementwise(node, Function::SoftCap { cap }),
            _ => unreachable!("`sum_and_norm` takes sums and norms, and no plan gives a GPU any other operation"),
        }
    }
}
