//! What holds of the legs of every timed run, whether against an oracle or another build.

use std::collections::BTreeSet;

use super::{AGAIN, Auditor};
use crate::pairs::{Arm, Leg, kept_pairs};
use crate::project::Project;
use crate::quiet::Signal;
use crate::record::Measured;

pub fn legs<T>(
    audit: &mut Auditor<T>,
    project: &Project,
    legs: &[Leg<Measured>],
    watched: &BTreeSet<Signal>,
    wanted_pairs: usize,
) {
    let kept: Vec<_> = legs.iter().filter(|leg| leg.discarded.is_none()).collect();
    let pairs = kept_pairs(legs);
    let mut require = |holds, problem: &str| audit.require(holds, "\"legs\"", problem, AGAIN);
    for noise in kept.iter().filter_map(|leg| project.config.quiet.contention(&leg.readings, watched, true)) {
        require(false, &format!("a kept leg was contended: {noise}"));
    }
    let order = [Arm::Subject, Arm::Reference, Arm::Reference, Arm::Subject].into_iter().cycle();
    require(kept.iter().zip(order).all(|(leg, arm)| leg.arm == arm), "its pairs do not alternate");
    let work = |leg: &Measured| leg.samples.iter().map(|sample| (sample.cell, sample.tokens)).collect::<Vec<_>>();
    require(pairs.iter().all(|(a, b)| work(a) == work(b)), "its arms differ in cells or token counts");
    let same_inputs = kept.windows(2).all(|legs| legs[0].measured.inputs == legs[1].measured.inputs);
    require(same_inputs, "its arms differ in artifact or prompts");
    let too_few = format!("it is completed with too few pairs, {} of {wanted_pairs}", pairs.len());
    audit.require(pairs.len() >= wanted_pairs, "\"outcome\"", too_few, AGAIN);
}
