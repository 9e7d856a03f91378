//! Where the log goes.

use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use clap::Args;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::fmt::writer::{BoxMakeWriter, MakeWriterExt};

#[derive(Args)]
pub struct LogFlags {
    /// Log more detail
    #[arg(short, long, global = true)]
    verbose: bool,
    /// Add the log to this file too
    #[arg(long, value_name = "FILE", global = true)]
    log_file: Option<PathBuf>,
    /// Log nothing
    #[arg(long, global = true)]
    log_disable: bool,
}

impl LogFlags {
    pub fn start(&self) -> Result<()> {
        let writer = match &self.log_file {
            Some(path) => {
                crate::source::require_no_model(path)?;
                let file = File::options().create(true).append(true).open(path);
                BoxMakeWriter::new(io::stderr.and(Arc::new(file.with_context(|| path.display().to_string())?)))
            }
            None => BoxMakeWriter::new(io::stderr),
        };
        let level = match (self.log_disable, self.verbose) {
            (true, _) => LevelFilter::OFF,
            (_, true) => LevelFilter::DEBUG,
            _ => LevelFilter::INFO,
        };
        tracing_subscriber::fmt()
            .with_writer(writer)
            .with_max_level(level)
            .with_target(false)
            .with_timer(tracing_subscriber::fmt::time::uptime())
            .log_internal_errors(false)
            .init();
        Ok(())
    }
}
