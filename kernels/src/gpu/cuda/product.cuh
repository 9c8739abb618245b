// The arguments of GEMV and GEMM, and the scale and bias that they apply to a finished sum.
#pragma once
#include "weights.cuh"

struct Product {
    Matrix matrix;
    // Both start at the product's first column.
    const float* bias;
    float* out;
    Activation activation;
    u32 width, gated;
    float scale;
    u32 padding;
};

constexpr u32 MAX_PRODUCTS = 3;

struct MultiplyArgs {
    Product products[MAX_PRODUCTS];
    const void* codebook;
    const float* input;
    const Quantized* quantized;
    // Null unless the matrices are experts.
    const Choice* choices;
    const u32* slots;
    const u32* groups;
    // The tile of weight rows at which the second and the third product start.
    u32 starts[MAX_PRODUCTS - 1];
    u32 columns;
    // Rows of the output, and how many in a run share a row of the input.
    u32 items, items_per_input;
    u32 experts;
    // For `gemv`: the base-2 logarithm of the warps that share a row.
    u32 team_shift;
    // For `gemv`: whether the two products are a gate and the matrix that it gates, to be run as one.
    u32 paired;
};

// The product that `tile` belongs to. `tile` then counts from that product's start.
DEVICE const Product& find_product(const MultiplyArgs& args, u32& tile) {
    const u32 index = (tile >= args.starts[0]) + (tile >= args.starts[1]);
    if (index > 0) tile -= args.starts[index - 1];
    return args.products[index];
}

// Turns the sums of one row of weights into its results.
struct Epilogue {
    float factor, bias;

    template <typename F> static DEVICE Epilogue of(const Product& product, u32 expert, u32 slot, u32 row) {
        return {product.scale * product.matrix.row(slot, row).factor<F>(),
                product.bias ? product.bias[(u64)expert * product.width + row] : 0.0f};
    }

    DEVICE float operator()(float sum) const { return factor * sum + bias; }
};
