//! Legs of two engines in alternating pairs, each leg in a quiet window. Legs are dropped on the probe's evidence
//! only, never for their value.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use crate::quiet::{Clock, Probe, Readings, Rules, Signal};

const SAMPLE_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Arm {
    /// The engine under test.
    Subject,
    /// The oracle, or the base of a change.
    Reference,
}

/// One start of one engine.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Leg<T> {
    pub arm: Arm,
    pub readings: Readings,
    pub measured: T,
    /// Why its pair does not count.
    pub discarded: Option<String>,
}

impl<T> Leg<T> {
    pub fn with<U>(&self, measured: U) -> Leg<U> {
        Leg { arm: self.arm, readings: self.readings.clone(), measured, discarded: self.discarded.clone() }
    }
}

pub trait Runner {
    type Measured;

    /// Shows it the legs so far, before each pair.
    fn recall(&mut self, _legs: &[Leg<Self::Measured>]) {}
    fn start(&mut self, arm: Arm) -> Result<()>;
    /// None while the leg runs. An engine that fails is an error, not contention.
    fn poll(&mut self) -> Result<Option<Self::Measured>>;
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum Outcome {
    Completed,
    /// Too many pairs were contended.
    GivingUp,
    /// With what last kept the machine from being quiet.
    NoQuietWindow(String),
}

impl Outcome {
    /// A completed run's code comes from its verdict.
    pub fn exit_code(&self) -> Option<u8> {
        match self {
            Self::Completed => None,
            Self::GivingUp => Some(2),
            Self::NoQuietWindow(_) => Some(4),
        }
    }
}

/// The pairs that count, each as (subject, reference).
pub fn kept_pairs<T>(legs: &[Leg<T>]) -> Vec<(&T, &T)> {
    let kept: Vec<_> = legs.iter().filter(|leg| leg.discarded.is_none()).collect();
    let pairs = kept
        .chunks_exact(2)
        .map(|pair| if pair[0].arm == Arm::Subject { (pair[0], pair[1]) } else { (pair[1], pair[0]) });
    pairs.map(|(subject, reference)| (&subject.measured, &reference.measured)).collect()
}

pub struct Harness<'a> {
    pub rules: &'a Rules,
    /// The signals that must be quiet: those that the run's device has, less any that the user chose to be blind to.
    pub watched: BTreeSet<Signal>,
    pub probe: &'a mut dyn Probe,
    pub clock: &'a dyn Clock,
}

impl Harness<'_> {
    /// Adds to `legs`, which may hold those of an interrupted run, until `pairs` are kept. Calls `save` after each pair.
    pub fn run<R: Runner>(
        &mut self,
        runner: &mut R,
        pairs: usize,
        legs: &mut Vec<Leg<R::Measured>>,
        mut save: impl FnMut(&[Leg<R::Measured>]) -> Result<()>,
    ) -> Result<Outcome> {
        let sample = self.probe.sample();
        for (signal, present) in [(Signal::Cpu, sample.cpu.is_some()), (Signal::Gpu, sample.gpu.is_some())] {
            if self.watched.contains(&signal) && !present {
                bail!("this machine gives no {signal:?} signal, so a run here must be declared blind to it");
            }
        }
        for _ in 0..self.rules.attempts {
            let kept = kept_pairs(legs).len();
            if kept >= pairs {
                break;
            }
            runner.recall(legs);
            let order =
                if kept.is_multiple_of(2) { [Arm::Subject, Arm::Reference] } else { [Arm::Reference, Arm::Subject] };
            let mut pair = Vec::new();
            // Why the machine was not quiet before a leg, and why it was not during one.
            let mut noise = None;
            let mut contention = None;
            for arm in order {
                noise = self.await_quiet().err();
                if noise.is_some() {
                    break;
                }
                let leg = self.leg(runner, arm)?;
                contention = self.rules.contention(&leg.readings, &self.watched, true);
                pair.push(leg);
                if contention.is_some() {
                    break;
                }
            }
            let discarded = contention.or(noise.clone());
            legs.extend(pair.into_iter().map(|leg| Leg { discarded: discarded.clone(), ..leg }));
            save(legs)?;
            if let Some(noise) = noise {
                return Ok(Outcome::NoQuietWindow(noise));
            }
        }
        Ok(if kept_pairs(legs).len() >= pairs { Outcome::Completed } else { Outcome::GivingUp })
    }

    /// Samples until `finished` has something.
    fn watch<T>(&mut self, mut finished: impl FnMut(Duration) -> Option<T>) -> (T, Readings) {
        let start = self.clock.now();
        let mut samples = vec![self.probe.sample()];
        loop {
            self.clock.sleep(SAMPLE_INTERVAL);
            let time = self.clock.now() - start;
            let result = finished(time);
            samples.push(self.probe.sample());
            if let Some(result) = result {
                return (result, Readings::over(&samples, time));
            }
        }
    }

    fn leg<R: Runner>(&mut self, runner: &mut R, arm: Arm) -> Result<Leg<R::Measured>> {
        runner.start(arm)?;
        let (measured, readings) = self.watch(|_| runner.poll().transpose());
        Ok(Leg { arm, readings, measured: measured?, discarded: None })
    }

    /// Waits for enough quiet seconds in a row.
    fn await_quiet(&mut self) -> std::result::Result<(), String> {
        let deadline = self.clock.now() + Duration::from_secs(self.rules.patience_seconds.into());
        let mut quiet_seconds = 0;
        while quiet_seconds < self.rules.seconds {
            let readings = self.watch(|time| (time >= Duration::from_secs(1)).then_some(())).1;
            quiet_seconds = match self.rules.contention(&readings, &self.watched, false) {
                Some(noise) if self.clock.now() >= deadline => return Err(noise),
                Some(_) => 0,
                None => quiet_seconds + 1,
            };
        }
        Ok(())
    }
}
