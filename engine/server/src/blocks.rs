//! An answer as a list of blocks that open, grow and close, as the Messages and Responses dialects report it.

use pronghorn_chat::Kind;

use crate::generation::Piece;
use crate::reply::unique_id;

pub struct Block {
    pub kind: Kind,
    /// Random, with no prefix.
    pub id: String,
    pub text: String,
}

pub enum Change<'a> {
    Opened,
    Grew(&'a str),
    Closed,
}

#[derive(Default)]
pub struct Blocks(pub Vec<Block>);

impl Blocks {
    /// Tells each change with its block and that block's place.
    pub fn take(&mut self, piece: &Piece, mut tell: impl FnMut(Change, usize, &Block)) {
        let mut tell_of_last = |change, blocks: &[Block]| {
            if let Some(block) = blocks.last() {
                tell(change, blocks.len() - 1, block)
            }
        };
        for (kind, text) in &piece.parts.0 {
            if self.0.last().is_none_or(|block| block.kind != *kind) {
                tell_of_last(Change::Closed, &self.0);
                self.0.push(Block { kind: kind.clone(), id: unique_id(), text: String::new() });
                tell_of_last(Change::Opened, &self.0);
            }
            self.0.last_mut().into_iter().for_each(|block| block.text += text);
            tell_of_last(Change::Grew(text), &self.0);
        }
        if piece.end.is_some() {
            tell_of_last(Change::Closed, &self.0);
        }
    }
}
