#!/usr/bin/env python3
"""Make the embeddings that transformers gives for the tiny models, and a tiny reranker with its scores.

Needs what fixtures.py needs, and the files that it has made.
"""

import json
import tempfile
from pathlib import Path

import torch
import transformers
from fixtures import (
    FOLDER,
    MODELS,
    convert,
    random_model,
    read_expected,
    read_key,
    require_the_pin,
    save_tokenizer,
    write_expected,
)

# More than a page, and than the indexer's budget.
POSITIONS = 100
QUERY = "Where does the tea grow?"
DOCUMENTS = ["In the hills.", "Tea is a drink that is made with hot water, and then left to stand.", "茶", ""]


def pooled(name: str) -> torch.Tensor:
    """The hidden states of the first token and the last, and the mean of all."""
    tokens, _ = read_expected(FOLDER / f"{name}.expected.gguf", "tokens")
    states = random_model(name).model(torch.tensor([tokens[:POSITIONS]])).last_hidden_state[0]
    return torch.stack([states[0], states[-1], states.mean(0)])


def make_reranker() -> None:
    """Qwen3-Reranker is a language model, and its score is the chance that it answers yes rather than no."""
    model, path = random_model("qwen3"), FOLDER / "reranker.gguf"
    with tempfile.TemporaryDirectory() as scratch:
        # The converter knows a reranker by its name.
        folder = Path(scratch) / "qwen3-reranker"
        model.save_pretrained(folder)
        save_tokenizer(folder, ("yes", "no"))
        convert(folder, path)
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)

    template = read_key(path, "tokenizer.chat_template.rerank")
    prompts = [tokenizer.encode(template.format(query=QUERY, document=document)) for document in DOCUMENTS]
    labels = tokenizer.convert_tokens_to_ids(["yes", "no"])
    scores = [float(model(torch.tensor([prompt])).logits[0, -1, labels].softmax(0)[0]) for prompt in prompts]
    expected = {"query": QUERY, "documents": DOCUMENTS, "scores": scores, "tokens": sum(map(len, prompts))}
    (FOLDER / "reranker.json").write_text(json.dumps(expected, indent=1, ensure_ascii=False) + "\n")


def main() -> None:
    require_the_pin()
    with torch.no_grad():
        write_expected(FOLDER / "embeddings.expected.gguf", {}, {name: pooled(name) for name in MODELS})
        make_reranker()


if __name__ == "__main__":
    main()
