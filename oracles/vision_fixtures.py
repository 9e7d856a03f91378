#!/usr/bin/env python3
"""Make a tiny vision encoder, a tiny model of each hybrid for it, and what transformers gives for them.

Needs what fixtures.py needs, and pillow. Pictures are noise that the tests can make again from a seed.

vision.mmproj.gguf           the encoder, which both models share.
vision.mmproj.expected.gguf  `seeds`, `rows` and `columns` of some pictures, and a tensor `embeddings.N` for each.
vision-NAME.expected.gguf    `tokens`; `starts`, `seeds`, `rows` and `columns` of their images; and `logits`.
"""

import copy
import itertools
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy
import torch
import transformers
from fixtures import (
    END_OF_TEXT,
    FOLDER,
    MARGIN,
    configure,
    convert,
    convert_unjoined,
    redraw,
    require_the_pin,
    save_tokenizer,
    watch_margins,
    write_expected,
)
from PIL import Image

KINDS = {"qwen35moe": "qwen3_5_moe", "qwen4exp": "qwen4_exp"}
SPECIAL = ("<|vision_start|>", "<|vision_end|>", "<|image_pad|>")
START, END, PAD = range(END_OF_TEXT - len(SPECIAL), END_OF_TEXT)
TOKEN_SIDE = 32
# Heads are 72 wide and the feed-forward is no multiple of 32, as in the published encoders.
ENCODER = {
    "depth": 2,
    "hidden_size": 144,
    "num_heads": 2,
    "intermediate_size": 176,
    "out_hidden_size": 128,
    "num_position_embeddings": 49,
}
# Every expert is used, since no choice of an image's tokens could keep a router away from ties.
TEXT = {"num_hidden_layers": 2, "num_experts": 3, "num_experts_per_tok": 3}
SPARSE = {"ple_layer_ids": [1], "indexer_budget": 16}
# Runs of text, and images as rows and columns of tokens. The second image crosses the end of the first page.
PROMPT: list[int | tuple[int, int]] = [10, (3, 5), 29, (5, 2), 32]
# The last has more patches than the CPU takes at a time.
PICTURES = [(1, 1), (3, 5), (7, 2), (15, 18)]
TEMPLATE = """\
{%- for m in messages %}<|im_start|>{{ m.role }}
{% if m.content is string %}{{ m.content }}
{%- elif m.content %}{% for part in m.content %}
{%- if part.type == 'image' or 'image_url' in part %}
{%- if m.role == 'system' %}{{ raise_exception('A system message cannot hold an image.') }}{% endif -%}
<|vision_start|><|image_pad|><|vision_end|>
{%- else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


@dataclass
class Picture:
    seed: int
    rows: int
    columns: int

    def image(self) -> Image.Image:
        shape = (self.rows * TOKEN_SIDE, self.columns * TOKEN_SIDE, 3)
        index = numpy.arange(numpy.prod(shape), dtype=numpy.uint32) + numpy.uint32(self.seed)
        return Image.fromarray((index * index * numpy.uint32(2654435761) >> 24).astype(numpy.uint8).reshape(shape))


def processor() -> Any:
    areas = {"shortest_edge": TOKEN_SIDE**2, "longest_edge": 4096 * TOKEN_SIDE**2}
    colours = {"image_mean": [0.45, 0.5, 0.55], "image_std": [0.5, 0.4, 0.6]}
    return transformers.Qwen2VLImageProcessorPil(patch_size=TOKEN_SIDE // 2, size=areas, **colours)


def process(pictures: list[Picture]) -> dict[str, torch.Tensor]:
    return dict(processor()([picture.image() for picture in pictures], return_tensors="pt")) if pictures else {}


def describe(pictures: list[Picture]) -> dict[str, list[int]]:
    return {
        "seeds": [picture.seed for picture in pictures],
        "rows": [picture.rows for picture in pictures],
        "columns": [picture.columns for picture in pictures],
    }


def redraw_encoder(name: str, weight: torch.Tensor) -> torch.Tensor:
    if name.endswith("bias") or "pos_embed" in name:
        return torch.randn_like(weight) * 0.3
    if "norm" in name:
        return redraw(name, weight)
    # Sharp attention makes the rotary embedding matter.
    return torch.randn_like(weight) * (1.5 if "qkv" in name else 1.0) / weight[0].numel() ** 0.5


def random_model(name: str) -> Any:
    text = configure(name, **TEXT, **(SPARSE if name == "qwen4exp" else {}))
    ids = {"vision_start_token_id": START, "vision_end_token_id": END, "image_token_id": PAD}
    config = transformers.AutoConfig.for_model(
        KINDS[name], text_config=text.to_dict(), vision_config=copy.deepcopy(ENCODER), **ids
    )
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval()
    torch.manual_seed(0)
    for key, weight in model.model.visual.named_parameters():
        weight.copy_(redraw_encoder(key, weight).half())
    for key, weight in model.named_parameters():
        if "visual" not in key:
            weight.copy_(redraw(key, weight).half())
    return model


def logits_and_margin(model: Any, tokens: list[int], pictures: list[Picture]) -> tuple[torch.Tensor, float]:
    ids = torch.tensor([tokens])
    with watch_margins() as margins:
        logits = model(ids, mm_token_type_ids=(ids == PAD).int(), **process(pictures)).logits[0]
    return logits, min(margins)


def choose_prompt(model: Any) -> tuple[list[int], list[Picture]]:
    """Tokens and pictures at which rounding cannot change the indexer's choices."""
    tokens: list[int] = []
    pictures: list[Picture] = []
    for part in PROMPT:
        for _ in range(part if isinstance(part, int) else 1):
            for seed in itertools.count(1000 * len(pictures)):
                more_tokens, more_pictures = [int(torch.randint(START, ()))], []
                if isinstance(part, tuple):
                    more_tokens += [START, *[PAD] * (part[0] * part[1]), END]
                    more_pictures = [Picture(seed, *part)]
                if logits_and_margin(model, tokens + more_tokens, pictures + more_pictures)[1] > MARGIN:
                    break
            tokens += more_tokens
            pictures += more_pictures
    return tokens, pictures


def make_encoder(model: Any, folder: Path) -> None:
    processor().save_pretrained(folder)
    convert(folder, FOLDER / "vision.mmproj.gguf", "--mmproj")
    pictures = [Picture(seed, *grid) for seed, grid in enumerate(PICTURES)]
    embeddings = model.get_image_features(**process(pictures)).pooler_output
    tensors = {f"embeddings.{index}": rows for index, rows in enumerate(embeddings)}
    write_expected(FOLDER / "vision.mmproj.expected.gguf", describe(pictures), tensors)


def make(name: str, with_encoder: bool) -> None:
    model = random_model(name)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model.save_pretrained(folder)
        save_tokenizer(folder, special=SPECIAL, template=TEMPLATE)
        convert_unjoined(folder, FOLDER / f"vision-{name}.gguf", "--no-mtp")
        if with_encoder:
            make_encoder(model, folder)

    tokens, pictures = choose_prompt(model)
    starts = [index + 1 for index, token in enumerate(tokens) if token == START]
    arrays = {"tokens": tokens, "starts": starts} | describe(pictures)
    logits, _ = logits_and_margin(model, tokens, pictures)
    write_expected(FOLDER / f"vision-{name}.expected.gguf", arrays, {"logits": logits})


def main() -> None:
    require_the_pin()
    with torch.no_grad():
        for index, name in enumerate(KINDS):
            make(name, with_encoder=index == 0)


if __name__ == "__main__":
    main()
