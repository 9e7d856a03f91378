//! A project in a temporary folder, whose two engines are one script.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use pronghorn_checks::project::Project;
use pronghorn_checks::{audit, report};
use serde_json::json;

pub const SPEC: &str = ".agents/specs/row.md";

pub struct Lab(pub tempfile::TempDir);

impl Lab {
    pub fn new(spec: &str, oracle: &str) -> Self {
        let lab = Self(tempfile::tempdir().unwrap());
        lab.write(
            ".agents/gates.yaml",
            &include_str!("../../../.agents/gates.yaml").replace("  seconds: 5", "  seconds: 0"),
        );
        lab.write(SPEC, spec);
        lab.write("oracles/other.md", oracle);
        for page in [report::README, report::RESULTS] {
            lab.write(page, "<!-- Made by `gate report`. -->\n<!-- End of the report. -->\n");
        }
        for engine in ["oracle", "ours"] {
            lab.write(engine, include_str!("../mock_engine.py"));
            fs::set_permissions(lab.0.path().join(engine), fs::Permissions::from_mode(0o755)).unwrap();
        }
        lab
    }

    pub fn write(&self, path: &str, text: &str) {
        let path = self.0.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, text)).unwrap();
    }

    pub fn project(&self) -> Project {
        Project::read(self.0.path()).unwrap()
    }

    /// Runs gates, and returns all that was printed.
    pub fn run(&self, selection: &str, code: i32) -> String {
        let line = format!("run row --gate {selection} --oracle . --pronghorn ./ours --blind cpu --blind gpu");
        let mut gate = Command::new(env!("CARGO_BIN_EXE_gate"));
        // A test may have put a library of its own here.
        let output =
            gate.args(line.split(' ')).current_dir(&self.0).env("LD_LIBRARY_PATH", self.0.path()).output().unwrap();
        let text = String::from_utf8([output.stderr, output.stdout].concat()).unwrap();
        assert_eq!(output.status.code(), Some(code), "{text}");
        text
    }

    /// The audit must find `problem` while the gate's record has `value` at `pointer`.
    pub fn assert_fault_is_found(&self, gate: &str, pointer: &str, value: &str, problem: &str) {
        let project = self.project();
        let record = project.records.iter().find(|record| record.gate.id == gate).unwrap();
        let sound = serde_json::to_value(&record.value).unwrap();
        let mut faulty = sound.clone();
        *faulty.pointer_mut(pointer).unwrap() = json!(value);
        self.write(&record.path, &faulty.to_string());
        let findings = audit::records(&self.project());
        assert!(findings.iter().any(|finding| finding.problem.contains(problem)), "{pointer}: {findings:#?}");
        self.write(&record.path, &sound.to_string());
    }

    /// What an engine has logged since the last call.
    pub fn take(&self, log: &str) -> String {
        let path = self.0.path().join(log);
        let text = fs::read_to_string(&path).unwrap();
        fs::remove_file(path).unwrap();
        text
    }
}
