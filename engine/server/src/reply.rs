//! Sends a plan's pieces in a dialect, whole or as server-sent events.

use std::convert::Infallible;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::SystemTime;

use axum::Json;
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::stream::{self, StreamExt, TryStreamExt};
use serde_json::{Value, json};

use crate::error::{ApiError, Result, Style, require};
use crate::fields::{Fields, Posted};
use crate::generation::{Piece, Pieces, Plan, Usage};
use crate::{Service, Shared};

/// Keeps one reply from taking all the memory.
const MAX_LOGPROBS: usize = 1 << 20;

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

/// Adds up the answers that have ended.
struct Tally {
    usage: Usage,
    unfinished: usize,
    choices: usize,
}

impl Tally {
    fn count(&mut self, piece: &Piece) {
        if piece.end.is_some() {
            self.usage.add(&piece.usage, piece.index.is_multiple_of(self.choices));
            self.unfinished -= 1;
        }
    }
}

pub async fn answer<D: Dialect>(shared: axum::extract::State<Arc<Shared>>, posted: Posted) -> Result<Response> {
    let read = |service: &Arc<Service>, fields| {
        let (dialect, mut plan) = D::read(service, &fields)?;
        plan.make_guides(service).map(|()| (dialect, plan))
    };
    let (mut dialect, plan) = posted.read(read).await?;
    let (streamed, mut tally) =
        (plan.stream, Tally { usage: Usage::default(), unfinished: plan.answers(), choices: plan.choices });
    let mut pieces = plan.start(&shared.service()?)?;
    if streamed {
        let events = Sse::new(events(dialect, pieces, tally).map(Ok::<_, Infallible>));
        return Ok(match shared.http.ping_interval {
            Some(interval) => events.keep_alive(KeepAlive::new().interval(interval)).into_response(),
            None => events.into_response(),
        });
    }
    let mut answers: Vec<_> = (0..tally.unfinished).map(|_| Piece::default()).collect();
    let mut logprobs = 0;
    while let Some(piece) = pieces.try_next().await? {
        logprobs += piece.scored.iter().chain(&piece.draws).map(|draw| draw.top.len()).sum::<usize>();
        require(logprobs <= MAX_LOGPROBS, format!("logprobs: an unstreamed reply holds at most {MAX_LOGPROBS}"))?;
        tally.count(&piece);
        answers[piece.index].append(piece);
    }
    let whole = tokio::task::spawn_blocking(move || Json(dialect.whole(answers, &tally.usage)).into_response());
    whole.await.map_err(|_| ApiError::internal("the answer could not be written"))
}

/// An event is named by its type, in the dialects that have them.
fn event(data: &Value) -> Event {
    data["type"].as_str().map_or_else(Event::default, |name| Event::default().event(name)).data(data.to_string())
}

fn events<D: Dialect>(dialect: D, pieces: Pieces, tally: Tally) -> impl stream::Stream<Item = Event> {
    let batches = stream::unfold(Some((dialect, pieces, tally)), async |state| {
        let (mut dialect, mut pieces, mut tally) = state?;
        let piece = match pieces.next().await? {
            Ok(piece) => piece,
            Err(error) => return Some((vec![event(&dialect.failure(&error))], None)),
        };
        tally.count(&piece);
        let last = tally.unfinished == 0;
        let mut events: Vec<_> = dialect.events(piece, last.then_some(&tally.usage)).iter().map(event).collect();
        events.extend((last && D::SAYS_DONE).then(|| Event::default().data("[DONE]")));
        Some((events, (!last).then_some((dialect, pieces, tally))))
    });
    batches.flat_map(stream::iter)
}

/// What OpenAI's replies have around their choices.
pub struct Envelope {
    head: Value,
    usage_event: bool,
}

impl Envelope {
    pub fn new(service: &Service, fields: &Fields, id_prefix: &str, object: &str) -> Result<Self> {
        let head = json!({
            "id": format!("{id_prefix}-{}", unique_id()),
            "object": object,
            "created": unix_time(),
            "model": service.offer.name,
        });
        Ok(Self { head, usage_event: fields.object("stream_options")?.flag("include_usage")? })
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
    pub fn events(&self, choice: Value, usage: Option<&Usage>) -> Vec<Value> {
        let mut events = vec![self.wrap(vec![choice], None)];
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
