//! Who is let in, where the server listens, and what it logs.

mod common;

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};

use common::server::{Server, tokens};
use serde_json::json;

fn exchange(mut connection: impl Read + Write, route: &str, headers: &str) -> String {
    let head = format!("POST {route} HTTP/1.1\r\n{headers}\r\nContent-Type: text/plain\r\nConnection: close");
    write!(connection, "{head}\r\nContent-Length: 2\r\n\r\n{{}}").unwrap();
    let mut reply = String::new();
    connection.read_to_string(&mut reply).unwrap();
    reply
}

fn status(server: &Server, headers: &str) -> u16 {
    exchange(TcpStream::connect(&server.address).unwrap(), "/tokenize", headers)[9..12].parse().unwrap()
}

fn start(flags: &[&str]) -> Result<Server, String> {
    Server::start(["-m", &common::path("llama")].into_iter().chain(flags.iter().copied()))
}

#[test]
fn a_key_that_is_given_but_empty_stops_the_start() {
    for key in ["", " ", ",", " , "] {
        assert!(start(&["--api-key", key]).err().unwrap().contains("holds no key"), "{key:?}");
    }
    let unset = Server::after("export LLAMA_API_KEY=", ["-m", &common::path("llama")]);
    assert!(unset.err().unwrap().contains("holds no key"));
}

#[test]
fn a_file_of_keys_may_have_comments() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let with_file = |bytes: &[u8]| {
        fs::write(&file, bytes).unwrap();
        start(&["--api-key-file", file.path().to_str().unwrap()])
    };
    let server = with_file("\u{feff}# keys\r\nsesame # the first\r\n  a#b\t# the second\r\n".as_bytes()).unwrap();
    let statuses =
        ["sesame", "a#b", "a", "sesame # the first", "# keys"].map(|key| status(&server, &format!("X-Api-Key: {key}")));
    assert_eq!(statuses, [200, 200, 401, 401, 401]);
    assert!(with_file(b" # none\n").err().unwrap().contains("holds no key"));
    assert!(with_file(b"k\0e\0y\0").err().unwrap().contains("not ASCII"));
}

#[test]
fn a_keyless_server_refuses_other_sites_pages_and_names() {
    let closed = start(&[]).unwrap();
    let opened =
        start(&["--cors-origins", "https://page.invalid/, localhost", "--allowed-hosts", "Proxy.invalid"]).unwrap();
    for (headers, by_default, if_allowed) in [
        ("Host: localhost:1\r\nOrigin: http://localhost:3000", 200, 200),
        ("Host: [::1]:1", 200, 200),
        ("Host: pronghorn:8080\r\nOrigin: http://pronghorn:8080", 200, 200),
        ("Host: host.docker.internal", 200, 200),
        ("Host: localhost\r\nOrigin: https://page.invalid", 403, 200),
        ("Host: page.invalid", 403, 200),
        ("Host: proxy.invalid:443\r\nOrigin: https://proxy.invalid:443", 403, 200),
        ("Host: localhost.other.invalid\r\nOrigin: http://localhost.other.invalid", 403, 403),
        ("Host: localhost\r\nOrigin: null", 403, 403),
        ("Host: localhost\r\nOrigin: http://localhost\r\nOrigin: http://other.invalid", 403, 403),
        ("Host: localhost\r\nSec-Fetch-Site: cross-site\r\nSec-Fetch-Mode: no-cors", 403, 403),
    ] {
        assert_eq!([status(&closed, headers), status(&opened, headers)], [by_default, if_allowed], "{headers}");
    }
    let keyed = start(&["--api-key", "k"]).unwrap();
    assert_eq!(status(&keyed, "Host: proxy.invalid\r\nOrigin: https://page.invalid\r\nX-Api-Key: k"), 200);
}

#[test]
fn routes_are_served_under_a_prefix_and_on_a_unix_socket() {
    let folder = tempfile::tempdir().unwrap();
    let socket = folder.path().join("a.sock");
    // The second start finds the socket that the first one left.
    for _ in 0..2 {
        let hosts = format!("{},127.0.0.1", socket.display());
        let server = start(&["--host", &hosts, "--api-prefix", "/llm/", "--api-key", "k"]).unwrap();
        assert_eq!(
            ["/llm/health", "/llm/", "/llm/props", "/health"].map(|path| server.get(path).0),
            [200, 200, 401, 401]
        );
        assert_eq!(server.get("/llm"), server.get("/llm/"));
        assert!(
            exchange(UnixStream::connect(&socket).unwrap(), "/llm/tokenize", "X-Api-Key: k").contains(r#"{"tokens":["#)
        );
    }
}

#[test]
fn https_is_served_with_the_given_certificate() {
    let folder = tempfile::tempdir().unwrap();
    let [key, certificate] = ["key.pem", "cert.pem"].map(|name| folder.path().join(name).display().to_string());
    let request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1";
    let made = Command::new("openssl").args(request.split(' ')).args(["-keyout", &key, "-out", &certificate]).output();
    assert!(made.expect("openssl makes the certificate").status.success());
    assert!(
        start(&["--ssl-key-file", &certificate, "--ssl-cert-file", &certificate]).err().unwrap().contains("cert.pem")
    );

    let server = start(&["--ssl-key-file", &key, "--ssl-cert-file", &certificate]).unwrap();
    let mut client = Command::new("openssl");
    client.args(["s_client", "-quiet", "-verify_return_error", "-CAfile", &certificate, "-connect", &server.address]);
    let mut client = client.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    write!(client.stdin.as_ref().unwrap(), "GET /health HTTP/1.1\r\nConnection: close\r\n\r\n").unwrap();
    drop(client.stdin.take());
    assert!(client.wait_with_output().unwrap().stdout.ends_with(br#"{"status":"ok"}"#));
}

#[test]
fn each_request_has_one_line_in_the_log_with_no_prompt_and_no_key() {
    let server = start(&[]).unwrap();
    for length in [100, 150] {
        // A random answer could begin as the longer prompt goes on, and more would then be cached.
        let body = json!({"prompt": tokens(length, 0), "max_tokens": 3, "ignore_eos": true, "temperature": 0});
        server.stream("/v1/completions", &body);
    }
    let line = server.log_line("100 cached, 50 computed at ");
    assert!(line.contains("POST /v1/completions 200 in ") && line.contains("/s, 3 generated at "), "{line}");

    let image =
        json!([{"role": "user", "content": [{"type": "text", "text": "SECRET"}, {"type": "image\n\u{1b}[2J"}]}]);
    server.post(
        "/v1/messages?key=SECRET",
        &json!({"messages": image, "tools": [{"type": "web_search"}], "max_tokens": 1}),
    );
    let line = server.log_line("POST /v1/messages 200");
    assert!(
        line.contains(r"left out of the prompt: image\n\u{1b}[2J; not offered to the model: a tool of type web_search"),
        "{line}"
    );

    server.send("/completion", br#"{"prompt": "a", "temperature": "SECRET"}"#);
    assert!(server.log_line("POST /completion 400").ends_with("temperature has a wrong value"));
    server.send("/completions", br#"{"prompt": "a", "json_schema": {"type": "SECRET"}}"#);
    assert!(server.log_line("POST /completions 400").ends_with("the schema cannot be enforced"));
    assert_eq!(status(&server, "Host: a.invalid\r\nAuthorization: Bearer SECRET"), 403);
    assert!(server.log_line("POST /tokenize 403").contains("--allowed-hosts"));

    let endless =
        server.open("/chat/completions", &json!({"messages": [{"role": "user", "content": "a"}], "ignore_eos": true}));
    server.wait_for("vllm:num_requests_running", |running| running == 1.0);
    drop(endless);
    assert!(server.log_line("POST /chat/completions").ends_with("the client hung up"));
    let log = server.log.lock().unwrap().clone();
    assert!(log.matches(" POST /").count() == 7 && !log.contains("SECRET"), "{log}");
}

#[test]
fn a_template_saved_on_windows_gives_the_same_prompt() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "\u{feff}{% for m in messages %}\r\n{{ m.role }}:\r\n{{ m.content }}\r\n{% endfor %}\r\n")
        .unwrap();
    let server = start(&["--chat-template-file", file.path().to_str().unwrap()]).unwrap();
    let body = json!({"messages": [{"role": "user", "content": "a\r\nb"}]});
    assert_eq!(server.post("/apply-template", &body)["prompt"], "user:\na\r\nb\n");
}
