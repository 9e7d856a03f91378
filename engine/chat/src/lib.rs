//! Between text and tokens: the tokenizer, the chat template, and streamed output.

mod conversation;
mod merge;
mod split;
mod stream;
mod template;
mod thinking;
mod tokenizer;

pub use conversation::{Chat, Conversation, Message, Prompt, Role};
pub use stream::TextStream;
pub use thinking::{Parted, Thinking};
pub use tokenizer::Tokenizer;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error(transparent)]
    File(#[from] pronghorn_gguf::Error),
    #[error("{0} is not supported")]
    Unsupported(String),
    #[error("the vocabulary is damaged: {0}")]
    Vocabulary(String),
    #[error("chat template: {0}")]
    Template(String),
}
