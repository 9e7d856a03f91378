//! The HTTP server. Each dialect's route turns its request into a `generation::Plan`, and that plan's pieces into its
//! own replies. The engine runs on the caller's thread, and no route ever waits for it except to get tokens.

mod blocks;
mod connections;
mod engine;
mod error;
mod fields;
mod generation;
mod guard;
mod histogram;
mod metrics;
mod reply;
mod routes;
mod turn;
mod web;

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, OnceLock, mpsc};
use std::time::Duration;

use pronghorn_chat::{Chat, Guides, Tokenizer};
use pronghorn_model::{Backend, BackendError, Limits, MemoryPlan};
use pronghorn_runtime::{Sampler, Scheduler, Settings};
use serde_json::{Map, Value};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Semaphore;

use engine::Order;
use error::ApiError;
use metrics::Metrics;

/// How long a signal waits for the step under way, and how long last replies get to reach their clients.
const STEP_GRACE: Duration = Duration::from_secs(2);
const REPLY_GRACE: Duration = Duration::from_millis(200);

#[non_exhaustive]
pub struct HttpSettings {
    pub host: String,
    pub port: u16,
    /// With none, every request is let in.
    pub api_keys: Vec<String>,
    /// Origins, `localhost` for any port of this machine, or `*`.
    pub cors_origins: Vec<String>,
    pub metrics: bool,
    /// Whether the chat page is served at `/`.
    pub web_page: bool,
    /// For a request's headers to arrive, for its body, and for a client to read on when its reply has backed up.
    pub timeout: Duration,
    pub ping_interval: Option<Duration>,
}

impl Default for HttpSettings {
    fn default() -> Self {
        Self {
            host: "127.0.0.1".into(),
            port: 9931,
            api_keys: Vec::new(),
            cors_origins: vec!["*".into()],
            metrics: false,
            web_page: true,
            timeout: Duration::from_secs(3600),
            ping_interval: Some(Duration::from_secs(30)),
        }
    }
}

/// The model as clients see it, and the defaults of its requests.
#[non_exhaustive]
pub struct Offer {
    pub name: String,
    pub path: String,
    pub trained_context: usize,
    /// For the chat page: the device and its room, a line for each fact, and what its memory holds.
    pub placement: Vec<String>,
    pub memory_plan: Option<MemoryPlan>,
    pub tokenizer: Arc<Tokenizer>,
    pub chat: Option<Chat>,
    pub template_variables: Map<String, Value>,
    /// Whether thinking is returned apart from the answer.
    pub parts_thinking: bool,
    /// The most tokens of thinking.
    pub thinking_budget: Option<usize>,
    pub sampler: Sampler,
    /// Whether the sampler's seed is for every request, rather than a new one for each.
    pub fixed_seed: bool,
    pub max_tokens: usize,
    pub reuse_prompts: bool,
    /// How many answers may wait beyond those that have slots.
    pub queue: usize,
}

impl Offer {
    pub fn new(path: String, trained_context: usize, tokenizer: Tokenizer, sampler: Sampler) -> Self {
        Self {
            name: path.clone(),
            path,
            trained_context,
            placement: Vec::new(),
            memory_plan: None,
            tokenizer: tokenizer.into(),
            chat: None,
            template_variables: Map::new(),
            parts_thinking: true,
            thinking_budget: None,
            sampler,
            fixed_seed: false,
            max_tokens: usize::MAX,
            reuse_prompts: true,
            queue: 1024,
        }
    }
}

/// What routes share once the model is loaded.
struct Service {
    offer: Offer,
    guides: Guides,
    limits: Limits,
    vocabulary: usize,
    orders: mpsc::Sender<Order>,
    /// One for each answer that may be running or waiting.
    places: Arc<Semaphore>,
    metrics: Mutex<Metrics>,
}

struct Shared {
    http: HttpSettings,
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
}

impl Server {
    /// Starts listening, and answers 503 until [`Server::serve`] is called. SIGTERM and SIGINT now end the process.
    pub fn bind(http: HttpSettings) -> io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(4)
            .max_blocking_threads(8)
            .enable_all()
            .build()?;
        let shared = Arc::new(Shared { http, service: OnceLock::new() });
        let address = runtime.block_on(async {
            let listener = connections::listen(&shared.http.host, shared.http.port).await?;
            let address = listener.local_addr()?;
            tokio::spawn(connections::serve(listener, routes::router(shared.clone()), shared.http.timeout));

            let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
            let shared = shared.clone();
            tokio::spawn(async move {
                tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
                if let Some(service) = shared.service.get() {
                    service.orders.send(Order::Stop).ok();
                    tokio::time::sleep(STEP_GRACE).await;
                }
                std::process::exit(0)
            });
            io::Result::Ok(address)
        })?;
        Ok(Self { runtime, shared, address })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Serves until a signal comes or the backend fails. Either way, unfinished requests get an error.
    pub fn serve(self, offer: Offer, backend: &mut dyn Backend, settings: Settings) -> Result<(), BackendError> {
        let ((orders, inbox), limits) = (mpsc::channel(), backend.limits());
        let places = Arc::new(Semaphore::new(limits.slots + offer.queue));
        let guides = Guides::new(offer.tokenizer.clone());
        let service = Service {
            offer,
            guides,
            limits,
            vocabulary: settings.vocabulary,
            orders,
            places,
            metrics: Mutex::default(),
        };
        let service = self.shared.service.get_or_init(|| service.into());
        tracing::info!("listening on http://{}", self.address);
        let outcome = engine::run(Scheduler::new(backend, settings), (service.orders.clone(), inbox), &service.metrics);
        std::thread::sleep(REPLY_GRACE);
        self.runtime.shutdown_background();
        outcome
    }
}
