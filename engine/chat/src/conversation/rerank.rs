//! The prompt that asks a reranker how well a document answers a query.

use pronghorn_gguf::Metadata;

use super::shield::{hide, reveal};
use crate::{Error, Tokenizer};

const KEY: &str = "tokenizer.chat_template.rerank";
const QUERY: &str = "{query}";
const DOCUMENT: &str = "{document}";

/// Plain text with a place for each of the two. As in chat, only this text makes special tokens.
pub struct RerankTemplate(String);

impl RerankTemplate {
    pub fn stored(metadata: &Metadata) -> Result<Self, Error> {
        let text: String = metadata.required(KEY)?;
        if !(text.contains(QUERY) && text.contains(DOCUMENT)) {
            return Err(Error::Unsupported(format!("a {KEY} that lacks {QUERY} or {DOCUMENT}")));
        }
        Ok(Self(text))
    }

    pub fn prompt(&self, tokenizer: &Tokenizer, query: &str, document: &str) -> Vec<u32> {
        let document = hide(tokenizer, document);
        // The template is cut first, so that a query may have the document's placeholder in it, and the other way round.
        let parts: Vec<_> = self.0.split(QUERY).map(|part| part.replace(DOCUMENT, &document)).collect();
        let text = parts.join(&hide(tokenizer, query));
        tokenizer.encode_with(&text, true, |plain, out| tokenizer.encode_plain(&reveal(plain), out))
    }
}
