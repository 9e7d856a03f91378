//! The memory that all requests may hold between them, from the first byte of a body to the last of a reply.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use axum::body::Bytes;
use axum::http::StatusCode;

use crate::error::{ApiError, Result};

const TOTAL_BYTES: usize = 512 << 20;

/// What a request must leave for smaller ones, so that no number of large requests shuts a small one out.
const fn spared_by(bytes: usize) -> usize {
    match bytes {
        0..=0x1000 => 0,
        0x1001..=0x4_0000 => 32 << 20,
        _ => 64 << 20,
    }
}

#[derive(Clone, Default)]
pub struct Budget {
    used: Arc<AtomicUsize>,
}

/// One request's part of the budget, which it gives back when dropped.
pub struct Reservation {
    budget: Budget,
    bytes: usize,
}

impl Budget {
    pub fn reservation(&self) -> Reservation {
        Reservation { budget: self.clone(), bytes: 0 }
    }

    pub fn used(&self) -> usize {
        self.used.load(Ordering::Relaxed)
    }
}

impl Reservation {
    /// A refusal is at once, as requests that each held a part and waited for more could wait for ever.
    pub fn resize(&mut self, bytes: usize) -> Result<()> {
        let room = TOTAL_BYTES - spared_by(bytes);
        if bytes > room {
            let message = format!("the request would hold over {} MiB of memory", room >> 20);
            return Err(ApiError::too_large(message));
        }
        let resized =
            |used: usize| Some(used - self.bytes + bytes).filter(|&total| total <= room || bytes <= self.bytes);
        if self.budget.used.fetch_update(Ordering::Relaxed, Ordering::Relaxed, resized).is_err() {
            let message =
                format!("other requests hold the {} MiB that all may use; try again shortly", TOTAL_BYTES >> 20);
            return Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, "unavailable_error", message));
        }
        self.bytes = bytes;
        Ok(())
    }

    /// Moves up to `bytes` to a reservation that can be given back sooner.
    pub fn split_off(&mut self, bytes: usize) -> Self {
        let bytes = bytes.min(self.bytes);
        self.bytes -= bytes;
        Self { budget: self.budget.clone(), bytes }
    }

    /// Holds the memory of a reply until its client has read it. The work is done, so this is never refused.
    pub fn into_reply(mut self, reply: Vec<u8>) -> Bytes {
        self.budget.used.fetch_add(reply.len(), Ordering::Relaxed);
        self.budget.used.fetch_sub(std::mem::replace(&mut self.bytes, reply.len()), Ordering::Relaxed);
        Bytes::from_owner(Reply { bytes: reply, _reservation: self })
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.budget.used.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

struct Reply {
    bytes: Vec<u8>,
    _reservation: Reservation,
}

impl AsRef<[u8]> for Reply {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn larger_requests_leave_room_for_smaller_ones_and_all_is_given_back() {
        let budget = Budget::default();
        let fill = |bytes| {
            let one = || Some(budget.reservation()).and_then(|mut part| part.resize(bytes).ok().map(|()| part));
            std::iter::from_fn(one).collect::<Vec<_>>()
        };
        let mut held = [16 << 20, 256 << 10, 4 << 10].map(fill);
        assert_eq!(held.each_ref().map(Vec::len), [28, 128, 8192]);
        let reply = held[0].pop().unwrap().into_reply(vec![0; 7]);
        drop(held);
        assert_eq!(budget.used(), 7);
        drop(reply);
        assert_eq!(budget.used(), 0);
    }
}
