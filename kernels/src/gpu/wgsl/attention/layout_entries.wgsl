// The cache layout of latent and sparse attention. Each entry is contiguous, since any few of them may be gathered. An
// entry is named by its last position.

fn plane_of(is_first: bool, pages: u32, position: u32, head: u32) -> u32 {
    let at = pages + position / PAGE_TOKENS;
    if is_first {
        return page_table[at] * args.kv_heads + head;
    }
    return second_page_table[at] * args.kv_heads + head;
}

fn first_word(is_first: bool, plane: u32) -> u32 {
    return plane * select(SECOND_PLANE_WORDS, PLANE_WORDS, is_first);
}

fn slot_of(is_first: bool, position: u32) -> u32 {
    return select(position % PAGE_TOKENS / SECOND_RATIO, position % PAGE_TOKENS / FIRST_RATIO, is_first);
}

fn chunk_word(is_first: bool, plane: u32, position: u32, chunk: u32) -> u32 {
    return first_word(is_first, plane) + CHUNK_WORDS * (slot_of(is_first, position) * CHUNKS + chunk);
}

fn scale_word(is_first: bool, plane: u32, position: u32, chunk: u32) -> u32 {
    let slots = slot_of(is_first, PAGE_TOKENS - 1u) + 1u;
    let scale = slot_of(is_first, position) * div_ceil(CHUNKS, CHUNKS_PER_SCALE) + chunk / CHUNKS_PER_SCALE;
    return first_word(is_first, plane) + slots * CHUNKS * CHUNK_WORDS + scale;
}
