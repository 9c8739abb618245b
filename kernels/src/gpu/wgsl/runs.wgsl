// A batch's runs: rows of one sequence, with the slots from which their recurrent state is read and to which it goes.

struct Run { first: u32, rows: u32, source: u32, destination: u32 }

// Of a sequence's runs only the longest writes its results. The others keep the states along the way.
fn is_longest_run(index: u32) -> bool {
    return index + 1u == args.runs || run_table[min(index + 1u, args.runs - 1u)].first != run_table[index].first;
}
