//! What the server is told by whoever starts it.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use pronghorn_chat::{Chat, Shape, Tokenizer};
use pronghorn_model::MemoryPlan;
use pronghorn_runtime::{Pooling, Sampler};
use serde_json::{Map, Value};

use crate::{ImageOffer, Reranker};

#[non_exhaustive]
pub struct HttpSettings {
    /// Names or addresses, separated by commas. One that ends in `.sock` is the path of a Unix socket.
    pub host: String,
    pub port: u16,
    /// With none, every request is let in.
    pub api_keys: Vec<String>,
    /// Origins, `localhost` for any port of this machine, or `*`.
    pub cors_origins: Vec<String>,
    /// Unset, browsers are told `GET, POST`, and that they may send the headers that they ask to.
    pub cors_methods: Option<String>,
    pub cors_headers: Option<String>,
    pub cors_credentials: bool,
    /// Public names by which a server on loopback may be reached, as through a proxy, or `*`.
    pub allowed_hosts: Vec<String>,
    /// Comes before every route. It is empty, or starts with a slash and does not end with one.
    pub prefix: String,
    /// The files of the certificates and of their key.
    pub tls: Option<(PathBuf, PathBuf)>,
    /// Whether other processes may listen on the same port.
    pub shares_port: bool,
    /// Whether `GET /slots` is served.
    pub slots: bool,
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
            cors_origins: vec!["localhost".into()],
            cors_methods: None,
            cors_headers: None,
            cors_credentials: false,
            allowed_hosts: Vec::new(),
            prefix: String::new(),
            tls: None,
            shares_port: false,
            slots: true,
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
    /// Its other names, and labels for it. Both are only listed.
    pub aliases: Vec<String>,
    pub tags: Vec<String>,
    pub path: String,
    /// The quantisation that its file says it has.
    pub file_type: String,
    pub trained_context: usize,
    /// For the chat page: the device and its room, a line for each fact, and what its memory holds.
    pub placement: Vec<String>,
    pub memory_plan: Option<MemoryPlan>,
    pub tokenizer: Arc<Tokenizer>,
    pub chat: Option<Chat>,
    pub template_variables: Map<String, Value>,
    /// Whether thinking is returned apart from the answer.
    pub parts_thinking: bool,
    /// Whether calls are returned apart from the content.
    pub parts_calls: bool,
    /// Whether a last message of the assistant's is continued.
    pub continues_answers: bool,
    pub shows_control_tokens: bool,
    /// These two are for requests that have none of their own.
    pub stops: Vec<String>,
    pub shape: Shape,
    pub ignores_endings: bool,
    /// The most tokens of thinking.
    pub thinking_budget: Option<usize>,
    /// Ends thinking whose budget is spent.
    pub budget_message: String,
    pub infills_suffix_first: bool,
    /// Embeddings are served if this is set. They have `width` values, and their norm is numbered as in llama-server.
    pub pooling: Option<Pooling>,
    pub width: usize,
    pub embedding_norm: i64,
    /// A model that has one writes no text.
    pub reranker: Option<Reranker>,
    /// Without it, an image is replaced by a note.
    pub images: Option<ImageOffer>,
    /// Where slots are saved, if they may be.
    pub slot_folder: Option<PathBuf>,
    /// DRY's breakers are the tokens that have one of these in them.
    pub dry_breakers: Vec<String>,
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
            aliases: Vec::new(),
            tags: Vec::new(),
            path,
            file_type: String::new(),
            trained_context,
            placement: Vec::new(),
            memory_plan: None,
            tokenizer: tokenizer.into(),
            chat: None,
            template_variables: Map::new(),
            parts_thinking: true,
            parts_calls: true,
            continues_answers: true,
            shows_control_tokens: false,
            stops: Vec::new(),
            shape: Shape::default(),
            ignores_endings: false,
            thinking_budget: None,
            budget_message: String::new(),
            infills_suffix_first: false,
            pooling: None,
            width: 0,
            embedding_norm: 2,
            reranker: None,
            images: None,
            slot_folder: None,
            dry_breakers: ["\n", ":", "\"", "*"].map(String::from).into(),
            sampler,
            fixed_seed: false,
            max_tokens: usize::MAX,
            reuse_prompts: true,
            queue: 1024,
        }
    }
}
