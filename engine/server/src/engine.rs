//! The loop that owns the scheduler.

use std::collections::{HashMap, HashSet};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use pronghorn_chat::Guide;
use pronghorn_model::{BackendError, Draw, Mask};
use pronghorn_runtime::{DraftCounts, Event, Guidance, Request, RequestId, Scheduler};
use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::UnboundedSender;

use crate::error::ApiError;
use crate::log::RequestLog;
use crate::metrics::Metrics;
use crate::slots::{Claim, Slots};

/// The next step waits for grammars at most this part of the last step's time. One that takes longer sits the step out.
const PATIENCE: f32 = 1.0 / 8.0;

pub enum Order {
    Start(Box<Request>, Box<Client>),
    /// A guide comes back from the thread that ran it.
    Guided(RequestId, Box<Guided>, Result<Guidance, ApiError>),
    Stop,
}

pub enum Update {
    Event(Event),
    /// So many of the prompt's tokens are cached or computed.
    Progress(usize),
    /// Of one step, before its events.
    Drafts(DraftCounts),
    /// Of the next position that the answer's pooling needs.
    HiddenState(Vec<f32>),
    /// The number under which `/slots` shows the answer.
    Slot(usize),
}

/// The engine never waits for a client: what a slow one has not read is at most its own answer.
pub struct Client {
    /// Each with its time, as a step's events arrive together and may be read late. Dropping the receiver cancels
    /// the request.
    pub updates: UnboundedSender<Result<(Update, Instant), ApiError>>,
    pub guide: Option<Box<Guided>>,
    /// For a client that wants to be told, until its first token.
    pub progress: Option<Progress>,
    /// The claim is used up when the answer starts, and gives it its slot.
    pub claim: Claim,
    pub slot: Option<usize>,
    pub arrived: Instant,
    pub last_token: Option<Instant>,
    pub _image_room: Option<Arc<OwnedSemaphorePermit>>,
    pub _place: OwnedSemaphorePermit,
}

/// In tokens of a prompt.
pub struct Progress {
    pub total: usize,
    pub told: Option<usize>,
}

impl Client {
    fn tell_progress(&mut self, done: usize, when: Instant) {
        let Some(Progress { total, told }) = &mut self.progress else { return };
        let done = done.min(*total);
        // A prompt that was paused may have to start again, and is then silent until it has caught up.
        if Some(done) > *told {
            *told = Some(done);
            self.updates.send(Ok((Update::Progress(done), when))).ok();
        }
    }
}

#[derive(Clone)]
pub struct Guided {
    pub guide: Guide,
    /// The model's, which may be larger than the tokenizer's.
    pub vocabulary: usize,
    pub log: RequestLog,
}

impl Guided {
    pub fn next(&mut self, drawn: Option<u32>) -> Result<Guidance, ApiError> {
        drawn.map_or(Ok(()), |token| self.guide.take(token))?;
        self.guide.take_lapse().inspect(|lapse| self.log.note(lapse));
        Ok(self.guide.allowed()?.map_or(Guidance::Free, |words| Guidance::Once(Mask::new(self.vocabulary, &words))))
    }
}

struct Engine<'a> {
    scheduler: Scheduler<'a>,
    orders: mpsc::Sender<Order>,
    clients: HashMap<RequestId, Client>,
    /// The requests whose guides left for other threads in the last step, and are not back.
    awaited: HashSet<RequestId>,
    metrics: &'a Mutex<Metrics>,
    slots: &'a Slots,
}

pub fn run<'a>(
    scheduler: Scheduler<'a>,
    (orders, inbox): (mpsc::Sender<Order>, mpsc::Receiver<Order>),
    metrics: &'a Mutex<Metrics>,
    slots: &'a Slots,
) -> Result<(), BackendError> {
    let mut engine = Engine { scheduler, orders, clients: HashMap::new(), awaited: HashSet::new(), metrics, slots };
    engine.work(&inbox).inspect_err(|error| {
        engine.clients.values().for_each(|client| drop(client.updates.send(Err(ApiError::internal(error)))));
    })
}

impl Engine<'_> {
    fn work(&mut self, inbox: &mpsc::Receiver<Order>) -> Result<(), BackendError> {
        // None if the last step found nothing to do.
        let mut deadline: Option<Instant> = None;
        // An order that came during the last step.
        let mut heard = None;
        loop {
            let order = match deadline {
                _ if heard.is_some() => heard.take(),
                None => Some(inbox.recv().unwrap_or(Order::Stop)),
                Some(_) if self.awaited.is_empty() => inbox.try_recv().ok(),
                Some(deadline) => inbox.recv_timeout(deadline.saturating_duration_since(Instant::now())).ok(),
            };
            deadline.get_or_insert_with(Instant::now);
            match order {
                None => {
                    let listen = |until: Instant| {
                        heard = inbox.recv_timeout(until.saturating_duration_since(Instant::now())).ok();
                        heard.is_some()
                    };
                    deadline = self.step(listen)?.map(|time| Instant::now() + time.mul_f32(PATIENCE));
                }
                Some(Order::Stop) => return Ok(()),
                Some(Order::Guided(id, guide, guidance)) => self.guide(id, guide, guidance)?,
                Some(Order::Start(request, client)) => match self.scheduler.submit(*request) {
                    Ok(id) => drop(self.clients.insert(id, *client)),
                    Err(refusal) => drop(client.updates.send(Err(refusal.into()))),
                },
            }
        }
    }

    /// Returns the time taken, if there was any work. `listen` is as for [`Scheduler::step_listening`].
    fn step(&mut self, listen: impl FnOnce(Instant) -> bool) -> Result<Option<Duration>, BackendError> {
        let gone: Vec<_> =
            self.clients.iter().filter(|(_, client)| client.updates.is_closed()).map(|(&id, _)| id).collect();
        gone.into_iter().try_for_each(|id| self.cancel(id))?;
        self.awaited.clear();

        let start = Instant::now();
        let report = self.scheduler.step_listening(listen)?;
        let (time, now) = (start.elapsed(), Instant::now());
        if report.prompt_tokens > 0 {
            let (read, decoded) = (report.prompt_tokens, report.decoded_tokens);
            tracing::debug!("a step read {read} prompt tokens and decoded {decoded} in {time:.1?}");
        }
        Metrics::lock(self.metrics).record(&report, time, self.scheduler.load());
        for &(id, counts) in &report.drafts {
            self.clients.get(&id).inspect(|client| drop(client.updates.send(Ok((Update::Drafts(counts), now)))));
        }
        for (id, state) in report.hidden_states {
            if let Some(client) = self.clients.get(&id) {
                client.updates.send(Ok((Update::HiddenState(state), start))).ok();
            }
        }
        let finishing: HashSet<_> =
            report.events.iter().filter(|(_, event)| matches!(event, Event::Finished(_))).map(|&(id, _)| id).collect();
        for (id, event) in report.events {
            let Some(client) = self.clients.get_mut(&id) else { continue };
            let updates = client.updates.clone();
            let tell = |event, when| drop(updates.send(Ok((Update::Event(event), when))));
            match event {
                Event::Started { cached } => {
                    tell(event, start);
                    client.slot = self.slots.take(id, std::mem::take(&mut client.claim));
                    client.slot.inspect(|&slot| drop(updates.send(Ok((Update::Slot(slot), start)))));
                    client.tell_progress(cached, start);
                }
                Event::PromptToken(_) => tell(event, now),
                Event::Token(Draw { token, .. }) => {
                    match client.last_token.replace(now) {
                        None => Metrics::lock(self.metrics).first_tokens.add(now - client.arrived),
                        Some(last) => Metrics::lock(self.metrics).gaps.add(now - last),
                    }
                    client.tell_progress(usize::MAX, now);
                    client.progress = None;
                    client.slot.inspect(|&slot| self.slots.add_token(slot, id, token));
                    tell(event, now);
                    if let Some(guide) = client.guide.take().filter(|_| !finishing.contains(&id)) {
                        self.consult(id, guide, token)?;
                    }
                }
                // The place is given up first, so that a client which asks again at once finds it free.
                Event::Finished(_) => {
                    self.clients.remove(&id);
                    self.slots.release(id);
                    tell(event, now);
                }
            }
        }
        for (id, computed) in self.scheduler.progress() {
            self.clients.entry(id).and_modify(|client| client.tell_progress(computed, now));
        }
        Ok((report.sequences > 0).then_some(time))
    }

    fn cancel(&mut self, id: RequestId) -> Result<(), BackendError> {
        self.clients.remove(&id);
        self.slots.release(id);
        self.scheduler.cancel(id)
    }

    /// A grammar runs on another thread, so that it holds up no other stream.
    fn consult(&mut self, id: RequestId, mut guide: Box<Guided>, token: u32) -> Result<(), BackendError> {
        if !guide.guide.is_slow_after(token) {
            let guidance = guide.next(Some(token));
            return self.guide(id, guide, guidance);
        }
        self.awaited.insert(id);
        let orders = self.orders.clone();
        tokio::task::spawn_blocking(move || {
            let guidance = catch_unwind(AssertUnwindSafe(|| guide.next(Some(token))));
            let guidance = guidance.unwrap_or_else(|_| Err(ApiError::internal("the grammar failed")));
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
                let is_needed = guidance != Guidance::Free || !guide.guide.triggers().is_empty();
                client.guide = is_needed.then_some(guide);
                self.scheduler.guide(id, guidance);
            }
            (Err(error), Some(client)) => {
                client.updates.send(Err(error)).ok();
                self.cancel(id)?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use pronghorn_model::{Backend, Batch, KernelTime, Limits, Snapshot};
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
            let (updates, receiver) = tokio::sync::mpsc::unbounded_channel();
            let client = Client {
                updates,
                guide: None,
                progress: None,
                claim: Claim::default(),
                slot: None,
                arrived: Instant::now(),
                last_token: None,
                _image_room: None,
                _place: places.clone().try_acquire_owned().unwrap(),
            }
            .into();
            orders.send(Order::Start(Request::new(vec![1], 5, Sampler::default()).into(), client)).unwrap();
            receiver
        });
        assert!(
            run(
                Scheduler::new(&mut Broken, Settings::new(9, false, 0)),
                (orders, inbox),
                &Mutex::default(),
                &Slots::new(1)
            )
            .is_err()
        );
        for mut receiver in receivers {
            let error = receiver.try_recv().unwrap().err().unwrap().body(crate::error::Style::Plain);
            assert!(error["error"]["code"] == 500 && error["error"]["message"] == "the card fell off the bus");
        }
    }
}
