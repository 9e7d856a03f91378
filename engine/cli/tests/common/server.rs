//! A server on a free port of this machine, and a client for it.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::{Value, json};

pub struct Server {
    pub process: Child,
    pub address: String,
    pub log: Arc<Mutex<String>>,
    pub agent: ureq::Agent,
}

impl Server {
    pub fn fixture(name: &str, flags: &str) -> Self {
        Self::start(format!("-m {} {flags}", super::path(name)).split_whitespace()).unwrap()
    }

    /// Takes a command line as llama-server would. If the server exits with a failure instead, returns its log.
    pub fn start<'a>(flags: impl IntoIterator<Item = &'a str>) -> Result<Self, String> {
        Self::after("true", flags)
    }

    /// The same, after a line of shell that sets limits or variables.
    pub fn after<'a>(line: &str, flags: impl IntoIterator<Item = &'a str>) -> Result<Self, String> {
        let mut command = Command::new("sh");
        command.args(["-c", &format!(r#"{line} && exec "$0" "$@""#), env!("CARGO_BIN_EXE_pronghorn")]);
        command.args("--port 0 --metrics -t 1 -v".split(' ')).args(flags).env("CUDA_VISIBLE_DEVICES", "");
        let mut process = command.stderr(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(process.stderr.take().unwrap()).lines().map(|line| line.unwrap() + "\n");
        let mut log = String::new();
        let address = lines
            .by_ref()
            .inspect(|line| log += line)
            .find_map(|line| Some(line.split_once("listening on http")?.1.split_once("://")?.1.trim().to_owned()));
        let config = ureq::Agent::config_builder()
            .http_status_as_error(false)
            .proxy(None)
            .timeout_global(Some(Duration::from_secs(300)));
        let mut server = Self {
            process,
            address: address.unwrap_or_default(),
            log: Arc::new(log.into()),
            agent: config.build().into(),
        };
        if server.address.is_empty() {
            assert!(!server.process.wait().unwrap().success());
            return Err(server.log.lock().unwrap().clone());
        }
        let log = server.log.clone();
        std::thread::spawn(move || lines.for_each(|line| *log.lock().unwrap() += &line));
        Ok(server)
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.address)
    }

    pub fn get(&self, path: &str) -> (u16, String) {
        let mut response = self.agent.get(self.url(path)).call().unwrap();
        (response.status().as_u16(), response.body_mut().read_to_string().unwrap())
    }

    pub fn send(&self, path: &str, body: &[u8]) -> (u16, String) {
        let mut response = self.agent.post(self.url(path)).send(body).unwrap();
        (response.status().as_u16(), response.body_mut().with_config().limit(1 << 30).read_to_string().unwrap())
    }

    pub fn post(&self, path: &str, body: &Value) -> Value {
        let (status, text) = self.send(path, body.to_string().as_bytes());
        assert_eq!(status, 200, "{text}");
        serde_json::from_str(&text).unwrap()
    }

    /// The events of a streamed reply.
    pub fn stream(&self, path: &str, body: &Value) -> Vec<Value> {
        let (status, text) = self.send(path, with(body, json!({"stream": true})).to_string().as_bytes());
        assert!(status == 200 && text.ends_with("data: [DONE]\n\n") == (path != "/completion"), "{text}");
        text.lines().filter_map(|line| serde_json::from_str(line.strip_prefix("data: ")?).ok()).collect()
    }

    /// Sends a request and leaves it unread. Dropping the connection hangs up.
    pub fn open(&self, path: &str, body: &Value) -> TcpStream {
        let (mut connection, body) = (TcpStream::connect(&self.address).unwrap(), body.to_string());
        write!(connection, "POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: {}\r\n\r\n{body}", body.len()).unwrap();
        connection
    }

    pub fn metric(&self, name: &str) -> f64 {
        let text = self.get("/metrics").1;
        text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok()).unwrap()
    }

    /// The first line of the log that has `words`. A request's line may come a moment after its reply.
    pub fn log_line(&self, words: &str) -> String {
        let find = |_| {
            std::thread::sleep(Duration::from_millis(1));
            self.log.lock().unwrap().lines().find(|line| line.contains(words)).map(String::from)
        };
        (0..20_000).find_map(find).unwrap_or_else(|| panic!("no {words} in {}", self.log.lock().unwrap()))
    }

    /// The most memory that the process has had.
    pub fn peak_bytes(&self) -> usize {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.process.id())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
        1024 * line.trim_end_matches("kB").trim().parse::<usize>().unwrap()
    }

    pub fn wait_for(&self, name: &str, reached: impl Fn(f64) -> bool) {
        let seen = (0..60_000).any(|_| {
            std::thread::sleep(Duration::from_millis(1));
            reached(self.metric(name))
        });
        assert!(seen, "{name} stayed at {}", self.metric(name));
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.process.kill().ok();
        self.process.wait().ok();
    }
}

pub fn with(body: &Value, more: Value) -> Value {
    let fields = [body, &more].into_iter().flat_map(|object| object.as_object().unwrap().clone());
    Value::Object(fields.collect())
}

/// Ordinary tokens of the fixtures' vocabulary.
pub fn tokens(count: usize, seed: u64) -> Vec<usize> {
    let mut random = pronghorn_gguf::Random::new(seed);
    (0..count).map(|_| random.below(297)).collect()
}
