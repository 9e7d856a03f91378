//! A stack of a chosen size, for libraries that work by recursion.

use std::thread;

/// Runs `work` on a thread of its own. An error says that the thread could not start, or that `work` panicked.
pub fn with_stack<T: Send>(bytes: usize, work: impl FnOnce() -> T + Send) -> Result<T, String> {
    thread::scope(|scope| {
        let started = thread::Builder::new().stack_size(bytes).spawn_scoped(scope, work);
        let thread = started.map_err(|error| format!("there is no memory to work on it ({error})"))?;
        thread.join().map_err(|_| "it could not be processed".into())
    })
}
