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
/// A draft row of an untried size is hoped to cost this share of a stream's row. Hope makes the scheduler try it.
const HOPED_ROW_SHARE: f32 = 0.05;
/// Drafts must promise this multiple of the plain rate, as a step with drafts cannot be prepared ahead.
const REQUIRED_GAIN: f32 = 1.05;

#[derive(Clone, Copy)]
struct Timing {
    seconds: f32,
    steps: usize,
    last_step: u64,
}

#[derive(Default)]
pub struct StepCosts {
    /// By the number of streams, and the [size class](size_class) of the rows.
    timings: BTreeMap<(usize, usize), Timing>,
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
    pub fn record(&mut self, streams: usize, rows: usize, time: Duration) {
        self.steps += 1;
        let seconds = time.as_secs_f32();
        let first = Timing { seconds, steps: 0, last_step: self.steps };
        let timing = self.timings.entry((streams, size_class(streams, rows))).or_insert(first);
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

    fn known_seconds(&self, streams: usize, class: usize) -> Option<f32> {
        let timing = self.timings.get(&(streams, class))?;
        let is_trusted = timing.steps >= TRUSTED_AFTER && self.steps - timing.last_step <= FORGOTTEN_AFTER;
        is_trusted.then_some(timing.seconds)
    }

    /// How many of the guesses to verify for the most tokens a second. Their `chances` are in falling order.
    pub fn best_count(&self, streams: usize, chances: &[f32]) -> usize {
        let Some(plain_seconds) = self.known_seconds(streams, streams) else { return 0 };
        let mut best_count = 0;
        let mut best_rate = REQUIRED_GAIN * streams as f32 / plain_seconds;
        let mut tokens = streams as f32;
        // An untried class is priced from the largest known one below it.
        let (mut known_rows, mut known_seconds) = (streams, plain_seconds);
        let mut row_seconds = HOPED_ROW_SHARE * plain_seconds / streams as f32;
        for (count, chance) in (1..).zip(chances) {
            let rows = streams + count;
            let class = size_class(streams, rows);
            tokens += chance;
            let seconds = match self.known_seconds(streams, class) {
                Some(seconds) => {
                    (known_rows, known_seconds) = (class, seconds);
                    row_seconds = (seconds - plain_seconds).max(0.0) / (class - streams) as f32 / 2.0;
                    seconds
                }
                None => known_seconds + row_seconds * (rows - known_rows) as f32,
            };
            if tokens / seconds > best_rate {
                best_count = count;
                best_rate = tokens / seconds;
            }
        }
        best_count
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The counts chosen in 200 steps of one stream, on a machine where a draft row costs `row_share` of a plain step.
    fn choices(costs: &mut StepCosts, row_share: f32, acceptance: f32) -> Vec<usize> {
        let chances: Vec<_> = (1..=31).map(|depth| acceptance.powi(depth)).collect();
        let step = |_| {
            let count = costs.best_count(1, &chances);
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
