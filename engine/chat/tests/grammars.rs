//! What schemas and grammars may cost, and what they allow.

#[allow(dead_code)]
mod common;

use std::sync::{Arc, LazyLock};

use pronghorn_chat::{CallForm, CallShape, Error, Guide, Guides, Place, Shape, Tokenizer, Tool};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

static QWEN: LazyLock<Arc<Tokenizer>> = LazyLock::new(|| common::qwen().into());
static GUIDES: LazyLock<Guides> = LazyLock::new(|| Guides::new(QWEN.clone()));

fn compile(change: impl FnOnce(&mut Shape)) -> Result<Guide, Error> {
    let mut shape = Shape::default();
    change(&mut shape);
    GUIDES.guide(Place::Answer, None, &shape).map(Option::unwrap)
}

fn of_schema(schema: Value) -> Result<Guide, Error> {
    compile(|shape| shape.schema = Some(schema))
}

/// Whether the guide lets a model write `text` and end there.
fn allows(guide: &Guide, text: &str) -> bool {
    let mut guide = guide.clone();
    QWEN.encode(text, false).into_iter().chain([QWEN.endings()[0]]).all(|token| {
        let allowed = guide.allowed().unwrap().is_none_or(|words| words[token as usize / 32] >> (token % 32) & 1 == 1);
        allowed && (QWEN.endings().contains(&token) || guide.take(token).is_ok())
    })
}

fn names(count: usize) -> impl Iterator<Item = String> {
    (0..count).map(|index| format!("p{index}"))
}

fn object(count: usize, property: Value) -> Value {
    let properties: Value = names(count).map(|name| (name, property.clone())).collect();
    json!({"type": "object", "properties": properties, "additionalProperties": false})
}

fn with(mut schema: Value, keyword: &str, value: Value) -> Value {
    schema[keyword] = value;
    schema
}

/// Definitions that each use the one before.
fn ladder(steps: usize, step: impl Fn(Value) -> Value) -> Value {
    let earlier = |index: usize| json!({"$ref": format!("#/$defs/d{}", index - 1)});
    let rung =
        |index: usize| (format!("d{index}"), if index == 0 { json!({"type": "object"}) } else { step(earlier(index)) });
    with(earlier(steps + 1), "$defs", (0..=steps).map(rung).collect())
}

#[test]
fn a_schema_past_a_limit_is_refused_by_that_limit() {
    let integer = json!({"type": "integer"});
    let pair = json!({"anyOf": [{"required": ["a"]}, {"required": ["b"]}]});
    for (schema, limit) in [
        (json!({"required": names(40_000).collect::<Value>()}), "1000 properties"),
        (object(1001, json!(true)), "1000 properties"),
        (
            json!({"allOf": [object(600, json!(true)), {"required": names(1200).skip(600).collect::<Value>()}]}),
            "1000 properties",
        ),
        (json!({"const": vec![0; 1001]}), "1000 properties or listed items"),
        (with(object(600, integer.clone()), "minProperties", json!(1)), "at most 64"),
        (with(object(65, integer), "maxProperties", json!(1)), "at most 64"),
        (json!({"allOf": vec![pair; 30]}), "nodes"),
        (ladder(40, |earlier| object(2, with(earlier, "type", json!("object")))), "nodes"),
        (with(object(900, json!(true)), "anyOf", vec![json!({}); 900].into()), "nodes"),
        (ladder(10_001, |earlier| earlier), "10000 of its objects"),
        (json!({"pattern": "a".repeat(4097)}), "4096 bytes"),
        (json!({"const": "a".repeat(16_385)}), "16384 bytes"),
        (json!({"description": "a".repeat(8 << 20)}), "8 MiB"),
        (json!({"$ref": "https://page.invalid/schema"}), "in the same schema"),
    ] {
        let error = of_schema(schema).err().expect(limit).to_string();
        assert!(error.contains(limit), "{limit}: {error}");
    }
}

#[test]
fn a_schema_at_a_limit_is_enforced_to_the_end_of_the_answer() {
    let integer = json!({"type": "integer"});
    let choices: Value = (0..20_000u32).map(|index| format!("{:x}", index.wrapping_mul(0x9e37_79b9))).collect();
    let named = json!({"$defs": {"a b": {"$anchor": "x", "const": 1}}, "prefixItems": [{"$ref": "#x"}, {"$ref": "#/$defs/a%20b"}]});
    for (schema, good, bad) in [
        (object(1000, integer.clone()), r#"{"p0": 1, "p499": 2, "p999": 3}"#, r#"{"p1000": 1}"#),
        (with(object(64, integer), "minProperties", json!(1)), r#"{"p1": 1, "p63": 2}"#, "{}"),
        (json!({"type": "string", "enum": choices}), r#""9e3779b9""#, r#""9e3779b8""#),
        (ladder(9990, |earlier| earlier), "{}", "1"),
        (ladder(2400, |earlier| object(1, earlier)), r#"{"p0": {}}"#, r#"{"p0": 1}"#),
        (json!({"const": "a".repeat(16_384)}), "", r#""b""#),
        (named, "[1, 1]", "[1, 2]"),
    ] {
        let guide = of_schema(schema).unwrap_or_else(|error| panic!("{good}: {error}"));
        assert!((good.is_empty() || allows(&guide, good)) && !allows(&guide, bad), "{good}");
    }
}

#[test]
fn bounds_that_span_a_whole_type_are_served() {
    let int64 = json!({"type": "integer", "minimum": i64::MIN, "maximum": i64::MAX});
    for (schema, good, bad) in [
        (object(1, int64.clone()), r#"{"p0": -1234567890123456789}"#, r#"{"p0": -9223372036854775809}"#),
        (json!({"properties": {"const": int64}}), r#"{"const": 1}"#, r#"{"const": 1.5}"#),
        (int64, "9223372036854774784", "9223372036854775808"),
        (json!({"type": "number", "minimum": f64::MIN, "exclusiveMaximum": f64::MAX}), "-6.02e23", "true"),
        (json!({"anyOf": [{"type": "number", "minimum": 0, "maximum": f32::MAX}]}), "1.5", "-1.5"),
    ] {
        let guide = of_schema(schema).unwrap_or_else(|error| panic!("{good}: {error}"));
        assert!(allows(&guide, good) && !allows(&guide, bad), "{good}");
    }
}

#[test]
fn an_xml_string_keeps_to_its_choices_wherever_the_schema_lists_them() {
    let unit = json!({"type": "string", "enum": ["celsius", "nullable"]});
    let reference = json!({"$ref": "#/$defs/unit"});
    for (schema, good, bad) in [
        (
            json!({"anyOf": [unit, {"type": "null"}]}),
            &["celsius", "nullable", "null", "None"][..],
            &["Celsius", "1"][..],
        ),
        (json!({"anyOf": [reference, {"type": "integer"}]}), &["celsius", "12"], &["null", "1.5", "\"celsius\""]),
        (json!({"allOf": [reference]}), &["celsius"], &["kelvin", "null"]),
        (json!({"oneOf": [{"const": "a"}, {"anyOf": [{"const": "b"}]}]}), &["a", "b"], &["c"]),
        (json!({"anyOf": [unit, {"type": "string"}]}), &["celsius", "kelvin"], &[]),
        (json!({"anyOf": [unit, {"maxLength": 9}]}), &["kelvin"], &[]),
    ] {
        let parameters = json!({"properties": {"unit": schema}, "required": ["unit"], "$defs": {"unit": unit}});
        for value in good.iter().chain(bad) {
            let fits = allows_xml_call(&parameters, &format!("(unit>\n{value})"));
            assert_eq!(fits, good.contains(value), "{schema}: {value}");
        }
    }
}

/// `(name>\nvalue)` stands for a parameter.
fn allows_xml_call(parameters: &Value, arguments: &str) -> bool {
    let tools = vec![Tool::new("f".into(), None, Some(parameters.clone()))];
    let guide = compile(|shape| shape.calls = Some(CallShape { tools, form: CallForm::Xml, several: false })).unwrap();
    let arguments = arguments.replace('(', "<parameter=").replace(')', "\n</parameter>\n");
    allows(&guide, &format!("<tool_call>\n<function=f>\n{arguments}</function>\n</tool_call>"))
}

#[test]
fn an_xml_calls_references_lead_into_its_tools_schema() {
    let node = |target: &str| {
        let properties = json!({"name": {"type": "string"}, "kids": {"type": "array", "items": {"$ref": target}}});
        json!({"type": "object", "properties": properties, "required": ["name", "kids"], "additionalProperties": false})
    };
    let as_zod_writes = with(node("#"), "$id", json!("tree"));
    let as_pydantic_writes = json!({"$defs": {"Node": node("#/$defs/Node")}, "$ref": "#/$defs/Node"});
    for parameters in [as_zod_writes, as_pydantic_writes] {
        assert!(allows_xml_call(&parameters, "(name>\na)(kids>\n[{\"name\": \"b\", \"kids\": []}])"));
        assert!(!allows_xml_call(&parameters, "(name>\na)(kids>\n[[]])"));
        assert!(!allows_xml_call(&parameters, "(other>\na)"));
    }
    let sibling =
        json!({"properties": {"a": {"const": 1}, "b": {"type": "array", "items": {"$ref": "#/properties/a"}}}});
    assert!(allows_xml_call(&sibling, "(b>\n[1])") && !allows_xml_call(&sibling, "(b>\n[2])"));
}

#[test]
fn a_vast_definition_that_many_xml_parameters_share_is_refused() {
    let list = json!({"type": "array", "items": {"$ref": "#/$defs/vast"}});
    let parameters = with(object(1000, list), "$defs", json!({"vast": {"description": "a".repeat(1 << 20)}}));
    let tools = vec![Tool::new("f".into(), None, Some(parameters))];
    let error = compile(|shape| shape.calls = Some(CallShape { tools, form: CallForm::Xml, several: false })).err();
    assert!(error.unwrap().to_string().contains("over 64 MiB"));
}

#[test]
fn an_open_schema_still_holds_its_listed_xml_parameters() {
    let parameters = json!({"properties": {"days": {"type": "integer"}}, "additionalProperties": true});
    assert!(allows_xml_call(&parameters, "(day>\nmany)(days>\n3)(days2>\nmany)"));
    assert!(!allows_xml_call(&parameters, "(days>\nmany)"));
}

#[test]
fn a_look_ahead_is_left_out_of_a_tool_and_named_in_a_format() {
    let host = json!({"type": "string", "pattern": "^(?!x)[a-z]$", "maxLength": 2});
    let error = of_schema(host.clone()).err().unwrap().to_string();
    assert!(error.contains("look-around"), "{error}");
    let list = json!({"type": "array", "prefixItems": [host, {"type": "string", "pattern": "^y$"}]});
    let parameters = json!({"properties": {"pattern": list}});
    for (value, fits) in [(r#"["x", "y"]"#, true), (r#"["xxx"]"#, false), (r#"["x", "z"]"#, false)] {
        assert_eq!(allows_xml_call(&parameters, &format!("(pattern>\n{value})")), fits, "{value}");
    }
}

fn save() -> Tool {
    let text = json!({"type": "string"});
    let properties = json!({"append": {"type": "boolean"}, "path": text, "text": text, "mode": {"enum": ["a", "ab"]}});
    Tool::new("save".into(), None, Some(json!({"properties": properties, "required": ["path", "text"]})))
}

/// Guides that require a call, and that hold one once it is opened.
fn both(form: CallForm) -> [Guide; 2] {
    let tools = vec![Tool::new("save_all".into(), None, None), save()];
    let watching = GUIDES.for_calls(Place::Answer, None, tools.clone().into(), form);
    [compile(|shape| shape.calls = Some(CallShape { tools, form, several: true })).unwrap(), watching]
}

#[test]
fn a_call_has_its_parameters_in_any_order_and_all_the_required_ones() {
    for (guide, is_forced) in both(CallForm::Json).into_iter().zip([true, false]) {
        for (name, arguments, fits) in [
            ("save", r#"{"text": "a", "append": true, "path": "b"}"#, !is_forced),
            ("save", r#"{"path": "b", "text": "a", "mode": "ab", "append": true}"#, true),
            ("save_all", "{}", true),
            ("save", r#"{"text": "a"}"#, false),
            ("save", r#"{"text": "a", "text": "a", "path": "b"}"#, false),
            ("save", r#"{"text": 1, "path": "b"}"#, false),
            ("safe", "{}", false),
        ] {
            let call = format!("<tool_call>\n{{\"name\": \"{name}\", \"arguments\": {arguments}}}\n</tool_call>");
            assert_eq!(allows(&guide, &format!("{call}\n{call}")), fits, "{call}");
        }
    }
    for (guide, is_forced) in both(CallForm::Xml).into_iter().zip([true, false]) {
        for (parameters, fits) in [
            ("(append>\nTrue)(text>\n<parameter=x>\n)(mode>\na)(path>\nb)", !is_forced),
            ("(path>\nb)(text>\n<parameter=x>\n)(mode>\na)(append>\nTrue)", true),
            ("(path>\na.txt\n(text>\nhello)", true),
            ("(path>\na.txt)(text>\nhello\n", true),
            ("(path>\na.txt\n(text>\nhello\n(mode>\nc)", false),
            ("(path>\nb)", false),
            ("(append>\nyes)(text>\na)(path>\nb)", false),
        ] {
            let parameters = parameters.replace('(', "<parameter=").replace(')', "\n</parameter>\n");
            let call = format!("<tool_call>\n<function=save>\n{parameters}</function>\n</tool_call>");
            assert_eq!(allows(&guide, &format!("{call}\n{call}")), fits, "{call}");
        }
    }
}

#[test]
fn prose_and_examples_are_not_held_to_a_tools_grammar() {
    let [_, guide] = both(CallForm::Xml);
    let unknown = "<tool_call>\n<function=shell>\n</function>\n</tool_call>";
    for prose in ["The <tool_call> tag opens one.".into(), format!("```\n{unknown}\n```"), "`<tool_call><b>`".into()] {
        assert!(allows(&guide, &prose) && !allows(&guide, &format!("{prose}\n{unknown}")), "{prose}");
    }
    // A tool that cannot be enforced can still be called, and the guide says so.
    let tool = Tool::new("shell".into(), None, Some(object(1001, json!({}))));
    let mut guide = GUIDES.for_calls(Place::Answer, None, [tool].into(), CallForm::Xml);
    assert!(allows(&guide, unknown));
    QWEN.encode(unknown, false).into_iter().for_each(|token| guide.take(token).unwrap());
    assert!(guide.take_lapse().unwrap().contains("a call to shell"));
}

#[test]
fn gbnf_keeps_its_language_where_a_greedy_lexer_would_not() {
    for tail in ["", "| \"(\" root \")\""] {
        let text = format!(
            "\u{feff}# A comment\r\nroot ::= word \"bc\" [^\\x30-9\\]]{{1, 2}} .? {tail}\r\nword ::= (\r\n\"ab\" | \"a\" | )"
        );
        let guide = compile(|shape| shape.gbnf = Some(text)).unwrap();
        for (text, fits) in
            [("abcé", true), ("abbcxy1", true), ("bcx", true), ("abc1", false), ("abc]", false), ("abc", false)]
        {
            assert_eq!(allows(&guide, text), fits, "{text}");
        }
    }
    for (text, cause) in [
        ("a ::= \"x\"".into(), "no rule root"),
        ("root ::= b".into(), "no rule b"),
        ("root ::= \"x\"\nb ::= [a".into(), "line 2"),
        ("root ::= \"x\"{3,2}".into(), "upper bound"),
        (format!("root ::= {}", "(".repeat(99)), "32 levels"),
        (format!("root ::= \"x\"{}", "?".repeat(99)), "32 levels"),
        (format!("root ::= \"{}\"", "x".repeat(256 << 10)), "256 KiB"),
    ] {
        let error = compile(|shape| shape.gbnf = Some(text)).err().expect(cause).to_string();
        assert!(error.contains(cause), "{cause}: {error}");
    }
}

/// Schemas whose keywords multiply each other's work, with references in any direction.
fn schemas() -> impl Strategy<Value = Value> {
    let size = || prop::sample::select(vec![0usize, 1, 2, 3, 40, 900]);
    let number =
        prop::sample::select(vec![json!(0), json!(-1), json!(7), json!(1e-300), json!(1e300), json!(u64::MAX)]);
    let bound = "(min|max)(imum|Length|Items|Properties)|multipleOf";
    let leaf = prop_oneof![
        Just(json!(true)),
        (0..4).prop_map(|index| json!({"$ref": format!("#/$defs/p{index}")})),
        size().prop_map(|count| json!({"enum": names(count).collect::<Value>()})),
        size().prop_map(|count| json!({"required": names(count).collect::<Value>()})),
        (bound, number).prop_map(|(keyword, number)| json!({keyword: number})),
        r"(\(\.\*a\)|\\p\{L\}|\[a-z\]|\{999\}|\+|\||x){1,6}".prop_map(|pattern| json!({"pattern": pattern})),
    ];
    let schema = leaf.prop_recursive(4, 24, 2, move |inner| {
        let list = "allOf|anyOf|oneOf|prefixItems";
        (inner.clone(), inner, size(), list, 0..4).prop_map(|(base, part, count, list, kind)| {
            let base = if base.is_object() { base } else { json!({"type": ["object", "array", "object"]}) };
            // The text stays small. It is what llguidance makes of it that must not grow.
            let count = count.min(30_000 / part.to_string().len());
            match kind {
                0 => with(base, "properties", object(count, part)["properties"].take()),
                1 => with(with(base, "items", part.clone()), "additionalProperties", part),
                _ => with(base, &list, vec![part; count].into()),
            }
        })
    });
    prop::collection::vec(schema, 4)
        .prop_map(|all| json!({"$ref": "#/$defs/p0", "$defs": names(4).zip(all).collect::<Value>()}))
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 200, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn no_generated_schema_ends_the_process(schema in schemas()) {
        match of_schema(schema).and_then(|mut guide| guide.allowed()) {
            Ok(words) => prop_assert!(words.unwrap().iter().any(|&word| word != 0)),
            Err(error) => prop_assert!(matches!(&error, Error::Grammar(cause) if !cause.contains("panic")), "{error}"),
        }
    }

    #[test]
    fn no_text_ends_the_reader_of_gbnf(body in r#"(root|a|::=|"|x|\\|\[|\]|\^|-|\(|\)|\||\*|\{2|,|\}|\.|é| |\n){0,14}"#) {
        if let Err(error) = compile(|shape| shape.gbnf = Some(format!("a ::= \"a\"\nroot ::= {body}"))) {
            prop_assert!(matches!(error, Error::Gbnf(_)), "{error}");
        }
    }
}
