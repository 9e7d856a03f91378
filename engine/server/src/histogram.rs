//! A Prometheus histogram of times.

use std::fmt::Write;
use std::time::Duration;

const BOUNDS: [f64; 17] =
    [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 25.0, 60.0, 150.0, 600.0];

#[derive(Clone, Copy, Default)]
pub struct Histogram {
    /// The times over the bound before, and up to each. The last has no bound.
    counts: [u64; BOUNDS.len() + 1],
    sum: f64,
}

impl Histogram {
    pub fn add(&mut self, time: Duration) {
        self.counts[BOUNDS.partition_point(|&bound| bound < time.as_secs_f64())] += 1;
        self.sum += time.as_secs_f64();
    }

    pub fn render(&self, name: &str, help: &str) -> String {
        let (mut text, mut total) = (format!("# HELP {name} {help}.\n# TYPE {name} histogram\n"), 0);
        for (bound, count) in BOUNDS.iter().map(f64::to_string).chain(["+Inf".into()]).zip(self.counts) {
            total += count;
            _ = writeln!(text, "{name}_bucket{{le=\"{bound}\"}} {total}");
        }
        format!("{text}{name}_sum {}\n{name}_count {total}\n", self.sum)
    }
}
