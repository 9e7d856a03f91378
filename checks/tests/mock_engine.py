#!/usr/bin/env python3
"""Stands in for either engine in the tests. It logs its command lines and requests, and drafts as its flags say."""

import contextlib
import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

ARGUMENTS = sys.argv[1:]
ROUNDS = 1000
ENDLESS_TOKENS = 5
ANSWERED: list[str] = []


def flag(name: str, default: str = "") -> str:
    return ARGUMENTS[ARGUMENTS.index(name) + 1] if name in ARGUMENTS else default


def timings() -> dict[str, int]:
    """A file beside this program can hold other counts."""
    planted = Path(f"{sys.argv[0]}.timings")
    if planted.exists():
        return dict(json.loads(planted.read_text()))
    rates = [float(rate) for rate in flag("--spec-synth-rates").split(",") if rate]
    return {"draft_n": ROUNDS * len(rates), "draft_n_accepted": round(ROUNDS * sum(rates))} if rates else {}


def profile(sequences: int) -> list[dict[str, object]]:
    steps = int(flag("--profile-steps", "0"))
    # A name, and its calls, microseconds and floor in one step.
    launches = [("attention in", 4, 100 * sequences, 40 * sequences), ("head", 1, 900, 800), ("norm", 9, 5, 0)]
    launches += [("sample", 1, 7, 1)] + [("merge", 4, 60, 2)] * (sequences > 1)
    scale = steps / 1e6
    return [
        {"name": name, "calls": calls * steps, "seconds": time * scale, "least_seconds": floor * scale}
        for name, calls, time, floor in launches
        if steps
    ]


class Handler(BaseHTTPRequestHandler):
    def reply(self, body: str) -> None:
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(body.encode())

    def stream_for_ever(self) -> None:
        self.send_response(200)
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            while True:
                self.wfile.write(b"data: {}\n\n")

    def do_GET(self) -> None:
        if self.path == "/metrics" and "--metrics" not in ARGUMENTS:
            self.send_error(501)
            return
        counts = {"cache_hits": 3, "cache_misses": 1, "fetched_bytes": 10_000_000}
        self.reply(
            "".join(f"pronghorn:expert_{name}_total {count * len(ANSWERED)}\n" for name, count in counts.items())
        )

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        ANSWERED.append(body)
        with Path(f"{sys.argv[0]}.requests").open("a") as log:
            log.write(f"{body}\n")
        request = json.loads(body)
        if "messages" in request:
            self.reply(json.dumps({"usage": {"prompt_tokens": 10}}))
            return
        # This stands for a setup that is far slower than the others.
        if flag("-fit") == "on" and request["n_predict"] == ENDLESS_TOKENS:
            self.stream_for_ever()
            return
        last = {"stop": True, "tokens_predicted": request["n_predict"], "timings": timings()}
        self.reply(f"data: {{}}\n\ndata: {json.dumps(last)}\n\n")


def main() -> None:
    if "--version" in ARGUMENTS:
        print("pronghorn commit=abc engine=def clean=true")
        return
    if "--help" in ARGUMENTS:
        print("--profile" if Path(f"{sys.argv[0]}.old").exists() else "--profile --profile-steps")
        return
    with Path(f"{sys.argv[0]}.starts").open("a") as log:
        print(*ARGUMENTS, file=log)
    if flag("--moe-cache-cpu-share") == "0.95":
        sys.exit("this stands for a setup that fails")
    if "synth" in ARGUMENTS:
        Path(ARGUMENTS[-1]).touch()
    elif "bench" in ARGUMENTS:
        seconds = 1.0 if flag("--spec-type") == "none" else 1.25
        for sequences in map(int, flag("-npl", "1").split(",")):
            row = {"pp": 8, "tg": 64, "pl": sequences, "t_pp": seconds, "t_tg": 1.0}
            print(json.dumps(row | {"profile": profile(sequences)}))
    else:
        ThreadingHTTPServer(("127.0.0.1", int(flag("--port"))), Handler).serve_forever()


if __name__ == "__main__":
    main()
