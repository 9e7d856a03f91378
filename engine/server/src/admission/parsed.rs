//! A request's JSON, with a prompt of token ids kept apart.
//!
//! As JSON values the ids would take 18 times their memory, and making those values would be half of the time to the first
//! token when a long conversation gains a short turn.

use std::fmt;

use serde::de::value::MapAccessDeserializer;
use serde::de::{Deserialize, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

const PROMPT: &str = "prompt";

#[derive(Default)]
pub struct Parsed {
    /// If there are `prompt_ids`, the prompt here has only the first.
    pub values: Map<String, Value>,
    /// Set if the prompt is a list of one or more ids, and nothing else.
    pub prompt_ids: Option<Vec<u32>>,
}

impl<'de> Deserialize<'de> for Parsed {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Parsed {
    type Value = Self;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("a map")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(key) = map.next_key::<String>()? {
            let value = if key == PROMPT {
                let Prompt { value, ids } = map.next_value()?;
                self.prompt_ids = ids;
                value
            } else {
                map.next_value()?
            };
            self.values.insert(key, value);
        }
        Ok(self)
    }
}

struct Prompt {
    value: Value,
    ids: Option<Vec<u32>>,
}

impl Prompt {
    fn plain<E>(value: impl Into<Value>) -> Result<Self, E> {
        Ok(Self { value: value.into(), ids: None })
    }
}

impl<'de> Deserialize<'de> for Prompt {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(PromptVisitor)
    }
}

struct PromptVisitor;

impl<'de> Visitor<'de> for PromptVisitor {
    type Value = Prompt;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("any JSON value")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Prompt, A::Error> {
        let mut ids: Vec<u32> = Vec::new();
        while let Some(item) = list.next_element::<Value>()? {
            if let Some(id) = item.as_u64().and_then(|id| id.try_into().ok()) {
                ids.push(id);
                continue;
            }
            let mut items: Vec<Value> = ids.into_iter().map(Value::from).chain([item]).collect();
            while let Some(item) = list.next_element()? {
                items.push(item);
            }
            return Prompt::plain(items);
        }
        let value = ids.iter().take(1).copied().collect();
        Ok(Prompt { value, ids: Some(ids).filter(|ids| !ids.is_empty()) })
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Prompt, A::Error> {
        Prompt::plain(Value::deserialize(MapAccessDeserializer::new(map))?)
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Prompt, E> {
        Prompt::plain(text)
    }

    fn visit_unit<E: Error>(self) -> Result<Prompt, E> {
        Prompt::plain(Value::Null)
    }

    fn visit_bool<E: Error>(self, flag: bool) -> Result<Prompt, E> {
        Prompt::plain(flag)
    }

    fn visit_u64<E: Error>(self, number: u64) -> Result<Prompt, E> {
        Prompt::plain(number)
    }

    fn visit_i64<E: Error>(self, number: i64) -> Result<Prompt, E> {
        Prompt::plain(number)
    }

    fn visit_f64<E: Error>(self, number: f64) -> Result<Prompt, E> {
        Prompt::plain(number)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_list_of_ids_is_kept_apart_and_the_last_prompt_counts() {
        let others = ["[]", "[1, \"a\", 2]", "[1, -1]", "[4294967296]", "[1.0]", "[[1, 2]]", "\"a\"", "{\"a\": [1]}"];
        for prompt in others.into_iter().chain(["null", "true", "7", "-7", "0.5"]) {
            let text = format!(r#"{{"prompt": [8, 9], "a": [1, 2], "prompt": {prompt}}}"#);
            let parsed: Parsed = serde_json::from_str(&text).unwrap();
            assert_eq!((parsed.values, parsed.prompt_ids), (serde_json::from_str(&text).unwrap(), None), "{prompt}");
        }
        let parsed: Parsed = serde_json::from_str(r#"{"prompt": [5, 0, 4294967295]}"#).unwrap();
        assert_eq!(parsed.prompt_ids.unwrap(), [5, 0, u32::MAX]);
    }
}
