//! Receives a request's body and parses it, within the limits.

use std::ops::ControlFlow::{Break, Continue};
use std::sync::Arc;
use std::time::Duration;

use axum::body::BodyDataStream;
use axum::extract::{FromRequest, Request};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use pronghorn_chat::{JsonSize, replace_lone_surrogates};
use serde_json::{Map, Value};
use tokio::time::timeout;

use super::Reservation;
use super::parsed::Parsed;
use crate::error::{ApiError, Result};
use crate::fields::Fields;
use crate::images::{ImageOffer, inline_bytes, names_url};
use crate::log::RequestLog;
use crate::routes::stored_bytes;
use crate::{Service, Shared};

pub const MAX_BODY_BYTES: usize = 16 << 20;
/// For a server that takes images, since agents send every screenshot again. Only images may take the extra room.
pub const MAX_BODY_BYTES_WITH_IMAGES: usize = 64 << 20;
/// A prompt of a million tokens may come as their ids.
const MAX_VALUES: usize = 1_500_000;
const MAX_KEYS_AND_LISTS: usize = 400_000;
/// An upload holds memory that others may need, so it may not pause for as long as a connection may.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// Many clients read no reply until they have sent all, so a refused body is read on for this long.
const DRAIN_TIME: Duration = Duration::from_secs(1);
/// Of a parsed value with its key and its share of a table.
const BYTES_A_VALUE: usize = 200;

/// A request's body, not yet parsed.
pub struct Posted {
    pub service: Arc<Service>,
    pub log: RequestLog,
    reservation: Reservation,
    bytes: Vec<u8>,
}

impl FromRequest<Arc<Shared>> for Posted {
    type Rejection = ApiError;

    async fn from_request(request: Request, shared: &Arc<Shared>) -> Result<Self> {
        let log =
            request.extensions().get::<RequestLog>().cloned().ok_or_else(|| ApiError::internal("no guard ran"))?;
        let mut body = request.into_body().into_data_stream();
        let mut reservation = shared.budget.reservation();
        // While the model loads, any body that it might take is told to come again.
        let max_bytes = shared.service.get().map_or(MAX_BODY_BYTES_WITH_IMAGES, |service| max_body_bytes(service));
        match timeout(shared.http.timeout, receive(&mut body, &mut reservation, max_bytes)).await.map_err(late)? {
            Ok(bytes) => Ok(Self { service: shared.service()?, log, reservation, bytes }),
            Err(refusal) => {
                drop(reservation);
                timeout(DRAIN_TIME, async { while let Some(Ok(_)) = body.next().await {} }).await.ok();
                Err(refusal)
            }
        }
    }
}

fn late<Cause>(_: Cause) -> ApiError {
    ApiError::new(StatusCode::REQUEST_TIMEOUT, "invalid_request_error", "the body did not arrive in time")
}

pub fn max_body_bytes(service: &Service) -> usize {
    if service.offer.images.is_some() { MAX_BODY_BYTES_WITH_IMAGES } else { MAX_BODY_BYTES }
}

/// Holds all but the images of `values`, whose JSON had `size` bytes, to the usual limit.
pub fn check_text(subject: &str, size: usize, values: &Map<String, Value>) -> Result<()> {
    if size > MAX_BODY_BYTES && size > MAX_BODY_BYTES + inline_bytes(values) {
        return Err(ApiError::too_large(format!("{subject} is over {} MiB without its images", MAX_BODY_BYTES >> 20)));
    }
    Ok(())
}

async fn receive(body: &mut BodyDataStream, reservation: &mut Reservation, max_bytes: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    while let Some(piece) = timeout(LONGEST_PAUSE, body.next()).await.map_err(late)? {
        let piece = piece.map_err(|error| ApiError::invalid(format!("the body could not be read: {error}")))?;
        let length = bytes.len() + piece.len();
        if length > max_bytes {
            return Err(ApiError::too_large(format!("the body is over {} MiB", max_bytes >> 20)));
        }
        if length > bytes.capacity() {
            let capacity = length.next_power_of_two();
            reservation.resize(capacity)?;
            bytes.reserve_exact(capacity - bytes.len());
        }
        bytes.extend_from_slice(&piece);
    }
    Ok(bytes)
}

/// The parser itself refuses 128 levels of nesting.
pub fn parse(mut bytes: Vec<u8>) -> Result<Parsed> {
    let size = JsonSize::of(&bytes);
    if size.values > MAX_VALUES {
        return Err(ApiError::too_large(format!("the body has over {MAX_VALUES} values")));
    }
    if size.keys_and_lists > MAX_KEYS_AND_LISTS {
        return Err(ApiError::too_large(format!("the body has over {MAX_KEYS_AND_LISTS} keys and lists")));
    }
    replace_lone_surrogates(&mut bytes);
    let json = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    serde_json::from_slice(json).map_err(|error| ApiError::quoting("the body is not a JSON object", error))
}

/// About the memory that a parsed value takes.
pub fn footprint(value: &Value) -> usize {
    let inner = match value {
        Value::String(text) => text.len(),
        Value::Array(items) => items.iter().map(footprint).sum(),
        Value::Object(entries) => entries.iter().map(|(key, value)| key.len() + footprint(value)).sum(),
        _ => 0,
    };
    BYTES_A_VALUE + inner
}

impl Posted {
    /// Parses the body and does `work` on a thread apart, so that a large request holds up nobody's stream. `work` is
    /// given the body's reservation, to resize for whatever it keeps.
    pub async fn read<T: Send + 'static>(
        self,
        work: impl FnOnce(&Arc<Service>, Fields, Reservation) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let Self { service, log, mut reservation, bytes } = self;
        let lanes = &service.clone().lanes;
        let size = bytes.len();
        // A short request may stand for a long stored conversation, or name a URL, which shows only once it is parsed.
        let read = move || {
            let Parsed { values, prompt_ids } = parse(bytes)?;
            check_text("the body", size, &values)?;
            let stored = stored_bytes(&service, &Fields::new(&values, &log));
            let allows_urls = service.offer.images.as_ref().is_some_and(ImageOffer::allows_urls);
            let may_fetch = allows_urls && (stored > 0 || names_url(&values));
            if may_fetch {
                reservation.resize(values.values().map(footprint).sum())?;
            }
            let finish =
                move || work(&service, Fields::new(&values, &log).with_prompt_ids(prompt_ids.as_deref()), reservation);
            if stored == 0 && !may_fetch { finish().map(Break) } else { Ok(Continue((stored, may_fetch, finish))) }
        };
        match lanes.for_json(size).run(read).await? {
            Break(outcome) => Ok(outcome),
            Continue((_, true, finish)) => lanes.for_fetching().run(finish).await,
            Continue((stored, false, finish)) => lanes.for_json(size + stored).run(finish).await,
        }
    }

    /// For a route whose whole reply comes from the body.
    pub async fn reply(
        self,
        work: impl FnOnce(&Service, &Fields) -> Result<Value> + Send + 'static,
    ) -> Result<Response> {
        self.read(|service, fields, reservation| Ok(reservation.into_json(&work(service, &fields)?))).await
    }
}

impl Reservation {
    pub fn into_json(self, reply: &Value) -> Response {
        self.into_written_json(reply.to_string().into())
    }

    pub fn into_written_json(self, reply: Vec<u8>) -> Response {
        ([(header::CONTENT_TYPE, "application/json")], self.into_reply(reply)).into_response()
    }
}
