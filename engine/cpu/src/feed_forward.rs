//! The feed-forward: one MLP, or experts with their tokens grouped so that each is read once.

use pronghorn_model::{Experts, Mlp};

use crate::math::{add_scaled, margin, sigmoid, softmax, top_indices};
use crate::matmul::{Matmul, Multiplier};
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
        let (Multiplier { pool, .. }, width) = (self.multiplier, self.model.width);
        let (logits, shared_gates) = match &experts.shared {
            Some(shared) => self.multiplier.each([&experts.router, &shared.gate], input).into(),
            None => (self.multiplier.one(&experts.router, input), Vec::new()),
        };
        let routes = self.route(experts, &logits);
        // Each choice as its expert, its token and its place in that token's route, with an expert's choices together.
        let mut choices = Vec::new();
        for (token, route) in routes.iter().enumerate() {
            choices.extend(route.iter().enumerate().map(|(place, &(expert, _))| (expert, token, place)));
        }
        choices.sort_unstable();
        // All the experts of a lone token share its input, which is then rounded only once.
        let is_lone = routes.len() == 1;
        let inputs = pool.make_rows(if is_lone { 0 } else { choices.len() }, width, |choice, row| {
            row.copy_from_slice(&input[choices[choice].1 * width..][..width]);
        });
        let (mut calls, mut inputs) = (Vec::new(), &inputs[..]);
        for group in choices.chunk_by(|a, b| a.0 == b.0) {
            let input = if is_lone { input } else { inputs.split_off(..group.len() * width).unwrap_or_default() };
            calls.push((&experts.routed, group[0].0, input));
        }
        calls.extend(experts.shared.as_ref().map(|shared| (&shared.mlp, 0, input)));
        let results = self.run_mlps(&calls);

        let mut rows = results.iter().flat_map(|result| result.chunks(width));
        let mut routed = vec![&[][..]; choices.len()];
        for (&(_, token, place), row) in choices.iter().zip(&mut rows) {
            routed[token * experts.used + place] = row;
        }
        let shared_rows: Vec<_> = rows.collect();
        pool.make_rows(routes.len(), width, |token, sum| {
            for (&(_, weight), row) in routes[token].iter().zip(&routed[token * experts.used..]) {
                add_scaled(sum, weight, row);
            }
            if let Some(&gate) = shared_gates.get(token) {
                add_scaled(sum, sigmoid(gate), shared_rows[token]);
            }
        })
    }

    /// Each token's experts in ascending order, with their weights.
    fn route(&mut self, experts: &Experts, logits: &[f32]) -> Vec<Vec<(usize, f32)>> {
        let wants_margins = self.margins.is_kept();
        let routes = self.multiplier.pool.map(logits.chunks(experts.router.rows()), |logits| {
            let chosen = top_indices(logits, experts.used);
            let margin = wants_margins.then(|| margin(logits, &chosen));
            let mut weights: Vec<f32> = chosen.iter().map(|&expert| logits[expert]).collect();
            softmax(&mut weights);
            (chosen.into_iter().zip(weights).collect::<Vec<_>>(), margin)
        });
        let (routes, margins): (Vec<_>, Vec<_>) = routes.into_iter().unzip();
        margins.into_iter().flatten().enumerate().for_each(|(token, margin)| self.margins.lower(token, margin));
        routes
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
            self.multiplier.pool.map(tasks, |(up, gate)| self.isa().times_silu(up, gate));
        } else {
            tasks.for_each(|(up, gate)| self.isa().times_silu(up, gate));
        }
        let hidden = wide.iter().skip(1).step_by(2);
        let narrowing =
            calls.iter().zip(hidden).map(|(&(mlp, index, _), input)| Matmul { matrix: &mlp.down, index, input });
        self.multiplier.all(&narrowing.collect::<Vec<_>>())
    }
}
