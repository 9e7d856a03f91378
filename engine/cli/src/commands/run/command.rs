//! What a line typed in the interactive chat asks for.

use std::borrow::Cow;
use std::path::PathBuf;
use std::sync::LazyLock;

use anyhow::{Context, Result, bail, ensure};
use regex::Regex;

static ESCAPE: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\\([ [:punct:]])").expect("the pattern is valid"));

pub const HELP: &str = "\
/clear          start a new conversation, with the same system prompt
/system [TEXT]  set the system prompt, or show it; /system none removes it
/think on|off   whether the model thinks before it answers
/image FILE     show the model a picture with the next message
/save FILE      write the conversation, as the chat page exports it
/load FILE      go on with a saved conversation
/exit           leave, as Ctrl-D does
Alt-Enter starts a new line, Up and Ctrl-R recall earlier messages, and Ctrl-C stops an answer.";

#[derive(Debug, PartialEq)]
pub enum Command<'a> {
    Say(&'a str),
    Help,
    Clear,
    ShowSystem,
    SetSystem(Option<&'a str>),
    Think(bool),
    Image(PathBuf),
    Save(PathBuf),
    Load(PathBuf),
    Exit,
}

impl<'a> Command<'a> {
    /// Only a slash and letters make a command, so `/etc/hosts is empty` and `// a comment` are messages.
    pub fn parse(line: &'a str) -> Result<Self> {
        let (word, rest) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
        let is_name = |name: &&str| *name == "?" || !name.is_empty() && name.chars().all(|c| c.is_ascii_alphabetic());
        let Some(name) = word.strip_prefix('/').filter(is_name) else { return Ok(Self::Say(line)) };
        let argument = rest.trim();
        Ok(match (name.to_ascii_lowercase().as_str(), argument) {
            ("help" | "?", _) => Self::Help,
            ("clear", "") => Self::Clear,
            ("exit" | "quit" | "bye", "") => Self::Exit,
            ("clear" | "exit" | "quit" | "bye", _) => bail!("{word} takes nothing after it"),
            ("system", "") => Self::ShowSystem,
            ("system", "none") => Self::SetSystem(None),
            ("system", text) => Self::SetSystem(Some(text)),
            ("think", _) if argument.eq_ignore_ascii_case("on") => Self::Think(true),
            ("think", _) if argument.eq_ignore_ascii_case("off") => Self::Think(false),
            ("think", _) => bail!("/think takes on or off"),
            ("image", _) => Self::Image(path(argument)?),
            ("save", _) => Self::Save(path(argument)?),
            ("load", _) => Self::Load(path(argument)?),
            _ => bail!("there is no command {word}; see /help, or put a space first to send it as a message"),
        })
    }
}

/// As people type one, or as a terminal writes a file that is dropped on it: perhaps in quotes or with backslashes before
/// its spaces and punctuation, and perhaps from `~/`.
fn path(text: &str) -> Result<PathBuf> {
    let unquoted = ['"', '\''].into_iter().find_map(|quote| text.strip_prefix(quote)?.strip_suffix(quote));
    let text = unquoted.map_or_else(|| ESCAPE.replace_all(text, "$1"), Cow::from);
    ensure!(!text.is_empty(), "name a file after the command");
    match text.strip_prefix("~/") {
        Some(rest) => Ok(std::env::home_dir().context("there is no home folder")?.join(rest)),
        None => Ok(text.as_ref().into()),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn commands_are_told_from_messages() {
        for line in ["/etc/hosts is empty", "// a comment", " /clear", "/", "1/2"] {
            assert_eq!(Command::parse(line).unwrap(), Command::Say(line));
        }
        assert_eq!(
            Command::parse("/system Be brief.\nBe kind. ").unwrap(),
            Command::SetSystem(Some("Be brief.\nBe kind."))
        );
        assert_eq!(Command::parse("/Think OFF").unwrap(), Command::Think(false));
        assert_eq!(Command::parse(r"/load /a\ b/c\(1\).json").unwrap(), Command::Load("/a b/c(1).json".into()));
        assert_eq!(Command::parse("/load '/a b/c.json' ").unwrap(), Command::Load("/a b/c.json".into()));
        for (line, cause) in [("/claer", "no command /claer"), ("/save", "name a file"), ("/clear it", "takes nothing")]
        {
            assert!(Command::parse(line).unwrap_err().to_string().contains(cause), "{line}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(22), ..ProptestConfig::default() })]

        #[test]
        fn a_message_is_never_changed(line in "(/|/save |/system| |\n|'|~/|\\PC){0,8}") {
            match Command::parse(&line) {
                Ok(Command::Say(text)) => prop_assert_eq!(text, &line),
                _ => prop_assert!(line.starts_with('/')),
            }
        }
    }
}
