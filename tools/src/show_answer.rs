//! Prints an answer as it is generated, and then its timings.

use std::{
    io::{self, Write},
    ops::ControlFlow,
};

use anyhow::Result;
use offload::{Generation, Generator, Piece, Prompt, Request, Savings, text::PartKind};
use serde_json::{Value, json};

use crate::{output, signals, timing};

/// Streams the answer to standard output and any thinking to standard error, until it ends or Ctrl-C stops it.
pub fn stream(generator: &mut Generator, prompt: &Prompt, request: &Request) -> Result<Generation> {
    let (mut stdout, mut written, mut was_thinking) = (io::stdout().lock(), Ok(()), false);
    let mut has_begun = false;
    let answer = generator.stream(prompt, request, |piece| {
        if let Some(Piece { kind, text, .. }) = piece {
            let is_thinking = *kind == PartKind::Thinking;
            if is_thinking != was_thinking {
                was_thinking = is_thinking;
                output::tell(if is_thinking { "[thinking]" } else { "\n[answer]" });
            }
            if is_thinking {
                let _ = output::write(&mut io::stderr(), text);
            } else {
                has_begun = true;
                written = output::write(&mut stdout, text);
            }
        }
        if written.is_err() || signals::is_stopped() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    });
    // The line ends before an error is told, too.
    let ended = written.and_then(|()| if has_begun || answer.is_ok() { writeln!(stdout) } else { Ok(()) });
    let answer = answer?;
    ended.map_err(output::stdout_error)?;
    Ok(answer)
}

pub fn remark_if_full(generator: &Generator, prompt: &Prompt, answer: &Generation) {
    let context = generator.engine().plan().limits().context;
    if prompt.token_ids.len() + answer.token_ids.len() == context {
        output::note(format_args!("the context of {context} tokens is full"));
    }
}

/// The tokens and speeds of a prompt and of its answer.
pub fn speeds(prompt_tokens: usize, answer: &Generation) -> String {
    let (written, timing, cached) = (answer.token_ids.len(), &answer.timing, answer.savings.cached_tokens);
    let cached = if cached > 0 { format!(" ({cached} cached)") } else { String::new() };
    let (prefill, decode) = (timing.prefill_tokens_per_s, timing.decode_tokens_per_s);
    format!("prompt {prompt_tokens}{cached} at {prefill:.1} tok/s, answer {written} at {decode:.1} tok/s")
}

pub fn tell_timing(prompt: &Prompt, answer: &Generation, is_detailed: bool) {
    let (timing, Savings { drafted_tokens, accepted_tokens, .. }) = (&answer.timing, answer.savings);
    let has_images = timing.images_s > 0.0;
    if is_detailed {
        output::tell(format_args!("loaded in {:.3} s, first token {:.3} s later", timing.load_s, timing.first_token_s));
        output::tell(format_args!("{accepted_tokens} of {drafted_tokens} drafted tokens were accepted"));
        output::tell(timing::table(&timing.tiers));
        let later = answer.token_ids.len().saturating_sub(1);
        let decode_s = if later > 0 { later as f64 / timing.decode_tokens_per_s } else { 0.0 };
        output::tell(timing::against_the_clock(&timing.tiers, timing.first_token_s - timing.images_s + decode_s));
        if has_images {
            output::tell(format_args!("the vision tower:\n{}", timing::table(&timing.tower_tiers)));
        }
    }
    let images = if has_images { format!("; images {:.2} s", timing.images_s) } else { String::new() };
    output::tell(format_args!(
        "{}; {}{images}",
        speeds(prompt.token_ids.len(), answer),
        timing::summary(&timing.tiers)
    ));
}

pub fn timing_json(Generation { timing, savings, .. }: &Generation) -> Value {
    json!({
        "load_s": timing.load_s,
        "first_token_s": timing.first_token_s,
        "prefill_tokens_per_s": timing.prefill_tokens_per_s,
        "decode_tokens_per_s": timing.decode_tokens_per_s,
        "cached_tokens": savings.cached_tokens,
        "drafted_tokens": savings.drafted_tokens,
        "accepted_tokens": savings.accepted_tokens,
        "tiers": timing::json(&timing.tiers),
        "images_s": timing.images_s,
        "tower_tiers": timing::json(&timing.tower_tiers),
    })
}
