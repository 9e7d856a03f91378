//! From an mmproj file to a [`Vision`].

use pronghorn_gguf::{Gguf, Tensor};

use super::{LoadError, Result, Source};
use crate::{BiasedMlp, GROUP_SIDE, LayerNorm, Linear, Matrix, Model, Vision, VisionLayer};

const ARCHITECTURE: &str = "clip";
const PROJECTOR: &str = "qwen3vl_merger";

impl Vision {
    pub fn load(file: &Gguf) -> Result<Self> {
        refuse_other_encoders(file)?;
        let source = &Source::new(file, "clip.vision")?;
        refuse_features(source)?;
        let (width, heads, side) = (source.width, source.size("attention.head_count")?, source.size("patch_size")?);
        source.require(width.is_multiple_of(4 * heads), "the encoder's heads must be a multiple of 4 wide")?;

        let positions = source.tensor("v.position_embd.weight")?.dims().get(1).copied().unwrap_or(1);
        let position_side = positions.isqrt();
        source.require(position_side.pow(2) == positions, "the encoder's table of positions is not square")?;
        let joined = GROUP_SIDE.pow(2) * width;
        let vision = Self {
            width,
            heads,
            epsilon: source.number("attention.layer_norm_epsilon", None)?,
            patch_side: side,
            mean: colours(source, "image_mean", |mean| mean.is_finite())?,
            deviation: colours(source, "image_std", |deviation| deviation.is_normal())?,
            min_pixels: source.optional("image_min_pixels")?,
            max_pixels: source.optional("image_max_pixels")?,
            patch_embedding: patch_embedding(source, side)?,
            position_table: source.vector("v.position_embd.weight", &[width, positions])?,
            position_side,
            layers: (0..source.size("block_count")?).map(|index| layer(source, index)).collect::<Result<_>>()?,
            output_norm: norm(source, "v.post_ln")?,
            merger: BiasedMlp {
                up: linear(source, "mm.0", joined, joined)?,
                down: linear(source, "mm.2", joined, source.size("projection_dim")?)?,
            },
        };
        source.refuse_unread(|_| true)?;
        Ok(vision)
    }

    /// Refuses a text model that this encoder cannot have been trained with. `file` is that model's.
    pub fn check_for(&self, file: &Gguf, model: &Model) -> Result<()> {
        let mismatch =
            |cause: String| Err(LoadError::Inconsistent(format!("the mmproj is for another model: {cause}")));
        if self.output_width() != model.width {
            return mismatch(format!(
                "its tokens are {} wide, and this model's are {}",
                self.output_width(),
                model.width
            ));
        }
        let source = Source::new(file, &model.architecture)?;
        let Some(sections) = source.optional::<Vec<usize>>("rope.dimension_sections")? else {
            return mismatch(format!("a {} model takes no images", model.architecture));
        };
        let pairs = model.rotation.frequencies.len();
        let takes_turns = |axis: usize| sections.get(axis).is_some_and(|&count| 3 * count + axis >= pairs);
        if !(0..3).all(takes_turns) {
            return Err(LoadError::Unsupported(format!("an image under rope.dimension_sections {sections:?}")));
        }
        match source.optional::<String>("rope.section_order")? {
            Some(order) if order != "tyxz" => Err(LoadError::Unsupported(format!("rope.section_order {order}"))),
            _ => Ok(()),
        }
    }
}

fn refuse_other_encoders(file: &Gguf) -> Result<()> {
    let metadata = file.metadata();
    let architecture: String = metadata.required("general.architecture")?;
    if architecture != ARCHITECTURE {
        return Err(LoadError::Inconsistent(format!("this is a {architecture} model, not an mmproj file")));
    }
    let projector = metadata.optional("clip.projector_type")?.or(metadata.optional("clip.vision.projector_type")?);
    let projector: String = projector.unwrap_or_else(|| "of no stated kind".into());
    if projector != PROJECTOR {
        return Err(LoadError::Unsupported(format!("the projector {projector} (only {PROJECTOR} is)")));
    }
    if metadata.optional("clip.use_gelu")? != Some(true) {
        return Err(LoadError::Unsupported("an encoder without GELU".into()));
    }
    Ok(())
}

fn refuse_features(source: &Source) -> Result<()> {
    if source.optional::<Vec<bool>>("is_deepstack_layers")?.is_some_and(|layers| layers.contains(&true)) {
        return Err(LoadError::Unsupported("an encoder with deepstack layers".into()));
    }
    match source.size_or("spatial_merge_size", GROUP_SIDE)? {
        GROUP_SIDE => Ok(()),
        side => Err(LoadError::Unsupported(format!("clip.vision.spatial_merge_size = {side}"))),
    }
}

fn colours(source: &Source, key: &str, is_valid: fn(&f32) -> bool) -> Result<[f32; 3]> {
    let values: Vec<f32> = source.required(key)?;
    let colours = <[f32; 3]>::try_from(&values[..]).ok().filter(|colours| colours.iter().all(is_valid));
    colours.ok_or_else(|| LoadError::Inconsistent(format!("clip.vision.{key} cannot be {values:?}")))
}

fn patch_embedding(source: &Source, side: usize) -> Result<Linear> {
    const NAME: &str = "v.patch_embd.weight";
    let frame = |name: &str| source.vector(name, &[side, side, 3, source.width]);
    let frames = frame(NAME)?.into_iter().zip(frame(&format!("{NAME}.1"))?);
    let sum: Vec<f32> = frames.map(|(first, second)| first + second).collect();
    let tensor = Tensor::from_rows(NAME, sum.len() / source.width, &sum);
    Ok(Linear {
        matrix: Matrix::new(tensor.map_err(|error| LoadError::Inconsistent(format!("tensor {NAME}: {error}")))?),
        bias: source.vector("v.patch_embd.bias", &[source.width])?,
    })
}

fn layer(source: &Source, index: usize) -> Result<VisionLayer> {
    let (width, hidden) = (source.width, source.size("feed_forward_length")?);
    let stem = |name: &str| format!("v.blk.{index}.{name}");
    Ok(VisionLayer {
        attention_norm: norm(source, &stem("ln1"))?,
        qkv: linear(source, &stem("attn_qkv"), width, 3 * width)?,
        output: linear(source, &stem("attn_out"), width, width)?,
        feed_norm: norm(source, &stem("ln2"))?,
        feed: BiasedMlp {
            up: linear(source, &stem("ffn_up"), width, hidden)?,
            down: linear(source, &stem("ffn_down"), hidden, width)?,
        },
    })
}

fn norm(source: &Source, stem: &str) -> Result<LayerNorm> {
    let vector = |name: &str| source.vector(&format!("{stem}.{name}"), &[source.width]);
    Ok(LayerNorm { weight: vector("weight")?, bias: vector("bias")? })
}

fn linear(source: &Source, stem: &str, columns: usize, rows: usize) -> Result<Linear> {
    Ok(Linear { matrix: source.matrix(stem, columns, rows)?, bias: source.vector(&format!("{stem}.bias"), &[rows])? })
}
