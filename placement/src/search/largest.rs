//! Finds the largest count that fits a budget, by interpolation and then bisection.

/// The largest count up to `most` whose `excess` is not positive, given that larger ones need more. Zero if there is none.
///
/// Each try costs a whole plan. Memory grows about evenly with the count, so the first few are aimed along a line.
pub(super) fn largest(most: usize, mut excess: impl FnMut(usize) -> f64) -> usize {
    const AIMED_TRIES: usize = 6;
    // Each is a count with its excess.
    let (mut fitting, mut failing) = ((0, f64::NAN), (most + 1, f64::NAN));
    for tries in 0.. {
        let (gap, share) = (failing.0 - fitting.0, fitting.1 / (fitting.1 - failing.1));
        let step = match tries {
            _ if gap == 1 => break,
            0 => most,
            1 => 1,
            _ if tries < AIMED_TRIES && failing.1.is_finite() => ((share * gap as f64) as usize).clamp(1, gap - 1),
            _ => gap / 2,
        };
        let tried = (fitting.0 + step, excess(fitting.0 + step));
        if tried.1 <= 0.0 {
            fitting = tried;
        } else {
            failing = tried;
        }
    }
    fitting.0
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn the_largest_count_is_found_whatever_the_curve_and_along_a_line_in_four_tries() {
        type Curve = fn(f64) -> f64;
        let curves: [(Curve, usize); 4] = [
            (|x| 7.0 * x + 50.0, 4),
            (f64::sqrt, 16),
            (|x| x.powi(4), 16),
            (|x| if x < 700.0 { x } else { f64::INFINITY }, 16),
        ];
        for ((needed, most_tries), most) in
            curves.into_iter().flat_map(|curve| [0, 1, 2, 1000].map(|most| (curve, most)))
        {
            for budget in (0..40).map(|power| 2f64.powi(power) - 1.0) {
                let (excess, tries) = (|count: usize| needed(count as f64) - budget, Cell::new(0));
                let found = largest(most, |count| {
                    tries.set(tries.get() + 1);
                    excess(count)
                });
                assert_eq!(found, (1..=most).rfind(|&count| excess(count) <= 0.0).unwrap_or(0));
                assert!(tries.get() <= most_tries, "{} tries for {found} of {most}", tries.get());
            }
        }
    }
}
