//! The parsers of thinking and of both forms of call. An input is a byte of settings, a line of schema, and an answer.

#![no_main]

use pronghorn_chat::{AnswerParser, Next, Parts, Place, Tool};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&settings, rest)) = input.split_first() else { return };
    let rest = String::from_utf8_lossy(rest);
    let (schema, text) = rest.split_once('\n').unwrap_or(("", &rest));
    let tools = [Tool::new("f".into(), None, serde_json::from_str(schema).ok())];
    let place = [Place::Start, Place::Thinking, Place::Answer][usize::from(settings) % 3];
    let parse = |letters: usize| {
        let mut parser = AnswerParser::new(place).with_tools(tools.clone().into(), settings & 4 == 0);
        let mut parts = Parts::default();
        for piece in text.chars().collect::<Vec<_>>().chunks(letters) {
            parts.append(&parser.push(&String::from_iter(piece), Next::More));
        }
        parts.append(&parser.push("", if settings & 8 == 0 { Next::End } else { Next::Cut }));
        parts
    };
    assert_eq!(parse(usize::MAX), parse(1 + usize::from(settings >> 4)));
});
