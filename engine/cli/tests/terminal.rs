//! `run` on a pseudo-terminal. What the chat holds is read back through `/save`.

mod common;

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use pronghorn_chat::Tokenizer;
use pronghorn_gguf::Metadata;
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, Winsize};
use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

const PATIENCE: Duration = Duration::from_secs(120);
/// The editor asks for pastes to be bracketed each time that it starts to read.
const READY: &str = "\x1b[?2004h";
const UP: &str = "\x1b[A";
const ALT_ENTER: &str = "\x1b\r";
const CTRL_C: &str = "\x03";
const CTRL_D: &str = "\x04";
const PICTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../image/tests/fixtures/picture.png");
const DIM: &str = "\x1b[2m";
/// GGUF's token type for ordinary text.
const NORMAL_TOKEN: i32 = 1;
/// Opens the thinking unless that is turned off. The tiny model never closes it.
const THINKING_TEMPLATE: &str = "{% for m in messages %}{{ m.content }}\n{% endfor %}\
    {% if enable_thinking is not defined or enable_thinking %}<think>{% endif %}";

/// A home folder with `model.gguf`: a tiny model of random weights, whose answers end only at a limit.
fn home(template: Option<&str>) -> TempDir {
    let home = tempdir().unwrap();
    common::edit("qwen3", &home.path().join("model.gguf"), |metadata, _| {
        remove_endings(metadata);
        metadata.insert("qwen3.context_length", 1u32 << 20);
        template.map(|source| metadata.insert("tokenizer.chat_template", source));
    });
    home
}

/// Random weights draw an end token within some dozens of steps, which would race a test's Ctrl-C. A token ends an
/// answer if the metadata names it, or if it is a control token with a known spelling.
fn remove_endings(metadata: &mut Metadata) {
    for (key, value) in std::mem::take(metadata).iter() {
        if key != "tokenizer.ggml.eos_token_id" {
            metadata.insert(key, value.clone());
        }
    }
    let vocabulary = metadata.required::<Vec<String>>("tokenizer.ggml.tokens").unwrap().len();
    metadata.insert("tokenizer.ggml.token_type", vec![NORMAL_TOKEN; vocabulary]);
    assert!(Tokenizer::new(metadata).unwrap().endings().is_empty());
}

/// `flags` are split at spaces.
fn run_in(home: &Path, mut command: Command, flags: &str) -> Command {
    command.args("run -m model.gguf --device cpu -t 1 --temp 0".split(' ')).args(flags.split(' '));
    command.current_dir(home).env_clear().env("HOME", home).env("TERM", "xterm");
    command
}

struct Terminal<'a> {
    home: &'a Path,
    process: Child,
    keyboard: File,
    screen: mpsc::Receiver<Vec<u8>>,
    unread: Vec<u8>,
}

impl<'a> Terminal<'a> {
    fn start(home: &'a TempDir, flags: &str) -> Self {
        let master = pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
        pty::unlockpt(&master).unwrap();
        termios::tcsetwinsize(&master, Winsize { ws_row: 50, ws_col: 200, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
        let name = pty::ptsname(&master, Vec::new()).unwrap().into_string().unwrap();
        let slave = || File::options().read(true).write(true).custom_flags(libc::O_NOCTTY).open(&name).unwrap();

        // Ctrl-C becomes a signal only on a process's controlling terminal.
        let mut command = Command::new("setsid");
        command.args(["--ctty", env!("CARGO_BIN_EXE_pronghorn")]);
        let mut command = run_in(home.path(), command, flags);
        let process = command.stdin(slave()).stdout(slave()).stderr(slave()).spawn().unwrap();

        let keyboard = File::from(master);
        let mut output = keyboard.try_clone().unwrap();
        let (sender, screen) = mpsc::channel();
        std::thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(length @ 1..) = output.read(&mut buffer) {
                sender.send(buffer[..length].to_vec()).ok();
            }
        });
        let mut terminal = Self { home: home.path(), process, keyboard, screen, unread: Vec::new() };
        terminal.wait_for(READY);
        terminal
    }

    fn press(&mut self, keys: &str) {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
    }

    /// Returns what was shown before `text`.
    fn wait_for(&mut self, text: &str) -> String {
        String::from_utf8(self.bytes_before(text)).unwrap()
    }

    fn bytes_before(&mut self, text: &str) -> Vec<u8> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            if let Some(start) = self.unread.windows(text.len()).position(|window| window == text.as_bytes()) {
                return self.unread.drain(..start + text.len()).take(start).collect();
            }
            match self.screen.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                Ok(bytes) => self.unread.extend(bytes),
                Err(_) => panic!("{text:?} is not in {:?}", String::from_utf8_lossy(&self.unread)),
            }
        }
    }

    /// Presses these keys and Enter, and returns what is shown until the next prompt.
    fn enter(&mut self, keys: &str) -> String {
        self.press(&format!("{keys}\r"));
        self.wait_for(READY)
    }

    fn conversation(&mut self) -> Value {
        assert!(self.enter("/save seen.json").contains("Saved"));
        let file: Value = serde_json::from_slice(&fs::read(self.home.join("seen.json")).unwrap()).unwrap();
        file["conversations"][0].clone()
    }

    fn said_by(&mut self, role: &str) -> Vec<String> {
        let messages = self.conversation()["messages"].as_array().unwrap().clone();
        let own = messages.iter().filter(|message| message["role"] == role);
        own.map(|message| message["content"].as_str().unwrap().into()).collect()
    }

    fn leave(mut self, keys: &str) {
        self.press(keys);
        while self.screen.recv_timeout(PATIENCE).is_ok() {}
        assert!(self.process.wait().unwrap().success());
    }
}

impl Drop for Terminal<'_> {
    fn drop(&mut self) {
        self.process.kill().ok();
        self.process.wait().ok();
    }
}

/// How many tokens of the prompt were computed, from the line after an answer.
fn tokens_read(shown: &str) -> usize {
    shown.rsplit_once("read ").unwrap().1.split(' ').next().unwrap().parse().unwrap()
}

#[test]
fn up_recalls_messages_of_this_chat_and_of_earlier_ones() {
    let home = home(None);
    let mut terminal = Terminal::start(&home, "-n 3");
    terminal.enter(&format!("first{ALT_ENTER}line"));
    terminal.enter(" private");
    terminal.enter(&format!("{UP} again"));
    assert_eq!(terminal.said_by("user"), ["first\nline", " private", "first\nline again"]);
    terminal.leave(CTRL_D);

    let mut terminal = Terminal::start(&home, "-n 3");
    terminal.enter(&UP.repeat(2));
    assert_eq!(terminal.said_by("user"), ["first\nline again"]);
    terminal.leave("/exit\r");
    let history = home.path().join(".local/state/pronghorn/history");
    assert_eq!(history.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert!(!fs::read_to_string(history).unwrap().contains("private"));
}

#[test]
fn a_pasted_paragraph_is_one_turn() {
    let home = home(None);
    let mut terminal = Terminal::start(&home, "-n 3");
    terminal.enter("Fix: \x1b[200~één\r\n\ttwo\r\r/exit\rthree\x1b[201~");
    assert_eq!(terminal.said_by("user"), ["Fix: één\n\ttwo\n\n/exit\nthree"]);
}

#[test]
fn ctrl_c_stops_an_answer_or_discards_a_line_and_the_chat_goes_on() {
    let home = home(Some(THINKING_TEMPLATE));
    let mut terminal = Terminal::start(&home, "-c 200000");
    for question in ["hello", "more"] {
        terminal.press(&format!("{question}\r"));
        terminal.wait_for(DIM);
        terminal.press(CTRL_C);
        // At Ctrl-C the terminal discards its pending output, which can cut a character in two.
        let shown = String::from_utf8_lossy(&terminal.bytes_before(READY)).into_owned();
        assert!(shown.contains("Stopped."), "{shown:?}");
        terminal.press(&format!("never sent{CTRL_C}"));
        assert!(terminal.wait_for(READY).contains("Ctrl-D or /exit leaves."));
    }
    assert_eq!(terminal.said_by("user"), ["hello", "more"]);
    assert_ne!(terminal.conversation()["messages"][1]["reasoning"].as_str().unwrap(), "");
    terminal.leave(CTRL_D);
}

#[test]
fn a_full_context_drops_the_oldest_turns_and_says_so() {
    let home = home(None);
    let mut terminal = Terminal::start(&home, "-c 256 -n 2");
    let questions = ["1", "2", "3", "4"].map(|digit| digit.repeat(70));
    for question in &questions[..2] {
        assert!(!terminal.enter(question).contains("dropped"));
    }
    for question in &questions[2..] {
        let shown = terminal.enter(question);
        assert!(shown.contains("The context of 256 tokens is full, so the oldest turn was dropped."), "{shown}");
        assert!(tokens_read(&shown) > 2 * 70, "the turn before this one must be kept: {shown}");
    }
    assert!(terminal.enter(&"5".repeat(300)).contains("exceeds the available context size (256 tokens)"));
    assert!(terminal.enter(&"6".repeat(200)).contains("the oldest 2 turns were dropped"));
    assert_eq!(terminal.said_by("user")[..4], questions, "what is saved keeps the dropped turns");

    let mut terminal = Terminal::start(&home, "-c 64");
    assert!(terminal.enter("hello").contains("The context of 64 tokens is full, so the answer ends here."));
}

#[test]
fn a_saved_conversation_goes_on_as_it_would_have() {
    let home = home(None);
    let mut first = Terminal::start(&home, "-n 8");
    first.enter("/system Be brief.");
    first.enter("hello");
    assert!(first.enter("/save '~/my chat.json'").contains("Saved 2 messages"));
    first.enter("and then?");
    let expected = first.conversation();
    assert!(expected["system"] == "Be brief." && expected["messages"].as_array().unwrap().len() == 4);

    // As it was written, and as editors on Windows would save it again.
    let text = fs::read_to_string(home.path().join("my chat.json")).unwrap();
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let utf16 = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [text.into_bytes(), windows.into_bytes(), utf16] {
        fs::write(home.path().join("my chat.json"), bytes).unwrap();
        let mut second = Terminal::start(&home, "-n 8");
        assert!(second.enter("/load my chat.json").contains("Loaded 2 messages"));
        second.enter("and then?");
        assert_eq!(second.conversation(), expected);
    }

    std::os::unix::fs::symlink("my chat.json", home.path().join("link.json")).unwrap();
    assert!(first.enter("/save link.json").contains("Saved 4 messages"));
    assert!(fs::read_to_string(home.path().join("my chat.json")).unwrap().contains("and then?"));

    first.enter("/clear");
    assert_eq!(first.conversation(), json!({"system": "Be brief.", "messages": []}));
}

#[test]
fn a_wrong_file_or_command_is_named_and_costs_nothing() {
    let home = home(None);
    let mut terminal = Terminal::start(&home, "-n 2");
    terminal.enter("hello");
    let file = |version, conversations| json!({"format": "pronghorn-chat", "version": version, "conversations": conversations});
    let attached = json!({"role": "user", "content": "", "attachments": [{"name": "a", "text": "b"}]});
    for (text, cause) in [
        ("my notes".into(), "it is not JSON"),
        ("[]".into(), "it is not a saved conversation"),
        (file(2, json!([])).to_string(), "it has version 2, and this program reads 1"),
        (file(1, json!([{"messages": []}, {"messages": []}])).to_string(), "it holds 2 conversations"),
        (file(1, json!([{"messages": [{"role": "king", "content": ""}]}])).to_string(), "unknown variant `king`"),
        (file(1, json!([{"messages": [attached]}])).to_string(), "it has attachments"),
    ] {
        fs::write(home.path().join("other"), &text).unwrap();
        assert!(terminal.enter("/load other").contains(cause), "{cause}");
        assert!(terminal.enter("/save other").contains("other exists, and is not one saved conversation"));
        assert_eq!(fs::read_to_string(home.path().join("other")).unwrap(), text);
    }
    for (line, cause) in [
        ("/load missing", "cannot load missing: No such file"),
        ("/save missing/chat.json", "cannot write missing/chat.json"),
        ("/think off", "cannot turn thinking on or off"),
        (&format!("/image {PICTURE}"), "no image encoder is loaded"),
        ("/nonsense", "there is no command /nonsense"),
        ("/help", "/system [TEXT]"),
    ] {
        assert!(terminal.enter(line).contains(cause), "{line}");
    }
    assert_eq!(terminal.said_by("user"), ["hello"]);
}

#[test]
fn an_image_goes_with_the_next_message_and_is_saved_and_loaded_with_it() {
    let home = home(None);
    for (fixture, name) in [("vision-qwen35moe", "sighted.gguf"), ("vision.mmproj", "mmproj.gguf")] {
        fs::copy(common::path(fixture), home.path().join(name)).unwrap();
    }
    let picture = fs::read(PICTURE).unwrap();
    fs::write(home.path().join("cut.png"), &picture[..picture.len() / 2]).unwrap();
    let mut terminal = Terminal::start(&home, "-n 8 -m sighted.gguf --mmproj mmproj.gguf");
    assert!(terminal.enter("/image cut.png").contains("cut.png: the image cannot be decoded"));
    assert!(terminal.enter(&format!("/image '{PICTURE}'")).contains("as 12 tokens"));
    terminal.enter("one");
    terminal.enter("/save first.json");
    terminal.enter("two");
    let whole = terminal.conversation();
    let image = pronghorn_image::ImageFile::new(picture).unwrap().data_url();
    assert_eq!(whole["messages"][0]["attachments"], json!([{"name": "picture.png", "image": image}]));
    assert!(whole["messages"][2]["attachments"].is_null());

    terminal.enter("/load first.json");
    terminal.enter("two");
    assert_eq!(terminal.conversation(), whole);
    terminal.enter("/clear");
    terminal.enter("one");
    assert_ne!(terminal.conversation()["messages"][1], whole["messages"][1]);
    assert!(
        Terminal::start(&home, "-n 2").enter("/load first.json").contains("first.json has images: no image encoder")
    );
}

#[test]
fn thinking_is_dimmed_and_control_characters_are_shown_but_a_pipe_gets_plain_text() {
    let home = home(Some(THINKING_TEMPLATE));
    let mut terminal = Terminal::start(&home, "-n 200 --temp 5 --top-k 0 --top-p 1 --min-p 0 --seed 1");
    let shown = terminal.enter("hello");
    let thinking = terminal.conversation()["messages"][1]["reasoning"].as_str().unwrap().to_owned();
    let control = thinking.chars().find(|letter| ('\x01'..'\x08').contains(letter)).unwrap();
    let picture = char::from_u32(0x2400 + u32::from(control)).unwrap();
    assert!(shown.contains(&format!("{DIM}{picture}")) && !shown.contains(control), "{shown:?}");
    terminal.enter("/think off");
    assert!(!terminal.enter("again").contains(DIM));

    let command = Command::new(env!("CARGO_BIN_EXE_pronghorn"));
    let mut command = run_in(home.path(), command, "-n 200 --temp 5 --top-k 0 --top-p 1 --min-p 0 --seed 1");
    let mut piped = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    piped.stdin.take().unwrap().write_all("\u{feff}hello\r\n\r\n".as_bytes()).unwrap();
    assert_eq!(String::from_utf8(piped.wait_with_output().unwrap().stdout).unwrap().trim(), thinking.trim());
}
