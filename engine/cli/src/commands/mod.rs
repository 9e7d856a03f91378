//! The commands. Results go to stdout, and everything else to stderr.

mod bench;
mod inspect;
mod logits;
mod models;
mod run;
mod selftest;
mod serve;
mod synth;
mod tokenize;

use std::io::Write;

use clap::{CommandFactory, Subcommand};

#[derive(Subcommand)]
#[allow(clippy::large_enum_variant)] // There is only ever one.
pub enum Command {
    /// Answer a prompt, or chat
    Run(run::Run),
    /// Serve HTTP clients as llama-server does; also what flags with no command do
    Serve(serve::Serve),
    /// Download a model from the Hugging Face hub
    Pull(models::Pull),
    /// Show the models that have been downloaded
    #[command(alias = "ls")]
    List,
    /// Delete downloaded models
    Rm(models::Remove),
    /// Measure prefill and decode speed at several concurrencies
    Bench(bench::Bench),
    /// Write the logits of a list of tokens
    Logits(logits::Logits),
    /// Turn the text on stdin into token ids
    Tokenize(tokenize::Tokenize),
    /// Show a file's architecture, formats and memory plan
    Inspect(inspect::Inspect),
    /// Convert a dense safetensors checkpoint to GGUF
    Convert(crate::convert::Convert),
    /// Write a model of random weights in a published file's layout
    Synth(synth::Synth),
    /// Check every GPU kernel against the CPU on this card
    Selftest(selftest::Selftest),
    /// Print a script that completes commands and flags in a shell
    Completions { shell: clap_complete::Shell },
}

impl Command {
    /// Fails on a value of a llama.cpp flag that cannot be obeyed, so that it is told with the other refusals.
    pub fn check(&self) -> anyhow::Result<()> {
        match self {
            Self::Run(command) => command.compatible.check(),
            Self::Serve(command) => command.compatible.check(),
            _ => Ok(()),
        }
    }

    pub fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Run(command) => command.run(),
            Self::Serve(command) => command.run(),
            Self::Pull(command) => command.run(),
            Self::List => models::list(),
            Self::Rm(command) => command.run(),
            Self::Bench(command) => command.run(),
            Self::Logits(command) => command.run(),
            Self::Tokenize(command) => command.run(),
            Self::Inspect(command) => command.run(),
            Self::Convert(command) => command.run(),
            Self::Synth(command) => command.run(),
            Self::Selftest(command) => command.run(),
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut crate::Cli::command(), "pronghorn", &mut script);
                Ok(std::io::stdout().write_all(&script)?)
            }
        }
    }
}
