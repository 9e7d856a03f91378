//! The vocabularies and templates of the pinned llama.cpp, which `oracles/llama_cpp.py fetch` provides.

use pronghorn_chat::{Chat, Tokenizer};
use pronghorn_gguf::{Gguf, Metadata};

pub const MODELS: &str = "../../target/oracles/llama.cpp/models";

pub fn vocabulary(name: &str) -> Metadata {
    Gguf::open(format!("{MODELS}/ggml-vocab-{name}.gguf")).expect("run oracles/llama_cpp.py fetch").metadata().clone()
}

/// Qwen2's vocabulary, with padding tokens made into the tags that Qwen3 added.
pub fn qwen() -> Tokenizer {
    let mut keys = vocabulary("qwen2");
    let mut tokens: Vec<String> = keys.required("tokenizer.ggml.tokens").unwrap();
    let mut types: Vec<i32> = keys.required("tokenizer.ggml.token_type").unwrap();
    for (id, tag) in [(151657, "<tool_call>"), (151658, "</tool_call>"), (151667, "<think>"), (151668, "</think>")] {
        (tokens[id], types[id]) = (tag.into(), 4);
    }
    for (id, tag) in [(151652, "<|vision_start|>"), (151653, "<|vision_end|>"), (151655, "<|image_pad|>")] {
        (tokens[id], types[id]) = (tag.into(), 3);
    }
    keys.insert("tokenizer.ggml.tokens", tokens);
    keys.insert("tokenizer.ggml.token_type", types);
    Tokenizer::new(&keys).unwrap()
}

pub fn template(name: &str) -> Chat {
    Chat::new(&std::fs::read_to_string(format!("{MODELS}/templates/{name}.jinja")).unwrap()).unwrap()
}
