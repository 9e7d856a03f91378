//! The fields that every dialect shares.

use std::hash::{BuildHasher, RandomState};

use pronghorn_chat::{AnswerParser, Place, Shape};
use pronghorn_runtime::{Request, Sampler};
use serde_json::{Value, json};

use crate::Service;
use crate::engine::Guided;
use crate::error::{ApiError, Result, require};
use crate::fields::Fields;

/// Prompts times `n`, in one request.
pub const MAX_ANSWERS: usize = 1024;
const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;

pub struct Plan {
    /// One for each answer, all checked.
    pub(super) requests: Vec<Request>,
    pub(super) stops: Vec<String>,
    /// One for each answer, or none.
    #[allow(clippy::vec_box)] // Each goes from thread to thread by itself.
    pub(super) guides: Vec<Box<Guided>>,
    pub parser: AnswerParser,
    /// These three are what the guides enforce.
    pub place: Place,
    pub thinking_budget: Option<usize>,
    pub shape: Shape,
    /// Answers for each prompt.
    pub choices: usize,
    pub stream: bool,
}

impl Plan {
    /// Each prompt comes with its checkpoints.
    pub fn new(
        service: &Service,
        fields: &Fields,
        prompts: Vec<(Vec<u32>, Vec<usize>)>,
        logprobs: Option<usize>,
        score_prompt: bool,
    ) -> Result<Self> {
        refuse_unsupported(fields)?;
        let offer = &service.offer;
        let choices = fields.integer(&["n", "n_cmpl"])?.map_or(1, |count| count.try_into().unwrap_or(0));
        let answers = prompts.len().saturating_mul(choices);
        require(
            (1..=MAX_ANSWERS).contains(&answers),
            format!("n times the number of prompts must be from 1 to {MAX_ANSWERS}"),
        )?;
        let asked = fields.integer(&["max_completion_tokens", "max_output_tokens", "max_tokens", "n_predict"])?;
        let max_tokens = asked.and_then(|count| count.try_into().ok()).unwrap_or(offer.max_tokens);

        let mut pattern = Request::new(Vec::new(), max_tokens, sampler(service, fields)?);
        (pattern.logprobs, pattern.score_prompt) = (logprobs, score_prompt);
        pattern.reuse = fields.get("cache_prompt")?.unwrap_or(offer.reuse_prompts);
        pattern.endings = offer.tokenizer.endings().to_vec();
        if fields.flag("ignore_eos")? {
            pattern.sampler.bias.extend(pattern.endings.iter().map(|&token| (token, f32::NEG_INFINITY)));
        }
        let mut requests = Vec::new();
        for (prompt, checkpoints) in prompts {
            let mut request = pattern.clone();
            (request.prompt, request.checkpoints) = (prompt, if request.reuse { checkpoints } else { Vec::new() });
            request.check(service.limits.context, service.vocabulary)?;
            for _ in 0..choices {
                requests.push(request.clone());
                request.sampler.seed = request.sampler.seed.wrapping_add(1);
            }
        }

        let stops: Vec<String> = match fields.raw("stop") {
            Some(Value::String(stop)) => vec![stop.clone()],
            _ => fields.get("stop")?.or(fields.get("stop_sequences")?).unwrap_or_default(),
        };
        let modest = stops.len() <= MAX_STOPS && stops.iter().all(|stop| stop.len() <= MAX_STOP_BYTES);
        require(modest, format!("stop: at most {MAX_STOPS} strings of {MAX_STOP_BYTES} bytes are taken"))?;
        let mut shape = Shape::default();
        shape.schema = fields.object("response_format")?.format()?.or(fields.get("json_schema")?);
        Ok(Self {
            requests,
            stops,
            guides: Vec::new(),
            parser: AnswerParser::new(Place::Answer),
            place: Place::Answer,
            thinking_budget: None,
            shape,
            choices,
            stream: fields.flag("stream")?,
        })
    }

    pub fn ban(&mut self, token: u32) {
        self.requests.iter_mut().for_each(|request| _ = request.sampler.bias.insert(token, f32::NEG_INFINITY));
    }

    /// Compiles the shape, once the dialect has said all that it has to.
    pub fn make_guides(&mut self, service: &Service) -> Result<()> {
        let guide = service.guides.guide(self.place, self.thinking_budget, &self.shape).map_err(ApiError::invalid)?;
        let Some(mut first) = guide.map(|guide| Guided(guide, service.vocabulary)) else { return Ok(()) };
        let guidance = first.next(None)?;
        for request in &mut self.requests {
            let can_end =
                request.endings.iter().any(|token| request.sampler.bias.get(token) != Some(&f32::NEG_INFINITY));
            require(
                can_end || self.shape.is_free(),
                "ignore_eos: an answer that is held to a schema must be able to end",
            )?;
            request.guidance = guidance.clone();
            self.guides.push(Guided(first.0.duplicate(), first.1).into());
        }
        Ok(())
    }

    pub fn answers(&self) -> usize {
        self.requests.len()
    }
}

fn refuse_unsupported(fields: &Fields) -> Result<()> {
    ["grammar", "suffix", "lora"].into_iter().try_for_each(|name| fields.refuse(name, &[]))?;
    let off_at_zero = ["mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range"];
    off_at_zero.into_iter().try_for_each(|name| fields.refuse(name, &[json!(0)]))?;
    fields.refuse("top_n_sigma", &[json!(-1), json!(0)])?;
    ["typical_p", "best_of"].into_iter().try_for_each(|name| fields.refuse(name, &[json!(1)]))
}

fn sampler(service: &Service, fields: &Fields) -> Result<Sampler> {
    let mut sampler = service.offer.sampler.clone();
    let repeat = if fields.raw("repeat_penalty").is_some() { "repeat_penalty" } else { "repetition_penalty" };
    for (name, setting) in [
        ("temperature", &mut sampler.sampling.temperature),
        ("top_p", &mut sampler.sampling.top_p),
        ("min_p", &mut sampler.sampling.min_p),
        (repeat, &mut sampler.repeat_penalty),
        ("presence_penalty", &mut sampler.presence_penalty),
        ("frequency_penalty", &mut sampler.frequency_penalty),
    ] {
        *setting = fields.get(name)?.unwrap_or(*setting);
    }
    for (name, setting, if_negative) in
        [("top_k", &mut sampler.sampling.top_k, 0), ("repeat_last_n", &mut sampler.window, usize::MAX)]
    {
        *setting = fields.integer(&[name])?.map_or(*setting, |count| count.try_into().unwrap_or(if_negative));
    }
    sampler.seed = match fields.integer(&["seed"])? {
        None if service.offer.fixed_seed => sampler.seed,
        // llama-server's two spellings of "random".
        None | Some(-1 | 0xffff_ffff) => RandomState::new().hash_one(0),
        Some(seed) => seed as u64,
    };
    for (target, amount) in biases(fields)? {
        let amount =
            if amount == false { Some(f32::NEG_INFINITY) } else { amount.as_f64().map(|amount| amount as f32) };
        let id =
            target.as_u64().or_else(|| target.as_str()?.parse().ok()).map(|id| vec![id.try_into().unwrap_or(u32::MAX)]);
        let tokens = id.or_else(|| target.as_str().map(|text| service.offer.tokenizer.encode(text, true)));
        let (tokens, amount) = tokens.zip(amount).ok_or_else(|| malformed_bias(fields))?;
        sampler.bias.extend(tokens.into_iter().map(|token| (token, amount)));
    }
    Ok(sampler)
}

fn malformed_bias(fields: &Fields) -> ApiError {
    fields.wrong("logit_bias", "expected a token id or text, with a number or false")
}

/// OpenAI sends an object, and llama-server's clients may send a list of pairs.
fn biases(fields: &Fields) -> Result<Vec<(Value, Value)>> {
    match fields.raw("logit_bias") {
        Some(Value::Object(entries)) => {
            Ok(entries.iter().map(|(key, amount)| (key.as_str().into(), amount.clone())).collect())
        }
        _ => Ok(fields.get("logit_bias")?.unwrap_or_default()),
    }
}
