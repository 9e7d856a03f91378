//! Compiles grammars with llguidance, and holds text to them.

use std::sync::{Arc, OnceLock};

use llguidance::api::{ParserLimits, TopLevelGrammar};
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};

use crate::answer::END_CALL;
use crate::answer::xml::{END_FUNCTION, END_PARAMETER, PARAMETER};
use crate::stack::with_stack;
use crate::{Error, Grammar, Tokenizer};

/// Covers the longest tag that is looked for, with a parameter's name.
const RECENT_BYTES: usize = 512;

pub struct Compiler {
    pub tokenizer: Arc<Tokenizer>,
    /// Takes a while to build, and many servers never need it.
    factory: OnceLock<Result<ParserFactory, String>>,
}

/// llguidance's messages go on to quote the whole grammar.
fn failure(error: impl ToString) -> Error {
    let message = error.to_string();
    match message.lines().next().unwrap_or_default() {
        line if line.ends_with("regex parse error:") => {
            let cause = message.lines().find_map(|line| line.strip_prefix("error: ")).unwrap_or_default();
            Error::Grammar(format!("a pattern cannot be compiled: {cause:.300}"))
        }
        line if line.contains("panic") => Error::Grammar("it is too complex".into()),
        line if line.contains("NoExtensionBias") => Error::Grammar("it allows no next token".into()),
        line => Error::Grammar(line.chars().take(300).collect()),
    }
}

/// llguidance's own limits are met in the middle of an answer. They are raised, so that what is too large is refused
/// beforehand by [`Grammar::new`] instead. These bound one token's work at a few tenths of a second.
fn limits() -> ParserLimits {
    ParserLimits {
        max_items_in_row: 100_000,
        step_max_items: 10_000_000,
        step_lexer_fuel: 5_000_000,
        initial_lexer_fuel: 10_000_000,
        verbose_errors: false,
        ..ParserLimits::default()
    }
}

impl Compiler {
    pub fn new(tokenizer: Arc<Tokenizer>) -> Self {
        Self { tokenizer, factory: OnceLock::new() }
    }

    fn build_factory(&self) -> Result<ParserFactory, String> {
        let (tokenizer, size) = (&self.tokenizer, self.tokenizer.vocabulary() as u32);
        let word = |token| match tokenizer.piece(token) {
            piece if piece.is_empty() || tokenizer.endings().contains(&token) => {
                [&[TokTrie::SPECIAL_TOKEN_MARKER], format!("<{token}>").as_bytes()].concat()
            }
            piece => piece.to_vec(),
        };
        let ending = *tokenizer.endings().first().ok_or("the vocabulary has no token that ends an answer")?;
        let trie = TokTrie::from(&TokRxInfo::new(size, ending), &(0..size).map(word).collect::<Vec<_>>());
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie.with_eos_tokens(tokenizer.endings())));
        let mut factory = ParserFactory::new_simple(&tokens).map_err(|error| error.to_string())?;
        *factory.quiet().limits_mut() = limits();
        Ok(factory)
    }

    pub fn compile(&self, grammar: Grammar) -> Result<Held, Error> {
        let factory = self.factory.get_or_init(|| self.build_factory()).as_ref().map_err(failure)?;
        let compile = || factory.create_parser(TopLevelGrammar::from_lark(grammar.lark));
        let parser = with_stack(grammar.stack_bytes, compile).map_err(failure)?.map_err(failure)?;
        let matcher = Matcher::new(Ok(parser));
        let start = grammar.has_xml.then(|| matcher.clone().into());
        Ok(Held { matcher, start, tokens: factory.tok_env().clone(), text: Vec::new() })
    }
}

/// Text that keeps to a grammar. Clones share the compiled grammar, and a lock on it.
#[derive(Clone)]
pub struct Held {
    matcher: Matcher,
    /// For calls in XML, the matcher as it was before any text.
    start: Option<Box<Matcher>>,
    tokens: TokEnv,
    pub text: Vec<u8>,
}

impl Held {
    pub fn deep_clone(&self) -> Self {
        let start = self.start.as_ref().map(|start| start.deep_clone().into());
        Self { matcher: self.matcher.deep_clone(), start, tokens: self.tokens.clone(), text: self.text.clone() }
    }

    pub fn allowed(&mut self) -> Result<Vec<u32>, Error> {
        Ok(self.matcher.compute_mask_or_eos().map_err(failure)?.as_slice().to_vec())
    }

    pub fn is_complete(&mut self) -> bool {
        self.matcher.is_accepting().unwrap_or(false)
    }

    /// Takes text that was written before the grammar was known.
    pub fn take_text(&mut self, text: &[u8]) -> Result<(), Error> {
        self.text.extend(text);
        self.matcher.consume_tokens(&self.tokens.tokenize_bytes(text)).map_err(failure)
    }

    /// Returns false if the grammar can follow the text no further, though it allowed it.
    pub fn take(&mut self, token: u32, piece: &[u8]) -> Result<bool, Error> {
        self.matcher.consume_token(token).map_err(failure)?;
        self.text.extend(piece);
        Ok(self.start.is_none() || !piece.contains(&b'>') || self.mend_unclosed_value(piece.len()))
    }

    /// To the grammar, the tags after a string that lacks its `</parameter>` are more of the string. The parser of calls
    /// sees the end of the value there, so the grammar is shown the text again with the missing tag.
    fn mend_unclosed_value(&mut self, new_bytes: usize) -> bool {
        let ending = format!("{END_FUNCTION}\n{END_CALL}");
        let from = self.text.len().saturating_sub(RECENT_BYTES);
        let starts = |tag: &str| (from..self.text.len()).rev().find(|&at| self.text[at..].starts_with(tag.as_bytes()));
        let is_new = |end: usize| end + new_bytes > self.text.len();
        let closes_call = starts(&ending).filter(|at| is_new(at + ending.len()));
        let name_end = |at: usize| self.text[at..].iter().position(|&byte| byte == b'>').map(|offset| at + offset + 1);
        let opens_value = starts(&format!("\n{PARAMETER}")).filter(|&at| name_end(at).is_some_and(is_new));
        let Some(at) = closes_call.or(opens_value.map(|at| at + 1)) else { return true };

        let (value, tags) = self.text.split_at(at);
        if let Some(start) = self.start.as_ref().filter(|_| !value.trim_ascii_end().ends_with(END_PARAMETER.as_bytes()))
        {
            let mended = [value, END_PARAMETER.as_bytes(), b"\n", tags].concat();
            let mut matcher = Matcher::clone(start);
            if matcher.consume_tokens(&self.tokens.tokenize_bytes(&mended)).is_ok() {
                (self.matcher, self.text) = (matcher, mended);
            }
        }
        closes_call.is_none() || self.is_complete()
    }
}
