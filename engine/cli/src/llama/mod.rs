//! Takes a command line and variables that were written for llama-server or llama-cli.
//!
//! A table gives each of their options a verdict. The obeyed ones go on to clap, in its spelling. The harmless ones are
//! dropped with one line in the log, and the refused ones stop the start with one message.

mod table;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};

use clap::{Arg, Command};

use table::{Row, Values, Verdict};

const ON: [&str; 7] = ["on", "enabled", "true", "1", "yes", "y", "t"];
const OFF: [&str; 7] = ["off", "disabled", "false", "0", "no", "n", "f"];
/// Two ways to set one thing. A command line may have only one of them, and it overrides the other's variable.
const RIVALS: [[&str; 2]; 3] =
    [["--model", "--hf-repo"], ["--chat-template", "--chat-template-file"], ["--spec-synth-len", "--spec-synth-rates"]];
/// Options that are whole commands here.
const COMMANDS: [(&str, &[&str]); 2] = [("--cache-list", &["list"]), ("--completion-bash", &["completions", "bash"])];
const ONLY_SERVE: &str = "Only `serve` takes it.";
const NOT_TAKEN: &str = "This command does not take it; see `--help`.";
const UNKNOWN: &str = "Neither llama.cpp nor this command has it; see `--help`.";
const NOT_A_SWITCH: &str = "It must be on or off.";
const NO_VALUE: &str = "It needs a value.";

pub type Variables = BTreeMap<String, OsString>;

#[derive(Default)]
pub struct Translation {
    /// For clap.
    pub words: Vec<OsString>,
    pub ignored: Vec<String>,
    pub unknown_variables: Vec<String>,
    /// Those that another option on the command line overrides, so that clap must not read them.
    overridden_variables: Vec<String>,
    /// Each with its way out.
    refused: Vec<(String, &'static str)>,
}

/// One use of an option.
struct Given<'a> {
    row: &'a Row,
    values: Vec<OsString>,
    /// None if it is on the command line.
    variable: Option<&'a str>,
}

/// `words` start with the program's name. Only `serve` and `run` have their options translated.
pub fn translate(mut cli: Command, words: Vec<OsString>, variables: &Variables) -> Translation {
    cli.build();
    let at = words.iter().skip(1).position(|word| !word.as_encoded_bytes().starts_with(b"-")).map_or(0, |at| at + 1);
    let (rows, command) = match words.get(at).and_then(|name| cli.find_subcommand(name)) {
        Some(command) if command.get_name() == "serve" => (table::of_server(), command),
        Some(command) if command.get_name() == "run" => (table::of_cli(), command),
        Some(command) => return of_other_command(command, words),
        None => return Translation { words, ..Translation::default() },
    };
    let mut translation = Translation { words: words[..=at].to_vec(), ..Translation::default() };
    let mut uses = translation.read_variables(command, &rows, variables);
    let others = translation.read_words(command, &rows, &words[at + 1..], &mut uses);
    let typed_rows = uses.iter().filter(|given| given.variable.is_none()).map(|given| given.row);
    translation.overridden_variables = rivals_variables(&rows, typed_rows);

    // What comes later wins, so the command line wins over the variables. Uses of one obeyed option may add up.
    let is_overridden = |index: usize| {
        let given: &Given = &uses[index];
        let adds_to = |later: &Given| given.row.verdict == Verdict::Obeyed && later.row.name() == given.row.name();
        uses[index + 1..].iter().any(|later| later.row.overrides(given.row) && !adds_to(later))
    };
    let standing: Vec<_> = (0..uses.len()).filter(|&index| !is_overridden(index)).map(|index| &uses[index]).collect();
    for row in &rows {
        standing
            .iter()
            .filter(|given| given.row.name() == row.name())
            .for_each(|given| translation.judge(command, given));
    }
    translation.words.extend(others);
    if let Some((_, command)) = COMMANDS.iter().find(|(name, _)| uses.iter().any(|given| given.row.name() == *name)) {
        translation.words.splice(1.., command.iter().map(OsString::from));
    }
    translation
}

/// Takes out and refuses llama-server's one-dash flags that the command lacks, since clap would read `-cmoe` as `-c moe`.
fn of_other_command(command: &Command, words: Vec<OsString>) -> Translation {
    let rows = table::of_server();
    let is_misread = |flag: &str| {
        let name = flag.strip_prefix('-').filter(|name| name.len() > 1 && !name.starts_with('-'));
        name.is_some_and(|name| command.get_arguments().flat_map(long_names).all(|long| long != name))
    };
    let typed_rows = rows.iter().filter(|row| words.iter().any(|word| row.spellings.iter().any(|flag| word == flag)));
    let mut translation =
        Translation { overridden_variables: rivals_variables(&rows, typed_rows), ..Translation::default() };
    let mut words = words.into_iter().peekable();
    while let Some(word) = words.next() {
        let flag = word.to_str().filter(|flag| is_misread(flag)).unwrap_or_default();
        let Some(row) = rows.iter().find(|row| row.spellings.contains(&flag)) else {
            translation.words.push(word);
            continue;
        };
        translation.refused.push((flag.into(), NOT_TAKEN));
        words.next_if(|next| row.values != Values::Exactly(0) && !next.as_encoded_bytes().starts_with(b"-"));
    }
    translation
}

fn rivals_variables<'a>(rows: &[Row], typed_rows: impl Iterator<Item = &'a Row>) -> Vec<String> {
    let rivals = typed_rows.flat_map(|typed| rows.iter().filter(move |row| is_rival(typed, row)));
    rivals.flat_map(|row| row.variables.clone()).collect()
}

/// Whether two different options set the same thing.
fn is_rival(a: &Row, b: &Row) -> bool {
    let are_listed = RIVALS.iter().any(|pair| pair.contains(&a.name()) && pair.contains(&b.name()));
    a.name() != b.name() && (are_listed || a.overrides(b))
}

/// clap's declaration of an option, under any of its spellings.
fn declared<'a>(command: &'a Command, row: &Row) -> Option<&'a Arg> {
    let is_spelt = |long: &str| row.spellings.iter().any(|spelling| spelling.strip_prefix("--") == Some(long));
    command.get_arguments().find(|arg| long_names(arg).any(is_spelt))
}

fn long_names(arg: &Arg) -> impl Iterator<Item = &str> {
    arg.get_long().into_iter().chain(arg.get_all_aliases().unwrap_or_default())
}

fn switch(value: &OsStr) -> Option<bool> {
    let is_among = |words: [&str; 7]| words.iter().any(|word| value.eq_ignore_ascii_case(word));
    if is_among(ON) { Some(true) } else { (is_among(OFF) || value.is_empty()).then_some(false) }
}

/// For clap, so that it takes the same words.
pub fn parse_switch(value: &str) -> Result<bool, &'static str> {
    switch(value.as_ref()).filter(|_| !value.is_empty()).ok_or("expected on or off")
}

impl Translation {
    pub fn without_overridden_variables(&self, cli: Command) -> Command {
        let is_overridden =
            |arg: &Arg| self.overridden_variables.iter().any(|name| arg.get_env() == Some(name.as_ref()));
        cli.mut_subcommands(|command| command.mut_args(|arg| if is_overridden(&arg) { arg.env(None) } else { arg }))
    }

    fn read_variables<'a>(&mut self, command: &Command, rows: &'a [Row], variables: &'a Variables) -> Vec<Given<'a>> {
        let row_of = |variable: &str| rows.iter().find(|row| row.variables.iter().any(|known| known == variable));
        let mut uses = Vec::new();
        for (variable, value) in variables {
            if command.get_arguments().any(|arg| arg.get_env() == Some(variable.as_ref())) {
                continue;
            }
            let Some(row) = row_of(variable) else {
                let is_unknown = table::is_of_llama(variable) && command.get_name() == "serve";
                self.unknown_variables.extend(is_unknown.then(|| variable.clone()));
                continue;
            };
            let given = |row, values| Given { row, values, variable: Some(variable) };
            match (row.values, switch(value)) {
                (Values::Exactly(0), Some(true)) => uses.push(given(row, Vec::new())),
                (Values::Exactly(0), Some(false)) if value.is_empty() => {}
                (Values::Exactly(0), Some(false)) => {
                    uses.extend(row_of(&table::opposite(variable)).map(|row| given(row, Vec::new())))
                }
                (Values::Exactly(0), None) => self.refused.push((variable.clone(), NOT_A_SWITCH)),
                _ if value.is_empty() => {}
                _ => uses.push(given(row, vec![value.clone()])),
            }
        }
        uses
    }

    /// Adds the table's options to `uses`, and returns the other words.
    fn read_words<'a>(
        &mut self,
        command: &Command,
        rows: &'a [Row],
        words: &[OsString],
        uses: &mut Vec<Given<'a>>,
    ) -> Vec<OsString> {
        let mut others = Vec::new();
        let mut words = words.iter().peekable();
        while let Some(word) = words.next() {
            let text = word.to_str().unwrap_or_default();
            let (flag, attached) = text.split_once('=').map_or((text, None), |(flag, value)| (flag, Some(value)));
            let name = flag.trim_start_matches('-').replace('_', "-");
            // Either number of dashes will do for a name of several letters.
            let is_spelt =
                |spelling: &&str| *spelling == flag || name.len() > 1 && spelling.trim_start_matches('-') == name;
            let Some(row) = rows.iter().find(|row| flag.starts_with('-') && row.spellings.iter().any(is_spelt)) else {
                let is_ours = command.get_arguments().flat_map(long_names).any(|long| long == name);
                // clap would read `-cms` as `-c ms`.
                let is_word =
                    name.len() > 1 && name.chars().all(|letter| letter.is_ascii_alphabetic() || letter == '-');
                if flag.starts_with('-') && !flag.starts_with("--") && is_word && !is_ours {
                    self.refused.push((flag.into(), UNKNOWN));
                    words.next_if(|next| !next.as_encoded_bytes().starts_with(b"-"));
                } else {
                    others.push(word.clone());
                }
                continue;
            };
            let mut values: Vec<OsString> = attached.map(OsString::from).into_iter().collect();
            match row.values {
                Values::Exactly(count) => {
                    values.extend(words.by_ref().take(count.saturating_sub(values.len())).cloned());
                    if values.len() < count {
                        self.refused.push((row.name().into(), NO_VALUE));
                        continue;
                    }
                }
                Values::Switch if values.is_empty() => values
                    .extend(words.next_if(|next| *next == "-1" || !next.as_encoded_bytes().starts_with(b"-")).cloned()),
                Values::Switch => {}
            }
            uses.push(Given { row, values, variable: None });
        }
        others
    }

    fn judge(&mut self, command: &Command, Given { row, values, variable }: &Given) {
        let shown = variable.unwrap_or(row.name()).to_owned();
        // The variables of a server may be set in a shell where `run` is used too.
        let is_for_server = variable.is_some() && command.get_name() == "run";
        let is_neutral = values.first().and_then(|value| value.to_str()).is_some_and(|value| row.is_neutral(value));
        match (row.verdict, declared(command, row).and_then(Arg::get_long)) {
            (Verdict::Obeyed, Some(long)) => {
                let mut word = OsString::from(format!("--{long}"));
                values.iter().for_each(|value| word.extend([OsStr::new("="), value]));
                self.words.push(word);
            }
            (Verdict::Obeyed, None) if COMMANDS.iter().any(|(name, _)| *name == row.name()) => {}
            (Verdict::Harmless, _) => self.ignored.push(shown),
            _ if is_neutral || is_for_server => self.ignored.push(shown),
            (Verdict::Obeyed, None) => self.refused.push((shown, ONLY_SERVE)),
            (Verdict::Refused, _) => self.refused.push((shown, row.reason)),
        }
    }

    /// A line for each way out, with the options that it is for.
    pub fn refusals(&self) -> Vec<String> {
        let line = |group: &[(String, &str)]| {
            let names: Vec<_> = group.iter().map(|(name, _)| name.as_str()).collect();
            format!("{}: {}", names.join(", "), group[0].1)
        };
        self.refused.chunk_by(|a, b| a.1 == b.1).map(line).collect()
    }
}
