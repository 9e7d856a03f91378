//! Where one thread posts a job, and others claim its tasks. Claiming takes no lock, and posting allocates nothing.

use std::cell::UnsafeCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};

/// Is called once with each index of a job.
pub type Task<'a> = dyn Fn(usize) + Sync + 'a;

/// A ticket has the job's number of tasks above these bits, and the index of the next task within them.
const INDEX_BITS: u32 = 32;
/// Each thread may draw one ticket too many, which must not carry into the number of tasks.
const MAX_TASKS: usize = 1 << (INDEX_BITS - 1);

/// Has its cache lines to itself. Processors fetch them in pairs.
#[derive(Default)]
#[repr(align(128))]
struct Apart<T>(T);

#[derive(Default)]
pub struct Board {
    ticket: Apart<AtomicU64>,
    finished: Apart<AtomicUsize>,
    task: Apart<UnsafeCell<Option<*const Task<'static>>>>,
    is_taken: AtomicBool,
    panicked: AtomicBool,
}

// SAFETY: `task` points to a `Sync` closure. It is written and followed only as `run` and `work` explain.
unsafe impl Send for Board {}
// SAFETY: as above.
unsafe impl Sync for Board {}

/// None if the job's tasks have all been claimed.
fn index_of(ticket: u64) -> Option<usize> {
    let (count, index) = (ticket >> INDEX_BITS, ticket % (1 << INDEX_BITS));
    (index < count).then_some(index as usize)
}

impl Board {
    pub fn has_tasks(&self) -> bool {
        index_of(self.ticket.0.load(Ordering::Relaxed)).is_some()
    }

    /// Runs tasks until none is left to claim.
    pub fn work(&self) {
        let mut done = 0;
        while let Some(index) = index_of(self.ticket.0.fetch_add(1, Ordering::Acquire)) {
            // SAFETY: this task is not counted as finished yet, so `run` is still waiting. It therefore keeps the closure
            // alive, and no other job can have been posted. Drawing the ticket has made the pointer visible.
            let task = unsafe { (*self.task.0.get()).map(|task| &*task) };
            if catch_unwind(AssertUnwindSafe(|| task.inspect(|task| task(index)))).is_err() {
                self.panicked.store(true, Ordering::Relaxed);
            }
            done += 1;
        }
        if done > 0 {
            self.finished.0.fetch_add(done, Ordering::Release);
        }
    }

    /// Posts a job, calls `wake`, works on the job, and calls `pause` until other threads have finished their tasks.
    /// Neither function may panic. If the board has a job already, this thread runs all the tasks itself.
    pub fn run(&self, count: usize, task: &Task, wake: impl FnOnce(), mut pause: impl FnMut()) {
        assert!(count <= MAX_TASKS);
        if self.is_taken.swap(true, Ordering::Acquire) {
            return (0..count).for_each(task);
        }
        // SAFETY: only the lifetime changes, and this function does not return while a task is running. The last job
        // has finished and this thread has taken the board, so no other thread uses the cell.
        unsafe { *self.task.0.get() = Some(std::mem::transmute::<*const Task<'_>, *const Task<'static>>(task)) };
        self.finished.0.store(0, Ordering::Relaxed);
        self.ticket.0.store((count as u64) << INDEX_BITS, Ordering::Release);
        wake();
        self.work();
        while self.finished.0.load(Ordering::Acquire) < count {
            pause();
        }
        let panicked = self.panicked.swap(false, Ordering::Relaxed);
        self.is_taken.store(false, Ordering::Release);
        assert!(!panicked, "a compute task panicked");
    }
}
