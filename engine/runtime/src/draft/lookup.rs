//! Lookup drafts: where the last tokens occurred before, guess that the same tokens follow again.
//!
//! Earlier occurrences are found as in LZ77, through hash chains. How far a match can be trusted is learned from the
//! request's own text: every new token scores the match before it, whether or not that was drafted.

use super::{Drafter, Guess};

/// The tokens that are hashed, and so the shortest match.
pub const KEY_TOKENS: usize = 3;
const TABLE_BITS: u32 = 16;
/// The most occurrences of a key that are compared, the latest first.
const MAX_CANDIDATES: usize = 48;
/// A match of this length is good enough: no better one is sought.
const GOOD_MATCH: usize = 32;
/// The shortest match of each class, and the chance that its next token is right until the text says otherwise.
const CLASSES: [(usize, f32); 6] = [(0, 0.3), (4, 0.45), (6, 0.6), (10, 0.75), (16, 0.88), (GOOD_MATCH, 0.96)];
/// Those chances count as this many observations.
const PRIOR_WEIGHT: f32 = 4.0;
/// What an observation's weight shrinks to with each later one of its class.
const DECAY: f32 = 0.98;
/// Ends a chain. No key ends at position 0.
const NO_POSITION: u32 = 0;

/// The last `length` tokens also stand just before position `next`.
#[derive(Clone, Copy)]
struct Match {
    next: usize,
    length: usize,
}

#[derive(Clone, Copy)]
struct Record {
    hits: f32,
    trials: f32,
}

pub struct Lookup {
    match_tokens: usize,
    /// For each hash, the latest position before which a key with that hash ends.
    latest: Vec<u32>,
    /// For each position that has been indexed, the one before it in its chain.
    earlier: Vec<u32>,
    /// For the tokens of the last call.
    current: Option<Match>,
    records: [Record; CLASSES.len()],
}

impl Lookup {
    pub fn new(match_tokens: usize) -> Self {
        let records = CLASSES.map(|(_, chance)| Record { hits: chance * PRIOR_WEIGHT, trials: PRIOR_WEIGHT });
        Self { match_tokens, latest: Vec::new(), earlier: Vec::new(), current: None, records }
    }

    /// Indexes the key at the end of `tokens`, and returns where its hash last occurred.
    fn index(&mut self, tokens: &[u32]) -> u32 {
        let before = match tokens.last_chunk() {
            Some(key) => std::mem::replace(&mut self.latest[hash(key)], tokens.len() as u32),
            None => NO_POSITION,
        };
        self.earlier.push(before);
        before
    }

    /// Takes in the last of `tokens`.
    fn advance(&mut self, tokens: &[u32]) {
        if let Some(Match { next, length }) = self.current {
            let hit = tokens.last() == Some(&tokens[next]);
            let record = &mut self.records[class(length)];
            record.hits = DECAY * record.hits + f32::from(hit);
            record.trials = DECAY * record.trials + 1.0;
            self.current = hit.then_some(Match { next: next + 1, length: length + 1 });
        }
        let mut candidate = self.index(tokens);
        let enough = GOOD_MATCH.max(self.match_tokens);
        for _ in 0..MAX_CANDIDATES {
            let best = self.current.map_or(KEY_TOKENS - 1, |found| found.length);
            if candidate == NO_POSITION || best >= enough {
                break;
            }
            let next = candidate as usize;
            let pairs = tokens[..next].iter().rev().zip(tokens.iter().rev());
            let length = pairs.take(enough).take_while(|(a, b)| a == b).count();
            if length > best {
                self.current = Some(Match { next, length });
            }
            candidate = self.earlier[next];
        }
    }
}

impl Drafter for Lookup {
    fn guess(&mut self, tokens: &[u32], most: usize) -> Vec<Guess> {
        if self.latest.is_empty() {
            // A prompt is only indexed: how it repeats itself says little of how its answer will.
            self.latest = vec![NO_POSITION; 1 << TABLE_BITS];
            for length in 0..tokens.len() {
                self.index(&tokens[..length]);
            }
        }
        for length in self.earlier.len()..=tokens.len() {
            self.advance(&tokens[..length]);
        }
        let Some(found) = self.current.filter(|found| found.length >= self.match_tokens) else { return Vec::new() };
        // A match that runs into the end of the text is a loop, which is guessed to go on.
        let following = tokens[found.next..].iter().cycle().take(most);
        let mut chance = 1.0;
        let guess = |(length, &token)| {
            let Record { hits, trials } = self.records[class(length)];
            chance *= hits / trials;
            Guess { token, chance }
        };
        (found.length..).zip(following).map(guess).collect()
    }
}

fn class(length: usize) -> usize {
    CLASSES.partition_point(|&(shortest, _)| shortest <= length) - 1
}

/// Fibonacci hashing. A collision costs one of the candidates, so a hostile text can only lose its own drafts.
fn hash(key: &[u32; KEY_TOKENS]) -> usize {
    const MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;
    let mixed =
        key.iter().fold(0, |mixed: u64, &token| (mixed.rotate_left(21) ^ u64::from(token)).wrapping_mul(MULTIPLIER));
    (mixed >> (u64::BITS - TABLE_BITS)) as usize
}

#[cfg(test)]
mod tests {
    use pronghorn_gguf::Random;

    use super::*;

    fn guessed(lookup: &mut Lookup, tokens: &[u32], most: usize) -> Vec<u32> {
        lookup.guess(tokens, most).iter().map(|guess| guess.token).collect()
    }

    #[test]
    fn the_longest_match_wins_over_the_latest() {
        let tokens = [9, 1, 2, 3, 40, 41, 8, 1, 2, 3, 50, 51, 9, 1, 2, 3];
        assert_eq!(guessed(&mut Lookup::new(3), &tokens, 2), [40, 41]);
        assert_eq!(guessed(&mut Lookup::new(4), &tokens, 2), [40, 41]);
        assert_eq!(guessed(&mut Lookup::new(5), &tokens, 2), []);
        assert_eq!(guessed(&mut Lookup::new(3), &tokens[..15], 2), [3, 40]);
        assert_eq!(guessed(&mut Lookup::new(3), &tokens[..14], 2), []);
    }

    #[test]
    fn a_loop_is_guessed_to_go_on() {
        assert_eq!(guessed(&mut Lookup::new(3), &[7, 1, 2, 1, 2, 1], 5), [2, 1, 2, 1, 2]);
    }

    #[test]
    fn a_copy_is_found_again_after_an_edit() {
        let file: Vec<u32> = (100..300).collect();
        let mut tokens = [&file[..], &[0], &file[..50]].concat();
        let mut lookup = Lookup::new(3);
        assert_eq!(guessed(&mut lookup, &tokens, 10), file[50..60]);
        tokens.push(1);
        assert_eq!(guessed(&mut lookup, &tokens, 10), []);
        tokens.extend(&file[51..54]);
        assert_eq!(guessed(&mut lookup, &tokens, 10), file[54..64]);
    }

    #[test]
    fn chances_follow_the_text() {
        let mut random = Random::new(1);
        let noise: Vec<u32> = (0..3000).map(|_| random.below(12) as u32).collect();
        let copy = noise[..1000].repeat(3);
        let mean_chance = |text: &[u32]| {
            let mut lookup = Lookup::new(3);
            let chances: Vec<_> = (1000..3000).flat_map(|end| lookup.guess(&text[..end], 1)).collect();
            chances.iter().map(|guess| guess.chance).sum::<f32>() / chances.len() as f32
        };
        assert!((mean_chance(&noise) - 1.0 / 12.0).abs() < 0.04, "{}", mean_chance(&noise));
        assert!(mean_chance(&copy) > 0.99);
    }

    #[test]
    fn every_guess_continues_an_earlier_occurrence_of_the_last_tokens() {
        let mut random = Random::new(2);
        for match_tokens in [3, 5, 40] {
            let (mut lookup, mut tokens, mut guesses) = (Lookup::new(match_tokens), vec![0], 0);
            while tokens.len() < 3000 {
                let start = random.below(tokens.len());
                tokens.extend_from_within(start..tokens.len().min(start + random.below(80)));
                tokens.extend((0..random.below(2)).map(|_| random.below(50) as u32));
                let [guess] = guessed(&mut lookup, &tokens, 1)[..] else { continue };
                let wanted = [&tokens[tokens.len() - match_tokens..], &[guess]].concat();
                assert!(tokens.windows(wanted.len()).any(|window| window == wanted));
                guesses += 1;
            }
            assert!(guesses > 5, "{guesses}");
        }
    }
}
