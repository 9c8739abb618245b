//! The launches of a matrix product.

use offload_kernels::{
    Phase,
    gpu::{Multiply, Product},
};

use super::{
    arguments::{self, MultiplyArgs, address, optional},
    launches::Step,
};

/// A prompt of this few rows would leave a tile nearly empty.
const FEW_ROWS: usize = 4;
/// Rows of weights, and of input, in a block of `gemm`.
const GEMM_TILE: [usize; 2] = [128, 64];
/// About as many warps as a large card holds at once.
const BUSY_WARPS: usize = 2048;
/// The most tiles of `gemv` along the grid's second axis.
const GEMV_AXIS: usize = 32768;

pub(super) fn multiply(multiply: &Multiply, steps: &mut Vec<Step>) {
    let tiled = multiply.phase == Phase::Prefill && multiply.rows > FEW_ROWS;
    let mut rest = &multiply.products[..];
    while let [first, others @ ..] = rest {
        let paired = !tiled && others.first().is_some_and(|second| is_gate_of(first, second));
        // A gated product reads what an earlier one wrote, so it cannot run beside it.
        let beside = |other: &&Product| {
            first.gated.is_none() && other.gated.is_none() && other.matrix.format == first.matrix.format
        };
        let count = if paired { 2 } else { 1 + others.iter().take(2).take_while(beside).count() };
        let together;
        (together, rest) = rest.split_at(count);
        let mut arguments = shared_arguments(multiply, together);
        let (name, grid, threads) = if tiled {
            ("gemm", gemm_grid(&mut arguments, together), 256)
        } else {
            ("gemv", gemv_grid(&mut arguments, together, paired), 128)
        };
        let format = first.matrix.format;
        steps.push(Step::launch(format.name(), format!("{name}_{format}"), grid, threads, arguments));
    }
}

fn is_gate_of(gate: &Product, up: &Product) -> bool {
    let place = |product: &Product| (product.out, product.width, product.first, product.matrix.rows);
    gate.gated.is_none() && up.gated.is_some() && gate.matrix.format == up.matrix.format && place(gate) == place(up)
}

fn shared_arguments(multiply: &Multiply, products: &[Product]) -> MultiplyArgs {
    let (matrix, routed) = (products[0].matrix, multiply.routed);
    let row_bytes = matrix.format.row_bytes(matrix.columns);
    let mut arguments = MultiplyArgs {
        input: address(multiply.input),
        quantized: optional(multiply.quantized),
        choices: optional(routed.map(|routed| routed.choices)),
        slots: optional(routed.map(|routed| routed.slots)),
        groups: optional(routed.and_then(|routed| routed.groups)),
        starts: [u32::MAX; 2],
        columns: matrix.columns as u32,
        row_bytes: row_bytes as u32,
        items: (multiply.rows * routed.map_or(1, |routed| routed.used)) as u32,
        items_per_input: routed.filter(|routed| !routed.input_per_choice).map_or(1, |routed| routed.used as u32),
        experts: routed.map_or(1, |routed| routed.experts as u32),
        ..MultiplyArgs::default()
    };
    for (slot, product) in arguments.products.iter_mut().zip(products) {
        let first_column = |slice| address(slice) + 4 * product.first as u64;
        *slot = arguments::Product {
            weights: address(product.matrix.data),
            bias: product.bias.map_or(0, first_column),
            out: first_column(product.out),
            slot_bytes: product.matrix.stride() as u64,
            rows: product.matrix.rows as u32,
            width: product.width as u32,
            gated: product.gated.is_some().into(),
            scale: product.scale,
        };
    }
    arguments
}

/// Lays the products' tiles end to end, and counts them.
fn place_tiles(arguments: &mut MultiplyArgs, products: &[Product], tile_rows: usize) -> usize {
    let mut tiles = 0;
    for (index, product) in products.iter().enumerate() {
        if index > 0 {
            arguments.starts[index - 1] = tiles as u32;
        }
        tiles += product.matrix.rows.div_ceil(tile_rows);
    }
    tiles
}

fn gemm_grid(arguments: &mut MultiplyArgs, products: &[Product]) -> [usize; 3] {
    let (items, experts) = (arguments.items as usize, arguments.experts as usize);
    // A block loops over the tiles of an expert that has more than twice its share.
    let item_tiles = items.min(2 * items.div_ceil(experts)).div_ceil(GEMM_TILE[1]);
    [item_tiles, place_tiles(arguments, products, GEMM_TILE[0]), experts]
}

fn gemv_grid(arguments: &mut MultiplyArgs, products: &[Product], paired: bool) -> [usize; 3] {
    let matrix = products[0].matrix;
    // Warps share a row only to fill the device, and only while each lane still has something to load.
    let loads = matrix.columns / if matrix.format.is_integer() { 32 } else { 16 };
    let rows = arguments.items as usize * products.iter().map(|product| product.matrix.rows).sum::<usize>();
    let wanted = BUSY_WARPS.div_ceil(rows.div_ceil(4)).next_power_of_two();
    arguments.team_shift = wanted.min(loads / 32).clamp(1, 4).ilog2();
    arguments.paired = paired.into();
    let teams = 4 >> arguments.team_shift;
    let tiles = match paired {
        true => place_tiles(arguments, &products[..1], 2 * teams),
        false => place_tiles(arguments, products, 4 * teams),
    };
    [arguments.items as usize, tiles.min(GEMV_AXIS), tiles.div_ceil(GEMV_AXIS)]
}
