//! Files that other programs write in their own ways. A known layout is read as llama.cpp's, and one whose weights mean
//! something else is refused.

use crate::{Metadata, Tensor, Value};

/// Keys that start like this say that the weights are stored rotated.
const ROTATED: &str = "prism.hadamard.";
/// Ollama bundles the vision encoder, its projector and the draft block, under names of its own.
const BUNDLED: [&str; 3] = ["v.", "mm.", "mtp."];

pub fn standardise(metadata: &mut Metadata, tensors: &mut Vec<Tensor>) -> Result<(), String> {
    if let Some((key, _)) = metadata.iter().find(|(key, _)| key.starts_with(ROTATED)) {
        return Err(format!("{key} marks weights that are stored rotated, which is not supported"));
    }
    let architecture = metadata.optional::<String>("general.architecture").ok().flatten();
    match architecture.as_deref() {
        Some(architecture @ ("qwen35" | "qwen35moe")) => from_ollama(architecture, metadata, tensors),
        _ => Ok(()),
    }
}

/// Changes nothing in a file of llama.cpp's.
fn from_ollama(architecture: &str, metadata: &mut Metadata, tensors: &mut Vec<Tensor>) -> Result<(), String> {
    tensors.retain(|tensor| !BUNDLED.iter().any(|prefix| tensor.name().starts_with(prefix)));
    for tensor in tensors.iter_mut().filter(|tensor| tensor.name().ends_with(".ssm_dt")) {
        tensor.rename(format!("{}.bias", tensor.name()));
    }

    // The key heads are listed by layer, with none in the recurrent ones.
    let key = format!("{architecture}.attention.head_count_kv");
    if !matches!(metadata.get(&key), Some(Value::Array(_))) {
        return Ok(());
    }
    let by_layer: Vec<u32> = metadata.required(&key).map_err(|error| error.to_string())?;
    let heads = by_layer.iter().copied().max().unwrap_or(0);
    if by_layer.iter().any(|&count| count != 0 && count != heads) {
        return Err(format!("{key} differs between layers of attention, which is not supported"));
    }
    let recurrent: Vec<bool> = by_layer.iter().map(|&count| count == 0).collect();
    if recurrent.contains(&true) {
        metadata.insert(format!("{architecture}.attention.recurrent_layers"), recurrent);
    }
    metadata.insert(key, heads);
    Ok(())
}
