//! The structs that the host and the kernels share. Their C++ is generated from these definitions.

use std::marker::PhantomData;

use bytemuck::{Pod, Zeroable};
use pronghorn_model::{MAX_TOP_LOGPROBS, PAGE_TOKENS};

/// In place of an index or a count that is absent.
pub const NONE: i32 = -1;

/// A type that the kernels have too.
trait DeviceType {
    fn name() -> String;

    fn declaration(field: &str) -> String {
        format!("{} {field}", Self::name())
    }
}

macro_rules! device_scalars {
    ($($rust:ty => $cpp:literal),*) => {$(
        impl DeviceType for $rust {
            fn name() -> String {
                $cpp.into()
            }
        }
    )*};
}

device_scalars!(i32 => "int", u32 => "u32", f32 => "float");

impl<T: DeviceType, const N: usize> DeviceType for [T; N] {
    fn name() -> String {
        T::name()
    }

    fn declaration(field: &str) -> String {
        format!("{}[{N}]", T::declaration(field))
    }
}

/// As in kernels/step.cuh: where the items start, in words from the start of the descriptor, and their number.
#[repr(transparent)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct List<T>([i32; 2], PhantomData<T>);

impl<T> List<T> {
    /// Where the number of items lies, in bytes.
    pub const COUNT_OFFSET: usize = size_of::<i32>();

    pub fn new(start: usize, count: usize) -> Self {
        Self([start as i32, count as i32], PhantomData)
    }

    /// The same items, for a header that lies `origin` words into the descriptor.
    pub fn seen_from(self, origin: i32) -> Self {
        Self([self.0[0] - origin, self.0[1]], PhantomData)
    }

    pub fn start(&self) -> i32 {
        self.0[0]
    }
}

impl<T: DeviceType> DeviceType for List<T> {
    fn name() -> String {
        format!("List<{}>", T::name())
    }
}

macro_rules! device_structs {
    ($($(#[$meta:meta])* struct $name:ident { $($(#[$field_meta:meta])* $field:ident: $type:ty,)* })*) => {
        $(
            $(#[$meta])*
            #[repr(C)]
            #[derive(Clone, Copy, Pod, Zeroable)]
            pub struct $name {
                $($(#[$field_meta])* pub $field: $type,)*
            }

            impl DeviceType for $name {
                fn name() -> String {
                    stringify!($name).into()
                }
            }
        )*

        /// The text of descriptor.cuh.
        pub fn generated_header() -> String {
            let mut text = format!("#pragma once\nconstexpr int PAGE_TOKENS = {PAGE_TOKENS};\n");
            $(
                text += &format!("struct {} {{\n", $name::name());
                $(text += &format!("    {};\n", <$type>::declaration(stringify!($field)));)*
                text += &format!("}};\nstatic_assert(sizeof({}) == {});\n", $name::name(), size_of::<$name>());
            )*
            text
        }
    };
}

device_structs! {
    struct Token {
        id: i32,
        /// Where the previous step left this token among its samples, or `NONE` if `id` is given.
        output: i32,
        position: i32,
        /// An index into the step's pieces.
        piece: i32,
        /// Where its sequence's page table starts, in words.
        page_table: i32,
        /// 1 if one of the step's outputs is at this token.
        is_wanted: i32,
    }

    /// The new tokens of one sequence.
    struct Piece {
        /// An index into the step's tokens.
        first: i32,
        count: i32,
        provisional: i32,
        position: i32,
        slot: i32,
        /// 1 for a token and its drafts, 0 for a part of a prompt.
        is_decode: i32,
        first_chunk: i32,
        /// The updates in DeltaNet's log before this step.
        logged: i32,
        /// DeltaNet's state is stored, and its log emptied, after this many of a decode piece's tokens. Or `NONE`.
        fold_after: i32,
    }

    /// One of a sequence's images: see kernels/images.cuh.
    struct Image {
        /// The indices of its tokens in the sequence.
        start: i32,
        end: i32,
        columns: i32,
        /// The rotary positions of its first token, and of the text after it.
        position: i32,
        next_position: i32,
    }

    /// Up to 16 tokens of a prompt, which DeltaNet takes together.
    struct Chunk {
        piece: i32,
        offset: i32,
        count: i32,
    }

    /// The work of one attention block for each KV head: a tile of rows, and one of the `splits` of their keys.
    struct KeySplit {
        /// The first of `count` tokens of one piece. Their (token, head of a group) pairs are the rows.
        token: i32,
        count: i32,
        first_row: i32,
        split: i32,
        splits: i32,
        /// The keys are divided evenly, unless a split would then have fewer than this. Only the last may be shorter.
        least_keys: i32,
        /// The partial results of the tokens are `[count][splits]` from this index on.
        first_partial: i32,
    }

    /// A token whose keys are split.
    struct SplitToken {
        token: i32,
        first_partial: i32,
        splits: i32,
    }

    struct LogitEdit {
        token: u32,
        bias: f32,
        repeat: f32,
        penalty: f32,
    }

    struct Seed {
        low: u32,
        high: u32,
    }

    struct Output {
        /// An index into the step's tokens.
        row: i32,
        /// The token whose log-probability is wanted, or `NONE` to sample one.
        forced: i32,
        /// How many of the likeliest tokens to report, or `NONE` for no log-probability at all.
        logprobs: i32,
        top_k: i32,
        temperature: f32,
        top_p: f32,
        min_p: f32,
seed: Seed,
        edits: List<LogitEdit>,
        /// A bit for each token, or empty.
        allowed: List<u32>,
    }

    /// A piece for which the draft block drafts.
    struct Proposal {
        /// The piece's first output, and its first token.
        output: i32,
        token: i32,
        /// The tokens after the first.
        guesses: i32,
        /// How many of them count as right, or `NONE` to compare them with the samples.
        accepted: i32,
        seeds: List<Seed>,
    }

    /// The start of the descriptor. The lists' items follow it.
    struct Header {
        tokens: List<Token>,
        pieces: List<Piece>,
        decode_splits: List<KeySplit>,
        prompt_splits: List<KeySplit>,
        split_tokens: List<SplitToken>,
        outputs: List<Output>,
        chunks: List<Chunk>,
        /// Pages that attention will read whole, for prefetching.
        first_pages: List<u32>,
        proposals: List<Proposal>,
        /// The tokens times the residual's streams.
        stream_count: i32,
        /// Of the last block's result, which the head adds to the residual.
        pending_parts: i32,
        /// Where this step's samples go. Steps alternate between two halves of the buffer.
        first_sample: i32,
    }

    /// The size of the image that is being encoded. It takes the place of the header in the encoder's descriptor.
    struct PatchGrid {
        patches: i32,
        tokens: i32,
        rows: i32,
        columns: i32,
    }

    /// What the sampler writes for an output.
    struct Sampled {
        token: u32,
        logprob: f32,
        top_tokens: [u32; MAX_TOP_LOGPROBS],
        top_logprobs: [f32; MAX_TOP_LOGPROBS],
        /// The card's count of saturations so far, which may wrap.
        saturations: u32,
        /// The card's clock, which wraps too.
        nanoseconds: u32,
    }
}

impl Seed {
    pub fn new(seed: u64) -> Self {
        Self { low: seed as u32, high: (seed >> u32::BITS) as u32 }
    }
}
