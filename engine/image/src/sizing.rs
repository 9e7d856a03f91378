//! The size at which an image is encoded, by Qwen's rule.

use pronghorn_model::Pixels;

use crate::ImageFile;
use crate::resize::resize;

/// An image's size in tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Grid {
    pub rows: usize,
    pub columns: usize,
    /// Whether the image had to be made smaller for that, by more than rounding.
    pub is_shrunk: bool,
}

impl Grid {
    pub fn tokens(&self) -> usize {
        self.rows * self.columns
    }
}

/// The areas that images are scaled within.
#[derive(Clone, Copy, Debug)]
pub struct Sizing {
    token_side: usize,
    min_pixels: usize,
    max_pixels: usize,
}

impl Sizing {
    /// `token_side` is in pixels. An image has at least one token, and the maximum wins over the minimum.
    pub fn new(token_side: usize, min_pixels: usize, max_pixels: usize) -> Self {
        let max_pixels = max_pixels.max(token_side.pow(2));
        Self { token_side, min_pixels: min_pixels.clamp(token_side.pow(2), max_pixels), max_pixels }
    }

    pub fn min_tokens(&self) -> usize {
        self.min_pixels / self.token_side.pow(2)
    }

    /// No grid has more.
    pub fn max_tokens(&self) -> usize {
        self.max_pixels / self.token_side.pow(2)
    }

    /// For an image of so many pixels. The arithmetic is in transformers' order, so that it rounds alike.
    pub fn grid(&self, width: usize, height: usize) -> Grid {
        let sides = [height as f64, width as f64];
        let (area, token_side) = (sides[0] * sides[1], self.token_side as f64);
        let nearest = sides.map(|side| (side / token_side).round_ties_even() as usize);
        let nearest_area = nearest[0] * nearest[1] * self.token_side.pow(2);
        let is_shrunk = nearest_area > self.max_pixels;
        let [rows, columns] = if is_shrunk {
            let shrink = (area / self.max_pixels as f64).sqrt();
            sides.map(|side| (side / shrink / token_side).floor().max(1.0) as usize)
        } else if nearest_area < self.min_pixels {
            let growth = (self.min_pixels as f64 / area).sqrt();
            sides.map(|side| (side * growth / token_side).ceil() as usize)
        } else {
            nearest
        };

        // Rounding up can pass the maximum, for which the encoder's memory is planned. The longer side gives way.
        let shorter = rows.min(columns).min(self.max_tokens().isqrt());
        let longer = rows.max(columns).min(self.max_tokens() / shorter);
        let (rows, columns) = if rows < columns { (shorter, longer) } else { (longer, shorter) };
        Grid { rows, columns, is_shrunk }
    }

    /// What the encoder is given of a file.
    pub fn pixels(&self, file: &ImageFile) -> Result<Pixels, crate::Error> {
        let Grid { rows, columns, .. } = self.grid(file.width(), file.height());
        Ok(resize(file.decode()?, columns * self.token_side, rows * self.token_side))
    }
}
