//! What a change adds, read from git.

use std::collections::{BTreeSet, HashSet};
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use regex::Regex;

/// A string, which is kept, or a comment. In Python and the like a comment starts at `#`.
static C_COMMENTS: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#"("(?:\\.|[^"\\\n])*")|//.*|(?s:/\*.*?\*/)"#).unwrap());
static HASH_COMMENTS: LazyLock<Regex> = LazyLock::new(|| Regex::new(r#"("(?:\\.|[^"\\\n])*"|'[^'\n]*')|#.*"#).unwrap());
/// In Rust and Python, by keyword; in C, a type, a name and a bracket, in a line that is no statement.
static FUNCTION_START: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\b(?:fn|def) \w+|^KERNEL\(|^(?:[\w:<>*&\x22]+ +)+[*&]?[\w:]+\([^;]*$").unwrap());
const NOT_A_TYPE: [&str; 8] = ["if ", "else ", "for ", "while ", "match ", "return ", "let ", "UNROLL "];

/// Added lines, trimmed, less comments and lines that the base already has.
#[derive(Default)]
pub struct Change {
    pub files: BTreeSet<String>,
    /// A new group starts with each function and each file.
    pub functions: Vec<Vec<String>>,
}

impl Change {
    pub fn lines(&self) -> impl Iterator<Item = &String> {
        self.functions.iter().flatten()
    }

    pub fn without(&self, known: &HashSet<&String>) -> Self {
        let kept = |lines: &Vec<String>| lines.iter().filter(|line| !known.contains(line)).cloned().collect();
        Self { files: self.files.clone(), functions: self.functions.iter().map(kept).collect() }
    }
}

fn code_lines(path: &str, text: &str) -> Vec<String> {
    let hashes = [".py", ".sh", ".toml", ".yaml", ".yml"].iter().any(|ending| path.ends_with(ending));
    let code = if hashes { &HASH_COMMENTS } else { &C_COMMENTS }.replace_all(text, "$1");
    code.lines()
        .map(|line| line.split_whitespace().collect::<Vec<_>>().join(" "))
        .filter(|line| !line.is_empty())
        .collect()
}

pub struct Repository(pub PathBuf);

impl Repository {
    fn run(&self, arguments: &[&str]) -> Result<std::process::Output> {
        Command::new("git")
            .arg("--literal-pathspecs")
            .args(arguments)
            .current_dir(&self.0)
            .output()
            .context("cannot run git")
    }

    fn git(&self, arguments: &[&str]) -> Result<String> {
        let output = self.run(arguments)?;
        ensure!(
            output.status.success(),
            "git {}: {}",
            arguments.join(" "),
            String::from_utf8_lossy(&output.stderr).trim()
        );
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }

    pub fn commit(&self, name: &str) -> Result<String> {
        Ok(self.git(&["rev-parse", "--verify", "--end-of-options", &format!("{name}^{{commit}}")])?.trim().into())
    }

    pub fn file_at(&self, commit: &str, path: &str) -> Result<String> {
        self.git(&["show", &format!("{commit}:./{path}")])
    }

    /// Keeps a commit from being collected once its branch is rewritten or deleted.
    pub(super) fn keep(&self, commit: &str) -> Result<()> {
        self.git(&["update-ref", &format!("refs/copycat/{commit}"), commit]).map(drop)
    }

    pub(super) fn is_merged(&self, head: &str, base: &str) -> Result<bool> {
        Ok(self.run(&["merge-base", "--is-ancestor", head, base])?.status.success())
    }

    pub(super) fn change(&self, base: &str, head: &str) -> Result<Change> {
        let range = format!("{base}...{head}");
        let names = self.git(&["diff", "--name-only", "--no-renames", "-z", &range])?;
        let mut change =
            Change { files: names.split_terminator('\0').map(String::from).collect(), ..Change::default() };
        // Lock files are written by tools, alike for everyone.
        for path in change.files.iter().filter(|path| !path.ends_with(".lock")) {
            let patch = self.git(&["diff", "--unified=0", "--no-color", "--no-ext-diff", &range, "--", path])?;
            let added =
                patch.lines().skip_while(|line| !line.starts_with("@@")).filter_map(|line| line.strip_prefix('+'));
            change.functions.push(Vec::new());
            for line in code_lines(path, &added.collect::<Vec<_>>().join("\n")) {
                if FUNCTION_START.is_match(&line) && !NOT_A_TYPE.iter().any(|word| line.starts_with(word)) {
                    change.functions.push(Vec::new());
                }
                change.functions.last_mut().expect("one was just started").push(line);
            }
        }
        Ok(change)
    }

    /// Every line of code in a commit, so that moving code about is never copying it.
    pub(super) fn lines(&self, commit: &str) -> Result<Vec<String>> {
        let found = self.run(&["grep", "-I", "-z", "-e", "", commit])?.stdout;
        let text = String::from_utf8_lossy(&found);
        Ok(text
            .lines()
            .filter_map(|line| line.split_once('\0'))
            .flat_map(|(path, line)| code_lines(path, line))
            .collect())
    }
}
