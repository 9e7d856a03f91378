//! Telling the user when values did not fit f16.

/// Counts the values that were clipped to f16's range, and warns at the first and then at each tenfold.
#[derive(Clone, Copy, Debug, Default)]
pub struct Saturations {
    total: u64,
}

impl Saturations {
    pub fn add(&mut self, count: u64) {
        let before = self.total;
        self.total += count;
        if self.total.checked_ilog10() > before.checked_ilog10() {
            tracing::warn!(
                "at least {} activations, keys or values exceeded f16's range and were clipped, so answers may be wrong",
                self.total
            );
        }
    }

    pub fn total(&self) -> u64 {
        self.total
    }
}
