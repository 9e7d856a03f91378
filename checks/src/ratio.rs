//! The ratios of one cell, one for each pair of legs. Above 1 favours the engine under test.

/// Trimming two ratios from each end of nine leaves an 82% interval for the median.
const PAIRS_TO_TRIM: usize = 9;
const TRIMMED_AT_EACH_END: usize = 2;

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

    /// The whole range, after trimming, must be on one side of the threshold.
    pub fn against(&self, threshold: f64) -> Verdict {
        let trimmed = if self.0.len() >= PAIRS_TO_TRIM { TRIMMED_AT_EACH_END } else { 0 };
        let lowest = self.0[trimmed];
        let highest = self.0[self.0.len() - 1 - trimmed];
        if lowest >= threshold {
            Verdict::Pass
        } else if highest >= threshold {
            Verdict::Inconclusive
        } else {
            Verdict::Fail
        }
    }
}
