//! One request's progress.

use std::collections::BTreeSet;
use std::ops::Range;

use pronghorn_model::{Choice, Draw, Input, Output, Proposal};

use super::Alignment;
use super::block_drafts::{BlockDraft, UNSEEN};
use crate::counts::TokenCounts;
use crate::draft::{Acceptance, Outcome};
use crate::prefix::{Prefix, common_length};
use crate::{DraftCounts, Drafter, Event, Finish, Guess, Guidance, Request, RequestId, SyntheticRates};

pub struct Task {
    pub id: RequestId,
    /// Its prompt has been moved to `tokens`.
    pub request: Request,
    /// The prompt, then what has been generated.
    pub tokens: Vec<u32>,
    /// Up to date with `tokens` once the task has started.
    counts: TokenCounts,
    prompt_length: usize,
    /// None unless the backend is deterministic.
    pub alignment: Option<Alignment>,
    /// The length at which generation stops.
    limit: usize,
    /// How many of `tokens` the pages and the slot reflect.
    pub computed: usize,
    /// The positions of the prompt whose next token is still to be scored, or whose hidden state is still wanted.
    unscored: Range<usize>,
    pub checkpoints: BTreeSet<usize>,
    /// The leader that it has waited for, and the length that they share.
    pub follows: Option<(RequestId, usize)>,
    /// The furthest checkpoint that a follower waits for.
    pub followed_to: usize,
    pub started: bool,
    /// Whether the request's guidance has been used up.
    pub held: bool,
    /// These mean something only while the task runs.
    pub slot: usize,
    pub pages: Vec<u32>,
    drafter: Option<Box<dyn Drafter>>,
    pub block_draft: BlockDraft,
    pub acceptance: Acceptance,
}

/// The guesses that a step verifies for a task.
#[derive(Default)]
pub struct Draft {
    pub tokens: Vec<u32>,
    /// How many are accepted whatever is sampled, under synthetic acceptance.
    forced: Option<usize>,
}

/// What a step did for a task.
pub struct Progress {
    pub finished: bool,
    pub drafts: DraftCounts,
}

impl Task {
    pub fn new(
        id: RequestId,
        mut request: Request,
        context: usize,
        alignment: Option<Alignment>,
        drafter: Option<Box<dyn Drafter>>,
    ) -> Self {
        let tokens = std::mem::take(&mut request.prompt);
        Self {
            id,
            counts: request.sampler.counts(),
            prompt_length: tokens.len(),
            alignment,
            limit: tokens.len().saturating_add(request.max_tokens).min(context),
            computed: 0,
            unscored: match request.pooling {
                Some(pooling) => pooling.positions(tokens.len()),
                None => 0..if request.score_prompt { tokens.len() - 1 } else { 0 },
            },
            checkpoints: BTreeSet::new(),
            follows: None,
            followed_to: 0,
            started: false,
            held: false,
            slot: 0,
            pages: Vec::new(),
            tokens,
            request,
            drafter,
            block_draft: BlockDraft::default(),
            acceptance: Acceptance::default(),
        }
    }

    pub fn start(&mut self, acceptance: Acceptance) {
        self.acceptance = acceptance;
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
        self.shareable(self.prompt_length - 1)
    }

    /// The last point, at or before `length`, at which other requests could take up the task's state.
    pub fn shareable(&self, length: usize) -> usize {
        self.alignment.map_or(length, |alignment| alignment.shareable(length))
    }

    /// The first `length` tokens, as the cache knows them.
    pub fn prefix(&self, length: usize) -> Prefix {
        let mut prefix = Prefix::new(&self.tokens[..length], &self.request.images);
        self.alignment.inspect(|alignment| alignment.tag(&mut prefix));
        prefix
    }

    /// Whether `other` would repeat this task's work if it started now.
    pub fn is_reading_prompt_for(&self, other: &Self) -> bool {
        let leads =
            other.follows.is_some_and(|(leader, length)| leader == self.id && self.checkpoints.contains(&length));
        leads || self.shares_prompt(other) && self.checkpoints.contains(&self.fork_length())
    }

    /// How many tokens could come from the cache if it had all of `other`'s.
    pub fn reusable_from(&self, other: &Self) -> usize {
        let same_ids = common_length(&self.tokens[..self.reusable()], &other.tokens);
        // Equal placeholders may stand for different images.
        self.prefix(same_ids).common_length(&other.prefix(same_ids))
    }

    /// The tokens that it must compute before it, or a follower, can go on to something else.
    pub fn awaited_tokens(&self) -> usize {
        if self.followed_to > self.computed { self.followed_to - self.computed } else { self.remaining() }
    }

    pub fn is_reading_prompt(&self) -> bool {
        self.computed < self.prompt_length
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

    /// How many tokens may come from the cache: those whose logits are not needed.
    pub fn reusable(&self) -> usize {
        let needed = self.wanted_positions(0..self.tokens.len()).next().unwrap_or(self.tokens.len() - 1);
        if self.request.reuse || self.started { needed } else { 0 }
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
        let end = self.wanted_positions(done..end).nth(outputs).unwrap_or(end);
        self.alignment.map_or(end, |alignment| alignment.piece_end(self.computed, end)).saturating_sub(done)
    }

    /// The mask of a guided task is known for one token only, so it gets no drafts.
    fn may_draft(&self) -> bool {
        self.request.guidance == Guidance::Free && self.checkpoints.is_empty()
    }

    /// Whether a draft made in the next step could be verified in the one after it. The block goes on from the
    /// backend's own sample, which a filter on the host replaces.
    pub fn wants_block_draft(&self) -> bool {
        self.may_draft() && !self.request.sampler.filters.are_on() && self.tokens.len() + 2 < self.limit
    }

    /// The draft block's guesses or a lookup's, whichever promise more tokens.
    pub fn guess(&mut self, most: usize, most_looked_up: usize) -> Vec<Guess> {
        // The token after the last guess is sampled too.
        let most = if self.may_draft() { most.min(self.limit.saturating_sub(self.tokens.len() + 1)) } else { 0 };
        let from_block = self.block_draft.tokens.iter().zip(self.acceptance.chances()).take(most);
        let from_block: Vec<_> = from_block.map(|(&token, chance)| Guess { token, chance }).collect();
        let most_looked_up = most_looked_up.min(most);
        let Some(drafter) = self.drafter.as_mut().filter(|_| most_looked_up > 0) else { return from_block };
        let mut looked_up = drafter.guess(&self.tokens, most_looked_up);
        looked_up.truncate(most_looked_up);
        let promise = |guesses: &[Guess]| guesses.iter().map(|guess| guess.chance).sum::<f32>();
        if promise(&looked_up) > promise(&from_block) { looked_up } else { from_block }
    }

    /// The block's sampler has the request's biases, so it never guesses an ending that they forbid.
    pub fn can_guess_ending(&self) -> bool {
        let is_forbidden = |token| self.request.sampler.bias.get(token) == Some(&f32::NEG_INFINITY);
        !self.request.endings.iter().all(is_forbidden)
    }

    /// For a piece of these tokens: some of the task's own, and then perhaps a draft.
    pub fn input<'a>(&self, tokens: &'a [u32]) -> Input<'a> {
        match (tokens, self.block_draft.proposal) {
            (&[token, UNSEEN, ..], Some(proposal)) => Input::Drafted { token, proposal, guesses: tokens.len() - 1 },
            _ => Input::Tokens(tokens),
        }
    }

    /// For a piece whose first output is `output`.
    pub fn proposal(&self, output: usize, draft: &Draft, depth: usize) -> Proposal {
        let positions = (self.tokens.len() + 1..).take(draft.tokens.len() + depth);
        let mut proposal =
            Proposal::new(output, positions.map(|position| self.request.sampler.seed_at(position)).collect());
        proposal.accepted = draft.forced;
        proposal
    }

    /// Under synthetic acceptance, decides how much of a draft passes. A guess never ends the text.
    pub fn draft(&self, tokens: Vec<u32>, rates: Option<SyntheticRates>) -> Draft {
        let harmless = tokens.iter().take_while(|token| !self.request.endings.contains(token)).count();
        let forced = rates.map(|rates| rates.accepted(!self.request.sampler.seed_at(self.tokens.len()), harmless));
        Draft { tokens, forced }
    }

    /// Whether the token after the next is wanted, and can be sampled before the host knows the next.
    pub fn can_run_ahead(&self) -> bool {
        self.tokens.len() + 1 < self.limit
            && self.request.guidance == Guidance::Free
            && !self.request.sampler.reads_history()
            && !self.request.sampler.filters.are_on()
            && self.checkpoints.is_empty()
    }

    /// For a piece of `count` of the task's tokens and then `draft`.
    pub fn outputs(&self, piece: usize, count: usize, draft: &[u32]) -> Vec<Output> {
        let mut outputs = Vec::new();
        for position in self.wanted_positions(self.computed..self.computed + count) {
            let offset = position - self.computed;
            match self.tokens.get(position + 1) {
                // Only an output has its hidden state kept. Its sample is unused.
                _ if self.request.pooling.is_some() => outputs.push(Output::greedy(piece, offset)),
                Some(&known) => {
                    let logprobs = self.request.logprobs.or(Some(0));
                    outputs.push(Output { sequence: piece, offset, choice: Choice::Forced(known), logprobs });
                }
                None => outputs.extend((0..=draft.len()).map(|kept| self.sample(piece, offset + kept, &draft[..kept]))),
            }
        }
        outputs
    }

    /// For a piece of the next token, whatever it is. Only its position matters, as no sampler reads it.
    pub fn output_ahead(&self, piece: usize) -> Output {
        self.sample(piece, 0, &[0])
    }

    /// Samples the token that follows the task's tokens and then `draft`.
    fn sample(&self, piece: usize, offset: usize, draft: &[u32]) -> Output {
        let allowed = match &self.request.guidance {
            Guidance::Free => None,
            Guidance::Once(mask) => Some(mask.clone()),
        };
        let choice = self.request.sampler.choice(&self.counts, &self.tokens, draft, allowed);
        Output { sequence: piece, offset, choice, logprobs: self.request.logprobs }
    }

    /// Takes in the samples of a piece of `count` tokens and `draft`. A sample counts only if the draft was right up to it.
    pub fn advance(
        &mut self,
        count: usize,
        draft: &Draft,
        samples: Vec<Draw>,
        events: &mut Vec<(RequestId, Event)>,
    ) -> Progress {
        self.computed += count;
        let read_all = self.remaining() == 0;
        let mut drafts = DraftCounts { drafted: draft.tokens.len(), accepted: 0 };
        let mut ended = false;
        let known = self.tokens.len();
        for mut sample in samples {
            if self.unscored.next().is_some() {
                events.extend(self.request.score_prompt.then_some((self.id, Event::PromptToken(sample))));
                continue;
            }
            let guess = match draft.tokens.get(drafts.accepted) {
                Some(&UNSEEN) => self.block_draft.tokens.get(drafts.accepted).copied(),
                seen => seen.copied(),
            };
            let is_right = draft.forced.map_or(guess == Some(sample.token), |forced| drafts.accepted < forced);
            let token = guess.filter(|_| is_right).unwrap_or(sample.token);
            sample.token = token;
            ended = self.request.endings.contains(&token);
            self.held = self.request.guidance != Guidance::Free || self.request.triggers.contains(&token);
            self.tokens.push(token);
            events.push((self.id, Event::Token(sample)));
            if ended || self.held || !is_right {
                break;
            }
            drafts.accepted += 1;
        }
        self.computed += drafts.accepted;
        let outcome = self.judge_block_draft(known, draft);
        self.acceptance.observe(outcome);
        self.block_draft = BlockDraft::default();
        self.counts.update(&self.tokens);
        let finished = ended || read_all && self.tokens.len() >= self.limit;
        if finished {
            events.push((self.id, Event::Finished(if ended { Finish::Ending } else { Finish::Length })));
        }
        Progress { finished, drafts }
    }

    /// The tokens from `known` on are new. They judge the block's guesses whether or not those were verified.
    fn judge_block_draft(&self, known: usize, verified: &Draft) -> Outcome {
        let new = &self.tokens[known..];
        match verified.forced {
            Some(right) => Outcome { right, then_wrong: right < verified.tokens.len() },
            None => {
                let guesses = &self.block_draft.tokens;
                let right = guesses.iter().zip(new).take_while(|(guess, token)| guess == token).count();
                Outcome { right, then_wrong: right < guesses.len().min(new.len()) }
            }
        }
    }
}
