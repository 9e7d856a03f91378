"""Start llama-server or Pronghorn on loopback, and ask it things."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

PATIENCE_SECONDS = 300
POLL_SECONDS = 0.1
LOOPBACK = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def is_ready(url: str) -> bool:
    try:
        with LOOPBACK.open(f"{url}/health", timeout=PATIENCE_SECONDS):
            return True
    except OSError:
        return False


@contextmanager
def serve(command: Sequence[str | Path], **variables: str) -> Iterator[str]:
    """Gives the server's URL once it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen([*command, "--port", str(port)], stdout=log, stderr=log, env=os.environ | variables) as server,
    ):
        try:
            deadline = time.monotonic() + PATIENCE_SECONDS
            while not is_ready(url):
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    sys.exit(f"error: {command[0]} did not start:\n{log.read()}")
                time.sleep(POLL_SECONDS)
            yield url
        finally:
            server.kill()


def post(url: str, body: Any) -> Any:
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with LOOPBACK.open(request, timeout=PATIENCE_SECONDS) as response:
        return json.load(response)
