//! The recurrence of one DeltaNet head.
//!
//! The state's columns are independent, so it is stored as strips of them, each `[keys][columns]`. A strip stays in the
//! L1 cache while all of a piece's tokens pass over it.

use crate::isa::vectorised;
use crate::math::LANES;

/// What one token gives a head.
pub struct HeadInput<'a> {
    pub query: &'a [f32],
    pub key: &'a [f32],
    pub value: &'a [f32],
    pub decay: f32,
    pub beta: f32,
}

vectorised! {
    /// Updates the state by each token in turn, and gives each its result.
    pub fn recur(state: &mut [f32], tokens: &[HeadInput], results: &mut [&mut [f32]]) {
        let Some(size) = tokens.first().map(|token| token.key.len()) else { return };
        let wide = size / LANES * LANES;
        let (strips, columns) = state.split_at_mut(wide * size);
        for (index, strip) in strips.as_chunks_mut::<LANES>().0.chunks_exact_mut(size).enumerate() {
            update_strip(strip, index * LANES, tokens, results);
        }
        for (index, column) in columns.as_chunks_mut::<1>().0.chunks_exact_mut(size).enumerate() {
            update_strip(column, wide + index, tokens, results);
        }
    }
}

/// One pass over the strip updates it for a token, and also finds what it recalls for the next token's key.
#[inline(always)]
fn update_strip<const N: usize>(
    strip: &mut [[f32; N]],
    first: usize,
    tokens: &[HeadInput],
    results: &mut [&mut [f32]],
) {
    let mut recalled = [0.0; N];
    for (row, key) in strip.iter().zip(tokens[0].key) {
        for i in 0..N {
            recalled[i] = key.mul_add(row[i], recalled[i]);
        }
    }
    for (index, (token, out)) in tokens.iter().zip(results).enumerate() {
        let (value, mut delta, mut result) = (&token.value[first..][..N], [0.0; N], [0.0; N]);
        for i in 0..N {
            delta[i] = token.beta * (value[i] - token.decay * recalled[i]);
        }
        recalled = [0.0; N];
        let (decay, next) = (token.decay, tokens.get(index + 1).unwrap_or(token));
        for (((row, &key), &query), &next_key) in strip.iter_mut().zip(token.key).zip(token.query).zip(next.key) {
            let mut updated = *row;
            for i in 0..N {
                updated[i] = key.mul_add(delta[i], decay * updated[i]);
                result[i] = query.mul_add(updated[i], result[i]);
                recalled[i] = next_key.mul_add(updated[i], recalled[i]);
            }
            *row = updated;
        }
        out[first..][..N].copy_from_slice(&result);
    }
}

#[cfg(test)]
mod tests {
    use pronghorn_gguf::Random;

    use super::*;
    use crate::isa::Isa;

    #[test]
    fn every_instruction_set_follows_the_delta_rule_and_gives_the_same_bits_however_tokens_are_cut() {
        const SIZE: usize = 2 * LANES + 3;
        let mut random = Random::new(7);
        let inputs: Vec<f32> = (0..5 * 3 * SIZE).map(|_| random.below(101) as f32 / 200.0 - 0.25).collect();
        let tokens: Vec<_> = (inputs.as_chunks::<SIZE>().0.as_chunks().0.iter())
            .map(|[query, key, value]| HeadInput { query, key, value, decay: 0.9, beta: 0.6 })
            .collect();
        let run = |isa: Isa, together| {
            let (mut state, mut results) = (vec![0.0; SIZE * SIZE], vec![0.0; tokens.len() * SIZE]);
            for (tokens, results) in tokens.chunks(together).zip(results.chunks_mut(together * SIZE)) {
                isa.recur(&mut state, tokens, &mut Vec::from_iter(results.chunks_mut(SIZE)));
            }
            results
        };
        let scalar = run(Isa::Scalar, 1);
        for column in 0..SIZE {
            let mut state = [0.0; SIZE];
            let read = |state: &[f32], by: &[f32]| state.iter().zip(by).map(|(a, b)| a * b).sum::<f32>();
            for (token, result) in tokens.iter().zip(scalar.chunks(SIZE)) {
                state = state.map(|held| token.decay * held);
                let delta = token.beta * (token.value[column] - read(&state, token.key));
                state.iter_mut().zip(token.key).for_each(|(held, key)| *held += key * delta);
                assert!((result[column] - read(&state, token.query)).abs() < 1e-6);
            }
        }
        for (set, isa) in Isa::available() {
            assert!([1, 2, 5].into_iter().all(|together| run(isa, together) == scalar), "{set}");
        }
    }
}
