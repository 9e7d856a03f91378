//! The fields that every dialect shares.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use pronghorn_chat::{AnswerParser, CallForm, Place, Shape, Tool};
use pronghorn_runtime::{Request, Sampler};
use serde_json::{Value, json};

use crate::Service;
use crate::error::{ApiError, Result, require};
use crate::fields::Fields;

/// Prompts times `n`, in one request.
pub const MAX_ANSWERS: usize = 1024;
/// Each answer has its own copy of its prompt.
const MAX_PROMPT_TOKENS: usize = 1 << 24;
const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;

pub struct Plan {
    /// What the answers have in common. It has no prompt.
    pub pattern: Request,
    /// Each with its checkpoints, and all checked.
    pub prompts: Vec<(Vec<u32>, Vec<usize>)>,
    pub stops: Vec<String>,
    pub parser: AnswerParser,
    /// These four are what the guides enforce. A free answer may have optional calls.
    pub place: Place,
    pub thinking_budget: Option<usize>,
    pub shape: Shape,
    pub optional_calls: Option<(Arc<[Tool]>, CallForm)>,
    /// What the dialect and the parser keep of the request until it is answered.
    pub kept_bytes: usize,
    /// Answers for each prompt.
    pub choices: usize,
    pub stream: bool,
    /// Whether the stream reports on the prompt while it is computed.
    pub tells_progress: bool,
}

impl Plan {
    /// Each prompt comes with its checkpoints.
    pub fn new(
        service: &Service,
        fields: &Fields,
        mut prompts: Vec<(Vec<u32>, Vec<usize>)>,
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
        if fields.get("ignore_eos")?.unwrap_or(offer.ignores_endings) {
            pattern.sampler.bias.extend(pattern.endings.iter().map(|&token| (token, f32::NEG_INFINITY)));
        }
        for (prompt, _) in &mut prompts {
            std::mem::swap(&mut pattern.prompt, prompt);
            pattern.check(service.limits.context, service.vocabulary)?;
            std::mem::swap(&mut pattern.prompt, prompt);
        }
        let tokens = choices * prompts.iter().map(|prompt| prompt.0.len()).sum::<usize>();
        require(
            tokens <= MAX_PROMPT_TOKENS,
            format!("n times the prompts' tokens must be at most {MAX_PROMPT_TOKENS}"),
        )?;

        let stops: Vec<String> = match fields.raw("stop") {
            Some(Value::String(stop)) => vec![stop.clone()],
            _ => fields.get("stop")?.or(fields.get("stop_sequences")?).unwrap_or_else(|| offer.stops.clone()),
        };
        let modest = stops.len() <= MAX_STOPS && stops.iter().all(|stop| stop.len() <= MAX_STOP_BYTES);
        require(modest, format!("stop: at most {MAX_STOPS} strings of {MAX_STOP_BYTES} bytes are taken"))?;
        let mut shape = Shape::default();
        shape.schema = fields.object("response_format")?.format()?.or(fields.get("json_schema")?);
        shape.gbnf = fields.get::<String>("grammar")?.filter(|text| !text.is_empty());
        Ok(Self {
            pattern,
            prompts,
            stops,
            parser: AnswerParser::new(Place::Answer),
            place: Place::Answer,
            thinking_budget: None,
            shape,
            optional_calls: None,
            kept_bytes: 0,
            choices,
            stream: fields.flag("stream")?,
            tells_progress: fields.flag("return_progress")? && fields.flag("stream")? && !score_prompt,
        })
    }

    pub fn ban(&mut self, token: u32) {
        self.pattern.sampler.bias.insert(token, f32::NEG_INFINITY);
    }

    pub fn answers(&self) -> usize {
        self.prompts.len() * self.choices
    }
}

fn refuse_unsupported(fields: &Fields) -> Result<()> {
    ["suffix", "lora"].into_iter().try_for_each(|name| fields.refuse(name, &[]))?;
    ["post_sampling_probs", "grammar_lazy"].into_iter().try_for_each(|name| fields.refuse(name, &[json!(false)]))?;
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
