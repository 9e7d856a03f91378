//! Routing that depends on the subject, as a trained router's does.
//!
//! A trained model keeps to some experts while the subject stays the same, and a cache of experts lives on that. Random
//! weights get the habit if the embeddings of a topic's tokens have some columns in common.

use anyhow::{Result, ensure};
use pronghorn_gguf::{AnyTensorEntry, Random};

use crate::Shape;

/// A topic is this many neighbouring token ids.
pub const TOPIC_TOKENS: usize = 1024;
/// A whole number of blocks in every format.
const RUN_COLUMNS: usize = 256;
pub(crate) const EMBEDDING: &str = "token_embd.weight";

/// Both count runs of an embedding's columns.
#[derive(Clone, Copy)]
pub(crate) struct Topics {
    common: usize,
    topical: usize,
}

impl Shape {
    /// Of an embedding's runs of 256 columns, the first `common` become the same for all tokens, and the next `topical`
    /// the same within each topic.
    pub fn set_topics(&mut self, common: usize, topical: usize) -> Result<()> {
        let width: usize = self.metadata.required(&self.key("embedding_length"))?;
        let runs = width / RUN_COLUMNS;
        ensure!(common.saturating_add(topical) <= runs, "an embedding of this shape has only {runs} runs for topics");
        self.topics = Some(Topics { common, topical });
        Ok(())
    }
}

impl Topics {
    /// Overwrites the shared columns in rows of the embedding. `fill` draws random blocks.
    pub fn share(
        self,
        tensor: &AnyTensorEntry,
        first_row: usize,
        rows: &mut [u8],
        fill: impl Fn(&mut [u8], &mut Random),
    ) {
        let run_bytes = tensor.format.bytes(RUN_COLUMNS);
        for (token, row) in (first_row..).zip(rows.chunks_mut(tensor.format.bytes(tensor.dims[0]))) {
            let (common, rest) = row.split_at_mut(self.common * run_bytes);
            let topic = (token / TOPIC_TOKENS) as u64;
            fill(common, &mut Random::new(0));
            fill(&mut rest[..self.topical * run_bytes], &mut Random::new(1 + topic));
        }
    }
}

#[cfg(test)]
mod tests {
    use pronghorn_gguf::Gguf;

    use super::*;
    use crate::Recipe;

    #[test]
    fn tokens_share_some_columns_with_all_and_more_with_their_topic() {
        let mut shape = Shape::open("qwen3-30b-a3b").unwrap();
        shape.keep_layers(1).unwrap();
        shape.set_experts(8).unwrap();
        shape.set_vocabulary(2100).unwrap();
        assert!(shape.set_topics(5, 4).unwrap_err().to_string().contains("only 8 runs"));
        shape.set_topics(1, 3).unwrap();
        let file = tempfile::NamedTempFile::new().unwrap();
        shape.write(file.path(), Recipe::default()).unwrap();

        let embedding = Gguf::open(file.path()).unwrap().tensor(EMBEDDING).unwrap().decode();
        let runs = |token: usize| embedding[token * 2048..][..2048].chunks(RUN_COLUMNS);
        let shared = |a, b| runs(a).zip(runs(b)).map(|(a, b)| u8::from(a == b)).collect::<Vec<_>>();
        assert_eq!(shared(1024, 2047), [1, 1, 1, 1, 0, 0, 0, 0]);
        assert_eq!(shared(1023, 1024), [1, 0, 0, 0, 0, 0, 0, 0]);
    }
}
