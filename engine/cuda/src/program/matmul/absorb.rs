//! Small launches whose work a matmul of very few tokens takes over, because the launch would take longer than the work.

use super::Matmul;
use super::matvec::MAX_MATVEC_TOKENS;
use crate::launch::Launch;
use crate::layout::padded;
use crate::program::builder::Builder;

/// Every block that computes the low rank reads all the parts of all the tokens.
const MAX_LOW_RANK_TERMS: usize = 32;
/// A block that computes the norm holds the whole row in registers.
const MAX_NORM_WIDTH: usize = 2048;

/// A launch that is left out.
#[derive(Clone, Copy)]
pub enum Absorbed<'a> {
    /// See kernels/low_rank.cuh.
    LowRank(&'a Launch),
    /// See kernels/add_norm.cuh.
    Norm(&'a Launch),
    /// See kernels/expert_group.cuh and kernels/step_groups.cuh.
    Route(&'a Launch),
}

impl<M> Builder<'_, M> {
    /// `parts` are those of the projections that the low rank is made from.
    pub fn can_absorb_low_rank(&self, parts: usize) -> bool {
        self.rows <= MAX_MATVEC_TOKENS && self.rows * parts <= MAX_LOW_RANK_TERMS
    }

    /// The router's blocks write no padding.
    pub fn can_absorb_norm(&self) -> bool {
        self.rows == 1 && padded(self.width) == self.width && self.width <= MAX_NORM_WIDTH
    }

    pub(super) fn with_absorbed(&self, launch: Launch, matmul: &Matmul) -> Launch {
        match matmul.absorbs {
            None => launch,
            Some(Absorbed::LowRank(omitted)) => {
                launch.switch("COMPUTES_LOW_RANK", true).constants([("STEP_TOKENS", self.rows)]).absorb(omitted)
            }
            Some(Absorbed::Norm(omitted)) => launch.switch("COMPUTES_NORM", true).absorb(omitted),
            Some(Absorbed::Route(omitted)) => {
                launch.switch("CHOOSES_EXPERTS", true).constants([("STEP_TOKENS", self.rows)]).absorb(omitted)
            }
        }
    }
}
