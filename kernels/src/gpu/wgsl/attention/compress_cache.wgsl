// The layout of a compressor's cache: for each position, its values and then its gates.

fn recent_at(pages: u32, position: u32) -> u32 {
    return (page_table[pages + position / PAGE_TOKENS] * PAGE_TOKENS + position % PAGE_TOKENS) * args.stride;
}
