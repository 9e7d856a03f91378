//! Whether the machine was ours alone. Load average and process names are never judged: both make a harness wait on
//! itself.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rules {
    pub seconds: u32,
    pub patience_seconds: u32,
    foreign_cpu: f64,
    throttled: f64,
    gpu_utilisation: f64,
    pub attempts: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Signal {
    Cpu,
    Gpu,
}

/// The machine at one moment. A signal that the platform lacks is None.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sample {
    pub cpu: Option<CpuCounters>,
    pub gpu: Option<GpuState>,
}

/// In ticks since some start.
#[derive(Clone, Copy, Debug, Default)]
pub struct CpuCounters {
    pub total: u64,
    /// All but idle and waiting for I/O, so stolen time is included.
    pub busy: u64,
    /// Of this process and all its descendants, living or reaped.
    pub own: u64,
    /// None where there is no quota.
    pub throttled: Option<Duration>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GpuState {
    /// Counted, not identified: in a container the driver's process ids are not ours.
    pub contexts: usize,
    pub utilisation: f64,
    /// By heat or by the power brake.
    pub slowed: bool,
    pub power_capped: bool,
    pub clock_mhz: u32,
}

pub trait Probe {
    fn sample(&mut self) -> Sample;
}

pub trait Clock {
    fn now(&self) -> Duration;
    fn sleep(&self, time: Duration);
}

/// What was seen over a stretch of time.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Readings {
    /// The share of all CPU time that went to others. None if the counters were absent, stalled or ran backwards.
    pub foreign_cpu: Option<f64>,
    pub throttled: Option<f64>,
    /// The worst of each field. None if any sample lacked it.
    pub gpu: Option<GpuState>,
}

impl Readings {
    pub fn over(samples: &[Sample], time: Duration) -> Self {
        let ends = samples.first().zip(samples.last()).and_then(|(first, last)| first.cpu.zip(last.cpu));
        let foreign_cpu = ends.and_then(|(first, last)| {
            let total = last.total.checked_sub(first.total).filter(|&ticks| ticks > 0)?;
            let busy = last.busy.checked_sub(first.busy)?;
            let own = last.own.checked_sub(first.own)?;
            Some(busy.saturating_sub(own) as f64 / total as f64)
        });
        let throttled =
            ends.and_then(|(first, last)| Some(last.throttled?.abs_diff(first.throttled?).div_duration_f64(time)));
        let worst = |a: GpuState, b: GpuState| GpuState {
            contexts: a.contexts.max(b.contexts),
            utilisation: a.utilisation.max(b.utilisation),
            slowed: a.slowed || b.slowed,
            power_capped: a.power_capped || b.power_capped,
            clock_mhz: a.clock_mhz.min(b.clock_mhz),
        };
        let states: Option<Vec<_>> = samples.iter().map(|sample| sample.gpu).collect();
        Self { foreign_cpu, throttled, gpu: states.and_then(|states| states.into_iter().reduce(worst)) }
    }
}

impl Rules {
    /// Why these readings are not quiet, by the signals that are watched. `running` says that our engine was.
    pub fn contention(&self, readings: &Readings, watched: &BTreeSet<Signal>, running: bool) -> Option<String> {
        let cpu = || match (readings.foreign_cpu, readings.throttled) {
            (None, _) => Some("the CPU's counters stalled or ran backwards".into()),
            (Some(share), _) if share > self.foreign_cpu => {
                Some(format!("other work took {:.0}% of the CPU", 100.0 * share))
            }
            (_, Some(share)) if share > self.throttled => {
                Some(format!("the CPU quota throttled {:.0}% of the time", 100.0 * share))
            }
            _ => None,
        };
        let gpu = || match readings.gpu {
            None => Some("the GPU could not be read".into()),
            Some(gpu) if gpu.contexts > usize::from(running) => Some("another process is using the GPU".into()),
            Some(gpu) if gpu.slowed => Some("the GPU was slowed by heat or its power brake".into()),
            Some(gpu) if !running && gpu.utilisation > self.gpu_utilisation => Some("the GPU is busy".into()),
            Some(_) => None,
        };
        watched.iter().find_map(|signal| if *signal == Signal::Cpu { cpu() } else { gpu() })
    }
}
