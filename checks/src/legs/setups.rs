//! A served leg of an oracle that has several setups. Its first leg tries them all, and later legs run only those that
//! were the best for some cell. A round that is not known to count is stopped once it has fallen behind.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};

use super::loads::Round;
use super::served::{self, Server};
use super::{Observed, Program, Workload};
use crate::probe::Machine;
use crate::record::Measured;
use crate::scenario::{CARD_MARGIN_MIB, Note, SETUP, cheapest};

/// Among a leg's decisions: the size that was found for the oracle's cache of experts.
const CACHE_NOTE: &str = "moe-cache-mib";
/// The cache with which the oracle is started to see what else it takes of the card.
const TRIAL_CACHE_MIB: u64 = 1024;

/// `earlier` is what this program's first kept leg measured.
pub fn leg(program: &Program, workload: &Workload, earlier: Option<&Measured>) -> Result<Observed> {
    let setups = workload.gates[0].oracle_setups();
    let cells = || workload.gates.iter().flat_map(|gate| gate.cells().into_iter().map(move |cell| (gate, cell)));
    let known: Option<Vec<usize>> = cells().map(|(gate, cell)| earlier?.surveyed_setup(gate, cell)).collect();
    let wanted: BTreeSet<usize> = known.clone().unwrap_or_else(|| (0..setups.len()).collect()).into_iter().collect();

    let mut notes = BTreeMap::new();
    let mut sizes = Vec::new();
    if let Some(gib) = workload.gates[0].card_gib() {
        let [cache, surplus] = card_sizes(program, workload, gib, earlier)?;
        notes.insert(CACHE_NOTE.into(), cache.to_string());
        sizes = vec![("{cache}", cache), ("{surplus}", surplus)];
    }
    let mut tried = BTreeMap::new();
    let mut times = Vec::new();
    for &setup in &wanted {
        let flags =
            sizes.iter().fold(setups[setup].to_owned(), |flags, (word, mib)| flags.replace(word, &mib.to_string()));
        let program = Program { command: program.command.replace(SETUP, &flags), ..program.clone() };
        let cells_won = cells().zip(known.iter().flatten()).filter(|&(_, &best)| best == setup);
        let counting: Vec<_> = cells_won.filter_map(|((gate, cell), _)| Round::of(gate, cell)).collect();
        let rivals: Vec<_> = times.iter().filter(|(round, _)| !counting.contains(round)).copied().collect();
        match served::leg_against(&program, workload, &rivals) {
            Ok(served) => {
                times.extend(served.times);
                tried.insert(setup, served.observed);
            }
            // The first setup is known to work. Another may not, which must not lose what has been measured.
            Err(error) if known.is_none() && setup > 0 => eprintln!("the oracle failed with {flags}: {error:#}"),
            Err(error) => return Err(error),
        }
    }

    let mut known = known.map(Vec::into_iter);
    let mut samples = Vec::new();
    for (index, gate) in workload.gates.iter().enumerate() {
        let mut of_gate = Vec::new();
        for (at, cell) in gate.cells().into_iter().enumerate() {
            let best = match &mut known {
                Some(known) => known.next(),
                None => {
                    let cost = |setup| tried.get(setup).map_or(f64::INFINITY, |(_, samples)| samples[index][at].cost);
                    let costs: Vec<f64> = wanted.iter().map(cost).collect();
                    let list = costs.iter().map(f64::to_string).collect::<Vec<_>>().join(",");
                    notes.insert(Note::Survey.key(gate, cell), list);
                    cheapest(&costs)
                }
            };
            let best = best.context("no setup was tried")?;
            let (decisions, samples) = &tried[&best];
            let of_memory = [Note::CardBytes, Note::ResidentBytes].map(|note| note.key(gate, cell));
            notes.extend(of_memory.into_iter().filter_map(|key| decisions.get(&key).map(|bytes| (key, bytes.clone()))));
            notes.insert(Note::Setup.key(gate, cell), best.to_string());
            of_gate.push(samples[index][at].clone());
        }
        samples.push(of_gate);
    }
    Ok((notes, samples))
}

/// The values of `{cache}` and `{surplus}` that hold the oracle to a card of this size.
fn card_sizes(program: &Program, workload: &Workload, gib: u64, earlier: Option<&Measured>) -> Result<[u64; 2]> {
    const UNREADABLE: &str = "the card's memory cannot be read here";
    let machine = Machine::open();
    let allowed = (gib << 10).saturating_sub(CARD_MARGIN_MIB);
    let total = machine.card_bytes().context(UNREADABLE)? >> 20;
    let surplus = total.checked_sub(allowed).with_context(|| format!("this card has less than {gib} GiB"))?;
    if let Some(cache) = earlier.and_then(|earlier| earlier.decisions.get(CACHE_NOTE)?.parse().ok()) {
        return Ok([cache, surplus]);
    }
    let trial = workload.gates[0].oracle_setups()[0].replace("{cache}", &TRIAL_CACHE_MIB.to_string());
    let _server =
        Server::start(&Program { command: program.command.replace(SETUP, &trial), ..program.clone() }, workload)?;
    let used = machine.card_bytes_used().context(UNREADABLE)? >> 20;
    let cache = (TRIAL_CACHE_MIB + allowed).checked_sub(used);
    Ok([cache.with_context(|| format!("the oracle does not fit {gib} GiB, even with no experts"))?, surplus])
}
