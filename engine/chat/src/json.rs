//! JSON as JavaScript writes it, and as a limit on tokens leaves it.

use memchr::{memchr, memchr_iter, memchr2, memrchr};
use serde_json::{Map, Value};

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

/// Reads an object whose text may be cut short. It keeps every whole value, and the start of a string that was cut.
pub fn read_cut_object(json: &[u8]) -> Option<Map<String, Value>> {
    let (closers, whole_bytes) = open_brackets(json);
    let read = |end: usize, quote: &[u8]| serde_json::from_slice(&[&json[..end], quote, &closers].concat()).ok();
    let before_cut_escape = memrchr(b'\\', json).filter(|&at| at >= whole_bytes && at + ESCAPE_BYTES > json.len());
    read(json.len(), b"")
        .or_else(|| read(json.len(), b"\""))
        .or_else(|| read(before_cut_escape?, b"\""))
        .or_else(|| read(whole_bytes, b""))
}

/// The brackets that would close the text, and the length of its longest start that lacks nothing else.
fn open_brackets(json: &[u8]) -> (Vec<u8>, usize) {
    let mut closers = Vec::new();
    let mut whole_bytes = 0;
    let mut quoted = false;
    let mut bytes = json.iter().enumerate();
    while let Some((at, &byte)) = bytes.next() {
        match byte {
            b'\\' => _ = bytes.next(),
            b'"' => quoted = !quoted,
            _ if quoted => {}
            b',' => whole_bytes = at,
            b'{' | b'[' => {
                closers.push(if byte == b'{' { b'}' } else { b']' });
                whole_bytes = at + 1;
            }
            b'}' | b']' => {
                closers.pop();
                whole_bytes = at + 1;
            }
            _ => {}
        }
    }
    closers.reverse();
    (closers, whole_bytes)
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

    #[test]
    fn a_cut_object_keeps_what_came_before_the_cut() {
        for (cut, kept) in [
            (r#"{"city": "Paris", "n": "#, r#"{"city": "Paris"}"#),
            (r#"{"a": 1, "b"#, r#"{"a": 1}"#),
            (r#"{"a": [1, {"b": "],{\"", "c": tr"#, r#"{"a": [1, {"b": "],{\""}]}"#),
            (r#"{"a": [[2], "x\\"#, r#"{"a": [[2], "x\\"]}"#),
            (r#"{"a": "x\n\u00e"#, r#"{"a": "x\n"}"#),
            (r#"{"a": "x\"#, r#"{"a": "x"}"#),
            (r#"{"a": "\n", "b": -"#, r#"{"a": "\n"}"#),
            (r#"{"a": {"#, r#"{"a": {}}"#),
        ] {
            assert_eq!(read_cut_object(cut.as_bytes()), Some(serde_json::from_str(kept).unwrap()), "{cut}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn an_object_cut_anywhere_keeps_its_earlier_members(
            texts in prop::collection::vec(r#"[a"\\\n\x01,:{}\[\]]{0,4}"#, 3),
        ) {
            let first = Map::from_iter([(format!("1{}", texts[0]), texts[1].as_str().into())]);
            let mut whole = first.clone();
            whole.insert("2".into(), serde_json::json!([{&texts[2]: [texts[1], -1.5e30]}, null, texts[2]]));
            let json = serde_json::to_vec(&whole).unwrap();
            for end in serde_json::to_vec(&first).unwrap().len() - 1..=json.len() {
                let read = read_cut_object(&json[..end]).unwrap();
                prop_assert_eq!(read.iter().next(), first.iter().next());
            }
            prop_assert_eq!(read_cut_object(&json), Some(whole));
        }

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
