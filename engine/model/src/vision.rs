//! The vision encoder of an mmproj file, as data, and its one forward pass. docs/models.md gives the arithmetic.
//!
//! An image is a grid of patches. They are taken in square groups, row by row, and each group becomes one token.

use crate::{BackendError, Matrix};

/// The patches along each side of a group.
pub const GROUP_SIDE: usize = 2;
const CHANNELS: usize = 3;
const ROPE_BASE: f64 = 10_000.0;

#[derive(Clone)]
#[non_exhaustive]
pub struct Vision {
    pub width: usize,
    pub heads: usize,
    pub epsilon: f32,
    /// Pixels along each side of a patch.
    pub patch_side: usize,
    /// Of each colour, on a scale of 0 to 1.
    pub mean: [f32; CHANNELS],
    pub deviation: [f32; CHANNELS],
    /// The areas that the file asks images to be scaled within.
    pub min_pixels: Option<usize>,
    pub max_pixels: Option<usize>,
    /// A still image is two equal frames, so its matrix is the sum of their kernels.
    pub patch_embedding: Linear,
    /// `[position_side][position_side][width]`, which is stretched over each image.
    pub position_table: Vec<f32>,
    pub position_side: usize,
    pub layers: Vec<VisionLayer>,
    pub output_norm: LayerNorm,
    /// Takes the patches of a group, joined, to one token of the text model.
    pub merger: BiasedMlp,
}

#[derive(Clone)]
#[non_exhaustive]
pub struct VisionLayer {
    pub attention_norm: LayerNorm,
    /// All queries, then all keys, then all values.
    pub qkv: Linear,
    pub output: Linear,
    pub feed_norm: LayerNorm,
    pub feed: BiasedMlp,
}

/// Unlike the text model's norms, it subtracts the mean and adds a bias.
#[derive(Clone)]
#[non_exhaustive]
pub struct LayerNorm {
    pub weight: Vec<f32>,
    pub bias: Vec<f32>,
}

#[derive(Clone)]
#[non_exhaustive]
pub struct Linear {
    pub matrix: Matrix,
    pub bias: Vec<f32>,
}

/// `down(gelu(up(x)))`. The layers approximate GELU by tanh, and the merger does not.
#[derive(Clone)]
#[non_exhaustive]
pub struct BiasedMlp {
    pub up: Linear,
    pub down: Linear,
}

/// A picture at the size at which it is encoded.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Pixels {
    pub width: usize,
    pub height: usize,
    /// `[height][width][3]`
    pub rgb: Vec<u8>,
}

impl Pixels {
    pub fn new(width: usize, height: usize, rgb: Vec<u8>) -> Self {
        Self { width, height, rgb }
    }
}

/// A [`Vision`] on a device. It shares nothing with the text model's backend, so it can run on another thread.
pub trait Encoder: Send {
    /// Returns `[tokens][the text model's width]`. Each side must be a multiple of [`Vision::token_side`].
    fn encode(&mut self, pixels: &Pixels) -> Result<Vec<f32>, BackendError>;
}

/// The operations of an encoder's backend, which owns the residual: `[patches][width]`.
pub trait VisionBlocks {
    fn embed(&mut self);
    fn attention(&mut self, layer: &VisionLayer);
    fn feed_forward(&mut self, layer: &VisionLayer);
    fn merge(&mut self);
}

pub fn forward_vision(vision: &Vision, blocks: &mut impl VisionBlocks) {
    blocks.embed();
    for layer in &vision.layers {
        blocks.attention(layer);
        blocks.feed_forward(layer);
    }
    blocks.merge();
}

/// An image's size in patches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PatchGrid {
    pub rows: usize,
    pub columns: usize,
}

impl PatchGrid {
    pub fn patches(&self) -> usize {
        self.rows * self.columns
    }

    pub fn tokens(&self) -> usize {
        self.patches() / GROUP_SIDE.pow(2)
    }

    /// The row and column of a patch, by its index in the residual.
    pub fn place(&self, patch: usize) -> [usize; 2] {
        let (group, member) = (patch / GROUP_SIDE.pow(2), patch % GROUP_SIDE.pow(2));
        let groups_across = self.columns / GROUP_SIDE;
        let row = group / groups_across * GROUP_SIDE + member / GROUP_SIDE;
        let column = group % groups_across * GROUP_SIDE + member % GROUP_SIDE;
        [row, column]
    }
}

impl Vision {
    /// The pixels along each side of one token.
    pub fn token_side(&self) -> usize {
        GROUP_SIDE * self.patch_side
    }

    pub fn head_size(&self) -> usize {
        self.width / self.heads
    }

    pub fn patch_values(&self) -> usize {
        CHANNELS * self.patch_side.pow(2)
    }

    /// Of the text model.
    pub fn output_width(&self) -> usize {
        self.merger.down.matrix.rows()
    }

    pub fn matrices(&self) -> Vec<&Matrix> {
        let of_layers =
            self.layers.iter().flat_map(|layer| [&layer.qkv, &layer.output, &layer.feed.up, &layer.feed.down]);
        of_layers
            .chain([&self.patch_embedding, &self.merger.up, &self.merger.down])
            .map(|linear| &linear.matrix)
            .collect()
    }

    /// Radians for each patch of distance. The first half of a head's pairs turn with the row, at these rates, and the
    /// second half with the column. Pair `j` is elements `j` and `j + head_size / 2`.
    pub fn frequencies(&self) -> Vec<f32> {
        let count = self.head_size() / 4;
        (0..count).map(|index| ROPE_BASE.powf(-(index as f64) / count as f64) as f32).collect()
    }

    /// Refuses a picture that is not a whole number of tokens.
    pub fn grid(&self, &Pixels { width, height, ref rgb }: &Pixels) -> Result<PatchGrid, BackendError> {
        let side = self.token_side();
        let bytes = width.checked_mul(height).and_then(|pixels| pixels.checked_mul(CHANNELS));
        if rgb.is_empty() || bytes != Some(rgb.len()) || !width.is_multiple_of(side) || !height.is_multiple_of(side) {
            let problem = format!("{} bytes are not {width} by {height} pixels in squares of {side}", rgb.len());
            return Err(BackendError::Invalid(problem));
        }
        Ok(PatchGrid { rows: height / self.patch_side, columns: width / self.patch_side })
    }

    /// The input of the patch embedding, `[colours][rows][columns]`, for the patch at this place.
    pub fn read_patch(&self, pixels: &Pixels, [row, column]: [usize; 2], out: &mut [f32]) {
        let side = self.patch_side;
        for (index, value) in out.iter_mut().enumerate() {
            let (colour, y, x) = (index / (side * side), index / side % side, index % side);
            let byte = pixels.rgb[((row * side + y) * pixels.width + column * side + x) * CHANNELS + colour];
            *value = (f32::from(byte) / f32::from(u8::MAX) - self.mean[colour]) / self.deviation[colour];
        }
    }
}
