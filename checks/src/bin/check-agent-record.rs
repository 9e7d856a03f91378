//! Checks the specs and the records. Reads the output of `cargo test --workspace -- --list` on stdin, and prints the
//! runs that are owed and the runs that were cut short.

use pronghorn_checks::audit;

fn main() -> std::process::ExitCode {
    audit::main(|project| {
        let list = std::io::read_to_string(std::io::stdin())?;
        let tests = list.lines().filter_map(|line| line.strip_suffix(": test")?.rsplit("::").next()).collect();
        for spec in &project.specs {
            for owed in &spec.owed {
                println!("owed  {} {}: {}", spec.row, owed.gate, owed.why);
            }
            let never_run = project.never_run(spec);
            if !never_run.is_empty() {
                println!("owed  {} {}: a first run", spec.row, never_run.join(","));
            }
            let on_twins = project.passed_on_twins(spec);
            if !on_twins.is_empty() {
                println!("owed  {} {}: a run on the published file", spec.row, on_twins.join(","));
            }
            for record in project.runs_cut_short(spec) {
                println!("cut short  {} {}: {}", spec.row, record.gate.id, record.path);
            }
        }
        let mut findings = audit::specs(project, &tests);
        findings.extend(audit::records(project));
        findings.extend(audit::history(project)?);
        Ok(findings)
    })
}
