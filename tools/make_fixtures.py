#!/usr/bin/env python3
"""Write tests/fixtures: small random models, their logits from transformers, and their GGUF twins.

Needs torch, transformers 5, sentencepiece and a llama.cpp source tree, whose converter writes the GGUF files.
"""

import argparse
import importlib
import json
import runpy
import shutil
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedModel, PreTrainedTokenizerFast

FIXTURES = Path(__file__).resolve().parent.parent / "tests" / "fixtures"
TOKENS = 80  # More than one page of the KV cache.
CHAT_VOCABULARY = 300
END_OF_TEXT, TURN_START, TURN_END = "<|endoftext|>", "<|im_start|>", "<|im_end|>"
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CORPUS = (
    "The user asks the assistant why the sky is blue. The assistant says that the air scatters the light, "
    "and that the system of the sun and the sea is the reason that the evening is red."
)
SYSTEM, QUESTION = "Answer in one line.", "Why is the sky blue?"

BASE: dict[str, Any] = {
    "vocab_size": 101,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-3,  # Large enough to show in the logits.
    "bos_token_id": None,
    "eos_token_id": None,
}
AWKWARD = {"hidden_size": 42, "intermediate_size": 53, "num_attention_heads": 3, "num_key_value_heads": 1}
GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.6, "logits_scaling": 4.0}
TIED = {"tie_word_embeddings": True}
QWEN_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 20, "head_dim": 16}


@dataclass
class Fixture:
    model_type: str
    config: dict[str, Any]
    # For each GGUF twin, the end of its name and the converter's flags.
    twins: dict[str, list[str]] = field(default_factory=lambda: {"": []})
    saving: dict[str, Any] = field(default_factory=dict)
    dtype: torch.dtype = torch.float32
    old_spelling: bool = False
    chats: bool = False


def rope(kind: str, **settings: float) -> dict[str, Any]:
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


# The converter drops sliding windows, so models with one have no twin.
MODELS = {
    "llama": Fixture(
        "llama",
        {"vocab_size": CHAT_VOCABULARY, "hidden_size": 64, "intermediate_size": 64}
        | rope("llama3", factor=4.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64),
        twins={"": [], "-q8_0": ["--outtype", "q8_0"]},
        chats=True,
    ),
    "llama-linear": Fixture(
        "llama",
        AWKWARD | TIED | {"head_dim": 10, "attention_bias": True} | rope("linear", factor=2.5),
        twins={"": ["--fuse-qkv"]},
        old_spelling=True,
    ),
    "llama-bf16": Fixture("llama", {}, twins={"": ["--outtype", "bf16"]}, dtype=torch.bfloat16),
    "mistral": Fixture("mistral", {"sliding_window": 11}, twins={}),
    "mixtral": Fixture(
        "mixtral",
        {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 24},
        twins={"": ["--split-max-tensors", "12"]},
        saving={"max_shard_size": "50KB"},
    ),
    "granite": Fixture("granite", GRANITE | TIED),
    "granitemoe": Fixture(
        "granitemoe",
        AWKWARD | GRANITE | TIED | {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 19},
    ),
    "qwen2-window": Fixture(
        "qwen2", {"use_sliding_window": True, "sliding_window": 70, "max_window_layers": 1}, twins={}, old_spelling=True
    ),
    "qwen2-yarn": Fixture(
        "qwen2",
        {"num_attention_heads": 2} | TIED | rope("yarn", factor=4.0, original_max_position_embeddings=64),
        old_spelling=True,
    ),
    "qwen3": Fixture(
        "qwen3",
        {"head_dim": 24}
        | rope(
            "yarn",
            factor=2.0,
            original_max_position_embeddings=128,
            attention_factor=1.2,
            beta_fast=8.0,
            beta_slow=2.0,
            truncate=False,
        ),
    ),
    "qwen3-f16": Fixture(
        "qwen3",
        {"head_dim": 16, "use_sliding_window": True, "sliding_window": 9}
        | {"layer_types": ["sliding_attention", "full_attention"]},
        twins={},
        dtype=torch.float16,
    ),
    "qwen3_moe": Fixture("qwen3_moe", QWEN_EXPERTS | {"norm_topk_prob": True}, twins={"": ["--fuse-gate-up-exps"]}),
    "qwen3_moe-mixed": Fixture(
        "qwen3_moe",
        QWEN_EXPERTS | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
        twins={},
        saving={"save_original_format": False},
    ),
}


def random_model(fixture: Fixture) -> PreTrainedModel:
    """Every weight is far from its usual start, so that skipping or misplacing any of them shows."""
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(fixture.model_type, **BASE | fixture.config))
    for name, weight in model.named_parameters():
        if weight.ndim == 1:
            weight.normal_(1.0 if "norm" in name else 0.0, 0.3)
        else:
            weight.normal_(0.0, 0.4 if "embed" in name else 1.2 / weight.shape[-1] ** 0.5)
    return model.to(fixture.dtype)


def respell(path: Path) -> None:
    """Rewrites a config.json as transformers 4 would have saved it."""
    config = json.loads(path.read_text())
    scaling = config.pop("rope_parameters")
    config["rope_theta"] = scaling.pop("rope_theta")
    kind = scaling.pop("rope_type")
    config["rope_scaling"] = None if kind == "default" else {"type": kind, **scaling}
    config["torch_dtype"] = config.pop("dtype")
    config.pop("layer_types", None)
    path.write_text(json.dumps(config, indent=2) + "\n")


def save_chat(model: PreTrainedModel, folder: Path) -> None:
    """Gives a model a tokenizer and a template, and saves what transformers answers with them."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=CHAT_VOCABULARY,
        special_tokens=[END_OF_TEXT, TURN_START, TURN_END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator([CORPUS], trainer)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token=TURN_END, chat_template=TEMPLATE)
    tokenizer.save_pretrained(folder)
    GenerationConfig(eos_token_id=tokenizer.convert_tokens_to_ids([TURN_END, END_OF_TEXT])).save_pretrained(folder)

    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    answer = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=24)[0, len(prompt) :].tolist()
    chat = {
        "system": SYSTEM,
        "question": QUESTION,
        "question_token_ids": tokenizer.encode(QUESTION),
        "prompt_token_ids": prompt,
        "token_ids": answer,
        "text": tokenizer.decode(answer, skip_special_tokens=True),
    }
    folder.with_suffix(".chat.json").write_text(json.dumps(chat) + "\n")


def convert(llama_cpp: Path, folder: Path, fixture: Fixture, ending: str) -> None:
    """Runs the converter in this process, since it knows only published tokenizers and insists on one."""
    converter = importlib.import_module("conversion")
    family = converter.get_model_class(AutoConfig.from_pretrained(folder).architectures[0])
    script = str(llama_cpp / "convert_hf_to_gguf.py")
    flags = ["--outfile", f"{folder}{ending}.gguf", "--outtype", "f32", *fixture.twins[ending]]
    # It fuses gate and up only for newer families, unless told that this one may have the tensor too.
    gguf = importlib.import_module("gguf")
    tensors = [*gguf.MODEL_TENSORS[family.model_arch], gguf.MODEL_TENSOR.FFN_GATE_UP_EXP]
    with (
        patch.dict(gguf.MODEL_TENSORS, {family.model_arch: tensors}),
        patch.object(family, "get_vocab_base_pre", lambda *_: "gpt-2"),
        patch.object(family, "set_vocab", family._set_vocab_gpt2 if fixture.chats else family._set_vocab_none),
        patch.object(sys, "argv", [script, str(folder), *flags]),
    ):
        runpy.run_path(script, run_name="__main__")


@torch.no_grad()
def write(name: str, fixture: Fixture, llama_cpp: Path) -> None:
    torch.manual_seed(sum(name.encode()))
    folder = FIXTURES / name
    random_model(fixture).save_pretrained(folder, **fixture.saving)
    (folder / "generation_config.json").unlink()
    if fixture.old_spelling:
        respell(folder / "config.json")

    # Loaded again, so that the reference is what transformers makes of these very files.
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    tokens = torch.randint(model.config.vocab_size, (TOKENS,))
    reference = {"tokens": tokens.int(), "logits": model(tokens[None]).logits[0]}
    save_file(reference, FIXTURES / f"{name}.logits.safetensors")
    if fixture.chats:
        save_chat(model, folder)
    for ending in fixture.twins:
        convert(llama_cpp, folder, fixture, ending)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path, help="the folder that holds convert_hf_to_gguf.py")
    llama_cpp = parser.parse_args().llama_cpp
    sys.path[:0] = [str(llama_cpp), str(llama_cpp / "gguf-py")]
    for name, fixture in MODELS.items():
        shutil.rmtree(FIXTURES / name, ignore_errors=True)
        write(name, fixture, llama_cpp)


if __name__ == "__main__":
    main()
