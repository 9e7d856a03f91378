//! Checks that drive the engine from outside. Verdicts are pure functions of what was observed, and what is unknown is
//! neither a pass nor a failure.

pub mod config;
pub mod copycat;
pub mod frontier;
mod journal;
pub mod pairs;
pub mod probe;
pub mod quiet;
pub mod ratio;
pub mod score;
