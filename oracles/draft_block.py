"""The draft (MTP) block of a hybrid, built from transformers' parts.

transformers drops a checkpoint's `mtp.*`, but a text model of one attention layer is the block less its input
projection. A row pairs the trunk's state h at one position with the token at the next, and predicts the token after.
For qwen35 and qwen35moe, h follows the final norm. For qwen4exp it is the raw streams, before the final mix.
"""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers
from fixtures import configure, convert_unjoined, save_tokenizer


def run_with_state(text_model: Any, run: Callable[[], Any]) -> tuple[Any, torch.Tensor]:
    """The output of `run`, which calls `text_model` once, and that call's h: [batch, rows, streams x width]."""
    if not hasattr(text_model, "hyper_connection_mixer"):
        output = run()
        return output, output.last_hidden_state
    streams: list[torch.Tensor] = []
    with text_model.hyper_connection_mixer.register_forward_pre_hook(lambda _, inputs: streams.append(inputs[0])):
        output = run()
    return output, streams[0]


def run_trunk(trunk: Any, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The trunk's logits and h, for tokens of shape [batch, rows]."""
    output, state = run_with_state(trunk.model, lambda: trunk.model(tokens, use_cache=False))
    return trunk.lm_head(output.last_hidden_state), state


def previous(state: torch.Tensor) -> torch.Tensor:
    """Each row gets the state of the position before it, and row 0 gets zero."""
    return torch.cat([torch.zeros_like(state[:, :1]), state[:, :-1]], dim=1)


@dataclass
class Rows:
    logits: torch.Tensor  # [batch, rows, vocabulary]
    state: torch.Tensor  # the block's own h, which the next depth reads
    cache: Any


class DraftBlock:
    def __init__(self, name: str, trunk: Any) -> None:
        self.trunk = trunk
        self.has_streams = name == "qwen4exp"
        changes: dict[str, Any] = {"num_hidden_layers": 1, "full_attention_interval": 1}
        if self.has_streams:
            changes["ple_layer_ids"] = []
        config = configure(name, **changes)
        self.width: int = config.hidden_size
        self.layer = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).model.eval()
        # The embedding is the trunk's, as the head is.
        self.layer.embed_tokens = None

        norm = type(self.layer.layers[0].self_attn.q_norm)
        self.enorm = norm(self.width, eps=config.rms_norm_eps)
        if self.has_streams:
            # Each stream is normalised by itself, as in llama.cpp.
            self.hnorm = norm(config.hc_count * self.width, group_size=self.width, eps=config.rms_norm_eps)
        else:
            self.hnorm = norm(self.width, eps=config.rms_norm_eps)
        self.eh_proj = torch.nn.Linear(2 * self.width, self.width, bias=False)

    def parameters(self) -> dict[str, torch.Tensor]:
        """By their names in a checkpoint, less `mtp.`."""
        return dict(self.layer.named_parameters()) | {
            "pre_fc_norm_embedding.weight": self.enorm.weight,
            "pre_fc_norm_hidden.weight": self.hnorm.weight,
            "fc.weight": self.eh_proj.weight,
        }

    def run(self, state: torch.Tensor, tokens: torch.Tensor, cache: Any = None, swap_halves: bool = False) -> Rows:
        """Append rows to `cache`, or start at position 0. `swap_halves` plants a fault in `eh_proj`'s input."""
        hidden = self.hnorm(state).unflatten(-1, (-1, self.width))  # [batch, rows, streams, width]
        embedding = self.enorm(self.trunk.model.embed_tokens(tokens)).unsqueeze(-2).expand_as(hidden)
        halves = [hidden, embedding] if swap_halves else [embedding, hidden]
        streams = self.eh_proj(torch.cat(halves, dim=-1))

        def run_layer() -> Any:
            return self.layer(inputs_embeds=streams[..., 0, :], cache=cache, use_cache=not torch.is_grad_enabled())

        # The model would start every stream as a copy of the first.
        with self.layer.layers[0].register_forward_pre_hook(lambda *_: (streams.flatten(-2),)):
            output, own_state = run_with_state(self.layer, run_layer)
        return Rows(self.trunk.lm_head(output.last_hidden_state), own_state, output.cache)

    def convert(self, out: Path, *flags: str) -> None:
        """Write the trunk and the block with llama.cpp's converter. With `--mtp` it leaves out the trunk's layers."""
        tensors = {name: weight.detach() for name, weight in self.parameters().items()}
        if self.has_streams:
            tensors["fc_embedding.weight"], tensors["fc_hidden.weight"] = tensors.pop("fc.weight").chunk(2, dim=1)
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            self.trunk.save_pretrained(folder)
            save_tokenizer(folder)
            checkpoint = safetensors.torch.load_file(folder / "model.safetensors")
            checkpoint |= {f"mtp.{name}": tensor.contiguous() for name, tensor in tensors.items()}
            safetensors.torch.save_file(checkpoint, folder / "model.safetensors")
            convert_unjoined(folder, out, *flags)
