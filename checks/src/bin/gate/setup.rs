//! What a run needs before it starts: the engines, the model, and a description of the machine.

use std::cell::OnceCell;
use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::File;
use std::io::BufReader;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use clap::Args;
use procfs::Current;
use pronghorn_checks::legs::{Program, hex, mix, mmproj_of, settings};
use pronghorn_checks::oracle::Tool;
use pronghorn_checks::probe::Machine;
use pronghorn_checks::quiet::Signal;
use pronghorn_checks::record::{Engine, Host, Weights};
use pronghorn_checks::spec::Artifact;
use sha2::{Digest, Sha256};

/// Ordinary tokens in every built-in shape's vocabulary.
const SYNTHETIC_IDS: std::ops::Range<u64> = 300..100_000;
/// The length of the random text that prompts for synthetic weights are drawn from.
const SYNTHETIC_TEXT_TOKENS: u64 = 1 << 22;
/// The size of the sensitive cut.
const CUT_LAYERS: usize = 4;
const CUT_NGRAM_ROWS: usize = 1_000_000;

#[derive(Args)]
pub struct Setup {
    /// Our binary; for `score`, the changed one
    #[arg(long, value_name = "FILE", default_value = "target/release/pronghorn")]
    pub pronghorn: PathBuf,
    /// The folder of the oracle's binaries, as its build prints it
    #[arg(long, value_name = "FOLDER")]
    pub oracle: PathBuf,
    /// The published file, or all its shards, in place of a synthetic twin
    #[arg(long, value_name = "FILE", num_args = 1.., requires = "text")]
    model: Vec<PathBuf>,
    /// Text to draw the published model's prompts from
    #[arg(long, value_name = "FILE", requires = "model")]
    text: Option<PathBuf>,
    /// Where twins are made, and left for later runs
    #[arg(long, value_name = "FOLDER", default_value = "target/twins")]
    twins: PathBuf,
    /// Run without a signal that this machine lacks; the record says so
    #[arg(long, value_parser = ["cpu", "gpu"])]
    blind: Vec<String>,
    /// Of the published files, which are hashed once.
    #[arg(skip)]
    digests: OnceCell<Vec<String>>,
}

/// Which of an artifact's synthetic twins a run takes.
#[derive(Clone, Copy, PartialEq)]
pub enum Twin<'a> {
    Usual,
    SensitiveCut,
    WithDraftBlock,
    WithTopics(&'a str),
}

/// What the weights are, and the tokens to draw prompts from.
pub struct Material {
    pub weights: Weights,
    pub text: Arc<Vec<u32>>,
}

pub fn output(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot start {}", command.get_program().display()))?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(String::from_utf8(output.stdout)?)
}

fn sha256(path: &Path) -> Result<String> {
    let file = File::open(path).with_context(|| path.display().to_string())?;
    let mut digest = Sha256::new();
    std::io::copy(&mut BufReader::with_capacity(1 << 20, file), &mut digest)?;
    Ok(hex(&digest.finalize()))
}

/// A Pronghorn binary.
pub fn identify(binary: &Path, command: String) -> Result<(Program, Engine)> {
    let mut identity = settings(&output(Command::new(binary).arg("--version"))?);
    let own_hash = |tool: Tool| Some(format!("{}={}", tool.command(), identity.get(tool.command())?));
    let hashes: Option<Vec<_>> = [Tool::Bench, Tool::Logits, Tool::Server].into_iter().map(own_hash).collect();
    let engine = Engine {
        commit: identity.remove("commit").context("the binary does not say what it was built from")?,
        // An older binary has only the one hash.
        engine_hash: hashes.map(|hashes| hashes.join(" ")).or(identity.remove("engine")),
        clean: identity.get("clean").is_some_and(|clean| clean == "true"),
        binary_sha256: sha256(binary)?,
        command: command.clone(),
    };
    Ok((Program { binary: binary.into(), command }, engine))
}

impl Setup {
    pub fn blind(&self) -> BTreeSet<Signal> {
        self.blind.iter().map(|name| if name == "cpu" { Signal::Cpu } else { Signal::Gpu }).collect()
    }

    /// The flags that give another `gate` the same setup, less our binary.
    pub fn flags(&self) -> Vec<&OsStr> {
        let mut flags = vec![("--oracle", self.oracle.as_os_str()), ("--twins", self.twins.as_os_str())];
        flags.extend(self.model.iter().map(|path| ("--model", path.as_os_str())));
        flags.extend(self.text.iter().map(|path| ("--text", path.as_os_str())));
        flags.extend(self.blind.iter().map(|signal| ("--blind", signal.as_ref())));
        flags.into_iter().flat_map(|(flag, value)| [flag.as_ref(), value]).collect()
    }

    pub fn oracle(&self, pin: &str, command: String) -> Result<(Program, Engine)> {
        let binary = self.oracle.join(command.split_whitespace().next().unwrap_or_default());
        let engine = Engine {
            commit: pin.into(),
            engine_hash: None,
            clean: true,
            binary_sha256: sha256(&binary)?,
            command: command.clone(),
        };
        Ok((Program { binary, command }, engine))
    }

    /// The published file, if one is given and the artifact has one.
    fn published(&self, artifact: &Artifact) -> Option<(&PathBuf, &PathBuf)> {
        self.model.first().zip(self.text.as_ref()).filter(|_| artifact.repo.is_some())
    }

    pub fn material(&self, artifact: &Artifact) -> Result<Material> {
        let Some((model, text)) = self.published(artifact) else {
            let id = |index| (SYNTHETIC_IDS.start + mix(index) % (SYNTHETIC_IDS.end - SYNTHETIC_IDS.start)) as u32;
            return Ok(Material {
                weights: Weights::Synthetic { seed: 0 },
                text: Arc::new((0..SYNTHETIC_TEXT_TOKENS).map(id).collect()),
            });
        };
        let file = File::open(text).with_context(|| text.display().to_string())?;
        let ids: Vec<u32> = serde_json::from_str(&output(
            Command::new(&self.pronghorn).args(["tokenize", "-m"]).arg(model).stdin(file),
        )?)?;
        ensure!(!ids.is_empty(), "{} has no text", text.display());
        if self.digests.get().is_none() {
            self.digests.set(self.model.iter().map(|path| sha256(path)).collect::<Result<_>>()?).ok();
        }
        Ok(Material {
            weights: Weights::Published { sha256: self.digests.get().cloned().unwrap_or_default() },
            text: ids.into(),
        })
    }

    pub fn model(&self, artifact: &Artifact, twin: Twin) -> Result<PathBuf> {
        if let Some((published, _)) = self.published(artifact) {
            return Ok(published.clone());
        }
        let mut words =
            vec![artifact.shape.clone().context("this artifact has no synthetic twin; give --model and --text")?];
        let sensitive = twin == Twin::SensitiveCut;
        let (layers, rows) =
            if sensitive { (Some(CUT_LAYERS), Some(CUT_NGRAM_ROWS)) } else { (artifact.layers, artifact.ngram_rows) };
        words.extend(layers.map(|count| format!("--layers={count}")));
        words.extend(rows.map(|count| format!("--ngram-rows={count}")));
        words.extend(sensitive.then(|| "--sensitive".into()));
        words.extend((twin == Twin::WithDraftBlock).then(|| "--draft".into()));
        if let Twin::WithTopics(topics) = twin {
            words.push(format!("--topics={topics}"));
        }
        let path = self.twins.join(words.concat().replace('/', "-") + ".gguf");
        self.synthesise(&words, &path)?;
        Ok(path)
    }

    /// A twin of the encoder, where the engines look for that of `model`.
    pub fn make_mmproj(&self, artifact: &Artifact, model: &Path) -> Result<()> {
        let shape = artifact.shape.clone().filter(|_| artifact.repo.is_none());
        let mut words =
            vec![shape.context("a gate with images needs an artifact that is only a shape")?, "--mmproj".into()];
        words.extend(artifact.layers.map(|count| format!("--layers={count}")));
        self.synthesise(&words, &mmproj_of(model))
    }

    /// Unless it has been made already.
    fn synthesise(&self, words: &[String], path: &Path) -> Result<()> {
        if !path.exists() {
            eprintln!("making {}", path.display());
            std::fs::create_dir_all(&self.twins)?;
            output(Command::new(&self.pronghorn).arg("synth").args(words).arg(path))?;
        }
        Ok(())
    }
}

pub fn host() -> Result<Host> {
    let kernel =
        |name: &str| std::fs::read_to_string(format!("/proc/sys/kernel/{name}")).unwrap_or_default().trim().to_owned();
    Ok(Host {
        cpu: procfs::CpuInfo::current()?.model_name(0).unwrap_or("unknown").into(),
        threads: std::thread::available_parallelism()?.into(),
        memory_bytes: procfs::Meminfo::current()?.mem_total,
        kernel: kernel("osrelease"),
        boot_id: kernel("random/boot_id"),
        gpu: Machine::open().card(),
    })
}
