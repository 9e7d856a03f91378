//! Chooses the sizes that a backend is planned for.

use pronghorn_model::{Limits, MemoryPlan, PAGE_TOKENS, Size};

/// Sizes that are unset are fitted to the memory.
#[derive(Clone, Copy, Debug)]
pub struct RequestedSizes {
    /// The tokens that all sequences together may hold.
    pub pool: Option<usize>,
    pub slots: Option<usize>,
    /// What unset sizes start from.
    pub default_pool: usize,
    pub default_slots: usize,
    /// The longest that one sequence may grow, if the pool allows.
    pub context: usize,
    pub batch_tokens: usize,
}

#[derive(Debug, thiserror::Error)]
#[error("this needs {needed}, but {} is free; {remedy}", Size(*.free))]
pub struct DoesNotFit {
    needed: MemoryPlan,
    free: usize,
    remedy: Remedy,
}

impl DoesNotFit {
    pub fn remedy(&self) -> Remedy {
        self.remedy
    }

    pub fn needed(&self) -> &MemoryPlan {
        &self.needed
    }

    /// How much more would have to be free.
    pub fn missing_bytes(&self) -> usize {
        self.needed.total().saturating_sub(self.free)
    }
}

/// The least change that would fit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Remedy {
    #[error("a pool of {tokens} tokens would fit")]
    SmallerPool { tokens: usize },
    #[error("one sequence of {tokens} tokens would fit")]
    OneSlot { tokens: usize },
    #[error("the model is too big for this device")]
    SmallerModel,
}

/// Below this many tokens a slot, an unset number of slots gives way to the pool.
const TOKENS_PER_SLOT: usize = 2048;
/// Positions of a prompt that can be scored in one step.
const FEWEST_OUTPUTS: usize = 32;

/// The most pages, up to `wanted`, whose `bytes` are within `free`. A plan is slow to make and nearly linear in its
/// pages, so guesses are interpolated. A halving now and then bounds the search if it is not linear.
fn most_that_fit(wanted: usize, free: usize, bytes: impl Fn(usize) -> usize) -> usize {
    let (mut high, mut high_bytes) = (wanted, bytes(wanted));
    if high_bytes <= free {
        return wanted;
    }
    let (mut low, mut low_bytes) = (1, bytes(1));
    if low_bytes > free {
        return 0;
    }
    for round in 1.. {
        if high - low == 1 {
            break;
        }
        let share = if round % 4 == 0 { 0.5 } else { (free - low_bytes) as f64 / (high_bytes - low_bytes) as f64 };
        let guess = (low + (share * (high - low) as f64) as usize).clamp(low + 1, high - 1);
        match bytes(guess) {
            fitting if fitting <= free => (low, low_bytes) = (guess, fitting),
            too_many => (high, high_bytes) = (guess, too_many),
        }
    }
    low
}

pub fn fit(sizes: &RequestedSizes, free: usize, plan: impl Fn(&Limits) -> MemoryPlan) -> Result<Limits, DoesNotFit> {
    let limits = |slots: usize, pages: usize| Limits {
        slots,
        pages,
        batch_tokens: sizes.batch_tokens.max(slots),
        batch_outputs: slots.max(FEWEST_OUTPUTS.min(sizes.batch_tokens)),
        context: sizes.context.min(pages * PAGE_TOKENS),
    };
    let wanted = sizes.pool.unwrap_or(sizes.default_pool).div_ceil(PAGE_TOKENS).max(1);
    let most_pages = |slots| most_that_fit(wanted, free, |pages| plan(&limits(slots, pages)).total());
    let mut slots = sizes.slots.unwrap_or(sizes.default_slots);
    let enough =
        |slots: usize| if sizes.pool.is_some() { wanted } else { wanted.min(slots * TOKENS_PER_SLOT / PAGE_TOKENS) };
    let mut pages = most_pages(slots);
    while sizes.slots.is_none() && slots > 1 && pages < enough(slots) {
        slots /= 2;
        pages = most_pages(slots);
    }
    if pages == wanted || (sizes.pool.is_none() && pages > 0) {
        return Ok(limits(slots, pages));
    }
    let remedy = match (pages, most_pages(1)) {
        (0, 0) => Remedy::SmallerModel,
        (0, pages) => Remedy::OneSlot { tokens: pages * PAGE_TOKENS },
        _ => Remedy::SmallerPool { tokens: pages * PAGE_TOKENS },
    };
    Err(DoesNotFit { needed: plan(&limits(slots, if sizes.pool.is_some() { wanted } else { 1 })), free, remedy })
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;
    const UNSET: RequestedSizes = RequestedSizes {
        pool: None,
        slots: None,
        default_pool: 1 << 20,
        default_slots: 32,
        context: 8192,
        batch_tokens: 512,
    };

    fn fitted(sizes: RequestedSizes, free: usize) -> Result<(usize, usize), String> {
        let plan = |limits: &Limits| MemoryPlan {
            weights: 100 * MIB,
            cache: limits.pages * MIB,
            state: limits.slots * 10 * MIB,
            ..MemoryPlan::default()
        };
        fit(&sizes, free * MIB, plan).map(|limits| (limits.slots, limits.pages)).map_err(|error| error.to_string())
    }

    #[test]
    fn the_search_is_exact_and_needs_few_plans() {
        let linear: fn(usize) -> usize = |pages| 1000 + 70 * pages;
        let bent: fn(usize) -> usize = |pages| 1000 + 70 * pages + pages.min(300).pow(3);
        // Two plans for the ends, and at worst four for each of the 13 halvings.
        for (bytes, most_plans) in [(linear, 4), (bent, 2 + 4 * 13)] {
            for free in (0..28_000_000).step_by(99_991) {
                let plans = std::cell::Cell::new(0);
                let found = most_that_fit(5000, free, |pages| {
                    plans.set(plans.get() + 1);
                    bytes(pages)
                });
                assert_eq!(found, (1..=5000).take_while(|&pages| bytes(pages) <= free).count());
                assert!(plans.get() <= most_plans, "{} plans", plans.get());
            }
        }
    }

    #[test]
    fn unset_sizes_are_fitted() {
        assert_eq!(fitted(UNSET, 2000), Ok((32, 1580)));
        assert_eq!(fitted(UNSET, 300), Ok((4, 160)));
        assert_eq!(fitted(RequestedSizes { pool: Some(11_520), ..UNSET }, 300), Ok((2, 180)));
    }

    #[test]
    fn a_size_that_does_not_fit_is_refused_with_one_that_does() {
        let error = fitted(RequestedSizes { pool: Some(64_000), slots: Some(4), ..UNSET }, 300).unwrap_err();
        assert!(
            error.starts_with("this needs 1.11 GiB")
                && error.ends_with("300.0 MiB is free; a pool of 10240 tokens would fit"),
            "{error}"
        );
        assert_eq!(fitted(RequestedSizes { pool: Some(10_240), slots: Some(4), ..UNSET }, 300), Ok((4, 160)));
        assert!(fitted(UNSET, 90).unwrap_err().contains("too big"));
    }
}
