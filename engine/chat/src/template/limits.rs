//! What a template may cost. It comes with a downloaded file, and minijinja compiles, prints and drops by recursion.

use std::io;

use minijinja::machinery::{Token, tokenize};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::ValueKind;
use minijinja::{State, Value};
use serde_json::Value as Json;

use super::failure;

const MAX_SOURCE_BYTES: usize = 1 << 20;
/// Names, literals and operators. A chain of operators is compiled by recursion, and so are nested brackets printed.
const MAX_SOURCE_TOKENS: usize = 50_000;
const STACK_BYTES_A_TOKEN: usize = 2 << 10;
/// Has room for macros that call themselves until minijinja stops them.
const BASE_STACK_BYTES: usize = 8 << 20;
const MAX_STORED_DEPTH: usize = 256;
const MAX_OUTPUT_BYTES: usize = 32 << 20;

/// One unit of fuel pays for an instruction or for 64 bytes of data, so fuel bounds both time and memory.
const BASE_FUEL: u64 = 1_000_000;
const FUEL_A_VALUE: u64 = 200;
const MAX_FUEL: u64 = 10_000_000;

/// The name under which [`storable`] is a filter.
pub const STORABLE: &str = "_storable";

/// A source that may be compiled.
pub struct Checked {
    pub source: String,
    pub stack_bytes: usize,
}

/// Refuses a source that is too large. In the rest, `set ns.x = VALUE` becomes `set ns.x = (VALUE) | _storable`.
pub fn check(source: &str, syntax: SyntaxConfig) -> Result<Checked, minijinja::Error> {
    if source.len() > MAX_SOURCE_BYTES {
        return Err(failure(format!("it is over {} MiB", MAX_SOURCE_BYTES >> 20)));
    }
    let tokens: Vec<_> = tokenize(source, false, syntax).take(MAX_SOURCE_TOKENS + 1).collect::<Result<_, _>>()?;
    if tokens.len() > MAX_SOURCE_TOKENS {
        return Err(failure(format!("it has over {MAX_SOURCE_TOKENS} names, literals and operators")));
    }

    let mut guarded = String::new();
    let mut copied = 0;
    for tag in tokens.split(|(token, _)| matches!(token, Token::BlockStart | Token::BlockEnd)) {
        let [(Token::Ident("set"), _), .., (_, last)] = tag else { continue };
        let is_target = |token: &Token| {
            matches!(token, Token::Ident(_) | Token::Dot | Token::Comma | Token::ParenOpen | Token::ParenClose)
        };
        let (target, rest) = tag.split_at(tag.iter().take_while(|(token, _)| is_target(token)).count());
        let [(Token::Assign, sign), _, ..] = rest else { continue };
        if target.iter().any(|(token, _)| matches!(token, Token::Dot)) {
            let (start, end) = (sign.end_offset as usize, last.end_offset as usize);
            guarded += &format!("{} ({}) | {STORABLE}", &source[copied..start], &source[start..end]);
            copied = end;
        }
    }
    guarded += &source[copied..];
    Ok(Checked { source: guarded, stack_bytes: BASE_STACK_BYTES + tokens.len() * STACK_BYTES_A_TOKEN })
}

/// Only through a namespace can a loop build a value that holds itself, or one of any depth.
pub fn storable(state: &State, value: Value) -> Result<Value, minijinja::Error> {
    check_stored(state, &value, 0).map(|()| value)
}

fn check_stored(state: &State, value: &Value, depth: usize) -> Result<(), minijinja::Error> {
    let Some(object) = value.as_object() else { return Ok(()) };
    if object.type_name().ends_with("::Namespace") {
        return Err(failure("a namespace cannot be stored in a namespace"));
    }
    if depth == MAX_STORED_DEPTH {
        return Err(failure(format!("a value is nested over {MAX_STORED_DEPTH} levels deep")));
    }
    for item in value.try_iter().into_iter().flatten() {
        state.consume_fuel(1)?;
        check_stored(state, &item, depth + 1)?;
        if value.kind() == ValueKind::Map {
            check_stored(state, &value.get_item(&item)?, depth + 1)?;
        }
    }
    Ok(())
}

/// A rendering may cost in proportion to what it is given.
pub fn fuel<'a>(variables: impl Iterator<Item = &'a Json>) -> u64 {
    (BASE_FUEL + variables.map(allowance).sum::<u64>()).min(MAX_FUEL)
}

fn allowance(value: &Json) -> u64 {
    let inner = match value {
        Json::String(text) => text.len() as u64,
        Json::Array(items) => items.iter().map(allowance).sum(),
        Json::Object(entries) => entries.iter().map(|(key, value)| key.len() as u64 + allowance(value)).sum(),
        _ => 0,
    };
    FUEL_A_VALUE + inner
}

/// Text that fails to grow past the limit.
#[derive(Default)]
pub struct Output(pub Vec<u8>);

impl io::Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > MAX_OUTPUT_BYTES {
            return Err(io::Error::other(format!("its output is over {} MiB", MAX_OUTPUT_BYTES >> 20)));
        }
        self.0.extend_from_slice(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
