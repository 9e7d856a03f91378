//! The mmproj file that is published beside each of the two hybrids, in F16.

use std::path::Path;

use anyhow::{Result, ensure};
use pronghorn_gguf::{Format, Metadata, TensorEntry};

use crate::{Recipe, Shape};

const LAYERS: usize = 27;
const WIDTH: usize = 1152;
const HIDDEN: usize = 4304;
const HEADS: usize = 16;
const PATCH_SIDE: usize = 16;
const POSITION_SIDE: usize = 48;
/// The patches along each side of a token.
const GROUP_SIDE: usize = 2;
/// llama.cpp's number for a file that is mostly F16.
const FILE_TYPE: u32 = 1;
/// The root mean square of the GELU of a standard normal value.
const GELU_GAIN: f32 = 0.65;
const BIAS_SPREAD: f32 = 0.05;
const POSITION_SPREAD: f32 = 0.5;
const OUTPUT: &str = "mm.2.weight";

pub struct Mmproj {
    layers: usize,
    text_width: usize,
}

impl Shape {
    pub fn mmproj(&self) -> Result<Mmproj> {
        let takes_images = self.metadata.get(&self.key("rope.dimension_sections")).is_some();
        ensure!(takes_images, "{} takes no images, and so has no mmproj", self.architecture);
        Ok(Mmproj { layers: LAYERS, text_width: self.metadata.required(&self.key("embedding_length"))? })
    }
}

impl Mmproj {
    pub fn keep_layers(&mut self, count: usize) -> Result<()> {
        ensure!((1..=LAYERS).contains(&count), "an mmproj takes 1 to {LAYERS} layers");
        self.layers = count;
        Ok(())
    }

    pub fn bytes(&self) -> usize {
        self.tensors().iter().map(TensorEntry::bytes).sum()
    }

    /// A sparse file whose weights are all zero, which is enough to plan for it.
    pub fn write_header(&self, path: &Path) -> Result<()> {
        let tensors: Vec<_> = self.tensors().iter().map(TensorEntry::any).collect();
        Ok(pronghorn_gguf::write_header(path, &self.metadata(), &tensors)?)
    }

    /// An image's tokens come out about as large as the embeddings of a text model of the same recipe.
    pub fn write(&self, path: &Path, recipe: Recipe) -> Result<()> {
        let tensors = self.tensors();
        pronghorn_gguf::write(path, &self.metadata(), &tensors, |index, first_row, bytes| {
            let TensorEntry { name, dims, format } = &tensors[index];
            let mut random = recipe.random(index, first_row);
            let inputs = dims[..dims.len() - 1].iter().product::<usize>() as f32;
            let spread = match name.as_str() {
                _ if name.ends_with(".bias") => BIAS_SPREAD,
                // What else has one dimension is a norm.
                _ if dims.len() == 1 => return format.fill_floats(bytes, || random.uniform(0.9, 1.1)),
                "v.position_embd.weight" => POSITION_SPREAD,
                OUTPUT => recipe.embedding_spread() / GELU_GAIN / inputs.sqrt(),
                _ => inputs.sqrt().recip(),
            };
            format.fill_random(bytes, spread, &mut random);
        })?;
        Ok(())
    }

    fn metadata(&self) -> Metadata {
        let mut metadata = Metadata::default();
        metadata.insert("general.architecture", "clip");
        metadata.insert("general.type", "mmproj");
        metadata.insert("general.name", "mmproj-F16.gguf (synthetic weights)");
        metadata.insert("general.file_type", FILE_TYPE);
        metadata.insert("clip.projector_type", "qwen3vl_merger");
        metadata.insert("clip.has_vision_encoder", true);
        metadata.insert("clip.use_gelu", true);
        for (key, size) in [
            ("block_count", self.layers),
            ("embedding_length", WIDTH),
            ("feed_forward_length", HIDDEN),
            ("attention.head_count", HEADS),
            ("projection_dim", self.text_width),
            ("patch_size", PATCH_SIDE),
            ("spatial_merge_size", GROUP_SIDE),
            ("image_size", POSITION_SIDE * PATCH_SIDE),
        ] {
            metadata.insert(format!("clip.vision.{key}"), size as u32);
        }
        metadata.insert("clip.vision.attention.layer_norm_epsilon", 1e-6f32);
        metadata.insert("clip.vision.image_mean", vec![0.5f32; 3]);
        metadata.insert("clip.vision.image_std", vec![0.5f32; 3]);
        metadata.insert("clip.vision.is_deepstack_layers", vec![false; self.layers]);
        metadata
    }

    fn tensors(&self) -> Vec<TensorEntry> {
        let entry = |name: String, dims: &[usize], format| TensorEntry { name, dims: dims.into(), format };
        let with_bias = |stem: &str, dims: &[usize]| {
            let format = if dims.len() == 1 { Format::F32 } else { Format::F16 };
            let bias = entry(format!("{stem}.bias"), &dims[dims.len() - 1..], Format::F32);
            [entry(format!("{stem}.weight"), dims, format), bias]
        };
        let kernel = [PATCH_SIDE, PATCH_SIDE, 3, WIDTH];
        let joined = GROUP_SIDE.pow(2) * WIDTH;
        let mut tensors = Vec::from(with_bias("v.patch_embd", &kernel));
        tensors.push(entry("v.patch_embd.weight.1".into(), &kernel, Format::F16));
        tensors.push(entry("v.position_embd.weight".into(), &[WIDTH, POSITION_SIDE.pow(2)], Format::F32));
        tensors.extend(with_bias("v.post_ln", &[WIDTH]));
        tensors.extend(with_bias("mm.0", &[joined, joined]));
        tensors.extend(with_bias("mm.2", &[joined, self.text_width]));
        for layer in 0..self.layers {
            for (name, dims) in [
                ("ln1", &[WIDTH][..]),
                ("attn_qkv", &[WIDTH, 3 * WIDTH]),
                ("attn_out", &[WIDTH, WIDTH]),
                ("ln2", &[WIDTH]),
                ("ffn_up", &[WIDTH, HIDDEN]),
                ("ffn_down", &[HIDDEN, WIDTH]),
            ] {
                tensors.extend(with_bias(&format!("v.blk.{layer}.{name}"), dims));
            }
        }
        tensors
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_has_the_published_files_tensors_and_bytes() {
        /// The published files have about this much before their tensors.
        const HEADER_BYTES: std::ops::Range<usize> = 19_000..22_000;
        for (name, published) in [("qwen3.6-35b-a3b", 899_283_680), ("qwen3.8-flash-next", 904_004_000)] {
            let mmproj = Shape::open(name).unwrap().mmproj().unwrap();
            assert_eq!(mmproj.tensors().len(), 334);
            assert!(HEADER_BYTES.contains(&(published - mmproj.bytes())), "{name}: {}", mmproj.bytes());
        }
        assert!(Shape::open("qwen3-30b-a3b").unwrap().mmproj().is_err());
    }
}
