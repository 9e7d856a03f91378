//! A model's header alone, which is enough to plan for it.

use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use pronghorn_gguf::holds_header;

use super::choose::{self, Choice};
use super::client::File;
use super::sidecar::Sidecar;
use super::{Name, Revision, Wishes};

/// A header with a vocabulary of a quarter of a million tokens has about 11 MiB.
const PIECE_BYTES: u64 = 4 << 20;
const MAX_HEADER_BYTES: usize = 256 << 20;

/// Writes a sparse file into `folder` for each shard of `REPO[:QUANT]`, and returns the first. Their weights are zero.
pub fn fetch_header(name: &str, folder: &Path) -> Result<PathBuf> {
    let Name { repository, tag } = Name::parse(name)?;
    let revision = Revision::find(repository, Wishes::default())?;
    let names = revision.names();
    let Choice::Gguf(shards) = choose::choose(&names, tag).with_context(|| repository.to_owned())? else {
        bail!("{repository} holds no GGUF file; convert it with `pronghorn pull {name}`, and then leave out -hf");
    };
    write_headers(&revision, &shards, folder)
}

/// Likewise for its mmproj, if it has one.
pub fn fetch_mmproj_header(name: &str, folder: &Path) -> Result<Option<PathBuf>> {
    let Name { repository, tag } = Name::parse(name)?;
    let revision = Revision::find(repository, Wishes::default())?;
    let names = revision.names();
    let Choice::Gguf(model) = choose::choose(&names, tag)? else { return Ok(None) };
    let shards = Sidecar::Mmproj.choose(&names, model[0]);
    (!shards.is_empty()).then(|| write_headers(&revision, &shards, folder)).transpose()
}

fn write_headers(revision: &Revision, shards: &[&str], folder: &Path) -> Result<PathBuf> {
    if shards.iter().all(|shard| revision.snapshot.join(shard).exists()) {
        return Ok(revision.snapshot.join(shards[0]));
    }
    let path_of = |shard: &str| folder.join(Path::new(shard).file_name().unwrap_or_default());
    for file in revision.listing.files.iter().filter(|file| shards.contains(&file.path.as_str())) {
        write_header(revision, file, &path_of(&file.path))
            .with_context(|| format!("cannot fetch the header of {}", file.path))?;
    }
    Ok(path_of(shards[0]))
}

fn write_header(revision: &Revision, file: &File, path: &Path) -> Result<()> {
    let mut body = revision.client.read(&revision.listing.commit, file)?;
    let mut start = Vec::new();
    while !holds_header(&start) && start.len() < MAX_HEADER_BYTES {
        if body.by_ref().take(PIECE_BYTES).read_to_end(&mut start)? == 0 {
            bail!("the file ends inside its header, or is not a GGUF file");
        }
    }
    fs::write(path, start)?;
    Ok(fs::File::options().write(true).open(path)?.set_len(file.size)?)
}
