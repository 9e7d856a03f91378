//! The encoder, and what it has made of the latest images. Agents send every screenshot again on every turn.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use pronghorn_model::{Encoder, Image};
use sha2::{Digest, Sha256};

use crate::{Error, Grid, ImageFile, Sizing};

type Id = [u8; 32];

pub struct ImageCache {
    sizing: Sizing,
    /// Held while an image is decoded too, so that the pixels of only one are in memory.
    encoder: Mutex<Box<dyn Encoder>>,
    entries: Mutex<Entries>,
}

#[non_exhaustive]
pub struct Encoded {
    pub image: Arc<Image>,
    /// That decoding and encoding took. None if the image was cached.
    pub time: Option<Duration>,
}

/// The least recently used go first.
#[derive(Default)]
struct Entries {
    /// Each with the number of its last use.
    by_id: HashMap<Id, (Arc<Image>, u64)>,
    by_use: BTreeMap<u64, Id>,
    uses: u64,
    tokens: usize,
    max_tokens: usize,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl ImageCache {
    /// It keeps images of `max_tokens` in all. If that is the context, it holds those of any conversation that fits.
    pub fn new(encoder: Box<dyn Encoder>, sizing: Sizing, max_tokens: usize) -> Self {
        Self { sizing, encoder: encoder.into(), entries: Entries { max_tokens, ..Entries::default() }.into() }
    }

    pub fn grid(&self, file: &ImageFile) -> Grid {
        self.sizing.grid(file.width(), file.height())
    }

    fn id(&self, file: &ImageFile) -> Id {
        let Grid { rows, columns, .. } = self.grid(file);
        let sides = [rows, columns].map(|side| (side as u64).to_le_bytes());
        Sha256::new().chain_update(file.digest()).chain_update(sides.as_flattened()).finalize().into()
    }

    /// Never waits for the encoder. Look up all of a prompt's images before encoding any, or a new one may evict another.
    pub fn get(&self, file: &ImageFile) -> Option<Arc<Image>> {
        let id = self.id(file);
        lock(&self.entries).touch(id)
    }

    /// Waits for the encoder. If the image was encoded meanwhile, that is returned.
    pub fn encode(&self, file: &ImageFile) -> Result<Encoded, Error> {
        let mut encoder = lock(&self.encoder);
        if let Some(image) = self.get(file) {
            return Ok(Encoded { image, time: None });
        }
        let start = Instant::now();
        let embeddings = encoder.encode(&self.sizing.pixels(file)?).map_err(Error::Encoder)?;
        let Grid { rows, columns, .. } = self.grid(file);
        let image = Arc::new(Image::new(self.id(file), rows, columns, embeddings));
        lock(&self.entries).insert(image.clone());
        Ok(Encoded { image, time: Some(start.elapsed()) })
    }
}

impl Entries {
    fn touch(&mut self, id: Id) -> Option<Arc<Image>> {
        let (image, last_use) = self.by_id.get_mut(&id)?;
        self.by_use.remove(last_use);
        self.uses += 1;
        *last_use = self.uses;
        self.by_use.insert(self.uses, id);
        Some(image.clone())
    }

    /// The image must be new.
    fn insert(&mut self, image: Arc<Image>) {
        self.uses += 1;
        self.tokens += image.tokens();
        self.by_use.insert(self.uses, *image.id());
        self.by_id.insert(*image.id(), (image, self.uses));
        while self.tokens > self.max_tokens
            && let Some((_, oldest)) = self.by_use.pop_first()
        {
            self.tokens -= self.by_id.remove(&oldest).map_or(0, |(image, _)| image.tokens());
        }
    }
}
