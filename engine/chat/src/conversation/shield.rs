//! Keeps a request's strings from becoming special tokens, whatever the template does with them.
//!
//! A template may cut, trim and join strings, and put its own brackets around them, so it is not enough to look for whole
//! spellings. Every character that frames a special token, such as `<`, `|` and `>`, is replaced by a stand-in. The
//! rendered text is cut at its special tokens, which only the template can have framed, and the rest is then revealed.

use std::collections::{BTreeSet, HashSet};

use serde_json::Value;

use crate::Tokenizer;
use crate::answer::{END_THINK, THINK};

/// A character of the basic plane is hidden as the one this far above it, which is for private use.
const STAND_INS: u32 = 0x10_0000;
/// Any other character is hidden by putting this before it. This and the marks are Unicode noncharacters.
const ESCAPE: char = '\u{fdd0}';
/// Marks find places in the rendered text. Revealing drops them.
pub const WAS_SYSTEM: char = '\u{fdd1}';
pub const CONTINUE_HERE: char = '\u{fdd2}';
pub const NO_USER: char = '\u{fdd3}';
pub const IMAGE: char = '\u{fdd4}';

/// What a vocabulary's special tokens are made of.
pub struct Frames {
    characters: BTreeSet<char>,
    /// Spellings without their frames, in lower case: `im_end`, `think`.
    cores: HashSet<String>,
    longest: usize,
}

impl Frames {
    pub fn new<'a>(spellings: impl Iterator<Item = &'a String>) -> Self {
        let mut frames = Self { characters: BTreeSet::new(), cores: HashSet::new(), longest: 0 };
        // Templates look for words such as `/no_think` in messages, so those two marks stay.
        let is_frame = |letter: char| !letter.is_alphanumeric() && !letter.is_whitespace() && !"/_".contains(letter);
        for spelling in spellings {
            frames.characters.extend(spelling.chars().take_while(|&letter| is_frame(letter)));
            frames.characters.extend(spelling.chars().rev().take_while(|&letter| is_frame(letter)));
            frames.cores.insert(core(spelling.trim_matches(is_frame)));
            frames.longest = frames.longest.max(spelling.len());
        }
        frames
    }
}

fn core(text: &str) -> String {
    text.trim_matches('/').to_lowercase()
}

fn push_hidden(letter: char, out: &mut String) {
    match char::from_u32(STAND_INS + u32::from(letter)) {
        Some(stand_in) => out.push(stand_in),
        None => out.extend([ESCAPE, letter]),
    }
}

pub fn hide(tokenizer: &Tokenizer, text: &str) -> String {
    let frames = &tokenizer.frames;
    // A bare `think` would be a token between a template's `<` and `>`, so it loses its last letter.
    let bare = text.trim();
    let is_core = bare.len() <= frames.longest && frames.cores.contains(&core(bare));
    let last_letter = text.rfind(char::is_alphanumeric).filter(|_| is_core);

    let mut hidden = String::with_capacity(text.len());
    for (at, letter) in text.char_indices() {
        let is_ours = (ESCAPE..=IMAGE).contains(&letter) || u32::from(letter) >= STAND_INS;
        if is_ours || frames.characters.contains(&letter) || Some(at) == last_letter {
            push_hidden(letter, &mut hidden);
        } else {
            hidden.push(letter);
        }
    }
    // What is still found has no frame. A token of blanks alone is only a way to spell them.
    let unframed = tokenizer.special.replace_all(&hidden, |found: &regex::Captures| {
        let mut spelling = String::new();
        for letter in found[0].chars() {
            if letter.is_whitespace() { spelling.push(letter) } else { push_hidden(letter, &mut spelling) }
        }
        spelling
    });
    unframed.into_owned()
}

/// The assistant's own tags, such as `</think>`, came from the model and go back as they came. Control tokens never do.
pub fn hide_in_answer(tokenizer: &Tokenizer, text: &str) -> String {
    let added = tokenizer.special.find_iter(text).map(|found| (found.start(), found.as_str()));
    let mut tags: Vec<_> = added.chain(text.match_indices(THINK)).chain(text.match_indices(END_THINK)).collect();
    tags.sort_unstable();

    let mut hidden = String::new();
    let mut done = 0;
    for (at, tag) in tags {
        if at >= done && !tokenizer.special_id(tag).is_some_and(|token| tokenizer.is_control(token)) {
            hidden += &hide(tokenizer, &text[done..at]);
            hidden += tag;
            done = at + tag.len();
        }
    }
    hidden + &hide(tokenizer, &text[done..])
}

/// Hides every string and key.
pub fn hide_all(tokenizer: &Tokenizer, value: &Value) -> Value {
    match value {
        Value::String(text) => hide(tokenizer, text).into(),
        Value::Array(items) => items.iter().map(|item| hide_all(tokenizer, item)).collect(),
        Value::Object(entries) => {
            entries.iter().map(|(key, value)| (hide(tokenizer, key), hide_all(tokenizer, value))).collect()
        }
        other => other.clone(),
    }
}

pub fn reveal(text: &str) -> String {
    let mut letters = text.chars();
    let mut plain = String::with_capacity(text.len());
    while let Some(letter) = letters.next() {
        match letter {
            ESCAPE => plain.extend(letters.next()),
            WAS_SYSTEM | CONTINUE_HERE | NO_USER | IMAGE => {}
            _ => plain.push(u32::from(letter).checked_sub(STAND_INS).and_then(char::from_u32).unwrap_or(letter)),
        }
    }
    plain
}
