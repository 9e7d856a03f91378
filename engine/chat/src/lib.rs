//! Between text and tokens: the tokenizer, the chat template, streamed answers, and the shapes that they can be held to.

mod answer;
mod conversation;
mod grammar;
mod guide;
mod infill;
mod json;
mod merge;
mod split;
mod stack;
mod stream;
mod template;
mod tokenizer;
mod tools;

pub use answer::{AnswerParser, AnswerReader, CALL, Kind, Next, Parts, Place};
pub use conversation::{Call, Chat, Conversation, Message, Prompt, RerankTemplate, Role};
pub use grammar::{CallShape, Grammar, Shape};
pub use guide::{Guide, Guides};
pub use infill::Infill;
pub use json::{JsonSize, replace_lone_surrogates};
pub use stream::TextStream;
pub use tokenizer::Tokenizer;
pub use tools::{CallForm, Tool};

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
    #[error("the schema cannot be enforced: {0}")]
    Grammar(String),
    #[error("the grammar cannot be used: {0}")]
    Gbnf(String),
}
