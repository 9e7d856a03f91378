//! The table of where a decode step's time goes.

use std::collections::BTreeMap;

use super::tables::thousands;
use super::{Point, ladder};
use crate::pairs::kept_pairs;
use crate::profile::LaunchTime;
use crate::project::Project;
use crate::spec::{Cell, Spec};

/// A launch has a line of its own only if it takes this share of a step at some rung.
const LEAST_SHARE: f64 = 0.02;

/// Of our last leg that counts. None if it has no profile.
fn rung(point: &Point) -> Option<(Cell, Vec<LaunchTime>)> {
    let cell = Cell { context: point.context, concurrency: point.concurrency };
    let launches = kept_pairs(&point.record.legs).last()?.0.profile(cell);
    (!launches.is_empty()).then_some((cell, launches))
}

/// The names of the launches that have lines, with the largest share of a step first.
fn largest(rungs: &[(Cell, Vec<LaunchTime>)]) -> Vec<&str> {
    let mut shares: BTreeMap<&str, f64> = BTreeMap::new();
    for (_, launches) in rungs {
        let step: f64 = launches.iter().map(|launch| launch.microseconds).sum();
        for launch in launches {
            let share = shares.entry(&launch.name).or_default();
            *share = share.max(launch.microseconds / step);
        }
    }
    let mut names: Vec<_> = shares.keys().copied().filter(|name| shares[name] >= LEAST_SHARE).collect();
    names.sort_by(|a, b| shares[b].total_cmp(&shares[a]));
    names
}

/// Sums the launches whose names are chosen. Empty if no rung has any.
fn line(title: &str, rungs: &[(Cell, Vec<LaunchTime>)], is_chosen: impl Fn(&str) -> bool) -> String {
    let entry = |launches: &[LaunchTime]| {
        let chosen = launches.iter().filter(|launch| is_chosen(&launch.name));
        let times = chosen.map(|launch| (launch.microseconds, launch.floor_microseconds));
        let (time, floor) = times.reduce(|sum, more| (sum.0 + more.0, sum.1 + more.1))?;
        Some(format!(" {} ({})", thousands(time), thousands(floor)))
    };
    let entries: Vec<_> = rungs.iter().map(|(_, launches)| entry(launches)).collect();
    if entries.iter().all(Option::is_none) {
        return String::new();
    }
    let entries: String = entries.into_iter().map(|entry| entry.unwrap_or_default() + " |").collect();
    format!("| {title} |{entries}\n")
}

/// For the rungs of a row's ladder whose deciding records have a profile. Empty if none has.
pub fn table(project: &Project, spec: &Spec) -> String {
    let rungs: Vec<_> = ladder(project, spec).iter().filter_map(rung).collect();
    let Some((Cell { context, .. }, _)) = rungs.first() else { return String::new() };
    let mut text = format!("\nEach launch's microseconds in a decode step at a context of {context}, with its ");
    text += "[floor](gates.md#profiles) in brackets:\n\n";
    let heads: String = rungs.iter().map(|(cell, _)| format!(" {} |", cell.concurrency)).collect();
    text += &format!("| Sequences |{heads}\n|---|{}\n", "--:|".repeat(rungs.len()));
    let names = largest(&rungs);
    for &name in &names {
        text += &line(name, &rungs, |other| other == name);
    }
    text += &line("all others", &rungs, |name| !names.contains(&name));
    text + &line("**the step**", &rungs, |_| true)
}
