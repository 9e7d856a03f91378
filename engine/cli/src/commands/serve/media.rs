//! The flags that let requests name images that are not inside them.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;
use pronghorn_image::ImageCache;
use pronghorn_server::{Addresses, ImageOffer};

#[derive(Args)]
#[command(next_help_heading = "Images")]
pub struct MediaFlags {
    /// Let a file:// URL name any image in this folder
    #[arg(long, value_name = "FOLDER")]
    media_path: Option<PathBuf>,
    /// Fetch the http and https URLs of images, from public addresses
    #[arg(long)]
    media_allow_urls: bool,
    /// Fetch them from any address, this machine's and its private networks' too
    #[arg(long)]
    media_allow_private_urls: bool,
}

impl MediaFlags {
    /// What can be said before the model is loaded.
    pub fn check(&self) -> Result<()> {
        if let Some(folder) = &self.media_path {
            ensure!(folder.is_dir(), "--media-path: {} is not a folder", folder.display());
        }
        Ok(())
    }

    pub fn offer(&self, cache: ImageCache) -> Result<ImageOffer> {
        let mut offer = ImageOffer::new(cache);
        if let Some(folder) = &self.media_path {
            offer.allow_files(folder).with_context(|| format!("--media-path: {}", folder.display()))?;
        }
        if self.media_allow_private_urls {
            offer.allow_urls(Addresses::Any);
        } else if self.media_allow_urls {
            offer.allow_urls(Addresses::Public);
        }
        Ok(offer)
    }
}
