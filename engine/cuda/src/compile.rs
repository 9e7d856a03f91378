//! From kernel variants to cubins: in parallel, and cached on disk.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::{env, fs};

use rayon::prelude::*;
use sha2::{Digest, Sha256};

use crate::descriptor::structs::generated_header;
use crate::launch::Variant;
use crate::nvrtc::Nvrtc;
use crate::{Card, Error, Result};

macro_rules! files {
    ($($name:literal),* $(,)?) => { [$(($name, include_str!(concat!("../kernels/", $name)))),*] };
}

pub const FILES: &[(&str, &str)] = &files![
    "accept_drafts.cu",
    "accumulate.cuh",
    "add_norm.cu",
    "add_norm.cuh",
    "attention.cu",
    "attention_output.cuh",
    "attention_tile.cuh",
    "cache.cuh",
    "cache_experts.cu",
    "common.cuh",
    "copy_weights.cu",
    "delta.cuh",
    "delta_chunk.cuh",
    "delta_decode.cu",
    "delta_gate.cu",
    "delta_prepare.cu",
    "delta_scan.cu",
    "draft_input.cu",
    "embed.cu",
    "embedding.cuh",
    "epilogue.cuh",
    "expert_cache.cuh",
    "expert_group.cuh",
    "formats/bits.cuh",
    "formats/codebooks.cuh",
    "formats/floats.cuh",
    "formats/k_quants.cuh",
    "formats/levels.cuh",
    "formats/simple.cuh",
    "formats/ternary.cuh",
    "formats/wide_tables.cuh",
    "fused_rope.cuh",
    "gemm.cu",
    "gemm_jobs.cuh",
    "gemm_loader.cuh",
    "grouped_jobs.cuh",
    "grouped_loader.cuh",
    "grouped_matmul.cu",
    "head_rows.cuh",
    "held_input.cuh",
    "hopper.cuh",
    "images.cuh",
    "input.cuh",
    "key_stages.cuh",
    "low_rank.cu",
    "low_rank.cuh",
    "matmul.cu",
    "matvec.cu",
    "merge_splits.cu",
    "ngram_convolve.cu",
    "ngram_gate.cu",
    "ngram_gather.cu",
    "norm_row.cuh",
    "online_softmax.cuh",
    "pack.cu",
    "portable_gemm.cu",
    "prefetch.cuh",
    "projections.cuh",
    "prompt_attention.cu",
    "ptx.cuh",
    "quantised_cache.cuh",
    "quantised_rows.cuh",
    "radix.cuh",
    "rope.cuh",
    "rope_cache.cu",
    "route.cu",
    "route.cuh",
    "sample.cu",
    "segments.cuh",
    "select_blocks.cu",
    "step.cuh",
    "step_groups.cuh",
    "stored_sums.cuh",
    "tile.cuh",
    "tile_pair.cuh",
    "top_experts.cuh",
    "vision.cuh",
    "vision_attention.cu",
    "vision_gelu.cu",
    "vision_norm.cu",
    "vision_patches.cu",
    "vision_rope.cu",
];
static DESCRIPTOR_HEADER: LazyLock<String> = LazyLock::new(generated_header);
/// A cached cubin ends with the digest of its key and its bytes, so that a damaged one is never given to the driver.
const SEAL_BYTES: usize = 32;

pub struct Compiler {
    nvrtc: Nvrtc,
    options: Vec<String>,
    pub cache: Option<PathBuf>,
}

impl Compiler {
    pub fn new(card: &Card, driver_major: i32) -> Result<Self> {
        let options = vec![
            format!("--gpu-architecture=sm_{}{}", card.capability, if card.capability == 90 { "a" } else { "" }),
            "--std=c++20".into(),
            "--device-as-default-execution-space".into(),
            format!("-DHOPPER={}", u8::from(card.hopper)),
        ];
        let caches = env::var_os("XDG_CACHE_HOME").filter(|path| !path.is_empty()).map(PathBuf::from);
        let cache =
            caches.or_else(|| Some(env::home_dir()?.join(".cache"))).map(|caches| caches.join("pronghorn/kernels"));
        Ok(Self { nvrtc: Nvrtc::find(driver_major, card.capability)?, options, cache })
    }

    pub fn cubins(&self, variants: &[&Variant]) -> Result<Vec<Vec<u8>>> {
        let (announce, complain) = (std::sync::Once::new(), std::sync::Once::new());
        let cubins = variants.par_iter().with_max_len(1).map(|variant| {
            let (source, mut headers) = (variant.source(), vec![("descriptor.cuh", DESCRIPTOR_HEADER.as_str())]);
            add_included(&source, &mut headers);
            let key = Sha256::digest(format!("{:?} {:?} {source} {headers:?}", self.nvrtc.version, self.options));
            let name: String = key[..16].iter().map(|byte| format!("{byte:02x}")).collect();
            let path = self.cache.as_ref().map(|cache| cache.join(format!("{}-{name}.cubin", variant.kernel)));
            let seal = |cubin: &[u8]| Sha256::new().chain_update(key).chain_update(cubin).finalize();
            if let Some(mut cubin) = path.as_ref().and_then(|path| fs::read(path).ok())
                && cubin.split_off(cubin.len().saturating_sub(SEAL_BYTES))[..] == seal(&cubin)[..]
            {
                return Ok(cubin);
            }
            announce.call_once(|| tracing::info!("compiling kernels for this model; they are kept for the next start"));
            let cubin = self.nvrtc.compile(&source, &headers, &self.options);
            let cubin = cubin.map_err(|log| Error::Compile { kernel: variant.kernel, log })?;
            if let Some(Err(error)) = path.map(|path| store(&path, &[&cubin, &seal(&cubin)[..]].concat())) {
                complain.call_once(|| tracing::warn!("cannot keep compiled kernels: {error}; set XDG_CACHE_HOME"));
            }
            Ok(cubin)
        });
        cubins.collect()
    }
}

fn add_included(text: &str, headers: &mut Vec<(&str, &str)>) {
    for name in text.lines().filter_map(|line| line.strip_prefix("#include \"")?.strip_suffix('"')) {
        if let Some(file) = FILES.iter().find(|file| file.0 == name).filter(|file| !headers.contains(file)) {
            headers.push(*file);
            add_included(file.1, headers);
        }
    }
}

fn store(path: &Path, bytes: &[u8]) -> std::io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(bytes)?;
    file.persist(path).map(drop).map_err(Into::into)
}
