//! llama.cpp's spellings of flags, which clap lacks: long flags with one dash (`-hf`, `-npp`), and `_` for `-`.
//!
//! A command declares such a flag as an ordinary long name or alias: `#[arg(long, alias = "npp")]`.

use std::ffi::OsString;

use clap::{Arg, Command};

/// Rewrites the flags that `command` knows into clap's spelling. Values and unknown flags pass unchanged.
pub fn normalise(mut command: Command, words: impl IntoIterator<Item = OsString>) -> Vec<OsString> {
    command.build();
    let mut command = &command;
    let mut words = words.into_iter();
    let mut normal: Vec<OsString> = words.next().into_iter().collect();
    while let Some(word) = words.next() {
        let text = word.to_str().unwrap_or_default();
        if text == "--" {
            normal.push(word);
            break;
        }
        let (flag, value) = text.split_at(text.find('=').unwrap_or(text.len()));
        let Some((arg, spelt)) = find_flag(command, flag) else {
            command = command.find_subcommand(text).unwrap_or(command);
            normal.push(word);
            continue;
        };
        normal.push(format!("{spelt}{value}").into());
        if value.is_empty() && arg.get_num_args().is_some_and(|count| count.min_values() > 0) {
            normal.extend(words.next());
        }
    }
    normal.extend(words);
    normal
}

fn find_flag<'a>(command: &'a Command, flag: &str) -> Option<(&'a Arg, String)> {
    let name = flag.strip_prefix("--").or(flag.strip_prefix('-'))?.replace('_', "-");
    command.get_arguments().find_map(|arg| {
        if arg.get_short().is_some_and(|short| flag == format!("-{short}")) {
            return Some((arg, flag.to_owned()));
        }
        let mut names = arg.get_long().into_iter().chain(arg.get_all_aliases().unwrap_or_default());
        names.any(|long| long == name).then(|| (arg, format!("--{name}")))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rewritten(line: &str) -> String {
        let run = Command::new("run")
            .arg(Arg::new("prompt").short('p'))
            .arg(Arg::new("repo").long("hf-repo").alias("hf"))
            .arg(Arg::new("top-k").long("top-k"));
        let words = normalise(Command::new("x").subcommand(run), line.split(' ').map(OsString::from));
        words.join(" ".as_ref()).into_string().unwrap()
    }

    #[test]
    fn llama_spellings_become_long_flags() {
        assert_eq!(rewritten("x run -hf a/b --top_k=4"), "x run --hf a/b --top-k=4");
    }

    #[test]
    fn values_and_unknown_flags_are_untouched() {
        assert_eq!(rewritten("x run -p -hf -zz -- -hf"), "x run -p -hf -zz -- -hf");
    }
}
