#!/usr/bin/env python3
"""Serve a tiny model to many clients at once: honest ones, ones that hang up, and ones that send hostile schemas.

The pool is too small for them all, so requests are paused and resumed. The soak fails unless every honest answer equals
the same request's answer alone, every hostile request gets a 4xx or its answer, and the server's memory stays flat.
"""

import argparse
import http.client
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path
from typing import Any

Json = dict[str, Any]

MODEL = Path(__file__).resolve().parent.parent / "engine/cli/tests/fixtures/qwen35.gguf"
FLAGS = "--port 0 --metrics -t 1 -np 32 -c 1024 -cram 8"
ROUTE = "/v1/completions"
HONEST_REQUESTS = 48
# The median of the last third of the run may exceed that of the middle third by this much.
ALLOWED_GROWTH_MIB = 32
PATIENCE_SECONDS = 300


def honest_request(seed: int) -> Json:
    """Requests share prefixes, and between them use penalties, several answers and a schema."""
    shared, own = random.Random(seed % 4), random.Random(seed + 100)
    prompt = [shared.randrange(297) for _ in range(40)] + [own.randrange(297) for _ in range(own.randrange(1, 60))]
    kinds: list[Json] = [
        {"ignore_eos": True},
        {"ignore_eos": True, "repeat_penalty": 1.2, "repeat_last_n": -1},
        {"n": 2},
        {"json_schema": {"type": "array", "items": {"type": "integer"}, "minItems": 4}},
    ]
    return {"prompt": prompt, "seed": seed, "max_tokens": 70, **kinds[seed // 4 % len(kinds)]}


def hostile_schemas() -> list[Json]:
    def names(count: int) -> list[str]:
        return [f"p{index}" for index in range(count)]

    def closed(count: int) -> Json:
        return {"properties": {name: {"type": "integer"} for name in names(count)}, "additionalProperties": False}

    return [
        {"required": names(40_000)},
        {"properties": dict.fromkeys(names(9000), True)},
        {**closed(600), "minProperties": 1},
        closed(500),
        {"enum": names(5000)},
        {"allOf": [{"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}] * 30},
        {"$ref": "#"},
    ]


class Soak:
    def __init__(self, address: str) -> None:
        self.address = address
        self.requests = [honest_request(seed) for seed in range(HONEST_REQUESTS)]
        self.alone = [self.texts({**request, "cache_prompt": False}) for request in self.requests]
        self.hostile = [json.dumps({"prompt": "a", "max_tokens": 4, "json_schema": s}) for s in hostile_schemas()]
        self.stopping = threading.Event()
        # Appending to a list is safe across threads.
        self.outcomes: list[str] = []
        self.failures: list[str] = []

    def send(self, body: str | None, route: str = ROUTE) -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection(self.address, timeout=PATIENCE_SECONDS)
        connection.request("POST" if body else "GET", route, body, {"Connection": "close"})
        return connection

    def texts(self, request: Json) -> dict[int, str]:
        """Each answer's text, by its index."""
        reply = self.send(json.dumps(request)).getresponse().read().decode()
        events = re.findall(r"^data: (\{.*)$", reply, re.MULTILINE) if request.get("stream") else [reply]
        texts: dict[int, str] = {}
        for event in events:
            for choice in json.loads(event)["choices"]:
                texts[choice["index"]] = texts.get(choice["index"], "") + choice["text"]
        return texts

    def metric(self, name: str) -> float:
        lines = self.send(None, "/metrics").getresponse().read().decode().splitlines()
        return next(float(line.split()[1]) for line in lines if line.startswith(f"{name} "))

    def take_turn(self, chance: random.Random) -> str:
        index = chance.randrange(len(self.requests))
        request = {**self.requests[index], "stream": chance.random() < 0.5}
        kind = chance.choices(["honest", "hang-up", "hostile"], [7, 2, 1])[0]
        if kind == "hang-up":
            connection = self.send(json.dumps({**request, "max_tokens": 1000}))
            self.stopping.wait(chance.expovariate(0.5))
            connection.close()
        elif kind == "hostile":
            reply = self.send(chance.choice(self.hostile)).getresponse()
            text = reply.read()
            if reply.status >= 500:
                self.failures.append(f"a hostile schema got {text!r}")
        elif (texts := self.texts(request)) != self.alone[index]:
            self.failures.append(f"request {index} got {texts}, but alone {self.alone[index]}")
        return kind

    def run_client(self, seed: int) -> None:
        chance = random.Random(seed)
        try:
            while not self.stopping.is_set():
                self.outcomes.append(self.take_turn(chance))
        except (OSError, KeyError, ValueError, http.client.HTTPException) as error:
            self.failures.append(f"client {seed}: {error!r}")


def resident_mib(process: int) -> float:
    return int(Path(f"/proc/{process}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def soak(address: str, process: int, clients: int, seconds: int) -> list[str]:
    """Prints the figures, and returns the failures."""
    run = Soak(address)
    threads = [threading.Thread(target=run.run_client, args=(seed,), daemon=True) for seed in range(clients)]
    for thread in threads:
        thread.start()
    memory = []
    for _ in range(seconds):
        time.sleep(1)
        memory.append(resident_mib(process))
    run.stopping.set()
    for thread in threads:
        thread.join()

    third = seconds // 3
    middle, last = statistics.median(memory[third:-third]), statistics.median(memory[-third:])
    pauses, counts = run.metric("vllm:num_preemptions_total"), Counter(run.outcomes)
    print(
        f"{dict(counts)}, {pauses:.0f} pauses; resident MiB: {middle:.0f}, then {last:.0f}, at most {max(memory):.0f}"
    )
    # The last hang-ups may not have been noticed yet.
    time.sleep(1)
    checks = {
        "memory grew": last <= middle + ALLOWED_GROWTH_MIB,
        "requests still hold memory": run.metric("pronghorn:request_memory_bytes") == 0,
        "no request was paused": pauses > 0,
        "some kind of client never had a turn": len(counts) == 3,
    }
    return run.failures + [failure for failure, holds in checks.items() if not holds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", help="the pronghorn to test")
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--clients", type=int, default=256)
    arguments = parser.parse_args()
    if arguments.seconds < 3:
        parser.error("--seconds must be at least 3")

    # Only on the CPU is an answer the same in any batch.
    command = [arguments.binary, "serve", "-m", str(MODEL), "--device", "cpu", *FLAGS.split()]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stderr=log) as server:
        try:
            while not (listening := re.search(r"listening on http://(\S+)\n", text := Path(log.name).read_text())):
                if server.poll() is not None:
                    sys.exit(f"error: the server did not start\n{text}")
                time.sleep(0.1)
            failures = soak(listening[1], server.pid, arguments.clients, arguments.seconds)
        finally:
            server.terminate()
    if failures:
        sys.exit("\n".join([f"error: {len(failures)} failures", *failures[:10]]))


if __name__ == "__main__":
    main()
