//! The random weights.

use std::path::Path;

use anyhow::{Result, ensure};
use pronghorn_gguf::{AnyFormat, AnyTensorEntry, Random};

use crate::Shape;
use crate::topics::EMBEDDING;

/// A matrix that has a scale is stored this much larger, which puts it in the middle of its format's range.
const SCALED_GAIN: f32 = 256.0;

/// As in converted checkpoints, the matrices of these formats have a `.scale` tensor.
fn scale_of(tensor: &AnyTensorEntry) -> Option<AnyTensorEntry> {
    let is_scaled =
        matches!(tensor.format, AnyFormat::NVFP4 | AnyFormat::F8_E4M3) && !tensor.name.contains("token_embd");
    let stem = tensor.name.strip_suffix(".weight").filter(|_| is_scaled)?;
    let dims = vec![tensor.dims.get(2).copied().unwrap_or(1)];
    Some(AnyTensorEntry { name: format!("{stem}.scale"), dims, format: AnyFormat::F32 })
}

/// The file depends only on its shape and on this.
#[derive(Clone, Copy, Default)]
pub struct Recipe {
    pub seed: u64,
    /// Usually the embedding outweighs the layers, so that different tokens reach different experts at every depth,
    /// as they do in a trained model. That hides faults inside the layers. If this is set, every block shows in the logits.
    pub sensitive: bool,
}

impl Recipe {
    /// For the rows of a file's tensor from `first_row` on, so that they can be drawn in any order.
    pub(crate) fn random(&self, tensor: usize, first_row: usize) -> Random {
        Random::new(Random::new(self.seed).bits() ^ ((tensor as u64) << 40 | first_row as u64))
    }

    pub(crate) fn embedding_spread(&self) -> f32 {
        if self.sensitive { 0.5 } else { 8.0 }
    }

    fn spread(&self, tensor: &AnyTensorEntry) -> f32 {
        let gain = match tensor.name.as_str() {
            EMBEDDING => return self.embedding_spread(),
            "per_layer_token_embd.weight" => return 1.0,
            "output.weight" => 3.0,
            name if self.sensitive && name.ends_with("attn_output.weight") => 4.0,
            _ => 1.0,
        };
        let gain = if scale_of(tensor).is_some() { SCALED_GAIN * gain } else { gain };
        gain / (tensor.dims[0] as f32).sqrt()
    }

    /// How to draw the values of a tensor that is not a matrix.
    fn special(&self, name: &str) -> Option<fn(&mut Random) -> f32> {
        Some(match (name, self.sensitive) {
            (_, false) if name.ends_with(".ssm_a") => |random| -random.uniform(1.0, 16.0),
            (_, true) if name.ends_with(".ssm_a") => |random| -random.uniform(0.2, 2.0),
            // Its softplus is a step of 0.001 to 0.1.
            _ if name.ends_with(".ssm_dt.bias") => |random| 10f32.powf(random.uniform(-3.0, -1.0)).exp_m1().ln(),
            (_, true) if name.ends_with("attn_q_norm.weight") => |random| random.uniform(1.2, 2.4),
            (_, true) if name.contains("norm") => |random| random.uniform(0.6, 1.4),
            (_, false) if name.contains("norm") => |random| random.uniform(0.9, 1.1),
            _ => return None,
        })
    }
}

impl Shape {
    /// The shape's tensors, and then their scales.
    pub(crate) fn entries(&self) -> Vec<AnyTensorEntry> {
        self.tensors.iter().cloned().chain(self.tensors.iter().filter_map(scale_of)).collect()
    }

    /// A sparse file whose weights are all zero, which is enough to plan for the shape.
    pub fn write_header(&self, path: &Path) -> Result<()> {
        let mut metadata = self.metadata.clone();
        self.vocabulary.write_keys(&mut metadata);
        Ok(pronghorn_gguf::write_header(path, &metadata, &self.entries())?)
    }

    pub fn write(&self, path: &Path, recipe: Recipe) -> Result<()> {
        for AnyTensorEntry { name, format, .. } in &self.tensors {
            ensure!(format.is_float() || recipe.special(name).is_none(), "tensor {name} cannot be {format}");
        }
        let mut metadata = self.metadata.clone();
        self.vocabulary.write_keys(&mut metadata);
        let non_text = self.vocabulary.non_text_tokens();
        let entries = self.entries();
        pronghorn_gguf::write_any_format(path, &metadata, &entries, |index, first_row, bytes| {
            let tensor = &entries[index];
            let mut random = recipe.random(index, first_row);
            match recipe.special(&tensor.name) {
                _ if index >= self.tensors.len() => {
                    tensor.format.fill_floats(bytes, || random.uniform(0.7, 1.3) / SCALED_GAIN)
                }
                Some(draw) => tensor.format.fill_floats(bytes, || draw(&mut random)),
                None => tensor.format.fill_random(bytes, recipe.spread(tensor), &mut random),
            }
            if let Some(topics) = self.topics.filter(|_| tensor.name == EMBEDDING) {
                let fill = |bytes: &mut [u8], random: &mut Random| {
                    tensor.format.fill_random(bytes, recipe.spread(tensor), random)
                };
                topics.share(tensor, first_row, bytes, fill);
            }
            if tensor.name == "output.weight" {
                // With logits of zero these are never drawn, so generation gives valid text and runs to its limit.
                let rows = (first_row..).zip(bytes.chunks_mut(tensor.format.bytes(tensor.dims[0])));
                rows.filter(|(row, _)| non_text.contains(row)).for_each(|(_, bytes)| bytes.fill(0));
            }
        })?;
        Ok(())
    }
}
