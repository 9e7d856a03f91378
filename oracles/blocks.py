#!/usr/bin/env python3
"""Write engine/gguf/tests/blocks.gguf: random blocks of each format, and what the `gguf` package decodes them to."""

import sys

import numpy as np
from llama_cpp import ROOT, SOURCE

sys.path.insert(0, str(SOURCE / "gguf-py"))
import gguf

FORMATS = (
    "F32 F16 BF16 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K "
    "IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S IQ4_NL IQ4_XS MXFP4 "
    "Q1_0 Q2_0 TQ1_0 TQ2_0 NVFP4 F8_E4M3"
)
WEIGHTS = 2048


def main() -> None:
    random = np.random.default_rng(0)
    writer = gguf.GGUFWriter(ROOT / "engine" / "gguf" / "tests" / "blocks.gguf", "blocks")
    for name in FORMATS.split():
        kind = gguf.GGMLQuantizationType[name]
        weights, size = gguf.GGML_QUANT_SIZES[kind]
        candidates = random.integers(0, 256, (2 * WEIGHTS // weights, size), dtype=np.uint8)
        with np.errstate(all="ignore"):
            decoded = gguf.dequantize(candidates, kind)
        # NaNs have no one bit pattern to agree on.
        kept = np.flatnonzero(np.isfinite(decoded).all(axis=1))[: WEIGHTS // weights]
        writer.add_tensor(name, candidates[kept].reshape(1, -1), raw_dtype=kind)
        writer.add_tensor(f"{name}.decoded", decoded[kept].reshape(1, -1))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main()
