//! The hashed n-gram embedding. A slot holds the last token ids, newest first, then the convolution's history.
//! Only the rows that are used of the mapped table are ever touched.

use pronghorn_model::{Model, Ngram};

use crate::math::{add_scaled, dot, remember, scale, sigmoid};
use crate::pass::Pass;

impl Pass<'_> {
    pub fn add_ngram_embedding(&mut self, ngram: &Ngram) {
        let Model { width, streams, epsilon, .. } = *self.model;
        let range = self.state.ngram_range.clone();
        let (isa, remembered) = (self.isa(), ngram.size() - 1);

        let mut gathered = vec![0.0; self.tokens.len() * ngram.key.columns()];
        for (token, gathered) in self.tokens.iter().zip(gathered.chunks_mut(ngram.key.columns())) {
            let slot = &mut self.state.slots[token.piece.slot];
            let ids: &mut [u32] =
                bytemuck::cast_slice_mut(slot.edit(range.start..range.start + remembered, token.draft));
            let recent = [&[token.id], &ids[..remembered.min(token.position)]].concat();
            for (row, out) in ngram.rows(&recent).into_iter().zip(gathered.chunks_mut(ngram.table.columns())) {
                ngram.table.decode_row(0, row, out);
            }
            ids.rotate_right(1);
            ids[0] = token.id;
        }
        scale(&mut gathered, ngram.table_scale);

        let [mut keys, values] = self.multiplier.each([&ngram.key, &ngram.value], &gathered);
        isa.rms_norm(&mut keys, width, &ngram.key_norm, epsilon);
        let rows = self.residual.values.chunks_mut(streams * width).zip(keys.chunks(streams * width));
        for ((token, (residual, key)), value) in self.tokens.iter().zip(rows).zip(values.chunks(width)) {
            let mut query = residual.to_vec();
            isa.rms_norm(&mut query, width, &ngram.query_norm, epsilon);
            let mut gated = value.repeat(streams);
            for ((gated, key), query) in gated.chunks_mut(width).zip(key.chunks(width)).zip(query.chunks(width)) {
                scale(gated, gate(dot(key, query) / (width as f32).sqrt()));
            }
            add_scaled(residual, 1.0, &gated);
            isa.rms_norm(&mut gated, width, &ngram.convolution_norm, epsilon);
            let history = self.state.slots[token.piece.slot].edit(range.start + remembered..range.end, token.draft);
            let taps: Vec<_> = history.chunks(gated.len()).step_by(ngram.size()).chain([&gated[..]]).collect();
            let mut convolved = vec![0.0; gated.len()];
            isa.convolve(&taps, &ngram.convolution, &mut convolved);
            remember(history, &gated);
            add_scaled(residual, 1.0, &convolved);
        }
    }
}

fn gate(agreement: f32) -> f32 {
    sigmoid(if agreement == 0.0 { 0.0 } else { agreement.abs().max(1e-6).sqrt().copysign(agreement) })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// No fixture comes this close to zero.
    #[test]
    fn the_gate_clamps_before_the_root() {
        for (agreement, root) in [(1e-12, 1e-3), (-1e-12, -1e-3), (0.0, 0.0), (-4.0, -2.0)] {
            assert!((gate(agreement) - sigmoid(root)).abs() < 1e-6);
        }
    }
}
