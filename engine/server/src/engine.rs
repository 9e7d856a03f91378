//! The loop that owns the scheduler.

use std::collections::HashMap;
use std::sync::{Mutex, mpsc};
use std::time::Instant;

use pronghorn_model::BackendError;
use pronghorn_runtime::{Event, Request, RequestId, Scheduler};
use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::UnboundedSender;

use crate::error::ApiError;
use crate::metrics::Metrics;

pub enum Order {
    Start(Box<Request>, Client),
    Stop,
}

/// The engine never waits for a client: what a slow one has not read is at most its own answer.
pub struct Client {
    /// Dropping the receiver cancels the request.
    pub events: UnboundedSender<Result<Event, ApiError>>,
    pub _place: OwnedSemaphorePermit,
}

pub fn run(
    mut scheduler: Scheduler,
    inbox: mpsc::Receiver<Order>,
    metrics: &Mutex<Metrics>,
) -> Result<(), BackendError> {
    let mut clients = HashMap::new();
    let outcome = work(&mut scheduler, &inbox, &mut clients, metrics);
    if let Err(error) = &outcome {
        clients.values().for_each(|client| drop(client.events.send(Err(ApiError::internal(error)))));
    }
    outcome
}

fn work(
    scheduler: &mut Scheduler,
    inbox: &mpsc::Receiver<Order>,
    clients: &mut HashMap<RequestId, Client>,
    metrics: &Mutex<Metrics>,
) -> Result<(), BackendError> {
    loop {
        let awaited = scheduler.is_idle().then(|| inbox.recv().unwrap_or(Order::Stop));
        for order in awaited.into_iter().chain(inbox.try_iter()) {
            let Order::Start(request, client) = order else { return Ok(()) };
            match scheduler.submit(*request) {
                Ok(id) => drop(clients.insert(id, client)),
                Err(refusal) => drop(client.events.send(Err(refusal.into()))),
            }
        }
        clients.extract_if(|_, client| client.events.is_closed()).try_for_each(|(id, _)| scheduler.cancel(id))?;

        let start = Instant::now();
        let report = scheduler.step()?;
        Metrics::lock(metrics).record(&report, start.elapsed(), scheduler.load());
        for (id, event) in report.events {
            let events = match event {
                // The place is given up first, so that a client which asks again at once finds it free.
                Event::Finished(_) => clients.remove(&id).map(|client| client.events),
                _ => clients.get(&id).map(|client| client.events.clone()),
            };
            events.inspect(|events| drop(events.send(Ok(event))));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use pronghorn_model::{Backend, Batch, Draw, KernelTime, Limits, Snapshot};
    use pronghorn_runtime::{Sampler, Settings};

    use super::*;

    struct Broken;

    fn fault<T>() -> Result<T, BackendError> {
        Err(BackendError::Device("the card fell off the bus".into()))
    }

    impl Backend for Broken {
        fn limits(&self) -> Limits {
            Limits { slots: 1, pages: 1, batch_tokens: 8, batch_outputs: 1, context: 64 }
        }
        fn step(&mut self, _: &Batch) -> Result<Vec<Draw>, BackendError> {
            fault()
        }
        fn logits(&mut self, _: usize) -> Result<Vec<f32>, BackendError> {
            fault()
        }
        fn snapshot(&mut self, _: usize) -> Result<Snapshot, BackendError> {
            fault()
        }
        fn restore(&mut self, _: usize, _: &Snapshot) -> Result<(), BackendError> {
            fault()
        }
        fn snapshot_bytes(&self) -> usize {
            0
        }
        fn copy_page(&mut self, _: u32, _: u32) -> Result<(), BackendError> {
            fault()
        }
        fn start_profile(&mut self) {}
        fn finish_profile(&mut self) -> Vec<KernelTime> {
            Vec::new()
        }
    }

    #[test]
    fn a_device_fault_reaches_running_and_waiting_requests_and_ends_the_engine() {
        let ((orders, inbox), places) = (mpsc::channel(), Arc::new(tokio::sync::Semaphore::new(2)));
        let receivers = [(); 2].map(|()| {
            let (events, receiver) = tokio::sync::mpsc::unbounded_channel();
            let client = Client { events, _place: places.clone().try_acquire_owned().unwrap() };
            orders.send(Order::Start(Request::new(vec![1], 5, Sampler::default()).into(), client)).unwrap();
            receiver
        });
        assert!(run(Scheduler::new(&mut Broken, Settings::new(9, false, 0)), inbox, &Mutex::default()).is_err());
        for mut receiver in receivers {
            let error = receiver.try_recv().unwrap().unwrap_err().body();
            assert!(error["error"]["code"] == 500 && error["error"]["message"] == "the card fell off the bus");
        }
    }
}
