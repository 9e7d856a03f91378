//! Small launches whose work a matmul of very few tokens takes over, because the launch would take longer than the work.

use super::Matmul;
use crate::launch::Launch;
use crate::program::builder::Builder;

/// Every block that computes the low rank reads all the parts of all the tokens.
const MAX_LOW_RANK_TERMS: usize = 32;
const MAX_LOW_RANK_TOKENS: usize = 8;

/// A launch that is left out.
#[derive(Clone, Copy)]
pub enum Absorbed<'a> {
    /// See kernels/low_rank.cuh.
    LowRank(&'a Launch),
    /// See kernels/expert_group.cuh.
    Route(&'a Launch),
}

impl<M> Builder<'_, M> {
    /// `parts` are those of the projections that the low rank is made from.
    pub fn can_absorb_low_rank(&mut self, matmul: &Matmul, parts: usize) -> bool {
        if self.rows > MAX_LOW_RANK_TOKENS || self.rows * parts > MAX_LOW_RANK_TERMS {
            return false;
        }
        let (problem, shape) = self.choose_shape(matmul);
        problem.works.iter().all(|work| shape.of(work).loads_at_once(work))
    }

    pub(super) fn with_absorbed(&self, launch: Launch, matmul: &Matmul) -> Launch {
        match matmul.absorbs {
            None => launch,
            Some(Absorbed::LowRank(omitted)) => {
                launch.switch("COMPUTES_LOW_RANK", true).constants([("STEP_TOKENS", self.rows)]).absorb(omitted)
            }
            Some(Absorbed::Route(omitted)) => launch.switch("CHOOSES_EXPERTS", true).absorb(omitted),
        }
    }
}
