//! The vision encoder on the card. It has a thread, a stream and memory of its own, so a backend's steps go on beside it.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::JoinHandle;

use pronghorn_model::{BackendError, Encoder, MemoryPlan, Pixels, Saturations, Vision};

use crate::descriptor::structs::PatchGrid;
use crate::driver::{Gpu, HostMemory, Stream};
use crate::kernels::Kernels;
use crate::launch::Region;
use crate::memory::{HostRegions, Memory};
use crate::program::{Blueprint, PIXELS_OFFSET};
use crate::{Card, Error, Result, scratch};

/// As in kernels/input.cuh.
const F16_HEADROOM: f32 = 16.0;

type Job = (PatchGrid, Vec<u8>);

pub struct CudaEncoder {
    vision: Arc<Vision>,
    max_tokens: usize,
    /// The thread ends when this is dropped.
    jobs: Sender<Job>,
    results: Receiver<Result<Vec<f32>>>,
    _thread: Joined,
}

/// Waits for the card's memory to be freed.
struct Joined(Option<JoinHandle<()>>);

impl Drop for Joined {
    fn drop(&mut self) {
        self.0.take().map(JoinHandle::join);
    }
}

impl CudaEncoder {
    /// The memory on the card for images of up to this many tokens.
    pub fn plan(card: &Card, vision: &Vision, max_tokens: usize) -> Result<MemoryPlan> {
        let sizes = Blueprint::of_encoder(vision, max_tokens, card)?.layout.sizes;
        let weights = sizes[&Region::Weights];
        Ok(MemoryPlan { weights, scratch: sizes.values().sum::<usize>() - weights, ..MemoryPlan::default() })
    }

    /// `card` is as a [`Gpu`] gave it.
    pub fn new(card: &Card, vision: Arc<Vision>, max_tokens: usize) -> Result<Self> {
        let ((jobs, inbox), (outbox, results)) = (channel::<Job>(), channel());
        let (card, own_vision) = (card.clone(), vision.clone());
        let work = move || match Worker::new(card, own_vision, max_tokens) {
            Ok(mut worker) => {
                outbox.send(Ok(Vec::new())).ok();
                for (grid, rgb) in inbox {
                    outbox.send(worker.encode(grid, &rgb)).ok();
                }
            }
            Err(error) => drop(outbox.send(Err(error))),
        };
        let thread = std::thread::Builder::new().name("encoder".into()).spawn(work);
        let thread = thread.map_err(|error| Error::EncoderThread(error.to_string()))?;
        let encoder = Self { vision, max_tokens, jobs, results, _thread: Joined(Some(thread)) };
        // The first result only says that the encoder is ready.
        encoder.next_result().map(|_| encoder)
    }

    fn next_result(&self) -> Result<Vec<f32>> {
        self.results.recv().map_err(|_| Error::EncoderThread("it has ended".into()))?
    }
}

impl Encoder for CudaEncoder {
    fn encode(&mut self, pixels: &Pixels) -> std::result::Result<Vec<f32>, BackendError> {
        let grid = self.vision.grid(pixels)?;
        if grid.tokens() > self.max_tokens {
            let problem = format!("an image has {} tokens, but there is room for {}", grid.tokens(), self.max_tokens);
            return Err(BackendError::Invalid(problem));
        }
        let grid = PatchGrid {
            patches: grid.patches() as i32,
            tokens: grid.tokens() as i32,
            rows: grid.rows as i32,
            columns: grid.columns as i32,
        };
        self.jobs.send((grid, pixels.rgb.clone())).ok();
        Ok(self.next_result()?)
    }
}

/// What stays on the encoder's thread.
struct Worker {
    vision: Arc<Vision>,
    blueprint: Blueprint,
    outbox: HostMemory,
    saturations: Saturations,
    memory: Memory,
    kernels: Kernels,
    gpu: Gpu,
}

impl Worker {
    fn new(card: Card, vision: Arc<Vision>, max_tokens: usize) -> Result<Self> {
        let mut gpu = Gpu::open_for_background()?;
        gpu.card = card;
        let blueprint = Blueprint::of_encoder(&vision, max_tokens, &gpu.card)?;
        let kernels = Kernels::load(&gpu, blueprint.variants())?;
        let memory = Memory::load(&gpu, &kernels, None, &blueprint.layout, HostRegions::default())?;
        let outbox = gpu.pin(blueprint.layout.sizes[&Region::Step])?;
        Ok(Self { vision, blueprint, outbox, saturations: Saturations::default(), memory, kernels, gpu })
    }

    fn encode(&mut self, grid: PatchGrid, rgb: &[u8]) -> Result<Vec<f32>> {
        let address = |region| self.memory.address(region);
        self.outbox.bytes()[..size_of::<PatchGrid>()].copy_from_slice(bytemuck::bytes_of(&grid));
        self.outbox.bytes()[PIXELS_OFFSET..][..rgb.len()].copy_from_slice(rgb);
        self.gpu.send(address(Region::Step), &self.outbox, PIXELS_OFFSET + rgb.len())?;
        self.gpu.clear(address(scratch::SATURATIONS.region()), size_of::<u32>())?;
        for launch in &self.blueprint.programs[0].launches {
            self.kernels.launch(&self.gpu, Stream::Main, launch, &address)?;
        }
        self.gpu.finish()?;
        self.saturations.add(self.gpu.read::<u32>(address(scratch::SATURATIONS.region()), 1)?[0].into());
        let bias = &self.vision.merger.down.bias;
        let mut tokens = self.gpu.read(address(scratch::PROJECTIONS.region()), grid.tokens as usize * bias.len())?;
        for token in tokens.chunks_mut(bias.len()) {
            token.iter_mut().zip(bias).for_each(|(value, bias)| *value = F16_HEADROOM * *value + bias);
        }
        Ok(tokens)
    }
}
