#!/usr/bin/env python3
"""Make a random draft block for each hybrid of fixtures.py, and the logits that transformers gives for it.

Needs what fixtures.py needs. `mtp-NAME.gguf` is the sidecar of `NAME.gguf`. With t the trunk's expected tokens and h
its states, row r of the block pairs h[r-1] with t[r] at position r, and row 0 has an h of zero. The chain at position p
follows rows 0 to p: depth 1 is row p+1, and each later depth reads the block's own state and greedy token.

`mtp-NAME.expected.gguf` holds `positions`, and these tensors:

logits          [positions, depths, vocabulary]
logits_swapped  [positions, vocabulary]: depth 1, if every row has the halves of `eh_proj`'s input swapped.
logits_stale    [positions, vocabulary]: depth 1, if every row r has h[r-2].
"""

import copy
import sys
from typing import Any

import torch
from draft_block import DraftBlock, previous, run_trunk
from fixtures import (
    FOLDER,
    MARGIN,
    POSITIONS,
    random_model,
    read_expected,
    redraw,
    require_the_pin,
    watch_margins,
    write_expected,
)

NAMES = ["qwen35", "qwen35moe", "qwen4exp"]
DEPTHS = 3
CHAINS = 24
LAST_POSITION = POSITIONS - DEPTHS - 2
SEEDS = 1000
INDEX_BLOCK = 4
# Chains from here cross the end of the first page of 64 tokens, or start just after it.
PAGE_EDGE = range(61, 65)
# Spans of positions, and the fewest chains that each must hold. Sparse attention drops tokens from position 35 on.
COVERAGE = [(PAGE_EDGE, 2), (range(32), 3), (range(65, 128), 3), (range(128, LAST_POSITION + 1), 2)]
TRUNK_TOLERANCE = 1e-3


def follow_chain(block: DraftBlock, cache: Any, state: torch.Tensor, token: torch.Tensor) -> torch.Tensor | None:
    """The logits at each depth after the rows of `cache`, or None if rounding could change one of its choices."""
    cache = copy.deepcopy(cache)
    logits = []
    for _ in range(DEPTHS):
        with watch_margins() as margins:
            row = block.run(state, token, cache)
            token = row.logits.topk(1).indices[..., 0]
        if min(margins) <= MARGIN:
            return None
        state = row.state
        logits.append(row.logits[0, 0])
    return torch.stack(logits)


def clear_chains(block: DraftBlock, state: torch.Tensor, tokens: torch.Tensor, span: range) -> dict[int, torch.Tensor]:
    """The logits of those chains in `span` that are far from every tie."""
    paired = previous(state)
    cache = block.run(paired[:, : span.start + 1], tokens[:, : span.start + 1]).cache
    chains = {}
    for position in span:
        row = slice(position + 1, position + 2)
        logits = follow_chain(block, cache, paired[:, row], tokens[:, row])
        if logits is not None:
            chains[position] = logits
        block.run(paired[:, row], tokens[:, row], cache)
    return chains


def spread(positions: list[int]) -> list[int]:
    """Thin `positions` to CHAINS where they are densest, keeping both ends and the page's edge."""
    kept = list(positions)
    while len(kept) > CHAINS:
        inner = [index for index in range(1, len(kept) - 1) if kept[index] not in PAGE_EDGE]
        del kept[min(inner, key=lambda index: kept[index + 1] - kept[index - 1])]
    return kept


def covers(positions: list[int]) -> bool:
    residues = {position % INDEX_BLOCK for position in positions[len(positions) // 2 :]}
    spans = all(sum(position in span for position in positions) >= fewest for span, fewest in COVERAGE)
    return len(positions) == CHAINS and len(residues) == INDEX_BLOCK and spans


def draw_block(block: DraftBlock, state: torch.Tensor, tokens: torch.Tensor) -> dict[int, torch.Tensor]:
    """Redraw the block until its clear chains cover the sequence, whose tokens are fixed."""
    for seed in range(SEEDS):
        torch.manual_seed(seed)
        for key, weight in block.parameters().items():
            weight.zero_()
            weight.copy_(redraw(key, weight).half())
        if not all(len(clear_chains(block, state, tokens, span)) >= fewest for span, fewest in COVERAGE):
            continue
        chains = clear_chains(block, state, tokens, range(LAST_POSITION + 1))
        positions = spread(list(chains))
        if covers(positions):
            return {position: chains[position] for position in positions}
    sys.exit(f"error: none of {SEEDS} blocks has {CHAINS} chains that cover the sequence")


def make(name: str) -> None:
    trunk = random_model(name)
    token_list, expected = read_expected(FOLDER / f"{name}.expected.gguf", "tokens")
    tokens = torch.tensor([token_list])
    logits, state = run_trunk(trunk, tokens)
    if (logits[0] - expected).abs().max() > TRUNK_TOLERANCE:
        sys.exit(f"error: this torch does not draw the weights of {name}.gguf; run fixtures.py first")

    block = DraftBlock(name, trunk)
    chains = draw_block(block, state, tokens)
    block.convert(FOLDER / f"mtp-{name}.gguf", "--mtp")
    first_rows = [position + 1 for position in chains]
    tensors = {
        "logits": torch.stack(list(chains.values())),
        "logits_swapped": block.run(previous(state), tokens, swap_halves=True).logits[0, first_rows],
        "logits_stale": block.run(previous(previous(state)), tokens).logits[0, first_rows],
    }
    write_expected(FOLDER / f"mtp-{name}.expected.gguf", {"positions": list(chains)}, tensors)
    print(f"{name}: chains at {list(chains)}")


def main() -> None:
    require_the_pin()
    with torch.no_grad():
        for name in sys.argv[1:] or NAMES:
            make(name)


if __name__ == "__main__":
    main()
