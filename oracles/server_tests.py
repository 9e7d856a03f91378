#!/usr/bin/env python3
"""Run the pinned llama-server's own tests against Pronghorn, with SmolLM2 and our tiny reranker for their models.

Every failure must be in server-tests.txt with its reason, and everything there must still fail. The tests' Python
packages are installed into target/ on first use.
"""

import argparse
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import llama_cpp

TESTS = llama_cpp.SOURCE / "tools/server/tests"
PACKAGES = llama_cpp.ROOT / "target/server-tests"
KNOWN_FAILURES = llama_cpp.HERE / "server-tests.txt"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RERANKER = llama_cpp.ROOT / "engine/cli/tests/fixtures/reranker.gguf"

# The other files test router mode, built-in tools, media, LoRA, draft models, context shifts or large models.
FILES = [
    "basic",
    "chat_completion",
    "compat_anthropic",
    "compat_oai_responses",
    "completion",
    "embedding",
    "ignore_eos",
    "infill",
    "metrics",
    "rerank",
    "security",
    "slot_save",
    "template",
    "tokenize",
]
# These download media or models, try to run commands, or use addresses other than loopback.
LEFT_OUT = ["vision", "image", "media", "multimodal", "split_model", "test_tools_", "proxy", "allows_same_origin"]


class Plugin:
    """Points the tests' servers at our model, and records the outcomes."""

    def __init__(self) -> None:
        self.outcomes: dict[str, str] = {}

    def pytest_collection_finish(self) -> None:
        utils = sys.modules["utils"]
        start = utils.ServerProcess.start

        def start_ours(server: Any, **options: Any) -> None:
            if server.server_reranking:
                # Its tokens are mostly single bytes, so it needs a longer context.
                server.model_file, server.model_hf_repo, server.model_hf_file, server.n_ctx = RERANKER, None, None, None
            elif server.model_hf_repo is not None:
                server.model_hf_repo, server.model_hf_file = MODEL, None
            # Left unset, the tests pass --no-jinja, and every template here is Jinja.
            server.jinja = True
            server.offline = True
            # Their embedding model names its pooling in its file.
            if server.server_embeddings and server.pooling is None:
                server.pooling = "mean"
            start(server, **options)

        utils.ServerProcess.start = start_ours
        utils.ServerPreset.load_all = lambda: None

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        items[:] = [item for item in items if not any(word in item.name for word in LEFT_OUT)]

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or not report.passed:
            self.outcomes[report.nodeid.removeprefix("unit/")] = report.outcome


def known_failures() -> dict[str, str]:
    """The reason for each test, by the start of its id."""
    reasons: dict[str, str] = {}
    reason = ""
    for line in KNOWN_FAILURES.read_text().splitlines():
        if line.startswith("test_"):
            reasons[line] = reason
        elif line and not line.startswith("#"):
            reason = line.split(":")[0]
            if reason not in ("model", "design", "absent"):
                sys.exit(f"error: {reason} is not a reason that {KNOWN_FAILURES.name} may give")
    return reasons


def compare(outcomes: dict[str, str], is_whole_run: bool) -> list[str]:
    """Prints the counts, and returns what disagrees with the list."""
    reasons = known_failures()
    failed = [test for test, outcome in outcomes.items() if outcome == "failed"]
    entries = {test: max((e for e in reasons if covers(e, test)), key=len, default="") for test in failed}
    print(dict(Counter(outcomes.values())), dict(Counter(reasons.get(entry, "unlisted") for entry in entries.values())))
    unlisted = [f"fails, and is not listed: {test}" for test, entry in entries.items() if not entry]
    stale = [f"is listed, and does not fail: {entry}" for entry in reasons if entry not in entries.values()]
    return unlisted + (stale if is_whole_run else [])


def covers(entry: str, test: str) -> bool:
    """An entry is a file, a test with all its cases, or a test and the start of some cases' parameters."""
    return test.startswith(entry) if "[" in entry else entry in (test.split("::")[0], test.split("[")[0])


def enter_packages() -> None:
    """Starts this script again under a Python that has the tests' packages."""
    python = PACKAGES / "bin/python"
    if Path(sys.prefix).resolve() == PACKAGES.resolve():
        return
    if not (PACKAGES / "bin/pytest").exists():
        llama_cpp.run(sys.executable, "-m", "venv", PACKAGES)
        llama_cpp.run(python, "-m", "pip", "install", "--quiet", "--requirement", TESTS / "requirements.txt")
    os.execv(python, [str(python), "-B", *sys.argv])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="the pronghorn to test")
    parser.add_argument("-k", default="", help="run only the tests that match, as in pytest")
    arguments = parser.parse_args()
    binary = arguments.binary.resolve()
    llama_cpp.fetch()
    enter_packages()
    import pytest

    # The tests would otherwise look for models in a cache of their own.
    os.environ.setdefault("LLAMA_CACHE", str(llama_cpp.ROOT / "target/server-tests-models"))
    os.environ["LLAMA_SERVER_BIN_PATH"] = str(binary)
    os.environ.pop("SLOW_TESTS", None)
    subprocess.run([binary, "pull", MODEL], check=True)
    os.chdir(TESTS)
    # Some tests save slots where their models would have been downloaded.
    Path("tmp").mkdir(exist_ok=True)
    plugin = Plugin()
    options = ["-q", "--tb=line", "-p", "no:cacheprovider", "-m", "not slow and not heavy", "-k", arguments.k]
    status = pytest.main([*options, *(f"unit/test_{name}.py" for name in FILES)], [plugin])
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        sys.exit("error: the tests did not run")
    if problems := compare(plugin.outcomes, is_whole_run=not arguments.k):
        sys.exit("\n".join(problems))


if __name__ == "__main__":
    main()
