//! What is asked of the scheduler, and what comes back.

use pronghorn_model::{Draw, Images, Mask};

use crate::{Pooling, Sampler};

pub type RequestId = u64;

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Request {
    pub prompt: Vec<u32>,
    /// The prompt has the model's placeholder token wherever one of these lies.
    pub images: Images,
    /// Generation also ends when the context is full.
    pub max_tokens: usize,
    pub sampler: Sampler,
    /// Tokens that end generation.
    pub endings: Vec<u32>,
    /// Report log-probabilities, with this many of the likeliest tokens.
    pub logprobs: Option<usize>,
    /// Report them for the prompt too, which must then be computed whole.
    pub score_prompt: bool,
    /// [Report](crate::StepReport::hidden_states) the hidden states that this needs. Such a request generates nothing.
    pub pooling: Option<Pooling>,
    /// Start from a cached prefix if there is one.
    pub reuse: bool,
    /// Lengths of the prompt at which later prompts are likely to part from it. Recurrent state is saved there.
    pub checkpoints: Vec<usize>,
    /// For the first token.
    pub guidance: Guidance,
    /// Tokens that may start a grammar. After one of them, even a free request sits out the steps until it is guided.
    pub triggers: Vec<u32>,
    /// Requests with the same number are one client's, and clients share the slots evenly. A request without a number
    /// is a client by itself.
    pub client: Option<u64>,
    /// Requests with the same number are answers to one prompt. The first computes it, and the others fork from there.
    pub fork_group: Option<u64>,
}

/// What a request may draw next.
#[derive(Clone, Debug, PartialEq)]
pub enum Guidance {
    /// Anything, from now on.
    Free,
    /// One token of these. The request then sits out the steps until it is [guided](crate::Scheduler::guide) again.
    Once(Mask),
}

impl Request {
    pub fn new(prompt: Vec<u32>, max_tokens: usize, sampler: Sampler) -> Self {
        let (endings, checkpoints) = (Vec::new(), Vec::new());
        Self {
            prompt,
            images: Images::default(),
            max_tokens,
            sampler,
            endings,
            logprobs: None,
            score_prompt: false,
            pooling: None,
            reuse: true,
            checkpoints,
            guidance: Guidance::Free,
            triggers: Vec::new(),
            client: None,
            fork_group: None,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// Sent once, with the number of prompt tokens that need no computing.
    Started {
        cached: usize,
    },
    /// For each token of a scored prompt but the first.
    PromptToken(Draw),
    Token(Draw),
    Finished(Finish),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    /// The last token was one of the request's endings.
    Ending,
    Length,
}

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    #[error("the request ({tokens} tokens) exceeds the available context size ({context} tokens)")]
    TooLong { tokens: usize, context: usize },
    #[error("{0}")]
    Invalid(String),
}

impl Request {
    /// Whether a scheduler with this context and vocabulary would take the request.
    pub fn check(&self, context: usize, vocabulary: usize) -> Result<(), Refusal> {
        if self.prompt.len() + self.max_tokens.min(1) > context {
            return Err(Refusal::TooLong { tokens: self.prompt.len(), context });
        }
        let mut tokens = self.prompt.iter().chain(self.sampler.bias.keys());
        if let Some(token) = tokens.find(|&&token| token as usize >= vocabulary) {
            return Err(Refusal::Invalid(format!("token {token} is outside the vocabulary of {vocabulary}")));
        }
        if self.prompt.is_empty() {
            return Err(Refusal::Invalid("the prompt is empty".into()));
        }
        if self.pooling.is_some() && (self.max_tokens > 0 || self.score_prompt) {
            return Err(Refusal::Invalid("a prompt that is embedded cannot be continued or scored too".into()));
        }
        if self.logprobs > Some(pronghorn_model::MAX_TOP_LOGPROBS) {
            return Err(Refusal::Invalid(format!(
                "at most {} top logprobs can be given",
                pronghorn_model::MAX_TOP_LOGPROBS
            )));
        }
        self.sampler.check().map_err(Refusal::Invalid)
    }
}
