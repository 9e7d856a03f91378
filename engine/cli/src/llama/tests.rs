use std::fmt::Write;
use std::fs;

use clap::{CommandFactory, Parser};
use regex::Regex;

use super::*;
use crate::Cli;

const PINNED: &str = "../../target/oracles/llama.cpp/common/arg.cpp";
const PAGE: &str = "../../docs/moving.md";
const TABLE_HEAD: &str = "| Verdict | Options | Why, or the way out |\n|---|---|---|\n";

fn translated(line: &str, variables: &[(&str, &str)]) -> Translation {
    let variables = variables.iter().map(|&(name, value)| (name.into(), value.into())).collect();
    translate(Cli::command(), format!("pronghorn {line}").split(' ').map(OsString::from).collect(), &variables)
}

fn words(translation: &Translation) -> String {
    translation.words[1..].join(" ".as_ref()).into_string().unwrap()
}

/// An option as llama.cpp declares it. A switch has two sides.
struct Pinned {
    sides: Vec<Vec<String>>,
    values: usize,
    variable: Option<String>,
}

fn pinned(example: &str) -> Vec<Pinned> {
    let source = fs::read_to_string(PINNED).expect("run oracles/llama_cpp.py fetch");
    let pattern = |text: &str| Regex::new(text).unwrap();
    let (names, quoted) = (pattern(r"^\s*(\{[^}]*\})\s*,\s*(\{[^}]*\})?"), pattern(r#""([^"]+)""#));
    let handler = pattern(r"\]\(common_params &([^)]*)\)");
    let source = pattern(r"(?m)^\s*//.*$").replace_all(&source, "");
    let option = |text: &str| {
        let argument = |call: &str| Some(text.split_once(&format!(".{call}("))?.1.split_once(')')?.0);
        let is_named = |list: &str| list.split(|letter: char| !letter.is_ascii_uppercase()).any(|word| word == example);
        let is_taken = |list: &str| is_named(list) || list.contains("COMMON") || list == "mmproj_examples";
        let taken = argument("set_examples").is_none_or(is_taken) && !argument("set_excludes").is_some_and(is_named);
        let spellings =
            |list: regex::Match| quoted.captures_iter(list.as_str()).map(|name| name[1].to_owned()).collect();
        let parameters = &handler.captures(text).unwrap()[1];
        taken.then(|| Pinned {
            sides: names.captures(text).unwrap().iter().skip(1).flatten().map(spellings).collect(),
            values: parameters.matches(',').count() - parameters.matches("bool").count(),
            variable: argument("set_env").map(|name| name.trim_matches('"').into()),
        })
    };
    // The last option ends with the function that declares them.
    source.split("add_opt(common_arg(").skip(1).filter_map(|text| option(text.split("\n}\n").next()?)).collect()
}

#[test]
fn the_tables_have_every_option_and_variable_of_the_pinned_llama_cpp() {
    let mut missing = Vec::new();
    for (example, rows, at_least) in [("SERVER", table::of_server(), 268), ("CLI", table::of_cli(), 200)] {
        let options = pinned(example);
        assert!(options.len() >= at_least, "only {} options were read", options.len());
        for Pinned { sides, values, variable } in options {
            // The hub's client reads this one itself. `run` reads only some of the others.
            let variable = variable.filter(|name| name != "HF_TOKEN" && example == "SERVER");
            let variables = [variable.clone(), variable.as_deref().map(table::opposite)];
            for (spellings, variable) in sides.iter().zip(variables) {
                let fits = |row: &Row| {
                    spellings.iter().all(|spelling| row.spellings.contains(&spelling.as_str()))
                        && (row.values == Values::Exactly(values) || row.values == Values::Switch && values == 1)
                        && variable.as_ref().is_none_or(|variable| row.variables.contains(variable))
                };
                missing
                    .extend((!rows.iter().any(fits)).then(|| format!("{spellings:?}, {values} values, {variable:?}")));
            }
        }
    }
    assert!(missing.is_empty(), "{}", missing.join("\n"));
}

#[test]
fn an_option_is_declared_to_clap_exactly_if_the_table_says_that_it_is_obeyed() {
    let mut cli = Cli::command();
    cli.build();
    let (serve, rows) = (cli.find_subcommand("serve").unwrap(), table::of_server());
    for row in &rows {
        let is_taken = declared(serve, row).is_some() || COMMANDS.iter().any(|(name, _)| *name == row.name());
        assert_eq!(is_taken, row.verdict == Verdict::Obeyed, "{}", row.name());
        let shares_spelling = |other: &&Row| other.spellings.iter().any(|spelling| row.spellings.contains(spelling));
        assert_eq!(rows.iter().filter(shares_spelling).count(), 1, "{}", row.name());
    }
}

#[test]
fn the_page_on_moving_has_the_table() {
    let mut expected = TABLE_HEAD.to_owned();
    for group in table::of_server().chunk_by(|a, b| a.reason == b.reason) {
        let show = |row: &Row| {
            let neutral: Vec<_> = row.neutral.iter().map(|value| format!("`{value}`")).collect();
            let unless = if neutral.is_empty() { String::new() } else { format!(" (unless {})", neutral.join(" or ")) };
            format!("`{}`{unless}", row.spellings.join(" "))
        };
        let options: Vec<_> = group.iter().map(show).collect();
        writeln!(expected, "| {:?} | {} | {} |", group[0].verdict, options.join(", "), group[0].reason).unwrap();
    }
    let page = fs::read_to_string(PAGE).unwrap();
    let (before, rest) = page.split_once(TABLE_HEAD).unwrap();
    let after = rest.lines().skip_while(|line| line.starts_with('|')).map(|line| format!("{line}\n"));
    let expected = format!("{before}{expected}{}", after.collect::<String>());
    if page != expected {
        fs::write("../../target/moving.md", expected).unwrap();
        panic!("the table is out of date: run `cp target/moving.md docs/`");
    }
}

#[test]
fn flags_of_one_dash_are_obeyed_or_named_and_values_are_left_alone() {
    let translation = translated("serve -hf a/b -hff a.gguf -hft -hfd -cms 8 -t1 -a -fa --top_k=4 -fa --portable", &[]);
    assert_eq!(
        words(&translation),
        "serve --hf-repo=a/b --hf-file=a.gguf --hf-token=-hfd --top-k=4 --alias=-fa -t1 --portable"
    );
    assert_eq!(translation.ignored, ["--flash-attn", "--checkpoint-min-step"]);
    assert!(translation.refusals().is_empty() && Cli::try_parse_from(translation.words).is_ok());

    let refusals = translated("serve -hfrd a/b -cmx 1 -hfd a/b --tools all --agent -m", &[]).refusals();
    let names: Vec<_> = refusals.iter().map(|line| line.split_once(": ").unwrap().0).collect();
    assert_eq!(names, ["-cmx", "--model", "--spec-draft-hf", "--tools, --agent"]);
}

#[test]
fn a_neutral_value_is_never_refused() {
    for row in table::of_server() {
        for value in &row.neutral {
            let translation = translated(&format!("serve {} 7 {} {value}", row.name(), row.name()), &[]);
            assert!(translation.ignored == [row.name()] && translation.refused.is_empty(), "{}", row.name());
            assert_eq!(translated(&format!("serve {} 7", row.name()), &[]).refused.len(), 1);
        }
    }
    let translation = translated("serve -sm none -mg 0 -ts 1.0 --yarn-ext-factor -1 --mirostat 0.00", &[]);
    assert!(translation.ignored.len() == 5 && translation.refused.is_empty());
}

#[test]
fn each_variable_acts_as_its_flag_and_the_command_line_wins() {
    let variables = [
        ("LLAMA_ARG_TEMPERATURE", "0.1"),
        ("LLAMA_ARG_MIN_P", "0"),
        ("LLAMA_ARG_HF_FILE", "a.gguf"),
        ("LLAMA_ARG_CONTEXT_SHIFT", "0"),
        ("LLAMA_ARG_ENDPOINT_SLOTS", "false"),
        ("LLAMA_ARG_UI", "0"),
        ("LLAMA_ARG_EMBEDDINGS", "0"),
        ("LLAMA_ARG_AGENT", "1"),
        ("LLAMA_ARG_TEMP", "2"),
    ];
    let translation = translated("serve --temp 0.5 --ui --no-agent", &variables);
    assert_eq!(words(&translation), "serve --hf-file=a.gguf --temp=0.1 --temp=0.5 --min-p=0 --no-slots");
    assert!(translation.refused.is_empty() && translation.unknown_variables == ["LLAMA_ARG_TEMP"]);

    for variable in ["LLAMA_ARG_NO_KV_OFFLOAD", "LLAMA_ARG_CONTEXT_SHIFT", "LLAMA_ARG_RPC", "LLAMA_ARG_NO_JINJA"] {
        assert!(translated("serve", &[(variable, "1")]).refusals()[0].starts_with(variable));
    }
}

#[test]
fn other_commands_name_the_flags_that_they_lack() {
    let translation = translated("inspect -cmoe a.gguf -ngl 99 -np 2 -c8 -fa --card 8G", &[]);
    assert_eq!(words(&translation), "inspect a.gguf -np 2 -c8 --card 8G");
    assert_eq!(translation.refusals(), [format!("-cmoe, -ngl, -fa: {NOT_TAKEN}")]);
    assert_eq!(translated("tokenize -m a.gguf", &[]).overridden_variables, ["LLAMA_ARG_HF_REPO"]);
}

#[test]
fn an_empty_value_does_not_turn_a_switch_off() {
    assert_eq!(["enabled", "off", ""].map(|value| parse_switch(value).ok()), [Some(true), Some(false), None]);
}

#[test]
fn run_takes_llama_clis_flags() {
    let translation = translated("run -p -st -st -ngl 99 -no-cnv --color --jinja --port 1", &[("LLAMA_ARG_RPC", "x")]);
    assert_eq!(words(&translation), "run --prompt=-st --raw --n-gpu-layers=99");
    assert_eq!(translation.ignored, ["--single-turn", "--color", "--jinja", "LLAMA_ARG_RPC"]);
    assert_eq!(translation.refusals(), [format!("--port: {ONLY_SERVE}")]);
    assert_eq!(words(&translated("serve -cl", &[])), "list");
}
