//! Conversations with images, through a generator.

use std::{num::NonZeroUsize, ops::ControlFlow};

use offload::{
    CacheFolder, Checkpoint, Error, Event, Generation, Generator, Image, ImageError, KvFormat, Model, Options,
    PlanOptions, Prompt, Request, VisionOptions,
    text::{Conversation, Said, Sampling, Turn},
};

use super::{MODELS, PICTURES, ReferenceTensors, image, open, path, plain_png, towers::with_fillers};
use crate::support::fixtures::cpu;

fn options() -> Options {
    let plan = PlanOptions { kv_format: KvFormat::F32, batch_rows: Some(29), ..PlanOptions::default() };
    Options { devices: cpu(), plan, ..Options::default() }
}

fn load(name: &str) -> Generator {
    Generator::load(&open(name), &options()).unwrap()
}

fn showing(images: impl IntoIterator<Item = Image>, texts: &[&str]) -> Conversation {
    let (mut conversation, mut message) = (Conversation::default(), texts[0].to_owned());
    for (image, text) in images.into_iter().zip(&texts[1..]) {
        message += &(conversation.attach(image) + text);
    }
    conversation.turns.push(Turn::User(message));
    conversation
}

/// The reference's question.
fn question() -> Conversation {
    showing(PICTURES.map(image), &["See ", " and then ", "Which is red?"])
}

fn grey(shade: u8) -> Conversation {
    showing(
        [Image::new("grey", plain_png([60, 40], shade)).unwrap()],
        &["", "What is the shade of this plain picture, in a word?"],
    )
}

fn request() -> Request {
    let sampling = Sampling { temperature: Some(0.0), ..Sampling::default() };
    Request { max_tokens: Some(6), ignore_eos: true, logprobs: Some(0), sampling, ..Request::default() }
}

fn prompt(generator: &Generator, conversation: &Conversation) -> Prompt {
    generator.prompter().conversation(conversation).unwrap()
}

fn answer(generator: &mut Generator, conversation: &Conversation) -> Generation {
    generator.generate(&prompt(generator, conversation), &request(), |_| ControlFlow::Continue(())).unwrap()
}

#[test]
fn a_prompt_has_transformers_tokens_for_every_shape_of_image() {
    for name in MODELS {
        let (generator, stored) = (load(name), ReferenceTensors::of_model(name));
        assert_eq!(prompt(&generator, &question()).token_ids, with_fillers(&open(name), &stored), "{name}");
        for &[width, height, length] in stored.values::<u32>("lengths").as_chunks().0 {
            let conversation = showing([Image::new("plain", plain_png([width, height], 0)).unwrap()], &["", ""]);
            assert_eq!(
                generator.prompter().count(&conversation).unwrap(),
                length as usize,
                "{name}, {width} by {height}"
            );
        }
    }
}

#[test]
fn the_first_token_is_transformers() {
    for name in MODELS {
        let (answer, logits) =
            (answer(&mut load(name), &question()), ReferenceTensors::of_model(name).values::<f32>("logits"));
        let last = &logits[logits.len() - load(name).engine().vocabulary()..];
        let expected = last[answer.token_ids[0] as usize] - last.iter().map(|logit| logit.exp()).sum::<f32>().ln();
        let found = answer.logprobs[0].logprob.unwrap();
        assert!(last.iter().all(|&logit| logit <= last[answer.token_ids[0] as usize]), "{name}");
        // The pixels may differ by a step or two.
        assert!((found - expected).abs() < 0.05, "{name}: {found} and {expected}");
    }
}

#[test]
fn an_image_is_encoded_once_and_two_images_never_share_an_entry() {
    for name in MODELS {
        let mut generator = load(name);
        let first = answer(&mut generator, &grey(10));
        assert!(first.timing.tower_tiers[0].busy_s > 0.0);
        let other = answer(&mut generator, &grey(200));
        assert_eq!(other.logprobs, answer(&mut load(name), &grey(200)).logprobs, "{name}");
        assert!(other.logprobs != first.logprobs && other.savings.cached_tokens < 10, "{name}");

        let mut longer = grey(10);
        longer
            .turns
            .extend([Turn::Assistant(Said { text: "Dark.".into(), ..Said::default() }), Turn::User("Sure?".into())]);
        let mut changed = longer.clone();
        changed.turns.insert(0, Turn::System("Be brief.".into()));
        answer(&mut generator, &grey(10));
        let later = [&longer, &changed].map(|conversation| answer(&mut generator, conversation));
        assert!(later[0].savings.cached_tokens + 1 >= prompt(&generator, &grey(10)).token_ids.len(), "{name}");
        for (later, conversation) in later.iter().zip([&longer, &changed]) {
            assert_eq!(later.timing.tower_tiers[0].busy_s, 0.0, "{name}");
            assert_eq!(later.token_ids, answer(&mut load(name), conversation).token_ids, "{name}");
        }
    }
}

#[test]
fn answers_with_and_without_images_are_the_same_together_as_alone() {
    let text = Conversation { turns: vec![Turn::User("Hello".into())], ..Conversation::default() };
    let conversations = [text, question(), grey(10), grey(200), question()];
    for name in MODELS {
        let mut generator =
            Generator::load(&open(name), &Options { parallel: NonZeroUsize::new(4), ..options() }).unwrap();
        let ids = conversations.each_ref().map(|it| generator.submit(prompt(&generator, it), &request()).unwrap());
        let mut ended = Vec::new();
        while !generator.is_idle() {
            let keep = |id, event: Event<'_>| {
                if let Event::Ended(answer) = event {
                    ended.push((id, answer.unwrap()));
                }
            };
            generator.step(keep).unwrap();
        }
        assert_eq!(ended.len(), ids.len());
        for (id, together) in ended {
            let conversation = &conversations[ids.iter().position(|&own| own == id).unwrap()];
            assert_eq!(together.logprobs, answer(&mut load(name), conversation).logprobs, "{name}");
        }
    }
}

#[test]
fn the_cache_on_disk_knows_an_image_by_its_content() {
    let folder = tempfile::tempdir().unwrap();
    let ask = |shade: u8| {
        let cache = Some(CacheFolder::open(folder.path(), 1 << 30).unwrap());
        answer(&mut Generator::load(&open("qwen3_vl"), &Options { cache, ..options() }).unwrap(), &grey(shade))
    };
    let [first, other, again] = [10, 200, 10].map(ask);
    assert_eq!([&first, &other, &again].map(|answer| answer.savings.cached_tokens), [0, 0, 64]);
    assert!(again.logprobs == first.logprobs && again.timing.tower_tiers.is_empty());
}

#[test]
fn a_model_that_is_shown_no_image_loads_no_tower_and_answers_as_without_one() {
    let text =
        Conversation { turns: vec![Turn::User("<image> <|image_pad|> <|image|>".into())], ..Conversation::default() };
    for name in MODELS {
        let mut blind = Generator::load(&Model::open(path(name)).unwrap(), &options()).unwrap();
        let seeing = answer(&mut load(name), &text);
        assert!(
            seeing.timing.tower_tiers.is_empty() && seeing.logprobs == answer(&mut blind, &text).logprobs,
            "{name}"
        );
        let refusal = blind.prompter().conversation(&question());
        assert!(matches!(refusal, Err(Error::Image { problem: ImageError::Unseen(_), .. })), "{name}");
    }
}

#[test]
fn a_limit_on_tokens_holds_for_every_shape() {
    for (name, most) in [("qwen3_vl", 1), ("qwen3_vl", 5), ("gemma4-small", 3), ("smolvlm", 16)] {
        let vision = VisionOptions { most_tokens: NonZeroUsize::new(most), ..VisionOptions::default() };
        let model = Model::with_vision(Checkpoint::open(&path(name)).unwrap(), &vision).unwrap();
        let mut generator = Generator::load(&model, &options()).unwrap();
        let bare = prompt(&generator, &showing([], &[""])).token_ids.len();
        for size in [[1, 1], [2, 300], [190, 1], [50, 70]] {
            let conversation = showing([Image::new("plain", plain_png(size, 0)).unwrap()], &["", ""]);
            // Up to three tokens stand around an image.
            assert!(prompt(&generator, &conversation).token_ids.len() <= bare + 3 + most, "{name}, {size:?}");
            assert_eq!(answer(&mut generator, &conversation).token_ids.len(), 6);
        }
    }
}

#[test]
fn too_many_images_and_too_many_tokens_are_refused_before_any_is_decoded() {
    let (generator, whole) = (load("qwen3_vl"), plain_png([600, 400], 7));
    let damaged = Image::new("cut", whole[..whole.len() / 2].to_vec()).unwrap();
    let refusal =
        |count: usize| generator.prompter().conversation(&showing(vec![damaged.clone(); count], &vec![""; count + 1]));
    assert!(matches!(refusal(1), Err(Error::Image { problem: ImageError::Damaged(_), .. })));
    assert!(matches!(refusal(100), Err(Error::PromptTooLong { .. })));
    assert!(matches!(refusal(101), Err(Error::Image { problem: ImageError::TooMany, .. })));
}
