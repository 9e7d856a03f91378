//! The flags that load an image encoder, and that say how large its images are.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use clap::Args;
use pronghorn_gguf::Gguf;
use pronghorn_image::{ImageCache, Sizing};
use pronghorn_model::Vision;
use pronghorn_placement::Placement;

use crate::device::{DeviceFlags, DeviceKind, Workload};
use crate::flags::Loaded;
use crate::hub::{self, Wishes};

/// These two are llama.cpp's, for a file that does not say.
const DEFAULT_MIN_TOKENS: usize = 8;
const DEFAULT_MAX_TOKENS: usize = 4096;
/// The largest file, of 64 megapixels, has this many.
const MOST_TOKENS: i64 = 1 << 16;

#[derive(Args)]
#[command(next_help_heading = "Images")]
pub struct ImageFlags {
    /// The file of the model's image encoder, also spelt -mm [with -hf, the repository's]
    #[arg(long, alias = "mm", value_name = "FILE", env = "LLAMA_ARG_MMPROJ")]
    mmproj: Option<PathBuf>,
    /// Load no encoder, and take only text
    #[arg(long)]
    no_mmproj: bool,
    /// Encode images on the CPU, which leaves the card's memory to the model
    #[arg(long)]
    no_mmproj_offload: bool,
    /// cpu or none is --no-mmproj-offload; otherwise the encoder is on the model's device
    #[arg(long, value_enum, value_name = "DEVICE", hide_possible_values = true)]
    mmproj_device: Option<DeviceKind>,
    /// A smaller image is enlarged to this many tokens [the file's, or else 8]
    #[arg(long, value_name = "N", allow_negative_numbers = true, value_parser = clap::value_parser!(i64).range(-1..=MOST_TOKENS))]
    image_min_tokens: Option<i64>,
    /// A larger image is scaled down to this many [the file's, or else 4096]
    #[arg(long, value_name = "N", allow_negative_numbers = true, value_parser = clap::value_parser!(i64).range(-1..=MOST_TOKENS))]
    image_max_tokens: Option<i64>,
}

/// What the flags come to for a model.
pub struct ImagePlan {
    encoder: Option<(Arc<Vision>, Sizing)>,
    is_on_cpu: bool,
}

/// `repository` is where the model came from, if from the hub.
pub fn search_hub(repository: Option<&str>, wishes: Wishes) -> Result<Option<Gguf>> {
    let path = repository.map(|name| hub::fetch_mmproj(name, wishes)).transpose()?.flatten();
    Ok(path.map(Gguf::open_any_format).transpose()?)
}

fn load(file: &Gguf, loaded: &Loaded) -> Result<Vision> {
    let vision = Vision::load(file)?;
    vision.check_for(&loaded.file, &loaded.model)?;
    let has_tokens = loaded.tokenizer()?.has_image_tokens();
    ensure!(has_tokens, "the mmproj is for another model: this one's vocabulary has no tokens for images");
    Ok(vision)
}

impl ImageFlags {
    /// `search` finds the mmproj that is published with the model.
    pub fn plan(&self, loaded: &Loaded, search: impl FnOnce() -> Result<Option<Gguf>>) -> Result<ImagePlan> {
        let sized = |vision: Vision| self.sizing(&vision).map(|sizing| (Arc::new(vision), sizing));
        let encoder = self.vision(loaded, search)?.map(sized).transpose()?;
        Ok(ImagePlan { encoder, is_on_cpu: self.no_mmproj_offload || self.mmproj_device == Some(DeviceKind::Cpu) })
    }

    fn vision(&self, loaded: &Loaded, search: impl FnOnce() -> Result<Option<Gguf>>) -> Result<Option<Vision>> {
        if self.no_mmproj {
            self.mmproj.iter().for_each(|path| tracing::info!("{} is unused, because of --no-mmproj", path.display()));
            return Ok(None);
        }
        if let Some(path) = &self.mmproj {
            return load(&Gguf::open_any_format(path)?, loaded).with_context(|| path.display().to_string()).map(Some);
        }
        // Only the hybrids take images.
        if !loaded.model.is_recurrent() {
            return Ok(None);
        }
        let Some(file) = search().context("cannot get the model's mmproj (--no-mmproj does without)")? else {
            return Ok(None);
        };
        // Nobody asked for this file, so the model starts without it.
        let warn = |error: &anyhow::Error| tracing::warn!("taking only text: {}: {error:#}", file.path().display());
        Ok(load(&file, loaded).inspect_err(warn).ok())
    }

    fn sizing(&self, vision: &Vision) -> Result<Sizing> {
        let token_pixels = vision.token_side().pow(2);
        // As in llama.cpp, 0 and -1 leave it to the file.
        let pixels = |flag: Option<i64>| flag.filter(|&tokens| tokens > 0).map(|tokens| tokens as usize * token_pixels);
        let (asked_min, asked_max) = (pixels(self.image_min_tokens), pixels(self.image_max_tokens));
        let min = asked_min.or(vision.min_pixels).unwrap_or(DEFAULT_MIN_TOKENS * token_pixels);
        let max = asked_max.or(vision.max_pixels).unwrap_or(DEFAULT_MAX_TOKENS * token_pixels);
        ensure!(
            asked_min.is_none() || min <= max,
            "--image-min-tokens is over the maximum of {}; raise --image-max-tokens",
            max / token_pixels
        );
        Ok(Sizing::new(vision.token_side(), min, max.min(MOST_TOKENS as usize * token_pixels)))
    }
}

impl ImagePlan {
    pub fn has_encoder(&self) -> bool {
        self.encoder.is_some()
    }

    pub fn make_room(&self, workload: &mut Workload, device: &mut DeviceFlags) {
        if let Some((vision, sizing)) = &self.encoder {
            workload.vision = Some(vision.clone());
            workload.image_tokens = sizing.max_tokens();
            device.encoder_on_cpu = self.is_on_cpu;
        }
    }

    /// Call it before the placement is started.
    pub fn start(self, placement: &Placement) -> Result<Option<ImageCache>> {
        let Some((encoder, (_, sizing))) = placement.start_encoder()?.zip(self.encoder) else { return Ok(None) };
        tracing::info!("images: {} to {} tokens each", sizing.min_tokens(), sizing.max_tokens());
        Ok(Some(ImageCache::new(encoder, sizing, placement.limits.context)))
    }
}
