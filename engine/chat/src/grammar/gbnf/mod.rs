//! From GBNF to Lark.
//!
//! GBNF has no lexer, and llguidance's takes the longest match and never goes back. So to keep the language exactly,
//! a grammar with no recursion becomes one lexeme, and in any other each character is a lexeme, which is slower.

mod parse;

use std::collections::HashMap;

use super::Rules;
use crate::Error;
use parse::{Expression, parse};

const MAX_TEXT_BYTES: usize = 256 << 10;
/// How far rules may lead through one another inside one lexeme, which llguidance works on by recursion.
const MAX_LEXEME_DEPTH: usize = 128;
const STACK_BYTES_A_TEXT_BYTE: usize = 512;

struct Translator<'a> {
    /// Of two rules with one name, the later counts.
    indices: HashMap<&'a str, usize>,
    rules: &'a [(&'a str, Expression<'a>)],
    is_one_lexeme: bool,
}

pub fn write(text: &str, out: &mut Rules) -> Result<(), Error> {
    if text.len() > MAX_TEXT_BYTES {
        return Err(Error::Gbnf(format!("it is over {} KiB", MAX_TEXT_BYTES >> 10)));
    }
    let rules = parse(text)?;
    let indices = rules.iter().enumerate().map(|(index, rule)| (rule.0, index)).collect();
    let mut translator = Translator { indices, rules: &rules, is_one_lexeme: false };
    let root = Expression::Rule("root");
    translator.is_one_lexeme = translator.height(&root, 0, &mut HashMap::new()).is_some();

    out.stack_bytes = text.len() * STACK_BYTES_A_TEXT_BYTE;
    out.define("start", translator.lark(&root)?)?;
    for (name, expression) in &rules {
        if std::ptr::eq(expression, &rules[translator.indices[name]].1) {
            out.define(&translator.lark(&Expression::Rule(name))?, translator.lark(expression)?)?;
        }
    }
    Ok(())
}

impl Translator<'_> {
    /// How deep `expression` goes through its rules. None if that is too deep for a lexeme, as recursion is.
    fn height(&self, expression: &Expression, depth: usize, known: &mut HashMap<usize, usize>) -> Option<usize> {
        if depth > MAX_LEXEME_DEPTH {
            return None;
        }
        let inner = match expression {
            Expression::Character { .. } => 0,
            Expression::Repeat { inner, .. } => self.height(inner, depth + 1, known)?,
            Expression::Sequence(items) | Expression::Alternatives(items) => {
                items.iter().try_fold(0, |most, item| Some(most.max(self.height(item, depth + 1, known)?)))?
            }
            Expression::Rule(name) => {
                let index = *self.indices.get(name)?;
                let height =
                    known.get(&index).copied().or_else(|| self.height(&self.rules[index].1, depth + 1, known))?;
                *known.entry(index).or_insert(height)
            }
        };
        Some(inner + 1).filter(|&height| height <= MAX_LEXEME_DEPTH)
    }

    fn lark(&self, expression: &Expression) -> Result<String, Error> {
        let join = |items: &[Expression], separator: &str| {
            let items = items.iter().map(|item| self.lark(item)).collect::<Result<Vec<_>, _>>()?;
            Ok::<_, Error>(if items.is_empty() { "\"\"".into() } else { items.join(separator) })
        };
        let grouped = |text: String| format!("({text})");
        Ok(match expression {
            Expression::Character { ranges, negated } => class(ranges, *negated),
            Expression::Sequence(items) => join(items, " ")?,
            Expression::Alternatives(options) if options.len() == 1 => join(options, "")?,
            Expression::Alternatives(options) => grouped(join(options, " | ")?),
            Expression::Repeat { most: Some(0), .. } => "\"\"".into(),
            Expression::Repeat { inner, least, most } => {
                let most = most.map_or(String::new(), |most| most.to_string());
                format!("{}{{{least},{most}}}", grouped(self.lark(inner)?))
            }
            Expression::Rule(name) => {
                let index =
                    self.indices.get(name).ok_or_else(|| Error::Gbnf(format!("there is no rule {name:.100}")))?;
                format!("{}_{index}", if self.is_one_lexeme { "LEXEME" } else { "rule" })
            }
        })
    }
}

fn class(ranges: &[(char, char)], negated: bool) -> String {
    let range = |&(first, last): &(char, char)| match (u32::from(first), u32::from(last)) {
        (first, last) if first == last => format!(r"\x{{{first:x}}}"),
        (first, last) => format!(r"\x{{{first:x}}}-\x{{{last:x}}}"),
    };
    let members: String = ranges.iter().filter(|(first, last)| first <= last).map(range).collect();
    match (members.is_empty(), negated) {
        (true, true) => "/(?s:.)/".into(),
        (true, false) => r"/[^\s\S]/".into(),
        (false, true) => format!("/[^{members}]/"),
        (false, false) => format!("/[{members}]/"),
    }
}
