//! A pretend model whose every token is a hash of all that its pages and slot hold, so that a page
//! or a snapshot that is shared wrongly changes the answer.

#![allow(dead_code)] // Each test program uses a part.

use std::collections::{BTreeSet, HashMap};

use pronghorn_gguf::Random;
use pronghorn_model::{
    Abilities, Backend, BackendError, Batch, Choice, Drafts, Draw, ExpertCounts, Images, Input, KernelTime, Limits,
    PAGE_TOKENS, Piece, Snapshot, Step, Ticket,
};
use pronghorn_runtime::{
    DraftCounts, Drafter, Drafting, Event, Guess, Request, RequestId, Sampler, Scheduler, Settings,
};

pub const VOCABULARY: usize = 1000;

fn absorb(hash: u64, token: u32) -> u64 {
    Random::new(hash ^ u64::from(token)).bits()
}

/// What the pretend model reads: each token, mixed with its embedding if it is an image's, and with how far images
/// have shifted its position.
fn as_read(token: u32, at: usize, images: &Images) -> u32 {
    let shift = (at - images.position(at)[2]) as u32;
    token ^ shift << 10 ^ images.embedding(at).map_or(0, |embedding| embedding[0].to_bits())
}

pub fn answer(prompt: &[u32], count: usize) -> Vec<u32> {
    answer_with_images(prompt, Images::NONE, count)
}

pub fn answer_with_images(prompt: &[u32], images: &Images, count: usize) -> Vec<u32> {
    let mut hash = (0..).zip(prompt).map(|(at, &token)| as_read(token, at, images)).fold(0, absorb);
    let tokens = (prompt.len()..).map(|at| {
        let token = (hash % VOCABULARY as u64) as u32;
        hash = absorb(hash, as_read(token, at, images));
        token
    });
    tokens.take(count).collect()
}

pub struct Pretend {
    pub limits: Limits,
    abilities: Abilities,
    recurrent: bool,
    cells: Vec<u32>,
    /// For each slot, its state after its final tokens and then after each provisional one.
    slots: Vec<Vec<u64>>,
    /// Of the last step.
    sampled: Vec<u32>,
    drafts: Drafts,
    /// Of the last step collected.
    collected_drafts: Drafts,
    /// The guesses that the scheduler had not seen when it submitted them.
    pub unseen_guesses: usize,
    /// The pieces whose token the scheduler had not seen.
    pub pieces_ahead: usize,
    /// Each sample's position and seed.
    pub seeds: BTreeSet<(usize, u64)>,
    pub expert_counts: Option<ExpertCounts>,
}

impl Pretend {
    pub fn new(slots: usize, pages: usize, batch_tokens: usize, recurrent: bool) -> Self {
        Self {
            limits: Limits { slots, pages, batch_tokens, batch_outputs: slots, context: pages * PAGE_TOKENS },
            abilities: Abilities::default(),
            recurrent,
            cells: vec![0; pages * PAGE_TOKENS],
            slots: vec![vec![0]; slots],
            sampled: Vec::new(),
            drafts: Drafts::default(),
            collected_drafts: Drafts::default(),
            unseen_guesses: 0,
            pieces_ahead: 0,
            seeds: BTreeSet::new(),
            expert_counts: None,
        }
    }

    pub fn with_abilities(mut self, draft_tokens: usize, overlap: bool) -> Self {
        self.abilities.draft_tokens = draft_tokens;
        self.abilities.overlap = overlap;
        self.abilities.overlap_drafts = overlap;
        self.limits.batch_outputs += 2 * draft_tokens;
        self
    }

    /// Its tokens then also depend on the kind of piece that they are in, and on their chunk.
    pub fn with_alignment(mut self, alignment: usize) -> Self {
        self.abilities.prompt_alignment = alignment;
        self.limits.batch_outputs = self.limits.batch_outputs.max(alignment);
        self
    }

    /// What rounding does to a token on a deterministic backend, unless the step breaks its rules.
    fn rounding(&self, step: &Step, piece: &Piece, at: usize) -> u32 {
        let chunk = self.abilities.prompt_alignment;
        if chunk == 0 {
            return 0;
        }
        assert!(step.pieces.iter().all(|other| other.is_decode() == piece.is_decode()));
        let chunk_start = at - (at - piece.position) % chunk;
        if piece.is_decode() { 0 } else { ((chunk_start + piece.end().min(chunk_start + chunk)) as u32) << 12 }
    }

    pub fn with_images(mut self) -> Self {
        self.abilities.image_width = 1;
        self
    }

    /// Its draft block errs at a depth that depends on the text, or else is right.
    pub fn with_draft_block(mut self, depth: usize) -> Self {
        self.abilities.draft_depth = depth;
        self.abilities.proposals = self.limits.slots - 1;
        self
    }

    pub fn scheduler(&mut self, snapshots: usize) -> Scheduler<'_> {
        let settings = Settings::new(VOCABULARY, self.recurrent, 8 * snapshots);
        Scheduler::new(self, settings)
    }

    /// Verifies whole every draft of up to 9 tokens from a drafter that is right for `right(position)` of them.
    pub fn drafting_scheduler(&mut self, snapshots: usize, right: fn(usize) -> Option<usize>) -> Scheduler<'_> {
        let mut drafting = Drafting::new(self.abilities.draft_depth, 9);
        drafting.adaptive = false;
        let mut settings = Settings::new(VOCABULARY, self.recurrent, 8 * snapshots);
        settings.drafting = Some(drafting);
        settings.usual_batch_tokens = self.limits.batch_tokens * 2 / 3;
        let mut scheduler = Scheduler::new(self, settings);
        scheduler.set_drafter(move || Box::new(Seer(right)));
        scheduler
    }

    fn state(&self, slot: usize) -> u64 {
        *self.slots[slot].last().unwrap()
    }
}

/// Knows the pretend model's answers, and errs after as many guesses as it is told to. For `None` it makes no guess.
struct Seer(fn(usize) -> Option<usize>);

impl Drafter for Seer {
    fn guess(&mut self, tokens: &[u32], most: usize) -> Vec<Guess> {
        let Some(right) = self.0(tokens.len()) else { return Vec::new() };
        let guess = |(depth, token): (usize, u32)| Guess { token: token ^ u32::from(depth == right), chance: 1.0 };
        answer(tokens, most).into_iter().enumerate().map(guess).collect()
    }
}

impl Backend for Pretend {
    fn expert_counts(&self) -> Option<ExpertCounts> {
        self.expert_counts
    }

    fn limits(&self) -> Limits {
        self.limits
    }

    fn abilities(&self) -> Abilities {
        self.abilities
    }

    fn step(&mut self, _: &Batch) -> Result<Vec<Draw>, BackendError> {
        unreachable!("the scheduler submits its steps")
    }

    fn submit(&mut self, step: &Step) -> Result<Ticket, BackendError> {
        step.check(&self.limits, VOCABULARY, self.abilities)?;
        let cell = |pages: &[u32], at: usize| pages[at / PAGE_TOKENS] as usize * PAGE_TOKENS + at % PAGE_TOKENS;
        let mut hashes = Vec::new();
        let drafts = std::mem::take(&mut self.drafts).tokens;
        let input = |piece: &Piece| match piece.input {
            Input::Tokens(tokens) => tokens.to_vec(),
            Input::Sampled(output) => vec![self.sampled[output]],
            Input::Drafted { token, proposal, guesses } => {
                self.unseen_guesses += guesses;
                [&[token], &drafts[proposal][..guesses]].concat()
            }
            _ => unreachable!(),
        };
        let inputs: Vec<_> = step.pieces.iter().map(input).collect();
        for (piece, tokens) in step.pieces.iter().zip(&inputs) {
            self.pieces_ahead += usize::from(matches!(piece.input, Input::Sampled(_)));
            let mut hash = (0..piece.position).map(|at| self.cells[cell(piece.pages, at)]).fold(0, absorb);
            assert!(!self.recurrent || piece.position == 0 || self.state(piece.slot) == hash, "wrong state");
            let mut states = vec![hash];
            for (at, &token) in (piece.position..).zip(tokens) {
                let token = as_read(token, at, piece.images) ^ self.rounding(step, piece, at);
                self.cells[cell(piece.pages, at)] = token;
                hash = absorb(hash, token);
                states.push(hash);
            }
            hashes.extend_from_slice(&states[1..]);
            self.slots[piece.slot] = states.split_off(tokens.len() - piece.provisional);
        }
        self.sampled.clear();
        for (output, row) in step.outputs.iter().zip(step.output_rows()) {
            self.sampled.push(match &output.choice {
                Choice::Forced(token) => *token,
                Choice::Sample { allowed: Some(mask), .. } if mask.words()[0] == 1 => 0,
                Choice::Sample { seed, .. } => {
                    self.seeds.insert((step.pieces[output.sequence].position + output.offset, *seed));
                    (hashes[row] % VOCABULARY as u64) as u32
                }
            });
        }
        for proposal in &step.proposals {
            let piece = &step.pieces[step.outputs[proposal.output].sequence];
            let tokens = &inputs[step.outputs[proposal.output].sequence];
            let right = tokens[1..].iter().zip(&self.sampled[proposal.output..]).take_while(|(a, b)| a == b).count();
            let accepted = proposal.accepted.unwrap_or(right);
            let mut hash = hashes[step.output_rows()[proposal.output + accepted]];
            let wrong = (hash >> 32) as usize % (step.draft_depth + 1);
            let mut draft = Vec::new();
            for depth in 0..step.draft_depth {
                let position = piece.position + accepted + 1 + depth;
                // The block writes its own rows, which no other sequence may be using.
                self.cells[cell(piece.pages, position)] = u32::MAX;
                self.seeds.insert((position, proposal.seeds[accepted + depth]));
                hash = absorb(hash, (hash % VOCABULARY as u64) as u32);
                draft.push((hash % VOCABULARY as u64) as u32 ^ u32::from(depth == wrong));
            }
            self.drafts.tokens.push(draft);
        }
        Ok(Ticket::ready(self.sampled.iter().map(|&token| Draw { token, ..Draw::default() }).collect()))
    }

    fn collect(&mut self, ticket: Ticket) -> Result<Vec<Draw>, BackendError> {
        self.collected_drafts = self.drafts.clone();
        Ok(ticket.redeem().unwrap())
    }

    fn take_drafts(&mut self) -> Result<Drafts, BackendError> {
        Ok(std::mem::take(&mut self.collected_drafts))
    }

    fn take_back(&mut self, slot: usize, tokens: usize) -> Result<(), BackendError> {
        let provisional = self.slots[slot].len() - 1;
        BackendError::check_take_back(slot, tokens, provisional)?;
        self.slots[slot].truncate(1 + provisional - tokens);
        Ok(())
    }

    fn logits(&mut self, _: usize) -> Result<Vec<f32>, BackendError> {
        unreachable!("the scheduler does not read logits")
    }

    fn snapshot(&mut self, slot: usize) -> Result<Snapshot, BackendError> {
        self.slots[slot] = vec![self.state(slot)];
        Ok(Snapshot::new(self.state(slot)))
    }

    fn restore(&mut self, slot: usize, snapshot: &Snapshot) -> Result<(), BackendError> {
        self.slots[slot] = vec![*snapshot.contents(|_| true)?];
        Ok(())
    }

    fn snapshot_bytes(&self) -> usize {
        8
    }

    fn copy_page(&mut self, from: u32, to: u32) -> Result<(), BackendError> {
        let start = from as usize * PAGE_TOKENS;
        self.cells.copy_within(start..start + PAGE_TOKENS, to as usize * PAGE_TOKENS);
        Ok(())
    }

    fn start_profile(&mut self) {}

    fn finish_profile(&mut self) -> Vec<KernelTime> {
        Vec::new()
    }
}

pub fn text(length: usize, seed: u64) -> Vec<u32> {
    answer(&[seed as u32], length)
}

pub fn request(prompt: Vec<u32>, max_tokens: usize) -> Request {
    Request::new(prompt, max_tokens, Sampler::default())
}

#[derive(Default)]
pub struct Seen {
    pub cached: usize,
    pub scored: Vec<u32>,
    pub tokens: Vec<u32>,
    /// The step at which each token came.
    pub steps: Vec<usize>,
    pub finished: bool,
}

#[derive(Default)]
pub struct Log {
    pub requests: HashMap<RequestId, Seen>,
    pub steps: usize,
    pub pauses: usize,
    pub prompt_tokens: usize,
    pub lookup_tokens: usize,
    pub drafts: DraftCounts,
}

impl Log {
    pub fn step(&mut self, scheduler: &mut Scheduler) {
        let report = scheduler.step().unwrap();
        assert!(report.sequences > 0 || scheduler.is_idle(), "a step did nothing though there was work");
        self.steps += 1;
        self.pauses += report.pauses;
        self.prompt_tokens += report.prompt_tokens;
        self.lookup_tokens += report.lookup_tokens;
        report.drafts.iter().for_each(|&(_, counts)| self.drafts += counts);
        for (id, event) in report.events {
            let seen = self.requests.entry(id).or_default();
            assert!(!seen.finished);
            match event {
                Event::Started { cached } => seen.cached = cached,
                Event::PromptToken(draw) => seen.scored.push(draw.token),
                Event::Token(draw) => {
                    seen.tokens.push(draw.token);
                    seen.steps.push(self.steps);
                }
                Event::Finished(_) => seen.finished = true,
            }
        }
    }

    pub fn drain(&mut self, scheduler: &mut Scheduler) {
        while !scheduler.is_idle() {
            self.step(scheduler);
        }
    }
}
