//! Measures Pronghorn against its specs. Run it in the repository's root.

mod copycat;
mod measure;
mod run;
mod score;
mod setup;
mod stale;

use std::process::ExitCode;

use clap::Parser;
use pronghorn_checks::report;

const FAIL: u8 = 1;
const INCONCLUSIVE: u8 = 5;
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
    /// List the gates that were last measured on other source than a binary runs for them
    Stale(stale::Stale),
    /// Score a change against its base on this machine
    Score(score::Score),
    /// Enter a merged change's score in its row's frontier
    Frontier(score::Enter),
    /// Compare a change with earlier, unmerged changes by other authors
    Copycat(copycat::Copycat),
}

fn main() -> ExitCode {
    let outcome = match Command::try_parse() {
        Ok(Command::Smoke(command)) => command.smoke().map(Into::into),
        Ok(Command::Run(command)) => command.run().map(Into::into),
        Ok(Command::Report { json }) => publish(json).map(|()| ExitCode::SUCCESS),
        Ok(Command::Stale(command)) => command.run().map(|()| ExitCode::SUCCESS),
        Ok(Command::Score(command)) => command.run().map(Into::into),
        Ok(Command::Frontier(command)) => command.run().map(|()| ExitCode::SUCCESS),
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
    let project = measure::read_project(".".as_ref())?;
    if json {
        return match serde_json::to_writer_pretty(std::io::stdout(), &report::json(&project)) {
            Err(error) if error.io_error_kind() == Some(std::io::ErrorKind::BrokenPipe) => Ok(()),
            written => Ok(written?),
        };
    }
    let files = report::files(&project).map_err(|finding| anyhow::anyhow!("{finding}"))?;
    for file in files {
        std::fs::write(file.path, file.fresh)?;
    }
    Ok(())
}
