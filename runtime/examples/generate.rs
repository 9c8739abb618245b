//! Answers a question: `cargo run --release -p offload --example generate -- MODEL "Why is the sky blue?"`

use std::{env, error::Error, ops::ControlFlow};

use offload::text::{Chat, Message};
use offload::{Generator, Model, Options, Request};

fn main() -> Result<(), Box<dyn Error>> {
    let [_, model, question] = &env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: generate MODEL QUESTION".into());
    };
    let mut generator = Generator::load(&Model::open(model)?, &Options::default())?;
    let prompt = generator.chat_prompt(&Chat::new(vec![Message::user(question)]))?;
    let request = Request { max_tokens: Some(200), ..Request::default() };
    let answer = generator.generate(&prompt, &request, |text| {
        print!("{text}");
        ControlFlow::Continue(())
    })?;
    println!("\n{} tokens at {:.1} per second", answer.token_ids.len(), answer.timing.decode_tokens_per_s);
    Ok(())
}
