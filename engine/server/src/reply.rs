//! Sends a plan's pieces in a dialect, whole or as server-sent events.

use std::convert::Infallible;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::SystemTime;

use axum::extract::State;
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::stream::{self, StreamExt};
use serde_json::{Value, json};

use crate::admission::{Posted, Reservation};
use crate::error::{ApiError, Result, Style, require};
use crate::fields::Fields;
use crate::generation::{Admitted, Piece, Pieces, Plan, Usage};
use crate::log::RequestLog;
use crate::{Service, Shared};

/// An unstreamed reply is built whole, and each log-probability takes about a kilobyte meanwhile.
const MAX_LOGPROBS: usize = 1 << 18;
/// Of the reply's text.
const BYTES_A_LOGPROB: usize = 100;
/// Clients of llama-server expect a `b` first.
const FINGERPRINT: &str = concat!("b0-pronghorn-", env!("CARGO_PKG_VERSION"));

pub trait Dialect: Send + Sized + 'static {
    /// Whether a stream ends with `data: [DONE]`.
    const SAYS_DONE: bool = true;

    fn read(service: &Arc<Service>, fields: &Fields) -> Result<(Self, Plan)>;
    fn whole(&mut self, answers: Vec<Piece>, usage: &Usage) -> Value;
    /// The events for one piece. The last piece of all comes with the request's usage.
    fn events(&mut self, piece: Piece, usage: Option<&Usage>) -> Vec<Value>;

    /// The event that ends a stream which cannot go on.
    fn failure(&mut self, error: &ApiError) -> Value {
        error.body(Style::Plain)
    }
}

/// A request from when the engine has it. It adds up the answers, for the reply and for the log.
struct Running {
    pieces: Pieces,
    /// Of each answer so far.
    usages: Vec<Usage>,
    unfinished: usize,
    choices: usize,
    log: RequestLog,
}

impl Running {
    async fn start(admitted: Admitted, service: &Arc<Service>, log: RequestLog) -> Result<Self> {
        let (unfinished, choices) = (admitted.plan().answers(), admitted.plan().choices);
        let pieces = admitted.start(service.clone(), log.clone()).await?;
        Ok(Self { pieces, usages: vec![Usage::default(); unfinished], unfinished, choices, log })
    }

    /// The whole answers. Each piece must pass `check` on the way.
    async fn finish(&mut self, mut check: impl FnMut(&Piece) -> Result<()>) -> Result<Vec<Piece>> {
        let mut answers: Vec<_> = (0..self.unfinished).map(|_| Piece::default()).collect();
        while self.unfinished > 0 {
            let piece = self.next().await?;
            check(&piece)?;
            answers[piece.index].append(piece);
        }
        Ok(answers)
    }

    async fn next(&mut self) -> Result<Piece> {
        let piece = self.pieces.next().await.ok_or_else(ApiError::shutting_down)??;
        self.usages[piece.index] = piece.usage;
        self.unfinished -= usize::from(piece.end.is_some());
        Ok(piece)
    }

    fn usage(&self) -> Usage {
        let mut total = Usage::default();
        for (index, usage) in self.usages.iter().enumerate() {
            total.add(usage, index.is_multiple_of(self.choices));
        }
        total
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.log.set_usage(self.usage(), self.unfinished > 0);
    }
}

pub async fn answer<D: Dialect>(shared: State<Arc<Shared>>, posted: Posted) -> Result<Response> {
    let (service, log) = (posted.service.clone(), posted.log.clone());
    if service.offer.reranker.is_some() {
        return Err(ApiError::unsupported("the model is a reranker, and writes no text"));
    }
    let read = posted.read(|service, fields, mut reservation| {
        let (dialect, plan) = D::read(service, &fields)?;
        if !plan.stream {
            check_logprobs(plan.prompt_logprobs())?;
        }
        Ok((dialect, plan.admit(service, &mut reservation)?, reservation))
    });
    let (dialect, admitted, reservation) = read.await?;
    let plan = admitted.plan();
    let (streamed, has_logprobs) = (plan.stream, plan.pattern.logprobs.is_some());
    let running = Running::start(admitted, &service, log).await?;
    if !streamed {
        return whole(&service, dialect, running, has_logprobs, reservation).await;
    }
    let events = Sse::new(events(dialect, running, reservation).map(Ok::<_, Infallible>));
    Ok(match shared.http.ping_interval {
        Some(interval) => events.keep_alive(KeepAlive::new().interval(interval)).into_response(),
        None => events.into_response(),
    })
}

fn check_logprobs(count: usize) -> Result<()> {
    require(count <= MAX_LOGPROBS, format_args!("logprobs: an unstreamed reply holds at most {MAX_LOGPROBS}"))
}

async fn whole<D: Dialect>(
    service: &Service,
    mut dialect: D,
    mut running: Running,
    has_logprobs: bool,
    reservation: Reservation,
) -> Result<Response> {
    let mut logprobs = 0;
    let count = |piece: &Piece| {
        if has_logprobs {
            logprobs += piece.scored.iter().chain(&piece.draws).map(|draw| 1 + draw.top.len()).sum::<usize>();
        }
        check_logprobs(logprobs)
    };
    let answers = running.finish(count).await?;
    let usage = running.usage();
    let lane = service.lanes.for_json(logprobs * BYTES_A_LOGPROB + usage.generated);
    lane.run(move || Ok(reservation.into_json(&dialect.whole(answers, &usage)))).await
}

/// For a route whose reply is made from its prompts' embeddings. `read` says in what form that is to be written.
pub async fn embed<Form: Send + 'static>(
    posted: Posted,
    read: fn(&Service, &Fields) -> Result<(Form, Plan)>,
    write: impl FnOnce(&Service, Form, Vec<Piece>, &Usage) -> serde_json::Result<Vec<u8>> + Send + 'static,
) -> Result<Response> {
    let (service, log) = (posted.service.clone(), posted.log.clone());
    let read = posted.read(move |service, fields, mut reservation| {
        let (form, plan) = read(service, &fields)?;
        Ok((form, plan.admit(service, &mut reservation)?, reservation))
    });
    let (form, admitted, reservation) = read.await?;
    let kept_bytes = admitted.plan().kept_bytes;
    let mut running = Running::start(admitted, &service, log).await?;
    let answers = running.finish(|_| Ok(())).await?;
    let usage = running.usage();
    let lanes = &service.clone().lanes;
    let json = move || write(&service, form, answers, &usage).map_err(ApiError::internal);
    Ok(reservation.into_written_json(lanes.for_json(kept_bytes).run(json).await?))
}

/// An event is named by its type, in the dialects that have them.
fn event(data: &Value) -> Event {
    data["type"].as_str().map_or_else(Event::default, |name| Event::default().event(name)).data(data.to_string())
}

fn events<D: Dialect>(dialect: D, running: Running, reservation: Reservation) -> impl stream::Stream<Item = Event> {
    let batches = stream::unfold(Some((dialect, running, reservation)), async |state| {
        let (mut dialect, mut running, reservation) = state?;
        let piece = match running.next().await {
            Ok(piece) => piece,
            Err(error) => {
                running.log.set_failure(&error);
                return Some((vec![event(&dialect.failure(&error))], None));
            }
        };
        let usage = (running.unfinished == 0).then(|| running.usage());
        let mut events: Vec<_> = dialect.events(piece, usage.as_ref()).iter().map(event).collect();
        events.extend((usage.is_some() && D::SAYS_DONE).then(|| Event::default().data("[DONE]")));
        Some((events, usage.is_none().then_some((dialect, running, reservation))))
    });
    batches.flat_map(stream::iter)
}

/// What OpenAI's replies have around their choices.
pub struct Envelope {
    head: Value,
    usage_event: bool,
    timings_per_token: bool,
}

impl Envelope {
    pub fn new(service: &Service, fields: &Fields, id_prefix: &str, object: &str) -> Result<Self> {
        let head = json!({
            "id": format!("{id_prefix}-{}", unique_id()),
            "object": object,
            "created": unix_time(),
            "model": service.offer.name,
            "system_fingerprint": FINGERPRINT,
        });
        let usage_event = fields.object("stream_options")?.flag("include_usage")?;
        Ok(Self { head, usage_event, timings_per_token: fields.flag("timings_per_token")? })
    }

    pub fn wrap(&self, choices: Vec<Value>, usage: Option<&Usage>) -> Value {
        let mut reply = self.head.clone();
        reply["choices"] = choices.into();
        if let Some(usage) = usage {
            (reply["usage"], reply["timings"]) = (usage.counts(), usage.timings());
        }
        reply
    }

    /// The timings go with the last event, which has the usage and no choices if that was asked for.
    pub fn events(&self, choice: Value, piece: &Piece, usage: Option<&Usage>) -> Vec<Value> {
        let mut events = vec![self.wrap(vec![choice], None)];
        piece.add_reports(&mut events[0], self.timings_per_token);
        match usage {
            Some(_) if self.usage_event => events.push(self.wrap(Vec::new(), usage)),
            Some(usage) => events[0]["timings"] = usage.timings(),
            None => {}
        }
        events
    }
}

pub fn unique_id() -> String {
    let random = || RandomState::new().hash_one(0);
    format!("{:016x}{:016x}", random(), random())
}

pub fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}
