//! Models from the Hugging Face hub, kept in its standard cache.

pub mod cache;
mod choose;
mod client;
mod header;
mod sidecar;

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};

use crate::convert::{Config, Convert, Precision};
use choose::Choice;
use client::{Client, Listing};
pub use header::{fetch_header, fetch_mmproj_header};
use sidecar::Sidecar;

/// Our own folder in a repository's cache, with a folder for each commit.
const CONVERTED: &str = "pronghorn";

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn hub_home() -> Result<PathBuf> {
    let caches = || variable("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cache")));
    let home = variable("HF_HOME").map(PathBuf::from).or_else(|| Some(caches()?.join("huggingface")));
    home.context("there is no home folder for downloads; set HF_HOME")
}

fn stored_token() -> Option<String> {
    let path = || variable("HF_TOKEN_PATH").map(PathBuf::from).or_else(|| Some(hub_home().ok()?.join("token")));
    variable("HF_TOKEN").or_else(|| fs::read_to_string(path()?).ok())
}

/// `OWNER/MODEL[:QUANT]`
struct Name<'a> {
    repository: &'a str,
    tag: Option<&'a str>,
}

impl<'a> Name<'a> {
    fn parse(name: &'a str) -> Result<Self> {
        let (repository, tag) = name.split_once(':').map_or((name, None), |(repository, tag)| (repository, Some(tag)));
        let plain = |part: &str| {
            !part.is_empty() && part.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
        };
        let well_formed = repository.split_once('/').is_some_and(|(owner, model)| plain(owner) && plain(model));
        ensure!(well_formed && tag != Some(""), "{name} is not of the form OWNER/MODEL[:QUANT]");
        Ok(Self { repository, tag })
    }
}

/// A repository's newest commit or, without the hub, what the cache has of it.
struct Revision {
    client: Client,
    listing: Listing,
    online: bool,
    /// The repository's, in the cache.
    folder: PathBuf,
    snapshot: PathBuf,
}

impl Revision {
    fn find(repository: &str, wishes: Wishes) -> Result<Self> {
        let folder = cache::folder(repository)?;
        let offline = variable("HF_HUB_OFFLINE")
            .is_some_and(|value| !matches!(&*value.to_lowercase(), "0" | "false" | "no" | "off"));
        let client = Client::new(repository, wishes.token.map(String::from).or_else(stored_token));
        let listing = match (wishes.offline, offline) {
            (true, _) => Err(anyhow::anyhow!("--offline was given")),
            (_, true) => Err(anyhow::anyhow!("HF_HUB_OFFLINE is set")),
            _ => client.list(),
        };
        let (listing, online) = match (listing, cached_listing(&folder)) {
            (Ok(listing), _) => (listing, true),
            (Err(error), Some(listing)) => {
                tracing::warn!("using the cached copy of {repository}: {error:#}");
                (listing, false)
            }
            (Err(error), None) => return Err(error.context(format!("cannot fetch {repository}"))),
        };
        let snapshot = folder.join("snapshots").join(&listing.commit);
        Ok(Self { client, listing, online, folder, snapshot })
    }

    fn names(&self) -> Vec<&str> {
        self.listing.files.iter().map(|file| file.path.as_str()).collect()
    }

    /// Those of these files that the cache lacks.
    fn download(&self, names: &[&str]) -> Result<()> {
        let wanted = self.listing.files.iter().filter(|file| self.online && names.contains(&file.path.as_str()));
        for file in wanted.filter(|file| !self.snapshot.join(&file.path).exists()) {
            self.client
                .download(&self.listing.commit, file, &self.folder)
                .with_context(|| format!("cannot download {}", file.path))?;
        }
        Ok(())
    }
}

/// What flags may add to a model's name.
#[derive(Clone, Copy, Default)]
pub struct Wishes<'a> {
    /// One of the repository's GGUF files, or any shard of it.
    pub file: Option<&'a str>,
    pub token: Option<&'a str>,
    pub offline: bool,
}

impl Wishes<'_> {
    fn choose<'a>(&self, names: &[&'a str], quantisation: Option<&str>) -> Result<Choice<'a>> {
        self.file.map_or_else(|| choose::choose(names, quantisation), |file| choose::named(names, file))
    }
}

/// Returns the GGUF file for `REPO[:QUANT]`, downloading and converting only what the cache lacks.
pub fn fetch(name: &str) -> Result<PathBuf> {
    fetch_with(name, Wishes::default())
}

pub fn fetch_with(name: &str, wishes: Wishes) -> Result<PathBuf> {
    let Name { repository, tag: quantisation } = Name::parse(name)?;
    let revision = Revision::find(repository, wishes)?;
    let Revision { listing, folder, snapshot, .. } = &revision;
    let path = match wishes.choose(&revision.names(), quantisation).with_context(|| repository.to_owned())? {
        Choice::Gguf(shards) => revision.download(&shards).map(|()| snapshot.join(shards[0]))?,
        Choice::Checkpoint(files) => {
            let (precision, tag) = match quantisation.map(str::to_lowercase).as_deref() {
                None | Some("q8_0") => (Precision::Q8_0, "q8_0"),
                Some("f16") => (Precision::F16, "f16"),
                Some(other) => bail!("{repository} holds no GGUF file, and converts only to q8_0 or f16, not {other}"),
            };
            let out = folder.join(CONVERTED).join(&listing.commit).join(format!("{tag}.gguf"));
            if !out.exists() {
                revision.download(&["config.json"])?;
                Config::read(snapshot)?;
                revision.download(&files)?;
                create_folder(out.parent().unwrap_or(folder))?;
                Convert { folder: snapshot.clone(), out: out.clone(), precision }.run()?;
            }
            out
        }
    };
    // Moved only now, so that the reference never names a snapshot that lacks the model.
    if fs::read_to_string(folder.join("refs/main")).ok().as_ref() != Some(&listing.commit) {
        create_folder(&folder.join("refs"))?;
        let reference = folder.join("refs/main");
        fs::write(&reference, &listing.commit).with_context(|| cannot_write(&reference))?;
    }
    Ok(path)
}

/// Returns the `mtp-*.gguf` that holds the draft block of `REPO[:QUANT]`, if it has one, downloading it if need be.
pub fn fetch_sidecar(name: &str, wishes: Wishes) -> Result<Option<PathBuf>> {
    fetch_beside(name, wishes, Sidecar::Draft)
}

/// Likewise for the mmproj, which holds its image encoder.
pub fn fetch_mmproj(name: &str, wishes: Wishes) -> Result<Option<PathBuf>> {
    fetch_beside(name, wishes, Sidecar::Mmproj)
}

fn fetch_beside(name: &str, wishes: Wishes, sidecar: Sidecar) -> Result<Option<PathBuf>> {
    let Name { repository, tag: quantisation } = Name::parse(name)?;
    let revision = Revision::find(repository, wishes)?;
    let names = revision.names();
    let Choice::Gguf(model) = wishes.choose(&names, quantisation).with_context(|| repository.to_owned())? else {
        return Ok(None);
    };
    let shards = sidecar.choose(&names, model[0]);
    revision.download(&shards)?;
    Ok(shards.first().map(|first| revision.snapshot.join(first)))
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}; set HF_HUB_CACHE to a folder that can be written", path.display())
}

fn create_folder(path: &Path) -> Result<()> {
    fs::create_dir_all(path).with_context(|| cannot_write(path))
}

fn cached_listing(folder: &Path) -> Option<Listing> {
    let commit = cache::main_commit(folder)?;
    let snapshot = folder.join("snapshots").join(&commit);
    let paths = cache::files_under(&snapshot).ok().filter(|paths| !paths.is_empty())?;
    let file = |path: &PathBuf| Some(client::File::named(path.strip_prefix(&snapshot).ok()?.to_str()?));
    Some(Listing { files: paths.iter().filter_map(file).collect(), commit })
}
