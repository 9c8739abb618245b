//! Tests of the GPU's top-k, with which it sends the host only the highest logits.

use fastrand::Rng;
use offload_backends::{Batch, gpu::Api};
use offload_kernels::{
    Phase,
    gpu::{Kernel, Shortlist, TokenLogit},
};

use super::{
    case::{GraphCase, TestBackend, TokenRun, batch},
    kernel_runner::KernelRunner,
    naive::uniform,
};
use crate::gpu::apis::on_both_apis;

on_both_apis!(
    each_span_lists_its_highest_and_whatever_is_not_finite,
    only_the_likeliest_cross_where_a_batch_needs_no_more
);

/// The indices of `values`, from the highest down. The sort is stable.
fn ranked(values: &[f32]) -> Vec<usize> {
    let rank = |index: usize| if values[index].is_finite() { values[index] } else { f32::INFINITY };
    let mut indices = Vec::from_iter(0..values.len());
    indices.sort_by(|&a, &b| rank(b).partial_cmp(&rank(a)).unwrap());
    indices
}

fn each_span_lists_its_highest_and_whatever_is_not_finite(api: Api) -> Option<()> {
    let (runner, rng, width) = (&mut KernelRunner::open(api)?, &mut Rng::with_seed(1), Shortlist::SPAN + 37);
    let mut spoiled = uniform(width, rng);
    for (token, value) in [(7, -f32::NAN), (900, f32::NEG_INFINITY), (3, f32::MAX), (width - 2, f32::INFINITY)] {
        spoiled[token] = value;
    }
    let tied = Vec::from_iter((0..width).map(|_| [0.0, -0.0, -1.0, f32::MIN][rng.usize(..4)]));
    let rows = [spoiled, tied];
    let out = runner.blank(rows.len() * Shortlist::candidates(width) * size_of::<TokenLogit>());
    let logits = runner.put(&rows.concat());
    runner.run([Kernel::Shortlist(Shortlist { logits, rows: rows.len(), width, out })]);

    for (ours, row) in runner.get::<TokenLogit>(out).chunks(Shortlist::candidates(width)).zip(&rows) {
        for (span, (ours, values)) in ours.chunks(Shortlist::KEPT).zip(row.chunks(Shortlist::SPAN)).enumerate() {
            let mut tokens = Vec::from_iter(ranked(values).into_iter().map(|index| span * Shortlist::SPAN + index));
            tokens.resize(Shortlist::KEPT, width - 1);
            let expected = Vec::from_iter(tokens.into_iter().map(|token| (token, row[token].to_bits())));
            assert_eq!(Vec::from_iter(ours.iter().map(|it| (it.token as usize, it.logit.to_bits()))), expected);
        }
    }
    Some(())
}

fn only_the_likeliest_cross_where_a_batch_needs_no_more(api: Api) -> Option<()> {
    for (width, is_worth_it) in [(8 * Shortlist::SPAN + 100, true), (1000, false)] {
        let mut case = GraphCase::new();
        let (logits, rows) = case.input(3, |rng| uniform(width, rng));
        let step = |(phase, positions, needs_only_likeliest)| Batch {
            needs_only_likeliest,
            ..batch(phase, &[TokenRun { positions, first_token: 0, pages: &[0] }])
        };
        let steps = [(Phase::Decode, 0..1, true), (Phase::Decode, 0..1, false), (Phase::Prefill, 1..3, true)].map(step);
        let given = steps.iter().flat_map(|step| step.rows.iter().map(|row| (row.token, step.needs_only_likeliest)));
        for (ours, (token, may_cut)) in case.run(TestBackend::Gpu(api), logits, &steps)?.iter().zip(given) {
            let whole = &rows[token as usize];
            assert_eq!(ranked(ours)[..Batch::LIKELIEST], ranked(whole)[..Batch::LIKELIEST]);
            assert!(ours.iter().zip(whole).all(|(ours, whole)| ours == whole || ours.is_finite() && *ours < -1e10));
            let exact = ours.iter().zip(whole).filter(|(ours, whole)| ours == whole).count();
            assert_eq!(exact, if may_cut && is_worth_it { Shortlist::candidates(width) } else { width });
        }
    }
    Some(())
}
