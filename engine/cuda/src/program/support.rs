//! The sizes that the kernels are written for. The CPU takes any.

use pronghorn_model::{DraftBlock, FeedForward, GROUP_SIDE, Limits, Model, Vision};

use crate::layout::padded;
use crate::{Error, Result};

pub fn check(model: &Model, limits: &Limits) -> Result<()> {
    let require =
        |holds: bool, what: &dyn Fn() -> String| holds.then_some(()).ok_or_else(|| Error::Unsupported(what()));
    let matrices = model.matrices().into_iter().chain(model.ngram().map(|ngram| &ngram.table));
    for matrix in matrices {
        require(matrix.columns() % 32 == 0, &|| {
            format!("{}, whose rows are not a multiple of 32 wide,", matrix.name())
        })?;
        let widest = if matrix.name() == model.output.name() || matrix.name().contains("token_embd") {
            0
        } else {
            matrix.rows()
        };
        let indexable = limits.batch_tokens * widest.max(matrix.columns()) < 1 << 30;
        require(indexable, &|| format!("a step of {} tokens with this model", limits.batch_tokens))?;
    }
    require(matches!(model.streams, 1 | 4), &|| format!("a residual of {} streams", model.streams))?;
    for layer in model.attention_layers() {
        require(matches!(layer.head_size, 32 | 64 | 128 | 256), &|| {
            format!("an attention head of {}", layer.head_size)
        })?;
        require(layer.heads <= 16 * layer.kv_heads, &|| "more than 16 query heads to a key head".into())?;
        let indexer_fits = layer
            .indexer
            .as_ref()
            .is_none_or(|indexer| indexer.heads <= 8 && matches!(indexer.head_size, 32 | 64 | 128 | 256));
        require(indexer_fits, &|| "an indexer of these sizes".into())?;
    }
    for net in model.delta_net_layers() {
        require(
            matches!(net.head_size, 32 | 64 | 128)
                && (2..=8).contains(&net.taps)
                && net.value_heads <= 8 * net.key_heads,
            &|| "a DeltaNet of these sizes".into(),
        )?;
    }
    for layer in &model.layers {
        if let FeedForward::Experts(experts) = &layer.feed {
            let count = experts.router.rows();
            require(experts.used < 32 && count <= 1024, &|| format!("choosing {} of {count} experts", experts.used))?;
        }
    }
    let ngram_fits = |ngram: &pronghorn_model::Ngram| {
        ngram.taps > 1 && ngram.size() <= super::ngram::MAX_NGRAM_SIZE && ngram.head_ranges.len() <= 64
    };
    require(model.ngram().is_none_or(ngram_fits), &|| "an n-gram embedding of these sizes".into())
}

pub fn check_draft_block(block: &DraftBlock, trunk: &Model, limits: &Limits) -> Result<()> {
    if padded(trunk.width) != trunk.width {
        return Err(Error::Unsupported(format!("a draft block of width {}", trunk.width)));
    }
    check(&block.after(trunk), limits)
}

pub fn check_encoder(vision: &Vision, tokens: usize) -> Result<()> {
    let sizes_fit = vision.head_size() <= 128
        && vision.output_width().is_multiple_of(32)
        && vision.matrices().iter().all(|matrix| matrix.rows().is_multiple_of(2) && matrix.columns().is_multiple_of(2));
    if !sizes_fit {
        return Err(Error::Unsupported("a vision encoder of these sizes".into()));
    }
    let widest = vision.matrices().iter().map(|matrix| padded(matrix.rows().max(matrix.columns()))).max();
    if tokens == 0 || tokens.saturating_mul(GROUP_SIDE.pow(2) * widest.unwrap_or(0)) >= 1 << 30 {
        return Err(Error::Unsupported(format!("an image of {tokens} tokens")));
    }
    Ok(())
}
