#!/usr/bin/env python3
"""Writes tests/fixtures/vision: small random vision-language models, with transformers' pixels, prompts and logits.

Needs what make_fixtures.py needs, and Pillow.
"""

import argparse
import importlib
import runpy
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import transformers
from fixtures.families import all_models
from fixtures.fixture import Fixture
from fixtures.pictures import picture
from fixtures.random_models import model_class, random_model
from fixtures.settings import FULL, SLIDING
from fixtures.twins import convert
from fixtures.writing import FIXTURES, publish
from PIL import Image, ImageOps
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

FOLDER = FIXTURES / "vision"
PICTURES = {"wide.png": (83, 30), "tall.png": (37, 49)}
TEXTS = ["See ", " and then ", "Which is red?"]
NARROW_SIZES = [(3, 200), (500, 3)]
SIZES = [(1, 1), (9, 200), (64, 64), (18, 22), (26, 10), (640, 480), (1080, 2340), (1920, 1080)]
TILES = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
SPECIAL = ["<pad>", "<start>", "<end>", "<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|image>", "<|image|>"]
SPECIAL += ["<image|>", "<fake_token_around_image>", "<image>", "<global-img>", *TILES]
VOCABULARY = len(SPECIAL) + 256
# It takes only lists of parts, as the template that SmolVLM was published with does.
TEMPLATE = (
    "{% for message in messages %}<start>{{ message.role }}:{% for part in message.content %}"
    "{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}{% endfor %}<end>{% endfor %}"
    "{% if add_generation_prompt %}<start>assistant:{% endif %}"
)
NORMALIZED = {"image_mean": [0.5, 0.4, 0.3], "image_std": [0.5, 0.3, 0.4]}
TOWER = {"hidden_size": 24, "intermediate_size": 20, "patch_size": 2}


@dataclass
class VisionFamily:
    """How a family preprocesses images and marks them in a prompt."""

    processor: Callable[[], Any]
    placeholder: str
    # The token that transformers repeats for an image's rows.
    token: str
    # What stands for each image in the prompt, given the tokenizer, the processor and its output.
    image_texts: Callable[[Any, Any, Any], list[str]]


def smolvlm_image_texts(tokenizer: Any, processor: Any, inputs: Any) -> list[str]:
    whole = transformers.Idefics3Processor(processor, tokenizer, image_seq_len=16)
    return [whole.replace_image_token(inputs, index) for index in range(len(inputs["rows"][0]))]


QWEN = VisionFamily(
    lambda: transformers.Qwen2VLImageProcessorPil(
        patch_size=2, size={"shortest_edge": 64, "longest_edge": 640}, **NORMALIZED
    ),
    "<|vision_start|><|image_pad|><|vision_end|>",
    "<|image_pad|>",
    lambda _, __, inputs: [
        f"<|vision_start|>{'<|image_pad|>' * int(grid.prod() // 4)}<|vision_end|>" for grid in inputs["image_grid_thw"]
    ],
)
GEMMA = VisionFamily(
    lambda: transformers.Gemma4ImageProcessorPil(patch_size=2, max_soft_tokens=70),
    "<|image|>",
    "<|image|>",
    lambda _, __, inputs: [
        f"<|image>{'<|image|>' * int(count)}<image|>" for count in inputs["num_soft_tokens_per_image"]
    ],
)
SMOLVLM = VisionFamily(
    lambda: transformers.Idefics3ImageProcessorPil(
        size={"longest_edge": 30}, max_image_size={"longest_edge": 16}, return_row_col_info=True, **NORMALIZED
    ),
    "<image>",
    "<image>",
    smolvlm_image_texts,
)


def with_vision_tower(
    text: Fixture, family: VisionFamily, tower: dict[str, Any], **changes: Any
) -> tuple[Fixture, VisionFamily]:
    config = text.config | {"vocab_size": VOCABULARY, "max_position_embeddings": 1024} | changes
    outer_config = {"vision_config": TOWER | tower, "image_token_id": SPECIAL.index(family.token)}
    outer_config["tie_word_embeddings"] = config.get("tie_word_embeddings", family is GEMMA)
    return replace(text, config=config, outer_config=outer_config, twins={"-F32": []}), family


def fixtures() -> dict[str, tuple[Fixture, VisionFamily]]:
    text = all_models()
    qwen = {"depth": 2, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 25}
    gemma = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 12}
    gemma["position_embedding_size"] = 840
    siglip = {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16}
    large = {"num_hidden_layers": 3, "layer_types": [SLIDING, SLIDING, FULL], "sliding_window": 40}
    large |= {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"}
    return {
        "qwen3_vl": with_vision_tower(text["qwen3_vl"], QWEN, qwen | {"depth": 3, "deepstack_visual_indexes": [1, 2]}),
        "qwen3_5_moe": with_vision_tower(text["qwen3_5_moe"], QWEN, qwen),
        "qwen4_exp": with_vision_tower(text["qwen4_exp"], QWEN, qwen | {"out_hidden_size": 24}),
        "gemma4-small": with_vision_tower(
            text["gemma4"], GEMMA, gemma | {"use_clipped_linears": True}, vocab_size_per_layer_input=VOCABULARY
        ),
        "gemma4-large": with_vision_tower(text["gemma4"], GEMMA, gemma | {"standardize": True}, **large),
        "smolvlm": with_vision_tower(
            Fixture("idefics3", {"model_type": "llama"}, converted_as="LlamaForCausalLM"), SMOLVLM, siglip
        ),
    }


def byte_tokenizer(family: VisionFamily) -> Any:
    vocabulary = {token: index for index, token in enumerate(SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet()))}
    core = Tokenizer(models.BPE(vocabulary, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(SPECIAL)
    template = TEMPLATE.replace("IMAGE", family.placeholder)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", chat_template=template)


def save_model(folder: Path, fixture: Fixture) -> Any:
    model = random_model(fixture)
    for name, value in [*model.named_parameters(), *model.named_buffers()]:
        if name.endswith(("_min", "_max")):
            value.uniform_(1.0, 2.0).mul_(-1 if name.endswith("_min") else 1)
        elif name.endswith(("std_bias", "std_scale")):
            value.normal_(1.0, 0.5)
        elif "vision_tower" in name and "q_norm" in name:
            value.mul_(0.5)
    model.save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    return model_class(fixture).from_pretrained(folder, attn_implementation="eager", experts_implementation="eager")


def run_processor(family: VisionFamily, images: list[Image.Image]) -> tuple[Any, list[str], list[torch.Tensor]]:
    """Its output, each image's text, and the pixels of each part after resizing."""
    processor, parts = family.processor(), []
    rescale = processor.rescale

    def record(image: np.ndarray, *arguments: Any, **options: Any) -> Any:
        parts.append(torch.from_numpy(image.transpose(1, 2, 0).copy()))
        return rescale(image, *arguments, **options)

    with patch.object(processor, "rescale", record):
        inputs = processor([images] if family is SMOLVLM else images, return_tensors="pt")
    return inputs, family.image_texts(byte_tokenizer(family), processor, inputs), parts


def prompt(family: VisionFamily, image_texts: list[str], texts: list[str]) -> list[int]:
    content = [part for text in texts for part in [{"type": "image"}, {"type": "text", "text": text}]][1:]
    tokenizer = byte_tokenizer(family)
    text = tokenizer.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True, tokenize=False
    )
    first, *others = text.split(family.placeholder)
    return list(
        tokenizer.encode(first + "".join(image + after for image, after in zip(image_texts, others, strict=True)))
    )


def reference(model: Any, family: VisionFamily) -> dict[str, torch.Tensor]:
    inputs, image_texts, parts = run_processor(family, [Image.open(FOLDER / name) for name in PICTURES])
    tokens = torch.tensor([prompt(family, image_texts, TEXTS)])
    is_image = (tokens == SPECIAL.index(family.token)).int()
    given = {key: inputs[key] for key in inputs if key.startswith(("pixel_", "image_"))}
    logits = model(tokens, **given, **({} if family is SMOLVLM else {"mm_token_type_ids": is_image})).logits[0]
    lengths = []
    # With so low a limit on pixels, Qwen's processor would pass it for a narrow image.
    for size in SIZES + ([] if family is QWEN else NARROW_SIZES):
        _, image_texts, _ = run_processor(family, [Image.new("RGB", size)])
        lengths.append([*size, len(prompt(family, image_texts, ["", ""]))])
    stored = {
        "tokens": tokens[0].int(),
        "is_image": is_image[0],
        "logits": logits,
        "lengths": torch.tensor(lengths).int(),
    }
    return stored | {f"part{index}": part for index, part in enumerate(parts)}


def convert_tower(llama_cpp: Path, folder: Path) -> None:
    script, twin = str(llama_cpp / "convert_hf_to_gguf.py"), folder.with_name(f"mmproj-{folder.name}-F32.gguf")
    base, gguf = importlib.import_module("conversion.base"), importlib.import_module("gguf")
    with (
        patch.object(base.MmprojModel, "tensor_force_quant", lambda *_: gguf.GGMLQuantizationType.F32),
        patch.object(sys, "argv", [script, str(folder), "--mmproj", "--outtype", "f32", "--outfile", str(twin)]),
    ):
        runpy.run_path(script, run_name="__main__")


@torch.no_grad()
def write(name: str, fixture: Fixture, family: VisionFamily, llama_cpp: Path) -> None:
    torch.manual_seed(sum(name.encode()))
    folder = FOLDER / name
    model = save_model(folder, fixture)
    byte_tokenizer(family).save_pretrained(folder)
    family.processor().save_pretrained(folder)
    save_file(reference(model, family), FOLDER / f"{name}.logits.safetensors")
    if fixture.published:
        publish(folder / "config.json", fixture.published)
    convert(llama_cpp, folder, fixture, "-F32")
    convert_tower(llama_cpp, folder)


def write_formats() -> None:
    """The same picture as programs save it, and for each file the RGB that transformers makes of it."""
    folder, image = FOLDER / "formats", picture((24, 16), 3)
    folder.mkdir()
    exif, clear = Image.Exif(), image.copy()
    exif[0x0112] = 6
    clear.putalpha(Image.linear_gradient("L").resize(image.size))
    sideways, grey = image.transpose(Image.Transpose.ROTATE_90), image.convert("L")
    exact = {"quality": 95, "subsampling": 0}
    files: dict[str, tuple[Image.Image, dict[str, Any]]] = {
        "rotated.jpg": (sideways, exact | {"exif": exif}),
        "progressive.jpg": (image, exact | {"progressive": True}),
        "cmyk.jpg": (image.convert("CMYK"), exact),
        "grey.jpg": (grey, {}),
        "rotated.png": (sideways, {"exif": exif}),
        "clear.png": (clear, {}),
        "palette.png": (image.quantize(16), {"transparency": 0}),
        "grey16.png": (Image.fromarray(np.asarray(grey).astype(np.uint16) * 257), {}),
        "clear.webp": (clear, {"lossless": True}),
        "rotated.webp": (sideways, {"lossless": True, "exif": exif}),
        "lossy.webp": (image, {}),
        "moving.gif": (image, {"save_all": True, "append_images": [picture(image.size, 4)]}),
    }
    expected = {}
    for name, (content, options) in files.items():
        content.save(folder / name, **options)
        # Pillow clips 16 bits to 8 instead of scaling them.
        opened = grey if "16" in name else ImageOps.exif_transpose(Image.open(folder / name))
        expected[name] = torch.from_numpy(transformers.image_transforms.convert_to_rgb(opened, return_numpy=True))
    save_file(expected, folder / "expected.safetensors")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path, help="the folder that holds convert_hf_to_gguf.py")
    llama_cpp = parser.parse_args().llama_cpp
    sys.path[:0] = [str(llama_cpp), str(llama_cpp / "gguf-py")]
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir()
    for seed, (name, size) in enumerate(PICTURES.items()):
        picture(size, seed).save(FOLDER / name)
    write_formats()
    for name, (fixture, family) in fixtures().items():
        write(name, fixture, family, llama_cpp)


if __name__ == "__main__":
    main()
