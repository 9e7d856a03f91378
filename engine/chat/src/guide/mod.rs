//! Says which tokens may come next, so that an answer keeps to its budget of thinking and to its shape.
//!
//! Thinking is followed here, at almost no cost. Only what comes after it goes through llguidance.

mod compiler;
mod watcher;

use std::sync::Arc;

use crate::answer::{CALL, END_THINK, THINK};
use crate::{CallForm, Error, Grammar, Place, Shape, Tokenizer, Tool};
use compiler::{Compiler, Held};
use watcher::Watcher;

/// Makes guides for one vocabulary.
pub struct Guides {
    compiler: Arc<Compiler>,
    /// The tokens that can complete the tag which opens a call.
    triggers: Arc<[u32]>,
    /// What is written when the thinking's budget is spent.
    closing: Arc<[u32]>,
}

/// Follows one answer. Clones share the compiled grammar, and a lock on it.
#[derive(Clone)]
pub struct Guide {
    compiler: Arc<Compiler>,
    triggers: Arc<[u32]>,
    closing: Arc<[u32]>,
    place: Place,
    /// The tokens of thinking that are left.
    budget: Option<usize>,
    /// The end of the thinking so far.
    recent: Vec<u8>,
    /// What must come next, the last first.
    forced: Vec<u32>,
    /// The whole answer is held to a grammar, or else its calls may be.
    held: Option<Held>,
    watcher: Option<Watcher>,
}

impl Guides {
    pub fn new(tokenizer: Arc<Tokenizer>) -> Self {
        let may_end_tag = |&token: &u32| tokenizer.piece(token).contains(&b'>');
        let triggers = match tokenizer.added(CALL) {
            Some(token) => [token].into(),
            None => (0..tokenizer.vocabulary() as u32).filter(may_end_tag).collect(),
        };
        Self { compiler: Compiler::new(tokenizer).into(), triggers, closing: Arc::default() }.with_budget_message("")
    }

    /// Thinking whose budget is spent ends with `message`, which may lead the model into its answer.
    pub fn with_budget_message(self, message: &str) -> Self {
        Self { closing: self.compiler.tokenizer.encode(&format!("{message}\n{END_THINK}"), false).into(), ..self }
    }

    /// None if there is nothing to enforce.
    pub fn guide(&self, place: Place, budget: Option<usize>, shape: &Shape) -> Result<Option<Guide>, Error> {
        self.for_grammar(place, budget, Grammar::new(shape)?)
    }

    /// The same, for a grammar whose cost the caller has seen.
    pub fn for_grammar(
        &self,
        place: Place,
        budget: Option<usize>,
        grammar: Option<Grammar>,
    ) -> Result<Option<Guide>, Error> {
        let held = grammar.map(|grammar| self.compiler.compile(grammar)).transpose()?;
        let enforces = held.is_some() || budget.is_some() && place != Place::Answer;
        Ok(enforces.then(|| Guide { held, ..self.for_thinking(place, budget) }))
    }

    /// For an answer that is free but for its calls. Making it costs nothing.
    pub fn for_calls(&self, place: Place, budget: Option<usize>, tools: Arc<[Tool]>, form: CallForm) -> Guide {
        Guide { watcher: Some(Watcher::new(tools, form)), ..self.for_thinking(place, budget) }
    }

    fn for_thinking(&self, place: Place, budget: Option<usize>) -> Guide {
        let (compiler, triggers, closing) = (self.compiler.clone(), self.triggers.clone(), self.closing.clone());
        Guide {
            compiler,
            triggers,
            closing,
            place,
            budget,
            recent: Vec::new(),
            forced: Vec::new(),
            held: None,
            watcher: None,
        }
    }
}

impl Guide {
    /// For another answer to the same request. The two share no lock on the answer's grammar.
    pub fn duplicate(&self) -> Self {
        Self { held: self.held.as_ref().map(Held::deep_clone), ..self.clone() }
    }

    /// For an answer whose start is in the prompt. If the grammar allows that start, it goes on from there. Otherwise it
    /// applies to the new text alone.
    pub fn resume(&mut self, answer_start: &str) {
        if answer_start.is_empty() || self.place == Place::Thinking {
            return;
        }
        // Text that a grammar refuses leaves it unusable, so a copy tries.
        let Some(mut held) = self.held.clone() else { return };
        if held.take_text(answer_start.as_bytes()).is_ok() {
            self.held = Some(held);
        }
    }

    /// The tokens after which a guide that allowed anything may restrict the answer again. If there are any, it must
    /// take every token to the end.
    pub fn triggers(&self) -> &[u32] {
        if self.watcher.is_some() { &self.triggers } else { &[] }
    }

    /// Why the latest call could not be held to its tool's grammar. It is told once.
    pub fn take_lapse(&mut self) -> Option<String> {
        self.watcher.as_mut()?.lapse.take()
    }

    /// Whether taking `token`, and then asking what is allowed, may run the grammar.
    pub fn is_slow_after(&self, token: u32) -> bool {
        let may_leave = self.place != Place::Thinking || self.compiler.tokenizer.piece(token).contains(&b'>');
        self.held.is_some() && may_leave || self.watcher.as_ref().is_some_and(Watcher::is_in_call)
    }

    pub fn take(&mut self, token: u32) -> Result<(), Error> {
        let tokenizer = &self.compiler.tokenizer;
        match self.place {
            Place::Start if Some(token) == tokenizer.added(THINK) => self.place = Place::Thinking,
            Place::Thinking => {
                self.forced.pop();
                self.budget = self.budget.map(|tokens| tokens.saturating_sub(1));
                self.recent.drain(..self.recent.len().saturating_sub(END_THINK.len()));
                self.recent.extend(tokenizer.piece(token));
                if self.recent.windows(END_THINK.len()).any(|window| window == END_THINK.as_bytes()) {
                    self.place = Place::Answer;
                }
            }
            _ => {
                self.place = Place::Answer;
                if let Some(held) = &mut self.held
                    && !held.take(token, tokenizer.piece(token))?
                {
                    self.held = None;
                }
                if let Some(watcher) = &mut self.watcher {
                    watcher.take(&self.compiler, token, self.triggers.contains(&token))?;
                }
            }
        }
        Ok(())
    }

    /// A bit for each token that may come next. None if any may, until one of the [triggers](Self::triggers).
    pub fn allowed(&mut self) -> Result<Option<Vec<u32>>, Error> {
        let tokenizer = &self.compiler.tokenizer;
        let count = tokenizer.vocabulary().div_ceil(32);
        match (self.place, &mut self.held) {
            (Place::Answer, Some(held)) => held.allowed().map(Some),
            (Place::Answer, None) => self.watcher.as_mut().map_or(Ok(None), |watcher| watcher.allowed(count)),
            (_, None) if self.budget.is_none() => Ok(None),
            (Place::Start, None) => Ok(Some(vec![u32::MAX; count])),
            (Place::Start, Some(held)) => {
                let mut words = held.allowed()?;
                tokenizer.added(THINK).inspect(|&token| set(&mut words, token, true));
                Ok(Some(words))
            }
            (Place::Thinking, _) => Ok(Some(self.allowed_in_thinking(count))),
        }
    }

    fn allowed_in_thinking(&mut self, count: usize) -> Vec<u32> {
        let tokenizer = &self.compiler.tokenizer;
        // A tag that is spelt out must end with its token, or the answer would begin unchecked.
        let spelt = self.recent.ends_with(END_THINK.trim_end_matches('>').as_bytes());
        if self.forced.is_empty() && (spelt || self.budget == Some(0)) {
            self.forced = if spelt { tokenizer.encode(">", false) } else { self.closing.to_vec() };
            self.forced.reverse();
        }
        let mut words = vec![u32::MAX; count];
        if let Some(&token) = self.forced.last() {
            words.fill(0);
            set(&mut words, token, true);
        } else if self.held.is_some() {
            tokenizer.endings().iter().for_each(|&token| set(&mut words, token, false));
        }
        words
    }
}

fn set(words: &mut [u32], token: u32, allowed: bool) {
    let (word, bit) = (&mut words[token as usize / 32], 1 << (token % 32));
    *word = if allowed { *word | bit } else { *word & !bit };
}
