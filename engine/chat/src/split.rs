//! Pre-tokenizers, which cut text into words that are merged separately. A file only names the one it needs.

use regex::Regex;

use crate::Error;

const CONTRACTIONS: &str = "'[sStTmMdD]|'[rRvV][eE]|'[lL][lL]";
const GPT2: &str = r"'[stmd]|'[rv]e|'ll| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+";

pub struct Splitter {
    /// Matches at the start of the text. Spaces that it leaves are dealt with by hand, as their rule looks ahead.
    word: Regex,
    /// Each digit is a word, and is taken out before the pattern is applied.
    digits_first: bool,
    /// A word that is in the vocabulary is taken whole, whatever the merges say.
    pub whole_words: bool,
}

impl Splitter {
    pub fn named(name: &str) -> Result<Self, Error> {
        let modern = |letters: &str, digits: &str| {
            format!(
                r"{CONTRACTIONS}|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+"
            )
        };
        let (pattern, digits_first, whole_words) = match name {
            "gpt-2" => (GPT2.into(), false, false),
            "smollm" | "starcoder" => (GPT2.into(), true, false),
            "qwen2" | "deepseek-r1-qwen" => (modern(r"\p{L}", r"\p{N}"), false, false),
            "qwen35" => (modern(r"\p{L}\p{M}", r"\p{N}"), false, false),
            "llama-bpe" | "llama3" => (modern(r"\p{L}", r"\p{N}{1,3}"), false, true),
            _ => return Err(Error::Unsupported(format!("pre-tokenizer {name}"))),
        };
        let word = Regex::new(&format!("^(?:{pattern})")).expect("the patterns are constants");
        Ok(Self { word, digits_first, whole_words })
    }

    pub fn for_each_word(&self, text: &str, mut visit: impl FnMut(&str)) {
        let mut start = 0;
        if self.digits_first {
            for (at, digit) in text.match_indices(char::is_numeric) {
                self.split(&text[start..at], &mut visit);
                visit(digit);
                start = at + digit.len();
            }
        }
        self.split(&text[start..], &mut visit);
    }

    fn split(&self, mut text: &str, visit: &mut impl FnMut(&str)) {
        while let Some(first) = text.chars().next() {
            let end = self.word.find(text).map(|word| word.end()).unwrap_or_else(|| {
                // A run of spaces leaves its last one to the word that follows.
                let spaces = &text[..text.len() - text.trim_start().len()];
                let spared = spaces.chars().next_back().filter(|_| spaces.len() < text.len()).map_or(0, char::len_utf8);
                (spaces.len() - spared).max(first.len_utf8())
            });
            visit(&text[..end]);
            text = &text[end..];
        }
    }
}
