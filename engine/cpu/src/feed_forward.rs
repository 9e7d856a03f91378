//! The feed-forward: one MLP, or experts with their tokens grouped so that each is read once.

use std::collections::BTreeMap;

use pronghorn_model::{Experts, Mlp};

use crate::math::{add_scaled, margin, sigmoid, softmax, times_silu, top_indices};
use crate::matmul::Matmul;
use crate::pass::Pass;

/// Values that are worth handing to another thread.
const TASK_VALUES: usize = 1 << 14;

/// Matrix `index` of an MLP, and its input.
type Call<'a> = (&'a Mlp, usize, &'a [f32]);

impl Pass<'_> {
    pub fn run_mlp(&self, mlp: &Mlp, input: &[f32]) -> Vec<f32> {
        self.run_mlps(&[(mlp, 0, input)]).remove(0)
    }

    pub fn run_experts(&mut self, experts: &Experts, input: &[f32]) -> Vec<f32> {
        let width = self.model.width;
        // For each expert, its tokens with their weights, and their inputs.
        let mut groups: BTreeMap<usize, (Vec<_>, Vec<f32>)> = BTreeMap::new();
        for (token, logits) in self.multiplier.one(&experts.router, input).chunks(experts.router.rows()).enumerate() {
            let chosen = top_indices(logits, experts.used);
            if self.margins.is_kept() {
                self.margins.lower(token, margin(logits, &chosen));
            }
            let mut weights: Vec<f32> = chosen.iter().map(|&expert| logits[expert]).collect();
            softmax(&mut weights);
            for (expert, weight) in chosen.into_iter().zip(weights) {
                let group = groups.entry(expert).or_default();
                group.0.push((token, weight));
                group.1.extend(&input[token * width..][..width]);
            }
        }
        let mut calls: Vec<Call> =
            groups.iter().map(|(&expert, group)| (&experts.routed, expert, &group.1[..])).collect();
        let mut members: Vec<_> = groups.values().map(|group| group.0.clone()).collect();
        if let Some(shared) = &experts.shared {
            calls.push((&shared.mlp, 0, input));
            members.push(self.multiplier.one(&shared.gate, input).into_iter().map(sigmoid).enumerate().collect());
        }
        let mut sum = vec![0.0; input.len()];
        for (members, results) in members.iter().zip(self.run_mlps(&calls)) {
            for (&(token, weight), result) in members.iter().zip(results.chunks(width)) {
                add_scaled(&mut sum[token * width..], weight, result);
            }
        }
        sum
    }

    fn run_mlps(&self, calls: &[Call]) -> Vec<Vec<f32>> {
        let widening = calls
            .iter()
            .flat_map(|&(mlp, index, input)| [&mlp.gate, &mlp.up].map(|matrix| Matmul { matrix, index, input }));
        let mut wide = self.multiplier.all(&widening.collect::<Vec<_>>());
        let tasks = wide
            .as_chunks_mut()
            .0
            .iter_mut()
            .flat_map(|[gate, up]| up.chunks_mut(TASK_VALUES).zip(gate.chunks(TASK_VALUES)));
        if calls.iter().map(|call| call.2.len()).sum::<usize>() > 2 * TASK_VALUES {
            self.multiplier.pool.map(tasks, |(up, gate)| times_silu(up, gate));
        } else {
            tasks.for_each(|(up, gate)| times_silu(up, gate));
        }
        let hidden = wide.iter().skip(1).step_by(2);
        let narrowing =
            calls.iter().zip(hidden).map(|(&(mlp, index, _), input)| Matmul { matrix: &mlp.down, index, input });
        self.multiplier.all(&narrowing.collect::<Vec<_>>())
    }
}
