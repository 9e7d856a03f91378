//! Checks that the published tables are what the specs and the records now give.

use pronghorn_checks::{audit, report};

fn main() -> std::process::ExitCode {
    audit::main(|project| Ok(report::checklist(project)))
}
