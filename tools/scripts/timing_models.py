#!/usr/bin/env python3
"""Writes GGUF files that have a large model's shapes and random weights. They serve for timing only.

    python tools/scripts/timing_models.py qwen3-8b-q4_k OUT.gguf [--layers N]

Matrices are cut from one pool of random blocks, so that writing goes at the speed of memory. A model whose name ends
in `-skewed` has routers that favour some experts, about as much as Granite's do on text. The others route evenly.

A model whose name ends in `-head-right-N` has a multi-token head that is built to guess N% of the tokens, at every
depth. Its greedy answer follows one cycle through the vocabulary, which shrinks with the layers. Give a folder as OUT,
and the file is named after the model.
"""

import argparse
import math
import struct
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, partial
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
# Qwen3.5-35B-A3B's layers. Of every four, the last has attention and the others are recurrent.
HYBRID_HEAD_DIM, HYBRID_HEADS, ATTENTION_INTERVAL = 256, 16, 4
STATE_SIZE, KEY_HEADS, VALUE_HEADS, CONVOLUTION = 128, 16, 32, 4
# The tokens that prompts are encoded with. No answer has them, so it never ends.
BYTE_VOCABULARY = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁"]
# GGUF's types for those: unknown, control, byte and normal.
BYTE_VOCABULARY_TYPES = [2, 3, 3, *[6] * 256, 1]
# The head is as sure of a wrong guess as of a right one, so its confidence does not give the answer away.
HEAD_SHARPNESS = 100.0
# GGUF's value types, with the codes that `struct` has for them.
U32, I32, FLOAT, STRING, ARRAY = 4, 5, 6, 8, 9
PACKING = {U32: "<I", I32: "<i", FLOAT: "<f"}

MetadataValue = int | float | str | list[int] | list[str]


@dataclass(frozen=True)
class BlockFormat:
    """A ggml type: its number, and the weights and bytes of one block."""

    gguf_id: int
    block_weights: int
    block_bytes: int


F32 = BlockFormat(0, 1, 4)
BF16 = BlockFormat(30, 1, 2)
Q4_K = BlockFormat(12, 256, 144)
Q6_K = BlockFormat(14, 256, 210)
IQ3_XXS = BlockFormat(18, 256, 98)


@dataclass(frozen=True)
class ModelShape:
    """A model's sizes, and the formats of its layers (`body`) and its output matrix (`head`)."""

    layers: int
    width: int
    kv_heads: int
    ffn_width: int
    body: BlockFormat
    head: BlockFormat
    experts: int = 0
    skew: float = 0
    vocabulary: int = VOCABULARY
    # The share of tokens that the multi-token head guesses. A model with one is a hybrid, as Qwen3.5 is.
    right_share: float | None = None


QWEN3_5 = ModelShape(40, 2048, 2, 512, Q4_K, Q4_K, experts=256, vocabulary=248320)
MODELS = {
    "qwen3-8b-bf16": ModelShape(36, 4096, 8, 12288, BF16, BF16),
    "qwen3-8b-q4_k": ModelShape(36, 4096, 8, 12288, Q4_K, Q6_K),
    "qwen3-30b-a3b": ModelShape(48, 2048, 4, 768, Q4_K, Q6_K, experts=128),
    "qwen3-30b-a3b-q4_k-skewed": ModelShape(48, 2048, 4, 768, Q4_K, Q6_K, experts=128, skew=GRANITE_SKEW),
    "qwen3-30b-a3b-iq3_xxs-skewed": ModelShape(48, 2048, 4, 768, IQ3_XXS, Q6_K, experts=128, skew=GRANITE_SKEW),
    "qwen3.5-35b-a3b-q4_k-head-right-80": replace(QWEN3_5, right_share=0.8),
    "qwen3.5-35b-a3b-q4_k-head-right-0": replace(QWEN3_5, right_share=0.0),
}


@dataclass(frozen=True)
class TensorSpec:
    """A tensor to write: its name, shape and format, and how its values are made."""

    name: str
    # Columns first, as GGUF lists them.
    shape: tuple[int, ...]
    format: BlockFormat
    spread: float = MATRIX_SPREAD
    skew: float = 0
    # Every element of a vector.
    fill: float = 1.0
    # Gives the bytes of a matrix that is not random.
    build: Callable[[], np.ndarray] | None = None
    suffix: str = ".weight"

    @property
    def size(self) -> int:
        return math.prod(self.shape) // self.format.block_weights * self.format.block_bytes


def attention(model: ModelShape, block: str, head_dim: int, heads: int, gated: bool = False) -> Iterator[TensorSpec]:
    width, values, keys = model.width, heads * head_dim, model.kv_heads * head_dim
    queries = 2 * values if gated else values
    matrices = {"q": (width, queries), "k": (width, keys), "v": (width, keys), "output": (values, width)}
    yield from (TensorSpec(f"{block}.attn_{name}_norm", (head_dim,), F32) for name in "qk")
    yield from (TensorSpec(f"{block}.attn_{name}", shape, model.body) for name, shape in matrices.items())


def recurrence(model: ModelShape, block: str) -> Iterator[TensorSpec]:
    width, values = model.width, VALUE_HEADS * STATE_SIZE
    convolved = 2 * KEY_HEADS * STATE_SIZE + values
    matrices = {"attn_qkv": (width, convolved), "attn_gate": (width, values), "ssm_out": (values, width)}
    matrices |= {"ssm_alpha": (width, VALUE_HEADS), "ssm_beta": (width, VALUE_HEADS)}
    yield from (TensorSpec(f"{block}.{name}", shape, model.body) for name, shape in matrices.items())
    yield TensorSpec(f"{block}.ssm_conv1d", (CONVOLUTION, convolved), F32, spread=1.0)
    yield TensorSpec(f"{block}.ssm_a", (VALUE_HEADS,), F32, fill=-0.1, suffix="")
    yield TensorSpec(f"{block}.ssm_dt", (VALUE_HEADS,), F32, suffix=".bias")
    yield TensorSpec(f"{block}.ssm_norm", (STATE_SIZE,), F32)


def feed_forward(model: ModelShape, block: str, ending: str = "", copies: tuple[int, ...] = ()) -> Iterator[TensorSpec]:
    width, inner = model.width, model.ffn_width
    for name, shape in {"gate": (width, inner), "up": (width, inner), "down": (inner, width)}.items():
        yield TensorSpec(f"{block}.ffn_{name}{ending}", (*shape, *copies), model.body)


def mixture(model: ModelShape, block: str) -> Iterator[TensorSpec]:
    yield TensorSpec(f"{block}.ffn_gate_inp", (model.width, model.experts), F32, skew=model.skew)
    yield from feed_forward(model, block, "_exps", (model.experts,))


def qwen3_tensors(model: ModelShape) -> Iterator[TensorSpec]:
    yield TensorSpec("token_embd", (model.width, model.vocabulary), model.body, EMBEDDING_SPREAD)
    yield TensorSpec("output_norm", (model.width,), F32)
    yield TensorSpec("output", (model.width, model.vocabulary), model.head)
    for block in (f"blk.{layer}" for layer in range(model.layers)):
        yield from (TensorSpec(f"{block}.{name}", (model.width,), F32) for name in ["attn_norm", "ffn_norm"])
        yield from attention(model, block, HEAD_DIM, HEADS)
        yield from mixture(model, block) if model.experts else feed_forward(model, block)


def hybrid_tensors(model: ModelShape, right_share: float) -> Iterator[TensorSpec]:
    width, embedding = model.width, split_embedding(model, right_share)
    yield TensorSpec("token_embd", (width, model.vocabulary), Q4_K, build=lambda: embedding)
    yield TensorSpec("output_norm", (width,), F32)
    yield TensorSpec("output", (width, model.vocabulary), Q4_K, build=partial(cyclic_output, embedding))
    for layer in range(model.layers + 1):
        block = f"blk.{layer}"
        yield from (TensorSpec(f"{block}.{name}", (width,), F32) for name in ["attn_norm", "post_attention_norm"])
        if layer == model.layers or (layer + 1) % ATTENTION_INTERVAL == 0:
            yield from attention(model, block, HYBRID_HEAD_DIM, HYBRID_HEADS, gated=True)
        else:
            yield from recurrence(model, block)
        yield from mixture(model, block)
        yield TensorSpec(f"{block}.ffn_gate_inp_shexp", (width, 1), F32)
        yield from feed_forward(model, block, "_shexp")
    head = f"blk.{model.layers}.nextn"
    yield from (TensorSpec(f"{head}.{name}", (width,), F32) for name in ["enorm", "hnorm"])
    yield TensorSpec(f"{head}.eh_proj", (2 * width, width), Q4_K, build=partial(half_negating_projection, width))
    yield TensorSpec(f"{head}.shared_head_norm", (width,), F32, fill=HEAD_SHARPNESS)


def tensors(model: ModelShape) -> Iterator[TensorSpec]:
    return qwen3_tensors(model) if model.right_share is None else hybrid_tensors(model, model.right_share)


def q4_k_scales(step: float, offset: float) -> list[int]:
    """The start of a block whose weights are `step * code - offset`: every six-bit scale and minimum is one."""
    return list(struct.pack("<ee", step, offset) + bytes([1] * 8 + [0x11] * 4))


def random_blocks(format: BlockFormat, spread: float, count: int) -> np.ndarray:
    """Valid blocks whose weights centre on zero, with about this standard deviation."""
    random = np.random.default_rng(format.gguf_id)
    if format.block_weights == 1:
        values = random.standard_normal(count, np.float32) * np.float32(spread)
        # The upper half of a float is a bfloat.
        return values if format == F32 else values.view(np.uint16)[1::2]
    blocks = random.integers(0, 256, (count, format.block_bytes), np.uint8)
    if format == Q4_K:
        # Codes run from 0 to 15.
        step = spread / math.sqrt(255 / 12)
        blocks[:, :16] = q4_k_scales(step, 7.5 * step)
    elif format == IQ3_XXS:
        # Every four-bit scale is zero, which stands for a quarter. The codebook's root mean square is 30.8.
        blocks[:, :2] = list(struct.pack("<e", 4 * spread / 30.8))
        blocks[:, 69::4] &= 15
    else:
        # Codes run from -32 to 31, and every eight-bit scale is one.
        blocks[:, 192:] = list(bytes([1] * 16) + struct.pack("<e", spread / math.sqrt(4095 / 12)))
    return blocks


@cache
def pool(format: BlockFormat, spread: float) -> memoryview:
    return memoryview(random_blocks(format, spread, POOL_WEIGHTS // format.block_weights).tobytes())


def split_embedding(model: ModelShape, right_share: float) -> np.ndarray:
    """This share of the tokens lies in the first half of the columns, and the others lie in the second."""
    count = model.vocabulary * model.width // Q4_K.block_weights
    halves = random_blocks(Q4_K, EMBEDDING_SPREAD, count).reshape(model.vocabulary, 2, -1)
    guessed = np.random.default_rng(0).random(model.vocabulary) < right_share
    halves[guessed, 1] = 0
    halves[~guessed, 0] = 0
    return halves


def cyclic_output(embedding: np.ndarray) -> np.ndarray:
    """The layers barely move an embedding, so the word whose row repeats it comes next. The words form one cycle."""
    cycle = np.random.default_rng(1).permutation(np.arange(len(BYTE_VOCABULARY), len(embedding)))
    output = np.zeros_like(embedding)
    output[np.roll(cycle, -1)] = embedding[cycle]
    return output


def half_negating_projection(width: int) -> np.ndarray:
    """Keeps the embedding's first half and negates its second, where the right word then gets the lowest logit."""
    blocks = np.zeros((width, 2 * width // Q4_K.block_weights, Q4_K.block_bytes), np.uint8)
    for row in range(width):
        block, column = divmod(row, Q4_K.block_weights)
        blocks[row, block, :16] = q4_k_scales(1.0 if row < width // 2 else -1.0, 0.0)
        # Each 32 bytes hold 64 codes, the first 32 in their low bits.
        blocks[row, block, 16 + column // 64 * 32 + column % 32] = 0x01 if column % 64 < 32 else 0x10
    return blocks


def prefixed(prefix: str, entries: dict[str, MetadataValue]) -> dict[str, MetadataValue]:
    return {f"{prefix}.{key}": value for key, value in entries.items()}


def settings(model: ModelShape, head_dim: int, heads: int) -> dict[str, MetadataValue]:
    """Those that every family has."""
    experts = {"expert_count": model.experts, "expert_used_count": EXPERTS_USED} if model.experts else {}
    return {
        "block_count": model.layers,
        "context_length": 40960,
        "embedding_length": model.width,
        "feed_forward_length": model.ffn_width,
        "attention.head_count": heads,
        "attention.head_count_kv": model.kv_heads,
        "attention.key_length": head_dim,
        "attention.value_length": head_dim,
        **experts,
        "rope.freq_base": 1e6,
        "attention.layer_norm_rms_epsilon": 1e-6,
    }


def general_metadata(family: str, label: str, own: dict[str, MetadataValue]) -> dict[str, MetadataValue]:
    general = prefixed("general", {"architecture": family, "name": f"Random weights, for timing{label}"})
    return general | prefixed(family, own)


def qwen3_metadata(model: ModelShape) -> dict[str, MetadataValue]:
    label = ", with routers skewed as Granite's" if model.skew else ""
    return general_metadata("qwen3moe" if model.experts else "qwen3", label, settings(model, HEAD_DIM, HEADS))


def hybrid_metadata(model: ModelShape) -> dict[str, MetadataValue]:
    own: dict[str, MetadataValue] = {
        "block_count": model.layers + 1,
        "nextn_predict_layers": 1,
        "context_length": 262144,
        "expert_feed_forward_length": model.ffn_width,
        "expert_shared_feed_forward_length": model.ffn_width,
        "full_attention_interval": ATTENTION_INTERVAL,
        "rope.freq_base": 1e7,
        "rope.dimension_count": HYBRID_HEAD_DIM // 4,
        "rope.dimension_sections": [11, 11, 10, 0],
        "ssm.conv_kernel": CONVOLUTION,
        "ssm.state_size": STATE_SIZE,
        "ssm.group_count": KEY_HEADS,
        "ssm.time_step_rank": VALUE_HEADS,
        "ssm.inner_size": VALUE_HEADS * STATE_SIZE,
    }
    label = f", with a head built to be right {model.right_share:.0%} of the time"
    return general_metadata("qwen35moe", label, settings(model, HYBRID_HEAD_DIM, HYBRID_HEADS) | own) | tokenizer(model)


def tokenizer(model: ModelShape) -> dict[str, MetadataValue]:
    words = [f"▁w{token}" for token in range(len(BYTE_VOCABULARY), model.vocabulary)]
    entries: dict[str, MetadataValue] = {
        "model": "llama",
        "tokens": BYTE_VOCABULARY + words,
        "token_type": BYTE_VOCABULARY_TYPES + [1] * len(words),
        "unknown_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    return prefixed("tokenizer.ggml", entries)


def encode_string(value: str) -> bytes:
    encoded = value.encode()
    return struct.pack("<Q", len(encoded)) + encoded


def encode_scalar(kind: int, value: float | str) -> bytes:
    return encode_string(value) if isinstance(value, str) else struct.pack(PACKING[kind], value)


def encode_value(value: MetadataValue) -> bytes:
    if isinstance(value, list):
        kind = STRING if isinstance(value[0], str) else I32
        return struct.pack("<IIQ", ARRAY, kind, len(value)) + b"".join(encode_scalar(kind, item) for item in value)
    kind = {int: U32, float: FLOAT, str: STRING}[type(value)]
    return struct.pack("<I", kind) + encode_scalar(kind, value)


def header(model: ModelShape, offsets: dict[TensorSpec, int]) -> bytes:
    metadata = qwen3_metadata(model) if model.right_share is None else hybrid_metadata(model)
    entries = [encode_string(key) + encode_value(value) for key, value in metadata.items()]
    whole = b"GGUF" + struct.pack("<IQQ", 3, len(offsets), len(entries)) + b"".join(entries)
    for tensor, offset in offsets.items():
        shape = struct.pack(f"<I{len(tensor.shape)}Q", len(tensor.shape), *tensor.shape)
        whole += encode_string(tensor.name + tensor.suffix) + shape + struct.pack("<IQ", tensor.format.gguf_id, offset)
    return whole + bytes(-len(whole) % ALIGNMENT)


def skewed_router(tensor: TensorSpec, seed: int) -> bytes:
    random, (width, experts) = np.random.default_rng(seed), tensor.shape
    sizes = tensor.spread * np.exp(random.permutation(np.linspace(-tensor.skew, tensor.skew, experts)))
    return (sizes[:, None] * random.standard_normal((experts, width))).astype(np.float32).tobytes()


def write_tensor(path: Path, tensor: TensorSpec, offset: int) -> None:
    with path.open("r+b") as file:
        file.seek(offset)
        if len(tensor.shape) == 1:
            file.write(np.full(tensor.shape, tensor.fill, np.float32).tobytes())
            return
        if tensor.build:
            file.write(tensor.build().tobytes())
            return
        if tensor.skew:
            file.write(skewed_router(tensor, offset))
            return
        blocks, step = pool(tensor.format, tensor.spread), tensor.format.block_bytes
        random, left = np.random.default_rng(offset), tensor.size
        while left:
            start = step * int(random.integers(len(blocks) // step // 2))
            left -= file.write(blocks[start : start + left])


def write(model: ModelShape, path: Path) -> None:
    offsets, end = {}, 0
    for tensor in tensors(model):
        offsets[tensor] = end
        end += tensor.size + -tensor.size % ALIGNMENT
        pool(tensor.format, tensor.spread)
    start = path.write_bytes(header(model, offsets))
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda tensor: write_tensor(path, tensor, start + offsets[tensor]), offsets))


def with_layers(model: ModelShape, layers: int) -> ModelShape:
    """A head's draft costs mostly the output matrix, so that must keep its share of the model."""
    vocabulary = model.vocabulary if model.right_share is None else model.vocabulary * layers // model.layers
    return replace(model, layers=layers, vocabulary=vocabulary)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("out", type=Path, help="a file, or a folder for MODEL.gguf")
    parser.add_argument("--layers", type=int, help="fewer layers make a smaller file")
    arguments = parser.parse_args()
    model = MODELS[arguments.model]
    path = arguments.out / f"{arguments.model}.gguf" if arguments.out.is_dir() else arguments.out
    if model.right_share is not None and arguments.model not in path.name:
        parser.error(f"the file's name must say how the head is built: put {arguments.model} in it, or give a folder")
    write(with_layers(model, arguments.layers or model.layers), path)


if __name__ == "__main__":
    main()
