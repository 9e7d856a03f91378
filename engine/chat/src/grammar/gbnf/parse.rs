//! Reads GBNF, llama.cpp's notation for grammars.

use std::fmt::Display;

use crate::Error;

const MAX_NESTING: usize = 32;
const MAX_REPETITIONS: usize = 100_000;

pub enum Expression<'a> {
    /// One character that is in these ranges or, if negated, outside them.
    Character {
        ranges: Vec<(char, char)>,
        negated: bool,
    },
    Rule(&'a str),
    Sequence(Vec<Self>),
    Alternatives(Vec<Self>),
    Repeat {
        inner: Box<Self>,
        least: usize,
        most: Option<usize>,
    },
}

/// The rules, each with its name, in the text's order.
pub fn parse(text: &str) -> Result<Vec<(&str, Expression<'_>)>, Error> {
    let mut reader = Reader { text, rest: text.trim_start_matches('\u{feff}') };
    let mut rules = Vec::new();
    reader.skip_blanks(true);
    while !reader.rest.is_empty() {
        let name = reader.name().ok_or_else(|| reader.error("expected the name of a rule"))?;
        reader.skip_blanks(false);
        reader.expect("::=")?;
        reader.skip_blanks(true);
        rules.push((name, reader.alternatives(0)?));
        if !reader.rest.is_empty() && !reader.rest.starts_with(['\r', '\n']) {
            return Err(reader.error("expected the end of the line"));
        }
        reader.skip_blanks(true);
    }
    Ok(rules)
}

struct Reader<'a> {
    text: &'a str,
    rest: &'a str,
}

impl<'a> Reader<'a> {
    fn error(&self, problem: impl Display) -> Error {
        let line = 1 + self.text[..self.text.len() - self.rest.len()].matches('\n').count();
        Error::Gbnf(format!("line {line}: {problem}"))
    }

    fn take(&mut self, word: &str) -> bool {
        self.rest.strip_prefix(word).map(|rest| self.rest = rest).is_some()
    }

    fn expect(&mut self, word: &str) -> Result<(), Error> {
        if self.take(word) { Ok(()) } else { Err(self.error(format!("expected {word}"))) }
    }

    fn take_while(&mut self, wanted: impl Fn(char) -> bool) -> &'a str {
        let (taken, rest) = self.rest.split_at(self.rest.find(|letter| !wanted(letter)).unwrap_or(self.rest.len()));
        self.rest = rest;
        taken
    }

    /// Comments are blanks. A line break is one only where the rule cannot end.
    fn skip_blanks(&mut self, line_breaks: bool) {
        loop {
            self.take_while(|letter| matches!(letter, ' ' | '\t') || line_breaks && matches!(letter, '\r' | '\n'));
            if !self.take("#") {
                return;
            }
            self.take_while(|letter| !matches!(letter, '\r' | '\n'));
        }
    }

    fn name(&mut self) -> Option<&'a str> {
        Some(self.take_while(|letter| letter.is_ascii_alphanumeric() || letter == '-')).filter(|name| !name.is_empty())
    }

    fn alternatives(&mut self, depth: usize) -> Result<Expression<'a>, Error> {
        let mut options = vec![self.sequence(depth)?];
        while self.take("|") {
            self.skip_blanks(true);
            options.push(self.sequence(depth)?);
        }
        Ok(Expression::Alternatives(options))
    }

    fn sequence(&mut self, depth: usize) -> Result<Expression<'a>, Error> {
        let mut items = Vec::new();
        while let Some(mut item) = self.item(depth)? {
            self.skip_blanks(depth > 0);
            let mut nesting = depth;
            while let Some((least, most)) = self.repetition()? {
                nesting = self.deeper(nesting)?;
                item = Expression::Repeat { inner: item.into(), least, most };
                self.skip_blanks(depth > 0);
            }
            items.push(item);
        }
        Ok(Expression::Sequence(items))
    }

    fn deeper(&self, depth: usize) -> Result<usize, Error> {
        if depth == MAX_NESTING {
            return Err(self.error(format!("it is nested over {MAX_NESTING} levels deep")));
        }
        Ok(depth + 1)
    }

    fn item(&mut self, depth: usize) -> Result<Option<Expression<'a>>, Error> {
        let item = if self.take("\"") {
            let mut letters = Vec::new();
            while !self.take("\"") {
                let letter = self.character()?;
                letters.push(Expression::Character { ranges: vec![(letter, letter)], negated: false });
            }
            Expression::Sequence(letters)
        } else if self.take("[") {
            self.class()?
        } else if self.take(".") {
            Expression::Character { ranges: Vec::new(), negated: true }
        } else if self.take("(") {
            self.skip_blanks(true);
            let inner = self.alternatives(self.deeper(depth)?)?;
            self.expect(")")?;
            inner
        } else if self.rest.starts_with(['<', '!']) {
            return Err(self.error("rules that match tokens are not supported; match their text"));
        } else {
            return Ok(self.name().map(Expression::Rule));
        };
        Ok(Some(item))
    }

    fn class(&mut self) -> Result<Expression<'a>, Error> {
        let negated = self.take("^");
        let mut ranges = Vec::new();
        while !self.take("]") {
            let first = self.character()?;
            let is_range = !self.rest.starts_with("-]") && self.take("-");
            ranges.push((first, if is_range { self.character()? } else { first }));
        }
        Ok(Expression::Character { ranges, negated })
    }

    fn character(&mut self) -> Result<char, Error> {
        let escaped = self.take("\\");
        let letter = self.rest.chars().next().ok_or_else(|| self.error("the text ends too soon"))?;
        self.rest = &self.rest[letter.len_utf8()..];
        match letter {
            _ if !escaped => Ok(letter),
            'x' => self.code_point(2),
            'u' => self.code_point(4),
            'U' => self.code_point(8),
            't' => Ok('\t'),
            'r' => Ok('\r'),
            'n' => Ok('\n'),
            '\\' | '"' | '[' | ']' | '-' => Ok(letter),
            _ => Err(self.error(format!("\\{letter} is not an escape"))),
        }
    }

    fn code_point(&mut self, digits: usize) -> Result<char, Error> {
        let hex = self.rest.get(..digits).filter(|hex| hex.bytes().all(|byte| byte.is_ascii_hexdigit()));
        let letter = hex.and_then(|hex| char::from_u32(u32::from_str_radix(hex, 16).ok()?));
        let letter =
            letter.ok_or_else(|| self.error(format!("expected a character as {digits} hexadecimal digits")))?;
        self.rest = &self.rest[digits..];
        Ok(letter)
    }

    fn repetition(&mut self) -> Result<Option<(usize, Option<usize>)>, Error> {
        for (sign, bounds) in [("*", (0, None)), ("+", (1, None)), ("?", (0, Some(1)))] {
            if self.take(sign) {
                return Ok(Some(bounds));
            }
        }
        if !self.take("{") {
            return Ok(None);
        }
        let least = self.count()?.ok_or_else(|| self.error("expected a number"))?;
        let most = if self.take(",") { self.count()? } else { Some(least) };
        self.expect("}")?;
        if most.is_some_and(|most| most < least) {
            return Err(self.error("a repetition's upper bound is below its lower one"));
        }
        Ok(Some((least, most)))
    }

    fn count(&mut self) -> Result<Option<usize>, Error> {
        self.skip_blanks(true);
        let digits = self.take_while(|letter| letter.is_ascii_digit());
        self.skip_blanks(true);
        match digits.parse() {
            _ if digits.is_empty() => Ok(None),
            Ok(count @ ..=MAX_REPETITIONS) => Ok(Some(count)),
            _ => Err(self.error(format!("a count is over {MAX_REPETITIONS}"))),
        }
    }
}
