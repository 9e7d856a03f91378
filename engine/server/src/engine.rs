//! The loop that owns the scheduler.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::time::{Duration, Instant};

use pronghorn_chat::Guide;
use pronghorn_model::{BackendError, Mask};
use pronghorn_runtime::{DraftCounts, Event, Guidance, Request, RequestId, Scheduler};
use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::UnboundedSender;

use crate::error::ApiError;
use crate::metrics::Metrics;

/// The next step waits for grammars at most this part of the last step's time. One that takes longer sits the step out.
const PATIENCE: f32 = 1.0 / 8.0;

pub enum Order {
    Start(Box<Request>, Box<Client>),
    /// A guide comes back from the thread that ran it.
    Guided(RequestId, Box<Guided>, Result<Guidance, ApiError>),
    Stop,
}

/// The engine never waits for a client: what a slow one has not read is at most its own answer.
pub struct Client {
    /// Each with its time, as a step's events arrive together and may be read late. Dropping the receiver cancels
    /// the request.
    pub events: UnboundedSender<Result<(Event, Instant), ApiError>>,
    pub guide: Option<Box<Guided>>,
    pub drafts: SharedDrafts,
    pub arrived: Instant,
    pub last_token: Option<Instant>,
    pub _place: OwnedSemaphorePermit,
}

/// An answer's drafts so far. They are counted before the events of their step are sent.
#[derive(Clone, Default)]
pub struct SharedDrafts(Arc<Mutex<DraftCounts>>);

impl SharedDrafts {
    fn add(&self, counts: DraftCounts) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) += counts;
    }

    pub fn total(&self) -> DraftCounts {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A guide, and the size of the model's vocabulary.
pub struct Guided(pub Guide, pub usize);

impl Guided {
    pub fn next(&mut self, drawn: Option<u32>) -> Result<Guidance, ApiError> {
        let words = drawn.map_or(Ok(()), |token| self.0.take(token)).and_then(|()| self.0.allowed());
        Ok(words.map_err(ApiError::invalid)?.map_or(Guidance::Free, |words| Guidance::Once(Mask::new(self.1, &words))))
    }
}

struct Engine<'a> {
    scheduler: Scheduler<'a>,
    orders: mpsc::Sender<Order>,
    clients: HashMap<RequestId, Client>,
    /// The requests whose guides left for other threads in the last step, and are not back.
    awaited: HashSet<RequestId>,
    metrics: &'a Mutex<Metrics>,
}

pub fn run<'a>(
    scheduler: Scheduler<'a>,
    (orders, inbox): (mpsc::Sender<Order>, mpsc::Receiver<Order>),
    metrics: &'a Mutex<Metrics>,
) -> Result<(), BackendError> {
    let mut engine = Engine { scheduler, orders, clients: HashMap::new(), awaited: HashSet::new(), metrics };
    engine.work(&inbox).inspect_err(|error| {
        engine.clients.values().for_each(|client| drop(client.events.send(Err(ApiError::internal(error)))));
    })
}

impl Engine<'_> {
    fn work(&mut self, inbox: &mpsc::Receiver<Order>) -> Result<(), BackendError> {
        // None if the last step found nothing to do.
        let mut deadline: Option<Instant> = None;
        loop {
            let order = match deadline {
                None => Some(inbox.recv().unwrap_or(Order::Stop)),
                Some(_) if self.awaited.is_empty() => inbox.try_recv().ok(),
                Some(deadline) => inbox.recv_timeout(deadline.saturating_duration_since(Instant::now())).ok(),
            };
            deadline.get_or_insert_with(Instant::now);
            match order {
                None => deadline = self.step()?.map(|time| Instant::now() + time.mul_f32(PATIENCE)),
                Some(Order::Stop) => return Ok(()),
                Some(Order::Guided(id, guide, guidance)) => self.guide(id, guide, guidance)?,
                Some(Order::Start(request, client)) => match self.scheduler.submit(*request) {
                    Ok(id) => drop(self.clients.insert(id, *client)),
                    Err(refusal) => drop(client.events.send(Err(refusal.into()))),
                },
            }
        }
    }

    /// Returns the time taken, if there was any work.
    fn step(&mut self) -> Result<Option<Duration>, BackendError> {
        let mut gone = self.clients.extract_if(|_, client| client.events.is_closed());
        gone.try_for_each(|(id, _)| self.scheduler.cancel(id))?;
        drop(gone);
        self.awaited.clear();

        let start = Instant::now();
        let report = self.scheduler.step()?;
        let (time, now) = (start.elapsed(), Instant::now());
        Metrics::lock(self.metrics).record(&report, time, self.scheduler.load());
        for (id, counts) in &report.drafts {
            self.clients.get(id).inspect(|client| client.drafts.add(*counts));
        }
        let finishing: HashSet<_> =
            report.events.iter().filter(|(_, event)| matches!(event, Event::Finished(_))).map(|&(id, _)| id).collect();
        for (id, event) in report.events {
            let Some(client) = self.clients.get_mut(&id) else { continue };
            let (events, mut guide, mut when) = (client.events.clone(), None, now);
            match &event {
                Event::Started { .. } => when = start,
                Event::Token(draw) => {
                    let mut metrics = Metrics::lock(self.metrics);
                    match client.last_token.replace(now) {
                        None => metrics.first_tokens.add(now - client.arrived),
                        Some(last) => metrics.gaps.add(now - last),
                    }
                    guide = client.guide.take().filter(|_| !finishing.contains(&id)).map(|guide| (guide, draw.token));
                }
                // The place is given up first, so that a client which asks again at once finds it free.
                Event::Finished(_) => drop(self.clients.remove(&id)),
                Event::PromptToken(_) => {}
            }
            events.send(Ok((event, when))).ok();
            guide.map_or(Ok(()), |(guide, token)| self.consult(id, guide, token))?;
        }
        Ok((report.sequences > 0).then_some(time))
    }

    /// A grammar runs on another thread, so that it holds up no other stream.
    fn consult(&mut self, id: RequestId, mut guide: Box<Guided>, token: u32) -> Result<(), BackendError> {
        if !guide.0.is_slow_after(token) {
            let guidance = guide.next(Some(token));
            return self.guide(id, guide, guidance);
        }
        self.awaited.insert(id);
        let orders = self.orders.clone();
        rayon::spawn(move || {
            let guidance = guide.next(Some(token));
            orders.send(Order::Guided(id, guide, guidance)).ok();
        });
        Ok(())
    }

    fn guide(
        &mut self,
        id: RequestId,
        guide: Box<Guided>,
        guidance: Result<Guidance, ApiError>,
    ) -> Result<(), BackendError> {
        self.awaited.remove(&id);
        match (guidance, self.clients.get_mut(&id)) {
            (_, None) => {}
            (Ok(guidance), Some(client)) => {
                client.guide = (guidance != Guidance::Free).then_some(guide);
                self.scheduler.guide(id, guidance);
            }
            (Err(error), Some(client)) => {
                client.events.send(Err(error)).ok();
                self.clients.remove(&id);
                self.scheduler.cancel(id)?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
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
            let client = Client {
                events,
                guide: None,
                drafts: SharedDrafts::default(),
                arrived: Instant::now(),
                last_token: None,
                _place: places.clone().try_acquire_owned().unwrap(),
            }
            .into();
            orders.send(Order::Start(Request::new(vec![1], 5, Sampler::default()).into(), client)).unwrap();
            receiver
        });
        assert!(
            run(Scheduler::new(&mut Broken, Settings::new(9, false, 0)), (orders, inbox), &Mutex::default()).is_err()
        );
        for mut receiver in receivers {
            let error = receiver.try_recv().unwrap().unwrap_err().body(crate::error::Style::Plain);
            assert!(error["error"]["code"] == 500 && error["error"]["message"] == "the card fell off the bus");
        }
    }
}
