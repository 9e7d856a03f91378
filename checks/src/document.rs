//! Files that are checked, and findings about them.

use std::fmt;
use std::path::Path;

use pulldown_cmark::{CodeBlockKind, Event, Parser, Tag};
use serde::de::DeserializeOwned;

#[derive(Debug)]
pub struct Finding {
    pub file: String,
    pub line: usize,
    pub problem: String,
    pub fix: &'static str,
}

impl fmt::Display for Finding {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}:{}: {}; {}", self.file, self.line, self.problem, self.fix)
    }
}

pub struct Document<T> {
    /// From the repository's root.
    pub path: String,
    text: String,
    pub value: T,
}

impl<T> std::ops::Deref for Document<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

/// With no byte-order mark, carriage returns or trailing blanks.
pub fn read_text(root: &Path, path: &str) -> Result<String, Finding> {
    let unreadable = |error: std::io::Error| Finding {
        file: path.into(),
        line: 1,
        problem: error.to_string(),
        fix: "save it as UTF-8",
    };
    let text = std::fs::read_to_string(root.join(path)).map_err(unreadable)?;
    Ok(text.trim_start_matches('\u{feff}').lines().flat_map(|line| [line.trim_end(), "\n"]).collect())
}

impl<T: DeserializeOwned> Document<T> {
    /// Prose, with exactly one fenced `yaml` block.
    pub fn page(root: &Path, path: String) -> Result<Self, Finding> {
        let text = read_text(root, &path)?;
        let malformed = |line, problem| Finding { file: path.clone(), line, problem, fix: "mend the one yaml block" };
        let is_yaml = |event: &Event| matches!(event, Event::Start(Tag::CodeBlock(CodeBlockKind::Fenced(kind))) if &**kind == "yaml");
        let blocks: Vec<_> =
            Parser::new(&text).into_offset_iter().filter(|(event, _)| is_yaml(event)).map(|(_, span)| span).collect();
        let fence_line = blocks.last().map_or(0, |span| text[..span.start].matches('\n').count()) + 1;
        let [span] = &blocks[..] else {
            return Err(malformed(fence_line, format!("there are {} yaml blocks", blocks.len())));
        };
        // Blank lines in place of the prose make the parser's line numbers the file's.
        let body =
            text[span.clone()].split_once('\n').map_or("", |(_, body)| body).trim_end().trim_end_matches(['`', '~']);
        let value = serde_yaml::from_str(&("\n".repeat(fence_line) + body));
        let value =
            value.map_err(|error| malformed(error.location().map_or(fence_line, |at| at.line()), error.to_string()))?;
        Ok(Self { path, text, value })
    }

    pub fn json(root: &Path, path: String) -> Result<Self, Finding> {
        let text = read_text(root, &path)?;
        match serde_json::from_str(&text) {
            Ok(value) => Ok(Self { path, text, value }),
            Err(error) => Err(Finding {
                file: path,
                line: error.line(),
                problem: error.to_string(),
                fix: "only the harness writes records",
            }),
        }
    }
}

impl<T> Document<T> {
    pub fn stem(&self) -> &str {
        Path::new(&self.path).file_stem().and_then(|stem| stem.to_str()).unwrap_or_default()
    }

    /// A finding at the last line that has `near`, not as the start of a longer name.
    pub fn finding(&self, near: &str, problem: String, fix: &'static str) -> Finding {
        let goes_on = |rest: &str| rest.starts_with(|letter: char| letter.is_alphanumeric() || "-_".contains(letter));
        let at = self.text.rmatch_indices(near).map(|(at, _)| at).find(|at| !goes_on(&self.text[at + near.len()..]));
        Finding { file: self.path.clone(), line: self.text[..at.unwrap_or(0)].matches('\n').count() + 1, problem, fix }
    }
}
