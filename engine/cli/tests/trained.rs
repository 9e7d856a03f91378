//! Drafting on tiny trained models, whose blocks guess right about as often as a published model's does.

mod common;

use std::sync::Arc;

use common::LIMITS;
use pronghorn_chat::Tokenizer;
use pronghorn_cpu::{CpuBackend, CpuOptions};
use pronghorn_cuda::{CudaBackend, CudaOptions, Gpu};
use pronghorn_gguf::Gguf;
use pronghorn_model::{Backend, DraftBlock, Limits, MAX_TOP_LOGPROBS, Model};
use pronghorn_runtime::{DraftCounts, Drafting, Event, Request, Sampler, Scheduler, Settings};
use serde_json::Value;

const NAMES: [&str; 2] = ["qwen35moe", "qwen4exp"];
const DEPTH: usize = 3;

struct Trained {
    model: Arc<Model>,
    block: Option<Arc<DraftBlock>>,
    prompts: Vec<Vec<u32>>,
    generate: usize,
    /// The share of first drafts that llama.cpp accepts.
    oracle: f64,
}

#[derive(Default)]
struct Served {
    /// In the order of the requests.
    events: Vec<Vec<Event>>,
    drafts: DraftCounts,
    pauses: usize,
}

impl Served {
    fn acceptance(&self) -> f64 {
        self.drafts.accepted as f64 / self.drafts.drafted as f64
    }
}

impl Trained {
    fn open(name: &str) -> Self {
        let file = Gguf::open(common::path(&format!("trained-{name}"))).unwrap();
        let model = Model::load(&file).unwrap();
        let tokenizer = Tokenizer::new(file.metadata()).unwrap();
        let workload: Value = serde_json::from_slice(&std::fs::read("tests/fixtures/trained.json").unwrap()).unwrap();
        let prompts = workload["prompts"].as_array().unwrap();
        let count = |field: &str| workload["llama_cpp"][name][field].as_f64().unwrap();
        Self {
            block: DraftBlock::load(&file, &model).unwrap().map(Arc::new),
            model: model.into(),
            prompts: prompts.iter().map(|prompt| tokenizer.encode_prompt(prompt.as_str().unwrap())).collect(),
            generate: workload["generate"].as_u64().unwrap() as usize,
            oracle: count("accepted") / count("drafted"),
        }
    }

    fn cpu(&self, limits: Limits) -> CpuBackend {
        let mut options = CpuOptions::default();
        options.threads = 1;
        CpuBackend::with_draft_block(self.model.clone(), self.block.clone(), limits, options).unwrap()
    }

    /// Every step drafts to `depth`, whatever that costs.
    fn serve(&self, backend: &mut dyn Backend, depth: usize, sampler: &Sampler) -> Served {
        let mut drafting = Drafting::new(depth, 0);
        drafting.adaptive = false;
        let mut settings = Settings::of(&self.model, usize::MAX);
        settings.drafting = Some(drafting).filter(|_| depth > 0);
        let mut scheduler = Scheduler::new(backend, settings);
        let mut ids = Vec::new();
        for prompt in &self.prompts {
            let mut request = Request::new(prompt.clone(), self.generate, sampler.clone());
            request.logprobs = Some(MAX_TOP_LOGPROBS);
            request.reuse = false;
            ids.push(scheduler.submit(request).unwrap());
        }
        let mut served = Served { events: vec![Vec::new(); ids.len()], ..Served::default() };
        while !scheduler.is_idle() {
            let report = scheduler.step().unwrap();
            served.pauses += report.pauses;
            report.drafts.iter().for_each(|&(_, counts)| served.drafts += counts);
            for (id, event) in report.events {
                served.events[ids.binary_search(&id).unwrap()].push(event);
            }
        }
        served
    }

    fn check_first_drafts(&self, backend: &mut dyn Backend) {
        let mut greedy = Sampler::default();
        greedy.sampling.temperature = 0.0;
        let acceptance = self.serve(backend, 1, &greedy).acceptance();
        println!("{acceptance:.3} of first drafts pass, and {:.3} in llama.cpp", self.oracle);
        assert!(acceptance >= 0.75 && (acceptance - self.oracle).abs() <= 0.03);
    }
}

#[test]
fn the_cpu_accepts_as_many_first_drafts_as_llama_cpp() {
    for trained in NAMES.map(Trained::open) {
        trained.check_first_drafts(&mut trained.cpu(LIMITS));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_gpu_accepts_as_many_first_drafts_as_llama_cpp() {
    for trained in NAMES.map(Trained::open) {
        let mut options = CudaOptions::default();
        options.draft_block = trained.block.clone();
        options.draft_depth = DEPTH;
        let backend = CudaBackend::with_options(Gpu::open().unwrap(), trained.model.clone(), LIMITS, options);
        trained.check_first_drafts(&mut backend.unwrap());
    }
}

#[test]
fn seeded_samples_at_temperature_1_are_the_same_with_drafts_penalties_and_preemption() {
    let mut sampler = Sampler::default();
    sampler.sampling.temperature = 1.0;
    sampler.seed = 7;
    sampler.presence_penalty = 0.2;
    for trained in NAMES.map(Trained::open) {
        let plain = trained.serve(&mut trained.cpu(LIMITS), 0, &sampler);
        let drafted = trained.serve(&mut trained.cpu(Limits { pages: 5, ..LIMITS }), DEPTH, &sampler);
        assert!(drafted.events == plain.events);
        assert!(plain.pauses == 0 && drafted.pauses > 0);
        // Drafts share each position's noise with the sampler. Independent draws would pass far less often.
        assert!(drafted.acceptance() > 0.4, "{}", drafted.acceptance());
    }
}
