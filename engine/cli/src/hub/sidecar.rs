//! Which of a repository's files hold a model's draft (MTP) block.

use std::cmp::Reverse;
use std::path::Path;

use super::choose::{shards, stem};

/// In a sidecar's name. A model with the block inside has it in capitals, if at all.
const MARK: &str = "mtp-";
/// Sidecars in a folder of this name count as lying beside that folder.
const FOLDER: &str = "mtp";

/// The shards, in order, of the sidecar for the file `model`. Empty if it has none.
///
/// It lies in the model's folder or above. The deepest folder wins, then the model's own tag, then the nearest number
/// of bits.
pub fn choose<'a>(names: &[&'a str], model: &str) -> Vec<&'a str> {
    let model = stem(model).unwrap_or(model);
    let sidecars = names.iter().filter_map(|name| stem(name)).filter(|stem| is_sidecar(stem));
    let in_reach = sidecars.filter(|sidecar| folder(model).starts_with(home(sidecar)));
    let best = in_reach.min_by_key(|sidecar| {
        let depth = home(sidecar).components().count();
        let has_other_tag = !tag(sidecar).eq_ignore_ascii_case(tag(model));
        (Reverse(depth), has_other_tag, bits(sidecar).abs_diff(bits(model)), sidecar.len(), *sidecar)
    });
    best.map(|best| shards(names, best)).unwrap_or_default()
}

fn is_sidecar(stem: &str) -> bool {
    let name = stem.rsplit('/').next().unwrap_or(stem);
    name.contains(MARK) || name.to_lowercase().starts_with(MARK)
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
        assert_eq!(choose(&names, "big/m-Q4_K_M-00001-of-00003.gguf"), [names[4]]);
        assert_eq!(choose(&names, "m-UD-q4_k_m.gguf"), [names[1]]);
        assert_eq!(choose(&names, "bigger/m-Q8_0.gguf"), [names[0]]);
        assert_eq!(choose(&names, "m-F16.gguf"), [names[3], names[2]]);
        assert_eq!(choose(&names[4..], "m-Q8_0.gguf"), [""; 0]);
    }
}
