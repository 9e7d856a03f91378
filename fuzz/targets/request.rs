//! The readers of requests in every dialect, through a real server in this process. An input is a byte that picks the
//! route, and a body. Whatever the body, the reply must not be a 5xx.

#![no_main]

use std::sync::LazyLock;

use pronghorn_chat::{Chat, Tokenizer};
use pronghorn_cpu::{CpuBackend, CpuOptions};
use pronghorn_gguf::Gguf;
use pronghorn_model::{Limits, Model};
use pronghorn_runtime::{Pooling, Sampler, Settings};
use pronghorn_server::{HttpSettings, Offer, Server};

const MODEL: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../engine/cli/tests/fixtures/llama.gguf");
const TEMPLATE: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/../target/oracles/llama.cpp/models/templates/Qwen3.5-4B.jinja");
const LIMITS: Limits = Limits { slots: 2, pages: 64, batch_tokens: 256, batch_outputs: 256, context: 2048 };
const ROUTES: [&str; 12] = [
    "/v1/chat/completions",
    "/v1/messages",
    "/v1/responses",
    "/v1/completions",
    "/completion",
    "/tokenize",
    "/detokenize",
    "/infill",
    "/v1/embeddings",
    "/embeddings",
    "/apply-template",
    "/v1/messages/count_tokens",
];

static CLIENT: LazyLock<(ureq::Agent, String)> = LazyLock::new(|| {
    let mut http = HttpSettings::default();
    http.port = 0;
    let server = Server::bind(http).unwrap();
    let url = format!("http://{}", server.address());
    std::thread::spawn(move || {
        let file = Gguf::open(MODEL).unwrap();
        let model = Model::load(&file).unwrap();
        let mut offer =
            Offer::new("tiny".into(), LIMITS.context, Tokenizer::new(file.metadata()).unwrap(), Sampler::default());
        offer.chat = Some(Chat::new(&std::fs::read_to_string(TEMPLATE).unwrap()).unwrap());
        (offer.max_tokens, offer.queue) = (4, 2);
        offer.pooling = Some(Pooling::Mean);
        offer.width = model.width;
        let settings = Settings::of(&model, 0);
        let mut options = CpuOptions::default();
        options.threads = 1;
        server.serve(offer, &mut CpuBackend::new(model.into(), LIMITS, options).unwrap(), settings).unwrap();
    });
    let agent: ureq::Agent = ureq::Agent::config_builder().http_status_as_error(false).proxy(None).build().into();
    while agent.get(format!("{url}/health")).call().unwrap().status() != 200 {}
    (agent, url)
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&route, body)) = input.split_first() else { return };
    let (agent, url) = &*CLIENT;
    let mut reply = match agent.post(format!("{url}{}", ROUTES[usize::from(route) % ROUTES.len()])).send(body) {
        // The fuzzer's own timer is a signal.
        Err(ureq::Error::Io(error)) if error.kind() == std::io::ErrorKind::Interrupted => return,
        outcome => outcome.unwrap(),
    };
    std::io::copy(&mut reply.body_mut().as_reader(), &mut std::io::sink()).unwrap();
    assert!(!reply.status().is_server_error());
});
