//! Threads that spin briefly between jobs and then sleep.
//!
//! The caller works too, and waits only for tasks that another thread has begun. A thread that the system has not
//! scheduled therefore delays nothing, which keeps the pool from collapsing on shared cores.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

const SPIN: Duration = Duration::from_micros(200);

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
        loop {
            let index = self.claimed.fetch_add(1, Ordering::Relaxed);
            if index >= self.count {
                return;
            }
            // SAFETY: a claimed task is unfinished, and `Pool::run` keeps the closure alive until all are finished.
            let task = unsafe { &*self.task };
            if catch_unwind(AssertUnwindSafe(|| task(index))).is_err() {
                self.panicked.store(true, Ordering::Relaxed);
            }
            self.finished.fetch_add(1, Ordering::Release);
        }
    }
}

#[derive(Default)]
struct Board {
    job: Mutex<Option<Arc<Job>>>,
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

    fn run(&self, count: usize, task: &Task) {
        if count < 2 || self.workers.is_empty() {
            return (0..count).for_each(task);
        }
        // SAFETY: only the lifetime changes, and this function does not return while a task is running.
        let task = unsafe { std::mem::transmute::<*const Task<'_>, *const Task<'static>>(task) };
        let job = Arc::new(Job { task, count, claimed: 0.into(), finished: 0.into(), panicked: false.into() });
        *self.board.job.lock().unwrap() = Some(job.clone());
        self.board.posted.fetch_add(1, Ordering::Release);
        self.workers.iter().for_each(|worker| worker.thread().unpark());
        job.work();
        wait(|| job.finished.load(Ordering::Acquire) == count, thread::yield_now);
        assert!(!job.panicked.load(Ordering::Relaxed), "a compute task panicked");
    }
}

fn wait(ready: impl Fn() -> bool, rest: fn()) {
    let start = Instant::now();
    while !ready() {
        if start.elapsed() < SPIN { std::hint::spin_loop() } else { rest() }
    }
}

fn serve(board: &Board) {
    let mut seen = 0;
    loop {
        wait(|| board.posted.load(Ordering::Acquire) != seen, thread::park);
        seen = board.posted.load(Ordering::Acquire);
        if board.closed.load(Ordering::Relaxed) {
            return;
        }
        let job = board.job.lock().unwrap().clone();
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
