//! A placement in words, for the log and for `inspect`.

use pronghorn_cpu::InstructionSet;
use pronghorn_cuda::{CudaOptions, TablePlace};
use pronghorn_model::{Limits, PAGE_TOKENS, Size};

use crate::offload::routed_experts;
use crate::{Placement, Target};

impl Placement {
    /// A line for each fact.
    pub fn describe(&self) -> Vec<String> {
        let Limits { slots, pages, batch_tokens, context, .. } = self.limits;
        let (device, table_place) = match &self.target {
            Target::Cpu(options, _) => {
                let set = options.instruction_set.unwrap_or_else(InstructionSet::best);
                (format!("CPU, {} threads, {set}", options.threads), "mapped from the file")
            }
            Target::Cuda { card, options, .. } => (card.name.clone(), table_place(options)),
        };
        let pool = pages * PAGE_TOKENS;
        let mut lines = vec![
            format!("device: {device}"),
            format!("room: {slots} sequences of up to {context} tokens, {pool} in all, {batch_tokens} in a step"),
            format!("memory: {}", self.plan),
        ];
        let types = self.cache_types();
        if types.is_quantised() {
            lines.push(format!(
                "cache: keys as {} and values as {}, which is lossy",
                types.keys.name(),
                types.values.name()
            ));
        }
        if let Target::Cuda { options, .. } = &self.target {
            lines.extend(self.describe_offload(options));
        }
        lines.extend(self.encoder.iter().map(|encoder| encoder.describe()));
        lines.extend(self.model.ngram().map(|ngram| {
            format!("n-gram table: {} as {}, {table_place}", Size(ngram.table.total_bytes()), ngram.table.any_format())
        }));
        lines
    }

    fn describe_offload(&self, options: &CudaOptions) -> Vec<String> {
        let mut lines = Vec::new();
        if let Some((cache, experts)) = options.expert_cache.zip(routed_experts(&self.model)) {
            let bytes = Size(cache.card_bytes(&self.model, options.draft_block.as_deref()));
            let mut line = format!("expert cache: {bytes}, for {} of each layer's {experts}", cache.slots);
            if cache.fixed > 0 {
                line += &format!(", of which {} never leave, as the host has no room for them", cache.fixed);
            }
            lines.push(line);
        }
        if options.host_layers > 0 {
            let (on_host, all) = (options.host_layers, self.model.layers.len());
            lines.push(format!("layers on the host: {on_host} of {all}, which is slow, as every step fetches them"));
        }
        if options.host_embedding {
            lines.push(format!("host memory: {}", Size(self.host_bytes)));
        }
        lines
    }
}

fn table_place(options: &CudaOptions) -> &'static str {
    match options.table_place {
        _ if options.table_on_disk => "read from its file",
        TablePlace::Device => "on the card",
        TablePlace::Host => "in pinned host memory",
    }
}
