// The cache layout of ordinary attention. The first cache holds keys, chunk by chunk, and the second holds values,
// position by position. In both, neighbouring threads read neighbouring words.

// The number of the plane that holds a position.
fn plane_of(is_key: bool, pages: u32, position: u32, kv_head: u32) -> u32 {
    return page_table[pages + position / PAGE_TOKENS] * args.kv_heads + kv_head;
}

fn first_word(is_key: bool, plane: u32) -> u32 {
    return plane * select(VALUE_PLANE_WORDS, PLANE_WORDS, is_key);
}

fn chunk_word(is_key: bool, plane: u32, position: u32, chunk: u32) -> u32 {
    let token = position % PAGE_TOKENS;
    let place = select(token * VALUE_CHUNKS + chunk, chunk * PAGE_TOKENS + token, is_key);
    return first_word(is_key, plane) + CHUNK_WORDS * place;
}

fn scale_word(is_key: bool, plane: u32, position: u32, chunk: u32) -> u32 {
    let run = select(VALUE_CHUNKS, CHUNKS, is_key) * CHUNK_WORDS + chunk / CHUNKS_PER_SCALE;
    return first_word(is_key, plane) + PAGE_TOKENS * run + position % PAGE_TOKENS;
}
