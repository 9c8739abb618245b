//! Turns commands into calls to the CUDA driver. It fuses some pairs of kernels, and merges small copies.

use std::{ffi::c_void, mem::discriminant};

use bytemuck::Pod;
use offload_kernels::gpu::{Kernel, Prepare, QUANTIZED_GROUP, Slice, attention_splits};

use super::{
    arguments::{Address, SmallCopy, TransferArgs, address},
    driver::PinnedBuffer,
};
use crate::gpu::GpuCommand;

/// Words of a row that a block of the row kernels takes.
pub(super) const SPAN: usize = 1024;
pub(super) const ROW_THREADS: u32 = 256;
/// Above this, a copy engine is quicker than the `transfer` kernel.
const SMALL_TRANSFER_BYTES: usize = 64 << 10;

/// One kernel launch, or one asynchronous copy.
pub(super) enum DriverCall {
    Launch { module: String, name: String, grid: [usize; 3], threads: u32, shared_bytes: u32, arguments: Vec<u64> },
    ToDevice { from: *mut c_void, to: Slice },
    ToHost { from: Slice, to: *mut c_void },
}

/// Collects the driver calls of some commands. The other files here add a method for each kind of kernel.
#[derive(Default)]
pub(super) struct CallList {
    calls: Vec<DriverCall>,
    /// Small copies that wait to share a launch.
    pieces: Vec<SmallCopy>,
    /// The card's compute capability, such as 86.
    pub capability: i32,
}

pub(super) fn calls(commands: &[GpuCommand], staging: &[PinnedBuffer], capability: i32) -> Vec<DriverCall> {
    let mut calls = CallList { capability, ..CallList::default() };
    let mut rest = commands;
    while let [command, later @ ..] = rest {
        rest = later;
        match *command {
            GpuCommand::Receive { from, offset, to } => {
                let host = staging[from.0].at(offset, to.bytes);
                let piece = piece(staging[from.0].address + offset as u64, address(to), to.bytes);
                calls.copy(piece, DriverCall::ToDevice { from: host, to });
            }
            GpuCommand::Send { from, to, offset } => {
                let host = staging[to.0].at(offset, from.bytes);
                let piece = piece(address(from), staging[to.0].address + offset as u64, from.bytes);
                calls.copy(piece, DriverCall::ToHost { from, to: host });
            }
            GpuCommand::Run(ref kernel) => {
                let fused = match rest {
                    [GpuCommand::Run(next), later @ ..] if can_fuse(kernel, next) => {
                        rest = later;
                        Some(next)
                    }
                    _ => None,
                };
                calls.kernel(kernel, fused);
            }
        }
        // Copies in one direction are independent of each other, so they may share a launch.
        if rest.first().map(discriminant) != Some(discriminant(command)) {
            calls.flush();
        }
    }
    calls.calls
}

/// Whether the last launch of `kernel` can do the work of `next` too.
fn can_fuse(kernel: &Kernel, next: &Kernel) -> bool {
    match (kernel, next) {
        (Kernel::Route(route), Kernel::Claim(claim)) => {
            (claim.choices, claim.count) == (route.choices, route.rows * route.routing.used)
        }
        (Kernel::Attend(attend), Kernel::Prepare(next @ Prepare { sum: None, norm: None, .. })) => {
            let shape = attend.cache.shape;
            (next.input, next.rows, next.width) == (attend.out, attend.rows, shape.heads * shape.value_dim)
                && attention_splits(attend.phase, attend.rows) > 1
                && shape.value_dim.is_multiple_of(QUANTIZED_GROUP)
        }
        _ => false,
    }
}

fn piece(from: Address, to: Address, bytes: usize) -> SmallCopy {
    SmallCopy { from, to, words: bytes as u64 / 4 }
}

impl CallList {
    pub fn launch(&mut self, kernel: [&str; 2], grid: [usize; 3], threads: u32, arguments: impl Pod) {
        self.launch_with_shared(kernel, grid, threads, 0, arguments);
    }

    /// For a kernel that takes `shared_bytes` of dynamic shared memory.
    pub fn launch_with_shared(
        &mut self,
        kernel: [&str; 2],
        grid: [usize; 3],
        threads: u32,
        shared_bytes: u32,
        arguments: impl Pod,
    ) {
        let ([module, name], arguments) = (kernel.map(String::from), bytemuck::pod_collect_to_vec(&[arguments]));
        self.calls.push(DriverCall::Launch { module, name, grid, threads, shared_bytes, arguments });
    }

    pub fn common(&mut self, name: &str, grid: [usize; 3], threads: u32, arguments: impl Pod) {
        self.launch(["common", name], grid, threads, arguments);
    }

    pub fn by_values(&mut self, name: &str, count: usize, arguments: impl Pod) {
        self.common(name, [count.div_ceil(ROW_THREADS as usize), 1, 1], ROW_THREADS, arguments);
    }

    pub fn by_rows(&mut self, name: &str, rows: usize, width: usize, arguments: impl Pod) {
        self.common(name, [rows, width.div_ceil(SPAN), 1], ROW_THREADS, arguments);
    }

    fn copy(&mut self, piece: SmallCopy, by_engine: DriverCall) {
        if 4 * piece.words as usize <= SMALL_TRANSFER_BYTES {
            self.pieces.push(piece);
        } else {
            self.calls.push(by_engine);
        }
    }

    fn flush(&mut self) {
        let mut arguments = TransferArgs::default();
        for pieces in std::mem::take(&mut self.pieces).chunks(arguments.pieces.len()) {
            arguments.pieces[..pieces.len()].copy_from_slice(pieces);
            let longest = pieces.iter().map(|piece| piece.words as usize).fold(0, usize::max);
            self.by_rows("transfer", pieces.len(), longest, arguments);
        }
    }

    fn kernel(&mut self, kernel: &Kernel, fused: Option<&Kernel>) {
        match kernel {
            Kernel::Embed(embed) => self.embed(embed),
            Kernel::GateNgram(gate) => self.gate_ngram(gate),
            Kernel::ConvolveDilated(convolve) => self.convolve_dilated(convolve),
            Kernel::Prepare(prepare) => self.prepare(prepare),
            Kernel::QuantizeRows(quantize) => self.quantize_rows(quantize),
            Kernel::QuantizeChosen(quantize) => self.quantize_chosen(quantize),
            Kernel::Multiply(multiply) => self.multiply(multiply),
            Kernel::Rotate(rotate) => self.rotate(rotate),
            Kernel::Attend(attend) => match fused {
                Some(Kernel::Prepare(next)) => self.attend(attend, next.quantized),
                _ => self.attend(attend, None),
            },
            Kernel::AttendLatent(attend) => self.attend_latent(attend),
            Kernel::LayerNorm(norm) => self.layer_norm(norm),
            Kernel::JoinParts(join) => self.join(join),
            Kernel::RotateHeads(rotate) => self.rotate_heads(rotate),
            Kernel::StoreEntries(store) => self.store(store),
            Kernel::Compress(compress) => self.compress(compress),
            Kernel::Index(index) => self.index(index),
            Kernel::AttendSparse(attend) => self.attend_sparse(attend),
            Kernel::AttendDelta(attend) => self.attend_delta(attend),
            Kernel::Route(route) => match fused {
                Some(Kernel::Claim(claim)) => self.route(route, Some(claim)),
                _ => self.route(route, None),
            },
            Kernel::Claim(claim) => self.claim(claim),
            Kernel::GroupChoices(group) => self.group(group),
            Kernel::MixExperts(mix) => self.mix(mix),
            Kernel::GatherRows(gather) => self.gather(gather),
            Kernel::SplitParts(split) => self.split(split),
            Kernel::SliceColumns(columns) => self.columns(columns),
            Kernel::Elementwise(elementwise) => self.elementwise(elementwise),
            Kernel::MixStreams(streams) => self.streams(streams),
            Kernel::Shortlist(shortlist) => self.shortlist(shortlist),
            &Kernel::CopyPage { pages, page_bytes, from, to } => {
                let [from, to] = [from, to].map(|page| address(pages) + u64::from(page) * page_bytes as u64);
                self.pieces.push(piece(from, to, page_bytes));
                self.flush();
            }
        }
    }
}
