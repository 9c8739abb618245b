//! The constants of the n-gram embedding's hash. GGUF stores them; otherwise they are derived from `config.json`.

use offload_kernels::NgramHash;

use super::*;
use crate::text::splitmix64;

/// What each further table adds to the seed.
const SEED_STEP: u64 = 10007;

/// The hash of a layer's table, where `earlier_tables` lie in the layers before.
pub fn read(layer: &Builder, earlier_tables: usize) -> Result<NgramHash> {
    let settings = layer.settings;
    let tokens: usize = settings.require("ngram_size")?;
    let heads_per_length: usize = settings.require("heads_per_ngram")?;
    if !(2..=NgramHash::MAX_TOKENS).contains(&tokens) {
        return Err(Problem::Unsupported(format!("a table of n-grams of {tokens} tokens")));
    }
    let heads = (tokens - 1).saturating_mul(heads_per_length);
    within("number of n-gram heads", heads, MAX_NGRAM_HEADS)?;
    let separator = settings.item("eos_token_id", 0)?.ok_or_else(|| settings.missing("eos_token_id"))?;

    let [multipliers, offsets, sizes] = if settings.is_gguf() {
        let stated = |key: &str, count: usize| {
            let values: Vec<u64> = settings.require(&format!("{{arch}}.ple.{key}"))?;
            if values.len() != count {
                return Err(Problem::Invalid(format!("`ple.{key}` does not list {count} numbers")));
            }
            Ok(values)
        };
        [stated("layer_multipliers", tokens)?, stated("head_offsets", heads)?, stated("head_vocab_sizes", heads)?]
    } else {
        derived(layer, [tokens, heads], earlier_tables)?
    };
    let heads = offsets.into_iter().zip(sizes).map(|(start, size)| start..start.saturating_add(size)).collect();
    Ok(NgramHash { multipliers, heads, separator })
}

/// Derives the multipliers, and each head's first row and size. Checks them against the stored copies.
fn derived(layer: &Builder, [tokens, heads]: [usize; 2], earlier_tables: usize) -> Result<[Vec<u64>; 3]> {
    let settings = layer.settings;
    let seed = (settings.require::<i64>("seed")? as u64).wrapping_add(SEED_STEP * earlier_tables as u64);
    // Odd, and so small that no product with a token leaves 63 bits.
    let half_bound = i64::MAX as u64 / layer.vocabulary as u64 / 2;
    let multipliers = (0..tokens as u64).map(|index| 2 * (splitmix64(seed, index + 1) % half_bound) + 1).collect();

    let least_size: u32 = settings.require("ngram_vocab_size_base")?;
    let primes = (u64::from(least_size)..).filter(|&number| is_prime(number));
    let sizes: Vec<u64> = primes.skip(earlier_tables * heads).take(heads).collect();
    let offsets = (0..heads).map(|head| sizes[..head].iter().sum()).collect();

    let constants = [multipliers, offsets, sizes];
    for (stem, values) in ["ngram_multipliers", "ngram_offsets", "ngram_sizes"].into_iter().zip(&constants) {
        let request = layer.vector(stem, Role::Embedding, values.len());
        layer.state.borrow_mut().binder.expect_integers(&request, values)?;
    }
    Ok(constants)
}

fn is_prime(number: u64) -> bool {
    number >= 2 && (2..=number.isqrt()).all(|divisor| !number.is_multiple_of(divisor))
}
