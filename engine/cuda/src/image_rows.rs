//! Bringing the embeddings of a step's image tokens to the card.

use pronghorn_model::Step;

use crate::Result;
use crate::driver::{Gpu, HostMemory};

/// Queues a copy to `rows`, which is `[token][width]` f32, of the span from the step's first image token to its last.
/// `outbox` is as large. The rows of text tokens are never read.
pub fn send(gpu: &Gpu, step: &Step, outbox: &mut HostMemory, rows: u64) -> Result<()> {
    let tokens =
        step.pieces.iter().flat_map(|piece| (piece.position..piece.end()).map(|at| piece.images.embedding(at)));
    let (mut first, mut length) = (None, 0);
    for (row, embedding) in tokens.enumerate() {
        let Some(embedding) = embedding else { continue };
        let bytes: &[u8] = bytemuck::cast_slice(embedding);
        let offset = row * bytes.len() - *first.get_or_insert(row * bytes.len());
        length = offset + bytes.len();
        outbox.bytes()[offset..length].copy_from_slice(bytes);
    }
    first.map_or(Ok(()), |first| gpu.send(rows + first as u64, outbox, length))
}
