//! The buffers that kernels of one step pass to each other. Each is as large as its largest use.

use std::marker::PhantomData;

use crate::launch::Region;

/// An f16, which the host never reads.
pub type Half = u16;

/// A scratch buffer of `T`s.
pub struct Buffer<T>(pub Scratch, PhantomData<T>);

impl<T> Clone for Buffer<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Buffer<T> {}

impl<T> Buffer<T> {
    pub fn region(self) -> Region {
        Region::Scratch(self.0)
    }
}

impl Buffer<f32> {
    /// The same memory, for a use that stores f16.
    pub fn of_halves(self) -> Buffer<Half> {
        Buffer(self.0, PhantomData)
    }
}

macro_rules! buffers {
    ($($(#[$meta:meta])* $name:ident: $element:ty,)*) => {
        #[allow(non_camel_case_types, clippy::upper_case_acronyms)] // Each has the name of its constant.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub enum Scratch {
            $($name,)*
        }

        $($(#[$meta])* pub const $name: Buffer<$element> = Buffer(Scratch::$name, PhantomData);)*
    };
}

buffers! {
    /// `[token][stream][width]`
    RESIDUAL: f32,
    /// The draft block's, which is filled before the head has read the trunk's.
    DRAFT_RESIDUAL: f32,
    /// In a step of few tokens: see kernels/add_norm.cuh.
    RESIDUAL_COPY: f32,
    /// `[token][width]`: the embeddings of those tokens that belong to images.
    IMAGE_ROWS: f32,
    /// `[token][stream]`: how much of a block's result each residual stream takes.
    SHARES: f32,
    /// `[token][part][width]`, divided by `F16_HEADROOM`: a block's result, until it is added to the residual.
    RESULTS: Half,
    /// `[token][part]`
    EXPERT_WEIGHTS: f32,
    /// `[token][part][stride]`: the results of matmuls that kernels other than matmuls read.
    PROJECTIONS: f32,

    /// The normalised residual, and later what attention or DeltaNet gives its output matrix. This and the next four are
    /// inputs of matmuls: see kernels/input.cuh.
    NORMED: Half,
    /// The middle of the gated residual.
    LOW_RANK: Half,
    /// The gated residual's mix of the streams, or the gathered n-gram rows.
    MIXED: Half,
    /// The vision encoder's patches, and what its attention gives its output matrix.
    ATTENDED: Half,
    /// Between a feed-forward's up and down matrices. Attention keeps its rotated queries here, as
    /// `[token][head][head size]`.
    HIDDEN: Half,
    /// The same between the matrices of kernels/grouped_matmul.cu. It is cleared before the mixer has ended.
    AWAITED_HIDDEN: Half,

    INDEX_QUERIES: Half,
    /// `[token][candidate block]`
    INDEX_SCORES: u32,
    /// `[token][budget + 1]`: the cache rows at which the selected blocks start, and then the tail.
    SELECTED: u32,
    /// `Partial`s: see kernels/attention_output.cuh.
    PARTIALS: f32,

    /// Each an expert and its first member: see kernels/route.cu.
    GROUPS: [i32; 2],
    /// `[expert][member stride]`: output rows.
    MEMBERS: u32,
    /// Zero at the start of every step.
    COUNTERS: i32,

    /// `[expert]`: each a `Location`, as in kernels/expert_cache.cuh.
    EXPERT_LOCATIONS: [u64; 2],
    /// `[rank]`: the missed experts of a step of one token that the cache does not admit.
    PASSING_EXPERTS: u8,
    /// Each a `Transfer` of an expert, as there.
    COPIES: [u64; 2],
    COPY_COUNT: i32,
    /// The hits, the misses and the bytes fetched, since the start.
    EXPERT_COUNTS: [u64; 3],
    /// The matrices of one matmul, where they are kept on the host and a step would read them several times.
    STAGED_WEIGHTS: u8,

    /// `[output][vocabulary, padded to 32]`
    LOGITS: f32,
    /// `[proposal][vocabulary, padded to 32]`
    DRAFT_LOGITS: f32,
    /// `[output][edit]`
    UNEDITED_LOGITS: f32,
    /// `[output]`, and then the draft block's `[pass][proposal]`. The next step may take its tokens from here.
    SAMPLED_TOKENS: u32,
    /// When each launch of the step began, in nanoseconds, and then when the last ended.
    STAMPS: u64,
    /// One count, since the start.
    SATURATIONS: u32,
}
