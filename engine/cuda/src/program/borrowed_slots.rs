//! Lending the card's memory that only large steps need to the expert cache, as further slots.
//!
//! The lenders are the staging buffers, and the ends of the large scratch buffers. Each layer borrows from one lender.
//! A step that writes to a lender runs its borrowers with no borrowed slots, which makes them forget what those held.

use std::collections::BTreeMap;
use std::ops::Range;

use super::experts::{CacheLaunch, Fetch};
use super::{Blueprint, Program};
use crate::launch::{Argument, Region};
use crate::scratch::{self, Scratch};

/// They grow with a step's tokens, and no kernel's results depend on what was left in them.
const LENDING_BUFFERS: [Scratch; 6] = [
    scratch::PROJECTIONS.0,
    scratch::RESULTS.0,
    scratch::RESIDUAL.0,
    scratch::NORMED.0,
    scratch::MIXED.0,
    scratch::HIDDEN.0,
];

struct Lender {
    region: Region,
    bytes: Range<usize>,
    /// Steps that copy their missed experts on demand write to the first staging buffer, and to no other lender.
    is_first_staging: bool,
    /// Layers.
    borrowers: Vec<usize>,
}

struct Loan {
    start: Argument,
    slots: usize,
    is_in_first_staging: bool,
}

impl Program {
    fn streams_experts(&self) -> bool {
        self.cache_launches.iter().any(|launch| launch.fetch == Fetch::Streamed)
    }
}

impl Blueprint {
    /// The draft block's layer does not run in every large step, so it could not forget in time, and borrows nothing.
    pub(super) fn lend_idle_memory(&mut self, trunk_layers: usize) {
        // If some experts are not pinned, small steps need the staging buffers too.
        if !self.layout.unpinned.layers.is_empty() {
            return;
        }
        let loans = self.loans(trunk_layers);
        for program in &mut self.programs {
            let writes_to_all = program.streams_experts();
            for &CacheLaunch { index, layer, fetch } in &program.cache_launches {
                let is_safe = |loan: &&Loan| !writes_to_all && (fetch == Fetch::Direct || !loan.is_in_first_staging);
                if let Some(loan) = loans.get(&layer).filter(is_safe) {
                    program.launches[index].set_argument("borrowed", loan.start);
                    program.launches[index].set_argument("borrowed_slots", loan.slots);
                }
            }
        }
    }

    fn lenders(&self) -> Vec<Lender> {
        let cache = &self.layout.expert_cache;
        let staging = (0..cache.buffers).map(|index| Lender {
            region: Region::Staging,
            bytes: index * cache.buffer_bytes..(index + 1) * cache.buffer_bytes,
            is_first_staging: index == 0,
            borrowers: Vec::new(),
        });
        let scratch = LENDING_BUFFERS.map(Region::Scratch).into_iter().filter_map(|region| {
            let smaller = self.programs.iter().filter(|program| !program.streams_experts());
            let kept = smaller.filter_map(|program| program.reserved.get(&region)).max()?;
            let bytes = *kept..self.layout.sizes[&region];
            Some(Lender { region, bytes, is_first_staging: false, borrowers: Vec::new() })
        });
        staging.chain(scratch).collect()
    }

    /// By layer. Each layer in turn joins the lender at which its share is largest.
    fn loans(&self, trunk_layers: usize) -> BTreeMap<usize, Loan> {
        let layers = &self.layout.expert_cache.layers;
        let mut lenders = self.lenders();
        for &layer in layers.keys().filter(|&&layer| layer < trunk_layers) {
            let best = lenders.iter_mut().max_by_key(|lender| lender.bytes.len() / (lender.borrowers.len() + 1));
            best.expect("a cache has a staging buffer").borrowers.push(layer);
        }
        let mut loans = BTreeMap::new();
        for Lender { region, mut bytes, is_first_staging, borrowers } in lenders {
            for (served, index) in borrowers.iter().enumerate() {
                let layer = &layers[index];
                let share = bytes.len() / (borrowers.len() - served);
                let slots = layer.absent().min(share / layer.bytes);
                let start = Argument::Address(region, bytes.start);
                loans.insert(*index, Loan { start, slots, is_in_first_staging: is_first_staging });
                bytes.start += slots * layer.bytes;
            }
        }
        loans
    }
}

#[cfg(test)]
mod tests {
    use pronghorn_gguf::Gguf;
    use pronghorn_model::{Backend, Batch, Limits, Model, Output, Sequence};
    use pronghorn_synth::Shape;

    use super::*;
    use crate::launch::Launch;
    use crate::{CudaBackend, CudaOptions, ExpertCache, Gpu};

    const LIMITS: Limits = Limits { slots: 4, pages: 512, batch_tokens: 8192, batch_outputs: 16, context: 8192 };

    fn blueprint(name: &str) -> Blueprint {
        let file = tempfile::NamedTempFile::new().unwrap();
        Shape::open(name).unwrap().write_header(file.path()).unwrap();
        let model = Model::load(&Gguf::open(file.path()).unwrap()).unwrap();
        let options = CudaOptions { expert_cache: Some(ExpertCache::new(50)), ..CudaOptions::default() };
        Blueprint::new(&model, &LIMITS, &crate::tests::card(86), &options).unwrap()
    }

    fn borrowed_bytes(launch: &Launch) -> Option<(Region, Range<usize>)> {
        match ["borrowed", "borrowed_slots", "bytes"].map(|name| launch.argument_named(name)) {
            [Argument::Address(region, start), Argument::Bits(slots), Argument::Bits(bytes)] => {
                Some((region, start..start + (slots * bytes) as usize))
            }
            _ => None,
        }
    }

    #[test]
    fn borrowed_slots_overlap_nothing_that_their_step_uses_and_take_most_of_the_scratch_memory() {
        for name in ["qwen3-30b-a3b", "qwen3.6-35b-a3b", "qwen3.8-flash-next"] {
            let Blueprint { programs, layout, .. } = blueprint(name);
            let mut lent = Vec::new();
            for program in programs.iter().filter(|program| !program.cache_launches.is_empty()) {
                let launches = program.cache_launches.iter().map(|launch| &program.launches[launch.index]);
                let mut loans: Vec<_> = launches.filter_map(borrowed_bytes).collect();
                loans.sort_by_key(|(region, bytes)| (*region, bytes.start));
                let mut used = program.reserved.clone();
                let copies = program.cache_launches[0].fetch == Fetch::OnDemand;
                used.insert(Region::Staging, if copies { layout.expert_cache.buffer_bytes } else { 0 });
                for (region, bytes) in &loans {
                    let end_of_last = used.insert(*region, bytes.end).unwrap();
                    assert!(end_of_last <= bytes.start && bytes.end <= layout.sizes[region], "{name}, {region:?}");
                }
                assert_eq!(loans.is_empty(), !program.background.is_empty(), "{name}, {} rows", program.rows);
                lent.push(
                    loans.iter().filter(|loan| loan.0 != Region::Staging).map(|loan| loan.1.len()).sum::<usize>(),
                );
            }
            let scratch = layout.sizes.iter().filter(|(region, _)| matches!(region, Region::Scratch(_)));
            let scratch: usize = scratch.map(|(_, bytes)| bytes).sum();
            assert!(3 * lent[0] > 2 * scratch, "{name} lends {} of {scratch} bytes", lent[0]);
        }
    }

    /// The bits of the logits after steps of these lengths. All the lending buffers hold `filler` before each step.
    fn logits_over(filler: u8, fixture: &str, portable: bool, steps: &[usize]) -> Vec<u32> {
        const SMALL: Limits = Limits { slots: 1, pages: 8, batch_tokens: 512, batch_outputs: 1, context: 512 };
        let model = Model::load(&Gguf::open(format!("../cli/tests/fixtures/{fixture}.gguf")).unwrap()).unwrap();
        let mut gpu = Gpu::open().unwrap();
        if portable {
            gpu.make_portable();
        }
        let limits = Limits { batch_tokens: steps[0].next_power_of_two(), ..SMALL };
        let mut backend = CudaBackend::with_options(gpu, model.into(), limits, CudaOptions::default()).unwrap();
        let pages: Vec<u32> = (0..8).collect();
        let mut position = 0;
        let mut logits = Vec::new();
        for &count in steps {
            for region in LENDING_BUFFERS.map(Region::Scratch) {
                if let Some(&bytes) = backend.blueprint.layout.sizes.get(&region) {
                    backend.gpu.write(backend.memory.address(region), &vec![filler; bytes]).unwrap();
                }
            }
            let tokens: Vec<u32> = (position..position + count).map(|index| index as u32 * 37 % 290).collect();
            let sequences = vec![Sequence { tokens: &tokens, position, slot: 0, pages: &pages }];
            backend.step(&Batch { sequences, outputs: vec![Output::greedy(0, count - 1)] }).unwrap();
            logits.extend(backend.logits(0).unwrap().into_iter().map(f32::to_bits));
            position += count;
        }
        assert_eq!(backend.saturations(), 0);
        logits
    }

    /// Bytes of 0xff are NaN in f16 and in f32.
    fn check_leftovers(fixture: &str, portable: bool, steps: &[usize]) {
        let [clean, poisoned] = [0, 0xff].map(|filler| logits_over(filler, fixture, portable, steps));
        assert!(clean == poisoned, "{fixture}");
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn portable_kernels_ignore_what_the_lending_buffers_held() {
        check_leftovers("qwen4exp", true, &[70, 1, 9]);
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn native_kernels_ignore_what_the_lending_buffers_held() {
        for fixture in ["qwen3moe", "qwen35moe", "qwen4exp"] {
            check_leftovers(fixture, false, &[301, 1, 133, 9, 37]);
        }
    }
}
