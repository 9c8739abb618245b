// The arguments of both matrix products, and what they do with a finished sum.
#pragma once
#include "formats.cuh"

struct Product {
    const u8* weights;
    // Both start at the product's first column.
    const float* bias;
    float* out;
    u64 slot_bytes;
    u32 rows, width, gated;
    float scale;
};

constexpr u32 MAX_PRODUCTS = 3;

struct MultiplyArgs {
    Product products[MAX_PRODUCTS];
    const float* input;
    const Quantized* quantized;
    // Null unless the matrices are experts.
    const Choice* choices;
    const u32* slots;
    const u32* groups;
    // The tile of weight rows at which the second and the third product start.
    u32 starts[MAX_PRODUCTS - 1];
    u32 columns, row_bytes;
    // Rows of the output, and how many in a run share a row of the input.
    u32 items, items_per_input;
    u32 experts;
    // For `gemv`: the base-2 logarithm of the warps that share a row.
    u32 team_shift;
    // For `gemv`: whether the two products are a gate and the matrix that it gates, to be run as one.
    u32 paired;
    u32 padding;
};

// The product that `tile` belongs to. `tile` then counts from that product's start.
DEVICE const Product& find_product(const MultiplyArgs& args, u32& tile) {
    const u32 index = (tile >= args.starts[0]) + (tile >= args.starts[1]);
    if (index > 0) tile -= args.starts[index - 1];
    return args.products[index];
}

DEVICE float silu(float value) { return value / (1.0f + exponential(-value)); }

DEVICE float scaled(const Product& product, u32 row, float sum) {
    return product.scale * sum + (product.bias ? product.bias[row] : 0.0f);
}

DEVICE void store_product(const Product& product, u32 item, u32 row, float sum) {
    float& out = product.out[(u64)item * product.width + row];
    const float value = scaled(product, row, sum);
    out = product.gated ? silu(out) * value : value;
}
