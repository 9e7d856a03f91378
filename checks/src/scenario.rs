//! Gates on the ways that people run a server: on a small card, behind agents, with images, or with an option on.
//!
//! A gate asks for these by its `decisions`. The harness puts them in the command lines or the requests, so no engine
//! reports them.

use std::collections::BTreeMap;

use crate::drafting::ACCEPTANCE;
use crate::oracle::Tool;
use crate::pairs::{Arm, Leg};
use crate::record::Measured;
use crate::spec::{Cell, Gate};

/// The denominator that is no oracle, but the same Pronghorn without the gate's [options](Gate::options).
pub const BASE: &str = "pronghorn-base";
pub const WORKLOAD: &str = "workload";
/// The card's memory that both engines are held to.
pub const CARD_GIB: &str = "card-gib";
/// The host's memory that Pronghorn is held to.
pub const HOST_GIB: &str = "host-gib";
/// The `--topics` of the twin.
pub const TOPICS: &str = "topics";
/// `on` leaves Pronghorn's prefix cache at its default size.
pub const PREFIX_CACHE: &str = "prefix-cache";
/// `on` asks Pronghorn for `--deterministic`.
pub const DETERMINISTIC: &str = "deterministic";
/// A pair of a decode gate also meets its threshold if Pronghorn reached this share of the memory's bandwidth.
pub const BANDWIDTH_SHARE: &str = "or-bandwidth-share";
/// The decisions that the harness carries out. A change of one voids a gate's records.
pub const OF_THE_HARNESS: [&str; 8] =
    [ACCEPTANCE, BANDWIDTH_SHARE, WORKLOAD, CARD_GIB, HOST_GIB, TOPICS, PREFIX_CACHE, DETERMINISTIC];

/// What each engine leaves free of a small card.
pub(crate) const CARD_MARGIN_MIB: u64 = 150;
/// In the oracle's command, stands for the flags of one of its [setups](Gate::oracle_setups).
pub(crate) const SETUP: &str = "{setup}";

/// What a served gate's clients send. docs/gates.md describes each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Load {
    Plain,
    Topics,
    Agents,
    Images,
}

impl Gate {
    fn decision(&self, id: &str) -> Option<&str> {
        self.decisions.get(id).map(String::as_str)
    }

    /// None if the gate names a workload that there is not.
    pub fn load(&self) -> Option<Load> {
        match self.decision(WORKLOAD) {
            None => Some(Load::Plain),
            Some("topics") => Some(Load::Topics),
            Some("agents") => Some(Load::Agents),
            Some("images") => Some(Load::Images),
            Some(_) => None,
        }
    }

    pub fn card_gib(&self) -> Option<u64> {
        self.decision(CARD_GIB)?.parse().ok()
    }

    pub fn host_gib(&self) -> Option<u64> {
        self.decision(HOST_GIB)?.parse().ok()
    }

    /// None unless it is above 0 and at most 1.
    pub fn bandwidth_share(&self) -> Option<f64> {
        self.decision(BANDWIDTH_SHARE)?.parse().ok().filter(|&share| 0.0 < share && share <= 1.0)
    }

    pub fn topics(&self) -> Option<&str> {
        self.decision(TOPICS)
    }

    pub fn is_against_base(&self) -> bool {
        self.denominator == BASE
    }

    /// Whether requests may reuse each other's prompts.
    pub fn caches_prompts(&self) -> bool {
        self.load() == Some(Load::Agents) || self.decision(PREFIX_CACHE) == Some("on")
    }

    /// Whether it is measured in any other way than the plain ladders and the drafting gates are.
    pub fn is_scenario(&self) -> bool {
        let of_scenario = |id: &str| OF_THE_HARNESS.contains(&id) && ![ACCEPTANCE, BANDWIDTH_SHARE].contains(&id);
        self.decisions.keys().any(|id| of_scenario(id)) || self.is_against_base() || !self.cache_flags().is_empty()
    }

    /// Its decisions, but for the one that only the clients act on.
    pub(crate) fn server_decisions(&self) -> BTreeMap<&String, &String> {
        self.decisions.iter().filter(|(id, _)| *id != WORKLOAD).collect()
    }

    /// For either engine.
    pub(crate) fn cache_flags(&self) -> String {
        let quantised = self.decision("cache-type").filter(|kind| *kind != "f16");
        quantised.map(|kind| format!(" -ctk {kind} -ctv {kind}")).unwrap_or_default()
    }

    /// The decisions in which it differs from [`BASE`].
    pub fn options(&self) -> Vec<&'static str> {
        let options = [
            ("kernels", self.is_portable()),
            ("cache-type", !self.cache_flags().is_empty()),
            (PREFIX_CACHE, self.decision(PREFIX_CACHE) == Some("on")),
            (DETERMINISTIC, self.decision(DETERMINISTIC) == Some("on")),
        ];
        options.into_iter().filter(|&(_, is_on)| is_on).map(|(id, _)| id).collect()
    }

    /// The gate that [`BASE`] is run as.
    pub(crate) fn without_options(&self) -> Self {
        let mut base = self.clone();
        base.decisions.retain(|id, _| !self.options().contains(&id.as_str()));
        base
    }

    /// What Pronghorn's command gets for the scenario. Lookup drafts are off, as they are in the oracle.
    pub(crate) fn our_scenario_flags(&self) -> String {
        let flags = [
            self.card_gib().map(|gib| format!(" --card-memory {gib}G -fitt {CARD_MARGIN_MIB} --metrics")),
            self.host_gib().map(|gib| format!(" --host-memory {gib}G")),
            (self.load() == Some(Load::Images)).then(|| " --mmproj {mmproj}".into()),
            self.options().contains(&DETERMINISTIC).then(|| " --deterministic".into()),
            (self.is_scenario() && Tool::of(self.axis) == Tool::Server).then(|| " --spec-type none".into()),
        ];
        self.cache_flags() + &flags.into_iter().flatten().collect::<String>()
    }

    /// The oracle's production command, changed for the scenario. Of two values for a flag, it takes the later.
    pub(crate) fn oracle_command(&self, production: String) -> String {
        const NO_PROMPT_CACHE: &str = " -cram 0 -ctxcp 0";
        // Where no prompt recurs, its prompt cache would only slow it.
        let reuses_prompts = self.load() == Some(Load::Agents);
        let command = if reuses_prompts { production.replace(NO_PROMPT_CACHE, "") } else { production };
        let mmproj = if self.load() == Some(Load::Images) { " --mmproj {mmproj}" } else { "" };
        let setup = if self.oracle_setups().is_empty() { String::new() } else { format!(" {SETUP}") };
        // Only experts that are not mapped are pinned.
        let host = if self.card_gib().is_some() { " -t {threads} -lm none" } else { "" };
        format!("{command}{}{mmproj}{host}{setup}", self.cache_flags())
    }

    /// The flags with which the oracle is tried, if no one setting is known to be its best. `{surplus}` is what it must
    /// leave free of the real card, and `{cache}` is the cache of experts that fills the small one, both in MiB.
    pub fn oracle_setups(&self) -> &'static [&'static str] {
        match self.load() {
            _ if self.is_against_base() || Tool::of(self.axis) != Tool::Server => &[],
            _ if self.card_gib().is_some() => &[
                "-cmoe --moe-cache-mib {cache}",
                "-cmoe --moe-cache-mib {cache} --moe-cache-cpu-share 0.5",
                "-cmoe --moe-cache-mib {cache} --moe-cache-cpu-share 0.95",
                "-ngl auto -fit on -fitt {surplus}",
            ],
            Some(Load::Agents) => &["-no-kvu", "-no-kvu --no-cache-idle-slots", "-kvu --no-cache-idle-slots"],
            _ => &[],
        }
    }
}

/// What a leg notes of one cell of one gate, among its `decisions`.
#[derive(Clone, Copy)]
pub(crate) enum Note {
    /// The index of the oracle's setup that the sample is of.
    Setup,
    /// The cost at each of its setups, if the leg tried them all. That of one that failed is infinite, and one
    /// that fell behind has the time at which it was stopped.
    Survey,
    /// Of Pronghorn's cache of experts, as a share of the experts used.
    Hits,
    /// By that cache, for each token generated.
    FetchedBytes,
    /// Of the card, once the cell has run.
    CardBytes,
    /// The most of the host that the engine has had.
    ResidentBytes,
}

impl Note {
    pub(crate) fn key(self, gate: &Gate, cell: Cell) -> String {
        let name = match self {
            Self::Setup => "setup",
            Self::Survey => "cost-by-setup",
            Self::Hits => "hits",
            Self::FetchedBytes => "fetched-bytes-a-token",
            Self::CardBytes => "card-bytes",
            Self::ResidentBytes => "resident-bytes",
        };
        format!("{name}-{}-{}x{}", gate.id, cell.context, cell.concurrency)
    }
}

impl Measured {
    pub(crate) fn note(&self, note: Note, gate: &Gate, cell: Cell) -> Option<f64> {
        self.decisions.get(&note.key(gate, cell))?.parse().ok()
    }

    fn survey(&self, gate: &Gate, cell: Cell) -> Option<Vec<f64>> {
        self.decisions.get(&Note::Survey.key(gate, cell))?.split(',').map(|cost| cost.parse().ok()).collect()
    }

    /// The oracle's best setup, if this leg tried them all.
    pub(crate) fn surveyed_setup(&self, gate: &Gate, cell: Cell) -> Option<usize> {
        let costs = self.survey(gate, cell)?;
        cheapest(&costs).filter(|_| costs.len() == gate.oracle_setups().len())
    }
}

pub(crate) fn cheapest(costs: &[f64]) -> Option<usize> {
    (0..costs.len()).min_by(|&a, &b| costs[a].total_cmp(&costs[b]))
}

/// How many of the oracle's setups could not be run.
pub(crate) fn failed_setups(legs: &[Leg<Measured>], gate: &Gate, cell: Cell) -> usize {
    let survey = legs.iter().rev().find_map(|leg| leg.measured.survey(gate, cell));
    survey.into_iter().flatten().filter(|cost| cost.is_infinite()).count()
}

/// The oracle's best setup, if its first kept leg tried them all and every kept leg is of the best.
pub fn best_setup(legs: &[Leg<Measured>], gate: &Gate, cell: Cell) -> Option<&'static str> {
    let kept = || legs.iter().filter(|leg| leg.arm == Arm::Reference && leg.discarded.is_none());
    let best = kept().next()?.measured.surveyed_setup(gate, cell)?;
    let is_always_best = kept().all(|leg| leg.measured.note(Note::Setup, gate, cell) == Some(best as f64));
    is_always_best.then(|| gate.oracle_setups()[best])
}
