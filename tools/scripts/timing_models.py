#!/usr/bin/env python3
"""Writes GGUF files that have a large model's shapes and random weights. They serve for timing only.

    python tools/scripts/timing_models.py qwen3-8b-q4_k OUT.gguf [--layers N]

Matrices are cut from one pool of random blocks, so that writing goes at the speed of memory. A model whose name ends
in `-skewed` has routers that favour some experts, about as much as Granite's do on text. The others route evenly.
"""

import argparse
import math
import struct
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

HEAD_DIM, HEADS, VOCABULARY, EXPERTS_USED = 128, 32, 151936, 8
ALIGNMENT = 32
POOL_WEIGHTS = 1 << 25
# A large embedding and small matrices let each token decide its own routing, which is then about even.
EMBEDDING_SPREAD, MATRIX_SPREAD = 1.0, 0.005
# The logarithms of the sizes of a skewed router's rows lie evenly within this of zero, and a larger row wins more often.
# With 8 of 128 experts, a simulated cache of the 25%, 40% and 50% most used then serves 46%, 64% and 76% of the choices.
# On Granite 3.1 1B-A400M and text it serves 47%, 65% and 74%.
GRANITE_SKEW = 0.4


@dataclass(frozen=True)
class Format:
    gguf_id: int
    block_weights: int
    block_bytes: int


F32, BF16, Q4_K, Q6_K = Format(0, 1, 4), Format(30, 1, 2), Format(12, 256, 144), Format(14, 256, 210)
IQ3_XXS = Format(18, 256, 98)


@dataclass(frozen=True)
class Model:
    layers: int
    width: int
    kv_heads: int
    ffn_width: int
    body: Format
    head: Format
    experts: int = 0
    skew: float = 0


MODELS = {
    "qwen3-8b-bf16": Model(36, 4096, 8, 12288, BF16, BF16),
    "qwen3-8b-q4_k": Model(36, 4096, 8, 12288, Q4_K, Q6_K),
    "qwen3-30b-a3b": Model(48, 2048, 4, 768, Q4_K, Q6_K, experts=128),
    "qwen3-30b-a3b-q4_k-skewed": Model(48, 2048, 4, 768, Q4_K, Q6_K, experts=128, skew=GRANITE_SKEW),
    "qwen3-30b-a3b-iq3_xxs-skewed": Model(48, 2048, 4, 768, IQ3_XXS, Q6_K, experts=128, skew=GRANITE_SKEW),
}


@dataclass(frozen=True)
class Tensor:
    name: str
    # Columns first, as GGUF lists them.
    sides: tuple[int, ...]
    format: Format
    spread: float = MATRIX_SPREAD
    skew: float = 0

    @property
    def size(self) -> int:
        return math.prod(self.sides) // self.format.block_weights * self.format.block_bytes


def tensors(model: Model) -> Iterator[Tensor]:
    width, inner = model.width, model.ffn_width
    queries, keys = HEADS * HEAD_DIM, model.kv_heads * HEAD_DIM
    norms = {"attn_norm": width, "ffn_norm": width, "attn_q_norm": HEAD_DIM, "attn_k_norm": HEAD_DIM}
    attention = {"q": (width, queries), "k": (width, keys), "v": (width, keys), "output": (queries, width)}
    ffn = {"gate": (width, inner), "up": (width, inner), "down": (inner, width)}
    yield Tensor("token_embd", (width, VOCABULARY), model.body, EMBEDDING_SPREAD)
    yield Tensor("output_norm", (width,), F32)
    yield Tensor("output", (width, VOCABULARY), model.head)
    for block in (f"blk.{layer}" for layer in range(model.layers)):
        yield from (Tensor(f"{block}.{name}", (size,), F32) for name, size in norms.items())
        yield from (Tensor(f"{block}.attn_{name}", sides, model.body) for name, sides in attention.items())
        if model.experts:
            yield Tensor(f"{block}.ffn_gate_inp", (width, model.experts), F32, skew=model.skew)
            yield from (
                Tensor(f"{block}.ffn_{n}_exps", (*sides, model.experts), model.body) for n, sides in ffn.items()
            )
        else:
            yield from (Tensor(f"{block}.ffn_{name}", sides, model.body) for name, sides in ffn.items())


@cache
def pool(format: Format, spread: float) -> memoryview:
    """Valid blocks whose weights centre on zero, with about this standard deviation."""
    random = np.random.default_rng(format.gguf_id)
    if format.block_weights == 1:
        values = random.standard_normal(POOL_WEIGHTS, np.float32) * np.float32(spread)
        # The upper half of a float is a bfloat.
        return memoryview(values.tobytes() if format == F32 else values.view(np.uint16)[1::2].tobytes())
    blocks = random.integers(0, 256, (POOL_WEIGHTS // format.block_weights, format.block_bytes), np.uint8)
    if format == Q4_K:
        # Codes run from 0 to 15, and every six-bit scale and minimum is one.
        step = spread / math.sqrt(255 / 12)
        blocks[:, :16] = list(struct.pack("<ee", step, 7.5 * step) + bytes([1] * 8 + [0x11] * 4))
    elif format == IQ3_XXS:
        # Every four-bit scale is zero, which stands for a quarter. The codebook's root mean square is 30.8.
        blocks[:, :2] = list(struct.pack("<e", 4 * spread / 30.8))
        blocks[:, 69::4] &= 15
    else:
        # Codes run from -32 to 31, and every eight-bit scale is one.
        blocks[:, 192:] = list(bytes([1] * 16) + struct.pack("<e", spread / math.sqrt(4095 / 12)))
    return memoryview(blocks.tobytes())


def text(value: str) -> bytes:
    return struct.pack("<Q", len(value)) + value.encode()


def header(model: Model, offsets: dict[Tensor, int]) -> bytes:
    family = "qwen3moe" if model.experts else "qwen3"
    counts = {
        "block_count": model.layers,
        "context_length": 40960,
        "embedding_length": model.width,
        "feed_forward_length": model.ffn_width,
        "attention.head_count": HEADS,
        "attention.head_count_kv": model.kv_heads,
        "attention.key_length": HEAD_DIM,
        "attention.value_length": HEAD_DIM,
    }
    if model.experts:
        counts |= {"expert_count": model.experts, "expert_used_count": EXPERTS_USED}
    numbers = {"rope.freq_base": 1e6, "attention.layer_norm_rms_epsilon": 1e-6}
    # GGUF's value types: 4 is u32, 6 is f32 and 8 is a string.
    label = "Random weights, for timing" + (", with routers skewed as Granite's" if model.skew else "")
    texts = {"general.architecture": family, "general.name": label}
    entries = [text(key) + struct.pack("<I", 8) + text(value) for key, value in texts.items()]
    entries += [text(f"{family}.{key}") + struct.pack("<II", 4, value) for key, value in counts.items()]
    entries += [text(f"{family}.{key}") + struct.pack("<If", 6, value) for key, value in numbers.items()]
    whole = b"GGUF" + struct.pack("<IQQ", 3, len(offsets), len(entries)) + b"".join(entries)
    for tensor, offset in offsets.items():
        sides = struct.pack(f"<I{len(tensor.sides)}Q", len(tensor.sides), *tensor.sides)
        whole += text(f"{tensor.name}.weight") + sides + struct.pack("<IQ", tensor.format.gguf_id, offset)
    return whole + bytes(-len(whole) % ALIGNMENT)


def skewed_router(tensor: Tensor, seed: int) -> bytes:
    random, (width, experts) = np.random.default_rng(seed), tensor.sides
    sizes = tensor.spread * np.exp(random.permutation(np.linspace(-tensor.skew, tensor.skew, experts)))
    return (sizes[:, None] * random.standard_normal((experts, width))).astype(np.float32).tobytes()


def write_tensor(path: Path, tensor: Tensor, offset: int) -> None:
    with path.open("r+b") as file:
        file.seek(offset)
        if len(tensor.sides) == 1:
            file.write(np.ones(tensor.sides, np.float32).tobytes())
            return
        if tensor.skew:
            file.write(skewed_router(tensor, offset))
            return
        blocks, step = pool(tensor.format, tensor.spread), tensor.format.block_bytes
        random, left = np.random.default_rng(offset), tensor.size
        while left:
            start = step * int(random.integers(len(blocks) // step // 2))
            left -= file.write(blocks[start : start + left])


def write(model: Model, path: Path) -> None:
    offsets, end = {}, 0
    for tensor in tensors(model):
        offsets[tensor] = end
        end += tensor.size + -tensor.size % ALIGNMENT
        pool(tensor.format, tensor.spread)
    start = path.write_bytes(header(model, offsets))
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda tensor: write_tensor(path, tensor, start + offsets[tensor]), offsets))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("out", type=Path)
    parser.add_argument("--layers", type=int, help="fewer layers make a smaller file")
    arguments = parser.parse_args()
    model = MODELS[arguments.model]
    write(replace(model, layers=arguments.layers or model.layers), arguments.out)


if __name__ == "__main__":
    main()
