//! Threads that spin briefly between jobs and then sleep.
//!
//! The caller works too, and waits only for tasks that another thread has begun. A thread that the system has not
//! scheduled therefore delays nothing, which keeps the pool from collapsing on shared cores. For the same
//! reason, threads that have no job can do chores.

use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, RwLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

const SPIN: Duration = Duration::from_micros(200);
/// Values that are worth handing to another thread for a simple pass over them.
const TASK_VALUES: usize = 1 << 15;

/// Does a short piece of work, and says whether there may be more.
type Chore = dyn Fn() -> bool + Send + Sync;
type Task<'a> = dyn Fn(usize) + Sync + 'a;

struct Job {
    task: *const Task<'static>,
    count: usize,
    claimed: AtomicUsize,
    finished: AtomicUsize,
    panicked: AtomicBool,
}

// SAFETY: `task` points to a `Sync` closure, and is followed only as `Job::work` explains.
unsafe impl Send for Job {}
// SAFETY: as above.
unsafe impl Sync for Job {}

impl Job {
    fn work(&self) {
        let mut done = 0;
        loop {
            let index = self.claimed.fetch_add(1, Ordering::Relaxed);
            if index >= self.count {
                break;
            }
            // SAFETY: a claimed task is unfinished, and `Pool::run` keeps the closure alive until all are finished.
            let task = unsafe { &*self.task };
            if catch_unwind(AssertUnwindSafe(|| task(index))).is_err() {
                self.panicked.store(true, Ordering::Relaxed);
            }
            done += 1;
        }
        if done > 0 {
            self.finished.fetch_add(done, Ordering::Release);
        }
    }
}

#[derive(Default)]
struct Board {
    job: RwLock<Option<Arc<Job>>>,
    chore: RwLock<Option<Box<Chore>>>,
    posted: AtomicUsize,
    closed: AtomicBool,
}

pub struct Pool {
    board: Arc<Board>,
    workers: Vec<JoinHandle<()>>,
}

impl Pool {
    pub fn new(threads: usize) -> std::io::Result<Self> {
        let mut pool = Self { board: Arc::default(), workers: Vec::new() };
        for _ in 1..threads {
            let board = pool.board.clone();
            pool.workers.push(thread::Builder::new().name("compute".into()).spawn(move || serve(&board))?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.workers.len() + 1
    }

    pub fn map<T: Send, R: Send>(&self, items: impl IntoIterator<Item = T>, work: impl Fn(T) -> R + Sync) -> Vec<R> {
        let cells: Vec<_> = items.into_iter().map(|item| Mutex::new((Some(item), None))).collect();
        self.run(cells.len(), &|index| {
            let mut cell = cells[index].lock().unwrap();
            cell.1 = cell.0.take().map(&work);
        });
        cells.into_iter().filter_map(|cell| cell.into_inner().unwrap().1).collect()
    }

    /// Calls `work` with each row of `width` values and its index.
    pub fn for_rows(&self, values: &mut [f32], width: usize, work: impl Fn(usize, &mut [f32]) + Sync) {
        self.for_chunks(values, width, |first, rows| {
            (first..).zip(rows.chunks_mut(width)).for_each(|(index, row)| work(index, row));
        });
    }

    /// Makes `[rows][width]` values. `fill` gets each row as zeros, on the thread that cleared it.
    pub fn make_rows(&self, rows: usize, width: usize, fill: impl Fn(usize, &mut [f32]) + Sync) -> Vec<f32> {
        let mut values = Vec::with_capacity(rows * width);
        self.for_chunks(&mut values.spare_capacity_mut()[..rows * width], width, |first, rows| {
            (first..).zip(rows.chunks_mut(width)).for_each(|(index, row)| fill(index, zeroed(row)));
        });
        // SAFETY: every row has been zeroed.
        unsafe { values.set_len(rows * width) };
        values
    }

    fn for_chunks<T: Send>(&self, values: &mut [T], width: usize, work: impl Fn(usize, &mut [T]) + Sync) {
        let rows = TASK_VALUES.div_ceil(width);
        self.map(values.chunks_mut(rows * width).enumerate(), |(index, chunk)| work(index * rows, chunk));
    }

    /// Threads other than the caller's will call this whenever they have no job, until it returns false.
    pub fn set_chore(&self, chore: impl Fn() -> bool + Send + Sync + 'static) {
        *self.board.chore.write().unwrap() = Some(Box::new(chore));
        self.workers.iter().for_each(|worker| worker.thread().unpark());
    }

    fn run(&self, count: usize, task: &Task) {
        if count < 2 || self.workers.is_empty() {
            return (0..count).for_each(task);
        }
        // SAFETY: only the lifetime changes, and this function does not return while a task is running.
        let task = unsafe { std::mem::transmute::<*const Task<'_>, *const Task<'static>>(task) };
        let job = Arc::new(Job { task, count, claimed: 0.into(), finished: 0.into(), panicked: false.into() });
        *self.board.job.write().unwrap() = Some(job.clone());
        self.board.posted.fetch_add(1, Ordering::Release);
        self.workers.iter().for_each(|worker| worker.thread().unpark());
        job.work();
        wait(|| job.finished.load(Ordering::Acquire) == count, thread::yield_now);
        assert!(!job.panicked.load(Ordering::Relaxed), "a compute task panicked");
    }
}

/// Lets each task clear its own share of a result, which one thread would take too long over.
pub fn zeroed(values: &mut [MaybeUninit<f32>]) -> &mut [f32] {
    values.fill(MaybeUninit::new(0.0));
    // SAFETY: all have just been written.
    unsafe { values.assume_init_mut() }
}

fn wait(ready: impl Fn() -> bool, rest: impl Fn()) {
    let start = Instant::now();
    while !ready() {
        if start.elapsed() < SPIN { std::hint::spin_loop() } else { rest() }
    }
}

fn serve(board: &Board) {
    let chore_or_sleep = || {
        if !board.chore.read().unwrap().as_ref().is_some_and(|chore| chore()) {
            thread::park();
        }
    };
    let mut seen = 0;
    loop {
        wait(|| board.posted.load(Ordering::Acquire) != seen, chore_or_sleep);
        seen = board.posted.load(Ordering::Acquire);
        if board.closed.load(Ordering::Relaxed) {
            return;
        }
        let job = board.job.read().unwrap().clone();
        job.inspect(|job| job.work());
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.board.closed.store(true, Ordering::Relaxed);
        self.board.posted.fetch_add(1, Ordering::Release);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            worker.join().ok();
        }
    }
}
