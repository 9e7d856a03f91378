//! A byte-level vocabulary of filler words, with the published control tokens at their published ids.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use pronghorn_gguf::{Metadata, byte_alphabet};
use serde::Deserialize;

const NORMAL: i32 = 1;
const CONTROL: i32 = 3;
const TEMPLATE: &str = "{% for m in messages %}{{ '<|im_start|>' + m['role'] + '\\n' + m['content'] + '<|im_end|>\\n' }}\
    {% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}";

#[derive(Deserialize)]
pub struct Vocabulary {
    vocab_size: u32,
    tokenizer_pre: String,
    special_token_ids: BTreeMap<String, u32>,
    control_tokens: BTreeMap<String, u32>,
}

impl Vocabulary {
    pub fn check(&self) -> Result<()> {
        ensure!((256..1 << 22).contains(&self.vocab_size), "a vocabulary cannot have {} tokens", self.vocab_size);
        let inside = self.control_tokens.values().all(|id| (256..self.vocab_size).contains(id));
        ensure!(inside, "control tokens must come after the 256 bytes, inside the vocabulary");
        Ok(())
    }

    /// Returns the control tokens' new ids by their old ones.
    pub fn resize(&mut self, size: u32) -> Result<BTreeMap<u32, u32>> {
        let moved: BTreeMap<_, _> = self.control_tokens.values().copied().zip((0..size).rev()).collect();
        let ids = self.control_tokens.values_mut().chain(self.special_token_ids.values_mut());
        ids.for_each(|id| *id = moved.get(id).copied().unwrap_or(0));
        self.vocab_size = size;
        self.check().map(|()| moved)
    }

    /// Control tokens, and bytes that are not characters by themselves.
    pub fn non_text_tokens(&self) -> Vec<usize> {
        (128..256).chain(self.control_tokens.values().map(|&id| id as usize)).collect()
    }

    pub fn write_keys(&self, metadata: &mut Metadata) {
        let controls: BTreeMap<_, _> = self.control_tokens.iter().map(|(text, &id)| (id, text)).collect();
        let mut tokens: Vec<String> = byte_alphabet().map(String::from).into();
        let (mut kinds, mut merges, mut words) = (vec![NORMAL; 256], Vec::new(), filler_words());
        for id in 256..self.vocab_size {
            if let Some(&text) = controls.get(&id) {
                tokens.push(text.clone());
                kinds.push(CONTROL);
            } else if let Some((stem, letter)) = words.next() {
                tokens.push(format!("{stem}{letter}"));
                kinds.push(NORMAL);
                merges.push(format!("{stem} {letter}"));
            }
        }
        metadata.insert("tokenizer.ggml.model", "gpt2");
        metadata.insert("tokenizer.ggml.pre", self.tokenizer_pre.clone());
        metadata.insert("tokenizer.ggml.tokens", tokens);
        metadata.insert("tokenizer.ggml.token_type", kinds);
        metadata.insert("tokenizer.ggml.merges", merges);
        metadata.insert("tokenizer.ggml.add_bos_token", false);
        metadata.insert("tokenizer.chat_template", TEMPLATE);
        for (role, &id) in &self.special_token_ids {
            metadata.insert(format!("tokenizer.ggml.{role}_token_id"), id);
        }
    }
}

/// Lower-case words with and without a leading space, shortest first, each as an earlier word and one more letter.
fn filler_words() -> impl Iterator<Item = (String, char)> {
    let mut stems: Vec<String> = std::iter::once(byte_alphabet()[32]).chain('a'..='z').map(String::from).collect();
    (0..).map(move |index| {
        let (stem, letter) = (stems[index / 26].clone(), char::from(b'a' + (index % 26) as u8));
        stems.push(format!("{stem}{letter}"));
        (stem, letter)
    })
}
