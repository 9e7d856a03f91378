//! A source file, less what cannot change the program: Rust's comments, layout and test-only items.

use std::collections::HashSet;
use std::path::Path;

use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// The words that start an item which ends at its first `;` or with its first braces.
const ITEM_STARTS: [&str; 4] = ["mod", "fn", "impl", "use"];

#[derive(Default)]
pub struct Source {
    pub contents: Vec<u8>,
    /// Every name in the Rust that is left, the names of crates among them.
    pub identifiers: HashSet<String>,
}

impl Source {
    /// Anything that is not Rust is taken whole. So is Rust that cannot be read, which the compiler will report.
    pub fn read(path: &Path) -> std::io::Result<Self> {
        let bytes = std::fs::read(path)?;
        let rust = str::from_utf8(&bytes).ok().filter(|_| path.extension().is_some_and(|ending| ending == "rs"));
        let mut source = Self::default();
        match rust.and_then(|text| text.parse().ok()) {
            Some(tokens) => source.add(tokens),
            None => source.contents = bytes,
        }
        Ok(source)
    }

    fn add(&mut self, tokens: TokenStream) {
        let tokens: Vec<_> = tokens.into_iter().collect();
        let mut rest = &tokens[..];
        while let Some(token) = rest.first() {
            if let Some(after) = skip_doc_comment(rest).or_else(|| skip_test_item(rest)) {
                rest = after;
                continue;
            }
            rest = &rest[1..];
            match token {
                TokenTree::Group(group) => {
                    self.add_word(&format!("{:?}<", group.delimiter()));
                    self.add(group.stream());
                    self.add_word(">");
                }
                TokenTree::Ident(name) => {
                    self.add_word(&name.to_string());
                    self.identifiers.insert(name.to_string());
                }
                TokenTree::Punct(sign) => self.add_word(&format!("{sign}{:?}", sign.spacing())),
                TokenTree::Literal(literal) => self.add_word(&literal.to_string()),
            }
        }
    }

    fn add_word(&mut self, word: &str) {
        self.contents.extend(word.bytes().chain([b' ']));
    }
}

fn is_sign(token: &TokenTree, wanted: char) -> bool {
    matches!(token, TokenTree::Punct(sign) if sign.as_char() == wanted)
}

/// If `tokens` start with an attribute: the text in its brackets, without blanks, and the tokens after it.
fn split_attribute(tokens: &[TokenTree]) -> Option<(String, &[TokenTree])> {
    let (_, rest) = tokens.split_first().filter(|(first, _)| is_sign(first, '#'))?;
    let rest = if is_sign(rest.first()?, '!') { &rest[1..] } else { rest };
    match rest.split_first()? {
        (TokenTree::Group(group), rest) if group.delimiter() == Delimiter::Bracket => {
            Some((group.stream().to_string().replace(' ', ""), rest))
        }
        _ => None,
    }
}

/// The lexer drops plain comments, and turns doc comments into attributes.
fn skip_doc_comment(tokens: &[TokenTree]) -> Option<&[TokenTree]> {
    let (attribute, rest) = split_attribute(tokens)?;
    attribute.starts_with("doc=").then_some(rest)
}

/// A test-only field or statement is not skipped, as its end cannot be told without parsing.
fn skip_test_item(tokens: &[TokenTree]) -> Option<&[TokenTree]> {
    let (_, mut rest) = split_attribute(tokens).filter(|(attribute, _)| attribute == "cfg(test)")?;
    while let Some((_, after)) = split_attribute(rest) {
        rest = after;
    }
    let mut words = rest.iter().filter(|token| !matches!(token, TokenTree::Group(_))).map(TokenTree::to_string);
    let start = words.find(|word| word != "pub")?;
    if !ITEM_STARTS.contains(&start.as_str()) {
        return None;
    }
    let is_body = |token: &TokenTree| matches!(token, TokenTree::Group(group) if group.delimiter() == Delimiter::Brace);
    let end = rest.iter().position(|token| is_sign(token, ';') || start != "use" && is_body(token))?;
    Some(&rest[end + 1..])
}
