//! Checks that drive the engine from outside. Verdicts are pure functions of what was observed, and what is unknown is
//! neither a pass nor a failure.

pub mod audit;
pub mod change;
pub mod config;
pub mod copycat;
pub mod document;
pub mod drafting;
pub mod frontier;
mod journal;
pub mod legs;
pub mod oracle;
pub mod pairs;
pub mod probe;
pub mod profile;
pub mod project;
pub mod quiet;
pub mod ratio;
pub mod record;
pub mod report;
pub mod scenario;
pub mod score;
mod scoring;
pub mod spec;
