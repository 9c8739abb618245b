//! The CUDA launches that read weight matrices: the embedding lookup, GEMV and GEMM.

use offload_kernels::{
    Phase,
    gpu::{Embed, FEW_ROWS, InputQuantization, Matrix, Multiply, Product, Slice, codebook_offset},
};

use super::{
    arguments::{self, Activation, Address, EmbedArgs, MultiplyArgs, address, optional},
    launches::{CallList, ROW_THREADS, SPAN},
};

/// Rows of weights in a block of `gemm`.
const GEMM_ROWS: usize = 128;
/// Its items, and those where it is pipelined.
const GEMM_ITEMS: usize = 64;
const PIPELINED_ITEMS: usize = 128;
const PIPELINED_SHARED_BYTES: u32 = 99 << 10;
/// About as many warps as a large card holds at once.
const BUSY_WARPS: usize = 2048;
/// The most tiles of `gemv` along the grid's second axis.
const GEMV_AXIS: usize = 32768;

impl CallList {
    pub fn embed(&mut self, embed: &Embed) {
        let arguments = EmbedArgs {
            table: matrix_arguments(&embed.table),
            codebook: codebook(&embed.table, embed.codebooks),
            rows: address(embed.row_table),
            out: address(embed.out),
            first_token: embed.first_token as u32,
            columns: embed.table.columns as u32,
            rotated: embed.table.format.is_rotated().into(),
            scale: embed.scale,
        };
        let (module, grid) = (embed.table.unpacked_as().name(), [embed.rows, embed.table.columns.div_ceil(SPAN), 1]);
        self.launch([module, &format!("embed_{module}")], grid, ROW_THREADS, arguments);
    }

    pub fn multiply(&mut self, multiply: &Multiply) {
        // A prompt of few rows would leave a tile nearly empty.
        let tiled = multiply.phase == Phase::Prefill && multiply.rows > FEW_ROWS;
        let mut rest = &multiply.products[..];
        while let [first, others @ ..] = rest {
            let is_alike = |other: &Product| other.matrix.format == first.matrix.format;
            let paired = !tiled && others.first().is_some_and(|up| is_alike(up) && first.is_gate_of(up));
            // A gated product reads what an earlier one wrote, so it cannot run beside it.
            let beside = |other: &&Product| first.gated.or(other.gated).is_none() && is_alike(other);
            let count = if paired { 2 } else { 1 + others.iter().take(2).take_while(beside).count() };
            let (together, later) = rest.split_at(count);
            rest = later;
            let mut arguments = shared_arguments(multiply, together);
            let module = first.matrix.unpacked_as().name();
            if !tiled {
                let name = if multiply.rows == 1 { "gemv" } else { "gemv_few" };
                let grid = gemv_grid(&mut arguments, together, multiply.decode_repeats(), paired);
                self.launch([module, &format!("{name}_{module}")], grid, 128, arguments);
                continue;
            }
            let is_pipelined =
                self.capability >= 80 && InputQuantization::of(first.matrix.format) == Some(InputQuantization::Groups);
            let (items, shared_bytes) =
                if is_pipelined { (PIPELINED_ITEMS, PIPELINED_SHARED_BYTES) } else { (GEMM_ITEMS, 0) };
            let grid = gemm_grid(&mut arguments, together, items);
            self.launch_with_shared([module, &format!("gemm_{module}")], grid, 256, shared_bytes, arguments);
        }
    }
}

fn codebook(matrix: &Matrix, codebooks: Option<Slice>) -> Address {
    let book = |offset| address(codebooks.expect("a format with a codebook gets it")) + offset as u64;
    codebook_offset(matrix.format).map_or(0, book)
}

fn matrix_arguments(matrix: &Matrix) -> arguments::Matrix {
    let [tile_rows, tile_columns] = matrix.scale_tile.unwrap_or([usize::MAX; 2]);
    arguments::Matrix {
        data: address(matrix.data),
        slot_bytes: matrix.stride() as u64,
        scales_offset: matrix.scale_tile.map_or(0, |_| matrix.scales_offset() as u64),
        rows: matrix.rows as u32,
        row_bytes: matrix.format.row_bytes(matrix.columns) as u32,
        tile_rows: tile_rows.min(matrix.rows) as u32,
        tile_columns: tile_columns.min(matrix.columns) as u32,
        scales_per_row: matrix.columns.div_ceil(tile_columns) as u32,
        padding: 0,
    }
}

fn shared_arguments(multiply: &Multiply, products: &[Product]) -> MultiplyArgs {
    let (matrix, routed) = (products[0].matrix, multiply.routed);
    let mut arguments = MultiplyArgs {
        codebook: codebook(&matrix, multiply.codebooks),
        input: address(multiply.input),
        quantized: optional(multiply.quantized),
        choices: optional(routed.map(|routed| routed.choices)),
        slots: optional(routed.map(|routed| routed.slots)),
        groups: optional(routed.and_then(|routed| routed.groups)),
        starts: [u32::MAX; 2],
        columns: matrix.columns as u32,
        items: multiply.output_rows() as u32,
        items_per_input: multiply.rows_per_input() as u32,
        experts: routed.map_or(1, |routed| routed.experts as u32),
        ..MultiplyArgs::default()
    };
    for (slot, product) in arguments.products.iter_mut().zip(products) {
        let first_column = |slice| address(slice) + 4 * product.first as u64;
        *slot = arguments::Product {
            matrix: matrix_arguments(&product.matrix),
            bias: product.bias.map_or(0, first_column),
            out: first_column(product.out),
            activation: product.gated.map_or_else(Activation::default, Activation::from),
            width: product.width as u32,
            gated: product.gated.is_some().into(),
            scale: product.scale,
            padding: 0,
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

fn gemm_grid(arguments: &mut MultiplyArgs, products: &[Product], tile_items: usize) -> [usize; 3] {
    let (items, experts) = (arguments.items as usize, arguments.experts as usize);
    // A block loops over the tiles of an expert that has more than twice its share.
    let item_tiles = items.min(2 * items.div_ceil(experts)).div_ceil(tile_items);
    [item_tiles, place_tiles(arguments, products, GEMM_ROWS), experts]
}

fn gemv_grid(arguments: &mut MultiplyArgs, products: &[Product], repeats: usize, paired: bool) -> [usize; 3] {
    let matrix = products[0].matrix;
    // Warps share a row only to fill the device, and only while each lane still has something to load.
    let loads = matrix.columns / if matrix.format.is_integer() { 32 } else { 16 };
    let rows = repeats * products.iter().map(|product| product.matrix.rows).sum::<usize>();
    let wanted = BUSY_WARPS.div_ceil(rows.div_ceil(4)).next_power_of_two();
    arguments.team_shift = wanted.min(loads / 32).clamp(1, 4).ilog2();
    arguments.paired = paired.into();
    let teams = 4 >> arguments.team_shift;
    let tiles = match paired {
        true => place_tiles(arguments, &products[..1], 2 * teams),
        false => place_tiles(arguments, products, 4 * teams),
    };
    [repeats, tiles.min(GEMV_AXIS), tiles.div_ceil(GEMV_AXIS)]
}
