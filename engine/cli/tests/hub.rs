//! `-hf`, `pull`, `list` and `rm`, against a pretend hub on this machine.

mod common;

use std::fs;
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

/// Of the file that a name or a request is for.
fn contents(name: &str) -> Vec<u8> {
    let kinds = [("mtp-", "mtp-qwen35"), ("mmproj-f16", "vision.mmproj"), ("sighted", "vision-qwen35moe")];
    let fixture = kinds.into_iter().find(|(mark, _)| name.to_lowercase().contains(mark));
    fs::read(common::path(fixture.map_or("llama", |kind| kind.1))).unwrap()
}

/// Serves one model, in each of these ways in turn. Returns its address, and where each transfer was asked to start.
fn hub(transfers: Vec<Transfer>) -> (String, mpsc::Receiver<usize>) {
    hub_with_names(&["m-Q8_0.gguf"], transfers)
}

/// The same, with a file of each name.
fn hub_with_names(names: &'static [&str], transfers: Vec<Transfer>) -> (String, mpsc::Receiver<usize>) {
    let (listener, (report, starts)) = (TcpListener::bind("127.0.0.1:0").unwrap(), mpsc::channel());
    let address = format!("http://{}", listener.local_addr().unwrap());
    let entry = |name: &&str| {
        let digest: String = Sha256::digest(contents(name)).iter().map(|byte| format!("{byte:02x}")).collect();
        json!({"path": name, "oid": "0", "size": contents(name).len(), "lfs": {"oid": digest}})
    };
    let listing: serde_json::Value = names.iter().map(entry).collect();
    std::thread::spawn(move || {
        let (mut transfers, mut stalled) = (transfers.into_iter(), Vec::new());
        for mut connection in listener.incoming().flatten() {
            let lines = BufReader::new(&connection).lines().map(Result::unwrap);
            let head: Vec<_> = lines.take_while(|line| !line.is_empty()).map(|line| line.to_lowercase()).collect();
            let start =
                head.iter().find_map(|line| line.strip_prefix("range: bytes=")?.strip_suffix('-')?.parse().ok());
            let transfer = head[0].contains("/resolve/").then(|| transfers.next().unwrap());
            let mut body = match transfer {
                Some(_) => contents(&head[0])[start.unwrap_or(0)..].to_vec(),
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

/// Returns stdout and then stderr. `line` is split at spaces.
fn pronghorn(line: &str, endpoint: &str, home: &Path, offline: &str) -> Result<String, String> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_pronghorn"));
    command.args(line.split(' ')).env_clear().env("HF_HOME", home);
    command.envs([("HF_ENDPOINT", endpoint), ("HF_HUB_OFFLINE", offline), ("HF_HUB_DOWNLOAD_TIMEOUT", "3")]);
    let output = command.output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    if output.status.success() { Ok(text) } else { Err(text) }
}

fn inspect(endpoint: &str, home: &Path, offline: &str) -> Result<String, String> {
    pronghorn("inspect --device cpu -hf owner/model", endpoint, home, offline)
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
    assert!(fs::read(model).unwrap() == fs::read(common::path("llama")).unwrap());
}

/// Fails the first request for each path, and lists its files on two pages. Returns its address and the requests' heads.
fn unsteady_hub() -> (String, mpsc::Receiver<String>) {
    let (listener, (report, heads)) = (TcpListener::bind("127.0.0.1:0").unwrap(), mpsc::channel());
    let address = format!("http://{}", listener.local_addr().unwrap());
    let link = format!("Link: <{address}/api/models/owner/model/tree/main?cursor=2>; rel=\"next\"\r\n");
    let model = fs::read(common::path("llama")).unwrap();
    std::thread::spawn(move || {
        let mut asked = std::collections::HashSet::new();
        for mut connection in listener.incoming().flatten() {
            let head: Vec<_> =
                BufReader::new(&connection).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
            let listing =
                |name: &str, oid: &str| json!([{"path": name, "oid": oid, "size": model.len()}]).to_string().into();
            let (status, more, body): (_, &str, Vec<u8>) = match &head[0] {
                line if asked.insert(line.clone()) => (503, "", Vec::new()),
                line if line.contains("cursor=2") => (200, "", listing("m-Q4_K_M.gguf", "a")),
                line if line.contains("/tree/") => (200, &link, listing("m-F16.gguf", "b")),
                line if line.contains("/resolve/") => (200, "", model.clone()),
                _ => (200, "", json!({"sha": "abc"}).to_string().into()),
            };
            report.send(head.join(" ")).unwrap();
            write!(
                connection,
                "HTTP/1.1 {status} X\r\n{more}Connection: close\r\nContent-Length: {}\r\n\r\n",
                body.len()
            )
            .unwrap();
            connection.write_all(&body).unwrap();
        }
    });
    (address, heads)
}

#[test]
fn a_hub_that_fails_once_and_has_pages_is_used_as_llama_cpps_flags_and_variables_say() {
    let ((endpoint, heads), home) = (unsteady_hub(), tempfile::tempdir().unwrap());
    let path = |name: &str| home.path().join(name);
    fs::write(path("secret"), "from-file\n").unwrap();
    let run = |cache: &str, flags: &str| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_pronghorn"));
        command.args(format!("run -hf owner/model -ngl 0 -p a -n 1{flags}").split(' ')).env_clear();
        command.env("MODEL_ENDPOINT", format!("{endpoint}/")).env("HF_ENDPOINT", "not an address");
        command.env("HF_HOME", path("unused")).env("HF_TOKEN_PATH", path("secret")).env(cache, path(cache));
        (command.output().unwrap().status.success(), heads.try_iter().collect::<Vec<_>>())
    };
    let has = |cache: &str, file: &str| path(cache).join("models--owner--model/snapshots/abc").join(file).exists();

    assert_eq!(run("LLAMA_CACHE", " --offline"), (false, Vec::new()));
    let (succeeded, asked) = run("LLAMA_CACHE", "");
    assert!(
        succeeded && has("LLAMA_CACHE", "m-Q4_K_M.gguf") && asked.iter().all(|head| head.contains("Bearer from-file"))
    );
    assert_eq!(run("LLAMA_CACHE", " --offline"), (true, Vec::new()));

    let (succeeded, asked) = run("HUGGINGFACE_HUB_CACHE", " -hff m-F16.gguf -hft from-flag");
    assert!(succeeded && has("HUGGINGFACE_HUB_CACHE", "m-F16.gguf") && asked[0].contains("Bearer from-flag"));
    assert!(!has("HUGGINGFACE_HUB_CACHE", "m-Q4_K_M.gguf") && !path("unused").exists());
}

#[test]
fn a_pulled_model_is_listed_run_by_its_name_and_removed() {
    let ((endpoint, _starts), home) = (hub(vec![Transfer::BreaksOff, Transfer::Whole]), tempfile::tempdir().unwrap());
    let run = |line: &str| pronghorn(line, &endpoint, home.path(), "0");
    assert!(run("pull owner/model").unwrap_err().contains("run again to resume"));
    assert!(
        run("list")
            .unwrap()
            .ends_with("DOWNLOADED\nowner/model has an unfinished download of 0.1 MiB, which `pull` resumes\n")
    );
    assert!(run("inspect -m owner/model").unwrap_err().contains("has not been downloaded whole"));

    assert!(run("pull owner/model").unwrap().starts_with("owner/model:Q8_0\n"));
    assert!(run("list").unwrap().contains("\nowner/model:Q8_0     0.6 MiB  "));
    for name in ["owner/model:Q8_0", "Owner/Model:q8_0", "owner/model"] {
        assert!(run(&format!("inspect --device cpu -m {name}")).unwrap().contains("llama"));
    }
    assert!(run("inspect -m owner/other").unwrap_err().contains("neither a file nor a model"));

    assert_eq!(run("rm owner/model:Q8_0").unwrap(), "deleted owner/model:Q8_0 (0.6 MiB)\n");
    assert_eq!(fs::read_dir(home.path().join("hub")).unwrap().count(), 0);
    assert!(run("rm owner/model").unwrap_err().contains("has not been downloaded"));
}

#[test]
fn a_sidecar_is_pulled_with_its_model_found_offline_and_never_taken_for_the_model() {
    use Transfer::*;
    let names = &["MTP/mtp-m-BF16.gguf", "MTP/mtp-m-Q8_0.gguf", "m-Q5_K_M.gguf", "other/mtp-m-Q5_K_M.gguf"];
    let ((endpoint, starts), home) =
        (hub_with_names(names, vec![Whole, BreaksOff, Whole]), tempfile::tempdir().unwrap());
    let run = |line: &str, offline| pronghorn(line, &endpoint, home.path(), offline);
    let sidecar = home.path().join("hub/models--owner--model/snapshots/abc/MTP/mtp-m-Q8_0.gguf");

    let error = run("pull owner/model", "0").unwrap_err();
    assert!(error.contains("cannot download MTP/mtp-m-Q8_0.gguf"), "{error}");
    assert!(!run("pull owner/model", "1").unwrap().contains("draft block"));
    for offline in ["0", "0", "1"] {
        let report = run("pull owner/model", offline).unwrap();
        assert!(report.starts_with("owner/model:Q5_K_M\n") && report.contains(sidecar.to_str().unwrap()), "{report}");
    }
    assert_eq!(starts.try_iter().collect::<Vec<_>>(), [0, 0, 100_000]);
    assert!(fs::read(sidecar).unwrap() == fs::read(common::path("mtp-qwen35")).unwrap());

    assert_eq!(run("list", "1").unwrap().lines().count(), 2);
    for offline in ["0", "1"] {
        assert!(run("pull owner/model:Q8_0", offline).unwrap_err().contains("these names: m-Q5_K_M\n"));
    }
}

#[test]
fn an_mmproj_is_found_with_its_model_and_one_that_cannot_be_used_leaves_it_text() {
    let names = &["a/mmproj-F32.gguf", "a/sighted-Q5_K_M.gguf", "mmproj-F16.gguf", "sighted-Q8_0.gguf"];
    let ((endpoint, starts), home) = (hub_with_names(names, vec![Transfer::Whole; 4]), tempfile::tempdir().unwrap());
    let run = |line: &str, offline| pronghorn(line, &endpoint, home.path(), offline);
    let answer = "run -hf owner/model -ngl 0 -t 1 -p a -n 1";
    let see = format!("{answer} --image ../image/tests/fixtures/picture.png");

    run(answer, "0").unwrap();
    assert!(run(&format!("{see} --no-mmproj"), "0").unwrap_err().contains("no image encoder is loaded"));
    assert_eq!(starts.try_iter().count(), 1);
    assert!(run("pull owner/model", "0").unwrap().contains("abc/mmproj-F16.gguf"));
    run(&see, "1").unwrap();

    let report = run("inspect --device cpu -hf owner/model:Q5_K_M", "0").unwrap();
    assert!(report.contains("taking only text") && report.contains("not an mmproj file"), "{report}");
}

#[test]
fn rm_deletes_every_shard_of_one_model_and_nothing_else() {
    let home = tempfile::tempdir().unwrap();
    let run = |line: &str| pronghorn(line, "", home.path(), "1");
    let folder = home.path().join("hub/models--owner--model");
    let outside = home.path().join("mine.gguf");
    fs::create_dir_all(folder.join("blobs")).unwrap();
    for (link, blob) in [
        ("new/big/m-IQ1_S-00001-of-00002.gguf", folder.join("blobs/1")),
        ("new/big/m-IQ1_S-00002-of-00002.gguf", folder.join("blobs/2")),
        ("old/big/m-IQ1_S-00001-of-00002.gguf", folder.join("blobs/3")),
        ("old/m-Q4_K_M.gguf", folder.join("blobs/shared")),
        ("new/m-UD-Q4_K_M.gguf", folder.join("blobs/shared")),
        ("new/mmproj-F16.gguf", folder.join("blobs/helper")),
        ("new/m-Q8_0.gguf", outside.clone()),
    ] {
        let link = folder.join("snapshots").join(link);
        fs::create_dir_all(link.parent().unwrap()).unwrap();
        fs::write(&blob, vec![0; 1 << 20]).unwrap();
        std::os::unix::fs::symlink(blob, link).unwrap();
    }
    let listed = || -> Vec<String> {
        let name_and_size = |row: &str| row.split_whitespace().take(2).collect::<Vec<_>>().join(" ");
        run("list").unwrap().lines().skip(1).map(|row| name_and_size(row).replace("owner/model:", "")).collect()
    };
    assert_eq!(listed(), ["IQ1_S 3.0", "m-Q4_K_M 1.0", "Q8_0 1.0", "UD-Q4_K_M 1.0"]);

    for (name, cause) in [
        ("owner/model:Q4_K_M", "more than one model; name one of these"),
        ("owner/model:F16", "has not been downloaded, but these have"),
        ("owner/model:", "is not of the form"),
        ("../..", "has not been downloaded"),
    ] {
        assert!(run(&format!("rm {name}")).unwrap_err().contains(cause), "{name}");
    }
    let report = run("rm owner/model:IQ1_S owner/model:UD-Q4_K_M owner/model:Q8_0").unwrap();
    assert!(report.contains("IQ1_S (3.0 MiB)") && report.contains("UD-Q4_K_M (0.0 MiB)"), "{report}");
    assert_eq!(listed(), ["Q4_K_M 1.0"]);
    assert!(run("rm owner/model:Q4_K_M").unwrap().contains("1.0 MiB of other files remain"));
    assert_eq!(run("rm owner/model").unwrap(), "deleted owner/model (1.0 MiB)\n");
    assert!(outside.exists() && !folder.exists());
}

#[test]
fn a_plan_for_another_card_needs_only_the_header() {
    let ((endpoint, _starts), home) = (hub(vec![Transfer::Whole]), tempfile::tempdir().unwrap());
    let run = |model: &str| pronghorn(&format!("inspect {model} --card 8G --host 8G"), &endpoint, home.path(), "0");
    let plan = run("-hf owner/model").unwrap();
    assert!(plan.contains("device: a card of 8.00 GiB") && !home.path().join("hub").exists(), "{plan}");
    assert_eq!(plan, run(&common::path("llama")).unwrap());
}
