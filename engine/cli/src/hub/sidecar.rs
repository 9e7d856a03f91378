//! Which of a repository's files hold a model's draft (MTP) block, or its image encoder.

use std::cmp::Reverse;
use std::path::Path;

use super::choose::{shards, stem};

/// In the name of a draft block's file. A model with the block inside has it in capitals, if at all.
const DRAFT_MARK: &str = "mtp-";
const MMPROJ_MARK: &str = "mmproj";
/// Sidecars in a folder of this name count as lying beside that folder.
const FOLDER: &str = "mtp";

#[derive(Clone, Copy)]
pub enum Sidecar {
    Draft,
    Mmproj,
}

impl Sidecar {
    /// The shards, in order, of the sidecar for the file `model`. Empty if it has none.
    ///
    /// It lies in the model's folder or above. The deepest folder wins, then the model's own tag, then the nearest
    /// number of bits, then the shortest name.
    pub fn choose<'a>(self, names: &[&'a str], model: &str) -> Vec<&'a str> {
        let model = stem(model).unwrap_or(model);
        let sidecars = names.iter().filter_map(|name| stem(name)).filter(|stem| self.is_named(stem));
        let in_reach = sidecars.filter(|sidecar| folder(model).starts_with(home(sidecar)));
        let best = in_reach.min_by_key(|sidecar| {
            let depth = home(sidecar).components().count();
            let has_other_tag = !tag(sidecar).eq_ignore_ascii_case(tag(model));
            (Reverse(depth), has_other_tag, bits(sidecar).abs_diff(bits(model)), sidecar.len(), *sidecar)
        });
        best.map(|best| shards(names, best)).unwrap_or_default()
    }

    fn is_named(self, stem: &str) -> bool {
        let name = stem.rsplit('/').next().unwrap_or(stem);
        match self {
            Self::Draft => name.contains(DRAFT_MARK) || name.to_lowercase().starts_with(DRAFT_MARK),
            Self::Mmproj => name.to_lowercase().contains(MMPROJ_MARK),
        }
    }
}

fn folder(stem: &str) -> &Path {
    Path::new(stem).parent().unwrap_or(Path::new(""))
}

/// The folder whose models a sidecar serves.
fn home(sidecar: &str) -> &Path {
    let folder = folder(sidecar);
    let is_set_apart = folder.file_name().is_some_and(|name| name.eq_ignore_ascii_case(FOLDER));
    folder.parent().filter(|_| is_set_apart).unwrap_or(folder)
}

/// The last word of a name, such as `Q4_K_M`.
fn tag(stem: &str) -> &str {
    stem.rsplit(['-', '.', '/']).next().unwrap_or(stem)
}

/// The first number in the tag, or 0.
fn bits(stem: &str) -> u32 {
    let number = tag(stem).split(|letter: char| !letter.is_ascii_digit()).find(|digits| !digits.is_empty());
    number.and_then(|digits| digits.parse().ok()).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_deepest_folder_wins_then_the_tag_then_the_bits() {
        let names = [
            "mtp-m-Q4_0.gguf",
            "MTP/mtp-m-shared-Q4_K_M.gguf",
            "MTP/mtp-m-BF16-00002-of-00002.gguf",
            "MTP/mtp-m-BF16-00001-of-00002.gguf",
            "big/mtp-m-Q8_0.gguf",
            "bigger/m-MTP-Q8_0.gguf",
            "mtp-m-Q8_0.txt",
        ];
        assert_eq!(Sidecar::Draft.choose(&names, "big/m-Q4_K_M-00001-of-00003.gguf"), [names[4]]);
        assert_eq!(Sidecar::Draft.choose(&names, "m-UD-q4_k_m.gguf"), [names[1]]);
        assert_eq!(Sidecar::Draft.choose(&names, "bigger/m-Q8_0.gguf"), [names[0]]);
        assert_eq!(Sidecar::Draft.choose(&names, "m-F16.gguf"), [names[3], names[2]]);
        assert_eq!(Sidecar::Draft.choose(&names[4..], "m-Q8_0.gguf"), [""; 0]);
    }

    #[test]
    fn an_mmproj_is_chosen_likewise() {
        let names =
            ["mmproj-BF16.gguf", "mmproj-F16.gguf", "mmproj-F32.gguf", "b/m.mmproj-Q8_0.gguf", "mtp-m-F16.gguf"];
        for (model, chosen) in [("a/m-UD-Q4_K_M.gguf", 1), ("m-BF16.gguf", 0), ("m-F32.gguf", 2), ("b/m-F16.gguf", 3)] {
            assert_eq!(Sidecar::Mmproj.choose(&names, model), [names[chosen]], "{model}");
        }
        assert_eq!(Sidecar::Mmproj.choose(&names[3..], "m-F16.gguf"), [""; 0]);
    }
}
