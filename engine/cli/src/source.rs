//! llama.cpp's flags that say more about where a model comes from, or change its metadata.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use pronghorn_gguf::{Gguf, Value};

use crate::flags::ModelFlags;
use crate::hub;
use crate::rope::RopeFlags;

#[derive(Args)]
pub struct SourceFlags {
    /// One GGUF file of the -hf repository, whatever its quantisation
    #[arg(long, value_name = "FILE", requires = "hf_repo")]
    hf_file: Option<String>,
    /// For a private or gated repository [HF_TOKEN]
    #[arg(long, value_name = "TOKEN")]
    hf_token: Option<String>,
    /// Use only what has been downloaded
    #[arg(long)]
    offline: bool,
    /// Metadata in place of the file's, where TYPE is int, float, bool or str
    #[arg(long, value_name = "KEY=TYPE:VALUE", value_delimiter = ',', value_parser = parse_override)]
    override_kv: Vec<(String, Value)>,
    #[command(flatten)]
    rope: RopeFlags,
}

fn parse_override(text: &str) -> Result<(String, Value)> {
    let (key, typed) = text.split_once('=').context("expected KEY=TYPE:VALUE")?;
    let value = match typed.split_once(':') {
        Some(("int", value)) => Value::I64(value.parse()?),
        Some(("float", value)) => Value::F64(value.parse()?),
        Some(("bool", value)) => Value::Bool(value.parse()?),
        Some(("str", value)) => value.into(),
        _ => bail!("the type must be int, float, bool or str"),
    };
    Ok((key.into(), value))
}

impl SourceFlags {
    pub fn wishes(&self) -> hub::Wishes<'_> {
        hub::Wishes { file: self.hf_file.as_deref(), token: self.hf_token.as_deref(), offline: self.offline }
    }

    pub fn open(&self, model: &ModelFlags) -> Result<Gguf> {
        let mut file = match (&model.model, &model.hf_repo) {
            (None, Some(repository)) => Gguf::open_any_format(hub::fetch_with(repository, self.wishes())?)?,
            _ => model.open()?,
        };
        let metadata = file.metadata_mut();
        for (key, value) in &self.override_kv {
            if metadata.insert(key, value.clone()).is_none() {
                tracing::warn!("--override-kv adds {key}, which the file does not have");
            }
        }
        self.rope.apply(metadata)?;
        Ok(file)
    }
}

/// A file that a flag names, in UTF-8 or, with its byte order mark, in UTF-16.
pub fn read_text(path: &Path) -> Result<String> {
    let read = || {
        let mut decoder = encoding_rs_io::DecodeReaderBytesBuilder::new();
        let text = std::io::read_to_string(decoder.utf8_passthru(true).strip_bom(true).build(File::open(path)?))?;
        ensure!(!text.contains('\0'), "it is not UTF-8 text");
        Ok(text)
    };
    read().with_context(|| path.display().to_string())
}

/// For a file that a flag names to be written in place. Writing to a model would destroy it, and crash whoever has it mapped.
pub fn require_no_model(path: &Path) -> Result<()> {
    let mut magic = [0; 4];
    // Reading a pipe or a terminal would wait for input.
    let has_start = path.is_file() && File::open(path).and_then(|mut file| file.read_exact(&mut magic)).is_ok();
    ensure!(!has_start || magic != *b"GGUF", "{} is a GGUF file; name another file to write to", path.display());
    Ok(())
}
