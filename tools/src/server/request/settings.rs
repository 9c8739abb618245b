//! Parses the fields for sampling, stopping and length, which every protocol takes.

use offload::{Error, Request, text::Sampling};
use serde_json::Value;

use super::{Field, RequestBody};
use crate::{flags::MOST_BIAS, server::Failure};

/// Each costs time for every token.
const MOST_STOPS: usize = 64;

/// `default_tokens` is the limit if neither the request nor the server has one.
pub fn read(body: &RequestBody, default_tokens: Option<usize>) -> Result<Request, Failure> {
    let defaults = &body.defaults.request;
    let max_tokens = body.first(&["max_completion_tokens", "max_output_tokens", "n_predict", "max_tokens"]);
    Ok(Request {
        max_tokens: limit(&max_tokens, defaults.max_tokens.or(default_tokens))?,
        sampling: sampling(body)?.or(defaults.sampling),
        presence_penalty: bias(&body.get("presence_penalty"))?.unwrap_or(defaults.presence_penalty),
        frequency_penalty: bias(&body.get("frequency_penalty"))?.unwrap_or(defaults.frequency_penalty),
        logit_bias: logit_bias(&body.get("logit_bias"))?.unwrap_or_else(|| defaults.logit_bias.clone()),
        stop: stops(body)?.unwrap_or_else(|| defaults.stop.clone()),
        ignore_eos: body.get("ignore_eos").boolean()?.unwrap_or(defaults.ignore_eos),
        ..Request::default()
    })
}

/// A number of tokens, or `None` for no limit.
pub fn limit(field: &Field<'_>, default: Option<usize>) -> Result<Option<usize>, Failure> {
    match field.integer()? {
        None => Ok(default),
        Some(-1) => Ok(None),
        Some(count @ 0..) => Ok(Some(count.try_into().unwrap_or(usize::MAX))),
        Some(_) => Err(field.wrong("must be 0 or more, or -1 for no limit")),
    }
}

fn sampling(body: &RequestBody) -> Result<Sampling, Failure> {
    let mut sampling = Sampling::default();
    // The settings are checked one by one, so that an error is the last one's.
    let mut set = |field: Field<'_>, setting: fn(&mut Sampling) -> &mut Option<f32>| {
        *setting(&mut sampling) = field.number()?;
        sampling.validate().map_err(|error| Failure::from(Error::from(error)).blaming(&field.path))
    };
    set(body.get("temperature"), |sampling| &mut sampling.temperature)?;
    set(body.get("top_p"), |sampling| &mut sampling.top_p)?;
    set(body.get("min_p"), |sampling| &mut sampling.min_p)?;
    let repeat_penalty = body.first(&["repeat_penalty", "repetition_penalty"]);
    // A larger one can turn the logits of all the tokens that a grammar allows into minus infinity.
    bias(&repeat_penalty)?;
    set(repeat_penalty, |sampling| &mut sampling.repeat_penalty)?;

    let window = body.get("repeat_last_n");
    let is_penalized = sampling.repeat_penalty.is_some_and(|penalty| penalty != 1.0);
    match window.integer()? {
        Some(0) => sampling.repeat_penalty = Some(1.0),
        Some(1..) if is_penalized => return Err(window.wrong("must be -1 or 0: the penalty covers the whole context")),
        _ => {}
    }
    // Clients write "off" as 0 or as -1.
    sampling.top_k = body.get("top_k").integer()?.map(|count| count.try_into().unwrap_or(0));
    // -1 asks for a random answer, even where the server has a seed of its own.
    sampling.seed = body.get("seed").integer()?.map(|seed| if seed == -1 { fastrand::u64(..) } else { seed as u64 });
    Ok(sampling)
}

fn bias(field: &Field<'_>) -> Result<Option<f32>, Failure> {
    let bias = field.number()?;
    if bias.is_some_and(|bias| bias.abs() > MOST_BIAS) {
        return Err(field.wrong(&format!("must be from -{MOST_BIAS} to {MOST_BIAS}")));
    }
    Ok(bias)
}

/// An object from token ids to biases, or llama-server's list of pairs. A bias of `false` bans its token.
fn logit_bias(field: &Field<'_>) -> Result<Option<Vec<(u32, f32)>>, Failure> {
    let bias = |value: &Value| match value {
        Value::Bool(false) => Some(-MOST_BIAS),
        _ => value.as_f64().map(|bias| bias as f32).filter(|bias| bias.abs() <= MOST_BIAS),
    };
    let pair = |pair: &Value| Some((pair[0].as_u64()?.try_into().ok()?, bias(&pair[1])?));
    let expected = format!("token ids, each with a bias from -{MOST_BIAS} to {MOST_BIAS}");
    field.optional(&expected, |value| match value {
        Value::Object(biases) => {
            biases.iter().map(|(token, value)| Some((token.parse().ok()?, bias(value)?))).collect()
        }
        Value::Array(pairs) => pairs.iter().map(pair).collect(),
        _ => None,
    })
}

fn stops(body: &RequestBody) -> Result<Option<Vec<String>>, Failure> {
    let (mut stops, fields) = (Vec::new(), [body.get("stop"), body.get("stop_sequences")]);
    for field in &fields {
        let given = field.optional("a string or a list of strings", |value| match value {
            Value::Array(items) => items.iter().map(Value::as_str).collect(),
            _ => Some(vec![value.as_str()?]),
        });
        // An empty one stands for none, as in llama-server.
        stops.extend(given?.into_iter().flatten().filter(|stop| !stop.is_empty()).map(str::to_owned));
        if stops.len() > MOST_STOPS {
            return Err(field.wrong(&format!("may have at most {MOST_STOPS} stop strings")));
        }
    }
    Ok(fields.iter().any(Field::is_given).then_some(stops))
}
