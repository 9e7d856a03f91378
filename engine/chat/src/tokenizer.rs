//! The byte-level BPE tokenizer that a GGUF file describes.

use std::collections::HashMap;

use pronghorn_gguf::{Metadata, byte_alphabet};
use regex::Regex;

use crate::Error;
use crate::conversation::Frames;
use crate::infill::InfillTokens;
use crate::merge::Merges;
use crate::split::Splitter;

/// Control tokens that end a turn whether or not the file's keys say so.
const ENDINGS: [&str; 5] = ["<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"];
/// Merging takes some 40 bytes for each byte of a word, so a longer word is merged in pieces of this size.
const LONGEST_WORD: usize = 256 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Text,
    /// Marks structure, and prints as nothing.
    Control,
    /// Is matched whole and printed, as `<think>` is.
    Added,
    Unused,
}

pub struct Tokenizer {
    pieces: Vec<Vec<u8>>,
    kinds: Vec<Kind>,
    text_ids: HashMap<Vec<u8>, u32>,
    special_ids: HashMap<String, u32>,
    /// Finds control and added tokens, the longest first.
    pub(crate) special: Regex,
    pub(crate) frames: Frames,
    pub(crate) infill: InfillTokens,
    merges: Merges,
    splitter: Splitter,
    pub(crate) begin: Option<u32>,
    pub(crate) end: Option<u32>,
    adds_begin: bool,
    adds_end: bool,
    endings: Vec<u32>,
}

impl Tokenizer {
    pub fn new(metadata: &Metadata) -> Result<Self, Error> {
        let key = |name: &str| format!("tokenizer.ggml.{name}");
        let model: String = metadata.required(&key("model"))?;
        if model != "gpt2" {
            return Err(Error::Unsupported(format!("tokenizer model {model} (not byte-level BPE)")));
        }
        let splitter = Splitter::named(&metadata.required::<String>(&key("pre"))?)?;
        let spellings: Vec<String> = metadata.required(&key("tokens"))?;
        let types = metadata.optional::<Vec<i32>>(&key("token_type"))?.unwrap_or_else(|| vec![1; spellings.len()]);
        if types.len() != spellings.len() {
            return Err(Error::Vocabulary(format!("{} tokens have {} types", spellings.len(), types.len())));
        }
        let kind = |code| match code {
            2 | 3 => Kind::Control,
            4 => Kind::Added,
            5 => Kind::Unused,
            _ => Kind::Text,
        };
        let kinds: Vec<Kind> = types.into_iter().map(kind).collect();

        let mut byte_of = [None; 512];
        (0..=255).zip(byte_alphabet()).for_each(|(byte, letter)| byte_of[letter as usize] = Some(byte));
        let unspell =
            |text: &str| text.chars().map(|letter| *byte_of.get(letter as usize)?).collect::<Option<Vec<u8>>>();
        let (mut pieces, mut special_ids) = (Vec::new(), HashMap::new());
        let mut text_ids = HashMap::with_capacity(spellings.len());
        for ((id, spelling), &kind) in (0..).zip(spellings).zip(&kinds) {
            let bytes = unspell(&spelling).filter(|_| kind == Kind::Text).unwrap_or_else(|| spelling.clone().into());
            match kind {
                Kind::Text => drop(text_ids.insert(bytes.clone(), id)),
                Kind::Control | Kind::Added if !spelling.is_empty() => drop(special_ids.insert(spelling, id)),
                _ => {}
            }
            pieces.push(bytes);
        }
        let mut merges = Merges::default();
        for (rank, merge) in (0..).zip(metadata.required::<Vec<String>>(&key("merges"))?) {
            let ids = merge.split_once(' ').and_then(|(left, right)| {
                let (left, right) = (unspell(left)?, unspell(right)?);
                Some((*text_ids.get(&left)?, *text_ids.get(&right)?, *text_ids.get(&[left, right].concat())?))
            });
            if let Some((left, right, merged)) = ids {
                merges.0.entry((left, right)).or_insert((rank, merged));
            }
        }

        let named = |role: &str| match metadata.optional::<u32>(&key(&format!("{role}_token_id")))? {
            Some(id) if id as usize >= pieces.len() => Err(Error::Vocabulary(format!("it has no {role} token {id}"))),
            id => Ok(id),
        };
        let (begin, end) = (named("bos")?, named("eos")?);
        let mut endings: Vec<u32> = [end, named("eot")?, named("eom")?].into_iter().flatten().collect();
        endings.extend(ENDINGS.iter().filter_map(|&text| special_ids.get(text)));
        let infill = InfillTokens::find(metadata, pieces.len(), |text| special_ids.get(text).copied())?;
        endings.extend(infill.endings());
        endings.sort_unstable();
        endings.dedup();
        Ok(Self {
            special: any_of(special_ids.keys())?,
            frames: Frames::new(special_ids.keys()),
            adds_begin: metadata.optional(&key("add_bos_token"))?.unwrap_or(splitter.whole_words),
            adds_end: metadata.optional(&key("add_eos_token"))?.unwrap_or(false),
            infill,
            pieces,
            kinds,
            text_ids,
            special_ids,
            merges,
            splitter,
            begin,
            end,
            endings,
        })
    }

    pub fn vocabulary(&self) -> usize {
        self.pieces.len()
    }

    /// The file's `bos` token.
    pub fn begin(&self) -> Option<u32> {
        self.begin
    }

    /// The file's `eos` token.
    pub fn end(&self) -> Option<u32> {
        self.end
    }

    /// The tokens that end generation.
    pub fn endings(&self) -> &[u32] {
        &self.endings
    }

    /// The token that the model wants before every prompt, if any.
    pub fn prefix(&self) -> Option<u32> {
        self.begin.filter(|_| self.adds_begin)
    }

    /// The token that the model wants after a text that it embeds, if any.
    pub fn suffix(&self) -> Option<u32> {
        self.end.filter(|_| self.adds_end)
    }

    pub fn is_control(&self, token: u32) -> bool {
        self.kinds.get(token as usize) == Some(&Kind::Control)
    }

    /// A token as it is written in a prompt. Need not be whole characters.
    pub fn spelling(&self, token: u32) -> &[u8] {
        self.pieces.get(token as usize).map_or(&[], Vec::as_slice)
    }

    /// A token as it appears in an answer, where control tokens are invisible.
    pub fn piece(&self, token: u32) -> &[u8] {
        if matches!(self.kinds.get(token as usize), Some(Kind::Text | Kind::Added)) {
            self.spelling(token)
        } else {
            &[]
        }
    }

    /// Nothing is added. Control tokens in the text are recognised only if `parse_control` is set.
    pub fn encode(&self, text: &str, parse_control: bool) -> Vec<u32> {
        self.encode_with(text, parse_control, |plain, out| self.encode_plain(plain, out))
    }

    /// A raw prompt: control tokens are recognised, and the model's prefix is put first unless it is there.
    pub fn encode_prompt(&self, text: &str) -> Vec<u32> {
        self.with_prefix(self.encode(text, true))
    }

    pub(crate) fn with_prefix(&self, mut tokens: Vec<u32>) -> Vec<u32> {
        tokens.splice(..0, self.prefix().filter(|prefix| tokens.first() != Some(prefix)));
        tokens
    }

    /// The token that is matched whole and printed as `text`, if there is one.
    pub fn added(&self, text: &str) -> Option<u32> {
        self.special_ids.get(text).copied().filter(|&token| !self.is_control(token))
    }

    pub(crate) fn special_id(&self, text: &str) -> Option<u32> {
        self.special_ids.get(text).copied()
    }

    pub(crate) fn encode_with(&self, text: &str, parse_control: bool, plain: impl Fn(&str, &mut Vec<u32>)) -> Vec<u32> {
        let (mut tokens, mut start) = (Vec::new(), 0);
        for found in self.special.find_iter(text) {
            let id = self.special_ids[found.as_str()];
            if parse_control || !self.is_control(id) {
                plain(&text[start..found.start()], &mut tokens);
                tokens.push(id);
                start = found.end();
            }
        }
        plain(&text[start..], &mut tokens);
        tokens
    }

    pub(crate) fn encode_plain(&self, text: &str, out: &mut Vec<u32>) {
        self.splitter.for_each_word(text, |word| {
            match self.splitter.whole_words.then(|| self.text_ids.get(word.as_bytes())).flatten() {
                Some(&id) => out.push(id),
                None => word.as_bytes().chunks(LONGEST_WORD).for_each(|bytes| {
                    // Some vocabularies lack a few control bytes; the model has no way to be shown those.
                    let tokens = bytes.iter().filter_map(|&byte| self.text_ids.get(&[byte][..]).copied());
                    self.merges.apply(tokens.collect(), out)
                }),
            }
        });
    }
}

fn any_of<'a>(texts: impl Iterator<Item = &'a String>) -> Result<Regex, Error> {
    let mut texts: Vec<_> = texts.collect();
    texts.sort_by_key(|text| (std::cmp::Reverse(text.len()), *text));
    let pattern = texts.into_iter().map(|text| regex::escape(text)).collect::<Vec<_>>().join("|");
    let nothing = r"[^\s\S]";
    Regex::new(if pattern.is_empty() { nothing } else { &pattern })
        .map_err(|error| Error::Vocabulary(error.to_string()))
}
