//! Snapshots in pinned memory that is used again and again. Fresh memory costs many times the copy, which stalls
//! every stream; and pinned memory lets the copy be queued with the steps.

use std::cell::RefCell;
use std::rc::Rc;

use pronghorn_model::{BackendError, Snapshot};

use crate::Result;
use crate::driver::{Gpu, Pinned};

/// The spare buffers. There are never more buffers than snapshots were once alive together.
#[derive(Default)]
pub struct Snapshots(Rc<RefCell<Vec<Pinned>>>);

struct Saved {
    /// Taken only on drop.
    memory: Option<Pinned>,
    spares: Rc<RefCell<Vec<Pinned>>>,
}

impl Drop for Saved {
    fn drop(&mut self) {
        self.spares.borrow_mut().extend(self.memory.take());
    }
}

impl Snapshots {
    pub fn save(&self, gpu: &Gpu, slot: u64, bytes: usize) -> Result<Snapshot> {
        let mut memory = self.0.borrow_mut().pop().map_or_else(|| gpu.pin_quickly(bytes), Ok)?;
        gpu.fetch(&mut memory, slot, bytes)?;
        Ok(Snapshot::new(Saved { memory: Some(memory), spares: self.0.clone() }))
    }

    pub fn restore(
        &self,
        gpu: &Gpu,
        slot: u64,
        bytes: usize,
        snapshot: &Snapshot,
    ) -> std::result::Result<(), BackendError> {
        let saved = snapshot.contents::<Saved>(|saved| Rc::ptr_eq(&saved.spares, &self.0))?;
        Ok(saved.memory.iter().try_for_each(|memory| gpu.send(slot, memory, bytes))?)
    }
}
