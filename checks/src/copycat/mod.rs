//! Finds changes that copy an earlier, unmerged change by someone else.

mod change;
mod judge;
mod ledger;
mod similarity;

use serde::{Deserialize, Serialize};

pub use change::Repository;
pub use judge::Judge;
pub use ledger::{Finding, Ledger, Submission};
pub use similarity::Similarity;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rules {
    least_lines: usize,
    least_function_tokens: usize,
    copy: CopyRule,
    warning: WarningRule,
    review: ReviewRule,
    judge_confidence: f64,
    block_at: u32,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct CopyRule {
    containment: f64,
    strikes: u32,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WarningRule {
    containment: f64,
    function: f64,
    function_needs_containment: f64,
    strikes: u32,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ReviewRule {
    containment: f64,
    levenshtein: f64,
    cosine: f64,
    function: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Grade {
    /// Noted, and still scored.
    Review,
    /// Held for a maintainer.
    Warning,
    /// Not scored.
    Copy,
}

impl Rules {
    fn grade(&self, similarity: &Similarity) -> Option<Grade> {
        let Self { copy, warning, review, .. } = self;
        let &Similarity { lines, containment, function, levenshtein, cosine } = similarity;
        let lifted_function = function >= warning.function && containment >= warning.function_needs_containment;
        let reworded =
            containment >= review.containment && levenshtein >= review.levenshtein && cosine >= review.cosine;
        let grades = [
            (Grade::Copy, containment >= copy.containment),
            (Grade::Warning, containment >= warning.containment || lifted_function),
            (Grade::Review, reworded || function >= review.function),
        ];
        grades.into_iter().find(|&(_, holds)| holds && lines >= self.least_lines).map(|(grade, _)| grade)
    }

    fn strikes(&self, grade: Grade) -> u32 {
        match grade {
            Grade::Review => 0,
            Grade::Warning => self.warning.strikes,
            Grade::Copy => self.copy.strikes,
        }
    }
}
