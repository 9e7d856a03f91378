//! Byte-pair merging of one word.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};

const GONE: u32 = u32::MAX;

/// For a pair of tokens, its rank and the token that it becomes.
#[derive(Default)]
pub struct Merges(pub HashMap<(u32, u32), (u32, u32)>);

impl Merges {
    /// Merges the lowest rank first, the leftmost among equals. A heap keeps a very long word cheap.
    pub fn apply(&self, mut tokens: Vec<u32>, out: &mut Vec<u32>) {
        let mut next: Vec<usize> = (1..=tokens.len()).collect();
        let mut previous: Vec<_> = (0..=tokens.len()).map(|index| index.checked_sub(1)).collect();
        let merge_at = |tokens: &[u32], next: &[usize], left: usize| {
            let &(rank, merged) = self.0.get(&(tokens[left], *tokens.get(next[left])?))?;
            Some(Reverse((rank, left, merged)))
        };
        let mut queue: BinaryHeap<_> = (0..tokens.len()).filter_map(|left| merge_at(&tokens, &next, left)).collect();
        while let Some(entry @ Reverse((_, left, merged))) = queue.pop() {
            if merge_at(&tokens, &next, left) != Some(entry) {
                continue;
            }
            let right = next[left];
            (tokens[left], tokens[right], next[left]) = (merged, GONE, next[right]);
            previous[next[left]] = Some(left);
            queue.extend(previous[left].into_iter().chain([left]).filter_map(|left| merge_at(&tokens, &next, left)));
        }
        out.extend(tokens.into_iter().filter(|&token| token != GONE));
    }
}
