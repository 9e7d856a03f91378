//! The draft (MTP) block, which the published files of the built-in shapes lack.

use anyhow::{Context, Result, ensure};
use pronghorn_gguf::{AnyFormat, AnyTensorEntry};

use crate::shape::{Shape, layer};

const ARCHITECTURES: [&str; 3] = ["qwen35", "qwen35moe", "qwen4exp"];
const DRAFT_LAYERS_KEY: &str = "nextn_predict_layers";

impl Shape {
    /// Appends a draft block: a layer with the shapes and formats of the last attention layer, and its `nextn` tensors.
    ///
    /// Call it after `keep_layers`. The block comes last in the file, so the trunk's weights do not depend on it.
    pub fn add_draft_block(&mut self) -> Result<()> {
        ensure!(
            ARCHITECTURES.contains(&self.architecture.as_str()),
            "{} has no draft block; only {} have one",
            self.architecture,
            ARCHITECTURES.join(", ")
        );
        ensure!(!self.has_draft_block(), "this shape has a draft block already");
        let block: usize = self.metadata.required(&self.key("block_count"))?;
        let attention_outputs = self.tensors.iter().filter(|tensor| tensor.name.ends_with(".attn_output.weight"));
        let last_attention =
            attention_outputs.filter_map(layer).max().context("a draft block needs an attention layer to copy")?;

        let mut tensors = self.copy_layer(last_attention, block);
        tensors.extend(self.nextn_tensors(block)?);
        let ratios_key = self.key("attention.compress_ratios");
        if let Some(mut ratios) = self.metadata.optional::<Vec<i32>>(&ratios_key)? {
            let ratio = ratios.get(last_attention).with_context(|| format!("{ratios_key} has too few entries"))?;
            ratios.push(*ratio);
            self.metadata.insert(ratios_key, ratios);
        }
        self.metadata.insert(self.key("block_count"), block as u32 + 1);
        self.metadata.insert(self.key(DRAFT_LAYERS_KEY), 1u32);
        self.tensors.extend(tensors);
        Ok(())
    }

    pub(crate) fn has_draft_block(&self) -> bool {
        matches!(self.metadata.optional::<u32>(&self.key(DRAFT_LAYERS_KEY)), Ok(Some(1..)))
    }

    fn copy_layer(&self, from: usize, to: usize) -> Vec<AnyTensorEntry> {
        let prefix = format!("blk.{from}.");
        let copy = |tensor: &AnyTensorEntry| {
            let name = format!("blk.{to}.{}", tensor.name.strip_prefix(&prefix)?);
            Some(AnyTensorEntry { name, dims: tensor.dims.clone(), format: tensor.format })
        };
        self.tensors.iter().filter_map(copy).collect()
    }

    /// What leads into the block's layer and out of it. The embedding and the head are the trunk's.
    fn nextn_tensors(&self, block: usize) -> Result<Vec<AnyTensorEntry>> {
        let width: usize = self.metadata.required(&self.key("embedding_length"))?;
        let streams: usize = self.metadata.optional(&self.key("hyper_connection.count"))?.unwrap_or(1);
        let residual = streams * width;
        let tensor = |name: &str, dims: &[usize], format| AnyTensorEntry {
            name: format!("blk.{block}.nextn.{name}.weight"),
            dims: dims.to_vec(),
            format,
        };
        let mut tensors = vec![
            tensor("eh_proj", &[2 * width, width], AnyFormat::Q8_0),
            tensor("enorm", &[width], AnyFormat::F32),
            tensor("hnorm", &[residual], AnyFormat::F32),
        ];
        match self.metadata.optional::<usize>(&self.key("hyper_connection.low_rank"))? {
            Some(rank) => tensors.extend([
                tensor("hc_head_norm", &[residual], AnyFormat::F32),
                tensor("hc_head_down", &[residual, rank], AnyFormat::Q8_0),
                tensor("hc_head_up", &[rank, residual], AnyFormat::Q8_0),
            ]),
            None => tensors.push(tensor("shared_head_norm", &[width], AnyFormat::F32)),
        }
        Ok(tensors)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each tensor of a layer whose name starts with `start`, less its `blk.N.`.
    fn describe(shape: &Shape, layer: usize, start: &str) -> Vec<String> {
        let prefix = format!("blk.{layer}.");
        let line = |tensor: &AnyTensorEntry| {
            let name = tensor.name.strip_prefix(&prefix).filter(|name| name.starts_with(start))?;
            Some(format!("{name} {:?} {}", tensor.dims, tensor.format))
        };
        shape.tensors.iter().filter_map(line).collect()
    }

    #[test]
    fn the_block_is_the_last_attention_layer_of_a_cut_and_its_own_tensors() {
        let qwen = [
            "nextn.eh_proj.weight [4096, 2048] Q8_0",
            "nextn.enorm.weight [2048] F32",
            "nextn.hnorm.weight [2048] F32",
            "nextn.shared_head_norm.weight [2048] F32",
        ];
        let flash = [
            "nextn.eh_proj.weight [5120, 2560] Q8_0",
            "nextn.enorm.weight [2560] F32",
            "nextn.hnorm.weight [10240] F32",
            "nextn.hc_head_norm.weight [10240] F32",
            "nextn.hc_head_down.weight [10240, 320] Q8_0",
            "nextn.hc_head_up.weight [320, 10240] Q8_0",
        ];
        let cases =
            [("qwen3.6-35b-a3b", &qwen[..], None), ("qwen3.8-flash-next", &flash[..], Some(vec![0, 0, 0, 4, 0, 0, 4]))];
        for (name, own, ratios) in cases {
            // The cut ends in DeltaNet, so its last attention layer is not its last layer.
            let mut shape = Shape::open(name).unwrap();
            shape.keep_layers(6).unwrap();
            shape.set_experts(12).unwrap();
            shape.add_draft_block().unwrap();

            let mut expected = describe(&shape, 3, "");
            expected.extend(own.iter().map(|line| line.to_string()));
            assert_eq!(describe(&shape, 6, ""), expected);
            assert!(describe(&shape, 6, "ffn_down_exps")[0].contains(", 12]"));
            let count = |key| shape.metadata.required::<u32>(&shape.key(key)).unwrap();
            assert_eq!((count("block_count"), count("nextn_predict_layers")), (7, 1));
            assert_eq!(shape.metadata.optional::<Vec<i32>>(&shape.key("attention.compress_ratios")).unwrap(), ratios);
        }
    }

    #[test]
    fn a_block_that_cannot_be_is_refused() {
        let error = Shape::open("qwen3-30b-a3b").unwrap().add_draft_block().unwrap_err();
        assert!(error.to_string().starts_with("qwen3moe has no draft block"), "{error}");

        let mut shape = Shape::open("qwen3.6-35b-a3b").unwrap();
        shape.add_draft_block().unwrap();
        assert!(shape.add_draft_block().unwrap_err().to_string().contains("already"));
        assert!(shape.keep_layers(4).unwrap_err().to_string().contains("cannot be cut"));
    }
}
