//! An LLM inference engine for GGUF files.

// `println!` panics when the reader has gone: write to `io::stdout()` and pass the error up.
#![deny(clippy::print_stdout)]

mod commands;
mod convert;
mod device;
mod drafts;
mod flags;
mod hub;
mod spelling;
mod terminal;

use std::ffi::OsString;
use std::io::{self, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser};

const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), " ", env!("IDENTITY"));

/// An LLM inference engine for GGUF files.
#[derive(Parser)]
#[command(name = "pronghorn", version = VERSION, propagate_version = true, args_override_self = true)]
struct Cli {
    /// Log more detail
    #[arg(short, long, global = true)]
    verbose: bool,
    #[command(subcommand)]
    command: commands::Command,
}

fn main() -> ExitCode {
    let cli = Cli::parse_from(spelling::normalise(Cli::command(), with_command(std::env::args_os().collect())));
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
            // A message may quote a file. Its later lines are indented, so that none can pass for another message.
            let lines: Vec<_> = format!("{error:#}").lines().map(terminal::printable).collect();
            let _ = writeln!(io::stderr(), "error: {}", lines.join("\n  "));
            ExitCode::FAILURE
        }
    }
}

/// A command line written for llama-server names no command, and may be empty if its variables say everything.
fn with_command(mut words: Vec<OsString>) -> Vec<OsString> {
    let first =
        words.iter().skip(1).map(|word| word.to_string_lossy()).find(|word| !matches!(&**word, "-v" | "--verbose"));
    let serves = match first.as_deref() {
        None => ["LLAMA_ARG_MODEL", "LLAMA_ARG_HF_REPO"].iter().any(|name| std::env::var_os(name).is_some()),
        Some(word) => word.starts_with('-') && !matches!(word, "-h" | "--help" | "-V" | "--version"),
    };
    if serves {
        words.insert(words.len().min(1), "serve".into());
    }
    words
}

/// Whether the error is only a closed stdout, as in `pronghorn ... | head`. An error given context is a real one.
fn reader_left(error: &anyhow::Error) -> bool {
    let outermost = error.chain().next().and_then(|cause| cause.downcast_ref::<io::Error>());
    outermost.is_some_and(|cause| cause.kind() == io::ErrorKind::BrokenPipe)
}
