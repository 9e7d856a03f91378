//! `-hf` against a pretend hub on this machine.

mod common;

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::Path;
use std::process::Command;
use std::sync::mpsc;

use serde_json::json;
use sha2::{Digest, Sha256};

#[derive(Clone, Copy)]
enum Transfer {
    BreaksOff,
    Stalls,
    Corrupt,
    Whole,
}

/// Serves one model, in each of these ways in turn. Returns its address, and where each transfer was asked to start.
fn hub(transfers: Vec<Transfer>) -> (String, mpsc::Receiver<usize>) {
    let (listener, (report, starts)) = (TcpListener::bind("127.0.0.1:0").unwrap(), mpsc::channel());
    let address = format!("http://{}", listener.local_addr().unwrap());
    let model = std::fs::read(common::path("llama")).unwrap();
    let digest: String = Sha256::digest(&model).iter().map(|byte| format!("{byte:02x}")).collect();
    std::thread::spawn(move || {
        let (mut transfers, mut stalled) = (transfers.into_iter(), Vec::new());
        for mut connection in listener.incoming().flatten() {
            let lines = BufReader::new(&connection).lines().map(Result::unwrap);
            let head: Vec<_> = lines.take_while(|line| !line.is_empty()).map(|line| line.to_lowercase()).collect();
            let start =
                head.iter().find_map(|line| line.strip_prefix("range: bytes=")?.strip_suffix('-')?.parse().ok());
            let transfer = head[0].contains("/resolve/").then(|| transfers.next().unwrap());
            let listing = json!([{"path": "m-Q8_0.gguf", "oid": "0", "size": model.len(), "lfs": {"oid": digest}}]);
            let mut body = match transfer {
                Some(_) => model[start.unwrap_or(0)..].to_vec(),
                None if head[0].contains("/tree/") => listing.to_string().into(),
                None => json!({"sha": "abc"}).to_string().into(),
            };
            let status = if start.is_some() { 206 } else { 200 };
            write!(connection, "HTTP/1.1 {status} OK\r\nConnection: close\r\nContent-Length: {}\r\n\r\n", body.len())
                .unwrap();
            match transfer {
                Some(Transfer::BreaksOff | Transfer::Stalls) => body.truncate(100_000),
                Some(Transfer::Corrupt) => body[5] ^= 1,
                _ => {}
            }
            transfer.inspect(|_| report.send(start.unwrap_or(0)).unwrap());
            connection.write_all(&body).unwrap();
            stalled.extend(matches!(transfer, Some(Transfer::Stalls)).then_some(connection));
        }
    });
    (address, starts)
}

fn inspect(endpoint: &str, home: &Path, offline: &str) -> Result<(), String> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_pronghorn"));
    command.args(["inspect", "--device", "cpu", "-hf", "owner/model"]).env_clear().env("HF_HOME", home);
    command.envs([("HF_ENDPOINT", endpoint), ("HF_HUB_OFFLINE", offline), ("HF_HUB_DOWNLOAD_TIMEOUT", "3")]);
    let output = command.output().unwrap();
    output.status.success().then_some(()).ok_or_else(|| String::from_utf8(output.stderr).unwrap())
}

#[test]
fn a_broken_download_never_looks_whole_and_is_resumed() {
    use Transfer::*;
    let ((endpoint, starts), home) = (hub(vec![BreaksOff, Stalls, Corrupt, Whole]), tempfile::tempdir().unwrap());
    let model = home.path().join("hub/models--owner--model/snapshots/abc/m-Q8_0.gguf");
    for cause in ["run again to resume", "timed out", "SHA-256"] {
        let error = inspect(&endpoint, home.path(), "0").unwrap_err();
        assert!(error.contains(cause) && !model.exists(), "{error}");
        assert!(inspect(&endpoint, home.path(), "1").unwrap_err().contains("cannot fetch"));
    }
    for offline in ["0", "0", "1"] {
        inspect(&endpoint, home.path(), offline).unwrap();
    }
    assert_eq!(starts.try_iter().collect::<Vec<_>>(), [0, 100_000, 200_000, 0]);
    assert!(std::fs::read(model).unwrap() == std::fs::read(common::path("llama")).unwrap());
}
