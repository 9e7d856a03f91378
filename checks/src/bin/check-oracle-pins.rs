//! Checks the oracles' pins, commands and evidence.

use pronghorn_checks::audit;

fn main() -> std::process::ExitCode {
    audit::main(|project| Ok(audit::oracles(project)))
}
