//! Snapshots in pinned memory that is used again and again. Fresh memory costs many times the copy, which stalls
//! every request; and pinned memory lets the copy be queued with the steps.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Once;
use std::sync::mpsc::{Receiver, sync_channel};
use std::thread::JoinHandle;

use pronghorn_model::{BackendError, Snapshot};

use crate::driver::{Context, Gpu, HostMemory};
use crate::slots::SlotLog;
use crate::{Error, Result};

/// A turn of a conversation takes one snapshot in its prompt and one at its end.
const PINNED_AHEAD: usize = 2;

/// There are at most `PINNED_AHEAD` more buffers than snapshots were once alive together.
#[derive(Default)]
pub struct Snapshots {
    spares: Rc<RefCell<Vec<HostMemory>>>,
    /// Started by the first snapshot.
    supply: Option<Supply>,
}

/// A thread that pins fresh buffers before they are needed.
struct Supply {
    buffers: Receiver<Result<HostMemory>>,
    thread: JoinHandle<()>,
}

impl Supply {
    fn start(context: Context, bytes: usize) -> Self {
        // The thread holds one more while it waits.
        let (sender, buffers) = sync_channel(PINNED_AHEAD - 1);
        let warning = Once::new();
        let fresh_buffer = move || {
            let mut memory = HostMemory::pageable(bytes)?;
            if let Err(cause) = context.pin(&mut memory) {
                warning.call_once(|| tracing::warn!("snapshots cannot be pinned, so each stalls a step: {cause}"));
            }
            Ok(memory)
        };
        let thread = std::thread::spawn(move || while sender.send(fresh_buffer()).is_ok() {});
        Self { buffers, thread }
    }

    fn take(&self, length: usize) -> Result<HostMemory> {
        self.buffers.recv().map_err(|ended| Error::HostMemory { length, cause: std::io::Error::other(ended) })?
    }
}

impl Drop for Snapshots {
    /// The thread must not call the driver while the process exits.
    fn drop(&mut self) {
        if let Some(Supply { buffers, thread }) = self.supply.take() {
            drop(buffers);
            thread.join().ok();
        }
    }
}

struct Saved {
    /// Taken only on drop.
    memory: Option<HostMemory>,
    log: SlotLog,
    spares: Rc<RefCell<Vec<HostMemory>>>,
}

impl Drop for Saved {
    fn drop(&mut self) {
        self.spares.borrow_mut().extend(self.memory.take());
    }
}

impl Snapshots {
    pub fn save(&mut self, gpu: &Gpu, slot: u64, bytes: usize, log: SlotLog) -> Result<Snapshot> {
        let mut memory = match self.spares.borrow_mut().pop() {
            Some(spare) => spare,
            None => self.supply.get_or_insert_with(|| Supply::start(gpu.context(), bytes)).take(bytes)?,
        };
        gpu.fetch(&mut memory, 0, slot, bytes)?;
        Ok(Snapshot::new(Saved { memory: Some(memory), log, spares: self.spares.clone() }))
    }

    pub fn restore(
        &self,
        gpu: &Gpu,
        slot: u64,
        bytes: usize,
        snapshot: &Snapshot,
    ) -> std::result::Result<SlotLog, BackendError> {
        let saved = snapshot.contents::<Saved>(|saved| Rc::ptr_eq(&saved.spares, &self.spares))?;
        saved.memory.iter().try_for_each(|memory| gpu.send(slot, memory, bytes))?;
        Ok(saved.log)
    }
}
