//! Which of a step's prompt tiles have their keys split, and into how many parts.
//!
//! A short turn in a long conversation has few tiles, each with many keys, so a last wave that is not full wastes much of
//! the GPU. Splitting evens the waves out, but each split writes a partial result that must be merged. This file tries a
//! few divisions and keeps the one that it estimates to be the fastest. Times are in keys: 1 is what a prompt tile takes
//! for one key.

use std::cmp::Reverse;

use super::key_splits::{AttentionShape, MAX_SPLITS, Queries};

/// Shorter splits than this do not pay for their partial results.
const MIN_SPLIT_KEYS: usize = 512;
/// What a tile takes to start and to store its result.
const WHOLE_TILE_TIME: usize = 200;
/// The same for a split, whose result is also merged.
const SPLIT_TIME: usize = 500;
/// A key of the decode kernel, on a multiprocessor that the prompts leave idle.
const DECODE_KEY_TIME_BESIDE: f64 = 0.6;
/// The same once the prompts have ended, when all multiprocessors compete for the memory's bandwidth.
const DECODE_KEY_TIME_AFTER: f64 = 1.5;

/// A step's prompt tokens, in runs that each have one number of splits.
pub type Division = Vec<(Queries, usize)>;

impl AttentionShape {
    /// `decode_keys` are those that the step's decode tokens read.
    pub(super) fn divide_prompts(&self, prompts: &[Queries], decode_keys: usize) -> Division {
        let unsplit = || prompts.iter().map(|&queries| (queries, 1)).collect();
        let (deep, shallow): (Vec<Queries>, Vec<Queries>) =
            prompts.iter().partition(|queries| queries.most_splits() > 1);
        if self.fixed.is_some() || deep.is_empty() {
            return unsplit();
        }
        // Only kernels/prompt_attention.cu lets the decode kernel start at once.
        let decode_keys = if self.wgmma_prompts { decode_keys } else { 0 };
        let decode_time = (DECODE_KEY_TIME_BESIDE * decode_keys as f64) as usize;
        let (mut full_waves, last_wave) = self.take_last_wave(deep.clone());
        full_waves.extend(&shallow);

        let mut divisions = vec![unsplit()];
        for (whole, divided) in [(&full_waves, &last_wave), (&shallow, &deep)] {
            for waves in 1..=self.most_prompt_waves() {
                for spared_time in [0, decode_time] {
                    let whole = whole.iter().map(|&queries| (queries, 1));
                    divisions.push(whole.chain(self.split_to_fill(divided, waves, spared_time)).collect());
                }
            }
        }
        // Neighbours are often the same: with no decode tokens, or with too many tiles to split.
        divisions.dedup();
        divisions.into_iter().min_by_key(|division| self.estimate(division, decode_keys)).unwrap_or_default()
    }

    /// Returns the tokens whose tiles make full waves, and then the rest, which are the deepest.
    fn take_last_wave(&self, mut prompts: Vec<Queries>) -> (Vec<Queries>, Vec<Queries>) {
        prompts.sort_by_key(|queries| queries.position);
        let tiles: usize = prompts.iter().map(|queries| queries.tiles).sum();
        let mut room = tiles - tiles % self.prompt_wave;
        let (mut full_waves, mut last_wave) = (Vec::new(), Vec::new());
        for Queries { token, count, position, tiles, .. } in prompts {
            let fitting = count.min(room * self.prompt_tile_rows / self.group);
            room = room.saturating_sub(tiles);
            if fitting > 0 {
                full_waves.push(self.queries(token, fitting, position, self.prompt_tile_rows));
            }
            if fitting < count {
                let rest = self.queries(token + fitting, count - fitting, position + fitting, self.prompt_tile_rows);
                last_wave.push(rest);
            }
        }
        (full_waves, last_wave)
    }

    /// Splits the tiles as finely as fits so many waves, of which `spared_time` is left to the decode kernel.
    fn split_to_fill(&self, prompts: &[Queries], waves: usize, spared_time: usize) -> Division {
        let keys = |queries: &Queries| queries.position + queries.count;
        let total_time = spared_time + prompts.iter().map(|queries| queries.tiles * keys(queries)).sum::<usize>();
        let splits = |queries: &Queries| keys(queries) * waves * self.prompt_wave / total_time;
        prompts.iter().map(|queries| (*queries, splits(queries).clamp(1, queries.most_splits()))).collect()
    }

    /// The time until both attention kernels have ended. The blocks take the tiles as in kernels/prompt_attention.cu.
    fn estimate(&self, division: &Division, decode_keys: usize) -> usize {
        let mut times = Vec::new();
        for &(queries, splits) in division {
            let fixed_time = if splits > 1 { SPLIT_TIME } else { WHOLE_TILE_TIME };
            for tile in 1..=queries.tiles {
                let keys = queries.position + queries.count * tile / queries.tiles;
                times.extend(std::iter::repeat_n(keys / splits + fixed_time, splits));
            }
        }
        times.sort_by_key(|&time| Reverse(time));
        let mut blocks = vec![0; self.prompt_wave];
        for wave in times.chunks(self.prompt_wave) {
            blocks.iter_mut().zip(wave).for_each(|(block, time)| *block += time);
            blocks.reverse();
        }
        let end = blocks.iter().copied().max().unwrap_or(0);
        let idle_time: usize = blocks.iter().map(|block| end - block).sum();
        let keys_after = (decode_keys as f64 - idle_time as f64 / DECODE_KEY_TIME_BESIDE).max(0.0);
        end + (DECODE_KEY_TIME_AFTER * keys_after) as usize / self.prompt_wave
    }
}

impl Queries {
    fn most_splits(&self) -> usize {
        (self.position / MIN_SPLIT_KEYS).clamp(1, MAX_SPLITS)
    }
}
