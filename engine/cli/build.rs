//! Builds the engine's identity into the binary, since the host that measures it may have no checkout.

use std::path::Path;
use std::process::Command;

use sha2::{Digest, Sha256};

const ROOT: &str = "../..";
const SOURCES: [&str; 2] = ["engine", "Cargo.lock"];

fn git(arguments: &[&str]) -> Option<String> {
    let output = Command::new("git").arg("--no-optional-locks").args(arguments).current_dir(ROOT).output().ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().into())
}

fn absorb(path: &Path, digest: &mut Sha256) {
    if let Ok(entries) = path.read_dir() {
        let mut paths: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
        paths.sort();
        paths.iter().for_each(|path| absorb(path, digest));
    } else if let Ok(bytes) = std::fs::read(path) {
        digest.update(format!("{} {}\n", path.display(), bytes.len()));
        digest.update(bytes);
    }
}

fn main() {
    let mut digest = Sha256::new();
    SOURCES.iter().for_each(|source| absorb(&Path::new(ROOT).join(source), &mut digest));
    let hash: String = digest.finalize()[..8].iter().map(|byte| format!("{byte:02x}")).collect();
    let clean = git(&["status", "--porcelain", "--", SOURCES[0], SOURCES[1]]).is_some_and(|changes| changes.is_empty());
    let commit = git(&["rev-parse", "--short=12", "HEAD"]).unwrap_or("unknown".into());
    println!("cargo::rustc-env=IDENTITY=commit={commit} engine={hash} clean={clean}");

    let history = git(&["rev-parse", "--git-path", "logs/HEAD"]);
    let watched = SOURCES.into_iter().chain(history.as_deref()).map(|path| Path::new(ROOT).join(path));
    watched.filter(|path| path.exists()).for_each(|path| println!("cargo::rerun-if-changed={}", path.display()));
}
