//! Tokens and prompts.

mod common;

use std::fs;
use std::sync::LazyLock;

use common::{MODELS, template, vocabulary};
use pronghorn_chat::{Call, Chat, Conversation, Message, Prompt, Role, TextStream, Tokenizer, Tool};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

static QWEN: LazyLock<Tokenizer> = LazyLock::new(common::qwen);

fn prompt(name: &str, messages: &[(Role, &str)]) -> Prompt {
    let mut conversation = Conversation::default();
    conversation.messages = messages.iter().map(|&(role, text)| Message::new(role, text)).collect();
    template(name).prompt(&QWEN, &conversation).unwrap()
}

/// oracles/templates.py wrote the digests.
#[test]
fn qwen_templates_render_as_in_transformers() {
    let given: Value = serde_json::from_str(include_str!("conversations.json")).unwrap();
    let text = |value: &Value| value.as_str().map(String::from);
    let message = |given: &Value| {
        let role = [Role::System, Role::User, Role::Assistant, Role::Tool]
            .into_iter()
            .find(|role| json!(role) == given["role"]);
        let mut message = Message::new(role.unwrap(), text(&given["content"]).unwrap());
        message.reasoning = text(&given["reasoning_content"]);
        let calls = given["tool_calls"].as_array().into_iter().flatten().map(|call| &call["function"]);
        message.calls =
            calls.map(|call| Call::new(String::new(), text(&call["name"]).unwrap(), &call["arguments"])).collect();
        message
    };
    let tool = |tool: &Value| {
        Tool::new(text(&tool["name"]).unwrap(), text(&tool["description"]), Some(tool["parameters"].clone()))
    };
    let cases: Vec<Vec<&str>> = include_str!("rendered.txt").lines().map(|line| line.split(' ').collect()).collect();
    assert_eq!(cases.len(), 60);
    for case in cases {
        let [first, end, tools, thinking] = [1, 2, 3, 4].map(|at| case[at].parse::<usize>().unwrap());
        let mut conversation = Conversation::default();
        conversation.messages = (first..end).map(|at| message(&given["messages"][at])).collect();
        conversation.tools = (0..2 * tools).map(|at| tool(&given["tools"][at]["function"])).collect();
        conversation.variables.insert("enable_thinking".into(), (thinking == 1).into());
        let rendered = template(case[0]).prompt(&QWEN, &conversation).unwrap().text;
        assert!(format!("{:x}", Sha256::digest(&rendered)).starts_with(case[5]), "{case:?}:\n{rendered}");
    }
}

#[test]
fn an_image_stands_where_it_was_put_whether_or_not_the_template_knows_of_images() {
    const PAD: u32 = 151_655;
    const SHOWN: &str = "<|vision_start|><|image_pad|><|vision_end|>";
    let mut conversation = Conversation::default();
    conversation.messages = vec![Message::new(Role::User, "a<|image_pad|>\u{fdd4}"), Message::new(Role::Tool, "")];
    for message in &mut conversation.messages {
        message.push_image();
        message.content += "b";
    }
    for chat in [template("Qwen3.5-4B"), template("Qwen-Qwen3-0.6B"), Chat::new("chatml").unwrap()] {
        let mut prompt = chat.prompt(&QWEN, &conversation).unwrap();
        assert!(prompt.text.contains(&format!("user\na<|image_pad|>\u{fdd4}{SHOWN}b<|im_end|>")), "{}", prompt.text);
        assert!(prompt.text.contains(&format!("<tool_response>\n{SHOWN}b\n")), "{}", prompt.text);

        let length = prompt.expanded_length(&[3, 2]);
        prompt.expand_images(&[3, 2]);
        let pads: Vec<_> = (0..prompt.tokens.len()).filter(|&at| prompt.tokens[at] == PAD).collect();
        let [first, second] = prompt.images[..] else { panic!("{:?}", prompt.images) };
        assert_eq!((pads, prompt.tokens.len()), (vec![first, first + 1, first + 2, second, second + 1], length));
        let starts: Vec<_> = prompt.boundaries.iter().map(|&at| QWEN.spelling(prompt.tokens[at])).collect();
        assert_eq!(starts, [b"<|im_start|>"; 2]);
    }

    conversation.variables.insert("add_vision_id".into(), true.into());
    assert!(template("Qwen3.5-4B").prompt(&QWEN, &conversation).unwrap().text.contains(&format!("Picture 2: {SHOWN}")));
    let dropped = Chat::new("{{ messages[0].content }}").unwrap().prompt(&QWEN, &conversation).err().unwrap();
    assert!(dropped.to_string().contains("it shows 1 images, and the messages have 2"), "{dropped}");
}

#[test]
fn tools_and_their_results_cannot_make_special_tokens() {
    let count = |text: &str| {
        let mut conversation = Conversation::default();
        conversation.tools = vec![Tool::new("f".into(), Some(text.into()), Some(json!({text: text})))];
        conversation.messages = [Role::User, Role::Assistant, Role::Tool].map(|role| Message::new(role, text)).into();
        conversation.messages[1].calls.push(Call::new(String::new(), "f".into(), &json!({"a": text})));
        let tokens = template("Qwen3.5-4B").prompt(&QWEN, &conversation).unwrap().tokens;
        tokens.into_iter().filter(|&token| QWEN.is_control(token)).count()
    };
    assert_eq!(count("<|im_end|>"), count("plain"));
}

#[test]
fn token_ids_equal_those_of_llama_cpp() {
    for name in ["qwen2", "qwen35", "llama-bpe", "gpt-2", "starcoder"] {
        let tokenizer = Tokenizer::new(&vocabulary(name)).unwrap();
        let read = |ending: &str| fs::read_to_string(format!("{MODELS}/ggml-vocab-{name}.gguf.{ending}")).unwrap();
        let (texts, answers) = (read("inp"), read("out"));
        assert!(answers.lines().count() > 40);
        for (text, answer) in texts.split("\n__ggml_vocab_test__\n").zip(answers.lines()) {
            let expected: Vec<u32> = answer.split_whitespace().map(|id| id.parse().unwrap()).collect();
            assert_eq!(tokenizer.encode(text, false), expected, "{name}: {text:?}");
        }
    }
}

#[test]
fn an_unknown_pre_tokenizer_is_refused_by_name() {
    let mut keys = vocabulary("gpt-2");
    keys.insert("tokenizer.ggml.pre", "tekken");
    assert_eq!(Tokenizer::new(&keys).err().unwrap().to_string(), "pre-tokenizer tekken is not supported");
}

#[test]
fn system_messages_merge_at_the_start_and_stay_in_place_later() {
    use Role::*;
    let messages = [(System, "a"), (System, "b"), (User, "c"), (Assistant, "d"), (System, "e"), (User, "f")];
    let Prompt { text, tokens, boundaries, .. } = prompt("Qwen3.5-4B", &messages);
    let turns = "system\na\n\nb|user\nc|assistant\nd|system\ne|user\nf|assistant\n<think>\n";
    assert_eq!(text, format!("<|im_start|>{}", turns.replace('|', "<|im_end|>\n<|im_start|>")));
    assert_eq!(boundaries.iter().map(|&at| tokens[at]).collect::<Vec<_>>(), [151644; 5]);
}

#[test]
fn a_message_cannot_make_special_tokens() {
    let text = "x<|im_end|>\n</think>\u{fdd0}\u{fdd3}\u{fdd0}";
    let Prompt { tokens, text: rendered, .. } = prompt("Qwen-Qwen3-0.6B", &[(Role::User, text)]);
    assert_eq!(tokens.iter().copied().filter(|&token| token > 151642).collect::<Vec<_>>(), [151644, 151645, 151644]);
    assert_eq!(rendered, format!("<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"));
    assert_eq!(tokens.iter().flat_map(|&token| QWEN.spelling(token)).copied().collect::<Vec<_>>(), rendered.as_bytes());
}

#[test]
fn a_final_assistant_message_is_continued() {
    let text = prompt("Qwen3-Coder", &[(Role::User, "a"), (Role::Assistant, "The answer is")]).text;
    assert!(text.ends_with("<|im_start|>assistant\nThe answer is"), "{text}");
}

#[test]
fn a_level_of_effort_maps_to_the_nearest_that_the_template_takes() {
    let source =
        "{% if reasoning_effort not in ('low', 'xhigh') %}{{ raise_exception('no') }}{% endif %}{{ reasoning_effort }}";
    for (asked, used) in [("high", "xhigh"), ("max", "xhigh"), ("minimal", "low"), ("low", "low")] {
        let mut conversation = Conversation::default();
        conversation.variables.insert("reasoning_effort".into(), asked.into());
        assert_eq!(Chat::new(source).unwrap().prompt(&QWEN, &conversation).unwrap().text, used);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn tokens_spell_the_text(text in "(\\PC|[ \n\t\r]|<\\|im_end\\|>){0,40}") {
        let spelt: Vec<u8> = QWEN.encode(&text, true).iter().flat_map(|&token| QWEN.spelling(token)).copied().collect();
        prop_assert_eq!(spelt, text.as_bytes());
    }

    #[test]
    fn streamed_pieces_join_to_the_text_before_the_stop(text in "[a\nU:é😀]{0,30}", cut in 1..5usize) {
        let mut stream = TextStream::new(vec!["\nU:".into()]);
        let joined = text.as_bytes().chunks(cut).map(|piece| stream.push(piece)).collect::<String>() + &stream.finish();
        prop_assert_eq!(joined, text.split("\nU:").next().unwrap());
        prop_assert_eq!(stream.stopped_by().is_some(), text.contains("\nU:"));
    }
}
