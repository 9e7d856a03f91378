//! `pull`, `list` and `rm`: the models in the hub's cache.

use std::io::{self, Write};

use anyhow::{Context, Result};
use clap::Args;
use indicatif::HumanDuration;
use pronghorn_model::Size;

use crate::hub::{self, cache};

#[derive(Args)]
pub struct Pull {
    /// Without a tag: Q4_K_M, or Q8_0, or the only model there is
    #[arg(value_name = "OWNER/MODEL[:QUANT]")]
    name: String,
}

#[derive(Args)]
pub struct Remove {
    /// Names that `list` shows. One without a tag is all that has been downloaded from that repository
    #[arg(value_name = "OWNER/MODEL[:QUANT]", required = true)]
    names: Vec<String>,
}

fn size(bytes: u64) -> String {
    Size(bytes as usize).to_string()
}

/// A file's name comes from the hub, so it may hold characters that a terminal would obey.
fn printable(name: &str) -> String {
    name.escape_debug().to_string()
}

impl Pull {
    /// Prints the name that `-m` takes.
    pub fn run(self) -> Result<()> {
        let file = hub::fetch(&self.name)?;
        if let Some(sidecar) = hub::fetch_sidecar(&self.name, hub::Wishes::default())? {
            tracing::info!("its draft block is in {}", printable(&sidecar.display().to_string()));
        }
        if let Some(mmproj) = hub::fetch_mmproj(&self.name, hub::Wishes::default())? {
            tracing::info!("its image encoder is in {}", printable(&mmproj.display().to_string()));
        }
        let name = cache::name_of(&self.name, &file)?.context("the model is not in the cache after its download")?;
        Ok(writeln!(io::stdout(), "{}", printable(&name))?)
    }
}

pub fn list() -> Result<()> {
    let repositories = cache::repositories()?;
    let mut rows = vec![["NAME".to_owned(), "SIZE".to_owned(), "DOWNLOADED".to_owned()]];
    for model in repositories.iter().flat_map(|repository| &repository.models) {
        let age = model.modified().and_then(|time| time.elapsed().ok()).unwrap_or_default();
        rows.push([printable(&model.name), size(model.bytes()), format!("{} ago", HumanDuration(age))]);
    }
    let name_width = rows.iter().map(|[name, ..]| name.chars().count()).max().unwrap_or(0);
    for [name, size, age] in rows {
        writeln!(io::stdout(), "{name:name_width$}  {size:>10}  {age}")?;
    }
    for repository in &repositories {
        if let bytes @ 1.. = repository.unfinished_bytes()? {
            let name = printable(&repository.name);
            writeln!(io::stderr(), "{name} has an unfinished download of {}, which `pull` resumes", size(bytes))?;
        }
    }
    Ok(())
}

impl Remove {
    pub fn run(self) -> Result<()> {
        for name in &self.names {
            let removal = cache::remove(name)?;
            writeln!(io::stdout(), "deleted {} ({})", printable(&removal.name), size(removal.freed_bytes))?;
            if let Some(repository) = removal.leftovers {
                let left = size(repository.bytes()?);
                writeln!(
                    io::stderr(),
                    "{left} of other files remain; `pronghorn rm {}` deletes them",
                    repository.name
                )?;
            }
        }
        Ok(())
    }
}
