//! An oracle's pin, commands and evidence.

use regex::Regex;

use super::Auditor;
use crate::document::Finding;
use crate::oracle::Tool;
use crate::project::Project;
use crate::record::SMOKE;

pub fn oracles(project: &Project) -> Vec<Finding> {
    let [pin, digest] =
        [r"^([0-9a-f]{7,40}|[vb]?\d+(\.\d+)*)$", "^[0-9a-f]{64}$"].map(|pattern| Regex::new(pattern).unwrap());
    let mut findings = Vec::new();
    for oracle in &project.oracles {
        let audit = &mut Auditor { document: oracle, findings: &mut findings };
        audit.require(
            pin.is_match(&oracle.pin),
            "pin:",
            format!("the pin {} can move", oracle.pin),
            "name a commit or a release",
        );
        audit.require(digest.is_match(&oracle.sha256), "pin:", "the archive has no sha256", "add it");
        for spec in &project.specs {
            let mut gates = spec.gates.iter().filter(|gate| gate.denominator == oracle.stem());
            if let Some(gate) = gates.find(|gate| oracle.command(&spec.row, spec.device, gate.axis).is_none()) {
                let problem =
                    format!("there is no production command of {:?} on {:?}", Tool::of(gate.axis), spec.device);
                audit.require(false, "production:", problem, "add it");
            }
        }
        let evidence =
            oracle.evidence.as_ref().and_then(|path| project.record(path)).filter(|record| record.gate.id == SMOKE);
        audit.require(
            oracle.gateable || oracle.why.is_some(),
            "gateable:",
            "it is ungateable with no reason",
            "add `why`",
        );
        audit.require(
            !oracle.gateable || evidence.is_some(),
            "gateable:",
            "it is gateable with no evidence",
            "name a record of `gate smoke`",
        );
        if let Some(record) = evidence {
            audit.require(
                record.oracle.commit == oracle.pin,
                "evidence:",
                "the evidence is from another pin",
                "run `gate smoke` again",
            );
            let generated = record.legs.iter().flat_map(|leg| &leg.measured.samples).any(|sample| sample.tokens > 0);
            audit.require(generated, "evidence:", "the evidence has no generated tokens", "run `gate smoke` again");
        }
    }
    findings
}
