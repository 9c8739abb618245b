// The scale, bias and activation that GEMV and GEMM apply to their sums. One launch makes up to three products.

// A matrix's first byte and its rows; then where its first row's result goes, and where its bias lies, if anywhere.
struct Product { matrix: u32, outputs: u32, out_at: u32, width: u32, bias_at: u32, first_block: u32 }

fn second_product() -> Product {
    return Product(args.matrix1, args.outputs1, args.out_at1, args.width1, args.bias_at1, args.first_block1);
}

fn product_of(block: u32) -> Product {
    if block >= args.first_block2 {
        return Product(args.matrix2, args.outputs2, args.out_at2, args.width2, args.bias_at2, args.first_block2);
    } else if block >= args.first_block1 {
        return second_product();
    }
    return Product(args.matrix0, args.outputs0, args.out_at0, args.width0, args.bias_at0, args.first_block0);
}

// A matrix that is not routed counts as expert 0.
fn biased(product: Product, expert: u32, output: u32, sum: f32) -> f32 {
    if product.bias_at == ABSENT {
        return args.scale * sum;
    }
    return args.scale * sum + bias[product.bias_at + expert * product.width + output];
}

fn store(product: Product, row: u32, output: u32, y: f32) {
    let at = product.out_at + row * product.width + output;
    if args.gated != 0u {
        out[at] = activated(out[at], y);
    } else {
        out[at] = y;
    }
}
