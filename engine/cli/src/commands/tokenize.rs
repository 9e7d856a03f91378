//! `tokenize`: control tokens in the text are recognised, and none is added.

use std::io::{self, Write};

use anyhow::{Context, Result};
use clap::Args;
use pronghorn_chat::Tokenizer;

use crate::flags::ModelFlags;

#[derive(Args)]
pub struct Tokenize {
    #[command(flatten)]
    model: ModelFlags,
}

impl Tokenize {
    pub fn run(self) -> Result<()> {
        let file = self.model.open()?;
        let tokenizer = Tokenizer::new(file.metadata()).with_context(|| file.path().display().to_string())?;
        let text = io::read_to_string(io::stdin()).context("cannot read text from stdin")?;
        Ok(writeln!(io::stdout(), "{}", serde_json::to_string(&tokenizer.encode(&text, true))?)?)
    }
}
