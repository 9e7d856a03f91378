//! How much of a newer change is in an older one.

use std::collections::{HashMap, HashSet};
use std::sync::LazyLock;

use regex::Regex;
use serde::{Deserialize, Serialize};

use super::change::Change;

static TOKEN: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\w+|\S").unwrap());
/// Edit distance takes the product of the lengths.
const MOST_EDITED_TOKENS: usize = 8000;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Similarity {
    /// The newer change's.
    pub lines: usize,
    /// The share of those found in the older.
    pub containment: f64,
    /// The highest share of any one long function's token bigrams.
    pub function: f64,
    /// Over tokens.
    pub levenshtein: f64,
    /// Of the counts of token bigrams.
    pub cosine: f64,
}

fn tokens<'a>(lines: impl IntoIterator<Item = &'a String>) -> Vec<&'a str> {
    lines.into_iter().flat_map(|line| TOKEN.find_iter(line)).map(|token| token.as_str()).collect()
}

fn bigrams<'a>(tokens: &'a [&'a str]) -> HashMap<&'a [&'a str], f64> {
    let mut counts = HashMap::new();
    tokens.windows(2).for_each(|bigram| *counts.entry(bigram).or_default() += 1.0);
    counts
}

fn share(part: f64, whole: f64) -> f64 {
    if whole > 0.0 { part / whole } else { 0.0 }
}

impl Similarity {
    pub(super) fn new(newer: &Change, older: &Change, least_function_tokens: usize) -> Self {
        let old_lines: HashSet<_> = older.lines().collect();
        let lines = newer.lines().count();
        let found = newer.lines().filter(|line| old_lines.contains(line)).count();
        let new_tokens = tokens(newer.lines());
        let old_tokens = tokens(older.lines());
        let new = bigrams(&new_tokens);
        let old = bigrams(&old_tokens);

        // One function against one, or any long change would contain the bigrams of all ordinary code.
        let old_functions: Vec<_> = older.functions.iter().map(tokens).collect();
        let old_functions: Vec<_> = old_functions.iter().map(|tokens| bigrams(tokens)).collect();
        let contained = |tokens: Vec<&str>| {
            let counts = bigrams(&tokens);
            let common = |old: &HashMap<_, f64>| {
                counts.iter().filter_map(|(bigram, count)| Some(count.min(*old.get(bigram)?))).sum()
            };
            share(old_functions.iter().map(common).fold(0.0, f64::max), tokens.len() as f64 - 1.0)
        };
        let long = newer.functions.iter().map(tokens).filter(|tokens| tokens.len() >= least_function_tokens);

        let [a, b] =
            [&new_tokens, &old_tokens].map(|tokens| tokens.iter().take(MOST_EDITED_TOKENS).collect::<Vec<_>>());
        let length = |counts: &HashMap<_, f64>| counts.values().map(|count| count * count).sum::<f64>().sqrt();
        let product = new.iter().filter_map(|(bigram, count)| Some(count * old.get(bigram)?)).sum();
        Self {
            lines,
            containment: share(found as f64, lines as f64),
            function: long.map(contained).fold(0.0, f64::max),
            levenshtein: 1.0 - share(strsim::generic_levenshtein(&a, &b) as f64, a.len().max(b.len()) as f64),
            cosine: share(product, length(&new) * length(&old)),
        }
    }
}
