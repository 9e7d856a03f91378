//! The models in the hub's cache, which other programs share.
//!
//! A repository's folder has `blobs` with the files' contents, `snapshots/COMMIT` with links to them under the files'
//! names, and our conversions in `pronghorn/COMMIT`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{fs, io};

use anyhow::{Context, Result, bail, ensure};

use super::{CONVERTED, Name, choose, hub_home, variable};

const FOLDER_PREFIX: &str = "models--";

/// One GGUF model of a repository.
pub struct Model {
    /// `OWNER/MODEL:QUANT`
    pub name: String,
    stem: String,
    /// Its shards in every snapshot, starting with the one to open.
    files: Vec<PathBuf>,
}

pub struct Repository {
    /// `OWNER/MODEL`
    pub name: String,
    folder: PathBuf,
    pub models: Vec<Model>,
}

fn root() -> Result<PathBuf> {
    let named = ["LLAMA_CACHE", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"].into_iter().find_map(variable);
    named.map_or_else(|| hub_home().map(|home| home.join("hub")), |path| Ok(path.into()))
}

pub fn folder(repository: &str) -> Result<PathBuf> {
    Ok(root()?.join(format!("{FOLDER_PREFIX}{}", repository.replace('/', "--"))))
}

pub fn main_commit(folder: &Path) -> Option<String> {
    Some(fs::read_to_string(folder.join("refs/main")).ok()?.trim().to_owned())
}

/// In order. A folder that does not exist is empty.
fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let paths: io::Result<Vec<_>> = match fs::read_dir(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        entries => entries.and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect()),
    };
    let mut paths = paths.with_context(|| format!("cannot read {}", folder.display()))?;
    paths.sort();
    Ok(paths)
}

/// At any depth. Links are listed and not followed.
pub fn files_under(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for path in entries(folder)? {
        if path.is_dir() && !path.is_symlink() {
            files.extend(files_under(&path)?);
        } else {
            files.push(path);
        }
    }
    Ok(files)
}

/// Where the contents of these files are, each once. A link that leads nowhere has none.
fn contents(files: &[PathBuf]) -> BTreeSet<PathBuf> {
    files.iter().filter_map(|file| file.canonicalize().ok()).collect()
}

pub fn repositories() -> Result<Vec<Repository>> {
    repositories_named(|_| true)
}

fn repositories_named(is_wanted: impl Fn(&str) -> bool) -> Result<Vec<Repository>> {
    let mut repositories = Vec::new();
    for folder in entries(&root()?)? {
        let name = folder.file_name().and_then(|name| name.to_str()?.strip_prefix(FOLDER_PREFIX));
        let Some(name) = name.map(|name| name.replacen("--", "/", 1)) else { continue };
        if folder.is_dir() && is_wanted(&name) {
            repositories.push(Repository::read(name, folder)?);
        }
    }
    Ok(repositories)
}

/// The hub ignores the case of a name, but its cache does not, so the same spelling comes first.
fn find_repository(name: &str) -> Result<Option<Repository>> {
    let found = repositories_named(|other| other.eq_ignore_ascii_case(name))?;
    Ok(found.into_iter().min_by_key(|repository| repository.name != name))
}

/// The file for `-m`: a path that exists, or else the downloaded model of that name.
pub fn resolve(path: &Path) -> Result<PathBuf> {
    let could_be_name = !path.exists() && path.extension().is_none_or(|ending| ending != "gguf");
    let name = path.to_str().filter(|_| could_be_name).and_then(|text| Name::parse(text).ok());
    let Some(name) = name else { return Ok(path.into()) };
    let Some(repository) = find_repository(name.repository)? else {
        bail!("{} is neither a file nor a model that `pronghorn list` shows; -hf downloads one", path.display());
    };
    Ok(repository.model(name.tag)?.files[0].clone())
}

/// The full name of the model that `file` is part of, in the repository that `asked` names.
pub fn name_of(asked: &str, file: &Path) -> Result<Option<String>> {
    let repository = find_repository(Name::parse(asked)?.repository)?;
    let mut models = repository.into_iter().flat_map(|repository| repository.models);
    Ok(models.find(|model| model.files.iter().any(|shard| shard == file)).map(|model| model.name))
}

/// What [`remove`] did.
pub struct Removal {
    pub name: String,
    pub freed_bytes: u64,
    /// The repository, if it has files left but no model that `list` would show.
    pub leftovers: Option<Repository>,
}

/// Deletes one model or, if the name has no tag, all of a repository.
pub fn remove(name: &str) -> Result<Removal> {
    let Name { repository, tag } = Name::parse(name)?;
    let repository = find_repository(repository)?;
    let repository = repository.with_context(|| format!("{name} has not been downloaded; see `pronghorn list`"))?;
    let bytes_before = repository.bytes()?;
    let mut removed = repository.name.clone();
    if tag.is_some() {
        let model = repository.model(tag)?;
        repository.remove_files(&model.files)?;
        removed = model.name.clone();
    }
    if tag.is_none() || repository.is_empty()? {
        fs::remove_dir_all(&repository.folder).with_context(|| cannot_delete(&repository.folder))?;
        return Ok(Removal { name: removed, freed_bytes: bytes_before, leftovers: None });
    }
    let freed_bytes = bytes_before.saturating_sub(repository.bytes()?);
    let was_last_model = repository.models.len() == 1;
    Ok(Removal { name: removed, freed_bytes, leftovers: was_last_model.then_some(repository) })
}

fn cannot_delete(path: &Path) -> String {
    format!("cannot delete {}", path.display())
}

impl Repository {
    fn read(name: String, folder: PathBuf) -> Result<Self> {
        let mut snapshots = [entries(&folder.join("snapshots"))?, entries(&folder.join(CONVERTED))?].concat();
        let main = main_commit(&folder).unwrap_or_default();
        snapshots.retain(|snapshot| snapshot.is_dir());
        snapshots.sort_by_key(|snapshot| !snapshot.ends_with(&main));

        let mut by_stem = BTreeMap::<String, Vec<PathBuf>>::new();
        for snapshot in &snapshots {
            for file in files_under(snapshot)?.into_iter().filter(|file| file.exists()) {
                let stem = file.strip_prefix(snapshot)?.to_str().and_then(choose::stem);
                if let Some(stem) = stem.filter(|stem| choose::is_model(stem)) {
                    by_stem.entry(stem.to_owned()).or_default().push(file);
                }
            }
        }
        let stems: Vec<String> = by_stem.keys().cloned().collect();
        let model = |(stem, files): (String, _)| Model { name: format!("{name}:{}", tag(&stem, &stems)), stem, files };
        let models = by_stem.into_iter().map(model).collect();
        Ok(Self { name, folder, models })
    }

    /// With no tag, the only one.
    fn model(&self, tag: Option<&str>) -> Result<&Model> {
        let name = tag.map_or(self.name.clone(), |tag| format!("{}:{tag}", self.name));
        ensure!(!self.models.is_empty(), "{name} has not been downloaded whole; `pronghorn pull {name}` does that");
        if let Some(listed) = self.models.iter().find(|model| model.name == name) {
            return Ok(listed);
        }
        let fits = |model: &&Model| {
            tag.is_none_or(|tag| choose::has_tag(&model.stem, tag) || choose::has_inner_tag(&model.stem, tag))
        };
        let names: Vec<_> = self.models.iter().map(|model| model.name.escape_debug().to_string()).collect();
        match self.models.iter().filter(fits).collect::<Vec<_>>()[..] {
            [only] => Ok(only),
            [] => bail!("{name} has not been downloaded, but these have: {}", names.join(", ")),
            _ => bail!("{name} is more than one model; name one of these: {}", names.join(", ")),
        }
    }

    /// All that the folder takes on disk.
    pub fn bytes(&self) -> Result<u64> {
        let sizes = files_under(&self.folder)?.into_iter().filter_map(|file| file.symlink_metadata().ok());
        Ok(sizes.filter(fs::Metadata::is_file).map(|metadata| metadata.len()).sum())
    }

    /// The bytes of downloads that stopped part of the way.
    pub fn unfinished_bytes(&self) -> Result<u64> {
        let blobs = entries(&self.folder.join("blobs"))?;
        let partial = blobs.iter().filter(|blob| blob.extension().is_some_and(|ending| ending == "partial"));
        Ok(partial.filter_map(|blob| blob.metadata().ok()).map(|metadata| metadata.len()).sum())
    }

    fn is_empty(&self) -> Result<bool> {
        let references = self.folder.join("refs");
        Ok(files_under(&self.folder)?.iter().all(|file| file.starts_with(&references)))
    }

    /// A blob goes with the last link to it. Nothing outside the repository's folder is deleted.
    fn remove_files(&self, files: &[PathBuf]) -> Result<()> {
        let released = contents(files);
        for file in files {
            fs::remove_file(file).with_context(|| cannot_delete(file))?;
        }
        let still_linked = contents(&files_under(&self.folder.join("snapshots"))?);
        let blobs = self.folder.canonicalize()?.join("blobs");
        for blob in released.difference(&still_linked).filter(|path| path.starts_with(&blobs)) {
            fs::remove_file(blob).with_context(|| cannot_delete(blob))?;
        }
        Ok(())
    }
}

impl Model {
    fn metadata(&self) -> impl Iterator<Item = fs::Metadata> {
        contents(&self.files).into_iter().filter_map(|file| file.metadata().ok())
    }

    pub fn bytes(&self) -> u64 {
        self.metadata().map(|metadata| metadata.len()).sum()
    }

    pub fn modified(&self) -> Option<SystemTime> {
        self.metadata().filter_map(|metadata| metadata.modified().ok()).max()
    }
}

/// The shortest end of `stem` that none of the other `stems` has, such as `Q4_K_M` or `UD-Q4_K_M`.
fn tag(stem: &str, stems: &[String]) -> String {
    // Our conversions are named by their tag alone.
    if matches!(stem, "q8_0" | "f16") {
        return stem.to_uppercase();
    }
    let mut ends = stem.rmatch_indices(['-', '.', '/']).map(|(at, _)| &stem[at + 1..]).filter(|end| !end.is_empty());
    let is_its_own = |end: &&str| stems.iter().all(|other| other == stem || !choose::has_tag(other, end));
    ends.find(is_its_own).unwrap_or(stem).to_owned()
}
