//! One request's progress.

use std::collections::BTreeSet;
use std::ops::Range;

use pronghorn_model::{Choice, Draw, Output};

use crate::counts::TokenCounts;
use crate::{Event, Finish, Guidance, Request, RequestId};

pub struct Task {
    pub id: RequestId,
    /// Its prompt has been moved to `tokens`.
    pub request: Request,
    /// The prompt, then what has been generated.
    pub tokens: Vec<u32>,
    /// Up to date with `tokens` once the task has started.
    counts: TokenCounts,
    prompt_length: usize,
    /// The length at which generation stops.
    limit: usize,
    /// How many of `tokens` the pages and the slot reflect.
    pub computed: usize,
    /// The positions of the prompt whose next token is still to be scored.
    unscored: Range<usize>,
    pub checkpoints: BTreeSet<usize>,
    pub started: bool,
    /// Whether the request's guidance has been used up.
    pub held: bool,
    /// These mean something only while the task runs.
    pub slot: usize,
    pub pages: Vec<u32>,
}

impl Task {
    pub fn new(id: RequestId, mut request: Request, context: usize) -> Self {
        let tokens = std::mem::take(&mut request.prompt);
        Self {
            id,
            counts: request.sampler.counts(),
            prompt_length: tokens.len(),
            limit: tokens.len().saturating_add(request.max_tokens).min(context),
            computed: 0,
            unscored: 0..if request.score_prompt { tokens.len() - 1 } else { 0 },
            checkpoints: BTreeSet::new(),
            started: false,
            held: false,
            slot: 0,
            pages: Vec::new(),
            tokens,
            request,
        }
    }

    pub fn start(&mut self) {
        self.started = true;
        self.counts.update(&self.tokens);
    }

    pub fn shares_client(&self, other: &Self) -> bool {
        self.id == other.id || self.request.client.is_some() && self.request.client == other.request.client
    }

    pub fn slots_of_client(&self, running: &[Self]) -> usize {
        running.iter().filter(|task| task.shares_client(self)).count()
    }

    pub fn shares_prompt(&self, other: &Self) -> bool {
        self.request.fork_group.is_some() && self.request.fork_group == other.request.fork_group
    }

    /// Where the answers to one prompt part. Each computes the last token itself, as it samples from that one's logits.
    pub fn fork_length(&self) -> usize {
        self.prompt_length - 1
    }

    /// Whether `other` would repeat this task's work if it started now.
    pub fn is_reading_prompt_for(&self, other: &Self) -> bool {
        self.shares_prompt(other) && self.checkpoints.contains(&self.fork_length())
    }

    pub fn remaining(&self) -> usize {
        self.tokens.len() - self.computed
    }

    pub fn is_decoding(&self) -> bool {
        self.remaining() == 1 && self.tokens.len() > self.prompt_length
    }

    pub fn has_just_read_prompt(&self) -> bool {
        self.computed == self.prompt_length
    }

    /// The tokens that may come from the cache: those whose logits are not needed.
    pub fn reusable(&self) -> &[u32] {
        let needed = self.wanted_positions(0..self.tokens.len()).next().unwrap_or(self.tokens.len() - 1);
        &self.tokens[..if self.request.reuse || self.started { needed } else { 0 }]
    }

    /// Those of `positions` at which a draw is needed.
    pub fn wanted_positions(&self, positions: Range<usize>) -> impl Iterator<Item = usize> {
        let last =
            Some(self.tokens.len() - 1).filter(|last| positions.contains(last) && self.tokens.len() < self.limit);
        (self.unscored.start.max(positions.start)..self.unscored.end.min(positions.end)).chain(last)
    }

    /// How many tokens can follow the first `done` within these allowances, stopping at a checkpoint.
    pub fn next_piece(&self, done: usize, tokens: usize, outputs: usize) -> usize {
        let stop = self.checkpoints.range(self.computed + 1..).next().copied().unwrap_or(self.tokens.len());
        let end = stop.min(done + tokens);
        self.wanted_positions(done..end).nth(outputs).unwrap_or(end) - done
    }

    pub fn outputs(&self, sequence: usize, count: usize) -> Vec<Output> {
        let outputs = self.wanted_positions(self.computed..self.computed + count).map(|position| {
            let (choice, logprobs) = match self.tokens.get(position + 1) {
                Some(&known) => (Choice::Forced(known), self.request.logprobs.or(Some(0))),
                None => {
                    let allowed = match &self.request.guidance {
                        Guidance::Free => None,
                        Guidance::Once(mask) => Some(mask.clone()),
                    };
                    (self.request.sampler.choice(&self.counts, &self.tokens, &[], allowed), self.request.logprobs)
                }
            };
            Output { sequence, offset: position - self.computed, choice, logprobs }
        });
        outputs.collect()
    }

    /// Takes in a step's results, and says whether the request is finished.
    pub fn advance(&mut self, count: usize, draws: Vec<Draw>, events: &mut Vec<(RequestId, Event)>) -> bool {
        self.computed += count;
        let read_all = self.remaining() == 0;
        let mut ended = false;
        for draw in draws {
            if self.unscored.next().is_some() {
                events.push((self.id, Event::PromptToken(draw)));
            } else {
                ended = self.request.endings.contains(&draw.token);
                self.tokens.push(draw.token);
                self.counts.update(&self.tokens);
                self.held = self.request.guidance != Guidance::Free || self.request.triggers.contains(&draw.token);
                events.push((self.id, Event::Token(draw)));
            }
        }
        let finished = ended || read_all && self.tokens.len() >= self.limit;
        if finished {
            events.push((self.id, Event::Finished(if ended { Finish::Ending } else { Finish::Length })));
        }
        finished
    }
}
