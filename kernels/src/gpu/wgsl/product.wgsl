// What a matrix product does in both phases. One launch makes up to three products, block after block.

// A matrix's first byte and its rows; then where its first row's result goes, and where its bias lies, if anywhere.
struct Product { matrix: u32, outputs: u32, out_at: u32, width: u32, bias_at: u32, first_block: u32 }

fn product_of(block: u32) -> Product {
    if block >= args.first_block2 {
        return Product(args.matrix2, args.outputs2, args.out_at2, args.width2, args.bias_at2, args.first_block2);
    } else if block >= args.first_block1 {
        return Product(args.matrix1, args.outputs1, args.out_at1, args.width1, args.bias_at1, args.first_block1);
    }
    return Product(args.matrix0, args.outputs0, args.out_at0, args.width0, args.bias_at0, args.first_block0);
}

fn silu(gate: f32) -> f32 {
    // The limit keeps the exponential finite.
    return gate / (1.0 + exp(min(-gate, 80.0)));
}

fn store(product: Product, row: u32, output: u32, sum: f32) {
    let at = product.out_at + row * product.width + output;
    var y = args.scale * sum;
    if product.bias_at != ABSENT {
        y += bias[product.bias_at + output];
    }
    if args.gated != 0u {
        y *= silu(out[at]);
    }
    out[at] = y;
}
