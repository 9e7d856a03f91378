//! An outside program, written against commit 39dfa8c. If a change breaks it, mend the change and not this file.
//!
//! It builds structs and matches enums exhaustively, as such a program may.

use std::collections::HashMap;
use std::sync::Arc;

use pronghorn_chat::Tokenizer;
use pronghorn_cpu::{CpuBackend, CpuOptions};
use pronghorn_cuda::TablePlace;
use pronghorn_gguf::Gguf;
use pronghorn_model::{
    Backend, BackendError, Batch, Choice, Draw, KernelTime, Limits, MemoryPlan, Model, Output, PAGE_TOKENS, Sampling,
    Sequence, Snapshot,
};
use pronghorn_runtime::{Event, Finish, Request, Sampler, Scheduler, Settings, Wishes, fit};
use pronghorn_server::{HttpSettings, Offer, Server};
use pronghorn_synth::{Recipe, Shape};
use serde_json::{Value, json};

const VOCABULARY: usize = 251;
const LIMITS: Limits = Limits { slots: 2, pages: 8, batch_tokens: 48, batch_outputs: 2, context: 256 };

/// A recurrent model whose next token is the sum of all the tokens so far. It cannot take a token back.
#[derive(Default)]
struct Summing {
    /// For each slot, how many tokens it has seen and their sum.
    slots: [(usize, u32); LIMITS.slots],
}

impl Backend for Summing {
    fn limits(&self) -> Limits {
        LIMITS
    }

    fn step(&mut self, batch: &Batch) -> Result<Vec<Draw>, BackendError> {
        batch.check(&LIMITS, VOCABULARY)?;
        let Batch { sequences, outputs } = batch;
        let mut sums = Vec::new();
        for &Sequence { tokens, position, slot, pages: _ } in sequences {
            let (seen, mut sum) = if position == 0 { (0, 0) } else { self.slots[slot] };
            assert_eq!(seen, position, "the slot's state is of another position");
            for token in tokens {
                sum += token;
                sums.push(sum);
            }
            self.slots[slot] = (position + tokens.len(), sum);
        }
        let draws = outputs.iter().zip(batch.output_rows()).map(|(output, row)| {
            let Output { sequence: _, offset: _, choice, logprobs: _ } = output;
            let token = match choice {
                Choice::Sample { sampling: _, seed: _, edits: _, allowed: _ } => sums[row] % VOCABULARY as u32,
                Choice::Forced(token) => *token,
            };
            Draw { token, logprob: 0.0, top: Vec::new() }
        });
        Ok(draws.collect())
    }

    fn logits(&mut self, _: usize) -> Result<Vec<f32>, BackendError> {
        Err(BackendError::Invalid("this model has no logits".into()))
    }

    fn snapshot(&mut self, slot: usize) -> Result<Snapshot, BackendError> {
        Ok(Snapshot::new(self.slots[slot]))
    }

    fn restore(&mut self, slot: usize, snapshot: &Snapshot) -> Result<(), BackendError> {
        self.slots[slot] = *snapshot.contents(|_| true)?;
        Ok(())
    }

    fn snapshot_bytes(&self) -> usize {
        size_of::<(usize, u32)>()
    }

    fn copy_page(&mut self, _: u32, _: u32) -> Result<(), BackendError> {
        Ok(())
    }

    fn start_profile(&mut self) {}

    fn finish_profile(&mut self) -> Vec<KernelTime> {
        vec![KernelTime { name: "sum".into(), calls: 0, seconds: 0.0, bytes: 0.0 }]
    }
}

fn sums_after(prompt: &[u32], count: usize) -> Vec<u32> {
    let mut tokens = prompt.to_vec();
    for _ in 0..count {
        tokens.push(tokens.iter().sum::<u32>() % VOCABULARY as u32);
    }
    tokens.split_off(prompt.len())
}

/// Runs the prompts together, and returns each one's cached tokens and answer.
fn answers(scheduler: &mut Scheduler, prompts: &[Vec<u32>], count: usize) -> Vec<(usize, Vec<u32>)> {
    let mut sampler = Sampler::default();
    sampler.sampling = Sampling { temperature: 0.0, top_k: 0, top_p: 1.0, min_p: 0.0 };
    let submit = |prompt: &Vec<u32>| scheduler.submit(Request::new(prompt.clone(), count, sampler.clone())).unwrap();
    let ids: Vec<_> = prompts.iter().map(submit).collect();
    let mut answers: HashMap<_, (usize, Vec<u32>)> = HashMap::new();
    while !scheduler.is_idle() {
        for (id, event) in scheduler.step().unwrap().events {
            let answer = answers.entry(id).or_default();
            match event {
                Event::Started { cached } => answer.0 = cached,
                Event::Token(draw) => answer.1.push(draw.token),
                Event::Finished(Finish::Length) => assert_eq!(answer.1.len(), count),
                Event::PromptToken(_) | Event::Finished(Finish::Ending) => panic!("{event:?} was not asked for"),
            }
        }
    }
    ids.iter().map(|id| answers.remove(id).unwrap()).collect()
}

fn small_model() -> (tempfile::TempDir, Gguf) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("small.gguf");
    Shape::small_dense().write(&path, Recipe { seed: 1, sensitive: true }).unwrap();
    (folder, Gguf::open(path).unwrap())
}

#[test]
fn the_scheduler_drives_an_outside_backend() {
    let mut backend = Summing::default();
    let mut scheduler = Scheduler::new(&mut backend, Settings::new(VOCABULARY, true, 1 << 20));
    // These repeat themselves, which would invite drafts.
    let prompts: Vec<Vec<u32>> = (1..4).map(|period| (0..100).map(|index| index % period).collect()).collect();
    for (prompt, (_, answer)) in prompts.iter().zip(answers(&mut scheduler, &prompts, 40)) {
        assert_eq!(answer, sums_after(prompt, 40));
    }

    let follow_up = [&prompts[2][..], &sums_after(&prompts[2], 40), &[7, 8]].concat();
    let (cached, answer) = answers(&mut scheduler, std::slice::from_ref(&follow_up), 5).remove(0);
    assert_eq!(answer, sums_after(&follow_up, 5));
    assert!(cached >= 2 * PAGE_TOKENS, "only {cached} tokens were reused");
}

#[test]
fn the_server_serves_an_outside_backend() {
    let (_folder, file) = small_model();
    let offer = Offer::new("summing".into(), 256, Tokenizer::new(file.metadata()).unwrap(), Sampler::default());
    let mut http = HttpSettings::default();
    http.port = 0;
    let server = Server::bind(http).unwrap();
    let url = format!("http://{}", server.address());
    std::thread::spawn(move || server.serve(offer, &mut Summing::default(), Settings::new(VOCABULARY, true, 0)));

    let agent = ureq::Agent::config_builder().proxy(None).build().new_agent();
    let is_ready = (0..6000).any(|_| {
        std::thread::sleep(std::time::Duration::from_millis(10));
        agent.get(format!("{url}/health")).call().is_ok()
    });
    assert!(is_ready);
    let request = json!({"prompt": [1, 2, 3], "n_predict": 4, "return_tokens": true});
    let mut response = agent.post(format!("{url}/completion")).send(request.to_string()).unwrap();
    let reply: Value = serde_json::from_str(&response.body_mut().read_to_string().unwrap()).unwrap();
    assert_eq!(reply["tokens"], json!([6, 12, 24, 48]));
}

#[test]
fn a_model_is_fitted_and_stepped_by_hand_as_the_scheduler_would() {
    let (_folder, file) = small_model();
    let model = Arc::new(Model::load(&file).unwrap());
    let wishes =
        Wishes { pool: Some(128), slots: Some(1), default_pool: 0, default_slots: 1, context: 128, batch_tokens: 16 };
    let limits = fit(&wishes, usize::MAX, |limits| pronghorn_cpu::plan(&model, limits)).unwrap();
    assert_eq!((limits.slots, limits.pages, limits.context), (1, 2, 128));
    let plan = pronghorn_cpu::plan(&model, &limits);
    let MemoryPlan { weights, ngram_table, cache, state, scratch } = plan;
    assert_eq!(plan.total(), weights + ngram_table + cache + state + scratch);

    let mut backend = CpuBackend::new(model.clone(), limits, CpuOptions::default()).unwrap();
    let mut tokens = vec![5, 6, 7];
    let mut position = 0;
    for _ in 0..4 {
        let sequences = vec![Sequence { tokens: &tokens[position..], position, slot: 0, pages: &[0] }];
        let outputs = vec![Output::greedy(0, tokens.len() - position - 1)];
        let draws = backend.step(&Batch { sequences, outputs }).unwrap();
        position = tokens.len();
        tokens.push(draws[0].token);
    }
    let mut scheduler = Scheduler::new(&mut backend, Settings::of(&model, 0));
    assert_eq!(answers(&mut scheduler, &[tokens[..3].to_vec()], 4)[0].1, tokens[3..]);
}

/// Only compiled, as it needs a card.
#[allow(dead_code)]
fn on_a_gpu(model: Arc<Model>, place: TablePlace) -> Result<(MemoryPlan, Box<dyn Backend>), pronghorn_cuda::Error> {
    let (TablePlace::Device | TablePlace::Host) = place;
    let gpu = pronghorn_cuda::Gpu::open()?;
    let plan = pronghorn_cuda::plan(gpu.card(), &model, &LIMITS, place)?;
    Ok((plan, Box::new(pronghorn_cuda::CudaBackend::new(gpu, model, LIMITS, place)?)))
}
