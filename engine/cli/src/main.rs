//! An LLM inference engine for GGUF files.

// `println!` panics when the reader has gone: write to `io::stdout()` and pass the error up.
#![deny(clippy::print_stdout)]

mod cache_types;
mod commands;
mod convert;
mod device;
mod drafts;
mod flags;
mod hub;
mod llama;
mod logging;
mod rope;
mod source;
mod spelling;
mod terminal;

use std::ffi::OsString;
use std::io::{self, Write};
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser};

const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), " ", env!("IDENTITY"));

/// An LLM inference engine for GGUF files.
#[derive(Parser)]
#[command(name = "pronghorn", version = VERSION, propagate_version = true, args_override_self = true)]
struct Cli {
    #[command(flatten)]
    log: logging::LogFlags,
    #[command(subcommand)]
    command: commands::Command,
}

fn main() -> ExitCode {
    match run() {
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

fn run() -> anyhow::Result<()> {
    let variables = std::env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value))).collect();
    let translation = llama::translate(Cli::command(), with_command(std::env::args_os().collect()), &variables);
    let mut refusals = translation.refusals();
    let command = translation.without_overridden_variables(Cli::command());
    let matches = command.try_get_matches_from(spelling::normalise(Cli::command(), translation.words));
    let cli = match matches.and_then(|matches| Cli::from_arg_matches(&matches)) {
        Ok(cli) => cli,
        Err(error) if refusals.is_empty() || !error.use_stderr() => error.exit(),
        Err(error) => {
            refusals.extend(error.to_string().lines().next().map(|line| line.trim_start_matches("error: ").into()));
            return Err(not_supported(&refusals));
        }
    };
    cli.log.start()?;
    if let Err(error) = cli.command.check() {
        refusals.push(format!("{error:#}"));
    }
    if !refusals.is_empty() {
        return Err(not_supported(&refusals));
    }
    if !translation.ignored.is_empty() {
        tracing::info!("not needed here, and ignored: {}", translation.ignored.join(", "));
    }
    if !translation.unknown_variables.is_empty() {
        tracing::warn!("not a variable of llama-server's: {}", translation.unknown_variables.join(", "));
    }
    cli.command.run()
}

fn not_supported(refusals: &[String]) -> anyhow::Error {
    anyhow::anyhow!("not supported:\n{}", refusals.join("\n"))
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
