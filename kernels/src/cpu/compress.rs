//! The KV compressor's kernel, which pools a group of rows into one vector as [`Compression`](crate::Compression) says.

use super::{
    Isa,
    isa::{compiled_for, with_simd},
    rowwise::{flush_tiny, load_padded},
    simd::{LANES, Simd},
};

/// A function from a row's index in its group to its values, or to its gates.
pub type GroupRows<'a> = &'a dyn Fn(usize) -> &'a [f32];

/// `out` is the mean of `count` rows of `values`, with each channel weighted by the softmax of its `gates`, if any.
pub fn compress(isa: Isa, count: usize, values: GroupRows<'_>, gates: Option<GroupRows<'_>>, out: &mut [f32]) {
    with_simd!(floats isa, s => compiled_for!(s, {
        for (vector, out) in out.chunks_mut(LANES).enumerate() {
            let columns = vector * LANES..vector * LANES + out.len();
            let mut largest = s.splat(f32::MIN);
            let mut total = s.zeros();
            let mut sum = s.zeros();
            if let Some(gates) = gates {
                for row in 0..count {
                    largest = s.max(largest, load_padded(s, &gates(row)[columns.clone()]));
                }
            }
            for row in 0..count {
                let weight = match gates {
                    Some(gates) => flush_tiny(s, s.exp(s.sub(load_padded(s, &gates(row)[columns.clone()]), largest))),
                    None => s.splat(1.0),
                };
                total = s.add(total, weight);
                sum = s.mul_add(weight, load_padded(s, &values(row)[columns.clone()]), sum);
            }
            out.copy_from_slice(&s.to_array(s.div(sum, total))[..columns.len()]);
        }
    }))
}
