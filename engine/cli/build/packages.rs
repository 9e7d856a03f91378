//! The crates' dependencies, from their manifests and `Cargo.lock`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use toml::{Table, Value};

pub struct Workspace {
    root: PathBuf,
    manifest: Table,
    /// The lock file's packages.
    locked: Vec<Value>,
}

pub struct Dependency {
    pub name: String,
    /// From the root, for one of our own crates.
    pub folder: Option<String>,
    /// How the manifests ask for it, and the locked versions of it and of all that it needs.
    pub description: String,
}

fn read_table(path: &Path) -> Result<Table> {
    let text = std::fs::read_to_string(path).with_context(|| path.display().to_string())?;
    text.parse().with_context(|| path.display().to_string())
}

fn text<'a>(table: &'a Value, key: &str) -> Option<&'a str> {
    table.get(key)?.as_str()
}

/// A locked package's dependencies, each as `name`, or as `name version` where several versions are locked.
fn references(package: &Value) -> impl Iterator<Item = &str> {
    package.get("dependencies").and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_str)
}

impl Workspace {
    pub fn read(root: &Path) -> Result<Self> {
        let lock = read_table(&root.join("Cargo.lock"))?;
        let locked = lock.get("package").and_then(Value::as_array).context("Cargo.lock has no packages")?.clone();
        Ok(Self { root: root.into(), manifest: read_table(&root.join("Cargo.toml"))?, locked })
    }

    pub fn release_profile(&self) -> String {
        format!("{:?}", self.manifest.get("profile").and_then(|profiles| profiles.get("release")))
    }

    /// Of the crate in `folder`, less those of its tests and its build script.
    pub fn dependencies(&self, folder: &str) -> Result<Vec<Dependency>> {
        let manifest = Value::Table(read_table(&self.root.join(folder).join("Cargo.toml"))?);
        let own_name = manifest.get("package").and_then(|package| text(package, "name")).unwrap_or_default();
        let locked_references: Vec<_> = self.package(own_name).into_iter().flat_map(references).collect();

        let targets = manifest.get("target").and_then(Value::as_table).into_iter().flat_map(Table::values);
        let tables = [&manifest].into_iter().chain(targets).filter_map(|table| table.get("dependencies")?.as_table());
        let dependencies = tables.flatten().map(|(name, entry)| {
            let shared = self.manifest.get("workspace").and_then(|workspace| workspace.get("dependencies")?.get(name));
            let setting = |key| text(entry, key).or_else(|| text(shared?, key));
            let package = setting("package").unwrap_or(name);
            let reference = locked_references.iter().find(|reference| reference.split(' ').next() == Some(package));
            let mut versions = BTreeSet::new();
            self.add_versions(reference.unwrap_or(&package), &mut versions);
            Dependency {
                name: name.clone(),
                folder: shared.and_then(|shared| text(shared, "path")).map(String::from),
                description: format!("{entry:?} {shared:?} {versions:?}"),
            }
        });
        Ok(dependencies.collect())
    }

    fn package(&self, reference: &str) -> Option<&Value> {
        let mut words = reference.split(' ');
        let name = words.next();
        let version = words.next();
        let has_version = |package: &Value| version.is_none() || text(package, "version") == version;
        self.locked.iter().find(|package| text(package, "name") == name && has_version(package))
    }

    fn add_versions<'a>(&'a self, reference: &str, versions: &mut BTreeSet<[Option<&'a str>; 3]>) {
        let Some(package) = self.package(reference) else { return };
        if versions.insert(["name", "version", "checksum"].map(|key| text(package, key))) {
            references(package).for_each(|reference| self.add_versions(reference, versions));
        }
    }
}
