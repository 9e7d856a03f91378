//! Images in a sequence: the embeddings that stand in for their tokens', and the positions that they give.
//!
//! Only the rotary embedding uses these positions. Pages, masks and context limits count tokens.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

/// In one sequence.
pub const MAX_IMAGES: usize = 4096;

/// A position on each axis: time, row and column. A text token's three are equal. Rotary pair `j` reads axis `j % 3`.
pub type Position = [usize; 3];

/// What an [`Encoder`](crate::Encoder) made of a picture.
pub struct Image {
    id: [u8; 32],
    rows: usize,
    columns: usize,
    /// `[rows][columns][the model's width]`
    embeddings: Vec<f32>,
}

impl Image {
    /// The grid is in tokens. The prefix cache takes two images with one `id` for the same, so it must be a
    /// cryptographic hash of the picture and the grid.
    pub fn new(id: [u8; 32], rows: usize, columns: usize, embeddings: Vec<f32>) -> Self {
        Self { id, rows, columns, embeddings }
    }

    pub fn id(&self) -> &[u8; 32] {
        &self.id
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn columns(&self) -> usize {
        self.columns
    }

    pub fn tokens(&self) -> usize {
        self.rows.saturating_mul(self.columns)
    }

    pub fn embeddings(&self) -> &[f32] {
        &self.embeddings
    }
}

impl fmt::Debug for Image {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "an image of {} by {} tokens", self.columns, self.rows)
    }
}

/// An image at its place in a sequence.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PlacedImage {
    /// The index of its first token.
    pub start: usize,
    /// That token's position, on all three axes.
    pub position: usize,
    pub image: Arc<Image>,
}

impl PlacedImage {
    pub fn tokens(&self) -> Range<usize> {
        self.start..self.start.saturating_add(self.image.tokens())
    }

    /// The position of the token after the image, which has taken up only as many as its longer side.
    pub fn next_position(&self) -> usize {
        self.position.saturating_add(self.image.rows.max(self.image.columns))
    }

    /// Of a token at or after its start, with no other image between.
    fn position_of(&self, token: usize) -> Position {
        match token.checked_sub(self.tokens().end) {
            Some(later) => [self.next_position() + later; 3],
            None => {
                let (offset, columns) = (token - self.start, self.image.columns);
                [self.position, self.position + offset / columns, self.position + offset % columns]
            }
        }
    }
}

/// All the images of one sequence, in order.
#[derive(Clone, Debug, Default)]
pub struct Images(Vec<PlacedImage>);

impl Images {
    pub const NONE: &Self = &Self(Vec::new());

    /// Adds an image whose first token has index `start`, which must be after the images so far.
    pub fn push(&mut self, start: usize, image: Arc<Image>) {
        let after = |last: &PlacedImage| last.next_position().saturating_add(start.saturating_sub(last.tokens().end));
        let position = self.0.last().map_or(start, after);
        self.0.push(PlacedImage { start, position, image });
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> std::slice::Iter<'_, PlacedImage> {
        self.0.iter()
    }

    /// The last image that starts at or before a token.
    fn latest(&self, token: usize) -> Option<&PlacedImage> {
        self.0[..self.0.partition_point(|placed| placed.start <= token)].last()
    }

    pub fn position(&self, token: usize) -> Position {
        self.latest(token).map_or([token; 3], |placed| placed.position_of(token))
    }

    /// None for a token of text.
    pub fn embedding(&self, token: usize) -> Option<&[f32]> {
        let placed = self.latest(token).filter(|placed| placed.tokens().contains(&token))?;
        let width = placed.image.embeddings.len() / placed.image.tokens();
        Some(&placed.image.embeddings[(token - placed.start) * width..][..width])
    }

    /// Whether the images follow one another within `tokens`, and are for a model of this width. The other methods
    /// rely on that.
    pub fn check(&self, tokens: usize, width: usize) -> Result<(), String> {
        if self.0.len() > MAX_IMAGES {
            return Err(format!("a sequence has {} images, and the most is {MAX_IMAGES}", self.0.len()));
        }
        let mut end = 0;
        for placed in &self.0 {
            if placed.start < end || placed.tokens().is_empty() || placed.tokens().end > tokens {
                return Err("an image is empty, overlaps another or lies outside its sequence".into());
            }
            if placed.image.tokens().checked_mul(width) != Some(placed.image.embeddings.len()) {
                return Err("an image's embeddings are for a model of another width".into());
            }
            end = placed.tokens().end;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn images(places: &[(usize, usize, usize)]) -> Images {
        let mut images = Images::default();
        for &(start, rows, columns) in places {
            let embeddings = (0..2 * rows * columns).map(|value| value as f32).collect();
            images.push(start, Image::new([0; 32], rows, columns, embeddings).into());
        }
        images
    }

    #[test]
    fn an_image_takes_as_many_positions_as_its_longer_side() {
        let images = images(&[(2, 2, 3), (9, 2, 1)]);
        let first = [[2, 2, 2], [2, 2, 3], [2, 2, 4], [2, 3, 2], [2, 3, 3], [2, 3, 4]];
        let expected = [&[[0; 3], [1; 3]], &first[..], &[[5; 3], [6, 6, 6], [6, 7, 6], [8; 3], [9; 3]]].concat();
        assert_eq!((0..13).map(|token| images.position(token)).collect::<Vec<_>>(), expected);
        assert_eq!(
            [1, 7, 8, 10].map(|token| images.embedding(token)),
            [None, Some(&[10., 11.][..]), None, Some(&[2., 3.])]
        );
    }

    #[test]
    fn images_that_do_not_fit_their_sequence_are_refused() {
        assert!(images(&[(2, 2, 3), (8, 1, 1)]).check(9, 2).is_ok());
        for places in [&[(2, 2, 3), (7, 1, 1)][..], &[(8, 1, 1), (2, 2, 3)], &[(4, 2, 3)], &[(0, 0, 3)]] {
            assert!(images(places).check(9, 2).is_err(), "{places:?}");
        }
        assert!(images(&[(0, 1, 1)]).check(9, 3).unwrap_err().contains("another width"));
    }
}
