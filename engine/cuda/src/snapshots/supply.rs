//! Pins memory for snapshots before it is needed. Pinning takes many times as long as the copy that fills the memory.

use std::sync::Once;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::JoinHandle;

use pronghorn_model::Limits;

use crate::driver::{Context, HostMemory};
use crate::{CudaOptions, Error, Result};

/// A turn of a conversation takes one snapshot in its prompt and one at its end.
const SNAPSHOTS_A_TURN: usize = 2;

/// How many buffers are kept ready.
#[derive(Clone, Copy)]
struct Reserve {
    /// Each may start a turn at the same moment.
    slots: usize,
    /// The snapshots that the user's budget has room for.
    budget: usize,
}

impl Reserve {
    /// The buffers that should exist once so many have been taken. Beyond the budget there are only those of one turn.
    fn wanted(self, taken: usize) -> usize {
        (taken + SNAPSHOTS_A_TURN * self.slots).min(self.budget).max(taken + SNAPSHOTS_A_TURN)
    }
}

/// A thread that pins a buffer for each order.
pub struct Supply {
    pub bytes: usize,
    reserve: Reserve,
    ordered: usize,
    taken: usize,
    /// These two are taken only on drop.
    channels: Option<(Sender<()>, Receiver<Result<HostMemory>>)>,
    thread: Option<JoinHandle<()>>,
}

impl Supply {
    /// If there is no budget, nothing is pinned until the first snapshot.
    pub fn start(context: Context, bytes: usize, limits: &Limits, options: &CudaOptions) -> Self {
        let reserve = Reserve { slots: limits.slots, budget: options.snapshot_budget.checked_div(bytes).unwrap_or(0) };
        let (orders, pending) = channel();
        let (deliveries, buffers) = channel();
        let warning = Once::new();
        let fresh_buffer = move || {
            let mut memory = HostMemory::pageable(bytes)?;
            if let Err(cause) = context.pin(&mut memory) {
                warning.call_once(|| tracing::warn!("snapshots cannot be pinned, so each stalls a step: {cause}"));
            }
            Ok(memory)
        };
        let thread =
            std::thread::spawn(move || while pending.recv().is_ok() && deliveries.send(fresh_buffer()).is_ok() {});
        let mut supply =
            Self { bytes, reserve, ordered: 0, taken: 0, channels: Some((orders, buffers)), thread: Some(thread) };
        if reserve.budget > 0 {
            supply.order();
        }
        supply
    }

    fn order(&mut self) {
        let Some((orders, _)) = &self.channels else { return };
        while self.ordered < self.reserve.wanted(self.taken) && orders.send(()).is_ok() {
            self.ordered += 1;
        }
    }

    /// Waits for a buffer if none is ready.
    pub fn take(&mut self) -> Result<HostMemory> {
        self.taken += 1;
        self.order();
        let delivery = self.channels.as_ref().and_then(|(_, buffers)| buffers.recv().ok());
        let ended = || std::io::Error::other("the thread that pins snapshots has ended");
        delivery.ok_or_else(|| Error::HostMemory { length: self.bytes, cause: ended() })?
    }
}

impl Drop for Supply {
    /// The thread must not call the driver while the process exits.
    fn drop(&mut self) {
        self.channels = None;
        self.thread.take().map(JoinHandle::join);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_slot_has_a_turn_ready_within_the_budget() {
        let reserve = Reserve { slots: 8, budget: 40 };
        assert_eq!([0, 10, 30, 39, 40].map(|taken| reserve.wanted(taken)), [16, 26, 40, 41, 42]);
        assert_eq!(Reserve { slots: 8, budget: 0 }.wanted(0), 2);
    }
}
