//! Snapshots of recurrent state, in pinned memory that is used again and again.
//!
//! A slot takes milliseconds to cross the link, and every stream would wait for that. So a backend with many slots first
//! copies the slot to a spare one on the card, from which the state goes to the host while later steps run. Until
//! that spare slot's turn comes again, the snapshot is also restored from there.

mod supply;

use std::cell::RefCell;
use std::rc::Rc;

use pronghorn_model::{BackendError, Limits, Snapshot};

use crate::driver::{Event, Gpu, HostMemory, Stream};
use crate::slots::SlotLog;
use crate::{CudaOptions, Result};
pub use supply::Supply;

/// Few streams lose little by waiting, and a card that has few slots is usually short of memory.
const SLOTS_FOR_A_SPARE: usize = 8;
/// A step seldom ends with more snapshots than this.
const MAX_NEEDED_SPARE_SLOTS: usize = 4;
/// With room to spare, this many for each slot keep a conversation's snapshots on the card until its next turn.
const SPARES_FOR_A_SLOT: usize = 3;
const MAX_SPARE_SLOTS: usize = 32;

/// They follow the backend's own slots in memory.
pub fn spare_slots(limits: &Limits, options: &CudaOptions, slot_bytes: usize) -> usize {
    let needed = (limits.slots / SLOTS_FOR_A_SPARE).min(MAX_NEEDED_SPARE_SLOTS);
    let useful = (SPARES_FOR_A_SLOT * limits.slots).min(MAX_SPARE_SLOTS);
    let affordable = needed + options.idle_card_bytes / slot_bytes.max(1);
    if options.snapshot_budget > 0 { useful.min(affordable) } else { 0 }
}

struct SpareSlot {
    address: u64,
    /// Its last contents have reached the host.
    emptied: Event,
}

struct HostCopy {
    memory: HostMemory,
    /// The state has arrived.
    filled: Event,
}

type Unused = Rc<RefCell<Vec<HostCopy>>>;

pub struct Snapshots {
    slot_bytes: usize,
    /// Snapshot `n` passes through the one at `n % len`.
    spare_slots: Vec<SpareSlot>,
    taken: usize,
    unused: Unused,
    supply: Supply,
}

struct Saved {
    number: usize,
    /// Taken only on drop.
    copy: Option<HostCopy>,
    log: SlotLog,
    unused: Unused,
}

impl Drop for Saved {
    fn drop(&mut self) {
        self.unused.borrow_mut().extend(self.copy.take());
    }
}

impl Snapshots {
    /// `states` is the address of slot 0.
    pub fn new(gpu: &Gpu, states: u64, supply: Supply, limits: &Limits, options: &CudaOptions) -> Result<Self> {
        let slot_bytes = supply.bytes;
        let spare_slot = |index: usize| {
            Ok(SpareSlot { address: states + ((limits.slots + index) * slot_bytes) as u64, emptied: gpu.event()? })
        };
        let spare_slots = (0..spare_slots(limits, options, slot_bytes)).map(spare_slot).collect::<Result<_>>()?;
        Ok(Self { slot_bytes, spare_slots, taken: 0, unused: Unused::default(), supply })
    }

    fn take_copy(&mut self, gpu: &Gpu) -> Result<HostCopy> {
        if let Some(copy) = self.unused.borrow_mut().pop() {
            return Ok(copy);
        }
        Ok(HostCopy { memory: self.supply.take()?, filled: gpu.event()? })
    }

    /// None once a later snapshot has taken it over.
    fn spare_slot_of(&self, number: usize) -> Option<&SpareSlot> {
        let is_recent = self.taken - number <= self.spare_slots.len();
        is_recent.then(|| &self.spare_slots[number % self.spare_slots.len()])
    }

    pub fn save(&mut self, gpu: &Gpu, slot: u64, log: SlotLog) -> Result<Snapshot> {
        let mut copy = self.take_copy(gpu)?;
        let number = self.taken;
        self.taken += 1;
        if let Some(spare) = self.spare_slot_of(number) {
            gpu.wait_for(Stream::Main, &spare.emptied)?;
            gpu.copy(spare.address, slot, self.slot_bytes)?;
            // This also orders it after any restore that still reads the host's memory.
            gpu.mark(Stream::Main, &copy.filled)?;
            gpu.wait_for(Stream::Background, &copy.filled)?;
            gpu.fetch_on(Stream::Background, &mut copy.memory, 0, spare.address, self.slot_bytes)?;
            gpu.mark(Stream::Background, &copy.filled)?;
            gpu.mark(Stream::Background, &spare.emptied)?;
        } else {
            gpu.fetch(&mut copy.memory, 0, slot, self.slot_bytes)?;
        }
        Ok(Snapshot::new(Saved { number, copy: Some(copy), log, unused: self.unused.clone() }))
    }

    pub fn restore(&self, gpu: &Gpu, slot: u64, snapshot: &Snapshot) -> std::result::Result<SlotLog, BackendError> {
        let saved = snapshot.contents::<Saved>(|saved| Rc::ptr_eq(&saved.unused, &self.unused))?;
        if let Some(spare) = self.spare_slot_of(saved.number) {
            gpu.copy(slot, spare.address, self.slot_bytes)?;
        } else if let Some(copy) = &saved.copy {
            gpu.wait_for(Stream::Main, &copy.filled)?;
            gpu.send(slot, &copy.memory, self.slot_bytes)?;
        }
        Ok(saved.log)
    }
}

impl Drop for Snapshots {
    /// No memory may be freed while a copy uses it.
    fn drop(&mut self) {
        for spare in &self.spare_slots {
            spare.emptied.wait().ok();
        }
    }
}
