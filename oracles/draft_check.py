#!/usr/bin/env python3
"""Hold the draft fixtures to the pinned llama.cpp on the CPU. Needs numpy, PyYAML and a C++ compiler.

logits      Fails unless llama.cpp gives each sidecar's expected logits.
acceptance  Writes llama-server's counts of greedy first drafts on the trained models into `trained.json`.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from compare import compare, read
from llama_cpp import ROOT, SOURCE, compile_program
from servers import post, serve

sys.path[:0] = [str(SOURCE / "gguf-py")]
import gguf

FOLDER = ROOT / "engine" / "cli" / "tests" / "fixtures"
RANDOM_MODELS = ["qwen35", "qwen35moe", "qwen4exp"]
TRAINED_MODELS = ["qwen35moe", "qwen4exp"]
# Of any one row's norm. llama.cpp rounds activations to f16 for these files' products.
MOST_RELATIVE_ERROR = 0.002
SERVER_FLAGS = "-t 1 -np 1 -c 512 -fa off -cram 0 -ctxcp 0 -lzm off --spec-type draft-mtp --spec-draft-n-max 1"


def words(expected: Any, array: str) -> str:
    return " ".join(map(str, expected.fields[array].contents()))


def logits_agree(program: Path, name: str) -> bool:
    tokens = words(gguf.GGUFReader(FOLDER / f"{name}.expected.gguf"), "tokens")
    expected = gguf.GGUFReader(FOLDER / f"mtp-{name}.expected.gguf")
    tensors = {tensor.name: np.asarray(tensor.data) for tensor in expected.tensors}
    chains = tensors["logits"]
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch) / "logits"
        files = [FOLDER / f"{name}.gguf", FOLDER / f"mtp-{name}.gguf"]
        subprocess.run([program, *files, tokens, words(expected, "positions"), out], check=True)
        got = read(out, chains.shape[-1]).reshape(chains.shape)

    errors = [compare(chains[:, depth], got[:, depth]).worst_relative_error for depth in range(chains.shape[1])]
    print(f"{name}: the worst relative error at each depth is {', '.join(f'{error:.5f}' for error in errors)}")
    for fault in ("logits_swapped", "logits_stale"):
        print(f"  against {fault}, the mean is {compare(tensors[fault], got[:, 0]).mean_relative_error:.2f}")
    return max(errors) <= MOST_RELATIVE_ERROR


def check_logits(binaries: Path) -> None:
    program = binaries / "llama-draft-logits"
    if not compile_program("draft_logits.cpp", program):
        sys.exit(f"error: cannot build {program}")
    disagreeing = [name for name in RANDOM_MODELS if not logits_agree(program, name)]
    if disagreeing:
        sys.exit(f"error: llama.cpp does not give the expected logits of {', '.join(disagreeing)}")


def count_drafts(binaries: Path, model: Path, prompt: str, generate: int) -> tuple[int, int]:
    """Drafted and accepted. Each prompt has a new server, since a reused slot gives row 0 a stale state."""
    body = {"prompt": prompt, "n_predict": generate, "temperature": 0, "ignore_eos": True}
    with serve([binaries / "llama-server", "-m", model, *SERVER_FLAGS.split()]) as url:
        timings = post(f"{url}/completion", body)["timings"]
    return timings["draft_n"], timings["draft_n_accepted"]


def measure_acceptance(binaries: Path) -> None:
    path = FOLDER / "trained.json"
    workload = json.loads(path.read_text())
    workload["llama_cpp"] = {}
    for name in TRAINED_MODELS:
        model = FOLDER / f"trained-{name}.gguf"
        counts = [count_drafts(binaries, model, prompt, workload["generate"]) for prompt in workload["prompts"]]
        drafted, accepted = map(sum, zip(*counts, strict=True))
        workload["llama_cpp"][name] = {"drafted": drafted, "accepted": accepted}
        print(f"{name}: {accepted} of {drafted} first drafts pass ({accepted / drafted:.1%})")
    path.write_text(json.dumps(workload, indent=2) + "\n")


def main() -> None:
    actions = {"logits": check_logits, "acceptance": measure_acceptance}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=actions)
    parser.add_argument("binaries", type=Path, help="the folder that `llama_cpp.py build cpu` prints")
    arguments = parser.parse_args()
    try:
        actions[arguments.action](arguments.binaries.resolve())
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
