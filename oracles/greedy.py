#!/usr/bin/env python3
"""Write engine/cli/tests/fixtures/smollm2.json: the greedy answers of SmolLM2-135M-Instruct under transformers."""

import json

import torch
import transformers
from llama_cpp import ROOT

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["Why is the sky blue?", "Write a Python function that adds 12 and 30.", "Say caf\u00e9 in three languages."]
TOKENS = 32


def main() -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    answers = []
    for prompt in PROMPTS:
        messages = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        tokens = model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        answers.append([prompt, tokenizer.decode(tokens, skip_special_tokens=True)])
    (ROOT / "engine" / "cli" / "tests" / "fixtures" / "smollm2.json").write_text(json.dumps(answers, indent=2) + "\n")


if __name__ == "__main__":
    main()
