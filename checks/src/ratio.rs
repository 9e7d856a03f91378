//! The ratios of one cell, one for each pair of legs. Above 1 favours the engine under test.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Pass,
    Fail,
    Inconclusive,
}

/// Sorted, and never empty.
#[derive(Clone, Debug)]
pub struct Ratios(Vec<f64>);

impl Ratios {
    /// None if there are no pairs, or one is not a measurement.
    pub fn new(mut ratios: Vec<f64>) -> Option<Self> {
        ratios.sort_by(f64::total_cmp);
        (!ratios.is_empty() && ratios.iter().all(|ratio| ratio.is_finite() && *ratio > 0.0)).then_some(Self(ratios))
    }

    pub fn median(&self) -> f64 {
        self.0[(self.0.len() - 1) / 2].midpoint(self.0[self.0.len() / 2])
    }

    pub fn range(&self) -> (f64, f64) {
        (self.0[0], self.0[self.0.len() - 1])
    }

    /// The whole range must be on one side. Nine pairs or more shed two at each end, which for nine leaves an 82%
    /// interval for the median.
    pub fn against(&self, threshold: f64) -> Verdict {
        let shed = if self.0.len() >= 9 { 2 } else { 0 };
        match (self.0[shed] >= threshold, self.0[self.0.len() - 1 - shed] >= threshold) {
            (true, _) => Verdict::Pass,
            (_, false) => Verdict::Fail,
            _ => Verdict::Inconclusive,
        }
    }
}
