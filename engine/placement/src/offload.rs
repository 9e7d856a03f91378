//! Placing a model that does not fit its card whole, or that the user keeps partly off it.

use pronghorn_cuda::{CudaOptions, ExpertCache};
use pronghorn_model::{FeedForward, Limits, Model, PAGE_TOKENS};
use pronghorn_runtime::DoesNotFit;

use crate::Defaults;
use crate::gpu::{Choice, LEAST_CONTEXT, Planner, Table};
use crate::room::Room;

/// Whatever the sequences take is taken from the weights, and the link binds long before more streams would pay.
const SLOTS: usize = 4;
const MAX_POOL: usize = 32_768;
/// An unset pool takes at most this share of the card.
const POOL_SHARE: usize = 4;

/// A way to place the model. Sizes that the user has set stand in all of them.
#[derive(Clone, Copy)]
struct Attempt {
    /// Each step of a prompt brings all that the card lacks across the link, so large steps pay.
    batch_tokens: usize,
    streaming: bool,
    /// Whether a model of experts may keep its other matrices on the host too.
    moves_layers: bool,
}

/// For a model that has an expert cache, which borrows most of the scratch memory of large steps while steps are small.
const LARGEST_STEPS: Attempt = Attempt { batch_tokens: 8192, streaming: true, moves_layers: false };

/// From the fastest to the smallest.
const ATTEMPTS: [Attempt; 4] = [
    Attempt { batch_tokens: 4096, streaming: true, moves_layers: false },
    Attempt { batch_tokens: 2048, streaming: true, moves_layers: false },
    Attempt { batch_tokens: 512, streaming: false, moves_layers: false },
    Attempt { batch_tokens: 512, streaming: false, moves_layers: true },
];

/// The least count in `0..=most` at which `holds`, which then holds for every greater one. It is `most` if there is none.
fn least(most: usize, holds: impl Fn(usize) -> bool) -> usize {
    (0..most).collect::<Vec<_>>().partition_point(|&count| !holds(count))
}

/// In each layer that has any. None for a dense model.
pub fn routed_experts(model: &Model) -> Option<usize> {
    model.layers.iter().find_map(|layer| match &layer.feed {
        FeedForward::Experts(experts) => Some(experts.router.rows()),
        FeedForward::Dense(_) => None,
    })
}

impl Planner<'_> {
    pub fn offload(&self) -> Result<Choice, DoesNotFit> {
        let [faster @ .., smallest] = ATTEMPTS;
        let is_useful = |choice: &Choice| self.has_useful_context(&choice.limits);
        let found = faster.into_iter().find_map(|attempt| self.attempt(attempt).ok().filter(is_useful));
        let choice = found.map_or_else(|| self.attempt(smallest), Ok)?;
        Ok(self.with_largest_steps(&choice).unwrap_or(choice))
    }

    /// Whether the model would fit the card if the host could hold any amount of it.
    pub fn fits_with_larger_host(&self) -> bool {
        let room = Room { host: usize::MAX, ..self.room };
        Planner { room, card: self.card.clone(), encoder: None, ..*self }.offload().is_ok()
    }

    /// None if that would cost context, or card memory that the user wants left free.
    fn with_largest_steps(&self, choice: &Choice) -> Option<Choice> {
        if choice.options.expert_cache.is_none() || self.demand.preferences.expert_bytes.is_some() {
            return None;
        }
        let room = |limits: &Limits| (limits.slots, limits.pages, limits.context);
        self.attempt(LARGEST_STEPS).ok().filter(|larger| room(&larger.limits) == room(&choice.limits))
    }

    /// Of one sequence, with as few weights on the card as the host allows.
    pub fn largest_offloaded_context(&self) -> Option<usize> {
        let [.., attempt] = ATTEMPTS;
        let defaults = Defaults { slots: 1, batch_tokens: attempt.batch_tokens, max_pool: usize::MAX };
        self.fit(&defaults, &self.smallest(attempt)).ok().map(|limits| limits.context)
    }

    fn attempt(&self, attempt: Attempt) -> Result<Choice, DoesNotFit> {
        let mut options = self.smallest(attempt);
        let defaults = Defaults { slots: SLOTS, batch_tokens: attempt.batch_tokens, max_pool: self.default_pool() };
        let limits = self.fit(&defaults, &options)?;
        if options.host_layers > self.demand.preferences.host_layers {
            let fewest = least(options.host_layers, |layers| self.fits_with_host_layers(&limits, &options, layers));
            options.host_layers = fewest.max(self.demand.preferences.host_layers);
        }
        options.expert_cache = options.expert_cache.and_then(|cache| self.grow(cache, &limits, &options));
        let spare_host_bytes = self.room.host.saturating_sub(self.footprint(&limits, &options).host_bytes);
        if self.table.is_none() {
            self.table_off_card(spare_host_bytes).apply(&mut options);
        }
        Ok(Choice { limits, options })
    }

    fn default_pool(&self) -> usize {
        let page_bytes = self.footprint(&Self::LEAST_LIMITS, &self.options(Table::Disk)).card.cache.max(1);
        (self.room.card / POOL_SHARE / page_bytes * PAGE_TOKENS).clamp(LEAST_CONTEXT, MAX_POOL)
    }

    /// The options that take least of the card, as far as the host has room.
    fn smallest(&self, attempt: Attempt) -> CudaOptions {
        let (model, block) = (self.demand.model, self.demand.workload.draft_block.as_deref());
        let mut options = self.options(self.table.unwrap_or(Table::Disk));
        let host_bytes = |options: &CudaOptions| self.footprint(&Self::LEAST_LIMITS, options).host_bytes;
        options.host_embedding = true;
        options.host_embedding = host_bytes(&options) <= self.room.host;
        options.host_layers = self.demand.preferences.host_layers;
        if let Some(experts) = routed_experts(model) {
            let for_experts = self.room.host.saturating_sub(host_bytes(&options));
            let cache_fixing = |fixed: usize| {
                let mut cache = ExpertCache::new(fixed);
                cache.fixed = fixed;
                cache.streaming = attempt.streaming;
                cache
            };
            let fixed = least(experts, |fixed| cache_fixing(fixed).host_bytes(model, block) <= for_experts);
            options.expert_cache = Some(cache_fixing(fixed));
        }
        if attempt.moves_layers || options.expert_cache.is_none() {
            let fills_the_host = |layers: usize| {
                let mut options = options.clone();
                options.host_layers = layers + 1;
                host_bytes(&options) > self.room.host
            };
            options.host_layers = options.host_layers.max(least(model.layers.len(), fills_the_host));
        }
        options
    }

    fn fits_with_host_layers(&self, limits: &Limits, options: &CudaOptions, layers: usize) -> bool {
        let mut options = options.clone();
        options.host_layers = layers;
        self.footprint(limits, &options).card.total() <= self.room.card
    }

    /// Gives the cache what is left of the card, within the user's budget. None if every expert then fits anyway.
    fn grow(&self, smallest: ExpertCache, limits: &Limits, options: &CudaOptions) -> Option<ExpertCache> {
        let (model, block) = (self.demand.model, self.demand.workload.draft_block.as_deref());
        let experts = routed_experts(model)?;
        let spare = self.room.card.saturating_sub(self.footprint(limits, options).card.total());
        let budget = self.demand.preferences.expert_bytes;
        let most_bytes = (smallest.card_bytes(model, block) + spare).min(budget.unwrap_or(usize::MAX));
        let with_slots = |slots: usize| {
            let mut cache = smallest;
            cache.slots = slots;
            cache
        };
        let fits = |&slots: &usize| with_slots(slots).card_bytes(model, block) <= most_bytes;
        let slots = (smallest.slots..=experts).rev().find(fits).unwrap_or(smallest.slots);
        (slots < experts || budget.is_some()).then(|| with_slots(slots))
    }
}
