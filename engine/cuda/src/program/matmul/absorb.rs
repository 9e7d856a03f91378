//! Small launches whose work a matmul of very few tokens takes over, because the launch would take longer than the work.

use pronghorn_model::Matrix;

use super::matvec::MAX_MATVEC_TOKENS;
use super::{Matmul, PAIR_ROWS};
use crate::launch::Launch;
use crate::layout::padded;
use crate::program::ProgramKind;
use crate::program::builder::Builder;

/// Every block that computes the low rank reads all the parts of all the tokens.
const MAX_LOW_RANK_TERMS: usize = 32;
/// The router's blocks for each token and each pair of tiles, if they compute the norm.
const NORM_PARTS: usize = 2;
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

    /// Each token has blocks of its own, which must all run at once. They write no padding.
    pub fn can_absorb_norm(&self, router: &[&Matrix]) -> bool {
        let pairs: usize = router.iter().map(|matrix| matrix.rows().div_ceil(PAIR_ROWS)).sum();
        let is_one_wave = self.rows * pairs * NORM_PARTS <= self.card.multiprocessors;
        let has_few_tokens = self.rows == 1 || is_one_wave && self.kind != ProgramKind::Mixed;
        has_few_tokens && padded(self.width) == self.width && self.width <= MAX_NORM_WIDTH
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
