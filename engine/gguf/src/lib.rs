//! The GGUF file format: a checked reader, a writer, and the block formats with their scalar decoders.

mod alphabet;
mod blocks;
pub mod codebooks;
mod e4m3;
mod format;
mod layouts;
mod metadata;
mod parse;
mod partial;
mod random;
mod reader;
mod scales;
mod writer;

pub use alphabet::byte_alphabet;
pub use blocks::{GROUP, Unpacked};
pub use format::{AnyFormat, Format};
pub use metadata::{FromValue, Metadata, Value};
pub use parse::holds_header;
pub use random::Random;
pub use reader::{Gguf, Tensor};
pub use writer::{AnyTensorEntry, TensorEntry, write, write_any_format, write_header};

use std::path::PathBuf;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("{path}: {cause}")]
    Io { path: PathBuf, cause: std::io::Error },
    #[error("{path}: {problem}")]
    Damaged { path: PathBuf, problem: String },
    #[error("the metadata has no key {0}")]
    MissingKey(String),
    #[error("metadata key {key} should be {expected}")]
    WrongType { key: String, expected: String },
}

impl Error {
    fn io(path: impl Into<PathBuf>) -> impl FnOnce(std::io::Error) -> Self {
        |cause| Self::Io { path: path.into(), cause }
    }
}
