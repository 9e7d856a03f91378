//! Teacher-forced agreement with the oracle, through the paths that are timed: the prompt by prefill, and the scored
//! positions by decoding at the cell's concurrency. The nonce draws the length too, so no engine can be tuned to it.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;

use anyhow::{Result, ensure};
use rayon::prelude::*;

use super::{Comparison, Program, Workload, decisions, list, mix};
use crate::config::Accuracy;
use crate::record::Draw;
use crate::spec::Cell;

/// A prompt is longer than its context by less than this, so it may end anywhere in a page.
const LENGTH_SPREAD: usize = 64;

/// The rows that one start of an engine wrote: the last positions of each list, for each concurrency in turn.
struct Logits {
    file: File,
    vocabulary: usize,
    decisions: BTreeMap<String, String>,
}

impl Logits {
    fn of(
        program: &Program,
        workload: &Workload,
        lists: &[Vec<u32>],
        last: usize,
        concurrencies: &[usize],
    ) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let [ids, out] = ["tokens", "logits"].map(|name| folder.path().join(name).display().to_string());
        let text = |tokens: &Vec<u32>| tokens.iter().map(|id| format!("{id}\n")).collect::<String>();
        std::fs::write(&ids, lists.iter().map(text).collect::<Vec<_>>().join(";\n"))?;
        let values =
            [("tokens", ids), ("out", out.clone()), ("last", last.to_string()), ("slots", list(concurrencies))];
        let output = program.spawn(workload, &values)?.finish()?;
        let file = File::open(out)?;
        let rows = last * lists.len() * concurrencies.len();
        let bytes_a_token = size_of::<f32>() * rows;
        let bytes = file.metadata()?.len() as usize;
        ensure!(bytes > 0 && bytes.is_multiple_of(bytes_a_token), "{} left out logits", program.binary.display());
        Ok(Self { file, vocabulary: bytes / bytes_a_token, decisions: decisions(&output) })
    }

    fn row(&self, index: usize) -> Result<Vec<f32>> {
        let row_bytes = size_of::<f32>() * self.vocabulary;
        let mut bytes = vec![0; row_bytes];
        self.file.read_exact_at(&mut bytes, (row_bytes * index) as u64)?;
        let row: Vec<f32> = bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect();
        ensure!(row.iter().all(|logit| logit.is_finite()), "an engine wrote logits that are not finite");
        Ok(row)
    }
}

fn softmax(logits: &[f32]) -> Vec<f64> {
    let most = logits.iter().copied().fold(f32::MIN, f32::max);
    let weights: Vec<_> = logits.iter().map(|logit| f64::from(logit - most).exp()).collect();
    let total: f64 = weights.iter().sum();
    weights.into_iter().map(|weight| weight / total).collect()
}

/// Whether the likeliest tokens agree, and the KL over the oracle's `top` tokens and one bucket for the rest.
pub fn compare(oracle: &[f32], ours: &[f32], top: usize) -> (bool, f64) {
    let p = softmax(oracle);
    let q = softmax(ours);
    let top = top.clamp(1, p.len());
    let likelier_first = |&a: &usize, &b: &usize| p[b].total_cmp(&p[a]);
    let mut order: Vec<_> = (0..p.len()).collect();
    order.select_nth_unstable_by(top - 1, likelier_first);
    order[..top].sort_unstable_by(likelier_first);

    let (top_tokens, other_tokens) = order.split_at(top);
    let rest = |probabilities: &[f64]| other_tokens.iter().map(|&token| probabilities[token]).sum::<f64>();
    let buckets = top_tokens.iter().map(|&token| (p[token], q[token])).chain([(rest(&p), rest(&q))]);
    let kl = buckets.filter(|(p, _)| *p > 0.0).map(|(p, q)| p * (p / q.max(f64::MIN_POSITIVE)).ln()).sum();
    let same_top = q.iter().all(|&other| other <= q[top_tokens[0]]);
    (same_top, kl)
}

/// For the workload's one gate, with one start of each engine.
pub fn draws(comparison: &Comparison, rules: &Accuracy, sensitive: bool) -> Result<Vec<Draw>> {
    let Comparison { subject, reference, workload } = comparison;
    let gate = &workload.gates[0];
    let mut contexts = Vec::new();
    let mut prompts = Vec::new();
    for &context in &gate.context {
        for which in 0..rules.draws as u64 {
            let length = context + mix(workload.nonce ^ which) as usize % LENGTH_SPREAD;
            contexts.push(context);
            prompts.push(workload.prompt(which, length));
        }
    }
    let scored = prompts.iter().map(Vec::len).fold(rules.positions, usize::min);
    let expected = Logits::of(reference, workload, &prompts, scored, &[1])?;
    let got = Logits::of(subject, workload, &prompts, scored, &gate.concurrency)?;
    ensure!(got.vocabulary == expected.vocabulary, "the engines' vocabularies differ");

    let mut draws = Vec::new();
    for &concurrency in &gate.concurrency {
        for (which, prompt) in prompts.iter().enumerate() {
            // Our rows are in the order of the draws. The oracle ran each prompt once.
            let our_first_row = draws.len() * scored;
            let agreement = |position| {
                let oracle = expected.row(which * scored + position)?;
                Ok(compare(&oracle, &got.row(our_first_row + position)?, rules.top_tokens))
            };
            let rows: Vec<_> = (0..scored).into_par_iter().map(agreement).collect::<Result<_>>()?;
            draws.push(Draw {
                cell: Cell { context: contexts[which], concurrency },
                sensitive,
                length: prompt.len(),
                same_top: rows.iter().filter(|(same_top, _)| *same_top).count() as f64 / scored as f64,
                kl: rows.iter().map(|(_, kl)| kl).sum::<f64>() / scored as f64,
                decisions: got.decisions.clone(),
            });
        }
    }
    Ok(draws)
}
