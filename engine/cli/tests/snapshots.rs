//! Snapshots that leave the card through its spare slots.

mod common;

use std::sync::Arc;

use common::{Fixture, GPU_TOLERANCE, LIMITS};
use pronghorn_cuda::{CudaBackend, CudaOptions, Gpu};
use pronghorn_model::{Backend, Limits};

/// Enough for two spare slots.
const SLOTS: usize = 16;
const LENGTHS: [usize; 3] = [9, 20, 33];
const FURTHER: usize = 5;

#[test]
#[ignore = "needs a GPU"]
fn more_snapshots_than_spare_slots_each_keep_their_own_state() {
    let fixture = Fixture::open("qwen4exp");
    let mut options = CudaOptions::default();
    options.snapshot_budget = 1 << 30;
    let limits = Limits { slots: SLOTS, ..LIMITS };
    let backend =
        &mut CudaBackend::with_options(Gpu::open().unwrap(), Arc::new(fixture.model.clone()), limits, options).unwrap();
    // The last slots are the spare slots' neighbours.
    let slot_of = |index: usize| SLOTS - 1 - index;
    let go_on = |backend: &mut CudaBackend, slot: usize, index: usize| {
        let error = fixture.run(backend, slot, &[index as u32], LENGTHS[index]..LENGTHS[index] + FURTHER, &[1]);
        assert!(error < GPU_TOLERANCE, "slot {slot} is off by {error}");
    };
    for (index, length) in LENGTHS.into_iter().enumerate() {
        fixture.run(backend, slot_of(index), &[index as u32], 0..length, &[length]);
    }

    let snapshots = [0, 1, 2].map(|index| backend.snapshot(slot_of(index)).unwrap());
    for (index, snapshot) in snapshots.iter().enumerate().rev() {
        backend.restore(index, snapshot).unwrap();
        go_on(backend, index, index);
        go_on(backend, slot_of(index), index);
    }
}
