//! Measures Pronghorn against its specs. Run it in the repository's root.

mod copycat;
mod run;
mod setup;

use std::process::ExitCode;

use clap::Parser;
use pronghorn_checks::report;

/// Something could not be read or run.
const ERROR: u8 = 3;
/// Not clap's 2, which means that a measurement was given up.
const USAGE: u8 = 64;

/// Measures Pronghorn against its specs. Run it in the repository's root.
#[derive(Parser)]
#[command(name = "gate", version)]
enum Command {
    /// Show that an oracle loads a row's model and generates
    Smoke(run::Run),
    /// Measure a row's gates against their oracle, and write the records
    Run(run::Run),
    /// Rewrite the published tables from the records
    Report {
        /// Instead, print each gate's newest verdict with its cells
        #[arg(long)]
        json: bool,
    },
    /// Compare a change with earlier, unmerged changes by other authors
    Copycat(copycat::Copycat),
}

fn main() -> ExitCode {
    let outcome = match Command::try_parse() {
        Ok(Command::Smoke(command)) => command.smoke().map(Into::into),
        Ok(Command::Run(command)) => command.run().map(Into::into),
        Ok(Command::Report { json }) => publish(json).map(|()| ExitCode::SUCCESS),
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

fn publish(json: bool) -> anyhow::Result<()> {
    let project = run::read_project()?;
    if json {
        return Ok(serde_json::to_writer_pretty(std::io::stdout(), &report::json(&project))?);
    }
    let (_, fresh) = report::page(&project).map_err(|finding| anyhow::anyhow!("{finding}"))?;
    Ok(std::fs::write(report::PAGE, fresh)?)
}
