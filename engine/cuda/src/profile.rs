//! Turning the kernels' time stamps into a profile.

use pronghorn_model::{KernelTime, Step};

use crate::program::Program;

/// Adds one step. A launch's time runs from the end of the one before it to its own end. `decode_keys` is what the
/// decode attention kernel read.
pub fn add_step(profile: &mut Vec<KernelTime>, programs: &[&Program], stamps: &[u64], step: &Step, decode_keys: usize) {
    let launches: Vec<_> = programs.iter().flat_map(|program| (program.first_stamp..).zip(&program.launches)).collect();
    // Only the sampler stamps its own end.
    let last_end = launches.last().filter(|_| !step.outputs.is_empty()).map(|(stamp, _)| stamp + 1);
    let ends = launches.iter().skip(1).map(|&(stamp, _)| stamp).chain(last_end);
    for (&(start, launch), end) in launches.iter().zip(ends) {
        let index = profile.iter().position(|time| time.name == launch.label).unwrap_or_else(|| {
            profile.push(KernelTime { name: launch.label.into(), ..KernelTime::default() });
            profile.len() - 1
        });
        let traffic = launch.traffic;
        let (expert_bytes, share_for_a_token) = traffic.routed;
        let share_of_experts = 1.0 - (1.0 - share_for_a_token).powi(step.tokens() as i32);
        let other_bytes = traffic.fixed + traffic.per_sequence * step.pieces.len() + traffic.per_key * decode_keys;
        let time = &mut profile[index];
        time.calls += 1;
        time.seconds += stamps[end].saturating_sub(stamps[start]) as f64 / 1e9;
        time.bytes += other_bytes as f64 + expert_bytes as f64 * share_of_experts;
    }
}
