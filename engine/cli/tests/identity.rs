//! Which commands' hashes a change moves, on a copy of this repository.

#[path = "../build/hashes.rs"]
mod hashes;
#[path = "../build/packages.rs"]
mod packages;
#[path = "../build/source.rs"]
mod source;

use std::fs;
use std::path::Path;
use std::process::Command;

const ALL: &[&str] = &hashes::TOOLS;
const NONE: &[&str] = &[];
const FUNCTION: &str = "\nfn added() {}\n";

struct Copy {
    root: tempfile::TempDir,
    hashes: Vec<String>,
}

impl Copy {
    fn new() -> Self {
        let root = tempfile::tempdir().unwrap();
        let mut copy = Command::new("cp");
        copy.args(["-r", "engine", "Cargo.toml", "Cargo.lock"]).arg(root.path()).current_dir("../..");
        assert!(copy.status().unwrap().success());
        Self { hashes: hashes::of_tools(root.path()).unwrap(), root }
    }

    /// Changes or makes a file, and returns the commands whose hashes that moved.
    fn edit(&mut self, path: &str, change: impl FnOnce(&str) -> String) -> Vec<&'static str> {
        let path = self.root.path().join(path);
        let old = fs::read_to_string(&path).unwrap_or_default();
        let new = change(&old);
        assert_ne!(old, new, "{}", path.display());
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, new).unwrap();
        let before = std::mem::replace(&mut self.hashes, hashes::of_tools(self.root.path()).unwrap());
        (0..ALL.len()).filter(|&tool| before[tool] != self.hashes[tool]).map(|tool| ALL[tool]).collect()
    }

    fn append(&mut self, path: &str, text: &str) -> Vec<&'static str> {
        self.edit(path, |old| format!("{old}{text}"))
    }
}

#[test]
fn a_file_moves_only_the_hashes_of_the_commands_that_run_it() {
    let mut copy = Copy::new();
    for (path, text, moved) in [
        ("engine/cuda/kernels/added.cu", "int added;", ALL),
        ("engine/cpu/src/lib.rs", FUNCTION, ALL),
        ("engine/cpu/src/lib.rs", "\n// A comment.\n/// A doc comment.\n#[cfg(test)]\nmod more { fn a() {} }\n", NONE),
        ("engine/cpu/src/lib.rs", "\n#[cfg(test)]\nuse a::{b, c};\n#[cfg(test)]\npub(crate) fn d() {}\n", NONE),
        ("engine/cpu/src/lib.rs", "\n#[cfg(test)]\nmod apart;\nconst AFTER_TESTS: u8 = 0;\n", ALL),
        ("engine/cuda/src/tests.rs", FUNCTION, NONE),
        ("engine/runtime/tests/added.rs", FUNCTION, NONE),
        ("engine/model/README.md", "Words.", NONE),
        ("engine/server/src/lib.rs", FUNCTION, &["serve"]),
        ("engine/server/web/main.js", "\nlet added;\n", NONE),
        ("engine/chat/src/lib.rs", FUNCTION, &["serve"]),
        ("engine/cli/src/commands/serve/mod.rs", FUNCTION, &["serve"]),
        ("engine/cli/src/commands/bench.rs", FUNCTION, &["bench"]),
        ("engine/cli/src/commands/logits.rs", FUNCTION, &["logits"]),
        ("engine/cli/src/hub/mod.rs", FUNCTION, NONE),
        ("engine/cli/src/added.rs", FUNCTION, ALL),
    ] {
        assert_eq!(copy.append(path, text), moved, "{path}: {text}");
    }
}

#[test]
fn a_library_moves_only_the_hashes_of_the_commands_that_use_it() {
    let mut copy = Copy::new();
    for (library, moved) in [("hyper", &["serve"][..]), ("criterion", NONE), ("rayon-core", ALL)] {
        let version = format!("name = \"{library}\"\nversion = \"");
        assert_eq!(copy.edit("Cargo.lock", |lock| lock.replace(&version, &format!("{version}9"))), moved, "{library}");
    }
    assert_eq!(
        copy.edit("Cargo.toml", |text| text.replace("[profile.release]", "[profile.release]\nopt-level = 1")),
        ALL
    );
}

#[test]
fn a_new_crate_counts_once_it_is_used() {
    let mut copy = Copy::new();
    let with_entry =
        |table: &'static str, entry: &'static str| move |text: &str| text.replace(table, &format!("{table}\n{entry}"));
    copy.append("engine/added/Cargo.toml", "[package]\nname = \"added\"\n");
    copy.edit("Cargo.toml", with_entry("[workspace.dependencies]", "added = { path = \"engine/added\" }"));
    copy.edit("engine/cli/Cargo.toml", with_entry("[dependencies]", "added.workspace = true"));
    assert_eq!(copy.append("engine/added/src/lib.rs", FUNCTION), NONE);
    copy.append("engine/cli/src/main.rs", "\nuse added;\n");
    assert_eq!(copy.append("engine/added/src/lib.rs", FUNCTION), ALL);
}

#[test]
fn the_binary_prints_the_hashes_of_its_source() {
    let version = Command::new(env!("CARGO_BIN_EXE_pronghorn")).arg("--version").output().unwrap().stdout;
    let printed = pronghorn_checks::legs::settings(&String::from_utf8(version).unwrap());
    let hashes: Vec<_> = ALL.iter().map(|tool| printed[*tool].clone()).collect();
    assert_eq!(hashes, hashes::of_tools(Path::new("../..")).unwrap());
}
