//! Parting an answer into thinking, content and calls.

use pronghorn_chat::{AnswerParser, Kind, Next, Parts, Place, Tool};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

fn parse<'a>(place: Place, pieces: impl IntoIterator<Item = &'a str>, end: Next) -> Parts {
    let properties = json!({
        "s": {"type": "string"},
        "i": {"type": "integer"},
        "b": {"$ref": "#/$defs/flag"},
        "o": {"anyOf": [{"type": "array"}, {"type": "null"}, {"$ref": "#/properties/o"}]},
    });
    let schema = json!({"properties": properties, "$defs": {"flag": {"type": "boolean"}}});
    let mut parser = AnswerParser::new(place).with_tools([Tool::new("f".into(), None, Some(schema))].into(), true);
    let mut parts = Parts::default();
    pieces.into_iter().for_each(|piece| parts.append(&parser.push(piece, Next::More)));
    parts.append(&parser.push("", end));
    parts
}

fn letters(text: &str) -> impl Iterator<Item = &str> {
    text.split_inclusive(|_| true)
}

/// The parts as one line, which must be the same whole and letter by letter.
fn shown(place: Place, text: &str, end: Next) -> String {
    let parts = parse(place, [text], end);
    assert_eq!(parts, parse(place, letters(text), end), "{text:?}");
    let show = |(kind, text): &(Kind, String)| match kind {
        Kind::Reasoning => format!("({text})"),
        Kind::Content => format!("[{text}]"),
        Kind::Call { name, .. } => format!("{name}{text}"),
    };
    parts.0.iter().map(show).collect()
}

fn xml(parameters: &[(&str, &str)]) -> String {
    let each = parameters.iter().map(|(name, value)| format!("<parameter={name}>\n{value}\n</parameter>\n"));
    format!("<tool_call>\n<function=f>\n{}</function>\n</tool_call>", each.collect::<String>())
}

#[test]
fn thinking_is_parted_from_content() {
    for (place, text, expected) in [
        (Place::Start, "<think>\na\n<b\n</think>\n\nc\n</think>", "(a\n<b)[c\n</think>]"),
        (Place::Thinking, "a\n</think>\n\nc ", "(a)[c ]"),
        (Place::Thinking, "a</thi", "(a</thi)"),
        (Place::Start, " <thin air", "[ <thin air]"),
        (Place::Answer, "<think>a", "[<think>a]"),
    ] {
        assert_eq!(shown(place, text, Next::End), expected);
    }
}

#[test]
fn calls_are_found_in_both_forms_and_what_only_looks_like_one_is_content() {
    for (text, expected) in [
        (
            r#"Yes. <tool_call> {"name": "g", "arguments": {"a": ["}\"</tool_call>"]}} </tool_call> So"#,
            r#"[Yes.]g{"a": ["}\"</tool_call>"]}[So]"#,
        ),
        (r#"<tool_call>{"arguments": {"a": 1}, "name": "f"}</tool_call><tool_call>{"name": "f"}"#, r#"f{"a":1}f{}"#),
        (r#"<tool_call>{"name": "f", "arguments": {"a": 1</tool_call>x"#, r#"f{"a": 1[x]"#),
        ("<function=f><parameter=i>1</parameter></function></tool_call>", r#"f{"i": 1}"#),
        ("<tool_call><function=f><parameter=s>\nunclosed", r#"f{"s": "unclosed"}"#),
        (
            "a <tool_call> tag, <function=g> or <tool_call>{x}</tool_call>",
            "[a <tool_call> tag, <function=g> or <tool_call>{x}</tool_call>]",
        ),
    ] {
        assert_eq!(shown(Place::Start, text, Next::End), expected);
    }
    assert_eq!(shown(Place::Start, "<tool_call><function=f><parameter=s>\ncut", Next::Cut), r#"f{"s": "cut"#);
}

#[test]
fn a_call_in_the_thinking_counts_only_if_the_thinking_is_never_closed() {
    let call = xml(&[]);
    assert_eq!(shown(Place::Thinking, &format!("a\n{call}"), Next::End), "(a)f{}");
    assert_eq!(shown(Place::Thinking, &format!("a\n{call}</think>b"), Next::End), format!("(a\n{call})[b]"));
}

#[test]
fn xml_values_take_the_type_of_their_schema_or_stay_strings() {
    for (name, text, expected) in [
        ("s", "30", json!("30")),
        ("s", "a</parameter>b\n</parameter>\n<p>", json!("a</parameter>b\n</parameter>\n<p>")),
        ("s", "", json!("")),
        ("i", " 30", json!(30)),
        ("i", "00742", json!("00742")),
        ("i", "true", json!("true")),
        ("b", "False", json!(false)),
        ("o", "None", json!(null)),
        ("o", "[1, \"é\"]", json!([1, "é"])),
        ("o", "[1,", json!("[1,")),
        ("unlisted", "{}", json!({})),
    ] {
        let call = shown(Place::Start, &xml(&[(name, text)]), Next::End);
        assert_eq!(serde_json::from_str::<Value>(&call[1..]).unwrap(), json!({name: expected}));
    }
}

#[test]
fn a_call_in_markdowns_code_is_content_and_one_after_it_is_real() {
    let call = xml(&[("s", "```\nrm")]).replace("```\n", "");
    for example in [
        format!("So:\n```xml\n{call}\n```"),
        format!("  ~~~\n{call}\n```\n{call}\n  ~~~"),
        format!("````\n```\n{call}\n```\n````"),
        "Write `<tool_call><function=f></function></tool_call>` or ```<function=f>```.".into(),
    ] {
        assert_eq!(shown(Place::Start, &example, Next::End), format!("[{example}]"));
        let both = format!("{example}\n{call}");
        assert_eq!(shown(Place::Start, &both, Next::End), format!(r#"[{example}]f{{"s": "rm"}}"#));
        assert_eq!(shown(Place::Thinking, &example, Next::End), format!("({example})"));
    }
    // A fence that a call's argument leaves open is not the content's.
    let two = xml(&[("s", "```")]) + "\n" + &call;
    assert_eq!(shown(Place::Start, &two, Next::End), r#"f{"s": "```"}f{"s": "rm"}"#);
}

#[test]
fn a_value_ends_where_its_closing_tag_is_missing() {
    for (parameters, expected) in [
        ("<parameter=s>\na.txt\n<parameter=i>\n1\n</parameter>\n", json!({"s": "a.txt", "i": 1})),
        ("<parameter=i>\n1\n</parameter>\n<parameter=s>\nhello\n", json!({"i": 1, "s": "hello"})),
        ("<parameter=s>\n<parameter=i>\n1\n<parameter=b>\nTrue", json!({"s": "", "i": 1, "b": true})),
        // These only look like ends: the name is unknown or was given, or the call goes on.
        (
            "<parameter=s>\n<parameter=x>\n<parameter=s>\n</function>\nz\n</parameter>\n",
            json!({"s": "<parameter=x>\n<parameter=s>\n</function>\nz"}),
        ),
    ] {
        let call = shown(
            Place::Start,
            &format!("<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"),
            Next::End,
        );
        assert_eq!(serde_json::from_str::<Value>(&call[1..]).unwrap(), expected);
    }
}

const FRAGMENTS: &str = "<think>|</think>|<tool_call>|</tool_call>|<function=f>|<function=|</function>|<parameter=s>|<parameter=i>|\
    <parameter=|</parameter>|{\"name\": \"f\", \"arguments\": {|{\"name\": \"f\"}|{|}|[|\"|\\|<|</|>|\n|\n| |1|é|`|```|\n```\n";

proptest! {
    #![proptest_config(ProptestConfig { cases: 20_000, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn the_parts_are_the_same_wherever_the_stream_is_cut(
        opening in prop::sample::select(vec!["", "<think>", "<tool_call>", "<tool_call><function=f><parameter=s>"]),
        fragments in prop::collection::vec(prop::sample::select(FRAGMENTS.split('|').collect::<Vec<_>>()), 0..16),
        cuts: u64,
        end in prop::sample::select(vec![Next::End, Next::Cut]),
    ) {
        let (text, mut cuts) = (opening.to_owned() + &fragments.concat(), cuts);
        let pieces = text.split_inclusive(|_| { cuts = cuts.rotate_left(1); cuts % 4 == 0 });
        let whole = parse(Place::Start, [&*text], end);
        prop_assert_eq!(&parse(Place::Start, pieces, end), &whole);
        prop_assert_eq!(&parse(Place::Start, letters(&text), end), &whole);
    }

    #[test]
    fn a_string_parameter_comes_back_exactly(value in "(\\PC|[\n\t \"\\\\<]|</parameter>x){0,12}") {
        let call = shown(Place::Start, &xml(&[("s", &value), ("i", "1")]), Next::End);
        prop_assert_eq!(serde_json::from_str::<Value>(&call[1..]).unwrap(), json!({"s": value, "i": 1}));
    }
}
