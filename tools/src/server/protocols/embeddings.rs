//! OpenAI's `/v1/embeddings`.

use base64::{Engine, prelude::BASE64_STANDARD};
use offload::{Generation, Request};
use serde_json::{Value, json};

use crate::server::{
    Failure,
    handler::Protocol,
    reply::{Reply, ReplyStep, ReplyWriter},
    request::{self, ParsedRequest, RequestBody},
};

/// The [`Protocol`] of `/v1/embeddings`.
pub struct Embeddings {
    is_base64: bool,
    dimensions: Option<usize>,
}

impl Protocol for Embeddings {
    fn read(body: &RequestBody) -> Result<(ParsedRequest, Self), Failure> {
        let inputs = request::texts_or_tokens(&body.get("input"))?;
        let format = body.get("encoding_format");
        let is_base64 = match format.string()? {
            None | Some("float") => false,
            Some("base64") => true,
            Some(_) => return Err(format.wrong("must be float or base64")),
        };
        let dimensions = body.get("dimensions").count(1..=u16::MAX.into())?;
        let parsed = ParsedRequest::plain(inputs, "input", Request { max_tokens: Some(0), ..Request::default() });
        Ok((ParsedRequest { embeds: true, ..parsed }, Embeddings { is_base64, dimensions }))
    }
}

impl Embeddings {
    /// Its first dimensions, scaled to length 1 again.
    fn shortened(&self, embedding: &[f32]) -> Result<Vec<f32>, Failure> {
        let Some(dimensions) = self.dimensions else { return Ok(embedding.to_vec()) };
        let too_many = || Failure::of_field("dimensions", &format!("may be at most the model's {}", embedding.len()));
        let kept = embedding.get(..dimensions).ok_or_else(too_many)?;
        let length = kept.iter().map(|value| value * value).sum::<f32>().sqrt().max(f32::MIN_POSITIVE);
        Ok(kept.iter().map(|value| value / length).collect())
    }

    fn encoded(&self, embedding: Vec<f32>) -> Value {
        if !self.is_base64 {
            return embedding.into();
        }
        BASE64_STANDARD.encode(Vec::from_iter(embedding.iter().flat_map(|value| value.to_le_bytes()))).into()
    }
}

impl ReplyWriter for Embeddings {
    fn whole(&self, answers: &[(Reply, Generation)]) -> Result<Value, Failure> {
        let mut data = Vec::new();
        for (reply, answer) in answers {
            let embedding = self.encoded(self.shortened(&answer.embedding)?);
            data.push(Value::from_iter([
                ("object", "embedding".into()),
                ("index", reply.index.into()),
                ("embedding", embedding),
            ]));
        }
        let tokens: usize = answers.iter().map(|(reply, _)| reply.prompt_tokens).sum();
        let usage = json!({ "prompt_tokens": tokens, "total_tokens": tokens });
        let mut list = json!({ "object": "list", "model": answers[0].0.model, "usage": usage });
        list["data"] = data.into();
        Ok(list)
    }

    /// It is never streamed.
    fn events(&mut self, _: &Reply, _: ReplyStep<'_>) -> Vec<Value> {
        Vec::new()
    }
}
