//! Attention over entries that lie anywhere in a cache, such as latents or an indexer's choice.
//!
//! Entries are taken a page's worth at a time. Their keys are transposed once for all the queries.

use bytemuck::{Zeroable, cast_slice_mut};

use super::{
    HeadPage, PAGE_VECTORS, Query, attend_in_tiles,
    bf16::{Bf16Plane, pair_rows, round_queries},
    kv_pages::KvEntry,
    visible_positions,
};
use crate::{
    KvFormat, PAGE_TOKENS,
    cpu::{
        GROUP, Isa, Strip,
        float_tile::RightOperand,
        isa::{compiled_for, with_bf16, with_simd},
        simd::{LANES, LINE_BYTES, Line, Simd},
    },
};

/// A function from an index in a list to that cached entry.
pub type EntryLookup<'a> = &'a dyn Fn(usize) -> KvEntry<'a>;

/// A list of cached entries, which queries see by their indices.
#[derive(Clone, Copy)]
pub struct EntryList<'a> {
    /// Each one's key.
    pub keys: EntryLookup<'a>,
    /// Each one's value, unless that is the start of its key.
    pub values: Option<EntryLookup<'a>>,
    /// The length of the list. It may go on past what the queries see.
    pub count: usize,
    /// Values in a key.
    pub key_dim: usize,
    /// Values in a value.
    pub value_dim: usize,
    /// How all are stored.
    pub format: KvFormat,
}

/// As [`attend`](super::attend), over a list of entries. `scratch` must hold 64 keys as floats.
///
/// If it `may_round`, it does so as [`attend_rounded`](super::attend_rounded) does.
///
/// # Panics
/// If an entry is narrower than the list says, or of another format.
pub fn attend_gathered(isa: Isa, list: EntryList<'_>, may_round: bool, queries: &mut [Query], scratch: &mut [Strip]) {
    let scratch = cast_slice_mut(scratch);
    let mut exactly = |queries: &mut [Query]| {
        with_simd!(floats isa, s => match list.format {
            KvFormat::F32 => attend_list::<_, 4, false>(s, list, queries, scratch),
            KvFormat::F16 => attend_list::<_, 2, false>(s, list, queries, scratch),
            KvFormat::Q8 => attend_list::<_, 1, false>(s, list, queries, scratch),
        })
    };
    with_bf16!(isa, s => match (list.format, may_round) {
        (KvFormat::F16, true) => attend_list::<_, 2, true>(s, list, queries, scratch),
        (KvFormat::Q8, true) => attend_list::<_, 1, true>(s, list, queries, scratch),
        _ => exactly(queries),
    }, else exactly(queries))
}

fn attend_list<S: Simd, const BYTES: usize, const PAIRS: bool>(
    s: S,
    list: EntryList<'_>,
    queries: &mut [Query],
    scratch: &mut [Line],
) {
    let EntryList { key_dim, value_dim, count, .. } = list;
    let indices = visible_positions(queries);
    if indices.is_empty() {
        return;
    }
    if PAIRS {
        compiled_for!(s, round_queries(s, queries, key_dim));
    }
    let (key_scratch, value_scratch) = scratch.split_at_mut(TransposedKeys::<BYTES, PAIRS>::lines(key_dim));
    let first = indices.start - indices.start % PAGE_TOKENS;
    let mut key_cursor = EntryCursor::<BYTES>::new(list.keys, first, count, key_dim);
    let mut value_cursor = list.values.map(|values| EntryCursor::<BYTES>::new(values, first, count, value_dim));
    assert!(value_cursor.is_some() || value_dim <= key_dim);

    for first_position in (first..indices.end).step_by(PAGE_TOKENS) {
        let slots = (indices.end - first_position).min(PAGE_TOKENS);
        let key_rows = key_cursor.next_page();
        let values = value_cursor.as_mut().map_or(key_rows, EntryCursor::next_page);
        let keys = TransposedKeys::<BYTES, PAIRS>::of(s, key_rows, slots, key_scratch);
        if PAIRS {
            let vectors = value_dim.div_ceil(LANES);
            // SAFETY: each of the entries has that many vectors.
            compiled_for!(s, unsafe { pair_rows(s, values, [slots, vectors], value_scratch) });
            let values = Bf16Plane { lines: value_scratch, width: vectors };
            attend_in_tiles(
                s,
                HeadPage { keys, values, key_dim: key_dim.div_ceil(2), value_dim, first_position },
                queries,
            );
        } else {
            attend_in_tiles(s, HeadPage { keys, values, key_dim, value_dim, first_position }, queries);
        }
    }
}

/// A cursor over a list of entries, a page's worth at a time. The last entry stands in for those past the end.
pub(super) struct EntryCursor<'a, const BYTES: usize> {
    lookup: EntryLookup<'a>,
    count: usize,
    dim: usize,
    /// The index that `upcoming` starts at.
    next: usize,
    current: [KvEntry<'a>; PAGE_TOKENS],
    upcoming: [KvEntry<'a>; PAGE_TOKENS],
}

impl<'a, const BYTES: usize> EntryCursor<'a, BYTES> {
    pub fn new(lookup: EntryLookup<'a>, first: usize, count: usize, dim: usize) -> Self {
        let unread = [lookup(first); PAGE_TOKENS];
        let mut cursor = EntryCursor { lookup, count, dim, next: first, current: unread, upcoming: unread };
        cursor.look_ahead();
        cursor
    }

    fn look_ahead(&mut self) {
        for (slot, entry) in self.upcoming.iter_mut().enumerate() {
            *entry = (self.lookup)((self.next + slot).min(self.count - 1));
            assert!(entry.element_bytes == BYTES && entry.dim >= self.dim, "the entry is of another cache");
        }
    }

    pub fn next_page(&mut self) -> EntryRows<'_, BYTES> {
        self.current = self.upcoming;
        self.next += PAGE_TOKENS;
        self.look_ahead();
        EntryRows { entries: &self.current, ahead: NextEntries(&self.upcoming), dim: self.dim }
    }
}

/// The next page's worth of entries, which are prefetched while these are multiplied.
#[derive(Clone, Copy)]
struct NextEntries<'a, const BYTES: usize>(&'a [KvEntry<'a>; PAGE_TOKENS]);

impl<const BYTES: usize> NextEntries<'_, BYTES> {
    /// Prefetches as many of their values as `count` vectors hold, after `done` vectors' worth.
    #[inline(always)]
    fn fetch<S: Simd>(self, s: S, done: usize, count: usize) {
        // A run of four vectors of each entry in turn needs no division by its width.
        let run = done / 4;
        let first = (run / PAGE_TOKENS * 4 + done % 4) * LANES * BYTES;
        for line in 0..(count * LANES * BYTES).div_ceil(LINE_BYTES) {
            s.prefetch(self.0[run % PAGE_TOKENS].start.wrapping_add(first + line * LINE_BYTES));
        }
    }
}

/// A page's worth of cached entries, read in place as the rows of a matrix.
#[derive(Clone, Copy)]
pub(super) struct EntryRows<'a, const BYTES: usize> {
    entries: &'a [KvEntry<'a>; PAGE_TOKENS],
    ahead: NextEntries<'a, BYTES>,
    dim: usize,
}

impl<const BYTES: usize> RightOperand for EntryRows<'_, BYTES> {
    #[inline(always)]
    fn fetch_ahead<S: Simd>(self, s: S, done: usize, count: usize) {
        self.ahead.fetch(s, done, count);
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(self, s: S, row: usize, vector: usize) -> S::Floats {
        // SAFETY: the caller stays within the entries, which are padded to whole vectors and aligned.
        unsafe {
            let entry = self.entries.get_unchecked(row);
            let values = entry.start.add(BYTES * vector * LANES);
            match BYTES {
                4 => s.floats(*values.cast()),
                2 => s.widen_f16(*values.cast()),
                _ => {
                    let scale = *entry.scales.add(vector * LANES / GROUP * entry.scale_stride);
                    s.mul(s.widen_i8(*values.cast()), s.splat(scale))
                }
            }
        }
    }
}

/// A page's worth of keys, transposed to `[sixteen slots][dimension]`. With `PAIRS`, a lane has two bf16 dimensions.
#[derive(Clone, Copy)]
pub(super) struct TransposedKeys<'a, const BYTES: usize, const PAIRS: bool> {
    lines: &'a [Line],
    /// Lines for each sixteen slots.
    depth: usize,
    ahead: NextEntries<'a, BYTES>,
}

impl<'a, const BYTES: usize, const PAIRS: bool> TransposedKeys<'a, BYTES, PAIRS> {
    /// How many of an entry's vectors make one vector of lanes.
    const PACKED: usize = if PAIRS { 2 } else { 1 };

    /// The lines of scratch memory that keys of `dim` values take.
    pub fn lines(dim: usize) -> usize {
        PAGE_VECTORS * dim.div_ceil(Self::PACKED).next_multiple_of(LANES)
    }

    /// Transposes the first `slots` of `rows`, and any others that share their vectors.
    pub fn of<S: Simd>(s: S, rows: EntryRows<'a, BYTES>, slots: usize, scratch: &'a mut [Line]) -> Self {
        let depth = Self::lines(rows.dim) / PAGE_VECTORS;
        let vectors = rows.dim.div_ceil(LANES);
        let lines = &mut scratch[..Self::lines(rows.dim)];
        compiled_for!(s, {
            let mut square = [Line::zeroed(); LANES];
            for (sixteen, keys) in lines.chunks_mut(depth).enumerate().take(slots.div_ceil(LANES)) {
                for (column, to) in keys.chunks_mut(LANES).enumerate() {
                    for (slot, line) in square.iter_mut().enumerate() {
                        let (row, vector) = (sixteen * LANES + slot, Self::PACKED * column);
                        // SAFETY: there is a row for each slot, with so many `vectors`.
                        line.0 = s.to_array(unsafe {
                            match (PAIRS, vector + 1 < vectors) {
                                (false, _) => rows.load(s, row, vector),
                                (true, false) => s.narrow_bf16(rows.load(s, row, vector), s.zeros()),
                                (true, true) => s.narrow_bf16(rows.load(s, row, vector), rows.load(s, row, vector + 1)),
                            }
                        });
                    }
                    s.transpose(&square, 1, to, std::array::from_fn(|lane| lane));
                }
            }
        });
        TransposedKeys { lines, depth, ahead: rows.ahead }
    }
}

impl<const BYTES: usize, const PAIRS: bool> RightOperand for TransposedKeys<'_, BYTES, PAIRS> {
    const HAS_PAIRS: bool = PAIRS;

    #[inline(always)]
    fn fetch_ahead<S: Simd>(self, s: S, done: usize, count: usize) {
        for part in 0..Self::PACKED {
            self.ahead.fetch(s, Self::PACKED * done + part * count, count);
        }
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(self, s: S, row: usize, vector: usize) -> S::Floats {
        // SAFETY: the caller stays within the slots and the dimensions.
        s.floats(unsafe { self.lines.get_unchecked(vector * self.depth + row) }.0)
    }
}
