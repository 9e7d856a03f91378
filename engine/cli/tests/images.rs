//! Images in requests and in `run`, on the tiny models that oracles/vision_fixtures.py makes.

mod common;

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::Command;

use common::server::{Server, with};
use pronghorn_image::ImageFile;
use serde_json::{Value, json};

const CHAT: &str = "/v1/chat/completions";
const RESPONSES: &str = "/v1/responses";
const MODEL: &str = "vision-qwen35moe";
const MMPROJ: &str = "tests/fixtures/vision.mmproj.gguf";
const FILES: &str = "../image/tests/fixtures";
const ENCODED: &str = "pronghorn:images_encoded_total";
const PAD: &str = "<|vision_start|><|image_pad|><|vision_end|>";
const TOKEN_SIDE: usize = 32;
const MIB: usize = 1 << 20;

fn serve(name: &str, flags: &str) -> Server {
    Server::fixture(name, &format!("--mmproj {MMPROJ} {flags}"))
}

/// A PNG of random greys, whose size is given in tokens.
fn png(columns: usize, rows: usize, seed: u64) -> Vec<u8> {
    let (width, height) = (columns * TOKEN_SIDE, rows * TOKEN_SIDE);
    let mut random = pronghorn_gguf::Random::new(seed);
    let greys: Vec<u8> = (0..width * height).map(|_| random.bits() as u8).collect();
    let mut bytes = Vec::new();
    let mut encoder = png::Encoder::new(&mut bytes, width as u32, height as u32);
    encoder.set_compression(png::Compression::NoCompression);
    encoder.write_header().unwrap().write_image_data(&greys).unwrap();
    bytes
}

fn file(name: &str) -> Vec<u8> {
    fs::read(format!("{FILES}/{name}")).unwrap()
}

/// A GIF whose header says that it has this size.
fn claiming(width: u16, height: u16) -> Vec<u8> {
    let mut gif = file("hole.gif");
    gif[6..10].copy_from_slice([width, height].map(u16::to_le_bytes).as_flattened());
    gif
}

fn data_url(bytes: &[u8]) -> String {
    use base64::Engine;
    format!("data:image/png;base64,{}", base64::engine::general_purpose::STANDARD.encode(bytes))
}

fn at(url: &str) -> Value {
    json!({"type": "image_url", "image_url": {"url": url}})
}

fn image(bytes: &[u8]) -> Value {
    at(&data_url(bytes))
}

fn text(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

fn request(messages: &[Value]) -> Value {
    json!({"messages": messages, "max_tokens": 3, "temperature": 0, "ignore_eos": true, "logprobs": true})
}

fn asking(parts: &[Value]) -> Value {
    request(&[json!({"role": "user", "content": parts})])
}

/// The answer's log-probabilities, which on the CPU are the same bits for the same input.
fn odds(reply: &Value) -> Vec<f64> {
    let draws = reply["choices"][0]["logprobs"]["content"].as_array().unwrap();
    assert!(!draws.is_empty());
    draws.iter().map(|draw| draw["logprob"].as_f64().unwrap()).collect()
}

fn prompt_tokens(reply: &Value) -> usize {
    reply["usage"]["prompt_tokens"].as_u64().unwrap() as usize
}

fn cached_tokens(reply: &Value) -> usize {
    reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap() as usize
}

fn assert_refused(server: &Server, path: &str, body: &Value, status: u16, words: &str) {
    let (got, text) = server.send(path, body.to_string().as_bytes());
    assert!(got == status && text.contains(words), "{words}: {got} {text:.400}");
}

/// Returns stdout, or else stderr.
fn pronghorn(line: &str) -> Result<String, String> {
    let output = Command::new(env!("CARGO_BIN_EXE_pronghorn")).args(line.split_whitespace()).output().unwrap();
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
}

#[test]
fn a_conversation_that_resends_five_screenshots_encodes_each_once() {
    for name in [MODEL, "vision-qwen4exp"] {
        let server = serve(name, "");
        let (mut messages, mut last) = (Vec::new(), Value::Null);
        for turn in 0..10 {
            let screenshot = (turn % 2 == 0).then(|| image(&png(8, 5, turn)));
            let parts: Vec<_> =
                screenshot.into_iter().chain([text(&format!("What changed in step {turn}, and why?"))]).collect();
            messages.push(json!({"role": "user", "content": parts}));
            let reply = server.post(CHAT, &request(&messages));
            // A snapshot may lie this far before the last prompt's end.
            const SLACK: usize = 48;
            assert!(turn == 0 || cached_tokens(&reply) + SLACK >= prompt_tokens(&last), "{name}, turn {turn}: {reply}");
            messages.push(json!({"role": "assistant", "content": "Something."}));
            last = reply;
        }
        assert_eq!([ENCODED, "pronghorn:images_cached_total"].map(|name| server.metric(name)), [5.0, 25.0]);
        server.log_line("images: 4 cached, 1 encoded in ");
        messages.pop();
        let whole = server.post(CHAT, &with(&request(&messages), json!({"cache_prompt": false})));
        assert_eq!((odds(&whole), cached_tokens(&whole)), (odds(&last), 0), "{name}");
    }
}

#[test]
fn two_images_of_one_size_never_share_a_cached_prefix() {
    const IMAGE_TOKENS: usize = 16 * 10;
    let server = serve(MODEL, "");
    let body = |seed| {
        let system = json!({"role": "system", "content": "Look closely. ".repeat(8)});
        request(&[system, json!({"role": "user", "content": [image(&png(16, 10, seed)), text("What is it?")]})])
    };
    let [first, again, other] = [1, 1, 2].map(|seed| server.post(CHAT, &body(seed)));
    let outside = prompt_tokens(&first) - IMAGE_TOKENS;
    assert!(cached_tokens(&again) > IMAGE_TOKENS && (1..outside).contains(&cached_tokens(&other)), "{again} {other}");
    assert!(odds(&again) == odds(&first) && odds(&other) != odds(&first));
    assert_eq!(odds(&other), odds(&server.post(CHAT, &with(&body(2), json!({"cache_prompt": false})))));
}

#[test]
fn the_official_packages_send_an_image_on_every_route() {
    let template = "../../target/oracles/llama.cpp/models/templates/Qwen3.5-4B.jinja";
    let server = serve(MODEL, &format!("--chat-template-file {template} --reasoning off"));
    let mut clients = Command::new("../../target/python/bin/python");
    let output = clients.args(["tests/image_clients.py", &server.url(""), FILES]).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert_eq!(server.metric(ENCODED), 2.0);
}

#[test]
fn the_model_sees_the_picture_that_a_file_shows() {
    let server = serve(MODEL, "");
    let seen = |name: &str| odds(&server.post(CHAT, &asking(&[image(&file(name))])));
    for (name, shown) in [("sideways.png", "picture.png"), ("alpha.webp", "shows-alpha.png")] {
        assert_eq!(seen(name), seen(shown), "{name}");
    }
    assert_ne!(seen("picture.png"), seen("shows-alpha.png"));
}

#[test]
fn only_an_image_of_the_users_or_a_tools_makes_image_tokens() {
    let server = serve(MODEL, "");
    assert!(server.get("/props").1.contains(r#""vision":true"#));
    let picture = image(&png(4, 3, 0));
    let parts = [text("a"), text("b"), picture.clone(), text(PAD), picture.clone()];
    let body = request(&[json!({"role": "system", "content": [picture]}), json!({"role": "user", "content": parts})]);
    let prompt = server.post("/apply-template", &body)["prompt"].take();
    let expected = format!("shown here]<|im_end|>\n<|im_start|>user\na\nb{PAD}{PAD}{PAD}<|im_end|>");
    assert!(prompt.as_str().unwrap().contains(&expected), "{prompt}");

    let count = |body: &Value| server.post(&format!("{CHAT}/input_tokens"), body)["input_tokens"].as_u64().unwrap();
    let empty = count(&asking(&[]));
    assert_eq!(count(&asking(&[picture])) - empty, 2 + 4 * 3);
    assert!(count(&asking(&[text(PAD)])) - empty > 20);
    assert_eq!(server.metric(ENCODED), 0.0);
    assert_eq!(prompt_tokens(&server.post(CHAT, &with(&body, json!({"n": 2})))) as u64, count(&body));
    assert_eq!(server.metric(ENCODED), 1.0);
    server.log_line("left out of the prompt: image_url");
}

#[test]
fn a_tools_result_comes_before_the_message_that_holds_it_and_so_does_its_image() {
    let server = serve(MODEL, "");
    let [own, result] = [png(4, 2, 1), png(3, 5, 2)];
    let block = |bytes: &[u8]| json!({"type": "image", "source": {"type": "url", "url": data_url(bytes)}});
    let content = json!([block(&own), {"type": "tool_result", "tool_use_id": "c", "content": [block(&result)]}]);
    server.post("/v1/messages", &json!({"messages": [{"role": "user", "content": content}], "max_tokens": 1}));
    let messages =
        [("tool", &result), ("user", &own)].map(|(role, bytes)| json!({"role": role, "content": [image(bytes)]}));
    let reply = server.post(CHAT, &request(&messages));
    assert!(cached_tokens(&reply) > 4 * 2 + 3 * 5, "{reply}");
}

#[test]
fn a_bad_image_gets_a_400_that_names_it_and_the_limit() {
    let server = serve(MODEL, "-c 1024");
    let cut = file("baseline.jpg")[..2000].to_vec();
    for (part, words) in [
        (image(&cut), "the image cannot be decoded: the JPEG is cut short"),
        (image(b"<svg/>"), "the image is not a PNG, JPEG, WebP or GIF"),
        (image(&claiming(60_000, 60_000)), "the image is 60000 by 60000 pixels, which is over 64 megapixels"),
        (image(&claiming(402, 2)), "the image is 402 by 2 pixels, and one side may be at most 200 times"),
        (at("photo.png"), "the image is not in base64"),
        (
            at(&server.url("/a.png")),
            "images are not fetched; send it in base64, or start the server with --media-allow-urls",
        ),
        (at("file://a.png"), "files are not read; send the image in base64, or start the server with --media-path"),
        (json!({"type": "input_image", "file_id": "f"}), "expected an image in base64 or its URL; a file_id"),
    ] {
        assert_refused(&server, CHAT, &asking(&[text("a"), part]), 400, &format!("messages[0].content[1]: {words}"));
    }
    let overlong = asking(&[image(&png(4, 2, 0)), image(&claiming(1024, 1024))]);
    assert_refused(&server, CHAT, &overlong, 400, "exceed_context_size_error");
    assert_refused(&server, CHAT, &asking(&vec![image(&claiming(8000, 8000)); 2000]), 400, r#""n_prompt_tokens":819"#);
    assert_eq!(server.metric(ENCODED), 0.0);
    server.wait_for("pronghorn:request_memory_bytes", |bytes| bytes == 0.0);
}

#[test]
fn images_may_take_a_body_and_a_stored_response_past_the_limit_of_text() {
    let server = serve(MODEL, "");
    let padded = |mebibytes: usize| [png(4, 2, 0), vec![0; mebibytes * MIB]].concat();
    let part = json!({"type": "input_image", "image_url": data_url(&padded(13))});
    let first =
        server.post(RESPONSES, &json!({"input": [{"role": "user", "content": [part]}], "max_output_tokens": 1}));
    let next = json!({"previous_response_id": first["id"], "input": "More.", "max_output_tokens": 1});
    server.post(RESPONSES, &next);
    assert_eq!([ENCODED, "pronghorn:images_cached_total"].map(|name| server.metric(name)), [1.0, 1.0]);

    for (bytes, words) in [(16 * MIB, "over 16 MiB without its images"), (64 * MIB, "over 64 MiB")] {
        let (status, text) = server.send(CHAT, format!(r#"{{"user": "{}"}}"#, "a".repeat(bytes)).as_bytes());
        assert!(status == 413 && text.contains(words), "{status} {text}");
    }
}

#[test]
fn a_client_that_leaves_stops_its_queue_of_images() {
    const IMAGES: u64 = 15;
    let server = serve(MODEL, "");
    let parts: Vec<_> = (0..IMAGES).map(|seed| image(&png(32, 16, seed))).collect();
    let connection = server.open(CHAT, &asking(&parts));
    server.wait_for("vllm:num_requests_waiting", |waiting| waiting == 1.0);
    drop(connection);
    server.log_line("the client hung up");
    // This one's image is behind any that were left in the queue.
    server.post(CHAT, &asking(&[image(&png(4, 2, 0))]));
    assert!(server.metric(ENCODED) < IMAGES as f64);
}

#[test]
fn a_slot_with_an_image_is_not_saved() {
    let folder = tempfile::tempdir().unwrap();
    let server = serve(MODEL, &format!("-np 1 --slot-save-path {}", folder.path().display()));
    let name = json!({"filename": "a"});
    server.post(CHAT, &asking(&[image(&png(4, 2, 0))]));
    assert_refused(&server, "/slots/0?action=save", &name, 400, "that slot has images");
    assert!(!folder.path().join("a").exists());
    server.post(CHAT, &asking(&[text("a")]));
    assert_ne!(server.post("/slots/0?action=save", &name)["n_saved"], 0);
}

/// Serves a picture at `/a.png`, leads there from `/moved`, and never ends `/endless`. Returns its address.
fn picture_host() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut connection in listener.incoming().flatten() {
            let lines = BufReader::new(&connection).lines().map(Result::unwrap);
            let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let path = head[0].split(' ').nth(1).unwrap();
            let (status, body) = match path {
                "/a.png" | "/endless" => ("200 OK", file("picture.png")),
                "/moved" => ("302 Found\r\nLocation: /a.png\r\nContent-Length: 0", Vec::new()),
                _ => ("404 Not Found", Vec::new()),
            };
            write!(connection, "HTTP/1.1 {status}\r\nConnection: close\r\n\r\n").unwrap();
            connection.write_all(&body).unwrap();
            while path == "/endless" && connection.write_all(&[0; 1 << 16]).is_ok() {}
        }
    });
    address
}

#[test]
fn urls_and_files_are_read_as_far_as_the_flags_allow() {
    let (host, root) = (picture_host(), tempfile::tempdir().unwrap());
    let (folder, outside) = (root.path().join("media"), root.path().join("media-private.png"));
    fs::create_dir(&folder).unwrap();
    [&folder.join("a b.png"), &outside].iter().for_each(|path| fs::write(path, file("picture.png")).unwrap());
    std::os::unix::fs::symlink(&outside, folder.join("link.png")).unwrap();

    let server = serve(MODEL, &format!("--media-allow-private-urls --media-path {}", folder.display()));
    let inline = odds(&server.post(CHAT, &asking(&[image(&file("picture.png"))])));
    let absolute = format!("file://{}/a%20b.png", folder.display());
    for url in [&format!("{host}/a.png"), &format!("{host}/moved"), "file://a b.png", &absolute] {
        assert_eq!(odds(&server.post(CHAT, &asking(&[at(url)]))), inline, "{url}");
    }
    assert_eq!(server.metric(ENCODED), 1.0);
    for path in ["../media-private.png", "%2e%2e/media-private.png", outside.to_str().unwrap(), "link.png", "", "b.png"]
    {
        assert_refused(
            &server,
            CHAT,
            &asking(&[at(&format!("file://{path}"))]),
            400,
            "no such file under --media-path",
        );
    }
    assert_refused(
        &server,
        CHAT,
        &asking(&[at(&format!("{host}/SECRET"))]),
        400,
        "cannot be fetched: http status: 404",
    );
    assert_refused(&server, CHAT, &asking(&[at(&format!("{host}/endless"))]), 400, "the image is over 20 MiB");
    server.log_line("over 20 MiB");
    assert!(!server.log.lock().unwrap().contains("SECRET"));

    let server = serve(MODEL, "--media-allow-urls");
    assert_refused(&server, CHAT, &asking(&[at(&format!("{host}/a.png"))]), 400, "its address is not public");
}

#[test]
fn llama_servers_flags_choose_the_encoder_and_the_size() {
    let published = "--jinja -fa on -ngl 99 --temp 0.6 --split-mode none --main-gpu 0";
    let server = serve(MODEL, &format!("{published} --no-mmproj-offload --image-min-tokens 12 --image-max-tokens 24"));
    let tokens = |columns, rows| prompt_tokens(&server.post(CHAT, &asking(&[image(&png(columns, rows, 0))])));
    assert_eq!([tokens(3, 1), tokens(12, 8)], [tokens(4, 4) - 4, tokens(4, 4) + 8]);
    server.log_line("1 scaled down to --image-max-tokens");

    let server = serve(MODEL, "--no-mmproj");
    assert!(server.get("/props").1.contains(r#""vision":false"#));
    server.post(CHAT, &asking(&[at("not even an image")]));

    for (name, flags, cause) in [
        ("llama", "", "the mmproj is for another model"),
        ("qwen35moe", "", "the mmproj is for another model"),
        (MODEL, "-mm tests/fixtures/llama.gguf", "not an mmproj file"),
        (MODEL, "--image-min-tokens 4097", "over the maximum of 4096"),
        (MODEL, "--media-path missing", "missing is not a folder"),
    ] {
        let line = format!("-m {} --mmproj {MMPROJ} {flags}", common::path(name));
        let log = Server::start(line.split_whitespace()).err().unwrap();
        assert!(log.contains(cause), "{log}");
    }
}

#[test]
fn inspect_counts_the_encoder() {
    let mmproj = tempfile::NamedTempFile::new().unwrap();
    pronghorn_synth::Shape::open("qwen3.6-35b-a3b").unwrap().mmproj().unwrap().write_header(mmproj.path()).unwrap();
    let largest = |flags: &str| -> usize {
        let plan = pronghorn(&format!("inspect qwen3.6-35b-a3b --card 8G --host 64G {flags}")).unwrap();
        plan.split_once("largest context: ").unwrap().1.split(' ').next().unwrap().parse().unwrap()
    };
    let flag = format!("--mmproj {}", mmproj.path().display());
    let (without, on_card, on_cpu) = (largest(""), largest(&flag), largest(&format!("{flag} --no-mmproj-offload")));
    assert!(on_card < on_cpu && on_cpu <= without, "{without} {on_card} {on_cpu}");
}

#[test]
fn run_answers_about_images_as_the_server_does() {
    let folder = tempfile::tempdir().unwrap();
    let with_comma = folder.path().join("Dec,29.png");
    fs::write(&with_comma, file("alpha.png")).unwrap();
    let run = |flags: &str| {
        pronghorn(&format!("run -m {} --device cpu -t 1 --temp 0 -n 12 -p a {flags}", common::path(MODEL)))
    };
    let images = format!("--image {FILES}/picture.png,{FILES}/grey.jpg --image {}", with_comma.display());
    let parts =
        ["picture.png", "grey.jpg", "alpha.png"].map(|name| at(&ImageFile::new(file(name)).unwrap().data_url()));
    let body = with(&asking(&[&parts[..], &[text("a")]].concat()), json!({"max_tokens": 12, "ignore_eos": false}));
    let served = serve(MODEL, "").post(CHAT, &body)["choices"][0]["message"]["content"].take();
    let answer = run(&format!("-mm {MMPROJ} {images}")).unwrap();
    assert_eq!(answer.trim(), served.as_str().unwrap().trim());
    assert_ne!(answer, run("").unwrap());

    assert!(run(&images).unwrap_err().contains("name the model's with --mmproj"));
    assert!(
        run(&format!("-mm {MMPROJ} --image Cargo.toml")).unwrap_err().contains("Cargo.toml: the image is not a PNG")
    );
}
