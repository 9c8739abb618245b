//! Chooses a server's context length and the size of its KV cache.

use offload_kernels::PAGE_TOKENS;
use offload_placement::{Hardware, Limits, Plan};

use crate::{DrafterChoice, Error, Model, PlanOptions};

/// The longest context that a server gets unasked, and the most tokens that it caches for a shorter one.
const MOST_TOKENS: usize = 131_072;
/// More room fits if the plan keeps this share of its speed, and so has not pushed weights to a slower tier.
const KEPT_SPEED: f64 = 0.9;

/// `options` for `parallel` answers at once, with the longest context that fits and then the largest cache.
pub(super) fn for_serving(
    model: &Model,
    hardware: &Hardware,
    options: &PlanOptions,
    parallel: usize,
) -> Result<PlanOptions, Error> {
    // Every answer has a row of logits, and there is room to guess.
    let logit_rows = options.logit_rows.or(Some(Limits::new(1).logit_rows.max(2 * parallel)));
    let options = PlanOptions { sharers: parallel, logit_rows, ..options.clone() };
    let usual = model.plan(hardware, &options)?;
    // More room must not push the drafter out, nor cost a second search where it does not pay.
    let drafter = if usual.program().draft_kind().is_some() { DrafterChoice::On } else { DrafterChoice::Off };
    let options = PlanOptions { drafter, ..options };
    let with =
        |context, sequences| PlanOptions { context: Some(context), sequences: Some(sequences), ..options.clone() };
    let floor = KEPT_SPEED * usual.predict(0).decode_tokens_per_s;
    let sees = |plan: &Plan| model.plan_tower(plan, hardware, &options).is_ok();
    let must_see = sees(&usual);
    let suits = |plan: Plan| plan.predict(0).decode_tokens_per_s >= floor && (!must_see || sees(&plan));
    let fits = |options: PlanOptions| model.plan(hardware, &options).is_ok_and(suits);

    let shortest = usual.limits().context;
    let longest = options.context.unwrap_or(model.network().trained_context.min(MOST_TOKENS));
    let contexts: Vec<usize> = (shortest..longest).step_by(PAGE_TOKENS).chain([longest]).collect();
    let context = contexts[contexts[1..].partition_point(|&context| fits(with(context, 1)))];
    let mut counts = (2..=(MOST_TOKENS / context).min(parallel + 1)).rev();
    let sequences = options.sequences.or_else(|| counts.find(|&count| fits(with(context, count)))).unwrap_or(1);
    Ok(with(context, sequences))
}
