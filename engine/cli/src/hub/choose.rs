//! Which of a repository's files make the model.

use anyhow::{Result, bail};

const DEFAULT_QUANTISATIONS: [&str; 2] = ["Q4_K_M", "Q8_0"];
const CHECKPOINT_FILES: [&str; 4] = ["config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"];

#[derive(Debug, PartialEq)]
pub enum Choice<'a> {
    /// In order.
    Gguf(Vec<&'a str>),
    Checkpoint(Vec<&'a str>),
}

/// A GGUF file's name without its ending and its shard numbers.
pub fn stem(name: &str) -> Option<&str> {
    let whole = name.strip_suffix(".gguf")?;
    let digits = |text: &str| text.len() == 5 && text.bytes().all(|byte| byte.is_ascii_digit());
    let shard =
        whole.rsplit_once("-of-").filter(|(_, count)| digits(count)).and_then(|(start, _)| start.rsplit_once('-'));
    Some(shard.filter(|(_, number)| digits(number)).map_or(whole, |(start, _)| start))
}

/// Whether the file is a model, and not one of the helpers that are published beside it.
pub fn is_model(stem: &str) -> bool {
    let name = stem.rsplit('/').next().unwrap_or(stem);
    // In capitals, these say that the model has its draft inside.
    let is_draft = ["mtp-", "dflash-", "eagle3-", "dspark-"].iter().any(|kind| name.contains(kind));
    !is_draft && !["mmproj", "imatrix"].iter().any(|helper| name.to_lowercase().contains(helper))
}

/// Whether `tag` is a whole word of `stem` before its end.
pub fn has_inner_tag(stem: &str, tag: &str) -> bool {
    stem.match_indices(['-', '.']).any(|(at, _)| has_tag(&stem[..at], tag))
}

/// Whether `stem` ends in `tag`.
pub fn has_tag(stem: &str, tag: &str) -> bool {
    stem.to_uppercase().strip_suffix(&tag.to_uppercase()).is_some_and(|start| !start.ends_with(char::is_alphanumeric))
}

pub fn choose<'a>(names: &[&'a str], quantisation: Option<&str>) -> Result<Choice<'a>> {
    let mut stems: Vec<&str> = names.iter().filter_map(|name| stem(name)).filter(|stem| is_model(stem)).collect();
    stems.sort_by_key(|stem| (stem.len(), *stem));
    stems.dedup();
    if stems.is_empty() {
        let weights = |name: &str| name.starts_with("model") && name.ends_with(".safetensors") && !name.contains('/');
        if !names.iter().any(|name| weights(name)) {
            bail!("it holds neither GGUF nor safetensors weights");
        }
        return Ok(Choice::Checkpoint(
            names.iter().copied().filter(|name| weights(name) || CHECKPOINT_FILES.contains(name)).collect(),
        ));
    }
    let tagged = |tag: &str| {
        let find = |fits: fn(&str, &str) -> bool| stems.iter().copied().find(|stem| fits(stem, tag));
        find(has_tag).or(find(has_inner_tag))
    };
    let chosen = match quantisation {
        Some(tag) => tagged(tag),
        None => DEFAULT_QUANTISATIONS.into_iter().find_map(tagged).or((stems.len() == 1).then(|| stems[0])),
    };
    let Some(chosen) = chosen else { bail!("add :QUANT with the end of one of these names: {}", stems.join(", ")) };
    Ok(Choice::Gguf(shards(names, chosen)))
}

/// The model that `file` is, or is a shard of.
pub fn named<'a>(names: &[&'a str], file: &str) -> Result<Choice<'a>> {
    let Some(chosen) = stem(file).filter(|_| names.contains(&file)) else {
        let files: Vec<_> = names.iter().copied().filter(|name| stem(name).is_some()).collect();
        bail!("it has no GGUF file {file}, only these: {}", files.join(", "))
    };
    Ok(Choice::Gguf(shards(names, chosen)))
}

/// The files with this stem, in order.
pub fn shards<'a>(names: &[&'a str], chosen: &str) -> Vec<&'a str> {
    let mut shards: Vec<&str> = names.iter().copied().filter(|name| stem(name) == Some(chosen)).collect();
    shards.sort_unstable();
    shards
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn drafts_are_passed_over_and_a_tag_may_stand_anywhere() {
        for (names, chosen) in [
            (&["M-MTP-Q4_K_M.gguf"][..], 0),
            (&["mtp-models/M-Q4_K_M.gguf", "mtp-M-Q4_K_M.gguf"], 0),
            (&["dflash-M-Q4_K_M.gguf", "eagle3-M-Q4_K_M.gguf", "dspark-M-Q4_K_M.gguf", "M-Q8_0.gguf"], 3),
            (&["M-Q4_K_M-v2.gguf", "M-Q8_0.gguf"], 0),
            (&["M-Q4_K_MX-v2.gguf", "M-Q8_0.gguf"], 1),
        ] {
            assert_eq!(choose(names, None).unwrap(), Choice::Gguf(vec![names[chosen]]));
        }
    }

    #[test]
    fn a_tag_picks_all_the_shards_of_one_model() {
        let names = [
            "m-BF16.gguf",
            "mmproj-F16.gguf",
            "m-UD-Q4_K_M.gguf",
            "a/m-IQ1_S-00002-of-00002.gguf",
            "a/m-IQ1_S-00001-of-00002.gguf",
        ];
        assert_eq!(choose(&names, None).unwrap(), Choice::Gguf(vec![names[2]]));
        assert_eq!(choose(&names, Some("iq1_s")).unwrap(), Choice::Gguf(vec![names[4], names[3]]));
        assert!(choose(&names, Some("F16")).unwrap_err().to_string().contains("m-BF16, a/m-IQ1_S"));
    }
}
