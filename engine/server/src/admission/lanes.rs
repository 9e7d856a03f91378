//! Threads for the work before and after the engine's. Work waits only behind other work of its own size.

use std::sync::Arc;

use tokio::sync::Semaphore;

use crate::error::{ApiError, Result};

const SMALL_JSON_BYTES: usize = 64 << 10;
const MEDIUM_JSON_BYTES: usize = 1 << 20;

/// The slower a lane's work, the more memory it takes, and so the fewer threads the lane has.
pub struct Lanes {
    small_json: Lane,
    medium_json: Lane,
    large_json: Lane,
    cheap_grammars: Lane,
    costly_grammars: Lane,
    fetching: Lane,
    images: Lane,
}

pub struct Lane(Arc<Semaphore>);

impl Default for Lanes {
    fn default() -> Self {
        let threads = |count| Lane(Semaphore::new(count).into());
        Self {
            small_json: threads(8),
            medium_json: threads(3),
            large_json: threads(1),
            cheap_grammars: threads(4),
            costly_grammars: threads(1),
            fetching: threads(4),
            images: threads(1),
        }
    }
}

impl Lanes {
    /// For reading or writing this much.
    pub fn for_json(&self, bytes: usize) -> &Lane {
        match bytes {
            _ if bytes <= SMALL_JSON_BYTES => &self.small_json,
            _ if bytes <= MEDIUM_JSON_BYTES => &self.medium_json,
            _ => &self.large_json,
        }
    }

    /// For reading a request whose images may be on other servers.
    pub fn for_fetching(&self) -> &Lane {
        &self.fetching
    }

    /// For decoding and encoding one.
    pub fn for_images(&self) -> &Lane {
        &self.images
    }

    pub fn for_grammar(&self, is_costly: bool) -> &Lane {
        if is_costly { &self.costly_grammars } else { &self.cheap_grammars }
    }
}

impl Lane {
    /// Work that has not begun is dropped if its client hangs up. Work that has begun keeps its thread to the end.
    pub async fn run<T: Send + 'static>(&self, work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
        let turn = self.0.clone().acquire_owned().await.map_err(ApiError::internal)?;
        let task = tokio::task::spawn_blocking(move || {
            let _turn = turn;
            work()
        });
        task.await.map_err(|_| ApiError::internal("the request could not be processed"))?
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn small_work_is_done_while_every_slow_lane_is_stuck() {
        let lanes = Lanes::default();
        let slow = [lanes.for_json(1 << 17), lanes.for_json(1 << 24), lanes.for_grammar(true)];
        let mut stuck = Vec::new();
        for lane in slow.into_iter().cycle().take(60) {
            let (release, wait) = mpsc::channel::<()>();
            let mut work = Box::pin(lane.run(move || Ok(wait.recv().is_err())));
            assert!((&mut work).now_or_never().is_none());
            stuck.push((release, work));
        }
        assert!(slow.iter().all(|lane| lane.0.available_permits() == 0));
        assert_eq!(lanes.for_json(100).run(|| Ok(1)).await.unwrap(), 1);
        assert_eq!(lanes.for_grammar(false).run(|| Ok(2)).await.unwrap(), 2);
    }
}
