// Adds up the chosen experts' outputs by their weights. A thread takes one value of the result.

fn run(block: u32, thread: u32) {
    let index = block * THREADS + thread;
    if index < args.items {
        let first = index / args.width * args.used;
        var sum = 0.0;
        for (var choice = first; choice < first + args.used; choice++) {
            if choices[choice].expert != ELSEWHERE {
                sum += choices[choice].weight * parts[choice * args.width + index % args.width];
            }
        }
        out[index] = sum;
    }
}
