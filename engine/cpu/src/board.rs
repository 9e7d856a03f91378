//! Where one thread posts a job, and others claim its tasks. Claiming takes no lock, and posting allocates nothing.
//!
//! Each thread has a queue of neighbouring tasks, so what one task prefetches past its end serves the thread's next.
//! A thread that has emptied its own queue steals from the others.

use std::cell::UnsafeCell;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};

/// Is called once with each index of a job.
pub type Task<'a> = dyn Fn(usize) + Sync + 'a;

/// The number of the thread that posts a job.
const POSTER: usize = 0;
/// A queue has the index of its next task within these bits, and the end of its tasks above them.
const INDEX_BITS: u32 = 32;
/// Each thread may count one task past a queue's end, which must not carry into the upper bits.
const MAX_TASKS: usize = 1 << (INDEX_BITS - 1);

/// Has its cache lines to itself. Processors fetch them in pairs.
#[derive(Default)]
#[repr(align(128))]
struct Apart<T>(T);

#[derive(Default)]
struct Queue(Apart<AtomicU64>);

impl Queue {
    fn fill(&self, tasks: Range<usize>) {
        self.0.0.store((tasks.end as u64) << INDEX_BITS | tasks.start as u64, Ordering::Release);
    }

    fn next_of(state: u64) -> Option<usize> {
        let (end, index) = (state >> INDEX_BITS, state % (1 << INDEX_BITS));
        (index < end).then_some(index as usize)
    }

    fn has_tasks(&self) -> bool {
        Self::next_of(self.0.0.load(Ordering::Relaxed)).is_some()
    }

    /// It looks first, because a read leaves the line in other threads' caches.
    fn claim(&self) -> Option<usize> {
        self.has_tasks().then(|| Self::next_of(self.0.0.fetch_add(1, Ordering::Acquire)))?
    }
}

pub struct Board {
    /// One for each thread.
    queues: Vec<Queue>,
    finished: Apart<AtomicUsize>,
    task: Apart<UnsafeCell<Option<*const Task<'static>>>>,
    is_taken: Apart<AtomicBool>,
    panicked: Apart<AtomicBool>,
}

// SAFETY: `task` points to a `Sync` closure. It is written and followed only as `run` and `work` explain.
unsafe impl Send for Board {}
// SAFETY: as above.
unsafe impl Sync for Board {}

impl Board {
    pub fn new(threads: usize) -> Self {
        Self {
            queues: (0..threads).map(|_| Queue::default()).collect(),
            finished: Apart::default(),
            task: Apart::default(),
            is_taken: Apart::default(),
            panicked: Apart::default(),
        }
    }

    pub fn has_tasks_for(&self, thread: usize) -> bool {
        self.queues[thread].has_tasks()
    }

    /// Runs tasks until none is left to claim.
    pub fn work(&self, thread: usize) {
        let mut done = 0;
        for queue in self.queues[thread..].iter().chain(&self.queues[..thread]) {
            while let Some(index) = queue.claim() {
                // SAFETY: this task is not counted as finished yet, so `run` is still waiting. It therefore keeps the
                // closure alive, and no other job can have been posted. The claim has made the pointer visible.
                let task = unsafe { (*self.task.0.get()).map(|task| &*task) };
                if catch_unwind(AssertUnwindSafe(|| task.inspect(|task| task(index)))).is_err() {
                    self.panicked.0.store(true, Ordering::Relaxed);
                }
                done += 1;
            }
        }
        if done > 0 {
            self.finished.0.fetch_add(done, Ordering::Release);
        }
    }

    /// Posts a job, calls `wake`, works on the job, and calls `pause` until other threads have finished their tasks.
    /// Neither function may panic. If the board has a job already, this thread runs all the tasks itself.
    pub fn run(&self, count: usize, task: &Task, wake: impl FnOnce(), mut pause: impl FnMut()) {
        assert!(count <= MAX_TASKS);
        if self.is_taken.0.swap(true, Ordering::Acquire) {
            return (0..count).for_each(task);
        }
        // SAFETY: only the lifetime changes, and this function does not return while a task is running. The last job
        // has finished and this thread has taken the board, so no other thread uses the cell.
        unsafe { *self.task.0.get() = Some(std::mem::transmute::<*const Task<'_>, *const Task<'static>>(task)) };
        self.finished.0.store(0, Ordering::Relaxed);
        let first_task = |thread: usize| (count * thread).div_ceil(self.queues.len());
        for (thread, queue) in self.queues.iter().enumerate() {
            queue.fill(first_task(thread)..first_task(thread + 1));
        }
        wake();
        self.work(POSTER);
        while self.finished.0.load(Ordering::Acquire) < count {
            pause();
        }
        let panicked = self.panicked.0.swap(false, Ordering::Relaxed);
        self.is_taken.0.store(false, Ordering::Release);
        assert!(!panicked, "a compute task panicked");
    }
}
