//! A view of weights in the file, which hides whether they were stored alone or joined with others.

use std::ops::Range;
use std::sync::Arc;

use pronghorn_gguf::{AnyFormat, Format, Tensor};

/// `count` matrices (one for each expert, or just one) of `rows` × `columns`. `W·x` is a dot product for each row.
#[derive(Clone)]
pub struct Matrix {
    tensor: Tensor,
    /// The rows of each of the tensor's matrices that belong to this view.
    rows: Range<usize>,
    /// In place of the tensor's scales.
    rescaled: Option<Arc<[f32]>>,
}

/// For [`Matrix::release`].
pub fn addresses(bytes: &[u8]) -> Range<usize> {
    bytes.as_ptr().addr()..bytes.as_ptr_range().end.addr()
}

impl Matrix {
    pub fn new(tensor: Tensor) -> Self {
        Self { rows: 0..tensor.dims().get(1).copied().unwrap_or(1), tensor, rescaled: None }
    }

    pub(crate) fn part(&self, rows: Range<usize>) -> Self {
        Self { rows, ..self.clone() }
    }

    /// The same weights times a factor.
    pub(crate) fn times(self, factor: f32) -> Self {
        let scales = (0..self.count()).map(|index| factor * self.scales().map_or(1.0, |scales| scales[index]));
        Self { rescaled: Some(scales.collect()), ..self }
    }

    pub fn name(&self) -> &str {
        self.tensor.name()
    }

    /// See [`Tensor::format`].
    pub fn format(&self) -> Format {
        self.tensor.format()
    }

    pub fn any_format(&self) -> AnyFormat {
        self.tensor.any_format()
    }

    /// What the weights in each matrix's [bytes](Self::bytes) must be multiplied by, if anything.
    pub fn scales(&self) -> Option<&[f32]> {
        self.rescaled.as_deref().or(self.tensor.scales())
    }

    /// Multiplies what was worked out from the bytes of matrix `index` by its scale, if it has one.
    pub fn apply_scale(&self, index: usize, values: &mut [f32]) {
        if let Some(scales) = self.scales() {
            values.iter_mut().for_each(|value| *value *= scales[index]);
        }
    }

    pub fn columns(&self) -> usize {
        self.tensor.dims()[0]
    }

    pub fn rows(&self) -> usize {
        self.rows.len()
    }

    pub fn count(&self) -> usize {
        self.tensor.dims().get(2).copied().unwrap_or(1)
    }

    pub fn row_bytes(&self) -> usize {
        self.any_format().bytes(self.columns())
    }

    /// Of all the matrices together.
    pub fn total_bytes(&self) -> usize {
        self.count() * self.rows() * self.row_bytes()
    }

    /// The rows of matrix `index`, one after another.
    pub fn bytes(&self, index: usize) -> &[u8] {
        let stored = self.tensor.bytes();
        let start = index * (stored.len() / self.count()) + self.rows.start * self.row_bytes();
        &stored[start..][..self.rows() * self.row_bytes()]
    }

    /// Lets the system take back pages of [`Self::bytes`] that have been copied elsewhere.
    pub fn release(&self, addresses: Range<usize>) {
        self.tensor.release(addresses);
    }

    /// Copies bytes of the whole tensor without making their pages resident in this process.
    pub fn read_bytes(&self, start: usize, to: &mut [u8]) {
        self.tensor.read_bytes(start, to);
    }

    pub fn decode_row(&self, index: usize, row: usize, out: &mut [f32]) {
        self.any_format().decode(&self.bytes(index)[row * self.row_bytes()..][..self.row_bytes()], out);
        self.apply_scale(index, out);
    }
}
