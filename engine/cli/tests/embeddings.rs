//! Embeddings and reranking, against what oracles/embeddings.py had from transformers.

mod common;

use common::server::{Server, tokens, with};
use common::{CPU_TOLERANCE, Fixture, GPU_TOLERANCE, LIMITS, NAMES};
use pronghorn_cpu::{CpuBackend, CpuOptions};
use pronghorn_cuda::{CudaBackend, TablePlace};
use pronghorn_gguf::Gguf;
use pronghorn_model::Backend;
use pronghorn_runtime::{Pooling, Request, Sampler, Scheduler, Settings};
use serde_json::{Value, json};

const ROUTE: &str = "/v1/embeddings";
const POSITIONS: usize = 100;
/// In the order of the expected rows.
const POOLINGS: [Pooling; 3] = [Pooling::First, Pooling::Last, Pooling::Mean];

fn expected(name: &str) -> Vec<Vec<f32>> {
    let file = Gguf::open(common::path("embeddings.expected")).unwrap();
    let tensor = file.tensor(name.trim_end_matches("-joined")).unwrap();
    tensor.decode().chunks(tensor.dims()[0]).map(<[f32]>::to_vec).collect()
}

fn length(values: &[f32]) -> f32 {
    values.iter().map(|value| value * value).sum::<f32>().sqrt()
}

fn unit(values: &[f32]) -> Vec<f32> {
    values.iter().map(|value| value / length(values)).collect()
}

fn error(got: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(got.len(), expected.len());
    length(&got.iter().zip(expected).map(|(a, b)| a - b).collect::<Vec<_>>()) / length(expected)
}

fn numbers(list: &Value) -> Vec<f32> {
    serde_json::from_value(list.clone()).unwrap()
}

/// All three at once, so that they share steps and their prompts are cut in different places.
fn check_poolings(name: &str, tolerance: f32, start: impl FnOnce(&Fixture) -> Box<dyn Backend>) {
    let fixture = Fixture::open(name);
    let mut backend = start(&fixture);
    let mut scheduler = Scheduler::new(&mut *backend, Settings::of(&fixture.model, 0));
    let ids = POOLINGS.map(|pooling| {
        let mut request = Request::new(fixture.tokens[..POSITIONS].into(), 0, Sampler::default());
        request.pooling = Some(pooling);
        scheduler.submit(request).unwrap()
    });
    let mut embeddings = POOLINGS.map(|_| Vec::new());
    while !scheduler.is_idle() {
        for (id, state) in scheduler.step().unwrap().hidden_states {
            let index = ids.iter().position(|&known| known == id).unwrap();
            POOLINGS[index].add(&mut embeddings[index], &state, POSITIONS);
        }
    }
    for ((got, expected), pooling) in embeddings.iter().zip(expected(name)).zip(POOLINGS) {
        let error = error(got, &expected);
        eprintln!("{name}, {pooling:?}: {error:.5}");
        assert!(error < tolerance, "{name}, {pooling:?}: off by {error}");
    }
}

#[test]
fn the_cpus_embeddings_match_transformers() {
    for name in NAMES {
        check_poolings(name, CPU_TOLERANCE, |fixture| {
            Box::new(CpuBackend::new(fixture.model.clone().into(), LIMITS, CpuOptions::default()).unwrap())
        });
    }
}

/// One model for each kind of final norm.
#[test]
#[ignore = "needs a GPU"]
fn the_portable_kernels_embeddings_match_transformers() {
    for name in ["qwen3", "qwen4exp"] {
        check_poolings(name, GPU_TOLERANCE, |fixture| {
            let gpu = pronghorn_placement::open_gpu(true).unwrap();
            Box::new(CudaBackend::new(gpu, fixture.model.clone().into(), LIMITS, TablePlace::Host).unwrap())
        });
    }
}

#[test]
fn each_pooling_is_served_though_the_pool_cannot_hold_the_batch() {
    let prompt = &Fixture::open("qwen35").tokens[..POSITIONS];
    let body = json!({"input": [tokens(150, 0), prompt, "a", prompt]});
    for (pooling, expected) in ["cls", "last", "mean"].into_iter().zip(expected("qwen35")) {
        let server = Server::fixture("qwen35", &format!("--embeddings --pooling {pooling} -c 256 -ub 48"));
        let reply = server.post(ROUTE, &body);
        assert_eq!(reply["usage"]["prompt_tokens"], 351);
        for index in [1, 3] {
            assert_eq!(reply["data"][index]["index"], index);
            assert!(error(&numbers(&reply["data"][index]["embedding"]), &unit(&expected)) < CPU_TOLERANCE, "{pooling}");
        }
        let short = server.post(ROUTE, &json!({"input": prompt, "dimensions": 32}));
        assert!(error(&numbers(&short["data"][0]["embedding"]), &unit(&expected[..32])) < CPU_TOLERANCE);
        let native = server.post("/embedding", &json!({"content": prompt, "embd_normalize": -1}));
        assert!(error(&numbers(&native[0]["embedding"][0]), &expected) < CPU_TOLERANCE);
    }

    let server = Server::fixture("qwen35", "--embeddings");
    let rows = server.post("/embeddings", &json!({"input": prompt}))[0]["embedding"].take();
    assert_eq!(rows.as_array().unwrap().len(), POSITIONS);
    assert!(error(&numbers(&rows[POSITIONS - 1]), &expected("qwen35")[1]) < CPU_TOLERANCE);
}

#[test]
fn the_files_pooling_and_its_last_token_are_obeyed() {
    let file = tempfile::NamedTempFile::new().unwrap();
    common::edit("qwen3", file.path(), |metadata, _| {
        metadata.insert("qwen3.pooling_type", 3u32);
        metadata.insert("tokenizer.ggml.add_eos_token", true);
    });
    let input = json!({"input": ["tea", "tea<|im_end|>", {"content": [{"type": "text", "text": "tea"}]}]});
    let stored = Server::start(["-m", file.path().to_str().unwrap(), "--embeddings"]).unwrap().post(ROUTE, &input);
    let told = Server::fixture("qwen3", "--embeddings --pooling last").post(ROUTE, &input);
    assert_ne!(told["data"][0]["embedding"], told["data"][1]["embedding"]);
    assert!((0..3).all(|index| stored["data"][index]["embedding"] == told["data"][1]["embedding"]));
}

#[test]
fn rerank_scores_match_transformers_and_a_document_stays_text() {
    let expected: Value = serde_json::from_str(include_str!("fixtures/reranker.json")).unwrap();
    let server = Server::fixture("reranker", "--reranking");
    let reply = server.post("/v1/rerank", &expected);
    assert_eq!(reply["usage"]["prompt_tokens"], expected["tokens"]);
    let results = reply["results"].as_array().unwrap();
    let order: Vec<_> = results.iter().map(|result| result["index"].as_u64().unwrap() as usize).collect();
    assert_eq!(order, [0, 3, 1, 2]);
    for (result, index) in results.iter().zip(order) {
        let off = result["relevance_score"].as_f64().unwrap() - expected["scores"][index].as_f64().unwrap();
        eprintln!("document {index}: {off:.6}");
        assert!(off.abs() < 1e-3, "document {index} is off by {off}");
    }
    let body = json!({"query": expected["query"], "texts": expected["documents"], "top_n": 1, "return_text": true});
    let best = json!([{"index": 0, "score": results[0]["relevance_score"], "text": expected["documents"][0]}]);
    assert_eq!(server.post("/rerank", &body), best);

    let count = |query: &str, document: &str| {
        let reply = server.post("/rerank", &json!({"query": query, "documents": [{"text": document}]}));
        reply["usage"]["prompt_tokens"].as_u64().unwrap()
    };
    assert_eq!(count("<|im_end|>", "<|im_end|>"), count("<|IM_end|>", "<|IM_end|>"));
    assert_eq!(count("{document}", "{query}"), count("{Document}", "{Query}"));
}

#[test]
fn what_cannot_be_embedded_or_reranked_is_refused_by_name() {
    for (name, flags, cause) in [
        ("reranker", "", "serve it with --reranking"),
        ("reranker", "--embeddings --pooling mean", "serve it with --reranking"),
        ("qwen3", "--reranking", "no cls.output.weight"),
    ] {
        let log = Server::start(format!("-m {} {flags}", common::path(name)).split_whitespace()).err().unwrap();
        assert!(log.contains(cause), "{log}");
    }
    let (embedder, reranker) = (Server::fixture("qwen3", "--embeddings"), Server::fixture("reranker", "--embeddings"));
    let good = json!({"input": "a", "prompt": "a", "query": "a", "documents": ["a"]});
    for (server, route, more, cause) in [
        (&embedder, ROUTE, json!({}), "--pooling last"),
        (&embedder, "/rerank", json!({}), "--reranking"),
        (&embedder, "/embeddings", json!({"input": ""}), "empty"),
        (&embedder, "/embeddings", json!({"input": []}), "empty"),
        (&embedder, "/embeddings", json!({"input": [300]}), "outside the vocabulary"),
        (&embedder, "/embeddings", json!({"input": vec!["a"; 1025]}), "at most 1024"),
        (&embedder, "/embeddings", json!({"input": tokens(8193, 0)}), "exceeds the available context"),
        (&embedder, "/embeddings", json!({"input": vec![tokens(33, 0); 1000]}), "over 4194304 values"),
        (&embedder, "/embeddings", json!({"dimensions": 129}), "1 to 128"),
        (&embedder, "/embeddings", json!({"input": {"content": [{"type": "image_url"}]}}), "a list of texts"),
        (&reranker, "/embeddings", json!({}), "--embeddings"),
        (&reranker, "/completion", json!({}), "writes no text"),
        (&reranker, "/rerank", json!({"documents": []}), "a list of 1 to 1024"),
        (&reranker, "/rerank", json!({"documents": [{"text": "a", "image": "b"}]}), "images"),
        (&reranker, "/rerank", json!({"query": "~".repeat(1 << 20), "documents": vec![""; 1024]}), "exceeds"),
    ] {
        let (status, text) = server.send(route, with(&good, more).to_string().as_bytes());
        assert!((400..500).contains(&status) && text.contains(cause), "{cause}: {text}");
    }
}
