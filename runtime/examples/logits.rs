//! Prints the likeliest token after each of some: `cargo run --release -p offload --example logits -- MODEL 1 2 3`

use std::{env, error::Error};

use offload::engine::{Input, Logits};
use offload::{DeviceOptions, Machine, Model, Phase, PlanOptions};

fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments = env::args().skip(1);
    let model = Model::open(arguments.next().ok_or("usage: logits MODEL TOKEN...")?)?;
    let tokens = arguments.map(|id| id.parse()).collect::<Result<Vec<u32>, _>>()?;

    let machine = Machine::detect(&DeviceOptions::default())?;
    let mut engine = model.load(&machine, &PlanOptions { context: Some(tokens.len()), ..PlanOptions::default() })?;
    let sequence = engine.create_sequence();
    engine.step(&[Input { sequence, tokens: &tokens, phase: Phase::Prefill, logits: Logits::All }], |row| {
        let likeliest = (0..row.values.len()).max_by(|&a, &b| row.values[a].total_cmp(&row.values[b]));
        println!("{} -> {}", tokens[row.token], likeliest.unwrap_or_default());
    })?;
    Ok(())
}
