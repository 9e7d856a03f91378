//! The log of what was submitted, found and cleared: `records/copycat.jsonl`.
//!
//! *Earlier* means that the content was logged earlier. Going by when a change was opened would let an empty
//! placeholder, filled with a copy later, accuse the true author.

use std::collections::{BTreeMap, HashSet};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::{Grade, Judge, Repository, Rules, Similarity};
use crate::journal::Journal;

const PATH: &str = "records/copycat.jsonl";

/// One state of a change. `base` and `head` are commits.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Submission {
    pub change: String,
    pub author: String,
    pub base: String,
    pub head: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Finding {
    pub change: String,
    /// The earlier change.
    pub of: String,
    pub grade: Grade,
    pub similarity: Similarity,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase", deny_unknown_fields)]
enum Entry {
    Submitted(Submission),
    Found(Finding),
    Cleared { change: String, of: String, why: String },
}

pub struct Ledger<'a> {
    repository: &'a Repository,
    rules: &'a Rules,
    journal: Journal<Entry>,
}

impl<'a> Ledger<'a> {
    pub fn open(repository: &'a Repository, rules: &'a Rules) -> Result<Self> {
        Ok(Self { repository, rules, journal: Journal::open(&repository.0.join(PATH))? })
    }

    fn submissions(&self) -> impl Iterator<Item = &Submission> {
        self.journal
            .entries
            .iter()
            .filter_map(|entry| if let Entry::Submitted(submission) = entry { Some(submission) } else { None })
    }

    /// Logs the submission and what it is found to copy. `abstained` hears why the judge gave no opinion.
    pub fn scan(
        &mut self,
        new: Submission,
        judge: Option<&Judge>,
        mut abstained: impl FnMut(anyhow::Error),
    ) -> Result<()> {
        let owner = self.submissions().find(|old| old.change == new.change).map(|old| &old.author);
        ensure!(owner.is_none_or(|owner| *owner == new.author), "change {} is logged under another author", new.change);
        let base_lines = self.repository.lines(&new.base)?;
        let mut newer = self.repository.change(&new.base, &new.head)?.without(&base_lines.iter().collect());

        let is_new = |old: &Submission| (&old.change, &old.head) == (&new.change, &new.head);
        let mut findings = Vec::new();
        for old in self.submissions().take_while(|old| !is_new(old)) {
            if self.repository.is_merged(&old.head, &new.base)? {
                continue;
            }
            let older = self
                .repository
                .change(&old.base, &old.head)
                .context("a logged commit is missing; fetch refs/copycat/*")?;
            let older = older.without(&base_lines.iter().collect());
            if old.author == new.author {
                // What the author had logged by now is theirs, whoever logs it afterwards.
                newer = newer.without(&older.lines().collect());
            } else if !older.files.is_disjoint(&newer.files) {
                let similarity = Similarity::new(&newer, &older, self.rules.least_function_tokens);
                let Some(mut grade) = self.rules.grade(&similarity) else { continue };
                if let Some(judge) = judge.filter(|_| grade == Grade::Review) {
                    match judge.confidence(&newer, &older) {
                        Ok(confidence) if confidence >= self.rules.judge_confidence => grade = Grade::Warning,
                        Ok(_) => {}
                        Err(error) => abstained(error),
                    }
                }
                findings.push(Finding { change: new.change.clone(), of: old.change.clone(), grade, similarity });
            }
        }
        if !self.submissions().any(is_new) {
            self.repository.keep(&new.head)?;
            self.journal.append(Entry::Submitted(new))?;
        }
        for finding in findings {
            if !self.journal.entries.iter().any(|entry| matches!(entry, Entry::Found(old) if *old == finding)) {
                self.journal.append(Entry::Found(finding))?;
            }
        }
        Ok(())
    }

    /// The gravest finding against each earlier change, less those cleared.
    pub fn findings(&self, change: &str) -> Vec<&Finding> {
        let mut gravest = BTreeMap::<_, &Finding>::new();
        let mut cleared = HashSet::new();
        for entry in &self.journal.entries {
            match entry {
                Entry::Found(found)
                    if found.change == change && gravest.get(&found.of).is_none_or(|old| old.grade < found.grade) =>
                {
                    gravest.insert(&found.of, found);
                }
                Entry::Cleared { change: same, of, .. } if same == change => _ = cleared.insert(of),
                _ => {}
            }
        }
        gravest.into_values().filter(|finding| !cleared.contains(&finding.of)).collect()
    }

    /// A change counts once, by its gravest finding, so no one change can block its author.
    pub fn strikes(&self, author: &str) -> u32 {
        let changes: HashSet<_> =
            self.submissions().filter(|old| old.author == author).map(|old| &old.change).collect();
        let gravest =
            changes.into_iter().filter_map(|change| self.findings(change).iter().map(|finding| finding.grade).max());
        gravest.map(|grade| self.rules.strikes(grade)).sum()
    }

    pub fn is_blocked(&self, author: &str) -> bool {
        self.strikes(author) >= self.rules.block_at
    }

    /// Clears the change's present findings, through any later scan.
    pub fn clear(&mut self, change: &str, why: &str) -> Result<()> {
        let sources: Vec<_> = self.findings(change).iter().map(|finding| finding.of.clone()).collect();
        ensure!(!sources.is_empty(), "change {change} has no finding to clear");
        ensure!(!why.trim().is_empty(), "a clearance needs a reason");
        sources
            .into_iter()
            .try_for_each(|of| self.journal.append(Entry::Cleared { change: change.into(), of, why: why.into() }))
    }
}
