//! A builder for one dispatch of one shader, which also writes the shader's declarations.

use std::{
    fmt::{self, Display, Write},
    ops::Range,
};

use super::cost::WorkgroupCost;
use crate::{Activation, SequenceRun, gpu::Slice};

/// Shaders load whole vectors, so they may read this far past a slice. They make no use of what they find there.
pub const READ_AHEAD: usize = 64;
/// The most threads in a workgroup.
pub const MAX_THREADS: usize = 256;
/// The most memory that a workgroup shares.
pub const WORKGROUP_BYTES: usize = 32 << 10;
/// The most buffers of one launch.
pub const MAX_BINDINGS: usize = 12;
/// The most immediate data of one launch.
pub const MAX_ARGUMENT_BYTES: usize = 128;

/// Workgroups are numbered along rows of this length, since no axis may be longer than 65,535.
const GRID_WIDTH: usize = 1 << 15;
/// The most that a workgroup is taken to move of each buffer, unless its launch states a cost: a row of 16,384 floats.
const ROW_BYTES: usize = 64 << 10;

/// For a dispatch of some of a launch's workgroups: the words that start its immediate data, and its size along x and y.
pub fn dispatch_of(workgroups: Range<usize>) -> ([u32; 2], [u32; 2]) {
    let grid = [workgroups.len().min(GRID_WIDTH), workgroups.len().div_ceil(GRID_WIDTH)];
    ([workgroups.start as u32, workgroups.end as u32], grid.map(|count| count as u32))
}

/// A storage buffer of a launch.
#[derive(Clone, Copy, Debug)]
pub struct Binding {
    /// What is bound.
    pub slice: Slice,
    /// Whether it is bound for reading only, which its whole buffer must then be.
    pub read_only: bool,
}

/// One dispatch of a compute shader: its source, buffers, arguments and number of workgroups.
#[derive(Clone, Debug)]
pub struct Launch {
    name: &'static str,
    files: Vec<&'static str>,
    declarations: String,
    /// The name and the element of each binding.
    arrays: Vec<String>,
    fields: String,
    bindings: Vec<Binding>,
    arguments: Vec<u32>,
    threads: usize,
    blocks: usize,
    cost: Option<WorkgroupCost>,
}

/// Starts a [`Launch`] of the shader in `NAME.wgsl` beside its caller, with workgroups of so many threads.
macro_rules! launch {
    ($name:literal, $threads:expr) => {
        Launch::new($name, include_str!(concat!($name, ".wgsl")), $threads)
    };
}
pub(super) use launch;

impl Launch {
    /// The shader's name.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// Equal for launches that can share a pipeline, and much shorter than their source.
    pub fn key(&self) -> String {
        let mut key = format!("// {}\n{}struct Args {{ {}}}\n", self.name, self.declarations, self.fields);
        for (index, (binding, array)) in self.bindings.iter().zip(&self.arrays).enumerate() {
            let access = if binding.read_only { "read" } else { "read_write" };
            writeln!(key, "@group(0) @binding({index}) var<storage, {access}> {array};")
                .expect("a string takes any text");
        }
        key
    }

    /// The whole shader. Its entry point is `main`.
    pub fn source(&self) -> String {
        self.key() + "var<immediate> args: Args;\n" + &self.files.concat()
    }

    /// The buffers of bind group 0, in order.
    pub fn bindings(&self) -> &[Binding] {
        &self.bindings
    }

    /// The immediate data, which starts with the words of [`dispatch_of`] for all its workgroups.
    pub fn arguments(&self) -> &[u8] {
        bytemuck::cast_slice(&self.arguments)
    }

    /// The number of workgroups. They are independent, so any run of them can be dispatched alone.
    pub fn workgroups(&self) -> usize {
        self.blocks
    }

    /// What each workgroup costs.
    pub fn workgroup_cost(&self) -> WorkgroupCost {
        self.cost.unwrap_or_else(|| {
            let share = |binding: &Binding| binding.slice.bytes.div_ceil(self.blocks.max(1)).min(ROW_BYTES);
            WorkgroupCost::fixed(0, self.bindings.iter().map(share).sum())
        })
    }

    pub(super) fn new(name: &'static str, file: &'static str, threads: usize) -> Self {
        let (declarations, arrays, fields, bindings, arguments) = Default::default();
        let files = vec![include_str!("entry.wgsl"), file];
        Launch { name, files, declarations, arrays, fields, bindings, arguments, threads, blocks: 0, cost: None }
            .constant("THREADS", threads)
            .constant("GRID_WIDTH", GRID_WIDTH)
            .number("start_block", 0)
            .number("end_block", 0)
    }

    /// Adds a file to the shader. The declarations must tell apart launches whose files differ.
    pub(super) fn file(mut self, file: &'static str) -> Self {
        self.files.push(file);
        self
    }

    pub(super) fn declare(mut self, line: fmt::Arguments<'_>) -> Self {
        writeln!(self.declarations, "{line}").expect("a string takes any text");
        self
    }

    pub(super) fn constant(self, name: &str, value: usize) -> Self {
        self.declare(format_args!("const {name} = {value}u;"))
    }

    pub(super) fn flag(self, name: &str, value: bool) -> Self {
        self.declare(format_args!("const {name} = {value};"))
    }

    /// Declares an `f32`. One that stands for no limit is lowered, since a shader cannot spell infinity.
    pub(super) fn factor(self, name: &str, value: f32) -> Self {
        self.declare(format_args!("const {name}: f32 = {:e};", value.clamp(-1e38, 1e38)))
    }

    /// Binds a vector of weights if it is given, and sets the flag `HAS_name`.
    pub(super) fn optional_weights(self, name: &str, slice: Option<Slice>) -> Self {
        self.optional(name, "f32", slice.map(|slice| Binding { slice, read_only: true }))
    }

    /// Likewise, for a table that an earlier kernel may have written.
    pub(super) fn optional_table(self, name: &str, slice: Option<Slice>) -> Self {
        self.optional(name, "u32", slice.map(|slice| Binding { slice, read_only: false }))
    }

    fn optional(self, name: &str, element: &str, binding: Option<Binding>) -> Self {
        let launch = self.flag(&format!("HAS_{}", name.to_uppercase()), binding.is_some());
        match binding {
            Some(binding) => launch.bind(name, element, binding),
            // Code that the flag turns off must still compile.
            None => launch.declare(format_args!("var<private> {name}: array<{element}, 1>;")),
        }
    }

    /// Adds `runs.wgsl`.
    pub(super) fn runs(self, run_table: Slice, runs: usize) -> Self {
        self.file(include_str!("runs.wgsl"))
            .constant("FRESH", SequenceRun::FRESH as usize)
            .buffer("run_table", "Run", run_table)
            .number("runs", runs)
    }

    /// Adds `activation.wgsl`.
    pub(super) fn activation(self, activation: Activation) -> Self {
        self.file(include_str!("activation.wgsl"))
            .flag("IS_RELU", activation == Activation::RELU)
            .factor("SHARPNESS", activation.sharpness)
            .factor("CUBIC", activation.cubic)
            .factor("GATE_LIMIT", activation.gate_limit)
            .factor("LIMIT", activation.limit)
            .factor("UP_SCALE", activation.up_scale)
            .factor("UP_OFFSET", activation.up_offset)
    }

    /// Binds an array that it only reads.
    pub(super) fn weights(self, name: &str, element: &str, slice: Slice) -> Self {
        self.bind(name, element, Binding { slice, read_only: true })
    }

    /// Binds any other array.
    pub(super) fn buffer(self, name: &str, element: &str, slice: Slice) -> Self {
        self.bind(name, element, Binding { slice, read_only: false })
    }

    /// A launch may not bind one buffer in both ways, so weights that share theirs with scratch count as written.
    fn bind(mut self, name: &str, element: &str, binding: Binding) -> Self {
        self.arrays.push(format!("{name}: array<{element}>"));
        self.bindings.push(binding);
        let shares_buffer = |other: &Binding| other.slice.buffer == binding.slice.buffer;
        if self.bindings.iter().any(|other| shares_buffer(other) && !other.read_only) {
            for other in self.bindings.iter_mut().filter(|other| shares_buffer(other)) {
                other.read_only = false;
            }
        }
        self
    }

    /// Adds a `u32` to `args`.
    pub(super) fn number(self, name: impl Display, value: usize) -> Self {
        self.argument(name, "u32", value as u32)
    }

    /// Adds an `f32` to `args`.
    pub(super) fn float(self, name: &str, value: f32) -> Self {
        self.argument(name, "f32", value.to_bits())
    }

    fn argument(mut self, name: impl Display, kind: &str, bits: u32) -> Self {
        write!(self.fields, "{name}: {kind}, ").expect("a string takes any text");
        self.arguments.push(bits);
        self
    }

    /// Sets the number of workgroups.
    pub(super) fn blocks(mut self, blocks: usize) -> Self {
        let (range, _) = dispatch_of(0..blocks);
        self.arguments[..range.len()].copy_from_slice(&range);
        Launch { blocks, ..self }
    }

    /// States what a workgroup costs, for a shader that does more than pass over its rows.
    pub(super) fn cost(self, cost: WorkgroupCost) -> Self {
        Launch { cost: Some(cost), ..self }
    }

    /// Provides a thread for each of `args.items`.
    pub(super) fn items(self, items: usize) -> Self {
        let blocks = items.div_ceil(self.threads);
        self.number("items", items).blocks(blocks)
    }
}
