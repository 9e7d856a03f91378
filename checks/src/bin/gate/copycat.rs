//! `gate copycat`

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Args;
use pronghorn_checks::config::{self, Config};
use pronghorn_checks::copycat::{Grade, Judge, Ledger, Repository, Similarity, Submission};

#[derive(Args)]
pub struct Copycat {
    /// The change's lasting name, such as its branch
    change: String,
    /// Who submitted it, as the forge knows them; a commit's own author line can say anything
    #[arg(long, required_unless_present = "clear")]
    author: Option<String>,
    /// The branch that it is to be merged into, whose thresholds apply
    #[arg(long, default_value = "main")]
    base: String,
    /// Its commit [the change's name]
    #[arg(long)]
    head: Option<String>,
    /// Instead of scanning, clear the change's findings for this reason
    #[arg(long, value_name = "WHY", conflicts_with_all = ["author", "head", "judge"])]
    clear: Option<String>,
    /// An OpenAI-compatible endpoint to ask about reviews; it is sent both changes' lines
    #[arg(long, value_name = "URL")]
    judge: Option<String>,
    #[arg(long, value_name = "NAME", default_value = "default")]
    judge_model: String,
    #[arg(long, value_name = "KEY", env = "GATE_JUDGE_KEY", hide_env_values = true)]
    judge_key: Option<String>,
}

impl Copycat {
    pub fn run(self) -> Result<ExitCode> {
        let repository = Repository(".".into());
        let base = repository.commit(&self.base)?;
        let config = Config::parse(&repository.file_at(&base, config::PATH)?).context(config::PATH)?;
        let mut ledger = Ledger::open(&repository, &config.copycat)?;
        let Some(author) = self.author else {
            ledger.clear(&self.change, &self.clear.unwrap_or_default())?;
            return Ok(ExitCode::SUCCESS);
        };

        let head = repository.commit(self.head.as_ref().unwrap_or(&self.change))?;
        let judge = self.judge.map(|url| Judge { url, model: self.judge_model, key: self.judge_key });
        let submission = Submission { change: self.change.clone(), author: author.clone(), base, head };
        ledger.scan(submission, judge.as_ref(), |error| eprintln!("the judge abstains: {error:#}"))?;

        let findings = ledger.findings(&self.change);
        let mut out = io::stdout();
        for finding in &findings {
            let Similarity { lines, containment, function, levenshtein, cosine } = finding.similarity;
            let grade = format!("{:?}", finding.grade).to_lowercase();
            let others = format!("one function {function:.2}, Levenshtein {levenshtein:.2}, cosine {cosine:.2}");
            writeln!(out, "{grade}: {containment:.2} of {lines} lines are in {}; {others}", finding.of)?;
        }
        if findings.is_empty() {
            writeln!(out, "clean")?;
        }
        let blocked = ledger.is_blocked(&author);
        writeln!(out, "{author}: {} strikes{}", ledger.strikes(&author), if blocked { ", blocked" } else { "" })?;
        Ok(u8::from(blocked || findings.iter().any(|finding| finding.grade > Grade::Review)).into())
    }
}
