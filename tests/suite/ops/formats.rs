//! Tests of side scales and of inputs that are quantized in several ways, also in experts that a GPU caches and
//! streams.

use offload::{
    engine::{Input, Logits, LogitsRow},
    internals::models::Network,
};
use offload_backends::gpu::Api;
use offload_kernels::{Activation, Format, Phase, Routing};
use offload_placement::{Limits, Op, Port, Projection, Role, TensorId, ValueId};

use super::{
    case::{GraphCase, TestBackend, TokenRun, batch},
    graphs::{FeedForwards, RouterCase, TOKENS, check},
    naive::{self, EXACT, activation_bar, assert_close, uniform},
};
use crate::{
    gpu::apis::on_both_apis,
    gpu::rig::{GPU, GpuFit, GpuRig},
    support::numbers::exact_input,
};

on_every_backend!(side_scales, side_scales_of_an_oversized_matrix, one_input_in_every_rounding);
on_both_apis!(cached_and_streamed_experts_keep_their_scales_and_biases);

fn product(case: &mut GraphCase, weight: TensorId, input: ValueId) -> ValueId {
    case.push(Op::Linear { projections: vec![Projection { weight, bias: None }], scale: 1.0 }, &[input])
}

fn side_scales(tested: TestBackend) -> Option<()> {
    for (format, width, tile) in [(Format::F8_E4M3, 331, [24, 64]), (Format::NVFP4, 128, [usize::MAX; 2])] {
        let (mut case, what) = (GraphCase::new(), format!("{format} in tiles of {tile:?}"));
        let table = case.random(Role::Embedding, format, [1, 139, width]);
        case.scale(table, tile);
        let rows = case.push(Op::Embed { table, scale: 1.0 }, &[]);
        check(tested, &case, rows, EXACT, &what, |token| case.matrix(table, 0)[token * width..][..width].into())?;
        let (input, x) = case.input(TOKENS, |rng| exact_input(format, width, rng));
        let result = product(&mut case, table, input);
        check(tested, &case, result, EXACT, &what, |token| naive::product(case.matrix(table, 0), 1.0, &x[token]))?;
    }
    Some(())
}

/// A GPU cuts this tied embedding after 144 and 288 rows, between rows of tiles. The tokens lie across the first cut.
fn side_scales_of_an_oversized_matrix(tested: TestBackend) -> Option<()> {
    let (mut case, width, first_token) = (GraphCase::new(), 1008, 142);
    case.max_buffer_bytes = 150_000;
    let table = case.random(Role::Embedding, Format::F8_E4M3, [1, 300, width]);
    case.scale(table, [48, 128]);
    let rows = case.push(Op::Embed { table, scale: 1.0 }, &[]);
    let result = product(&mut case, table, rows);
    let results =
        case.run(tested, result, &[batch(Phase::Decode, &[TokenRun { positions: 0..4, first_token, pages: &[0] }])])?;
    assert_eq!(results.len(), 4);
    for (ours, x) in results.iter().zip(case.matrix(table, 0).chunks(width).skip(first_token)) {
        assert_close(ours, &naive::product(case.matrix(table, 0), 1.0, x), EXACT, "a scaled matrix in parts");
    }
    Some(())
}

/// Each product is looked at alone, since one that got another's rounding could hide in a sum.
fn one_input_in_every_rounding(tested: TestBackend) -> Option<()> {
    let formats = [Format::W8, Format::Q8_0, Format::W4Plain, Format::W4];
    for (index, format) in formats.into_iter().enumerate() {
        let (mut case, width) = (GraphCase::new(), 96);
        let (input, x) = case.input(TOKENS, |rng| uniform(width, rng));
        let weights = formats.map(|format| case.random(Role::Attention, format, [1, 50, width]));
        let projections = weights.map(|weight| Projection { weight, bias: None }).into();
        let outputs: [_; 4] = case.program.push(Op::Linear { projections, scale: 1.0 }, &[input]);
        check(tested, &case, outputs[index], activation_bar(format), format.name(), |token| {
            naive::product(case.matrix(weights[index], 0), 1.0, &x[token])
        })?;
    }
    Some(())
}

fn cached_and_streamed_experts_keep_their_scales_and_biases(api: Api) -> Option<()> {
    let rig = GpuRig::new(api)?;
    let cases = [
        ([Format::F8_E4M3; 3], Some([24, 64])),
        ([Format::MXFP4, Format::NVFP4, Format::Q1_0], Some([usize::MAX; 2])),
        ([Format::W4, Format::W4, Format::W8], None),
        ([Format::IQ2_XXS, Format::IQ3_XXS, Format::Q1_0], None),
    ];
    for (formats, tile) in cases {
        let (mut case, experts) = (GraphCase::new(), 12);
        let width = 192usize.next_multiple_of(formats[0].block_weights());
        let blocks = FeedForwards::new(&mut case, Role::Expert, experts, (formats, width, 128));
        let blocks = blocks.with_biases(&mut case, Activation::SILU);
        tile.into_iter().for_each(|tile| blocks.gated.tensors().for_each(|tensor| case.scale(tensor, tile)));
        let routing = Routing { identities: 2, ..Routing::softmax(experts + 2, 3, true) };
        let router = RouterCase::new(&mut case, routing, false, 12);
        let mixed = case.push(Op::Experts(blocks.gated), &[blocks.input, router.choices]);
        let wanted = case.push(Op::KeepWanted, &[mixed]);
        case.program.add_output(Port::Logits, wanted);

        let (weights, program) = (Some(case.weights()), case.program.clone());
        let network = Network { family: "experts", trained_context: TOKENS, weights, program };
        let mut engine = rig.engine(&network, &Limits::new(TOKENS), GpuFit::Streamed);
        let (sequence, tokens) = (engine.create_sequence(), Vec::from_iter(0..TOKENS as u32));
        for (phase, tokens) in [Phase::Prefill, Phase::Decode].into_iter().zip(tokens.chunks(55)) {
            let mut next = tokens.iter().map(|&token| token as usize);
            let check_row = |row: LogitsRow<'_>| {
                let token = next.next().unwrap();
                let expected = blocks.mixed(&case, &router.chosen[token], token);
                assert_close(row.values, &expected, blocks.bar, &format!("token {token} of {formats:?}"));
            };
            engine.step(&[Input { sequence, tokens, phase, logits: Logits::All }], check_row).unwrap();
            assert_eq!(next.next(), None);
            rig.settle();
        }
        let stats = engine.timings().tiers()[GPU.0].stats;
        assert!(stats.streamed_bytes > 0 && (1..stats.expert_choices).contains(&stats.cache_hits), "{stats:?}");
    }
    Some(())
}
