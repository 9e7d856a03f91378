//! An LLM inference engine for GGUF files.

fn main() {}
