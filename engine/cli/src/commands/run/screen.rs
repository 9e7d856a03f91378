//! How text reaches the user. A pipe gets the model's text exactly. A terminal gets its thinking dimmed, and no
//! character that it would obey.

use std::io::{self, IsTerminal, Write};

use console::style;
use pronghorn_chat::{AnswerParser, Kind, Next, Parts, Place};

/// Unicode's pictures of the control characters, such as ␛, start here in the order of ASCII.
const CONTROL_PICTURES: u32 = 0x2400;

/// One answer, as it streams to stdout.
pub struct Screen {
    parser: AnswerParser,
    answer: Parts,
    is_terminal: bool,
}

impl Screen {
    pub fn new(place: Place) -> Self {
        Self { parser: AnswerParser::new(place), answer: Parts::default(), is_terminal: io::stdout().is_terminal() }
    }

    pub fn write(&mut self, text: &str, next: Next) -> io::Result<()> {
        let mut out = io::stdout().lock();
        let parts = self.parser.push(text, next);
        if !self.is_terminal {
            write!(out, "{text}")?;
        } else if !console::colors_enabled() {
            // With nothing dimmed, only the model's own tags tell its thinking from its answer.
            write!(out, "{}", printable(text))?;
        } else {
            let mut was_thinking = self.answer.0.last().is_some_and(|(kind, _)| *kind == Kind::Reasoning);
            for (kind, text) in &parts.0 {
                let is_thinking = *kind == Kind::Reasoning;
                let text = printable(text);
                match (was_thinking, is_thinking) {
                    (_, true) => write!(out, "{}", style(text).dim())?,
                    (true, false) => write!(out, "\n\n{text}")?,
                    (false, false) => write!(out, "{text}")?,
                }
                was_thinking = is_thinking;
            }
        }
        self.answer.append(&parts);
        out.flush()
    }

    /// Ends the line, and returns all that was written.
    pub fn finish(self) -> io::Result<Parts> {
        writeln!(io::stdout())?;
        Ok(self.answer)
    }
}

/// The program's own words, which go to stderr.
pub fn note(text: &str) -> io::Result<()> {
    writeln!(io::stderr(), "{}", style(printable(text)).for_stderr().cyan())
}

/// Makes control characters visible, but for line breaks and tabs. A carriage return would hide what is before it.
fn printable(text: &str) -> String {
    let visible = |letter: char| match letter {
        '\n' | '\t' => letter,
        '\0'..' ' => char::from_u32(CONTROL_PICTURES + u32::from(letter)).unwrap_or(char::REPLACEMENT_CHARACTER),
        _ if letter.is_control() => char::REPLACEMENT_CHARACTER,
        _ => letter,
    };
    text.chars().map(visible).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn control_characters_become_pictures() {
        assert_eq!(super::printable("a\x1b]0;b\x07\r\u{9b}\x7f\té\n"), "a␛]0;b␇␍��\té\n");
    }
}
