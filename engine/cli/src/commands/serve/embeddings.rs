//! Whether the server gives embeddings or reranks, and how.

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, ValueEnum};
use pronghorn_chat::RerankTemplate;
use pronghorn_gguf::{Metadata, Tensor};
use pronghorn_model::Model;
use pronghorn_runtime::Pooling;
use pronghorn_server::{Offer, Reranker};

/// A reranker's file has this beside the model.
pub const CLASSIFIER: &str = "cls.output.weight";

#[derive(Args)]
#[command(next_help_heading = "Embeddings and reranking")]
pub struct EmbeddingFlags {
    /// Serve /v1/embeddings
    #[arg(long, alias = "embedding")]
    embeddings: bool,
    /// Serve /v1/rerank, with a reranker's file
    #[arg(long, alias = "rerank")]
    reranking: bool,
    /// Which tokens' hidden states make an embedding [the file's, or else none]
    #[arg(long, value_enum)]
    pooling: Option<PoolingType>,
    /// -1 is none, 0 scales the largest value to 16 bits, and any other is the p of a p-norm
    #[arg(long, value_name = "N", default_value = "2", value_parser = clap::value_parser!(i64).range(-1..))]
    embd_normalize: i64,
}

/// In the order of their numbers in a file.
#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum PoolingType {
    /// A vector for each token
    None,
    Mean,
    /// The first token
    Cls,
    Last,
    /// As --reranking
    Rank,
}

impl EmbeddingFlags {
    /// None if the server only writes text.
    fn pooling_type(&self, metadata: &Metadata, model: &Model) -> Result<Option<PoolingType>> {
        if self.reranking {
            return Ok(Some(PoolingType::Rank));
        }
        if !self.embeddings || self.pooling.is_some() {
            return Ok(self.pooling.filter(|_| self.embeddings));
        }
        let key = format!("{}.pooling_type", model.architecture);
        let number: usize = metadata.optional(&key)?.unwrap_or(0);
        let stored = PoolingType::value_variants().get(number);
        Ok(Some(*stored.with_context(|| format!("{key} = {number} is not supported; choose one with --pooling"))?))
    }

    pub fn apply(
        &self,
        offer: &mut Offer,
        metadata: &Metadata,
        model: &Model,
        classifier: Option<Tensor>,
    ) -> Result<()> {
        offer.width = model.width;
        offer.embedding_norm = self.embd_normalize;
        match (self.pooling_type(metadata, model)?, classifier) {
            (Some(PoolingType::Rank), Some(classifier)) => {
                ensure!(classifier.dims()[0] == model.width, "tensor {CLASSIFIER} is not as wide as the model");
                offer.reranker = Some(Reranker::new(RerankTemplate::stored(metadata)?, classifier.decode()));
            }
            (Some(PoolingType::Rank), None) => {
                bail!("the file has no {CLASSIFIER} to rerank with; llama.cpp's converter writes it for a reranker")
            }
            (_, Some(_)) => bail!("the file is a reranker's; serve it with --reranking"),
            (Some(PoolingType::None), None) => offer.pooling = Some(Pooling::None),
            (Some(PoolingType::Mean), None) => offer.pooling = Some(Pooling::Mean),
            (Some(PoolingType::Cls), None) => offer.pooling = Some(Pooling::First),
            (Some(PoolingType::Last), None) => offer.pooling = Some(Pooling::Last),
            (None, None) if self.pooling.is_some() => tracing::warn!("--pooling does nothing without --embeddings"),
            (None, None) => {}
        }
        Ok(())
    }
}
