// The terms that all KV cache layouts share. A head is cut into chunks of eight values, and a team has a thread for
// each.
//
// A shader has a first cache and a second. Its layout says what they hold, and supplies `plane_of`, `chunk_word` and
// `scale_word`. In eight bits, the scales follow all chunks of a plane.

alias Chunk = mat2x4f;

const CHUNK_WORDS = KV_BITS / 4u;
const CHUNKS_PER_SCALE = 4u;
const TEAMS = THREADS / LANES;
