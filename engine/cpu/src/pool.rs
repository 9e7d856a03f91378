//! Threads that spin briefly between jobs and then sleep.
//!
//! The caller works too, and waits only for tasks that another thread has begun. A thread that the system has not
//! scheduled therefore delays nothing, which keeps the pool from collapsing on shared cores. For the same
//! reason, threads that have no job can do chores.

use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, RwLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::board::{Board, Task};

const SPIN: Duration = Duration::from_micros(200);
/// Values that are worth handing to another thread for a simple pass over them.
const TASK_VALUES: usize = 1 << 15;

/// Does a short piece of work, and says whether there may be more.
type Chore = dyn Fn() -> bool + Send + Sync;

/// What the caller shares with the workers.
struct Shared {
    board: Board,
    chore: RwLock<Option<Box<Chore>>>,
    closed: AtomicBool,
}

pub struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
}

impl Pool {
    pub fn new(threads: usize) -> std::io::Result<Self> {
        let shared = Shared { board: Board::new(threads.max(1)), chore: RwLock::default(), closed: false.into() };
        let mut pool = Self { shared: shared.into(), workers: Vec::new() };
        for number in 1..threads {
            let shared = pool.shared.clone();
            pool.workers.push(thread::Builder::new().name("compute".into()).spawn(move || serve(&shared, number))?);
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
        *self.shared.chore.write().unwrap() = Some(Box::new(chore));
        self.wake_workers();
    }

    fn wake_workers(&self) {
        self.workers.iter().for_each(|worker| worker.thread().unpark());
    }

    fn run(&self, count: usize, task: &Task) {
        if count < 2 || self.workers.is_empty() {
            return (0..count).for_each(task);
        }
        let mut waiting_since = None;
        let pause = || {
            let waited = waiting_since.get_or_insert_with(Instant::now).elapsed();
            if waited < SPIN { std::hint::spin_loop() } else { thread::yield_now() }
        };
        self.shared.board.run(count, task, || self.wake_workers(), pause);
    }
}

/// Lets each task clear its own share of a result, which one thread would take too long over.
pub fn zeroed(values: &mut [MaybeUninit<f32>]) -> &mut [f32] {
    values.fill(MaybeUninit::new(0.0));
    // SAFETY: all have just been written.
    unsafe { values.assume_init_mut() }
}

fn serve(shared: &Shared, number: usize) {
    let do_chore = || shared.chore.read().unwrap().as_ref().is_some_and(|chore| chore());
    let mut waiting_since = Instant::now();
    while !shared.closed.load(Ordering::Relaxed) {
        if shared.board.has_tasks_for(number) {
            shared.board.work(number);
            waiting_since = Instant::now();
        } else if waiting_since.elapsed() < SPIN {
            std::hint::spin_loop();
        } else if !do_chore() {
            thread::park();
            // The job that woke it may be over, but the next will come soon.
            waiting_since = Instant::now();
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.closed.store(true, Ordering::Relaxed);
        self.wake_workers();
        self.workers.drain(..).for_each(|worker| drop(worker.join()));
    }
}

#[cfg(test)]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};
    use std::sync::atomic::AtomicUsize;

    use super::*;

    #[test]
    fn every_task_runs_once_even_if_jobs_are_nested_or_come_from_two_threads() {
        let pool = Pool::new(5).unwrap();
        let post_jobs = || {
            for count in (0..3000).map(|job| job % 23) {
                let calls = AtomicUsize::new(0);
                let sums = pool.map(0..count, |outer| {
                    calls.fetch_add(1, Ordering::Relaxed);
                    pool.map(0..outer % 4, |inner| inner + 1).into_iter().sum::<usize>()
                });
                assert_eq!(calls.into_inner(), count);
                assert_eq!(sums, Vec::from_iter([0, 1, 3, 6].into_iter().cycle().take(count)));
            }
        };
        thread::scope(|scope| {
            scope.spawn(post_jobs);
            post_jobs();
        });
    }

    #[test]
    fn a_panic_in_a_task_reaches_the_caller_and_spoils_no_later_job() {
        let pool = Pool::new(3).unwrap();
        assert!(catch_unwind(AssertUnwindSafe(|| pool.map(0..9, |index| assert_ne!(index, 7)))).is_err());
        assert_eq!(pool.map(0..4, |index| 2 * index), [0, 2, 4, 6]);
    }
}
