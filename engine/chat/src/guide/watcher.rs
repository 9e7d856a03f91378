//! Lets a model write freely until it opens a call, and then holds that call to its tool's grammar.
//!
//! Agents offer hundreds of tools and call one, so nothing is compiled beforehand. Once a call opens, a grammar of the
//! tools' names takes it as far as its name, and that one tool's grammar takes it from there.

use std::sync::Arc;

use super::compiler::{Compiler, Held};
use crate::answer::{CALL, END_CALL, Markdown};
use crate::{CallForm, Error, Grammar, Tool};

/// Blanks after the opening tag, beyond which it is taken for prose.
const MAX_BLANKS: usize = 16;

#[derive(Clone)]
pub struct Watcher {
    tools: Arc<[Tool]>,
    form: CallForm,
    /// Of the prose since the last call.
    markdown: Markdown,
    /// The end of the text, which may grow into a tag.
    recent: String,
    stage: Stage,
    /// Why the latest call is not held to its grammar, until that is asked for.
    pub lapse: Option<String>,
}

#[derive(Clone)]
enum Stage {
    Prose,
    /// After the opening tag, with what has followed it. Prose may name the tag too.
    Opening(Vec<u8>),
    Name(Held),
    Arguments(Held),
    /// In a call that no grammar follows.
    Loose,
}

impl Watcher {
    pub fn new(tools: Arc<[Tool]>, form: CallForm) -> Self {
        Self { tools, form, markdown: Markdown::default(), recent: String::new(), stage: Stage::Prose, lapse: None }
    }

    pub fn is_in_call(&self) -> bool {
        !matches!(self.stage, Stage::Prose | Stage::Loose)
    }

    /// A call can open only at a trigger, since the engine waits for no other token.
    pub fn take(&mut self, compiler: &Compiler, token: u32, is_trigger: bool) -> Result<(), Error> {
        let piece = compiler.tokenizer.piece(token);
        self.stage = match std::mem::replace(&mut self.stage, Stage::Prose) {
            Stage::Prose => self.read_prose(piece, is_trigger),
            Stage::Opening(text) => self.open(compiler, [&text, piece].concat()),
            Stage::Name(mut held) => {
                held.take(token, piece)?;
                self.choose_tool(compiler, held)
            }
            Stage::Arguments(mut held) => {
                let goes_on = held.take(token, piece)? && !held.is_complete();
                if goes_on { Stage::Arguments(held) } else { self.end_call() }
            }
            Stage::Loose if self.after_tag(END_CALL, piece).is_some() => self.end_call(),
            Stage::Loose => Stage::Loose,
        };
        Ok(())
    }

    /// None if anything may come next, for as long as no call opens.
    pub fn allowed(&mut self, words: usize) -> Result<Option<Vec<u32>>, Error> {
        match &mut self.stage {
            Stage::Prose | Stage::Loose => Ok(None),
            Stage::Opening(_) => Ok(Some(vec![u32::MAX; words])),
            Stage::Name(held) | Stage::Arguments(held) => held.allowed().map(Some),
        }
    }

    /// What follows `tag`, if `piece` completes it.
    fn after_tag(&mut self, tag: &str, piece: &[u8]) -> Option<String> {
        self.recent += &String::from_utf8_lossy(piece);
        let after = self.recent.split_once(tag).map(|(_, after)| after.to_owned());
        self.recent.drain(..self.recent.ceil_char_boundary(self.recent.len().saturating_sub(tag.len() - 1)));
        after
    }

    fn read_prose(&mut self, piece: &[u8], is_trigger: bool) -> Stage {
        let is_code = self.markdown.is_code_after(" ");
        self.markdown.push(&String::from_utf8_lossy(piece));
        match self.after_tag(CALL, piece) {
            Some(after) if is_trigger && !is_code => Stage::Opening(after.into()),
            _ => Stage::Prose,
        }
    }

    fn open(&mut self, compiler: &Compiler, text: Vec<u8>) -> Stage {
        let body = text.trim_ascii_start();
        if body.is_empty() && text.len() < MAX_BLANKS {
            return Stage::Opening(text);
        }
        if !matches!(body.first(), Some(b'{' | b'<')) {
            self.markdown.push(&String::from_utf8_lossy(&text));
            return Stage::Prose;
        }
        let call = [CALL.as_bytes(), b"\n", body].concat();
        match hold(compiler, Grammar::of_names(&self.tools, self.form), &call) {
            Ok(held) => self.choose_tool(compiler, held),
            Err(cause) => self.let_go("a call", cause),
        }
    }

    /// Goes on to the arguments once the name is whole.
    fn choose_tool(&mut self, compiler: &Compiler, held: Held) -> Stage {
        let text = String::from_utf8_lossy(&held.text[CALL.len()..]);
        let name = match self.form {
            CallForm::Json => text.split_once(": \"").and_then(|(_, rest)| rest.split_once('"')),
            CallForm::Xml => text.split_once('=').and_then(|(_, rest)| rest.split_once('>')),
        };
        let Some((name, _)) = name else { return Stage::Name(held) };
        let Some(tool) = self.tools.iter().find(|tool| tool.name == name) else { return Stage::Loose };
        match hold(compiler, Grammar::of_call(tool, self.form), &held.text) {
            Ok(held) => Stage::Arguments(held),
            Err(cause) => self.let_go(&format!("a call to {name}"), cause),
        }
    }

    /// The request did not ask for a grammar, so it does not fail for want of one.
    fn let_go(&mut self, call: &str, cause: Error) -> Stage {
        self.lapse = Some(format!("{call} is not held to its grammar: {cause}"));
        Stage::Loose
    }

    fn end_call(&mut self) -> Stage {
        self.markdown = Markdown::default();
        self.recent.clear();
        Stage::Prose
    }
}

fn hold(compiler: &Compiler, grammar: Result<Grammar, Error>, text: &[u8]) -> Result<Held, Error> {
    let grammar = grammar?;
    if grammar.is_costly() {
        return Err(Error::Grammar("it is too large to compile in the middle of an answer".into()));
    }
    let mut held = compiler.compile(grammar)?;
    held.take_text(text).map_err(|_| Error::Grammar("the call began in another form".into()))?;
    Ok(held)
}
