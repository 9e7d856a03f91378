//! From a GGUF file to a [`DraftBlock`]: the model's own file, or a sidecar that holds only the block.

use pronghorn_gguf::Gguf;

use super::{Architecture, LoadError, Result, Source, blocks};
use crate::{DraftBlock, Entry, Mixer, Model};

impl DraftBlock {
    /// None if the file has no block. A sidecar's copies of the trunk's embedding and head are left unread.
    pub fn load(file: &Gguf, trunk: &Model) -> Result<Option<Self>> {
        let name: String = file.metadata().required("general.architecture")?;
        require_same("architecture", &name, &trunk.architecture)?;
        let architecture = Architecture::named(&name)?;
        let source = &Source::new(file, architecture.name)?;
        let count = source.optional::<usize>("nextn_predict_layers")?.unwrap_or(0);
        if count == 0 {
            return Ok(None);
        }
        if architecture.hybrid.is_none() || count > 1 {
            return Err(LoadError::Unsupported(format!("drafting with {count} blocks in a {name} model")));
        }
        super::refuse_features(source, architecture)?;
        let index = source.size("block_count")? - 1;
        require_same("number of trunk layers", &index, &trunk.layers.len())?;
        require_same("width", &source.width, &trunk.width)?;
        require_same("number of residual streams", &source.streams, &trunk.streams)?;
        require_same(
            "rotary frequencies",
            &super::rope::rotation(source, architecture)?.frequencies,
            &trunk.rotation.frequencies,
        )?;
        if let Some(embedding) = file.tensor("token_embd.weight") {
            require_same("vocabulary", &embedding.dims().get(1).copied().unwrap_or(1), &trunk.vocabulary)?;
        }

        let layer = super::layer(source, architecture, index, false)?;
        if let (Mixer::Attention(own), Some(trunks)) = (&layer.mixer, trunk.attention_layers().next()) {
            let heads = [own, trunks].map(|attention| [attention.heads, attention.kv_heads, attention.head_size]);
            require_same("query heads, KV heads and head size", &heads[0], &heads[1])?;
        }
        let prefix = format!("blk.{index}.nextn");
        let vector = |name: &str, size: usize| source.vector(&format!("{prefix}.{name}.weight"), &[size]);
        let has = |name: &str| source.has(&format!("{prefix}.{name}"));
        let matrix = |name: &str, columns, rows| source.matrix(&format!("{prefix}.{name}"), columns, rows);
        let embedding =
            has("embed_tokens").then(|| source.embedding(&format!("{prefix}.embed_tokens"), trunk.vocabulary));
        let output = has("shared_head_head").then(|| matrix("shared_head_head", trunk.width, trunk.vocabulary));
        let block = Self {
            embedding: embedding.transpose()?.unwrap_or_else(|| trunk.embedding.clone()),
            embedding_norm: vector("enorm", trunk.width)?,
            hidden_norm: vector("hnorm", trunk.streams * trunk.width)?,
            projection: matrix("eh_proj", 2 * trunk.width, trunk.width)?,
            layer,
            output_entry: match &trunk.output_entry {
                Entry::Gated(_) => blocks::gated_entry(source, &format!("{prefix}.hc_head"), false)?,
                Entry::Norm(_) if has("shared_head_norm") => Entry::Norm(vector("shared_head_norm", trunk.width)?),
                norm => norm.clone(),
            },
            output: output.transpose()?.unwrap_or_else(|| trunk.output.clone()),
        };
        source.refuse_unread(|block| block == Some(index))?;
        Ok(Some(block))
    }
}

fn require_same<T: PartialEq + std::fmt::Debug>(what: &str, block: &T, trunk: &T) -> Result<()> {
    if block == trunk {
        return Ok(());
    }
    Err(LoadError::Inconsistent(format!(
        "the draft block is for another model: its {what} is {block:?}, not {trunk:?}"
    )))
}
