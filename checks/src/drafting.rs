//! Gates on drafting: how a spec asks for one, the flags that each engine gets, and what a record keeps of it.
//!
//! A twin's draft block is random, so its drafts would never pass. Both engines are instead given `--spec-synth-rates`,
//! which does all the work of drafting and lets a coin decide what is accepted.

use crate::oracle::Oracle;
use crate::pairs::{Arm, Leg};
use crate::record::Measured;
use crate::spec::{Cell, Device, Gate};

/// The denominator that is no oracle, but the same Pronghorn with drafting off.
pub const PLAIN: &str = "pronghorn-plain";
/// The decision that holds a gate's rates, as in `0.84,0.70,0.58`. Rate i is the chance that the first i drafts all pass.
pub const ACCEPTANCE: &str = "synthetic-acceptance";
/// Both engines' default for `--spec-draft-n-max`, and so the number of rates.
pub const DEEPEST: usize = 3;

pub(crate) const PLAIN_FLAGS: &str = " --spec-type none";
/// Follows the oracle's production command. At depth 0 it is left out.
pub(crate) const ORACLE_FLAGS: &str = " --spec-type draft-mtp --spec-draft-n-max {depth} --spec-synth-rates {rates}";

impl Gate {
    /// Whether its twin has a draft block.
    pub fn is_drafting(&self) -> bool {
        self.acceptance().is_some() || self.is_against_plain()
    }

    pub fn is_against_plain(&self) -> bool {
        self.denominator == PLAIN
    }

    /// Whether its denominator is an oracle at the best of its depths.
    pub fn is_against_best_depth(&self) -> bool {
        self.acceptance().is_some() && !self.is_against_plain()
    }

    /// Its synthetic acceptance rates, as the spec has them.
    pub fn acceptance(&self) -> Option<&str> {
        self.decisions.get(ACCEPTANCE).map(String::as_str)
    }

    /// None unless they are [`DEEPEST`] chances that never rise.
    pub fn acceptance_rates(&self) -> Option<[f64; DEEPEST]> {
        let rates: Vec<f64> = self.acceptance()?.split(',').map(|rate| rate.parse().ok()).collect::<Option<_>>()?;
        let are_chances = rates.iter().all(|rate| (0.0..=1.0).contains(rate));
        let never_rise = rates.is_sorted_by(|earlier, later| earlier >= later);
        rates.try_into().ok().filter(|_| are_chances && never_rise)
    }
}

impl Oracle {
    /// [`Self::command`], with the flags that make it draft if the gate has it draft, and those of the gate's scenario.
    pub fn command_for(&self, row: &str, device: Device, gate: &Gate) -> Option<String> {
        let flags = if gate.is_against_best_depth() { ORACLE_FLAGS } else { "" };
        Some(gate.oracle_command(self.command(row, device, gate.axis)?) + flags)
    }
}

/// What a leg of a drafting gate notes of each cell, among its `decisions`.
#[derive(Clone, Copy)]
pub(crate) enum Note {
    /// The tokens accepted and drafted, as in `347/495`.
    Accepted,
    /// The depth that the oracle's sample is of.
    Depth,
    /// The oracle's tokens a second at each depth from 0, if the leg tried them all.
    Survey,
}

impl Note {
    pub(crate) fn key(self, cell: Cell) -> String {
        let name = match self {
            Self::Accepted => "accepted",
            Self::Depth => "depth",
            Self::Survey => "rate-by-depth",
        };
        format!("{name}-{}x{}", cell.context, cell.concurrency)
    }
}

impl Measured {
    pub(crate) fn depth(&self, cell: Cell) -> Option<usize> {
        self.decisions.get(&Note::Depth.key(cell))?.parse().ok()
    }

    /// The fastest depth, if this leg tried them all.
    pub(crate) fn surveyed_depth(&self, cell: Cell) -> Option<usize> {
        let rates = self.decisions.get(&Note::Survey.key(cell))?.split(',');
        let rates: Vec<f64> = rates.map(|rate| rate.parse().ok()).collect::<Option<_>>()?;
        fastest(&rates).filter(|_| rates.len() == DEEPEST + 1)
    }
}

pub(crate) fn fastest(rates: &[f64]) -> Option<usize> {
    (0..rates.len()).max_by(|&a, &b| rates[a].total_cmp(&rates[b]))
}

/// The oracle's best depth, if its first kept leg tried them all and every kept leg is of the fastest.
pub fn best_depth(legs: &[Leg<Measured>], cell: Cell) -> Option<usize> {
    let kept = || legs.iter().filter(|leg| leg.arm == Arm::Reference && leg.discarded.is_none());
    let best = kept().next()?.measured.surveyed_depth(cell)?;
    kept().all(|leg| leg.measured.depth(cell) == Some(best)).then_some(best)
}
