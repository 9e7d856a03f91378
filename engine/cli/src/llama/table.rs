//! The tables of llama.cpp's options. `server.txt` describes their form.

const PREFIX: &str = "LLAMA_ARG_";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Obeyed,
    Harmless,
    Refused,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Values {
    Exactly(usize),
    /// On, off or auto, if anything.
    Switch,
}

pub struct Row {
    pub spellings: Vec<&'static str>,
    pub values: Values,
    pub variables: Vec<String>,
    pub neutral: Vec<&'static str>,
    pub verdict: Verdict,
    pub reason: &'static str,
}

pub fn of_server() -> Vec<Row> {
    parse(include_str!("server.txt"))
}

pub fn of_cli() -> Vec<Row> {
    let mut rows = parse(include_str!("cli.txt"));
    let mut shared = of_server();
    shared.retain(|row| rows.iter().all(|own| own.name() != row.name()));
    rows.extend(shared);
    rows
}

fn parse(table: &'static str) -> Vec<Row> {
    let mut rows = Vec::new();
    let (mut verdict, mut reason) = (Verdict::Refused, "");
    for line in table.lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
        match line.split_once(": ") {
            Some(("obeyed", text)) => (verdict, reason) = (Verdict::Obeyed, text),
            Some(("harmless", text)) => (verdict, reason) = (Verdict::Harmless, text),
            Some(("refused", text)) => (verdict, reason) = (Verdict::Refused, text),
            _ => rows.push(Row::parse(line, verdict, reason)),
        }
    }
    rows
}

impl Row {
    fn parse(line: &'static str, verdict: Verdict, reason: &'static str) -> Self {
        let values = Values::Exactly(0);
        let mut row =
            Self { spellings: Vec::new(), values, variables: Vec::new(), neutral: Vec::new(), verdict, reason };
        for word in line.split_whitespace() {
            match word.chars().next() {
                Some('-') => row.spellings.push(word),
                Some('=') => row.values = Values::Exactly(word.len()),
                Some('?') => row.values = Values::Switch,
                Some('(') => row.neutral.push(word.trim_matches(['(', ')'])),
                _ => row.variables.push(word.replace('$', PREFIX)),
            }
        }
        row
    }

    pub fn name(&self) -> &'static str {
        self.spellings[0]
    }

    /// Whether the two are one option, or the two sides of one switch.
    pub fn overrides(&self, other: &Self) -> bool {
        let switch = |row: &Self| row.variables.first().map(|variable| variable.replacen("_NO_", "_", 1));
        self.name() == other.name() || switch(self).is_some() && switch(self) == switch(other)
    }

    /// Numbers are compared as numbers, and an empty value asks for nothing.
    pub fn is_neutral(&self, value: &str) -> bool {
        let same_number = |neutral: &str| neutral.parse::<f64>().is_ok_and(|number| value.parse() == Ok(number));
        value.is_empty() || self.neutral.iter().any(|&neutral| neutral == value || same_number(neutral))
    }
}

/// The variable of the other side of a switch.
pub fn opposite(variable: &str) -> String {
    let name = variable.strip_prefix(PREFIX).unwrap_or(variable);
    name.strip_prefix("NO_").map_or_else(|| format!("{PREFIX}NO_{name}"), |name| format!("{PREFIX}{name}"))
}

pub fn is_of_llama(variable: &str) -> bool {
    variable.starts_with(PREFIX)
}
