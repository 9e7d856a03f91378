//! Models as data, the one forward pass over them, and the seam to the backends that compute it.

mod backend;
mod batch;
mod cache;
mod draft;
mod forward;
mod image;
mod layers;
mod load;
mod matrix;
mod sampling;
mod saturation;
mod step;
mod traffic;
mod vision;

pub use backend::{Backend, BackendError, ExpertCounts, KernelTime, Limits, MemoryPlan, PAGE_TOKENS, Size, Snapshot};
pub use batch::{Batch, Choice, Draw, MAX_EDITS, MAX_TOP_LOGPROBS, Output, Sequence};
pub use cache::{CACHE_RUN, CacheType, CacheTypes};
pub use draft::{DraftBlock, Drafts, MAX_DRAFT_DEPTH, Proposal};
pub use forward::{Blocks, forward, forward_layer};
pub use image::{Image, Images, MAX_IMAGES, PlacedImage, Position};
pub use layers::{
    Attention, DeltaNet, Entry, Experts, FeedForward, GatedEntry, Indexer, Layer, Mixer, Mlp, Model, Ngram, OutputGate,
    Rotation, SharedExpert,
};
pub use load::LoadError;
pub use matrix::{Matrix, addresses};
pub use sampling::{LogitEdit, Mask, Sampling, draw};
pub use saturation::Saturations;
pub use step::{Abilities, Input, Piece, Step, Ticket};
pub use vision::{
    BiasedMlp, Encoder, GROUP_SIDE, LayerNorm, Linear, PatchGrid, Pixels, Vision, VisionBlocks, VisionLayer,
    forward_vision,
};
