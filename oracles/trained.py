#!/usr/bin/env python3
"""Train the tiny models whose draft blocks are accepted as a real one is: `trained-NAME.gguf` among the fixtures.

Needs what fixtures.py needs. Trunk and block learn together, from this project's Rust at one commit. The indexer gets
no gradient, so these models do not replace the random ones. After a run, renew `trained.json` with draft_check.py.
"""

import json
import math
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from draft_block import DraftBlock, previous, run_trunk
from fixtures import FOLDER, VOCABULARY, configure, require_the_pin, save_tokenizer
from llama_cpp import ROOT

# Changes to the sizes in fixtures.py, which keep each file under 3 MB.
MODELS: dict[str, dict[str, Any]] = {
    "qwen35moe": {},
    "qwen4exp": {"num_hidden_layers": 2, "ple_layer_ids": [1]},
}
CORPUS_COMMIT = "39dfa8c"
STEPS = 800
WARM_UP_STEPS = 30
BATCH = 8
WINDOW = 128
LEARNING_RATE = 3e-3
GRADIENT_LIMIT = 1.0
REPORT_EVERY = 100


def git(*arguments: str) -> str:
    return subprocess.run(["git", "-C", ROOT, *arguments], check=True, capture_output=True, text=True).stdout


def load_tokenizer() -> Any:
    with tempfile.TemporaryDirectory() as scratch:
        save_tokenizer(Path(scratch))
        return transformers.PreTrainedTokenizerFast.from_pretrained(scratch)


def read_corpus(tokenizer: Any) -> torch.Tensor:
    paths = git("ls-tree", "-r", "--name-only", CORPUS_COMMIT, "engine").splitlines()
    text = "".join(git("show", f"{CORPUS_COMMIT}:{path}") for path in paths if path.endswith(".rs"))
    # Without control tokens in its text, a model never ends its answer.
    return torch.tensor(tokenizer.encode(text, split_special_tokens=True))


def learning_rate_share(step: int) -> float:
    return min((step + 1) / WARM_UP_STEPS, (1 + math.cos(math.pi * step / STEPS)) / 2)


def loss(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.cross_entropy(logits.reshape(-1, VOCABULARY), targets.flatten())


def train(block: DraftBlock, corpus: torch.Tensor) -> None:
    weights = [*block.trunk.parameters(), *block.parameters().values()]
    optimizer = torch.optim.AdamW(weights, lr=LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, learning_rate_share)
    for step in range(1, STEPS + 1):
        starts = torch.randint(len(corpus) - WINDOW, (BATCH, 1))
        windows = corpus[starts + torch.arange(WINDOW + 1)]
        tokens, targets = windows[:, :-1], windows[:, 1:]
        logits, state = run_trunk(block.trunk, tokens)
        trunk_loss = loss(logits, targets)
        block_loss = loss(block.run(previous(state), tokens).logits, targets)

        optimizer.zero_grad()
        (trunk_loss + block_loss).backward()
        torch.nn.utils.clip_grad_norm_(weights, GRADIENT_LIMIT)
        optimizer.step()
        schedule.step()
        if step % REPORT_EVERY == 0:
            print(f"step {step}: the trunk's loss is {trunk_loss:.3f}, and the block's {block_loss:.3f}", flush=True)
    with torch.no_grad():
        for weight in weights:
            weight.copy_(weight.half())


def continue_greedily(trunk: Any, prompt: list[int], count: int) -> torch.Tensor:
    tokens = torch.tensor([prompt])
    for _ in range(count):
        logits, _ = run_trunk(trunk, tokens)
        tokens = torch.cat([tokens, logits[:, -1:].argmax(-1)], dim=1)
    return tokens


def count_drafts(block: DraftBlock, state: torch.Tensor, tokens: torch.Tensor, first: int) -> tuple[int, int]:
    """Drafted and accepted, at depth 1, when the token at `first` is the first generated."""
    drafts = block.run(state, tokens).logits[0].argmax(-1)
    drafted = accepted = 0
    position = first
    while position + 1 < tokens.shape[1]:
        passed = int(drafts[position] == tokens[0, position + 1])
        drafted += 1
        accepted += passed
        position += 1 + passed
    return drafted, accepted


def report_acceptance(block: DraftBlock, tokenizer: Any) -> None:
    """Also with the previous position's h, which must be clearly worse if acceptance is to show a fault."""
    workload = json.loads((FOLDER / "trained.json").read_text())
    counts: dict[str, list[tuple[int, int]]] = {"its own h": [], "the previous position's h": []}
    for text in workload["prompts"]:
        prompt = tokenizer.encode(text)
        tokens = continue_greedily(block.trunk, prompt, workload["generate"])
        print(repr(tokenizer.decode(tokens[0])))
        _, state = run_trunk(block.trunk, tokens)
        for rows in counts.values():
            state = previous(state)
            rows.append(count_drafts(block, state, tokens, len(prompt)))
    for label, rows in counts.items():
        drafted, accepted = map(sum, zip(*rows, strict=True))
        print(f"with {label}, {accepted} of {drafted} first drafts pass ({accepted / drafted:.1%})")


def main() -> None:
    require_the_pin()
    tokenizer = load_tokenizer()
    corpus = read_corpus(tokenizer)
    for name in sys.argv[1:] or MODELS:
        torch.manual_seed(0)
        config = configure(name, **MODELS[name])
        trunk = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
        block = DraftBlock(name, trunk)
        train(block, corpus)
        with torch.no_grad():
            block.convert(FOLDER / f"trained-{name}.gguf")
            report_acceptance(block, tokenizer)


if __name__ == "__main__":
    main()
