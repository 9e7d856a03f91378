//! From a plan to the engine: its cost is reserved, its images encoded, its grammar compiled, and its answers queued.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use axum::http::StatusCode;
use futures_util::stream::{self, StreamExt};
use pronghorn_chat::{AnswerReader, Grammar, Shape};
use pronghorn_runtime::Guidance;
use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::unbounded_channel;

use super::answer::Answer;
use super::{Pieces, Plan, Usage};
use crate::Service;
use crate::admission::Reservation;
use crate::engine::{Client, Guided, Order, Progress};
use crate::error::{ApiError, Result, require};
use crate::images;
use crate::log::RequestLog;
use crate::slots::{Claim, Sequence};

/// For an answer's channel, parser and task.
const BYTES_AN_ANSWER: usize = 3 << 10;
const BYTES_A_BIAS: usize = 32;
/// Each answer has its own parser's state, though all share the compiled grammar.
const GRAMMAR_SHARE_AN_ANSWER: usize = 16;
/// A grammar follows this much of an answer's start in a fraction of a second.
const CHEAP_START_BYTES: usize = 4096;

/// A plan that is within every limit, and holds its memory.
pub struct Admitted {
    plan: Plan,
    grammar: Option<Grammar>,
    arrived: Instant,
    /// For the images' files until they are encoded, and for their embeddings from then on.
    file_memory: Option<Reservation>,
    image_room: Option<Arc<OwnedSemaphorePermit>>,
}

/// A number that no other client or group of answers has.
fn new_number() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

fn take_places(service: &Service, answers: usize) -> Result<OwnedSemaphorePermit> {
    service.places.clone().try_acquire_many_owned(answers as u32).map_err(|_| {
        let message = format!("the queue is full, with {} answers waiting; try again shortly", service.offer.queue);
        ApiError::new(StatusCode::TOO_MANY_REQUESTS, "unavailable_error", message)
    })
}

impl Plan {
    /// For when the dialect has said all that it has to.
    pub fn admit(mut self, service: &Service, reservation: &mut Reservation) -> Result<Admitted> {
        let room = service.limits.slots + service.offer.queue;
        let answers = self.answers();
        let fix = "send fewer, or raise --max-queue";
        require(
            answers <= room,
            format_args!("the request has {answers} answers or inputs, but the slots and the queue hold {room}; {fix}"),
        )?;
        let uses_default = self.shape.is_free() && self.optional_calls.is_none();
        let shape: Shape = if uses_default { service.offer.shape.clone() } else { std::mem::take(&mut self.shape) };
        let pattern = &self.pattern;
        let can_end = pattern.endings.iter().any(|token| pattern.sampler.bias.get(token) != Some(&f32::NEG_INFINITY));
        require(can_end || shape.is_free(), "ignore_eos: an answer that is held to a schema must be able to end")?;
        let grammar = Grammar::new(&shape)?;
        // The parser of calls does not see the prompt, and a grammar in GBNF describes only the new text.
        if shape.schema.is_none() || shape.calls.is_some() {
            self.answer_start = String::new();
        }

        let grammar_bytes = grammar.as_ref().map_or(0, Grammar::memory_bytes);
        let each_answer = BYTES_AN_ANSWER
            + pattern.sampler.bias.len() * BYTES_A_BIAS
            + self.stops.iter().map(String::len).sum::<usize>()
            + grammar_bytes / GRAMMAR_SHARE_AN_ANSWER;
        let copies = self.choices * if service.offer.slot_folder.is_some() { 2 } else { 1 };
        let tokens = copies * self.prompts.iter().map(|prompt| prompt.0.len()).sum::<usize>();
        let bytes = self.kept_bytes + grammar_bytes + answers * each_answer + tokens * size_of::<u32>();
        let file_bytes: usize = self.images.iter().map(|placed| placed.image.file.bytes().len()).sum();
        let too_many = || ApiError::invalid("n: so many answers to this schema would hold too much memory");
        reservation
            .resize(bytes + file_bytes)
            .map_err(|error| if error.is_too_large() && grammar.is_some() { too_many() } else { error })?;
        let file_memory = Some(reservation.split_off(file_bytes));
        Ok(Admitted { plan: self, grammar, arrived: Instant::now(), file_memory, image_room: None })
    }
}

impl Admitted {
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    pub async fn start(mut self, service: Arc<Service>, log: RequestLog) -> Result<Pieces> {
        if !self.plan.images.is_empty() {
            // A request that waits for the encoder counts towards the queue, and a full queue spares it the work.
            let _places = take_places(&service, self.plan.answers())?;
            let _file_memory = self.file_memory.take();
            let (images, room) = images::encode(&service, std::mem::take(&mut self.plan.images), &log).await?;
            self.plan.pattern.images = images;
            self.image_room = Some(room.into());
        }
        match &self.grammar {
            None if self.plan.answers() == 1 => self.queue(&service, log),
            grammar => {
                let lanes = &service.clone().lanes;
                let has_long_start = self.plan.answer_start.len() > CHEAP_START_BYTES;
                let lane = lanes.for_grammar(has_long_start || grammar.as_ref().is_some_and(Grammar::is_costly));
                lane.run(move || self.queue(&service, log)).await
            }
        }
    }

    fn queue(self, service: &Arc<Service>, log: RequestLog) -> Result<Pieces> {
        let Self { mut plan, grammar, arrived, image_room, .. } = self;
        let answers = plan.answers();
        let mut guide = match plan.optional_calls.take() {
            Some((tools, form)) => Some(service.guides.for_calls(plan.place, plan.thinking_budget, tools, form)),
            None => service.guides.for_grammar(plan.place, plan.thinking_budget, grammar)?,
        };
        if let Some(guide) = &mut guide {
            guide.resume(plan.answer_start.trim_start());
        }
        let mut guide = guide.map(|guide| Guided { guide, vocabulary: service.vocabulary, log });
        plan.pattern.guidance = guide.as_mut().map_or(Ok(Guidance::Free), |guide| guide.next(None))?;
        plan.pattern.triggers = guide.as_ref().map_or(Vec::new(), |guided| guided.guide.triggers().into());
        plan.pattern.client = Some(new_number());

        let mut places = take_places(service, answers)?;
        let mut streams = Vec::new();
        for (prompt, checkpoints) in plan.prompts {
            let fork_group = (plan.choices > 1).then(new_number);
            for choice in 0..plan.choices {
                let mut request = plan.pattern.clone();
                request.prompt = prompt.clone();
                request.checkpoints = if request.reuse { checkpoints.clone() } else { Vec::new() };
                request.sampler.seed = request.sampler.seed.wrapping_add(choice as u64);
                request.fork_group = fork_group;

                let (sender, updates) = unbounded_channel();
                let answer = Answer {
                    service: service.clone(),
                    index: streams.len(),
                    updates,
                    reader: AnswerReader::new(plan.parser.clone(), plan.stops.clone()),
                    usage: Usage { prompt: prompt.len(), ..Usage::default() },
                    max_tokens: request.max_tokens.min(service.limits.context - prompt.len()),
                    pooling: request.pooling,
                    last_update: None,
                };
                let mut claim = Claim {
                    wanted: plan.slot.filter(|_| answers == 1),
                    prompt_tokens: prompt.len(),
                    has_images: image_room.is_some(),
                    ..Claim::default()
                };
                if service.offer.slot_folder.is_some() {
                    claim.sequence = Sequence { tokens: prompt.clone(), checkpoints: checkpoints.clone() };
                }
                let client = Client {
                    updates: sender,
                    guide: guide.clone().map(Box::new),
                    progress: plan.tells_progress.then_some(Progress { total: prompt.len(), told: None }),
                    claim,
                    slot: None,
                    arrived,
                    last_token: None,
                    _image_room: image_room.clone(),
                    _place: places.split(1).ok_or_else(|| ApiError::internal("an answer has no place"))?,
                };
                service.orders.send(Order::Start(request.into(), client.into())).ok();
                streams.push(answer.pieces().boxed());
            }
        }
        // The engine may be in a long step when a signal comes, so the answers do not wait to hear from it.
        let pieces = stream::select_all(streams).take_until(service.shutdown.clone().begun());
        Ok(pieces.chain(stream::iter([Err(ApiError::shutting_down())])).boxed())
    }
}
