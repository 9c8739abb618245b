//! Reads the fields of stored blocks into vectors that have one group of weights in each lane.
//!
//! An offset is a function of the group's number in its span. All of them are known when the kernel is compiled, and
//! the optimiser turns each into constant indices.

use bytemuck::cast;

use super::array;
use crate::cpu::{
    matmul::gemm::groups::SPAN_GROUPS,
    simd::{LANES, LINE_BYTES, Line, Permutes, unroll},
    unpack::at,
};

/// Times a byte, this is that byte four times.
pub(super) const EVERY_BYTE: u32 = 0x0101_0101;

/// Sixteen groups of stored weights, one for each lane, whose fields can be read by their offsets.
pub(super) trait GroupFields<S: Permutes>: Copy {
    /// The same groups, with offsets that count from `origin`. Fields within 64 bytes of it take the fewest steps.
    fn starting_at(self, origin: usize) -> Self;
    /// A constant for each group.
    fn each(self, s: S, value: impl Fn(usize) -> u32) -> S::Bytes;
    /// The bytes at four offsets.
    fn bytes(self, s: S, offsets: impl Fn(usize) -> [usize; 4]) -> S::Bytes;

    /// The four words from an offset on.
    #[inline(always)]
    fn four_words(self, s: S, offset: impl Fn(usize) -> usize) -> [S::Bytes; 4] {
        array!(word in 0..4 => self.word(s, |group| offset(group) + 4 * word))
    }

    /// The eight words from an offset on.
    #[inline(always)]
    fn eight_words(self, s: S, offset: impl Fn(usize) -> usize) -> [S::Bytes; 8] {
        let halves = array!(half in 0..2 => self.four_words(s, |group| offset(group) + 16 * half));
        array!(word in 0..8 => halves[word / 4][word % 4])
    }

    #[inline(always)]
    fn word(self, s: S, offset: impl Fn(usize) -> usize) -> S::Bytes {
        self.bytes(
            s,
            #[inline(always)]
            |group| {
                let first = offset(group);
                [first, first + 1, first + 2, first + 3]
            },
        )
    }

    /// The number in `width` bits, from a bit's offset on. They must lie in one word.
    #[inline(always)]
    fn number(self, s: S, width: usize, bit: impl Fn(usize) -> usize) -> S::Bytes {
        s.and(self.bits_from(s, bit), s.splat_quad((1 << width) - 1))
    }

    /// The rest of a word, from a bit's offset on.
    #[inline(always)]
    fn bits_from(self, s: S, bit: impl Fn(usize) -> usize) -> S::Bytes {
        s.shift_right(self.word(s, |group| bit(group) / 32 * 4), self.each(s, |group| bit(group) as u32 % 32))
    }

    #[inline(always)]
    fn f16(self, s: S, offset: impl Fn(usize) -> usize) -> S::Floats {
        let twice = self.bytes(s, |group| [offset(group), offset(group) + 1, offset(group), offset(group) + 1]);
        widen_f16(s, twice, [0, 1])
    }

    /// Moves `width` bits of each byte of `x` from a bit to bit `to`, and clears the rest.
    #[inline(always)]
    fn moved(self, s: S, x: S::Bytes, [width, to]: [u32; 2], from: impl Fn(usize) -> usize) -> S::Bytes {
        let counts = self.each(s, |group| (from(group) as u32 + 32 - to) % 32);
        let moved = if to == 0 { s.shift_right(x, counts) } else { s.rotate_right(x, counts) };
        s.and(moved, s.splat_quad((((1 << width) - 1) << to) * EVERY_BYTE))
    }
}

/// The f16 whose low and high byte lie at these places of each lane.
#[inline(always)]
pub(super) fn widen_f16<S: Permutes>(s: S, x: S::Bytes, [low, high]: [u16; 2]) -> S::Floats {
    let mut indices = [0; LANES];
    for lane in 0..LANES {
        indices[lane] = (low | high << 8) + 0x0404 * lane as u16;
    }
    let packed = s.permute(x, s.words(cast([indices; 2])));
    s.widen_f16(cast::<_, [_; 2]>(s.to_array(s.as_floats(packed)))[0])
}

/// Each byte takes the bits of its lane from one of the `offsets` on. Bits from outside the lane mean nothing.
#[inline(always)]
pub(super) fn spread<S: Permutes>(s: S, x: S::Bytes, offsets: [i32; 4]) -> S::Bytes {
    let even = u32::from_le_bytes([offsets[0] as u8, offsets[1] as u8, offsets[2] as u8, offsets[3] as u8]);
    let odd = even ^ (32 * EVERY_BYTE);
    s.bytes_from_bits(x, s.words(cast([[even, odd]; LANES / 2])))
}

/// The indices of a lane's own four bytes.
#[inline(always)]
pub(super) const fn own_bytes(lane: usize) -> u32 {
    4 * lane as u32 * EVERY_BYTE + 0x0302_0100
}

/// Takes the `n`th word of each quarter of four vectors, side by side, for each `n`.
#[inline(always)]
pub(super) fn transpose_quarters<S: Permutes>(s: S, vectors: [S::Bytes; 4]) -> [S::Bytes; 4] {
    let twos = [s.interleave(4, vectors[0], vectors[1]), s.interleave(4, vectors[2], vectors[3])];
    array!(word in 0..4 => s.interleave(8, twos[0][word / 2], twos[1][word / 2])[word % 2])
}

/// The lane of a group of the first or the second of [`TwoSpans`].
#[inline(always)]
pub(super) const fn lane_of(span: usize, group: usize) -> usize {
    group / 2 * 4 + span * 2 + group % 2
}

/// Decode's layout of lanes: the sixteen groups of two spans. Each quarter has the same two groups of both.
#[derive(Clone, Copy)]
pub(super) struct TwoSpans<'a> {
    spans: [&'a [u8]; 2],
    origin: usize,
}

impl<'a> TwoSpans<'a> {
    #[inline(always)]
    pub fn new(spans: [&'a [u8]; 2]) -> Self {
        TwoSpans { spans, origin: 0 }
    }

    /// Spans are read in windows of 64 bytes from the origin on. The last one ends where the span does.
    #[inline(always)]
    fn window_start(self, window: usize) -> usize {
        (self.origin + window * LINE_BYTES).min(self.spans[0].len().saturating_sub(LINE_BYTES))
    }

    /// A vector whose quarters start at these rising offsets of a span.
    #[inline(always)]
    fn quarters<S: Permutes>(self, s: S, span: usize, offsets: [usize; 4]) -> S::Bytes {
        let span = &self.spans[span][self.origin..];
        let end = (offsets[3] + 16).next_multiple_of(LINE_BYTES).min(span.len());
        let first = (offsets[0] / LINE_BYTES * LINE_BYTES).max(end.saturating_sub(2 * LINE_BYTES));
        if first > offsets[0] {
            return s.quarters(array!(quarter in 0..4 => at(span, offsets[quarter])));
        }
        // One or two windows hold them all, which takes fewer loads.
        let starts = array!(quarter in 0..4 => [(offsets[quarter] - first) as u32 * EVERY_BYTE; 4]);
        let indices =
            s.add_integers(s.words(cast(starts)), s.words(cast([array!(word in 0..4 => own_bytes(word)); 4])));
        let windows = [s.load_start(&span[first..]), s.load_start(&span[end.min(first + LINE_BYTES)..])];
        s.opaque(s.permute_two(windows, indices))
    }

    /// A byte's index in its window, and a bit that names that window.
    #[inline(always)]
    fn locate(self, offset: usize) -> (u8, u8) {
        let window = offset / LINE_BYTES;
        ((self.origin + offset - self.window_start(window)) as u8, 1 << window)
    }
}

impl<S: Permutes> GroupFields<S> for TwoSpans<'_> {
    #[inline(always)]
    fn starting_at(self, origin: usize) -> Self {
        TwoSpans { origin, ..self }
    }

    #[inline(always)]
    fn each(self, s: S, value: impl Fn(usize) -> u32) -> S::Bytes {
        s.words(cast(array!(quarter in 0..4 => [[value(2 * quarter), value(2 * quarter + 1)]; 2])))
    }

    #[inline(always)]
    fn four_words(self, s: S, offset: impl Fn(usize) -> usize) -> [S::Bytes; 4] {
        let vectors = array!(lane in 0..4 => {
            self.quarters(s, lane / 2, array!(quarter in 0..4 => offset(2 * quarter + lane % 2)))
        });
        transpose_quarters(s, vectors)
    }

    #[inline(always)]
    fn bytes(self, s: S, offsets: impl Fn(usize) -> [usize; 4]) -> S::Bytes {
        let mut indices = [0; SPAN_GROUPS];
        let mut windows = [0; SPAN_GROUPS];
        let mut used = 0;
        unroll!(for GROUP in [0, 1, 2, 3, 4, 5, 6, 7] {
            for (byte, offset) in offsets(GROUP).into_iter().enumerate() {
                let (index, window) = self.locate(offset);
                indices[GROUP] |= u32::from(index) << (8 * byte);
                windows[GROUP] |= u32::from(window) << (8 * byte);
                used |= window;
            }
        });
        let second_span = s.words(cast([[[0; 2], [LINE_BYTES as u32 * EVERY_BYTE; 2]]; 4]));
        let indices = s.or(self.each(s, |group| indices[group]), second_span);
        let windows = self.each(s, |group| windows[group]);
        let mut found = s.splat_quad(0);
        unroll!(for WINDOW in [0, 1, 2, 3, 4] {
            if used & 1 << WINDOW != 0 {
                let start = self.window_start(WINDOW);
                let tables = [s.load_start(&self.spans[0][start..]), s.load_start(&self.spans[1][start..])];
                found = s.blend(windows, s.splat_quad(EVERY_BYTE << WINDOW), found, s.permute_two(tables, indices));
            }
        });
        found
    }
}

/// Prefill's layout of lanes: one group of sixteen rows, transposed so that a line holds the same word of each.
#[derive(Clone, Copy)]
pub(super) struct SixteenRows<'a> {
    words: &'a [Line],
    group: usize,
    origin: usize,
}

impl<'a> SixteenRows<'a> {
    #[inline(always)]
    pub fn new(words: &'a [Line], group: usize) -> Self {
        SixteenRows { words, group, origin: 0 }
    }

    #[inline(always)]
    fn line<S: Permutes>(self, s: S, word: usize) -> S::Bytes {
        s.as_bytes(s.floats(self.words[word].0))
    }
}

impl<S: Permutes> GroupFields<S> for SixteenRows<'_> {
    #[inline(always)]
    fn starting_at(self, origin: usize) -> Self {
        SixteenRows { origin, ..self }
    }

    #[inline(always)]
    fn each(self, s: S, value: impl Fn(usize) -> u32) -> S::Bytes {
        s.splat_quad(value(self.group))
    }

    #[inline(always)]
    fn bytes(self, s: S, offsets: impl Fn(usize) -> [usize; 4]) -> S::Bytes {
        let offsets = offsets(self.group);
        let [a, b, c, d] = offsets;
        let first = (self.origin + a.min(b).min(c).min(d)) / 4;
        let last = (self.origin + a.max(b).max(c).max(d)) / 4;
        let (mut indices, mut is_far) = (0, 0);
        for (byte, offset) in offsets.into_iter().enumerate() {
            let word = (self.origin + offset) / 4 - first;
            let place = (self.origin + offset) % 4;
            indices |= ((word % 2 * LINE_BYTES + place) as u32) << (8 * byte);
            is_far |= ((word / 2) as u32) << (8 * byte);
        }
        let mut own_lanes = [0; LANES];
        for lane in 0..LANES {
            own_lanes[lane] = 4 * lane as u32 * EVERY_BYTE;
        }
        let indices = s.or(s.words(own_lanes), s.splat_quad(indices));
        let near = s.permute_two([self.line(s, first), self.line(s, last.min(first + 1))], indices);
        if last < first + 2 {
            return near;
        }
        let far = s.permute_two([self.line(s, first + 2), self.line(s, last)], indices);
        s.blend(s.splat_quad(is_far), s.splat_quad(EVERY_BYTE), near, far)
    }
}
