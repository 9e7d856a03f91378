//! Takes a prompt's images through the encoder, one at a time and in turn with other requests' images.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use pronghorn_image::{Encoded, ImageCache};
use pronghorn_model::Images;
use tokio::sync::OwnedSemaphorePermit;

use super::{NamedImage, refusal};
use crate::Service;
use crate::error::{ApiError, Result};
use crate::log::RequestLog;
use crate::metrics::Metrics;

pub struct PromptImage {
    /// The index of its first token.
    pub start: usize,
    pub image: NamedImage,
}

#[derive(Clone, Copy, Default)]
pub struct ImageUsage {
    pub cached: usize,
    pub encoded: usize,
    pub time: Duration,
    /// Those of either kind that have fewer pixels than their files.
    shrunk: usize,
}

impl ImageUsage {
    /// `time` is None for an image that was cached.
    pub fn add(&mut self, time: Option<Duration>, is_shrunk: bool) {
        self.cached += usize::from(time.is_none());
        self.encoded += usize::from(time.is_some());
        self.time += time.unwrap_or_default();
        self.shrunk += usize::from(is_shrunk);
    }
}

/// As the log shows it.
impl fmt::Display for ImageUsage {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { cached, encoded, time, shrunk } = self;
        write!(out, "images: {cached} cached, {encoded} encoded in {:.3} s", time.as_secs_f64())?;
        if *shrunk > 0 {
            write!(out, ", {shrunk} scaled down to --image-max-tokens")?;
        }
        Ok(())
    }
}

fn cache(service: &Service) -> Result<&ImageCache> {
    let offer = service.offer.images.as_ref().ok_or_else(|| ApiError::internal("there is no image encoder"))?;
    Ok(&offer.cache)
}

/// Returns the images, and their room in memory, which must be held for as long as they are.
///
/// If the client leaves, this is dropped: the image that is in the encoder is finished and cached, and no other begins.
pub async fn encode(
    service: &Arc<Service>,
    wanted: Vec<PromptImage>,
    log: &RequestLog,
) -> Result<(Images, OwnedSemaphorePermit)> {
    let tokens: usize = wanted.iter().map(|wanted| wanted.image.tokens).sum();
    let room = service.image_room.clone().acquire_many_owned(tokens as u32).await.map_err(ApiError::internal)?;
    let cache = cache(service)?;
    let known: Vec<_> = wanted.iter().map(|wanted| cache.get(&wanted.image.file)).collect();

    let mut images = Images::default();
    for (PromptImage { start, image: named }, known) in wanted.into_iter().zip(known) {
        let is_shrunk = cache.grid(&named.file).is_shrunk;
        let (image, time) = match known {
            Some(image) => (image, None),
            None => {
                let shared = service.clone();
                let encoded = service.lanes.for_images().run(move || encode_one(&shared, &named)).await?;
                (encoded.image, encoded.time)
            }
        };
        if time.is_none() {
            Metrics::lock(&service.metrics).images.add(None, is_shrunk);
        }
        log.add_image(time, is_shrunk);
        images.push(start, image);
    }
    Ok((images, room))
}

/// The work is counted here, since its client may have left by the time that it ends.
fn encode_one(service: &Service, NamedImage { name, file, .. }: &NamedImage) -> Result<Encoded> {
    let cache = cache(service)?;
    let encoded = cache.encode(file).map_err(|error| refusal(name, error))?;
    if encoded.time.is_some() {
        Metrics::lock(&service.metrics).images.add(encoded.time, cache.grid(file).is_shrunk);
    }
    Ok(encoded)
}
