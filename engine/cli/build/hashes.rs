//! A hash of what each measured command runs, so that a change elsewhere leaves its records current.
//!
//! A file or a crate counts unless it is listed here, so a new one can make a record stale but never wrongly current.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};

use super::packages::Workspace;
use super::source::Source;

/// The commands that gates run.
pub const TOOLS: [&str; 3] = ["bench", "logits", "serve"];

/// The crate that the commands start from.
const BINARY: &str = "engine/cli";

/// What a crate's folder holds beside its source. Manifests count through the dependencies that they name.
const NOT_SOURCE: [&str; 4] = ["benches", "examples", "emulator", "Cargo.toml"];

/// Paths, less any extension, that only one command runs.
const RUN_ONLY_BY: [(&str, &str); 5] = [
    ("engine/cli/src/commands/bench", "bench"),
    ("engine/cli/src/commands/logits", "logits"),
    ("engine/cli/src/commands/serve", "serve"),
    ("engine/chat", "serve"),
    ("engine/server", "serve"),
];

/// Paths, less any extension, that have no part in what a gate measures.
const UNMEASURED: [&str; 12] = [
    "engine/cli/build",
    "engine/cli/src/commands/inspect",
    "engine/cli/src/commands/mod",
    "engine/cli/src/commands/models",
    "engine/cli/src/commands/run",
    "engine/cli/src/commands/selftest",
    "engine/cli/src/commands/tokenize",
    "engine/cli/src/convert",
    "engine/cli/src/hub",
    "engine/cli/src/spelling",
    "engine/server/src/web",
    "engine/server/web",
];

pub fn short_digest(bytes: &[u8]) -> String {
    Sha256::digest(bytes)[..8].iter().map(|byte| format!("{byte:02x}")).collect()
}

/// In the order of [`TOOLS`].
pub fn of_tools(root: &Path) -> Result<Vec<String>> {
    let workspace = Workspace::read(root)?;
    let mut sources = BTreeMap::new();
    read_sources(root, "engine", &mut sources)?;
    TOOLS.iter().map(|tool| of_tool(tool, &workspace, &sources)).collect()
}

/// Whether `path` is the folder or file `stem`, or is in that folder.
fn is_within(path: &str, stem: &str) -> bool {
    path.strip_prefix(stem).is_some_and(|rest| rest.is_empty() || rest.starts_with(['/', '.']))
}

fn is_run_by(path: &str, tool: &str) -> bool {
    RUN_ONLY_BY.iter().all(|&(stem, only)| only == tool || !is_within(path, stem))
}

/// Adds every file under `folder` that some command may run, by its path from `root`.
fn read_sources(root: &Path, folder: &str, sources: &mut BTreeMap<String, Source>) -> Result<()> {
    for entry in root.join(folder).read_dir().with_context(|| folder.to_owned())? {
        let name = entry?.file_name().to_string_lossy().into_owned();
        let path = format!("{folder}/{name}");
        let is_test_or_doc = is_within(&name, "tests") || name.ends_with(".md") || name.starts_with('.');
        let is_beside_source = NOT_SOURCE.contains(&name.as_str()) && root.join(folder).join("Cargo.toml").exists();
        if is_test_or_doc || is_beside_source || UNMEASURED.iter().any(|stem| is_within(&path, stem)) {
            continue;
        }
        if root.join(&path).is_dir() {
            read_sources(root, &path, sources)?;
        } else {
            let source = Source::read(&root.join(&path)).with_context(|| path.clone())?;
            sources.insert(path, source);
        }
    }
    Ok(())
}

/// Follows dependencies from the binary's crate. One counts only if a file that the tool runs names it.
fn of_tool(tool: &str, workspace: &Workspace, sources: &BTreeMap<String, Source>) -> Result<String> {
    let mut facts = BTreeMap::from([("profile".to_owned(), workspace.release_profile())]);
    let mut crates = vec![BINARY.to_owned()];
    let mut next = 0;
    while let Some(folder) = crates.get(next).cloned() {
        next += 1;
        let files: Vec<_> =
            sources.iter().filter(|(path, _)| is_within(path, &folder) && is_run_by(path, tool)).collect();
        facts.extend(files.iter().map(|(path, source)| ((*path).clone(), short_digest(&source.contents))));

        for dependency in workspace.dependencies(&folder)? {
            let identifier = dependency.name.replace('-', "_");
            if !files.iter().any(|(_, source)| source.identifiers.contains(&identifier)) {
                continue;
            }
            match dependency.folder {
                Some(folder) if crates.contains(&folder) => {}
                Some(folder) => crates.push(folder),
                None => {
                    facts.insert(format!("{folder} {}", dependency.name), dependency.description);
                }
            }
        }
    }
    let lines: String = facts.iter().map(|(name, fact)| format!("{name} {fact}\n")).collect();
    Ok(short_digest(lines.as_bytes()))
}
