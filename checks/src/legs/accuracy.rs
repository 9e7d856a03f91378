//! Teacher-forced agreement with the oracle, through the paths that are timed: the prompt by prefill, and the scored
//! positions by decoding at the cell's concurrency. The nonce draws the length too, so no engine can be tuned to it.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};

use super::{Program, Workload, decisions, mix};
use crate::config::Accuracy;
use crate::record::Draw;
use crate::spec::Cell;

type Logits = (Vec<f32>, BTreeMap<String, String>);

fn logits(program: &Program, workload: &Workload, tokens: &[u32], last: usize, concurrency: usize) -> Result<Logits> {
    let folder = tempfile::tempdir()?;
    let [ids, out] = ["tokens", "logits"].map(|name| folder.path().join(name).display().to_string());
    std::fs::write(&ids, tokens.iter().map(|id| format!("{id}\n")).collect::<String>())?;
    let values =
        [("tokens", ids), ("out", out.clone()), ("last", last.to_string()), ("slots", concurrency.to_string())];
    let output = program.spawn(workload, &values)?.finish()?;
    let values: Vec<f32> = std::fs::read(out)?.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect();
    let sound = !values.is_empty() && values.len().is_multiple_of(last) && values.iter().all(|value| value.is_finite());
    ensure!(sound, "{} wrote logits that are missing or not finite", program.binary.display());
    Ok((values, decisions(&output)))
}

/// Whether the likeliest tokens agree, and the KL over the oracle's `top` tokens and one bucket for the rest.
fn compare(oracle: &[f32], ours: &[f32], top: usize) -> (bool, f64) {
    let [p, q] = [oracle, ours].map(|logits| {
        let most = logits.iter().copied().fold(f32::MIN, f32::max);
        let weights: Vec<_> = logits.iter().map(|logit| f64::from(logit - most).exp()).collect();
        let total: f64 = weights.iter().sum();
        weights.into_iter().map(|weight| weight / total).collect::<Vec<_>>()
    });
    let mut order: Vec<_> = (0..p.len()).collect();
    order.sort_unstable_by(|&a, &b| p[b].total_cmp(&p[a]));
    let (named, rest) = order.split_at(top.min(p.len()));
    let rest = rest.iter().fold((0.0, 0.0), |(a, b), &token| (a + p[token], b + q[token]));
    let buckets = named.iter().map(|&token| (p[token], q[token])).chain([rest]).filter(|(p, _)| *p > 0.0);
    (q.iter().all(|&other| other <= q[order[0]]), buckets.map(|(p, q)| p * (p / q.max(f64::MIN_POSITIVE)).ln()).sum())
}

pub fn draws(
    ours: &Program,
    oracle: &Program,
    workload: &Workload,
    rules: &Accuracy,
    sensitive: bool,
) -> Result<Vec<Draw>> {
    let mut draws = Vec::new();
    for (&context, which) in
        workload.gate.context.iter().flat_map(|context| (0..rules.draws as u64).map(move |which| (context, which)))
    {
        let tokens = workload.prompt(which, context + mix(workload.nonce ^ which) as usize % 64);
        let last = rules.positions.min(tokens.len());
        let expected = logits(oracle, workload, &tokens, last, 1)?.0;
        for &concurrency in &workload.gate.concurrency {
            let (got, decisions) = logits(ours, workload, &tokens, last, concurrency)?;
            ensure!(got.len() == expected.len(), "the engines' vocabularies differ");
            let rows = expected.chunks(got.len() / last).zip(got.chunks(got.len() / last));
            let (same, kl) = rows
                .map(|(a, b)| compare(a, b, rules.top_tokens))
                .fold((0.0, 0.0), |sum, (same, kl)| (sum.0 + f64::from(same), sum.1 + kl));
            let (same_top, kl) = (same / last as f64, kl / last as f64);
            draws.push(Draw {
                cell: Cell { context, concurrency },
                sensitive,
                length: tokens.len(),
                same_top,
                kl,
                decisions,
            });
        }
    }
    Ok(draws)
}
