//! The tokens and the time that answers took.

use std::fmt;

use pronghorn_runtime::DraftCounts;
use serde_json::{Value, json};

#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub prompt: usize,
    pub cached: usize,
    /// Of the prompt, so far.
    pub computed: usize,
    pub generated: usize,
    /// Those generated up to the last text of the thinking.
    pub reasoning: usize,
    /// Of one answer.
    pub slot: Option<usize>,
    pub(super) drafts: DraftCounts,
    pub(super) prompt_seconds: f64,
    pub(super) generating_seconds: f64,
}

fn ratio(part: f64, whole: f64) -> f64 {
    if whole > 0.0 { part / whole } else { 0.0 }
}

impl Usage {
    /// A prompt counts once, however many answers it has.
    pub fn add(&mut self, answer: &Self, counts_prompt: bool) {
        if counts_prompt {
            self.prompt += answer.prompt;
            self.cached += answer.cached;
            self.computed += answer.computed;
        }
        self.generated += answer.generated;
        self.drafts += answer.drafts;
        self.prompt_seconds = self.prompt_seconds.max(answer.prompt_seconds);
        self.generating_seconds = self.generating_seconds.max(answer.generating_seconds);
    }

    pub fn counts(&self) -> Value {
        json!({
            "prompt_tokens": self.prompt,
            "completion_tokens": self.generated,
            "total_tokens": self.prompt + self.generated,
            "prompt_tokens_details": {"cached_tokens": self.cached},
        })
    }

    /// The first token comes with the prompt, so the rate of generation is over the others.
    fn decoded(&self) -> f64 {
        self.generated.saturating_sub(1) as f64
    }

    pub fn timings(&self) -> Value {
        let mut timings = json!({
            "cache_n": self.cached,
            "prompt_n": self.computed,
            "prompt_ms": 1000.0 * self.prompt_seconds,
            "prompt_per_token_ms": ratio(1000.0 * self.prompt_seconds, self.computed as f64),
            "prompt_per_second": ratio(self.computed as f64, self.prompt_seconds),
            "predicted_n": self.generated,
            "predicted_ms": 1000.0 * self.generating_seconds,
            "predicted_per_token_ms": ratio(1000.0 * self.generating_seconds, self.decoded()),
            "predicted_per_second": ratio(self.decoded(), self.generating_seconds),
        });
        if self.drafts.drafted > 0 {
            timings["draft_n"] = self.drafts.drafted.into();
            timings["draft_n_accepted"] = self.drafts.accepted.into();
        }
        timings
    }

    pub fn progress(&self) -> Value {
        let milliseconds = (1000.0 * self.prompt_seconds) as u64;
        json!({"total": self.prompt, "cache": self.cached, "processed": self.cached + self.computed, "time_ms": milliseconds})
    }
}

/// As the log shows it.
impl fmt::Display for Usage {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { cached, computed, generated, .. } = self;
        let prefill = ratio(*computed as f64, self.prompt_seconds);
        let decode = ratio(self.decoded(), self.generating_seconds);
        write!(
            out,
            "tokens: {cached} cached, {computed} computed at {prefill:.1}/s, {generated} generated at {decode:.1}/s"
        )
    }
}
