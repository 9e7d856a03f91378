//! An LLM inference engine for GGUF files.

// `println!` panics when the reader has gone: write to `io::stdout()` and pass the error up.
#![deny(clippy::print_stdout)]

mod commands;
mod convert;
mod device;
mod flags;
mod hub;
mod spelling;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser};

/// An LLM inference engine for GGUF files.
#[derive(Parser)]
#[command(name = "pronghorn", version, propagate_version = true, args_override_self = true)]
struct Cli {
    /// Log more detail
    #[arg(short, long, global = true)]
    verbose: bool,
    #[command(subcommand)]
    command: commands::Command,
}

fn main() -> ExitCode {
    let cli = Cli::parse_from(spelling::normalise(Cli::command(), std::env::args_os()));
    tracing_subscriber::fmt()
        .with_writer(io::stderr)
        .with_max_level(if cli.verbose { tracing::Level::DEBUG } else { tracing::Level::INFO })
        .with_target(false)
        .with_timer(tracing_subscriber::fmt::time::uptime())
        .log_internal_errors(false)
        .init();
    match cli.command.run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if reader_left(&error) => ExitCode::SUCCESS,
        Err(error) => {
            let _ = writeln!(io::stderr(), "error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// Whether the error is only a closed stdout, as in `pronghorn ... | head`. An error given context is a real one.
fn reader_left(error: &anyhow::Error) -> bool {
    let outermost = error.chain().next().and_then(|cause| cause.downcast_ref::<io::Error>());
    outermost.is_some_and(|cause| cause.kind() == io::ErrorKind::BrokenPipe)
}
