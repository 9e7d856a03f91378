//! The offline checks. An honestly failing or unmeasured gate is no finding; a claim that the records do not bear out is.

mod legs;
mod oracles;
mod records;
mod specs;

use std::process::ExitCode;

use anyhow::Result;

pub use oracles::oracles;
pub use records::{history, records};
pub use specs::{specs, thresholds};

use crate::document::{Document, Finding};
use crate::project::Project;

/// The exit status when the project cannot be read at all.
const CANNOT_CHECK: u8 = 3;
const AGAIN: &str = "run the gate again";

/// Collects the findings about one document.
struct Auditor<'a, T> {
    document: &'a Document<T>,
    findings: &'a mut Vec<Finding>,
}

impl<T> Auditor<'_, T> {
    fn require(&mut self, holds: bool, near: &str, problem: impl Into<String>, fix: &'static str) {
        if !holds {
            self.findings.push(self.document.finding(near, problem.into(), fix));
        }
    }
}

/// The whole of a check's binary, which is run in the repository's root.
pub fn main(check: impl FnOnce(&Project) -> Result<Vec<Finding>>) -> ExitCode {
    let findings = Project::read(".".as_ref()).and_then(|project| {
        let findings = check(&project)?;
        Ok(project.unreadable.into_iter().chain(findings).collect::<Vec<_>>())
    });
    match findings {
        Ok(findings) if findings.is_empty() => ExitCode::SUCCESS,
        Ok(findings) => {
            findings.iter().for_each(|finding| eprintln!("{finding}"));
            ExitCode::FAILURE
        }
        Err(error) => {
            eprintln!("error: {error:#}");
            CANNOT_CHECK.into()
        }
    }
}
