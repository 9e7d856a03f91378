//! A file of JSON lines that only ever grows.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::Path;

use anyhow::{Context, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Holds the file's lock, so what was read stays true until it is dropped.
pub struct Journal<T> {
    file: File,
    ends_a_line: bool,
    pub entries: Vec<T>,
}

impl<T: Serialize + DeserializeOwned> Journal<T> {
    pub fn open(path: &Path) -> Result<Self> {
        let read = || {
            path.parent().map(fs::create_dir_all).transpose()?;
            let mut file = File::options().create(true).read(true).append(true).open(path)?;
            file.lock()?;
            let mut text = String::new();
            file.read_to_string(&mut text).map(|_| (file, text))
        };
        let (file, text) = read().with_context(|| path.display().to_string())?;
        let lines = (1..).zip(text.trim_start_matches('\u{feff}').lines()).filter(|(_, line)| !line.trim().is_empty());
        let entries = lines
            .map(|(number, line)| serde_json::from_str(line).with_context(|| format!("{}:{number}", path.display())));
        Ok(Self {
            entries: entries.collect::<Result<_>>()?,
            ends_a_line: text.is_empty() || text.ends_with('\n'),
            file,
        })
    }

    pub fn append(&mut self, entry: T) -> Result<()> {
        let start = if self.ends_a_line { "" } else { "\n" };
        self.ends_a_line = true;
        self.file.write_all(format!("{start}{}\n", serde_json::to_string(&entry)?).as_bytes())?;
        self.entries.push(entry);
        Ok(())
    }
}
