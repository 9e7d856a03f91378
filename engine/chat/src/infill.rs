//! Prompts that ask a model of code to fill in the middle of a file.

use pronghorn_gguf::Metadata;

use crate::{Error, Tokenizer};

/// The part that a token plays, as the metadata names it, and its spellings in vocabularies that do not name it.
const PARTS: [(&str, &[&str]); 6] = [
    ("pre", &["<|fim_prefix|>", "<fim-prefix>", "<fim_prefix>", "<｜fim▁begin｜>"]),
    ("suf", &["<|fim_suffix|>", "<fim-suffix>", "<fim_suffix>", "<｜fim▁hole｜>"]),
    ("mid", &["<|fim_middle|>", "<fim-middle>", "<fim_middle>", "<｜fim▁end｜>"]),
    ("pad", &["<|fim_pad|>", "<fim-pad>", "<fim_pad>"]),
    ("rep", &["<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<reponame>"]),
    ("sep", &["<|file_sep|>"]),
];
/// Requests name neither, and models were trained with both.
const REPOSITORY: &str = "project\n";
const FILE: &str = "current\n";

#[derive(Default)]
pub(crate) struct InfillTokens {
    prefix: Option<u32>,
    suffix: Option<u32>,
    middle: Option<u32>,
    padding: Option<u32>,
    repository: Option<u32>,
    separator: Option<u32>,
}

impl InfillTokens {
    pub fn find(metadata: &Metadata, vocabulary: usize, special: impl Fn(&str) -> Option<u32>) -> Result<Self, Error> {
        let mut found = [None; PARTS.len()];
        for (token, (part, spellings)) in found.iter_mut().zip(PARTS) {
            let named = metadata.optional::<u32>(&format!("tokenizer.ggml.fim_{part}_token_id"))?;
            *token = named.filter(|&id| (id as usize) < vocabulary).or(spellings.iter().find_map(|text| special(text)));
        }
        let [prefix, suffix, middle, padding, repository, separator] = found;
        Ok(Self { prefix, suffix, middle, padding, repository, separator })
    }

    /// A model that writes one of these has left the gap.
    pub fn endings(&self) -> impl Iterator<Item = u32> {
        [self.padding, self.repository, self.separator].into_iter().flatten()
    }
}

#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Infill {
    /// Other files, each as its name and its text.
    pub files: Vec<(String, String)>,
    /// What is before the gap, and what is after it.
    pub prefix: String,
    pub suffix: String,
    pub suffix_first: bool,
}

impl Infill {
    /// The prompt, and how many tokens were left out to make it fit in `room`. The other files go first, and then the
    /// ends of the prefix and the suffix that are furthest from the gap, so that the suffix keeps a quarter of the room.
    pub fn prompt(&self, tokenizer: &Tokenizer, room: usize) -> Result<(Vec<u32>, usize), Error> {
        let tokens = &tokenizer.infill;
        let (Some(before), Some(after), Some(middle)) = (tokens.prefix, tokens.suffix, tokens.middle) else {
            return Err(Error::Unsupported("filling in, by a model with no tokens for it,".into()));
        };
        let encode = |text: &str| {
            let mut plain = Vec::new();
            tokenizer.encode_plain(text, &mut plain);
            plain
        };
        let marked =
            |mark: Option<u32>, text: &str| mark.map_or(Vec::new(), |mark| [vec![mark], encode(text)].concat());
        let mut context = marked(tokens.repository, REPOSITORY);
        for (name, text) in &self.files {
            let heading = marked(tokens.separator, &format!("{name}\n"));
            context.extend(if heading.is_empty() { encode("\n\n") } else { heading });
            context.extend(encode(text));
        }
        context.extend(marked(tokens.separator, FILE));

        let (prefix, suffix) = (encode(&self.prefix), encode(&self.suffix));
        let marks = [before, after, middle].len() + usize::from(tokenizer.prefix().is_some());
        let room = room.saturating_sub(marks);
        let of_suffix = suffix.len().min(room.saturating_sub(prefix.len()).max(room / 4));
        let of_prefix = prefix.len().min(room - of_suffix);
        let of_context = context.len().min(room - of_suffix - of_prefix);

        let mut halves =
            [[&[before], &prefix[prefix.len() - of_prefix..]].concat(), [&[after], &suffix[..of_suffix]].concat()];
        if self.suffix_first {
            halves.reverse();
        }
        let prompt = [&context[context.len() - of_context..], &halves[0], &halves[1], &[middle]].concat();
        let left_out = context.len() + prefix.len() + suffix.len() - of_context - of_prefix - of_suffix;
        Ok((tokenizer.with_prefix(prompt), left_out))
    }
}
