//! JSON as JavaScript writes it.

use memchr::{memchr, memchr_iter, memchr2};

const ESCAPE_BYTES: usize = r"\ud83d".len();

/// Replaces each escape of half a surrogate pair with that of U+FFFD. Clients write one when they cut a string in the
/// middle of an emoji, and `serde_json` would refuse the whole text.
pub fn replace_lone_surrogates(json: &mut [u8]) {
    let mut at = 0;
    while let Some(offset) = json.get(at..).and_then(|rest| memchr(b'\\', rest)) {
        at += offset;
        match (code_unit(json, at), code_unit(json, at + ESCAPE_BYTES)) {
            (Some(0xd800..0xdc00), Some(0xdc00..0xe000)) => at += 2 * ESCAPE_BYTES,
            (Some(0xd800..0xe000), _) => json[at..at + ESCAPE_BYTES].copy_from_slice(br"\ufffd"),
            _ => at += 2,
        }
    }
}

fn code_unit(json: &[u8], at: usize) -> Option<u16> {
    let digits = json.get(at..at + ESCAPE_BYTES)?.strip_prefix(br"\u")?;
    u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
}

/// What a JSON text holds, counted without parsing it. Once parsed, these take far more memory than their text.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct JsonSize {
    /// An empty list or object counts as if it had one.
    pub values: usize,
    pub keys_and_lists: usize,
}

impl JsonSize {
    pub fn of(json: &[u8]) -> Self {
        let mut size = Self { values: 1, keys_and_lists: 0 };
        let mut quoted = false;
        let mut rest = json;
        while !rest.is_empty() {
            let end = memchr2(b'"', b'\\', rest).unwrap_or(rest.len());
            if !quoted {
                size.add_unquoted(&rest[..end]);
            }
            let is_quote = rest.get(end) == Some(&b'"');
            quoted ^= is_quote;
            // A backslash takes the next byte with it.
            rest = rest.get(end + if is_quote { 1 } else { 2 }..).unwrap_or_default();
        }
        size
    }

    fn add_unquoted(&mut self, text: &[u8]) {
        let count = |wanted: u8| memchr_iter(wanted, text).count();
        let lists = count(b'[');
        self.values += count(b',') + count(b'{') + lists;
        self.keys_and_lists += count(b':') + lists;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn punctuation_in_strings_is_not_counted() {
        assert_eq!(JsonSize::of(br#"{"a,\"[": [1, "\\", 3]}"#), JsonSize { values: 5, keys_and_lists: 2 });
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn escapes_are_read_as_lossy_utf16(
            units in prop::collection::vec(prop::sample::select(vec![0xd83d_u16, 0xde00, 0x5c, 0x41]), 0..8),
        ) {
            let escapes: String = units.iter().map(|unit| format!(r"\u{unit:04X}")).collect();
            let mut json = format!(r#""\\ud83d{escapes}""#).into_bytes();
            replace_lone_surrogates(&mut json);
            let expected = format!(r"\ud83d{}", String::from_utf16_lossy(&units));
            prop_assert_eq!(serde_json::from_slice::<String>(&json).unwrap(), expected);
        }
    }
}
