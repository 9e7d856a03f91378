#!/usr/bin/env python3
"""Hold the pinned llama-server, on the CPU, to the vision fixtures. Needs what vision_fixtures.py needs.

Its embeddings must be those of transformers. Its answers about two images must have Pronghorn's tokens and
log-probabilities.
"""

import argparse
import base64
import io
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from compare import compare
from fixtures import FOLDER, read_tensors
from servers import post, serve
from vision_fixtures import KINDS, PICTURES, Picture

FLAGS = ["--mmproj", str(FOLDER / "vision.mmproj.gguf"), "--image-min-tokens", "1", "-t", "1", "-np", "1", "-c", "1024"]
ORACLE_FLAGS = ["-fa", "off", "-lzm", "off", "-cram", "0", "-ctxcp", "0"]
# llama.cpp rounds pixels, activations and GELU to f16.
MOST_RELATIVE_ERROR = 0.005
MOST_LOGPROB_ERROR = 0.01
# An indexer that is near a tie may rightly choose otherwise, so the median of these many answers is judged.
ANSWERS = 9
DUMP_HEADER_BYTES = 8


def image_part(picture: Picture) -> dict[str, Any]:
    file = io.BytesIO()
    picture.image().save(file, "PNG")
    encoded = base64.b64encode(file.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded}"}}


def ask(url: str, content: list[dict[str, Any]]) -> tuple[int, list[float]]:
    """The prompt's tokens, and the highest log-probabilities at each token of the answer."""
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 4, "temperature": 0, "ignore_eos": True}
    # Only tokens that are whole characters, since each server joins the others in its own way.
    body |= {"logprobs": True, "top_logprobs": 5, "logit_bias": {str(token): 100 for token in range(32, 90)}}
    reply = post(f"{url}/v1/chat/completions", body)
    tokens = reply["choices"][0]["logprobs"]["content"]
    return reply["usage"]["prompt_tokens"], [top["logprob"] for token in tokens for top in token["top_logprobs"]]


def embedding_error(url: str, dump: Path) -> float:
    expected = read_tensors(FOLDER / "vision.mmproj.expected.gguf")
    errors = []
    for (seed, grid), tensor in zip(enumerate(PICTURES), expected, strict=True):
        ask(url, [image_part(Picture(seed, *grid))])
        got = np.fromfile(dump, np.float32, offset=DUMP_HEADER_BYTES).reshape(tensor.shape)
        errors.append(compare(tensor.numpy(), got).worst_relative_error)
    return max(errors)


def answer_error(oracle: str, ours: str, seed: int) -> float:
    text = {"type": "text", "text": "then, the other one:"}
    content = [image_part(Picture(seed, 3, 5)), text, image_part(Picture(seed + 1, 6, 2)), text]
    (expected_tokens, expected), (tokens, got) = ask(oracle, content), ask(ours, content)
    if tokens != expected_tokens:
        sys.exit(f"error: a prompt has {tokens} tokens, but {expected_tokens} in llama-server")
    return max(abs(a - b) for a, b in zip(expected, got, strict=True))


def agrees(binaries: Path, pronghorn: Path, name: str, dump: Path) -> bool:
    flags = ["-m", str(FOLDER / f"vision-{name}.gguf"), *FLAGS]
    with (
        serve([binaries / "llama-server", *flags, *ORACLE_FLAGS], MTMD_DEBUG_EMBEDDINGS=str(dump)) as oracle,
        serve([pronghorn, "serve", *flags]) as ours,
    ):
        of_embeddings = embedding_error(oracle, dump)
        of_answers = [answer_error(oracle, ours, 100 + 2 * index) for index in range(ANSWERS)]
    median = statistics.median(of_answers)
    print(f"{name}: embeddings are off by {of_embeddings:.4f} at worst")
    print(f"{name}: log-probabilities are off by {median:.4f} in the median answer, and {max(of_answers):.4f} at worst")
    return of_embeddings <= MOST_RELATIVE_ERROR and median <= MOST_LOGPROB_ERROR


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binaries", type=Path, help="the folder of llama.cpp's CPU build")
    parser.add_argument("pronghorn", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        dump = Path(scratch) / "embeddings"
        disagreeing = [name for name in KINDS if not agrees(arguments.binaries, arguments.pronghorn, name, dump)]
    if disagreeing:
        sys.exit(f"error: llama.cpp disagrees on {', '.join(disagreeing)}")


if __name__ == "__main__":
    main()
