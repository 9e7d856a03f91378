//! The HTTP server. Each dialect's route turns its request into a `generation::Plan`, and that plan's pieces into its
//! own replies. The engine runs on the caller's thread, and no route ever waits for it except to get tokens.

mod admission;
mod blocks;
mod connections;
mod content;
mod engine;
mod error;
mod fields;
mod generation;
mod guard;
mod histogram;
mod images;
mod listen;
mod log;
mod metrics;
mod reply;
mod routes;
mod settings;
mod shutdown;
mod slots;
mod turn;
mod web;

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, OnceLock, mpsc};
use std::time::Duration;

use pronghorn_chat::Guides;
use pronghorn_model::{Backend, BackendError, Limits, PAGE_TOKENS};
use pronghorn_runtime::{Scheduler, Settings};
use tokio::sync::Semaphore;

use admission::{Budget, Lanes};
use connections::Connections;
use engine::Order;
use error::ApiError;
pub use images::{Addresses, ImageOffer};
use listen::Listener;
use metrics::Metrics;
pub use routes::Reranker;
pub use settings::{HttpSettings, Offer};
use shutdown::Shutdown;
use slots::Slots;

/// How long last replies get to reach their clients.
const REPLY_GRACE: Duration = Duration::from_millis(200);
/// Beyond the lanes' threads, each running answer may have one for its grammar.
const MAX_BLOCKING_THREADS: usize = 64;

/// What routes share once the model is loaded.
struct Service {
    offer: Offer,
    guides: Guides,
    limits: Limits,
    vocabulary: usize,
    orders: mpsc::Sender<Order>,
    /// One for each answer that may be running or waiting.
    places: Arc<Semaphore>,
    /// One for each token of an image whose embeddings a request may hold. It is the pool's size, so a request that waits
    /// here would otherwise wait for pages.
    image_room: Arc<Semaphore>,
    metrics: Mutex<Metrics>,
    slots: Slots,
    lanes: Lanes,
    store: routes::Store,
    shutdown: Shutdown,
}

struct Shared {
    http: HttpSettings,
    /// Whether only this machine can connect.
    is_loopback: bool,
    /// In seconds of Unix time.
    started: u64,
    budget: Budget,
    shutdown: Shutdown,
    service: OnceLock<Arc<Service>>,
}

impl Shared {
    fn service(&self) -> Result<Arc<Service>, ApiError> {
        self.service.get().cloned().ok_or_else(|| ApiError::unavailable("Loading model"))
    }
}

pub struct Server {
    runtime: tokio::runtime::Runtime,
    shared: Arc<Shared>,
    address: SocketAddr,
    urls: Vec<String>,
}

impl Server {
    /// Starts listening, and answers 503 until [`Server::serve`] is called. SIGTERM and SIGINT now end the process.
    pub fn bind(http: HttpSettings) -> io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(4)
            .max_blocking_threads(MAX_BLOCKING_THREADS)
            .enable_all()
            .build()?;
        let tls = http.tls.as_ref().map(|(certificates, key)| listen::tls_acceptor(certificates, key)).transpose()?;
        let listeners = runtime.block_on(listen::listen(&http))?;
        let urls = listeners.iter().map(|listener| listener.url(&http)).collect::<io::Result<_>>()?;
        let addresses: Vec<_> = listeners.iter().filter_map(Listener::address).collect();
        let shared = Arc::new(Shared {
            http,
            is_loopback: !addresses.is_empty()
                && addresses.iter().all(|address| address.ip().to_canonical().is_loopback()),
            started: reply::unix_time(),
            budget: Budget::default(),
            shutdown: Shutdown::default(),
            service: OnceLock::new(),
        });
        let connections = Connections::new(routes::router(shared.clone()), tls, shared.http.timeout);
        for listener in listeners {
            runtime.spawn(connections.clone().accept_from(listener));
        }
        runtime.block_on(async { shutdown::on_signals(shared.clone()) })?;
        let address = addresses.first().copied().unwrap_or(([0, 0, 0, 0], 0).into());
        Ok(Self { runtime, shared, address, urls })
    }

    /// The first, if there are several. It is unspecified if there are only Unix sockets.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Serves until a signal comes or the backend fails. Either way, unfinished requests get an error.
    pub fn serve(self, offer: Offer, backend: &mut dyn Backend, settings: Settings) -> Result<(), BackendError> {
        let ((orders, inbox), limits) = (mpsc::channel(), backend.limits());
        let places = Arc::new(Semaphore::new(limits.slots + offer.queue));
        let guides = Guides::new(offer.tokenizer.clone()).with_budget_message(&offer.budget_message);
        let service = Service {
            offer,
            guides,
            limits,
            vocabulary: settings.vocabulary,
            orders,
            places,
            image_room: Semaphore::new(limits.context.max(limits.pages * PAGE_TOKENS)).into(),
            metrics: Mutex::default(),
            slots: Slots::new(limits.slots),
            lanes: Lanes::default(),
            store: routes::Store::default(),
            shutdown: self.shared.shutdown.clone(),
        };
        let service = self.shared.service.get_or_init(|| service.into());
        self.urls.iter().for_each(|url| tracing::info!("listening on {url}"));
        // Grammars run on the runtime's threads.
        let entered = self.runtime.enter();
        let outcome = engine::run(
            Scheduler::new(backend, settings),
            (service.orders.clone(), inbox),
            &service.metrics,
            &service.slots,
        );
        drop(entered);
        std::thread::sleep(REPLY_GRACE);
        self.runtime.shutdown_background();
        outcome
    }
}
