#!/usr/bin/env python3
"""Save random blocks of every weight format, with the values that the gguf package unpacks them to."""

from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import save_file

OUT = Path(__file__).resolve().parents[2] / "tests/fixtures/formats.safetensors"
FORMATS = ["F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1"]
FORMATS += ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS"]
FORMATS += ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"]
FORMATS += ["Q1_0", "Q2_0", "TQ1_0", "TQ2_0", "MXFP4", "NVFP4", "F8_E4M3"]
COLUMNS = 768


def moderate_blocks(rng: np.random.Generator, kind: gguf.GGMLQuantizationType) -> np.ndarray:
    """Random bytes, less the blocks whose scales are so large that they would hide errors in the others."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (64 * COLUMNS // weights * (64 if kind.name == "NVFP4" else 1), size), dtype=np.uint8)
    with np.errstate(all="ignore"):
        largest = np.abs(gguf.dequantize(blocks, kind)).max(axis=1)
    return blocks[(largest > 1e-2) & (largest < 1e2)][: COLUMNS // weights].reshape(-1)


def main() -> None:
    rng = np.random.default_rng(0)
    tensors = {}
    for name in FORMATS:
        kind = gguf.GGMLQuantizationType[name]
        blocks = moderate_blocks(rng, kind)
        tensors[f"{name}.blocks"] = blocks
        tensors[f"{name}.values"] = gguf.dequantize(blocks, kind).astype(np.float32)
        assert len(tensors[f"{name}.values"]) == COLUMNS
    save_file(tensors, OUT)


if __name__ == "__main__":
    main()
