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

pub fn fit(sizes: &RequestedSizes, free: usize, plan: impl Fn(&Limits) -> MemoryPlan) -> Result<Limits, DoesNotFit> {
    let limits = |slots: usize, pages: usize| Limits {
        slots,
        pages,
        batch_tokens: sizes.batch_tokens.max(slots),
        batch_outputs: slots.max(FEWEST_OUTPUTS.min(sizes.batch_tokens)),
        context: sizes.context.min(pages * PAGE_TOKENS),
    };
    let wanted = sizes.pool.unwrap_or(sizes.default_pool).div_ceil(PAGE_TOKENS).max(1);
    let most_pages = |slots| {
        let (mut low, mut high) = (if plan(&limits(slots, wanted)).total() <= free { wanted } else { 0 }, wanted);
        while low < high {
            let middle = (low + high).div_ceil(2);
            if plan(&limits(slots, middle)).total() <= free {
                low = middle;
            } else {
                high = middle - 1;
            }
        }
        low
    };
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
