#!/usr/bin/env python3
"""Make the tiny models in engine/cli/tests/fixtures, and the logits that transformers gives for them.

Needs torch, sentencepiece and the pinned transformers. Each model is drawn at random, with every weight exact in
f16, and converted by llama.cpp's own converter. No two sizes are equal by accident.
"""

import copy
import runpy
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import tokenizers
import torch
import transformers
from llama_cpp import ROOT, SOURCE, pinned

sys.path[:0] = [str(SOURCE), str(SOURCE / "gguf-py")]
import gguf
from conversion.base import ModelBase, TextModel
from conversion.qwen4exp import Qwen4ExpTextModel

FOLDER = ROOT / "engine" / "cli" / "tests" / "fixtures"
POSITIONS = 170
# The last choice of a router or an indexer leads the next by this share, so that rounding cannot change it.
MARGIN = 0.025
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
VOCABULARY = 300
END_OF_TEXT = VOCABULARY - len(SPECIAL)
END_OF_TEXT_FROM = [20, 21, 75, 130]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

COMMON: dict[str, Any] = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-6,
    "bos_token_id": END_OF_TEXT,
    "eos_token_id": END_OF_TEXT,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1000.0},
}
DENSE = {"intermediate_size": 160}
EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
SHARED = {"shared_expert_intermediate_size": 96}
HYBRID = {
    "num_hidden_layers": 4,
    "full_attention_interval": 2,
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "rope_parameters": {
        **COMMON["rope_parameters"],
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
FLASH = {
    "output_gate_type": "sigmoid",
    "hc_lowrank": 32,
    "ple_layer_ids": [3],
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 200,
    "split_ngram_parts": 2,
    "indexer_n_heads": 3,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 32,
    "indexer_compress_ratio": 4,
}
NEXT = {"rope_parameters": {**COMMON["rope_parameters"], "partial_rotary_factor": 0.25}}
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("llama", DENSE | {"num_attention_heads": 8, "tie_word_embeddings": True}),
    "qwen3": ("qwen3", DENSE),
    "qwen3moe": ("qwen3_moe", DENSE | EXPERTS | {"norm_topk_prob": True}),
    "qwen35": ("qwen3_5_text", HYBRID | DENSE),
    "qwen35moe": ("qwen3_5_moe_text", HYBRID | EXPERTS | SHARED),
    "qwen4exp": ("qwen4_exp_text", HYBRID | EXPERTS | SHARED | FLASH),
    "qwen3next": ("qwen3_next", HYBRID | DENSE | EXPERTS | SHARED | NEXT),
}
# Each original context is shorter than POSITIONS.
YARN: dict[str, dict[str, Any]] = {
    "llama": {"factor": 2.0, "original_max_position_embeddings": 100},
    "qwen3moe": {"factor": 4.0, "original_max_position_embeddings": 128, "beta_fast": 8.0, "beta_slow": 2.0},
    "qwen4exp": {"factor": 3.0, "original_max_position_embeddings": 64},
}


def redraw(name: str, weight: torch.Tensor) -> torch.Tensor:
    """Defaults leave norms at 1 and gates at a half, which hides faults."""
    if name.endswith("A_log"):
        return torch.empty_like(weight).uniform_(0.2, 2.0).log()
    if name.endswith("dt_bias"):
        return torch.empty_like(weight).uniform_(-4.0, -1.0)
    if "norm" in name:
        return weight + torch.empty_like(weight).uniform_(-0.4, 0.6)
    if "ngram_embedding" in name:
        return torch.randn_like(weight)
    gain = 2.0 if any(part in name for part in ("lm_head", "embed_tokens", "self_attn.o_proj", "inject")) else 1.0
    return torch.randn_like(weight) * gain / weight.shape[-1] ** 0.5


def save_tokenizer(
    folder: Path, words: tuple[str, ...] = (), special: tuple[str, ...] = (), template: str = TEMPLATE
) -> None:
    """`words` and then `special` take the places of the last merges. No text is encoded to the words."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    merges = [(first, second) for first in "\u0120tea" for second in "ethanoirsld"]
    merges = merges[: END_OF_TEXT - len(alphabet) - len(words) - len(special)]
    vocabulary = {token: index for index, token in enumerate([*alphabet, *map("".join, merges), *words])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens([*special, *SPECIAL])
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=SPECIAL[2])
    fast.chat_template = template
    fast.save_pretrained(folder)


@contextmanager
def watch_margins() -> Iterator[list[float]]:
    margins: list[float] = [1.0]
    real = torch.topk

    def topk(scores: torch.Tensor, k: int, dim: int = -1, **options: Any) -> Any:
        if 0 < k < scores.shape[dim]:
            best = real(scores.movedim(dim, -1), k + 1).values
            lead = (best[..., -2] - best[..., -1]) / (best[..., -2].abs() + 1e-9)
            margins.append(float(lead.nan_to_num(1.0, 1.0).min()))
        return real(scores, k, dim, **options)

    with mock.patch("torch.topk", topk), mock.patch("torch.Tensor.topk", topk):
        yield margins


def choose_tokens(model: Any) -> list[int]:
    tokens: list[int] = []
    cache = None
    for position in range(POSITIONS):
        due = tokens.count(END_OF_TEXT) < sum(start <= position for start in END_OF_TEXT_FROM)
        for token in [END_OF_TEXT] * due + torch.randperm(END_OF_TEXT).tolist():
            with watch_margins() as margins:
                result = model(torch.tensor([[token]]), past_key_values=copy.deepcopy(cache), use_cache=True)
            if min(margins) > MARGIN:
                break
        tokens.append(token)
        cache = result.past_key_values
    return tokens


def read_key(path: Path, key: str) -> Any:
    return gguf.GGUFReader(path).fields[key].contents()


def read_tensors(path: Path) -> list[torch.Tensor]:
    return [torch.tensor(tensor.data) for tensor in gguf.GGUFReader(path).tensors]


def read_expected(path: Path, array: str) -> tuple[list[int], torch.Tensor]:
    """An array of an expected file's metadata, and its logits."""
    reader = gguf.GGUFReader(path)
    logits = next(tensor for tensor in reader.tensors if tensor.name == "logits")
    return reader.fields[array].contents(), torch.tensor(logits.data)


def convert(folder: Path, out: Path, *flags: str) -> None:
    load = ModelBase.load_hparams

    def load_sparse(*arguments: Any, **options: Any) -> Any:
        """transformers renames the sparse layers, and the converter would then write them as dense."""
        values = load(*arguments, **options)
        text = values.get("text_config", values)
        if "layer_types" in text:
            text["layer_types"] = [kind.replace("indexed_", "full_") for kind in text["layer_types"]]
        return values

    command = ["convert", str(folder), "--outfile", str(out), "--outtype", "f16", "--model-name", out.stem, *flags]
    with (
        mock.patch.object(ModelBase, "load_hparams", staticmethod(load_sparse)),
        mock.patch.object(TextModel, "get_vocab_base_pre", lambda *_: "qwen2"),
        mock.patch.object(sys, "argv", command),
    ):
        runpy.run_path(str(SOURCE / "convert_hf_to_gguf.py"), run_name="__main__")


def configure(name: str, **changes: Any) -> Any:
    kind, settings = MODELS[name]
    return transformers.AutoConfig.for_model(kind, **copy.deepcopy(COMMON | settings | changes))


def random_model(name: str, **changes: Any) -> Any:
    """The same weights at every call."""
    torch.manual_seed(list(MODELS).index(name))
    model = transformers.AutoModelForCausalLM.from_config(configure(name, **changes), dtype=torch.float32).eval()
    for key, weight in model.named_parameters():
        weight.copy_(redraw(key, weight).half())
    return model


def convert_unjoined(folder: Path, out: Path, *flags: str) -> None:
    """Keep matrices that share an input apart, as the published files do."""
    with mock.patch.object(Qwen4ExpTextModel, "_SHARED_INPUT_MERGES", ()):
        convert(folder, out, *flags)


def write_expected(path: Path, arrays: dict[str, list[int]], tensors: dict[str, torch.Tensor]) -> None:
    writer = gguf.GGUFWriter(path, "expected")
    for key, values in arrays.items():
        writer.add_array(key, values)
    for key, tensor in tensors.items():
        writer.add_tensor(key, tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def make(name: str) -> None:
    model = random_model(name)
    _, settings = MODELS[name]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model.save_pretrained(folder)
        save_tokenizer(folder)
        flags = ["--no-mtp"] if "full_attention_interval" in settings else []
        if name == "qwen4exp":
            convert(folder, FOLDER / "qwen4exp-joined.gguf", *flags, "--fuse-gate-up-exps", "--fuse-qkv")
        convert_unjoined(folder, FOLDER / f"{name}.gguf", *flags)

    tokens = choose_tokens(model)
    logits = model(torch.tensor([tokens])).logits[0]
    write_expected(FOLDER / f"{name}.expected.gguf", {"tokens": tokens}, {"logits": logits})


def make_yarn(name: str) -> None:
    """Only the logits: the model is that of `make`, with its rotary embedding stretched."""
    rope = configure(name).rope_parameters | YARN[name] | {"rope_type": "yarn"}
    model = random_model(name, rope_parameters=rope)
    tokens = choose_tokens(model)
    logits = model(torch.tensor([tokens])).logits[0]
    write_expected(FOLDER / f"yarn-{name}.expected.gguf", {"tokens": tokens}, {"logits": logits})


def require_the_pin() -> None:
    if transformers.__version__ != pinned("transformers")["pin"]:
        sys.exit(f"error: transformers is {transformers.__version__}, not the version in oracles/transformers.md")


def main() -> None:
    require_the_pin()
    FOLDER.mkdir(parents=True, exist_ok=True)
    with torch.no_grad():
        for name in sys.argv[1:] or MODELS:
            make(name)
            if name in YARN:
                make_yarn(name)


if __name__ == "__main__":
    main()
