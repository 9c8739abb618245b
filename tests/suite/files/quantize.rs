//! Tests the quantizing of weights, at load and into a `.offload` file.

use std::{collections::BTreeSet, fs, path::Path};

use fastrand::Rng;
use offload::{
    Machine, Model, Phase, PlanOptions, TextOptions, TextSource,
    internals::placement::{Role, TensorId},
    quantize::{Planes, Quantization, save},
    text::{Chat, Message},
};
use offload_kernels::{
    Format, Weight,
    cpu::{Isa, dequantize},
    encode::Encoding,
};
use tempfile::TempDir;

use crate::{
    ops::cpu_kernels::product,
    support::{
        command::assert_mentions,
        fixtures::{FIXTURES, Fixture, ReferenceLogits, copy, cpu, path},
    },
};

const TYPES: [Quantization; 5] =
    [Quantization::W4, Quantization::W8, Quantization::Q8_0, Quantization::Q4_0, Quantization::Unary(7)];

fn quantized(name: &str, quantization: Quantization) -> Model {
    let mut model = Model::open(path(name)).unwrap();
    model.quantize(quantization).unwrap();
    model
}

fn logits(model: &Model, reference: &ReferenceLogits) -> Vec<f32> {
    let options = PlanOptions { context: Some(128), ..PlanOptions::default() };
    reference.run(&mut model.load(&Machine::detect(&cpu()).unwrap(), &options).unwrap(), Phase::Prefill)
}

fn values(weight: Weight<'_>) -> Vec<f32> {
    let mut values = vec![0.0; weight.rows() * weight.columns()];
    values.chunks_mut(weight.columns()).enumerate().for_each(|(row, out)| dequantize(weight, row, out));
    values
}

/// Every tensor's weights, as floats.
fn tensors(model: &Model) -> Vec<Vec<f32>> {
    let (program, weights) = (&model.network().program, model.weights().unwrap());
    let of =
        |id: TensorId| (0..program[id].matrices).flat_map(|index| values(weights.matrix(program, id, index))).collect();
    (0..program.tensors().len()).map(TensorId).map(of).collect()
}

/// The length of the difference over the length of `exact`.
fn relative_error(ours: &[f32], exact: &[f32]) -> f32 {
    let squares: f32 = ours.iter().zip(exact).map(|(ours, exact)| (ours - exact).powi(2)).sum();
    (squares / exact.iter().map(|exact| exact * exact).sum::<f32>().max(f32::MIN_POSITIVE)).sqrt()
}

fn encoded(encoding: Encoding, row: &[f32]) -> Option<Vec<u8>> {
    let mut out = vec![0; encoding.format().row_bytes(row.len())];
    encoding.encode(Weight::new(Format::F32, 1, row.len(), bytemuck::cast_slice(row)), 0, &mut out).ok().map(|()| out)
}

#[test]
fn q8_0_has_the_bytes_of_llama_cpps_converter() {
    let (ours, theirs) = (quantized("llama.gguf", Quantization::Q8_0), Model::open(path("llama-q8_0.gguf")).unwrap());
    assert_eq!(ours.network().program.tensors(), theirs.network().program.tensors());
    assert!(tensors(&ours) == tensors(&theirs));
}

#[test]
fn gemma_keeps_eight_bits_for_its_per_layer_embeddings_and_floats_for_its_scales() {
    let config = tempfile::NamedTempFile::new().unwrap();
    fs::write(&config, r#"{ "model_type": "gemma4_text", "dtype": "float32" }"#).unwrap();
    for (quantization, eight_bits, four_bits) in
        [(Quantization::W4, Format::W8, Format::W4), (Quantization::Q4_0, Format::Q8_0, Format::Q4_0)]
    {
        let mut model = Model::open(config.path()).unwrap();
        model.quantize(quantization).unwrap();
        let tensors = model.network().program.tensors();
        let format_of = |name: &str| tensors.iter().find(|tensor| tensor.name == name).unwrap().format;
        assert_eq!(format_of("per_layer_token_embd.weight"), eight_bits);
        assert_eq!(format_of("per_layer_model_proj.weight"), eight_bits);
        assert_eq!(format_of("blk.0.ffn_up.weight"), four_bits);
        assert_eq!(format_of("blk.0.layer_output_scale.weight"), Format::F32);
    }
}

#[test]
fn q4_0_maps_the_largest_magnitude_to_minus_eight() {
    let mut row = [0.0; 32];
    (row[0], row[1], row[16], row[17]) = (4.0, -4.0, 1.3, -0.7);
    // The scale is -0.5. Codes are offset by 8, and column j + 16 is the high nibble of byte j.
    assert_eq!(encoded(Encoding::Q4_0, &row).unwrap(), [&[0x00, 0xB8, 0x50, 0x9F][..], &[0x88; 14]].concat());
}

#[test]
fn w4_is_as_good_on_a_row_with_outliers_as_uniform_steps_can_be_on_a_gaussian() {
    let mut rng = Rng::with_seed(1);
    let row: Vec<f32> =
        (0..4096).map(|column| (rng.f32() - 0.5) * if column % 100 == 0 { 30.0 } else { 1.0 }).collect();
    let bytes = encoded(Encoding::W4, &row).unwrap();
    // Sixteen uniform levels leave a Gaussian a mean square error of 0.01154 (Max, 1960), whose root is 0.107.
    assert!(relative_error(&values(Weight::new(Format::W4, 1, row.len(), &bytes)), &row) < 0.112);
}

#[test]
fn zeros_stay_zeros_and_nan_and_infinity_are_refused() {
    for encoding in [Encoding::W4, Encoding::W8, Encoding::Q8_0, Encoding::Q4_0, Encoding::Unary(3)] {
        for tiny in [0.0, 1e-44] {
            let bytes = encoded(encoding, &[tiny; 32]).unwrap();
            assert!(values(Weight::new(encoding.format(), 1, 32, &bytes)).iter().all(|value| value.abs() < 1e-40));
        }
        for bad in [f32::NAN, f32::INFINITY] {
            assert_eq!(encoded(encoding, &[[1.0; 31].as_slice(), &[bad]].concat()), None, "{encoding:?}");
        }
    }
}

#[test]
fn unary_planes_give_the_integer_sums_of_a_plane_by_plane_product() {
    let (mut rng, rows, columns, words) = (Rng::with_seed(2), 37, 160, 3);
    for count in 1..=15 {
        let mut bits = |planes: usize| (0..planes * rows * words).map(|_| rng.u64(..)).collect::<Vec<_>>();
        let (signs, mut magnitudes) = (bits(1), bits(count));
        // The first row has the largest magnitude throughout.
        magnitudes.chunks_mut(rows * words).for_each(|plane| plane[..words].fill(u64::MAX));
        // With 127 among them, inputs have a scale of one.
        let x: Vec<f32> =
            (0..columns).map(|column| if column == 0 { 127.0 } else { rng.i8(-127..=127).into() }).collect();
        let sum = |row: usize| -> f32 {
            let is_set = |plane: &[u64], column: usize| plane[row * words + column / 64] >> (column % 64) & 1 == 1;
            let signed = |column: usize| if is_set(&signs, column) { -x[column] } else { x[column] };
            let of_plane = |plane| (0..columns).filter(|&column| is_set(plane, column)).map(signed).sum::<f32>();
            magnitudes.chunks(rows * words).map(of_plane).sum()
        };
        let planes = Planes { columns, scales: &vec![1.0; rows], signs: &signs, magnitudes: &magnitudes };
        let (format, bytes) = planes.repack().unwrap();
        assert_eq!(format, if count <= 7 { Format::W4Plain } else { Format::W8Plain });
        for (isa, phase) in Isa::available().into_iter().flat_map(|isa| [(isa, Phase::Prefill), (isa, Phase::Decode)]) {
            let ours = product(isa, phase, Weight::new(format, rows, columns, &bytes), &[&x]);
            assert_eq!(ours[0], Vec::from_iter((0..rows).map(sum)), "{count} planes, {phase:?} on {isa}");
        }
    }
}

#[test]
fn supplied_bit_planes_give_the_logits_of_unary_quantizing() {
    let (mut model, reference) = (Model::open(path("llama")).unwrap(), Fixture::named("llama").reference());
    let shapes = model.network().program.tensors().to_vec();
    for (tensor, weights) in shapes.iter().zip(tensors(&model)) {
        if !matches!(tensor.role, Role::Attention | Role::Ffn) {
            continue;
        }
        // Rows are one word long.
        let rows = || weights.chunks(64);
        let scales: Vec<f32> = rows().map(|row| row.iter().fold(0.0, |most, w| w.abs().max(most)) / 9.0).collect();
        let word = |row: &[f32], is_set: &dyn Fn(f32) -> bool| {
            row.iter().rev().fold(0, |word, &w| word << 1 | u64::from(is_set(w)))
        };
        let signs: Vec<u64> = rows().map(|row| word(row, &|w| w < 0.0)).collect();
        let plane = |plane: u8| {
            rows().zip(&scales).map(move |(row, scale)| word(row, &|w| (w.abs() / scale).round() > plane.into()))
        };
        let planes =
            Planes { columns: 64, scales: &scales, signs: &signs, magnitudes: &Vec::from_iter((0..9).flat_map(plane)) };
        model.set_planes(&tensor.name, planes).unwrap();
        assert_mentions(&model.set_planes("output_norm.weight", planes).unwrap_err().to_string(), &["output_norm"]);
        assert!(model.set_planes(&tensor.name, Planes { magnitudes: &signs[1..], ..planes }).is_err());
    }
    assert!(logits(&model, &reference) == logits(&quantized("llama", Quantization::Unary(9)), &reference));
}

#[test]
fn w4_keeps_attention_and_the_vocabulary_wider_and_says_what_it_cannot_convert() {
    let mut model = Model::open(path("qwen3_moe")).unwrap();
    let notes = model.quantize(Quantization::W4).unwrap();
    assert_mentions(&notes.concat(), &["2 of the tensors", "blk.0.ffn_down_exps.weight", "20"]);
    for tensor in model.network().program.tensors() {
        let expected = match tensor.role {
            Role::Expert if tensor.columns == 32 => Format::W4,
            Role::Attention | Role::Embedding | Role::Output => Format::W8,
            _ => Format::F32,
        };
        assert_eq!(tensor.format, expected, "{}", tensor.name);
    }
}

#[test]
fn w8_stays_as_close_to_transformers_as_q8_0_must() {
    let (reference, bar) = (Fixture::named("llama").reference(), Fixture::named("llama-q8_0.gguf").bar);
    let distance = reference.distance(&logits(&quantized("llama", Quantization::W8), &reference));
    assert!(distance <= bar, "{distance}");
}

#[test]
fn the_saved_file_of_every_family_gives_the_logits_of_converting_at_load() {
    let folder = TempDir::new().unwrap();
    let out = folder.path().join("a model.offload");
    for (fixture, &quantization) in FIXTURES.iter().zip(TYPES.iter().cycle()) {
        save(&path(fixture.name), &out, quantization, &mut |_| ()).unwrap();
        let (saved, converted) = (Model::open(&out).unwrap(), quantized(fixture.name, quantization));
        assert!(saved.network().program == converted.network().program, "{}", fixture.name);
        let mut reference = fixture.reference();
        reference.tokens.truncate(12);
        assert!(logits(&saved, &reference) == logits(&converted, &reference), "{} in {quantization}", fixture.name);
    }
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
}

/// `offload quantize` wrote these in version 1 of the format. They must never be written again.
#[test]
fn files_of_version_1_still_open() {
    for (stored, original) in [("version-1/llama.offload", "llama"), ("version-1/qwen3_moe.offload", "qwen3_moe.gguf")]
    {
        let [stored, original] = [stored, original].map(|name| Model::open(path(name)).unwrap());
        let pairs = tensors(&stored).into_iter().zip(tensors(&original));
        for (tensor, (ours, exact)) in stored.network().program.tensors().iter().zip(pairs) {
            // A little above what rounding a Gaussian to so many bits costs.
            let bound = match tensor.format {
                Format::W4 => 0.12,
                Format::W8 => 0.01,
                _ => 0.0,
            };
            assert!(relative_error(&ours, &exact) <= bound, "{}", tensor.name);
        }
        assert_eq!(stored.network().program.nodes(), original.network().program.nodes());
    }
    assert_eq!(text_of(&path("version-1/llama.offload")), text_of(&path("llama")));
}

/// What a model's tokenizer, template and settings make of a chat.
fn text_of(model: &Path) -> String {
    let source = TextSource::new(Model::open(model).unwrap().checkpoint(), &TextOptions::default());
    let tokenizer = source.tokenizer().unwrap();
    let ids = source.chat_template().unwrap().encode(&tokenizer, &Chat::new(vec![Message::user("Hello there")]));
    format!("{:?} {:?} {:?}", ids.unwrap(), source.end_tokens(&tokenizer).unwrap(), source.sampling().unwrap())
}

#[test]
fn a_saved_file_needs_nothing_beside_it_and_can_be_converted_again() {
    for name in ["llama", "llama.gguf"] {
        let (original, folder) = (copy(name), TempDir::new().unwrap());
        let [first, second] = ["first", "second"].map(|name| folder.path().join(name));
        let model = if name == "llama" { original.path().to_owned() } else { original.path().join(name) };
        save(&model, &first, Quantization::W8, &mut |_| ()).unwrap();
        drop(original);
        assert_mentions(&save(&first, &second, Quantization::W4, &mut |_| ()).unwrap().notes.concat(), &["already"]);
        assert_eq!(text_of(&second), text_of(&path(name)));
        assert_eq!(
            Model::open(second).unwrap().network().program.ropes(),
            Fixture::named(name).network().program.ropes()
        );
    }
}

#[test]
fn a_newer_truncated_or_damaged_file_is_refused() {
    let (bytes, file) = (fs::read(path("version-1/llama.offload")).unwrap(), tempfile::NamedTempFile::new().unwrap());
    let error = |bytes: &[u8]| {
        fs::write(&file, bytes).unwrap();
        Model::open(file.path()).unwrap_err().to_string()
    };
    assert_mentions(&error(&[&bytes[..8], &[2], &bytes[9..]].concat()), &["version 2", "update offload"]);
    assert_mentions(&error(&bytes[..20]), &["cut short"]);
    assert_mentions(&error(&bytes[..5000]), &["cut short", "5000", &bytes.len().to_string()]);
    let name = bytes.windows(10).position(|window| window == b"token_embd").unwrap();
    assert_mentions(&error(&[&bytes[..name], b"b", &bytes[name + 1..]].concat()), &["damaged", "token_embd"]);
}

#[test]
fn mxfp4_experts_are_not_requantized_to_gguf_formats_and_stream_mixers_keep_eight_bits() {
    let formats = |name: &str, quantization: Quantization, part: &str| {
        let model = quantized(name, quantization);
        let tensors = model.network().program.tensors().iter();
        let matrices = tensors.filter(|tensor| tensor.name.contains(part) && tensor.rows > 1);
        BTreeSet::from_iter(matrices.map(|tensor| tensor.format.name()))
    };
    for quantization in [Quantization::Q4_0, Quantization::Q8_0] {
        assert_eq!(formats("deepseek_v4-fp4", quantization, "_exps"), ["MXFP4"].into());
    }
    assert_eq!(formats("qwen4", Quantization::W4, "hc_ffn_down"), ["W8"].into());
}
