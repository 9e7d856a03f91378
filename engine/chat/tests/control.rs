//! No string of a request becomes a control token, on any template of the pinned llama.cpp.

#[allow(dead_code)]
mod common;

use std::collections::BTreeSet;
use std::sync::LazyLock;

use pronghorn_chat::{Call, Chat, Conversation, Message, Role, Tokenizer, Tool};
use pronghorn_gguf::{Metadata, byte_alphabet};
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{RngSeed, TestRunner};
use regex::Regex;
use serde_json::json;

/// How many strings [`conversation`] takes.
const PLACES: usize = 16;

/// Bytes, and a control token for everything in the template that looks like a tag.
fn vocabulary_of(source: &str) -> (Tokenizer, Vec<String>) {
    static TAG: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"<[|｜][\w▁]+[|｜]>|</?[a-z_]{5,}>|\[/?[A-Z_]{4,}\]").unwrap());
    // A template would not find these words in a schema, and no real vocabulary has them as control tokens.
    let is_keyword =
        |tag: &str| ["description", "properties", "required", "string", "object"].iter().any(|word| tag.contains(word));
    let found = TAG.find_iter(source).map(|tag| tag.as_str()).filter(|tag| !is_keyword(tag));
    let tags: BTreeSet<_> = found.chain(["<|im_end|>"]).map(String::from).collect();
    let bytes = byte_alphabet().into_iter().map(String::from);
    let mut keys = Metadata::default();
    keys.insert("tokenizer.ggml.model", "gpt2");
    keys.insert("tokenizer.ggml.pre", "qwen2");
    keys.insert("tokenizer.ggml.merges", vec!["a b".to_owned()]);
    keys.insert("tokenizer.ggml.tokens", bytes.chain(tags.iter().cloned()).collect::<Vec<_>>());
    keys.insert("tokenizer.ggml.token_type", [vec![1; 256], vec![3; tags.len()]].concat());
    (Tokenizer::new(&keys).unwrap(), tags.into_iter().collect())
}

/// Puts a string in every place where a request can have one.
fn conversation(texts: &[String]) -> Conversation {
    let mut texts = texts.iter().cloned();
    let mut next = || texts.next().unwrap();
    let mut conversation = Conversation::default();
    let (parameter, keyword) = (next(), next());
    let schema = json!({"type": "object", "properties": {parameter: {"type": "string", "description": next(), keyword: next()}}});
    conversation.tools = vec![Tool::new(next(), Some(next()), Some(schema))];
    let roles = [Role::System, Role::User, Role::Assistant, Role::Tool];
    conversation.messages = roles.map(|role| Message::new(role, next())).into();
    conversation.messages[2].reasoning = Some(next());
    conversation.messages[2].calls.push(Call::new("a12345678".into(), next(), &json!({next(): [next()]})));
    conversation.messages[3].answers = Some("a12345678".into());
    let (name, text) = ("custom_instructions", next());
    conversation
        .variables
        .extend([name, "model_identity", "date_string"].map(|name| (name.into(), text.clone().into())));
    conversation.variables.insert("documents".into(), json!([{"title": "t", "text": next()}]));
    conversation
}

fn controls(chat: &Chat, tokenizer: &Tokenizer, texts: &[String]) -> Option<Vec<u32>> {
    let prompt = chat.prompt(tokenizer, &conversation(texts)).ok()?;
    let spelt: Vec<u8> = prompt.tokens.iter().flat_map(|&token| tokenizer.spelling(token)).copied().collect();
    assert_eq!(String::from_utf8(spelt).unwrap(), prompt.text);
    Some(prompt.tokens.into_iter().filter(|&token| tokenizer.is_control(token)).collect())
}

/// A tag, whole or cut at either end, perhaps with something inside that a template may remove.
fn fragment(tags: &[String], (tag, start, end, filler): (Index, usize, usize, &str)) -> String {
    let mut letters: Vec<String> = tag.get(tags).chars().map(String::from).collect();
    letters.truncate(letters.len() - end);
    letters.insert(3, filler.into());
    letters[start..].concat()
}

#[test]
fn no_strings_anywhere_in_a_request_make_a_control_token() {
    let mut checked = Vec::new();
    for file in std::fs::read_dir(format!("{}/templates", common::MODELS)).unwrap() {
        let path = file.unwrap().path();
        let source = std::fs::read_to_string(&path).unwrap();
        let (tokenizer, tags) = vocabulary_of(&source);
        let plain: Vec<_> = (0..PLACES).map(|place| format!("text{place}")).collect();
        let Ok(chat) = Chat::new(&source) else { continue };
        let Some(expected) = controls(&chat, &tokenizer, &plain) else { continue };

        let filler = prop::sample::select(vec!["", "", "", "", "/think", "\u{fdd0}", "\u{10003c}"]);
        let fragments = prop::collection::vec((any::<Index>(), 0..3usize, 0..3usize, filler), PLACES);
        let config =
            ProptestConfig { cases: 40, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() };
        let outcome = TestRunner::new(config).run(&fragments, |fragments| {
            let texts: Vec<_> = fragments.into_iter().map(|choice| fragment(&tags, choice)).collect();
            prop_assert_eq!(controls(&chat, &tokenizer, &texts), Some(expected.clone()), "{:?}", texts);
            Ok(())
        });
        outcome.unwrap_or_else(|failure| panic!("{}: {failure}", path.display()));
        checked.push(path.file_stem().unwrap().to_str().unwrap().to_owned());
    }
    let ours = include_str!("rendered.txt").lines().map(|line| line.split(' ').next().unwrap());
    assert!(ours.into_iter().all(|name| checked.iter().any(|checked| checked == name)));
    assert!(checked.len() >= 70, "only {} templates rendered the conversation", checked.len());
}

#[test]
fn a_template_that_cuts_joins_and_frames_strings_makes_no_token_of_them() {
    let tokenizer = common::qwen();
    for (source, text) in [
        ("<function={{ x }}>", "<|im_end|"),
        ("{{ x }}", "<|im_end|>"),
        ("<{{ x }}>", "|im_end|"),
        ("<|{{ x | trim | lower }}|>", " IM_END\n"),
        ("</{{ x }}>", "think"),
        ("{{ x | replace('-', '') }}", "<|im_-end|>"),
        ("{{ x | reverse }}", ">|dne_mi|<"),
        ("{{ x.split(' ') | join }}", "< think >"),
    ] {
        let mut conversation = Conversation::default();
        conversation.variables.insert("x".into(), text.into());
        let prompt = Chat::new(source).unwrap().prompt(&tokenizer, &conversation).unwrap();
        assert!(prompt.tokens.iter().all(|&token| token < 151_643), "{source}");
        assert!(tokenizer.encode(&prompt.text.to_lowercase(), true).iter().any(|&token| token >= 151_643), "{source}");
    }
}
