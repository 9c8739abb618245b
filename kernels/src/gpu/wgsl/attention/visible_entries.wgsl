// The entries that a row of sparse attention sees: `from_groups` that come from groups, then the positions from
// `first_latest`.

struct List { finished: u32, from_groups: u32, first_latest: u32, count: u32 }

fn list_of(position: u32) -> List {
    let end = position + 1u;
    let finished = end / RATIO;
    let from_groups = min(finished, args.keep) * GROUP_ENTRIES;
    let first_latest = select(end - min(end, args.window), finished * RATIO, args.window == 0u);
    return List(finished, from_groups, first_latest, from_groups + end - first_latest);
}

fn splits_of(position: u32) -> Splits {
    return split_steps(0u, div_ceil(list_of(position).count, STEP_KEYS));
}
