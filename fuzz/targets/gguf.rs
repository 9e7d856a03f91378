//! The GGUF reader, and the loaders of what it reads.

#![no_main]

use pronghorn_gguf::Gguf;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let path = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&path, input).unwrap();
    if let Ok(file) = Gguf::open_any_format(&path) {
        file.tensors().iter().take(4).for_each(|tensor| drop(tensor.decode()));
        pronghorn_model::Model::load(&file).ok();
        pronghorn_chat::Tokenizer::new(file.metadata()).ok();
    }
});
