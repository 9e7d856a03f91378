//! What decode steps have been seen to cost, and so how many drafts pay.

use std::collections::BTreeMap;
use std::time::Duration;

/// A size's time is believed after this many steps, as a first one may be slow for reasons of its own.
const TRUSTED_AFTER: usize = 2;
/// It is forgotten after this many steps of other sizes, as contexts grow and the machine's load changes.
const FORGOTTEN_AFTER: u64 = 512;
/// The weight of a new time in the running mean.
const SMOOTHING: f32 = 0.125;
/// One slow step counts as at most this multiple of the mean.
const MAX_OUTLIER: f32 = 2.0;
/// Until it is tried, a draft row is hoped to cost this share of a stream's row, and a pass through the draft block this
/// share of a step. Hope makes the scheduler try them.
const HOPED_SHARE: f32 = 0.05;
/// Drafts must promise this multiple of the plain rate, as both the times and the chances are estimates.
const REQUIRED_GAIN: f32 = 1.05;
/// To prepare the next step, the host is left this share of a step's time, and at least so many seconds. They also cover
/// a thread that wakes late, and a step that ends early.
const HOST_SHARE: f32 = 0.25;
const MIN_HOST_SECONDS: f32 = 0.001;

#[derive(Clone, Copy)]
struct Timing {
    seconds: f32,
    steps: usize,
    last_step: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Work {
    /// With the [size class](size_class) of its rows.
    Verify(usize),
    DraftPass,
}

#[derive(Default)]
pub struct StepCosts {
    /// By the number of streams.
    timings: BTreeMap<(usize, Work), Timing>,
    steps: u64,
}

/// Steps with drafts are timed in classes that end at 2, 3, 4, 6, 8, 12, 16 and so on rows.
fn size_class(streams: usize, rows: usize) -> usize {
    let power = rows.next_power_of_two();
    let between = power / 4 * 3;
    if rows == streams {
        streams
    } else if rows <= between {
        between
    } else {
        power
    }
}

impl StepCosts {
    /// `time` leaves out that of the draft block's passes.
    pub fn record(&mut self, streams: usize, rows: usize, time: Duration) {
        self.steps += 1;
        self.add(streams, Work::Verify(size_class(streams, rows)), time);
    }

    pub fn record_passes(&mut self, streams: usize, depth: usize, time: Duration) {
        self.add(streams, Work::DraftPass, time / depth as u32);
    }

    fn add(&mut self, streams: usize, work: Work, time: Duration) {
        let seconds = time.as_secs_f32();
        let first = Timing { seconds, steps: 0, last_step: self.steps };
        let timing = self.timings.entry((streams, work)).or_insert(first);
        if self.steps - timing.last_step > FORGOTTEN_AFTER {
            *timing = first;
        }
        if timing.steps < TRUSTED_AFTER {
            timing.seconds = timing.seconds.min(seconds);
        } else {
            timing.seconds += SMOOTHING * (seconds.min(MAX_OUTLIER * timing.seconds) - timing.seconds);
        }
        timing.steps += 1;
        timing.last_step = self.steps;
    }

    fn known_seconds(&self, streams: usize, work: Work) -> Option<f32> {
        let timing = self.timings.get(&(streams, work))?;
        let is_trusted = timing.steps >= TRUSTED_AFTER && self.steps - timing.last_step <= FORGOTTEN_AFTER;
        is_trusted.then_some(timing.seconds)
    }

    /// How long into a plain step the host may wait before it must prepare the next. Zero until such a step has been timed.
    pub fn spare_time(&self, streams: usize) -> Duration {
        let seconds = self.known_seconds(streams, Work::Verify(streams)).unwrap_or(0.0);
        let for_host = (HOST_SHARE * seconds).max(MIN_HOST_SECONDS);
        Duration::from_secs_f32((seconds - for_host).max(0.0))
    }

    /// The seconds of a step with none to `most` draft rows, or None until a plain one has been timed.
    fn verify_seconds(&self, streams: usize, most: usize) -> Option<Vec<f32>> {
        let plain_seconds = self.known_seconds(streams, Work::Verify(streams))?;
        // An untried class is priced from the largest known one below it, with half the slope that led there.
        let mut known_rows = streams;
        let mut known_seconds = plain_seconds;
        let mut row_seconds = HOPED_SHARE * plain_seconds / streams as f32;
        let mut all = vec![plain_seconds];
        for rows in streams + 1..=streams + most {
            let class = size_class(streams, rows);
            if let Some(seconds) = self.known_seconds(streams, Work::Verify(class)) {
                known_rows = class;
                known_seconds = seconds;
                row_seconds = (seconds - plain_seconds).max(0.0) / (class - streams) as f32 / 2.0;
            }
            all.push(known_seconds + row_seconds * rows.saturating_sub(known_rows) as f32);
        }
        Some(all)
    }

    fn pass_seconds(&self, streams: usize, plain_seconds: f32) -> f32 {
        self.known_seconds(streams, Work::DraftPass).unwrap_or(HOPED_SHARE * plain_seconds)
    }

    /// How many of the guesses to verify for the most tokens a second, in a step that also drafts to `depth`. Their
    /// `chances` are in falling order.
    pub fn best_count(&self, streams: usize, chances: &[f32], depth: usize) -> usize {
        let Some(seconds) = self.verify_seconds(streams, chances.len()) else { return 0 };
        let drafting = depth as f32 * self.pass_seconds(streams, seconds[0]);
        let required_gain = if depth == 0 { REQUIRED_GAIN } else { 1.0 };
        best(streams, chances, required_gain, |count| seconds[count] + drafting)
    }

    /// How deep to draft for `proposals` of the streams. Each further depth adds one of `gains` to a step's tokens.
    pub fn best_depth(&self, streams: usize, proposals: usize, gains: &[f32]) -> usize {
        let Some(seconds) = self.verify_seconds(streams, proposals * gains.len()) else { return 0 };
        let pass = self.pass_seconds(streams, seconds[0]);
        best(streams, gains, REQUIRED_GAIN, |depth| seconds[proposals * depth] + pass * depth as f32)
    }
}

/// How many of `gains` to add to a step's tokens, if a step with that many takes `seconds`.
fn best(streams: usize, gains: &[f32], required_gain: f32, seconds: impl Fn(usize) -> f32) -> usize {
    let mut tokens = streams as f32;
    let mut best_count = 0;
    let mut best_rate = required_gain * tokens / seconds(0);
    for (count, gain) in (1..).zip(gains) {
        tokens += gain;
        if tokens / seconds(count) > best_rate {
            best_count = count;
            best_rate = tokens / seconds(count);
        }
    }
    best_count
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_leaves_the_host_time_to_prepare_the_next() {
        let mut costs = StepCosts::default();
        for (streams, microseconds, spare) in [(1, 900, 0), (2, 3000, 2000), (3, 20_000, 15_000)] {
            for _ in 0..TRUSTED_AFTER {
                assert_eq!(costs.spare_time(streams), Duration::ZERO);
                costs.record(streams, streams, Duration::from_micros(microseconds));
            }
            assert!(costs.spare_time(streams).as_micros().abs_diff(spare) <= 1, "{streams}");
        }
    }

    /// The counts chosen in 200 steps of one stream, on a machine where a draft row costs `row_share` of a plain step.
    fn choices(costs: &mut StepCosts, row_share: f32, acceptance: f32) -> Vec<usize> {
        let chances: Vec<_> = (1..=31).map(|depth| acceptance.powi(depth)).collect();
        let step = |_| {
            let count = costs.best_count(1, &chances, 0);
            costs.record(1, 1 + count, Duration::from_secs_f32(0.001 * (1.0 + row_share * count as f32)));
            count
        };
        (0..200).map(step).collect()
    }

    #[test]
    fn the_length_settles_where_the_rate_is_highest() {
        for (row_share, acceptance, best) in
            [(0.01, 0.97, 31), (0.1, 0.8, 5), (0.3, 0.7, 2), (0.6, 0.5, 0), (1.0, 0.99, 0)]
        {
            let chosen = choices(&mut StepCosts::default(), row_share, acceptance);
            assert_eq!(chosen[40..], [best; 160], "{row_share} {acceptance}");
        }
    }

    #[test]
    fn the_depth_counts_the_draft_blocks_own_time() {
        let gains = [0.84, 0.70, 0.58].map(|chance| 8.0 * chance);
        for (row_share, pass_share, best) in [(0.1, 0.1, 3), (0.5, 0.1, 2), (0.1, 0.6, 1), (0.3, 0.6, 0), (0.9, 0.0, 0)]
        {
            let mut costs = StepCosts::default();
            let step = |_| {
                let depth = costs.best_depth(8, 8, &gains);
                costs.record(8, 8 + 8 * depth, Duration::from_secs_f32(1.0 + row_share * depth as f32));
                if depth > 0 {
                    costs.record_passes(8, depth, Duration::from_secs_f32(pass_share * depth as f32));
                }
                depth
            };
            assert_eq!((0..50).map(step).last(), Some(best), "{row_share} {pass_share}");
        }
    }

    #[test]
    fn one_slow_step_does_not_end_drafting() {
        let mut costs = StepCosts::default();
        costs.record(1, 32, Duration::from_secs(1));
        assert_eq!(choices(&mut costs, 0.01, 0.97)[199], 31);
        costs.record(1, 32, Duration::from_secs(1));
        assert_eq!(choices(&mut costs, 0.01, 0.97), [31; 200]);
    }

    #[test]
    fn drafts_are_tried_again_once_they_have_become_cheap() {
        let mut costs = StepCosts::default();
        assert_eq!(choices(&mut costs, 2.0, 0.97)[199], 0);
        let later: Vec<_> = (0..4).map(|_| choices(&mut costs, 0.01, 0.97)[199]).collect();
        assert_eq!((later[0], later[3]), (0, 31));
    }
}
