//! Checks on changes to Pronghorn. Run it in the repository's root.

mod copycat;

use std::process::ExitCode;

use clap::Parser;

/// Something could not be read or run.
const ERROR: u8 = 3;
/// Not clap's 2, which means that a measurement was given up.
const USAGE: u8 = 64;

/// Checks on changes to Pronghorn. Run it in the repository's root.
#[derive(Parser)]
#[command(name = "gate", version)]
enum Command {
    /// Compare a change with earlier, unmerged changes by other authors
    Copycat(copycat::Copycat),
}

fn main() -> ExitCode {
    let outcome = match Command::try_parse() {
        Ok(Command::Copycat(command)) => command.run(),
        Err(message) => {
            message.print().ok();
            return ExitCode::from(if message.use_stderr() { USAGE } else { 0 });
        }
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ERROR.into()
    })
}
