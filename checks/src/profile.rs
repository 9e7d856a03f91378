//! Where the time of a decode step goes: each launch's time beside its floor.
//!
//! A leg of ours keeps these among its `decisions`, one for each launch of each cell, such as
//! `"profile-1024x8-attention": "calls=48 us=412.0 floor-us=301.5"`.

use crate::legs::settings;
use crate::record::Measured;
use crate::spec::{Axis, Cell, Device, Gate};

/// Has `pronghorn bench` profile some more steps after it has timed each cell.
pub const FLAG: &str = "--profile-steps";
/// Enough to even out the steps that store DeltaNet's state, which are one in four.
const STEPS: usize = 8;
const MICROSECONDS: f64 = 1e6;

/// All the launches of one name, in a mean step.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct LaunchTime {
    pub name: String,
    pub calls: f64,
    pub microseconds: f64,
    /// The time in which the card's memory could move their bytes.
    pub floor_microseconds: f64,
}

/// What `pronghorn bench` prints of the launches of one name, summed over the profiled steps.
#[derive(serde::Deserialize)]
pub(crate) struct Stage {
    name: String,
    calls: usize,
    seconds: f64,
    least_seconds: Option<f64>,
}

fn steps(gate: &Gate) -> usize {
    STEPS.min(gate.generate)
}

fn key_prefix(cell: Cell) -> String {
    format!("profile-{}x{}-", cell.context, cell.concurrency)
}

/// What Pronghorn's command ends with if gates that share their legs are profiled. None if they cannot be.
pub fn flags(gates: &[Gate], device: Device) -> Option<String> {
    let gate = gates.iter().find(|gate| gate.axis == Axis::Decode && device == Device::Cuda)?;
    Some(format!(" {FLAG} {}", steps(gate)))
}

/// The command that gives the same timings with no profile.
pub(crate) fn without_flags(command: &str) -> &str {
    let ending = command.rsplit_once(&format!(" {FLAG} "));
    ending.filter(|(_, steps)| steps.parse::<usize>().is_ok()).map_or(command, |(start, _)| start)
}

impl Stage {
    /// Its entry among a leg's `decisions`. None if the card does not tell its bandwidth.
    pub(crate) fn note(&self, gate: &Gate, cell: Cell) -> Option<(String, String)> {
        let steps = steps(gate) as f64;
        let calls = self.calls as f64 / steps;
        let time = MICROSECONDS * self.seconds / steps;
        let floor = MICROSECONDS * self.least_seconds? / steps;
        Some((key_prefix(cell) + &self.name, format!("calls={calls} us={time:.1} floor-us={floor:.1}")))
    }
}

impl Measured {
    /// Empty unless the leg profiled this cell.
    pub fn profile(&self, cell: Cell) -> Vec<LaunchTime> {
        let prefix = key_prefix(cell);
        let launch = |(key, note): (&String, &String)| {
            let name = key.strip_prefix(&prefix)?.into();
            let figures = settings(note);
            let figure = |name: &str| figures.get(name)?.parse().ok();
            Some(LaunchTime {
                name,
                calls: figure("calls")?,
                microseconds: figure("us")?,
                floor_microseconds: figure("floor-us")?,
            })
        };
        self.decisions.iter().filter_map(launch).collect()
    }
}
