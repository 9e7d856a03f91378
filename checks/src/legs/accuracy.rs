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
        let (file, bytes_a_token) = (File::open(out)?, 4 * last * lists.len() * concurrencies.len());
        let bytes = file.metadata()?.len() as usize;
        ensure!(bytes > 0 && bytes.is_multiple_of(bytes_a_token), "{} left out logits", program.binary.display());
        Ok(Self { file, vocabulary: bytes / bytes_a_token, decisions: decisions(&output) })
    }

    fn row(&self, index: usize) -> Result<Vec<f32>> {
        let mut bytes = vec![0; 4 * self.vocabulary];
        self.file.read_exact_at(&mut bytes, (4 * self.vocabulary * index) as u64)?;
        let row: Vec<f32> = bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect();
        ensure!(row.iter().all(|logit| logit.is_finite()), "an engine wrote logits that are not finite");
        Ok(row)
    }
}

/// Whether the likeliest tokens agree, and the KL over the oracle's `top` tokens and one bucket for the rest.
pub fn compare(oracle: &[f32], ours: &[f32], top: usize) -> (bool, f64) {
    let [p, q] = [oracle, ours].map(|logits| {
        let most = logits.iter().copied().fold(f32::MIN, f32::max);
        let weights: Vec<_> = logits.iter().map(|logit| f64::from(logit - most).exp()).collect();
        let total: f64 = weights.iter().sum();
        weights.into_iter().map(|weight| weight / total).collect::<Vec<_>>()
    });
    let mut order: Vec<_> = (0..p.len()).collect();
    let (named, rest) = {
        let top = top.clamp(1, p.len());
        order.select_nth_unstable_by(top - 1, |&a, &b| p[b].total_cmp(&p[a]));
        order[..top].sort_unstable_by(|&a, &b| p[b].total_cmp(&p[a]));
        order.split_at(top)
    };
    let rest = rest.iter().fold((0.0, 0.0), |(a, b), &token| (a + p[token], b + q[token]));
    let buckets = named.iter().map(|&token| (p[token], q[token])).chain([rest]).filter(|(p, _)| *p > 0.0);
    (q.iter().all(|&other| other <= q[order[0]]), buckets.map(|(p, q)| p * (p / q.max(f64::MIN_POSITIVE)).ln()).sum())
}

/// For the workload's one gate, with one start of each engine.
pub fn draws(comparison: &Comparison, rules: &Accuracy, sensitive: bool) -> Result<Vec<Draw>> {
    let Comparison { subject, reference, workload } = comparison;
    let gate = &workload.gates[0];
    let drawn = gate.context.iter().flat_map(|&context| (0..rules.draws as u64).map(move |which| (context, which)));
    let (contexts, lists): (Vec<_>, Vec<_>) = drawn
        .map(|(context, which)| (context, workload.prompt(which, context + mix(workload.nonce ^ which) as usize % 64)))
        .unzip();
    let last = lists.iter().map(Vec::len).fold(rules.positions, usize::min);
    let expected = Logits::of(reference, workload, &lists, last, &[1])?;
    let got = Logits::of(subject, workload, &lists, last, &gate.concurrency)?;
    ensure!(got.vocabulary == expected.vocabulary, "the engines' vocabularies differ");

    let draw = |index: usize| {
        let which = index % lists.len();
        let rows = (0..last).into_par_iter().map(|position| {
            Ok(compare(&expected.row(which * last + position)?, &got.row(index * last + position)?, rules.top_tokens))
        });
        let rows: Vec<_> = rows.collect::<Result<_>>()?;
        Ok(Draw {
            cell: Cell { context: contexts[which], concurrency: gate.concurrency[index / lists.len()] },
            sensitive,
            length: lists[which].len(),
            same_top: rows.iter().filter(|row| row.0).count() as f64 / last as f64,
            kl: rows.iter().map(|row| row.1).sum::<f64>() / last as f64,
            decisions: got.decisions.clone(),
        })
    };
    (0..gate.concurrency.len() * lists.len()).map(draw).collect()
}
