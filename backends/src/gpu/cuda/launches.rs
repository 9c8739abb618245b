//! Turns commands into launches: their geometry, and the pairs that run as one.

use std::ffi::c_void;

use bytemuck::Pod;
use offload_kernels::{
    KvFormat, Pairing, Phase,
    gpu::{self, Kernel, KvCache, Prepare, QUANTIZED_GROUP, Slice, attention_splits},
};

use super::{
    arguments::{
        Address, AttendArgs, Cache, ClaimArgs, EmbedArgs, GatherArgs, GroupArgs, MixArgs, Piece, PrepareArgs,
        RotateArgs, RouteArgs, TransferArgs, address, optional,
    },
    driver::Pinned,
    products::multiply,
};
use crate::gpu::Command;

/// Words of a row that a block of the row kernels takes.
const SPAN: usize = 1024;
const ROW_THREADS: u32 = 256;
const ROUTING_THREADS: u32 = 256;
/// Above this, a copy engine is quicker than the `transfer` kernel.
const SMALL_TRANSFER_BYTES: usize = 64 << 10;

/// One call to the driver.
pub(super) enum Step {
    Launch { module: &'static str, name: String, grid: [usize; 3], threads: u32, arguments: Vec<u64> },
    ToDevice { from: *mut c_void, to: Slice },
    ToHost { from: Slice, to: *mut c_void },
}

impl Step {
    pub fn launch(module: &'static str, name: String, grid: [usize; 3], threads: u32, arguments: impl Pod) -> Step {
        Step::Launch { module, name, grid, threads, arguments: bytemuck::pod_collect_to_vec(&[arguments]) }
    }
}

#[derive(Default)]
struct Steps {
    steps: Vec<Step>,
    /// Small copies that wait to share a launch.
    pieces: Vec<Piece>,
}

pub(super) fn steps(commands: &[Command], staging: &[Pinned]) -> Vec<Step> {
    let mut steps = Steps::default();
    let mut commands = commands.iter().peekable();
    let mut previous = None;
    while let Some(command) = commands.next() {
        // Copies in one direction are independent of each other.
        if previous.replace(std::mem::discriminant(command)) != Some(std::mem::discriminant(command)) {
            steps.flush();
        }
        match *command {
            Command::Receive { from, offset, to } => {
                let host = staging[from.0].at(offset, to.bytes);
                let piece = piece(staging[from.0].address + offset as u64, address(to), to.bytes);
                steps.copy(piece, Step::ToDevice { from: host, to });
            }
            Command::Send { from, to, offset } => {
                let host = staging[to.0].at(offset, from.bytes);
                let piece = piece(address(from), staging[to.0].address + offset as u64, from.bytes);
                steps.copy(piece, Step::ToHost { from, to: host });
            }
            Command::Run(ref kernel) => {
                let joined = commands.next_if(|next| matches!(next, Command::Run(next) if joins(kernel, next)));
                steps.kernel(kernel, joined);
            }
        }
    }
    steps.flush();
    steps.steps
}

/// Whether the last launch of `kernel` can do the work of `next` too.
fn joins(kernel: &Kernel, next: &Kernel) -> bool {
    match (kernel, next) {
        (Kernel::Route(route), Kernel::Claim(claim)) => {
            (claim.choices, claim.count) == (route.choices, route.rows * route.routing.used)
        }
        (Kernel::Attend(attend), Kernel::Prepare(next @ Prepare { sum: None, norm: None, .. })) => {
            let shape = attend.cache.shape;
            (next.input, next.rows, next.width) == (attend.out, attend.rows, shape.heads * shape.head_dim)
                && attention_splits(attend.phase, attend.rows) > 1
                && shape.head_dim.is_multiple_of(QUANTIZED_GROUP)
        }
        _ => false,
    }
}

fn piece(from: Address, to: Address, bytes: usize) -> Piece {
    Piece { from, to, words: bytes as u64 / 4 }
}

fn cache(cache: &KvCache, row_table: Slice, page_table: Slice) -> Cache {
    let (shape, stored) = (cache.shape, cache.shape.kv_shape(cache.format));
    Cache {
        keys: address(cache.keys),
        values: address(cache.values),
        rows: address(row_table),
        page_table: address(page_table),
        format: match cache.format {
            KvFormat::F32 => 0,
            KvFormat::F16 => 1,
            KvFormat::Q8 => 2,
        },
        plane_bytes: stored.plane_bytes() as u32,
        heads: shape.heads as u32,
        kv_heads: shape.kv_heads as u32,
        head_dim: shape.head_dim as u32,
        padded_dim: stored.padded_dim() as u32,
        window: shape.window.and_then(|window| window.try_into().ok()).unwrap_or(u32::MAX),
        scale: shape.scale,
    }
}

fn claim_arguments(claim: &gpu::Claim) -> ClaimArgs {
    let [choices, slots, taken, left] = [claim.choices, claim.slots, claim.taken, claim.left].map(address);
    ClaimArgs { choices, slots, taken, left, count: claim.count as u32, padding: 0 }
}

impl Steps {
    fn common(&mut self, name: impl Into<String>, grid: [usize; 3], threads: u32, arguments: impl Pod) {
        self.steps.push(Step::launch("common", name.into(), grid, threads, arguments));
    }

    fn by_rows(&mut self, name: &str, rows: usize, width: usize, arguments: impl Pod) {
        self.common(name, [rows, width.div_ceil(SPAN), 1], ROW_THREADS, arguments);
    }

    fn copy(&mut self, piece: Piece, by_engine: Step) {
        if 4 * piece.words as usize <= SMALL_TRANSFER_BYTES {
            self.pieces.push(piece);
        } else {
            self.steps.push(by_engine);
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

    fn kernel(&mut self, kernel: &Kernel, joined: Option<&Command>) {
        match kernel {
            Kernel::Embed(embed) => self.embed(embed),
            Kernel::Prepare(prepare) => self.prepare(prepare),
            Kernel::Multiply(products) => multiply(products, &mut self.steps),
            Kernel::Rotate(rotate) => self.rotate(rotate),
            Kernel::Attend(attend) => match joined {
                Some(Command::Run(Kernel::Prepare(next))) => self.attend(attend, next.quantized),
                _ => self.attend(attend, None),
            },
            Kernel::Route(route) => match joined {
                Some(Command::Run(Kernel::Claim(claim))) => self.route(route, claim_arguments(claim)),
                _ => self.route(route, ClaimArgs { choices: address(route.choices), ..ClaimArgs::default() }),
            },
            Kernel::Claim(claim) => {
                let blocks = claim.count.div_ceil(ROUTING_THREADS as usize);
                self.common("claim", [blocks, 1, 1], ROUTING_THREADS, claim_arguments(claim));
            }
            Kernel::Group(group) => {
                let [choices, groups] = [group.choices, group.groups].map(address);
                let arguments = GroupArgs { choices, groups, count: group.count as u32, experts: group.experts as u32 };
                self.common("group", [1; 3], ROUTING_THREADS, arguments);
            }
            Kernel::Mix(mix) => {
                let [parts, choices, out] = [mix.parts, mix.choices, mix.out].map(address);
                let arguments = MixArgs { parts, choices, out, used: mix.used as u32, width: mix.width as u32 };
                self.by_rows("mix", mix.rows, mix.width, arguments);
            }
            Kernel::Gather(gather) => {
                let [input, indices, out] = [gather.input, gather.indices, gather.out].map(address);
                let arguments = GatherArgs { input, indices, out, width: gather.width as u32, padding: 0 };
                self.by_rows("gather", gather.rows, gather.width, arguments);
            }
            &Kernel::CopyPage { pages, page_bytes, from, to } => {
                let [from, to] = [from, to].map(|page| address(pages) + u64::from(page) * page_bytes as u64);
                self.pieces.push(piece(from, to, page_bytes));
                self.flush();
            }
            other => unimplemented!("CUDA has no kernel for {other:?}"),
        }
    }

    fn embed(&mut self, embed: &gpu::Embed) {
        let (table, format) = (embed.table, embed.table.format);
        let arguments = EmbedArgs {
            table: address(table.data),
            rows: address(embed.row_table),
            out: address(embed.out),
            first_token: embed.first_token as u32,
            tokens: table.rows as u32,
            columns: table.columns as u32,
            row_bytes: format.row_bytes(table.columns) as u32,
            scale: embed.scale,
            padding: 0,
        };
        self.steps.push(Step::launch(format.name(), format!("embed_{format}"), [embed.rows, 1, 1], 128, arguments));
    }

    fn prepare(&mut self, prepare: &Prepare) {
        let (sum, norm) = (prepare.sum, prepare.norm);
        let arguments = PrepareArgs {
            input: address(prepare.input),
            addend: optional(sum.map(|sum| sum.addend)),
            second: optional(sum.and_then(|sum| sum.second)),
            sum: optional(sum.map(|sum| sum.out)),
            weight: optional(norm.map(|norm| norm.weight)),
            normed: optional(norm.map(|norm| norm.out)),
            quantized: optional(prepare.quantized),
            width: prepare.width as u32,
            scale: sum.map_or(0.0, |sum| sum.scale),
            eps: norm.map_or(0.0, |norm| norm.eps),
            padding: 0,
        };
        self.by_rows("prepare", prepare.rows, prepare.width, arguments);
    }

    fn rotate(&mut self, rotate: &gpu::Rotate) {
        let [q, k, v, angles, queries] = [rotate.q, rotate.k, rotate.v, rotate.angles, rotate.queries].map(address);
        let arguments = RotateArgs {
            cache: cache(&rotate.cache, rotate.row_table, rotate.page_table),
            q,
            k,
            v,
            angles,
            norms: rotate.head_norms.map_or([0; 2], |norms| norms.map(|(weight, _)| address(weight))),
            queries,
            eps: rotate.head_norms.map_or([0.0; 2], |norms| norms.map(|(_, eps)| eps)),
            neighbours: (rotate.pairing == Pairing::Neighbours).into(),
            padding: 0,
        };
        let heads = rotate.cache.shape.heads + 2 * rotate.cache.shape.kv_heads;
        self.common("rotate", [rotate.rows, heads.div_ceil(4), 1], 128, arguments);
    }

    fn attend(&mut self, attend: &gpu::Attend, quantized: Option<Slice>) {
        let (shape, format, rows) = (attend.cache.shape, attend.cache.format, attend.rows);
        let splits = attention_splits(attend.phase, rows);
        let arguments = AttendArgs {
            cache: cache(&attend.cache, attend.row_table, attend.page_table),
            queries: address(attend.queries),
            partials: address(attend.partials),
            out: address(attend.out),
            quantized: optional(quantized),
            rows: rows as u32,
            splits: splits as u32,
        };
        let dim = shape.head_dim.next_power_of_two().max(64);
        // Tensor cores would round an exact cache to halves.
        if attend.phase == Phase::Prefill && format != KvFormat::F32 {
            return self.common(format!("attend_tiled_{dim}"), [shape.heads, rows.div_ceil(64), 1], 128, arguments);
        }
        let head_blocks = shape.kv_heads * (shape.heads / shape.kv_heads).div_ceil(4);
        self.common(format!("attend_split_{format}_{dim}"), [head_blocks, splits, rows], 128, arguments);
        if splits > 1 {
            self.common("combine", [shape.head_dim.div_ceil(32), shape.heads, rows], 256, arguments);
        }
    }

    fn route(&mut self, route: &gpu::Route, claim: ClaimArgs) {
        let arguments = RouteArgs {
            scores: address(route.scores),
            claim,
            experts: route.routing.experts as u32,
            used: route.routing.used as u32,
            normalize: route.routing.normalize.into(),
            padding: 0,
        };
        self.common("route", [route.rows, 1, 1], ROUTING_THREADS, arguments);
    }
}
