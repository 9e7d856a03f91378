//! Counters under the names that dashboards for llama-server and routers for vLLM already read.

use std::fmt::Write;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use pronghorn_model::{Limits, PAGE_TOKENS};
use pronghorn_runtime::{DraftCounts, Event, Load, StepReport};

use crate::histogram::Histogram;
use crate::images::ImageUsage;

#[derive(Clone, Copy, Default)]
pub struct Metrics {
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub predicted_tokens: usize,
    prompt_seconds: f64,
    predicted_seconds: f64,
    steps: usize,
    busy_slots: usize,
    longest: usize,
    pauses: usize,
    drafts: DraftCounts,
    /// One for each request in each step that verified a draft of it.
    verifications: usize,
    pub images: ImageUsage,
    pub load: Load,
    /// From a request's arrival.
    pub first_tokens: Histogram,
    pub gaps: Histogram,
}

impl Metrics {
    pub fn lock(metrics: &Mutex<Self>) -> MutexGuard<'_, Self> {
        metrics.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A step's time is shared between prompts and answers by their tokens.
    pub fn record(&mut self, report: &StepReport, time: Duration, load: Load) {
        let each = time.as_secs_f64() / (report.prompt_tokens + report.decoded_tokens).max(1) as f64;
        self.prompt_tokens += report.prompt_tokens;
        self.prompt_seconds += each * report.prompt_tokens as f64;
        self.predicted_seconds += each * report.decoded_tokens as f64;
        for (_, event) in &report.events {
            match event {
                Event::Started { cached } => self.cached_tokens += cached,
                Event::Token(_) => self.predicted_tokens += 1,
                Event::PromptToken(_) | Event::Finished(_) => {}
            }
        }
        self.steps += usize::from(report.sequences > 0);
        self.busy_slots += report.sequences;
        self.longest = self.longest.max(report.longest);
        self.pauses += report.pauses;
        report.drafts.iter().for_each(|&(_, counts)| self.drafts += counts);
        self.verifications += report.drafts.len();
        self.load = load;
    }

    /// `admitted` counts the answers running or waiting, some of which the engine may not have seen yet.
    pub fn render(&self, limits: &Limits, admitted: usize, request_bytes: usize) -> String {
        let ratio = |count: usize, whole: f64| if whole > 0.0 { count as f64 / whole } else { 0.0 };
        let (running, waiting) = (self.load.running as f64, admitted.saturating_sub(self.load.running) as f64);
        let cache =
            format!("vllm:cache_config_info{{block_size=\"{PAGE_TOKENS}\",num_gpu_blocks=\"{}\"}}", limits.pages);
        let series = [
            ("llamacpp:prompt_tokens_total", "Prompt tokens computed", self.prompt_tokens as f64),
            ("llamacpp:prompt_tokens_cached_total", "Prompt tokens taken from the cache", self.cached_tokens as f64),
            ("llamacpp:prompt_seconds_total", "Time spent on prompts", self.prompt_seconds),
            ("llamacpp:tokens_predicted_total", "Tokens generated", self.predicted_tokens as f64),
            ("llamacpp:tokens_predicted_seconds_total", "Time spent generating", self.predicted_seconds),
            ("llamacpp:n_decode_total", "Steps run", self.steps as f64),
            ("llamacpp:spec_decode_num_draft_tokens_total", "Tokens drafted", self.drafts.drafted as f64),
            ("llamacpp:spec_decode_num_accepted_tokens_total", "Drafted tokens accepted", self.drafts.accepted as f64),
            ("llamacpp:spec_decode_num_drafts_total", "Drafts verified", self.verifications as f64),
            (
                "llamacpp:prompt_tokens_seconds",
                "Mean prompt tokens a second",
                ratio(self.prompt_tokens, self.prompt_seconds),
            ),
            (
                "llamacpp:predicted_tokens_seconds",
                "Mean generated tokens a second",
                ratio(self.predicted_tokens, self.predicted_seconds),
            ),
            ("llamacpp:requests_processing", "Requests running", running),
            ("llamacpp:requests_deferred", "Requests waiting", waiting),
            ("llamacpp:n_tokens_max", "The longest sequence so far", self.longest as f64),
            ("llamacpp:n_busy_slots_per_decode", "Mean sequences in a step", ratio(self.busy_slots, self.steps as f64)),
            ("vllm:num_requests_running", "Requests running", running),
            ("vllm:num_requests_waiting", "Requests waiting", waiting),
            ("vllm:num_preemptions_total", "Requests paused for want of pages", self.pauses as f64),
            (
                "vllm:kv_cache_usage_perc",
                "The share of pages that running requests hold",
                ratio(self.load.pages, limits.pages as f64),
            ),
            ("pronghorn:request_memory_bytes", "The memory that requests hold, of their budget", request_bytes as f64),
            ("pronghorn:images_encoded_total", "Images decoded and encoded", self.images.encoded as f64),
            ("pronghorn:images_cached_total", "Images taken from the cache", self.images.cached as f64),
            (
                "pronghorn:image_seconds_total",
                "Time spent decoding and encoding images",
                self.images.time.as_secs_f64(),
            ),
            (&cache, "The size of the pool", 1.0),
        ];
        let experts = self.load.experts.into_iter().flat_map(|counts| {
            [
                ("pronghorn:expert_cache_hits_total", "Experts that a step found on the card", counts.hits as f64),
                ("pronghorn:expert_cache_misses_total", "Experts that a step did not find there", counts.misses as f64),
                (
                    "pronghorn:expert_fetched_bytes_total",
                    "Bytes of experts fetched from the host",
                    counts.fetched_bytes as f64,
                ),
            ]
        });
        let histograms =
            self.first_tokens.render("vllm:time_to_first_token_seconds", "Time to an answer's first token")
                + &self.gaps.render("vllm:inter_token_latency_seconds", "Time between an answer's tokens");
        series.into_iter().chain(experts).fold(histograms, |mut text, (series, help, value)| {
            let name = series.split('{').next().unwrap_or(series);
            let kind = if name.ends_with("_total") || name.ends_with("_max") { "counter" } else { "gauge" };
            _ = writeln!(text, "# HELP {name} {help}.\n# TYPE {name} {kind}\n{series} {value}");
            text
        })
    }
}
