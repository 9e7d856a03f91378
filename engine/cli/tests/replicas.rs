//! Replicas behind a router, started by the documented script.

mod common;

use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use serde_json::json;

fn signal(name: &str, process: &str) -> bool {
    Command::new("sh")
        .args(["-c", &format!("kill -{name} {process}")])
        .stderr(Stdio::null())
        .status()
        .unwrap()
        .success()
}

struct Script(Child);

impl Drop for Script {
    fn drop(&mut self) {
        signal("TERM", &self.0.id().to_string());
        self.0.wait().ok();
    }
}

#[test]
fn requests_go_on_succeeding_when_a_replica_is_killed() {
    let is_free = |port| TcpListener::bind(("127.0.0.1", port)).is_ok();
    let port = (20_000..30_000).step_by(4).find(|&port| (port..port + 4).all(is_free)).unwrap();
    let programs = std::path::Path::new(env!("CARGO_BIN_EXE_pronghorn")).with_file_name("");
    let path = format!("{}:../../target/python/bin:{}", programs.display(), std::env::var("PATH").unwrap());
    let mut command = Command::new("../../scripts/replicas.sh");
    command.args(format!("2 {port} -m {} --device cpu -t 1", common::path("qwen35moe")).split(' ')).env("PATH", path);
    let mut script = Script(command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap());
    let lines = BufReader::new(script.0.stdout.take().unwrap()).lines().take(2);
    let replicas: Vec<String> = lines.map(|line| line.unwrap().rsplit(' ').next().unwrap().into()).collect();

    let config = ureq::Agent::config_builder().proxy(None).timeout_global(Some(Duration::from_secs(120)));
    let agent: ureq::Agent = config.build().into();
    let ask = |who: usize| {
        let text = format!("{} is asking", char::from(b'A' + who as u8).to_string().repeat(40));
        let body = json!({"model": "any", "messages": [{"role": "user", "content": text}], "max_tokens": 8, "stream": who.is_multiple_of(2)});
        let request =
            agent.post(format!("http://127.0.0.1:{port}/v1/chat/completions")).content_type("application/json");
        request.send(body.to_string()).and_then(|mut reply| reply.body_mut().read_to_string())
    };
    let started = (0..1200).any(|_| ask(0).inspect_err(|_| std::thread::sleep(Duration::from_millis(100))).is_ok());
    assert!(started, "the router never answered; preflight.sh installs it");
    let load = || {
        std::thread::scope(|scope| {
            for who in 0..24 {
                scope.spawn(move || (0..3).for_each(|_| assert!(ask(who).unwrap().contains("\"finish_reason\":\""))));
            }
        })
    };
    load();
    for replica in [port + 1, port + 2] {
        let metrics =
            agent.get(format!("http://127.0.0.1:{replica}/metrics")).call().unwrap().body_mut().read_to_string();
        assert!(!metrics.unwrap().contains("time_to_first_token_seconds_count 0"), "a replica got no requests");
    }
    assert!(signal("KILL", &replicas[0]));
    load();
    drop(script);
    assert!(!signal("0", &replicas[1]), "the script left a replica running");
}
