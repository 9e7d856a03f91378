//! Builds the engine's identity into the binary, since the host that measures it may have no checkout.

mod hashes;
mod packages;
mod source;

use std::path::Path;
use std::process::Command;

const ROOT: &str = "../..";
/// All that the hashes are taken from.
const SOURCES: [&str; 3] = ["engine", "Cargo.toml", "Cargo.lock"];

fn git(arguments: &[&str]) -> Option<String> {
    let output = Command::new("git").arg("--no-optional-locks").args(arguments).current_dir(ROOT).output().ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().into())
}

fn main() -> anyhow::Result<()> {
    let root = Path::new(ROOT);
    let hashes = hashes::of_tools(root)?;
    let engine = hashes::short_digest(hashes.concat().as_bytes());
    let tools: Vec<_> = hashes::TOOLS.iter().zip(&hashes).map(|(tool, hash)| format!("{tool}={hash}")).collect();

    let changes = git(&[&["status", "--porcelain", "--"], &SOURCES[..]].concat());
    let clean = changes.is_some_and(|changes| changes.is_empty());
    let commit = git(&["rev-parse", "--short=12", "HEAD"]).unwrap_or("unknown".into());
    println!("cargo::rustc-env=IDENTITY=commit={commit} engine={engine} clean={clean} {}", tools.join(" "));

    let history = git(&["rev-parse", "--git-path", "logs/HEAD"]);
    for path in SOURCES.into_iter().chain(history.as_deref()).map(|path| root.join(path)) {
        if path.exists() {
            println!("cargo::rerun-if-changed={}", path.display());
        }
    }
    Ok(())
}
