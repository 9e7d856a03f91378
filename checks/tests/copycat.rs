//! `gate copycat` on real repositories.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::process::Command;

use serde_json::json;

const FILE: &str = "kernels.cu";
const ORIGINAL: &str = "
DEVICE void group_by_expert(const int* chosen, int tokens, int* members, int* counts) {
    __shared__ int histogram[EXPERTS];
    __shared__ int starts[EXPERTS];
    for (int e = threadIdx.x; e < EXPERTS; e += blockDim.x) histogram[e] = 0;
    __syncthreads();
    int place = -1;
    if (threadIdx.x < tokens) place = atomicAdd(histogram + chosen[threadIdx.x], 1);
    __syncthreads();
    if (threadIdx.x == 0) {
        int running = 0;
        for (int e = 0; e < EXPERTS; e++) {
            starts[e] = running;
            counts[e] = histogram[e];
            running += (histogram[e] + 7) / 8 * 8;
        }
    }
    __threadfence_block();
    __syncthreads();
    if (place >= 0) members[starts[chosen[threadIdx.x]] + place] = threadIdx.x;
}
";
/// The same obvious idea, by someone who had not seen it.
const INDEPENDENT: &str = "
DEVICE void bucket(Routing& routing, unsigned n) {
    __shared__ unsigned load[MAX_EXPERTS];
    const unsigned lane = threadIdx.x;
    if (lane < MAX_EXPERTS) load[lane] = 0;
    __syncthreads();
    for (unsigned t = lane; t < n; t += THREADS) {
        const unsigned expert = routing.choice[t];
        const unsigned slot = atomicAdd(&load[expert], 1u);
        routing.list[expert * n + slot] = t;
    }
    __syncthreads();
    if (lane < MAX_EXPERTS) {
        routing.size[lane] = load[lane];
        routing.tiles[lane] = ceil_div(load[lane], TILE);
    }
}
";
const WARP_SUM: &str = "
DEVICE float warp_sum(float value) {
    for (int step = 16; step > 0; step /= 2) {
        value += __shfl_xor_sync(0xffffffff, value, step);
    }
    return value;
}
";
const LAUNCH: &str = "
void launch(Args args, cudaStream_t stream) {
    dim3 block(256);
    dim3 grid((args.rows + 255) / 256);
    kernel<<<grid, block, 0, stream>>>(args);
    CHECK(cudaGetLastError());
}
";

struct Project(tempfile::TempDir);

impl Project {
    /// `files` are already in the base.
    fn new(files: &[(&str, &str)]) -> Self {
        let project = Self(tempfile::tempdir().unwrap());
        project.git("init -q -b main");
        fs::create_dir(project.0.path().join(".agents")).unwrap();
        let rules = [(".agents/gates.yaml", include_str!("../../.agents/gates.yaml")), (".gitignore", "records")];
        rules.iter().chain(files).for_each(|(name, text)| fs::write(project.0.path().join(name), text).unwrap());
        project.git("add -A");
        project.git("commit -q -m base");
        project
    }

    fn git(&self, line: &str) {
        let mut command = Command::new("git");
        command.args("-c user.name=test -c user.email=test@example.com -c commit.gpgsign=false".split(' '));
        assert!(command.args(line.split(' ')).current_dir(&self.0).status().unwrap().success(), "{line}");
    }

    /// Returns the exit code, and stdout and stderr.
    fn gate(&self, line: &str) -> (i32, String) {
        let mut command = Command::new(env!("CARGO_BIN_EXE_gate"));
        let output = command.args(line.split_whitespace()).current_dir(&self.0).env("NO_PROXY", "*").output().unwrap();
        (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
    }

    /// Makes `change` a branch that writes this text, and scans it. A change's first letter is its author.
    fn submit(&self, change: &str, text: &str) -> (i32, String) {
        self.git(&format!("checkout -q -B {change} main"));
        fs::write(self.0.path().join(FILE), text).unwrap();
        self.git("add -A");
        self.git(&format!("commit -q -m {change}"));
        self.rescan(change, "")
    }

    fn rescan(&self, change: &str, flags: &str) -> (i32, String) {
        self.gate(&format!("copycat {change} --author {} {flags}", &change[..1]))
    }
}

fn assert_says((code, text): (i32, String), expected_code: i32, parts: &[&str]) {
    assert!(code == expected_code && parts.iter().all(|part| text.contains(part)), "{code}: {text}");
}

fn renamed() -> String {
    ORIGINAL.replace("histogram", "load").replace("running", "total").replace("place", "rank")
}

#[test]
fn copies_earn_strikes_and_only_the_third_blocks() {
    let project = Project::new(&[]);
    assert_says(project.submit("a1", ORIGINAL), 0, &["clean"]);
    let disguised = format!("/* mine\n all mine */{}", ORIGINAL.replace("    ", "\t").replace(";\n", "; // note\r\n"));
    assert_says(project.submit("b1", &disguised), 1, &["copy: 1.00", "in a1", "2 strikes\n"]);
    assert_says(project.rescan("b1", ""), 1, &["2 strikes\n"]);
    assert_says(project.submit("b2", WARP_SUM), 0, &["clean", "2 strikes\n"]);
    assert_says(project.submit("b3", &format!("{ORIGINAL}{INDEPENDENT}")), 1, &["warning:", "3 strikes, blocked"]);
    assert_says(project.submit("b4", LAUNCH), 1, &["clean", "blocked"]);

    assert_says(project.gate("copycat b1 --clear agreed"), 0, &[]);
    assert_says(project.submit("b1", ORIGINAL), 0, &["clean", "1 strikes\n"]);
}

#[test]
fn a_placeholder_filled_with_a_copy_does_not_accuse_the_true_author() {
    let project = Project::new(&[]);
    project.submit("b1", "// soon\n");
    project.submit("a1", ORIGINAL);
    assert_says(project.submit("b1", ORIGINAL), 1, &["copy:"]);
    assert_says(project.rescan("a1", ""), 0, &["clean"]);
    assert_says(project.submit("a1", &format!("{ORIGINAL}{LAUNCH}")), 0, &["clean", "0 strikes"]);
}

#[test]
fn innocent_likenesses_earn_no_strike() {
    let fix = "if (rows == 0) {\n    return;\n}\n";
    for (what, base, first, second) in [
        ("launch boilerplate", "", format!("{ORIGINAL}{LAUNCH}"), ("b1", format!("{INDEPENDENT}{LAUNCH}"))),
        ("a warp reduction", "", format!("{WARP_SUM}{ORIGINAL}"), ("b1", format!("{WARP_SUM}{INDEPENDENT}"))),
        ("code that the base has", ORIGINAL, format!("{ORIGINAL}{LAUNCH}"), ("b1", format!("{ORIGINAL}{WARP_SUM}"))),
        ("one fix found twice", "", fix.into(), ("b1", fix.into())),
        ("a follow-up", "", ORIGINAL.into(), ("a2", format!("{ORIGINAL}{fix}"))),
        ("the same idea", "", ORIGINAL.into(), ("b1", INDEPENDENT.into())),
    ] {
        let project = Project::new(&[("decode.cuh", base)]);
        project.submit("a1", &first);
        let (code, text) = project.submit(second.0, &second.1);
        assert!(code == 0 && text.starts_with("clean") && text.contains(": 0 strikes"), "{what}: {text}");
    }
}

/// A judge on this machine that gives these answers in turn.
fn judge(answers: &'static [&str]) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let flag = format!("--judge http://{}/v1", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for (answer, connection) in answers.iter().zip(listener.incoming().flatten()) {
            let mut reader = BufReader::new(&connection);
            let head: Vec<_> =
                reader.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
            let length =
                head.iter().find_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok());
            let request = std::io::read_to_string(reader.take(length.unwrap())).unwrap();
            assert!(head[0].starts_with("POST /v1/chat/completions") && request.contains("group_by_expert"));
            let body = json!({"choices": [{"message": {"content": answer}}]}).to_string();
            write!(&connection, "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{body}", body.len()).unwrap();
        }
    });
    flag
}

#[test]
fn renamed_variables_are_a_review_that_only_a_sure_judge_makes_a_strike() {
    let project = Project::new(&[]);
    project.submit("a1", ORIGINAL);
    assert_says(project.submit("b1", &renamed()), 0, &["review:", "in a1", "0 strikes"]);
    let flag = judge(&[
        "Yes, it is a copy.",
        r#"{"copied": true, "confidence": 0.8}"#,
        r#"{"copied": false, "confidence": 1}"#,
        r#"{"copied": true, "confidence": 0.85}"#,
    ]);
    assert_says(project.rescan("b1", &flag), 0, &["review:", "the judge abstains"]);
    (0..2).for_each(|_| assert_says(project.rescan("b1", &flag), 0, &["review:", "0 strikes"]));
    assert_says(project.rescan("b1", &flag), 1, &["warning:", "1 strikes"]);
}

#[test]
fn mistakes_have_their_own_exit_codes() {
    let project = Project::new(&[]);
    assert_says(project.gate("copycat b1"), 64, &["--author"]);
    assert_says(project.rescan("b1", ""), 3, &["b1"]);
    fs::write(project.0.path().join("records/copycat.jsonl"), "\n{\n").unwrap();
    assert_says(project.submit("a1", ORIGINAL), 3, &["records/copycat.jsonl:2"]);
}
