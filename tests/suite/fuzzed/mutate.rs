//! The fuzzer's mutator. It mostly replaces a number in the input with a boundary value.
//!
//! `tests/fuzz` includes this file, and uses it beside libFuzzer's own mutations.

use fastrand::Rng;

fn boundary_value(random: &mut Rng) -> u64 {
    let power = 1_u64 << random.choice([random.clone().u32(..13), 16, 18, 22, 24, 31, 32, 53, 63]).unwrap();
    random.choice([0, 1, 2, 3, power - 1, power, power, power + 1, u64::MAX]).unwrap()
}

/// One change to `bytes`.
pub fn mutate(bytes: &mut Vec<u8>, random: &mut Rng) {
    if bytes.is_empty() {
        return;
    }
    let (length, from) = (bytes.len(), random.usize(..bytes.len()));
    let next = |start: usize, fits: &dyn Fn(&[u8]) -> bool| (start..length).find(|&at| fits(&bytes[at..]));
    // A small integer in little-endian, and a number in JSON.
    let binary = next(from, &|rest| matches!(rest, [1..=255, _, 0, 0, ..]));
    let written = next(from, &|rest| matches!(rest, [b' ' | b':' | b'[' | b',', b'0'..=b'9', ..])).map(|at| at + 1);
    let span = from..length.min(from + random.usize(1..40));
    match (random.u8(..12), binary, written) {
        (..8, _, Some(start)) if binary.is_none_or(|binary| start < binary) => {
            let end = next(start, &|rest| !b"0123456789.e-".contains(&rest[0])).unwrap_or(length);
            let other = random.choice(["-1", "0.5", "1e38", "1e-45", "1e300", "null", "[]"]).unwrap();
            let number = if random.u8(..4) == 0 { other.to_owned() } else { boundary_value(random).to_string() };
            bytes.splice(start..end, number.into_bytes());
        }
        (..8, Some(start), _) => {
            let width = random.choice([4, 4, 8]).unwrap().min(length - start);
            bytes[start..][..width].copy_from_slice(&boundary_value(random).to_le_bytes()[..width]);
        }
        (8, ..) => bytes[from] = random.u8(..),
        (9, ..) => bytes.truncate(from),
        (choice, ..) if choice % 2 == 0 => drop(bytes.drain(span)),
        _ => {
            let (copy, at) = (bytes[span].to_vec(), random.usize(..length));
            bytes.splice(at..at, copy);
        }
    }
}
