//! Says which tokens may come next, so that an answer keeps to its budget of thinking and to its shape.
//!
//! Thinking is followed here, at almost no cost. Only what comes after it goes through llguidance.

use std::sync::{Arc, OnceLock};
use std::thread;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};

use crate::answer::{END_THINK, THINK};
use crate::{Error, Place, Shape, Tokenizer, grammar};

const MOST_OBJECTS: usize = 20_000;
const STACK_BYTES_AN_OBJECT: usize = 32 << 10;

/// Makes guides for one vocabulary.
pub struct Guides {
    tokenizer: Arc<Tokenizer>,
    /// Takes a while to build, and most servers never need it.
    factory: OnceLock<Result<ParserFactory, String>>,
}

/// Follows one answer.
pub struct Guide {
    tokenizer: Arc<Tokenizer>,
    place: Place,
    /// The tokens of thinking that are left.
    budget: usize,
    /// The end of the thinking so far.
    recent: Vec<u8>,
    /// What must come next, the last first.
    forced: Vec<u32>,
    matcher: Option<Matcher>,
}

/// llguidance's messages go on to quote the whole grammar.
fn failure(error: impl ToString) -> Error {
    Error::Grammar(error.to_string().lines().next().unwrap_or_default().chars().take(300).collect())
}

impl Guides {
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
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(factory)
    }

    /// llguidance follows references by recursion, so it gets a stack with room for every object in the schemas.
    fn compile(&self, lark: String) -> Result<Matcher, Error> {
        let objects = lark.matches('{').count();
        if lark.len() > grammar::MOST_BYTES || objects > MOST_OBJECTS {
            return Err(failure("it is too large"));
        }
        let factory = self.factory.get_or_init(|| self.build_factory()).as_ref().map_err(failure)?;
        let thread = thread::Builder::new().stack_size((objects + 256) * STACK_BYTES_AN_OBJECT);
        let parser = thread::scope(|scope| {
            let work = thread.spawn_scoped(scope, || factory.create_parser(TopLevelGrammar::from_lark(lark)));
            work.map_err(failure)?.join().map_err(|_| failure("its compiler failed"))?.map_err(failure)
        });
        Ok(Matcher::new(Ok(parser?)))
    }

    /// None if there is nothing to enforce.
    pub fn guide(&self, place: Place, budget: Option<usize>, shape: &Shape) -> Result<Option<Guide>, Error> {
        let matcher = shape.lark().map(|lark| self.compile(lark));
        let guide = |matcher| Guide {
            tokenizer: self.tokenizer.clone(),
            place,
            budget: budget.unwrap_or(usize::MAX),
            recent: Vec::new(),
            forced: Vec::new(),
            matcher,
        };
        let matcher = matcher.transpose()?;
        Ok((matcher.is_some() || budget.is_some() && place != Place::Answer).then(|| guide(matcher)))
    }
}

impl Guide {
    /// For another answer to the same request. The two share no lock.
    pub fn duplicate(&self) -> Self {
        let (tokenizer, matcher) = (self.tokenizer.clone(), self.matcher.as_ref().map(Matcher::deep_clone));
        Self { tokenizer, matcher, recent: self.recent.clone(), forced: self.forced.clone(), ..*self }
    }

    /// Whether taking `token`, and then asking what is allowed, may run the grammar.
    pub fn is_slow_after(&self, token: u32) -> bool {
        let may_leave = self.place != Place::Thinking || self.tokenizer.piece(token).contains(&b'>');
        self.matcher.is_some() && may_leave
    }

    pub fn take(&mut self, token: u32) -> Result<(), Error> {
        match self.place {
            Place::Start if Some(token) == self.tokenizer.added(THINK) => self.place = Place::Thinking,
            Place::Thinking => {
                self.forced.pop();
                self.budget = self.budget.saturating_sub(1);
                self.recent.drain(..self.recent.len().saturating_sub(END_THINK.len()));
                self.recent.extend(self.tokenizer.piece(token));
                if self.recent.windows(END_THINK.len()).any(|window| window == END_THINK.as_bytes()) {
                    self.place = Place::Answer;
                }
            }
            _ => {
                self.place = Place::Answer;
                self.matcher.iter_mut().try_for_each(|matcher| matcher.consume_token(token)).map_err(failure)?;
            }
        }
        Ok(())
    }

    /// A bit for each token that may come next. None once there is nothing more to enforce.
    pub fn allowed(&mut self) -> Result<Option<Vec<u32>>, Error> {
        let count = self.tokenizer.vocabulary().div_ceil(32);
        let mut words = match (self.place, &mut self.matcher) {
            (Place::Answer, None) => return Ok(None),
            (Place::Thinking, _) | (_, None) => vec![u32::MAX; count],
            (_, Some(matcher)) => matcher.compute_mask_or_eos().map_err(failure)?.as_slice().to_vec(),
        };
        let flip = |words: &mut [u32], token: u32| words[token as usize / 32] ^= 1 << (token % 32);
        if self.place == Place::Start {
            self.tokenizer.added(THINK).inspect(|token| words[*token as usize / 32] |= 1 << (token % 32));
        } else if self.place == Place::Thinking {
            if self.forced.is_empty() {
                // A tag that is spelt out must end with its token, or the answer would begin unchecked.
                let spelt = self.recent.ends_with(END_THINK.trim_end_matches('>').as_bytes());
                if spelt || self.budget == 0 {
                    self.forced
                        .extend(self.tokenizer.encode(if spelt { ">" } else { "\n</think>" }, false).iter().rev());
                }
            }
            if let Some(&token) = self.forced.last() {
                words.fill(0);
                flip(&mut words, token);
            } else if self.matcher.is_some() {
                self.tokenizer.endings().iter().for_each(|&token| flip(&mut words, token));
            }
        }
        Ok(Some(words))
    }
}
