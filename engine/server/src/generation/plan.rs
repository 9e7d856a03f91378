//! The fields that every dialect shares.

use std::sync::Arc;

use pronghorn_chat::{AnswerParser, CallForm, Place, Shape, Tool};
use pronghorn_runtime::{Pooling, Refusal, Request};
use serde_json::{Value, json};

use super::sampling::sampler;
use crate::Service;
use crate::error::{Result, require};
use crate::fields::Fields;
use crate::images::PromptImage;
use crate::log::RequestLog;

/// Prompts times `n`, in one request.
pub const MAX_ANSWERS: usize = 1024;
/// Each answer has its own copy of its prompt.
const MAX_PROMPT_TOKENS: usize = 1 << 24;
const MAX_EMBEDDED_VALUES: usize = 1 << 22;
/// As a number and as text.
const BYTES_AN_EMBEDDED_VALUE: usize = 20;
const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;

pub struct Plan {
    /// What the answers have in common. It has no prompt.
    pub pattern: Request,
    /// Each with its checkpoints, and all checked.
    pub prompts: Vec<(Vec<u32>, Vec<usize>)>,
    /// Only a plan of one prompt has any. They are yet to be encoded.
    pub images: Vec<PromptImage>,
    pub stops: Vec<String>,
    pub parser: AnswerParser,
    /// These four are what the guides enforce. A free answer may have optional calls.
    pub place: Place,
    pub thinking_budget: Option<usize>,
    pub shape: Shape,
    pub optional_calls: Option<(Arc<[Tool]>, CallForm)>,
    /// The end of the prompt, if it may be the start of the schema's value.
    pub answer_start: String,
    /// What the dialect and the parser keep of the request until it is answered.
    pub kept_bytes: usize,
    /// Answers for each prompt.
    pub choices: usize,
    /// The slot that should show the answer.
    pub slot: Option<usize>,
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
        check_unsupported(fields)?;
        let offer = &service.offer;
        let choices = fields.integer(&["n", "n_cmpl"])?.map_or(1, |count| count.try_into().unwrap_or(0));
        let answers = prompts.len().saturating_mul(choices);
        require(
            (1..=MAX_ANSWERS).contains(&answers),
            format!("n times the number of prompts must be from 1 to {MAX_ANSWERS}"),
        )?;

        let mut pattern = Request::new(Vec::new(), Self::max_tokens(service, fields)?, sampler(service, fields)?);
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
        let slot = fields.integer(&["id_slot"])?.and_then(|slot| usize::try_from(slot).ok());
        Ok(Self {
            pattern,
            prompts,
            images: Vec::new(),
            stops,
            parser: AnswerParser::new(Place::Answer),
            place: Place::Answer,
            thinking_budget: None,
            shape,
            optional_calls: None,
            answer_start: String::new(),
            kept_bytes: 0,
            choices,
            slot: slot.map(|slot| slot % service.limits.slots),
            stream: fields.flag("stream")?,
            tells_progress: fields.flag("return_progress")? && fields.flag("stream")? && !score_prompt,
        })
    }

    /// For prompts that are computed and not continued. No field of the request has a say.
    pub fn of_prompts_alone(service: &Service, log: &RequestLog, prompts: Vec<(Vec<u32>, Vec<usize>)>) -> Result<Self> {
        let fields = [("max_tokens".into(), json!(0))].into_iter().collect();
        Self::new(service, &Fields::new(&fields, log), prompts, None, false)
    }

    /// A reranker's query is in every prompt, so the prompts are made only while they stay within the limit.
    pub fn of_embeddings(
        service: &Service,
        fields: &Fields,
        prompts: impl Iterator<Item = Result<Vec<u32>>>,
        pooling: Pooling,
    ) -> Result<Self> {
        let mut made = Vec::new();
        let mut tokens = 0;
        for prompt in prompts {
            let prompt = prompt?;
            let context = service.limits.context;
            if prompt.len() > context {
                return Err(Refusal::TooLong { tokens: prompt.len(), context }.into());
            }
            tokens += prompt.len();
            require(tokens <= MAX_PROMPT_TOKENS, format!("the inputs' tokens must be at most {MAX_PROMPT_TOKENS}"))?;
            made.push((prompt, Vec::new()));
        }
        let values = service.offer.width * if pooling == Pooling::None { tokens } else { made.len() };
        require(values <= MAX_EMBEDDED_VALUES, format!("the embeddings would have over {MAX_EMBEDDED_VALUES} values"))?;
        let mut plan = Self::of_prompts_alone(service, fields.log, made)?;
        plan.pattern.pooling = Some(pooling);
        plan.kept_bytes += values * BYTES_AN_EMBEDDED_VALUE;
        Ok(plan)
    }

    pub fn max_tokens(service: &Service, fields: &Fields) -> Result<usize> {
        let asked = fields.integer(&["max_completion_tokens", "max_output_tokens", "max_tokens", "n_predict"])?;
        Ok(asked.and_then(|count| count.try_into().ok()).unwrap_or(service.offer.max_tokens))
    }

    pub fn ban(&mut self, token: u32) {
        self.pattern.sampler.bias.insert(token, f32::NEG_INFINITY);
    }

    /// Those that are known to come, whatever is generated.
    pub fn prompt_logprobs(&self) -> usize {
        let Some(top) = self.pattern.logprobs.filter(|_| self.pattern.score_prompt) else { return 0 };
        self.choices * (1 + top) * self.prompts.iter().map(|prompt| prompt.0.len() - 1).sum::<usize>()
    }

    pub fn answers(&self) -> usize {
        self.prompts.len() * self.choices
    }
}

fn check_unsupported(fields: &Fields) -> Result<()> {
    ["suffix", "lora"].into_iter().try_for_each(|name| fields.refuse(name, &[]))?;
    fields.refuse("grammar_lazy", &[json!(false)])?;
    fields.refuse("best_of", &[json!(1)])?;
    // Editors send these with every request, and work without them.
    for name in ["samplers", "n_indent", "t_max_predict_ms", "verbose"] {
        if fields.refuse(name, &[json!(0), json!(-1), json!(false)]).is_err() {
            fields.log.note(&format!("not supported, and ignored: {name}"));
        }
    }
    Ok(())
}
