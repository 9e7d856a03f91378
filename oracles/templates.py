#!/usr/bin/env python3
"""Write engine/chat/tests/rendered.txt: digests of what transformers renders from Qwen's templates.

Each line is a template, the first message and the end of a stretch of conversations.json, whether tools are offered,
whether thinking is on, and the digest. The texts are not kept, as they quote the templates.
"""

import hashlib
import itertools
import json

from llama_cpp import ROOT
from transformers.utils.chat_template_utils import render_jinja_template

TEMPLATES = ["Qwen-Qwen2.5-7B-Instruct", "Qwen-QwQ-32B", "Qwen-Qwen3-0.6B", "Qwen3-Coder", "Qwen3.5-4B"]
STRETCHES = [(1, 2), (0, 5), (0, 7)]
TESTS = ROOT / "engine" / "chat" / "tests"


def main() -> None:
    given = json.loads((TESTS / "conversations.json").read_text())
    lines = []
    for name, (first, end), tools, thinking in itertools.product(TEMPLATES, STRETCHES, (0, 1), (0, 1)):
        texts, _ = render_jinja_template(
            conversations=[given["messages"][first:end]],
            tools=given["tools"] if tools else None,
            chat_template=(ROOT / "target/oracles/llama.cpp/models/templates" / f"{name}.jinja").read_text(),
            add_generation_prompt=True,
            enable_thinking=bool(thinking),
        )
        digest = hashlib.sha256(texts[0].encode()).hexdigest()[:16]
        lines.append(f"{name} {first} {end} {tools} {thinking} {digest}\n")
    (TESTS / "rendered.txt").write_text("".join(lines))


if __name__ == "__main__":
    main()
