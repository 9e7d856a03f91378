//! A served leg with synthetic acceptance.
//!
//! Against an oracle, each cell has starts of its own, so that both engines have as many slots as streams. The oracle's
//! depth is fixed at its start, so its first leg tries every depth and later legs run only the fastest.

use anyhow::{Context, Result, ensure};

use super::client::Drafts;
use super::served::{self, Served};
use super::{Observed, Program, Workload};
use crate::drafting::{DEEPEST, Note, ORACLE_FLAGS, PLAIN_FLAGS, fastest};
use crate::record::Measured;
use crate::spec::{Cell, Gate};

/// How many standard deviations the share of accepted drafts may stray before a leg is refused.
const MOST_DEVIATIONS: f64 = 4.0;
/// The most that one round's share can have, as it lies between 0 and 1.
const ROUND_DEVIATION: f64 = 0.5;
/// The oracle sometimes aborts while it drafts, and one such start should not lose a whole leg.
const ORACLE_ATTEMPTS: usize = 3;

/// `earlier` is what this program's first kept leg measured.
pub fn leg(program: &Program, workload: &Workload, earlier: Option<&Measured>) -> Result<Observed> {
    let gate = &workload.gates[0];
    let rates = gate.acceptance_rates().with_context(|| format!("{} has no usable acceptance rates", gate.id))?;
    if gate.is_against_plain() {
        return run_pronghorn(program, workload, &rates);
    }
    let mut whole: Observed = (Default::default(), vec![Vec::new(); workload.gates.len()]);
    for cell in gate.cells() {
        let workload = &only(workload, cell);
        let (decisions, samples) = if program.command.ends_with(ORACLE_FLAGS) {
            let run = |depth: usize| run_oracle(program, workload, &rates[..depth]);
            at_best_depth(cell, earlier.and_then(|earlier| earlier.surveyed_depth(cell)), run)?
        } else {
            run_pronghorn(program, workload, &rates)?
        };
        whole.0.extend(decisions);
        whole.1.iter_mut().zip(samples).for_each(|(all, samples)| all.extend(samples));
    }
    Ok(whole)
}

fn only(workload: &Workload, cell: Cell) -> Workload {
    let cut = |gate: &Gate| Gate { context: vec![cell.context], concurrency: vec![cell.concurrency], ..gate.clone() };
    Workload { gates: workload.gates.iter().map(cut).collect(), ..workload.clone() }
}

fn at_best_depth(cell: Cell, known: Option<usize>, run: impl Fn(usize) -> Result<Observed>) -> Result<Observed> {
    let (depth, mut observed) = match known {
        Some(depth) => (depth, run(depth)?),
        None => {
            let mut tried = (0..=DEEPEST).map(run).collect::<Result<Vec<_>>>()?;
            let rates: Vec<_> = tried.iter().map(|(_, samples)| samples[0][0].rate()).collect();
            let depth = fastest(&rates).context("no depth was tried")?;
            let mut best = tried.swap_remove(depth);
            best.0.insert(Note::Survey.key(cell), rates.iter().map(f64::to_string).collect::<Vec<_>>().join(","));
            (depth, best)
        }
    };
    observed.0.insert(Note::Depth.key(cell), depth.to_string());
    Ok(observed)
}

/// At the depth that `rates` has. It must accept no less than they promise, or the denominator would be slowed.
fn run_oracle(program: &Program, workload: &Workload, rates: &[f64]) -> Result<Observed> {
    let command = if rates.is_empty() {
        program.command.replace(ORACLE_FLAGS, "")
    } else {
        let list = rates.iter().map(f64::to_string).collect::<Vec<_>>().join(",");
        program.command.replace("{depth}", &rates.len().to_string()).replace("{rates}", &list)
    };
    let program = Program { command, ..program.clone() };
    let served = with_retries(|| served::leg(&program, workload))
        .with_context(|| format!("the oracle failed {ORACLE_ATTEMPTS} times at depth {}", rates.len()))?;
    for (_, drafts) in &served.drafts {
        let depth = rates.len();
        ensure!(accepts_enough(*drafts, rates), "the oracle accepted {drafts} drafts at depth {depth}, too few");
    }
    Ok(with_counts(served))
}

fn with_retries<T>(mut run: impl FnMut() -> Result<T>) -> Result<T> {
    for _ in 1..ORACLE_ATTEMPTS {
        match run() {
            Ok(result) => return Ok(result),
            Err(error) => eprintln!("starting the oracle again, because {error:#}"),
        }
    }
    run()
}

/// It chooses its own depth, down to none, so its acceptance has only an upper bound.
fn run_pronghorn(program: &Program, workload: &Workload, rates: &[f64]) -> Result<Observed> {
    let served = served::leg(program, workload)?;
    for (_, drafts) in &served.drafts {
        let is_plain = program.command.ends_with(PLAIN_FLAGS);
        ensure!(!is_plain || drafts.drafted == 0, "Pronghorn drafted {} tokens with drafting off", drafts.drafted);
        ensure!(!accepts_too_many(*drafts, rates), "Pronghorn accepted {drafts} drafts, more than the rates allow");
    }
    Ok(with_counts(served))
}

fn with_counts(Served { observed: (mut decisions, samples), drafts, .. }: Served) -> Observed {
    decisions.extend(drafts.into_iter().map(|(cell, drafts)| (Note::Accepted.key(cell), drafts.to_string())));
    (decisions, samples)
}

/// The share of drafts that were accepted, and how far chance could have moved it. None if there were no drafts.
fn share(drafts: Drafts) -> Option<(f64, f64)> {
    let fewest_rounds = drafts.drafted as f64 / DEEPEST as f64;
    let slack = MOST_DEVIATIONS * ROUND_DEVIATION / fewest_rounds.sqrt();
    (drafts.drafted > 0).then(|| (drafts.accepted as f64 / drafts.drafted as f64, slack))
}

fn accepts_enough(drafts: Drafts, rates: &[f64]) -> bool {
    let expected = || rates.iter().sum::<f64>() / rates.len() as f64;
    rates.is_empty() || share(drafts).is_some_and(|(share, slack)| share + slack >= expected())
}

/// The share is highest at depth 1, where it is the first rate.
fn accepts_too_many(drafts: Drafts, rates: &[f64]) -> bool {
    share(drafts).is_some_and(|(share, slack)| share - slack > rates[0])
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;
    use crate::record::Sample;

    #[test]
    fn the_oracle_is_tried_at_every_depth_once_and_its_fastest_counts() {
        let cell = Cell { context: 8, concurrency: 4 };
        let tried = RefCell::new(Vec::new());
        let run = |depth: usize| {
            tried.borrow_mut().push(depth);
            let sample = Sample { cell, tokens: 100, cost: [2.0, 4.0, 1.0, 5.0][depth], least_cost: None };
            Ok((Default::default(), vec![vec![sample]]))
        };
        let (decisions, samples) = at_best_depth(cell, None, run).unwrap();
        assert_eq!(samples[0][0].cost, 1.0);
        assert_eq!((&*decisions["depth-8x4"], &*decisions["rate-by-depth-8x4"]), ("2", "50,25,100,20"));

        let first = Measured { decisions, ..Default::default() };
        at_best_depth(cell, first.surveyed_depth(cell), run).unwrap();
        assert_eq!(*tried.borrow(), [0, 1, 2, 3, 2]);
    }

    #[test]
    fn an_oracle_that_aborts_is_started_again_but_not_for_ever() {
        let starts_with_failures = |failures: usize| {
            let mut starts = 0;
            let outcome = with_retries(|| {
                starts += 1;
                ensure!(starts > failures, "it aborted");
                Ok(())
            });
            (starts, outcome.is_ok())
        };
        assert_eq!([0, 2, 9].map(starts_with_failures), [(1, true), (3, true), (3, false)]);
    }

    #[test]
    fn acceptance_that_would_flatter_pronghorn_is_refused() {
        let rates = [0.65, 0.41, 0.26];
        let of_600 = |accepted| Drafts { drafted: 600, accepted };
        assert!(accepts_enough(of_600(230), &rates) && !accepts_enough(of_600(150), &rates));
        assert!(accepts_enough(Drafts::default(), &[]) && !accepts_enough(Drafts::default(), &rates));
        assert!(!accepts_too_many(of_600(420), &rates) && accepts_too_many(of_600(500), &rates));
        assert!(!accepts_too_many(Drafts::default(), &[0.0; DEEPEST]));
    }
}
