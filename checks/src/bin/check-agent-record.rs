//! Checks the specs and the records. Reads the output of `cargo test --workspace -- --list` on stdin, and prints the
//! re-runs that are owed.

use pronghorn_checks::audit;

fn main() -> std::process::ExitCode {
    audit::main(|project| {
        let list = std::io::read_to_string(std::io::stdin())?;
        let tests = list.lines().filter_map(|line| line.strip_suffix(": test")?.rsplit("::").next()).collect();
        for spec in &project.specs {
            spec.owed.iter().for_each(|owed| println!("owed  {} {}: {}", spec.row, owed.gate, owed.why));
            if let gates @ [_, ..] = &project.passed_on_twins(spec)[..] {
                println!("owed  {} {}: a run on the published file", spec.row, gates.join(","));
            }
        }
        Ok([audit::specs(project, &tests), audit::records(project), audit::history(project)?]
            .into_iter()
            .flatten()
            .collect())
    })
}
