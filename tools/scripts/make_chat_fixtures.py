#!/usr/bin/env python3
"""Records the prompts that DeepSeek's and Mistral's own encoders write, for the tests of the built-in templates.

Needs deepseek-recipe and mistral-common.
"""

import argparse
import base64
import json
import runpy
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import deepseek_recipe
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.base import SpecialTokenPolicy
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

Json = dict[str, Any]

OUTPUT = Path(__file__).resolve().parents[2] / "tests/fixtures/text/built-in.json"
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "In <Zürich>", "parameters": PARAMETERS}}
    for name in ["weather", "time"]
]
ARGUMENTS = {"city": 'Zü"rich\n', "code": "42", "days": [1, 2.5], "near": {"lake": True}, "hour": None}
MISTRAL_CONTROLS = (
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS] [TOOL_CALLS] "
    "<pad> [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT] [ARGS] [CALL_ID] [THINK] [/THINK] "
    "[MODEL_SETTINGS] [/MODEL_SETTINGS]"
)


def call(number: int, name: str, arguments: Json) -> Json:
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"id": f"call{number:05}", "type": "function", "function": function}


def conversations(*, thinks: bool) -> list[tuple[list[Json], list[Json]]]:
    """Each with its tools."""

    def said(text: str, **others: Any) -> Json:
        return {"role": "assistant", "content": text, **({"reasoning_content": "Hm."} if thinks else {}), **others}

    system = {"role": "system", "content": "Be brief."}
    first, second = ({"role": "user", "content": text} for text in ["Is it warm?", " And at night?\n"])
    results = [{"role": "tool", "tool_call_id": f"call{number:05}", "content": "Sunny"} for number in range(3)]
    both = said("Let me see.", tool_calls=[call(0, "weather", ARGUMENTS), call(1, "time", {})])
    rounds = [first, both, *results[:2], said("", tool_calls=[call(2, "time", {})]), results[2]]
    return [
        ([first], []),
        ([system, first, said("Yes. "), second], []),
        ([first], TOOLS),
        ([system, *rounds], TOOLS),
        ([system, *rounds, said("Yes."), second], TOOLS),
    ]


def without_instructions(prompt: str, tools: list[Json]) -> list[str]:
    """The stretches of a DeepSeek prompt around its words on tools, for which the templates have their own."""
    if not tools:
        return [prompt]
    schemas = "".join(json.dumps(tool["function"], ensure_ascii=False) + "\n" for tool in tools)
    if "<functions>" in prompt:
        schemas = f"<functions>\n{schemas}</functions>\n"
    assert schemas in prompt
    return [prompt[: prompt.index("## Tools\n") + len("## Tools\n")], schemas, prompt[prompt.index("<｜User｜>") :]]


def deepseek_v32(encoder: Path) -> Callable[[list[Json], list[Json], bool], list[str]]:
    encode = runpy.run_path(str(encoder))["encode_messages"]

    def write(messages: list[Json], tools: list[Json], thinks: bool) -> list[str]:
        has_system = messages[0]["role"] == "system"
        system = {"role": "system", "content": messages[0]["content"] if has_system else "", "tools": tools}
        return without_instructions(encode([system, *messages[has_system:]], "thinking" if thinks else "chat"), tools)

    return write


def deepseek_v4(messages: list[Json], tools: list[Json], thinks: bool) -> list[str]:
    # The lowest effort adds no words.
    mode = (
        {"thinking": {"type": "enabled"}, "reasoning_effort": "low"} if thinks else {"thinking": {"type": "disabled"}}
    )
    body = {"model": "DeepSeek-V4-Pro", "messages": messages, **({"tools": tools} if tools else {}), **mode}
    request = deepseek_recipe.ChatCompletionRequest(body).convert(deepseek_recipe.ConversionOptions())
    prompt = deepseek_recipe.DeepseekV4Encoding().render_conversation(request.conversation).prompt
    return without_instructions(prompt, tools)


def tekken_settings(version: int) -> Json:
    controls = MISTRAL_CONTROLS.split()
    sizes = {"default_vocab_size": len(controls) + 256, "default_num_special_tokens": len(controls)}
    efforts = {"type": "enum", "accepts_none": True, "default": "none", "values": ["none", "high"]}
    settings = {"model_settings_builder": {"reasoning_effort": efforts}} if version >= 15 else {}
    return {"config": {"pattern": r"[\s\S]", "version": f"v{version}", **sizes}, **settings}


def mistral(version: int) -> Callable[[list[Json], list[Json], bool], list[str]]:
    vocab = [{"rank": byte, "token_bytes": base64.b64encode(bytes([byte])).decode()} for byte in range(256)]
    controls = [{"rank": rank, "token_str": token} for rank, token in enumerate(MISTRAL_CONTROLS.split())]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "tekken.json"
        tokens = {
            "vocab": [token | {"token_str": None} for token in vocab],
            "special_tokens": [token | {"is_control": True} for token in controls],
        }
        path.write_text(json.dumps(tekken_settings(version) | tokens))
        tokenizer = MistralTokenizer.from_file(path)

    def write(messages: list[Json], tools: list[Json], thinks: bool) -> list[str]:
        effort = {"reasoning_effort": "high"} if thinks and version >= 15 else {}
        request = ChatCompletionRequest.from_openai(messages, tools or None, **effort)
        return [tokenizer.decode(tokenizer.encode_chat_completion(request).tokens, SpecialTokenPolicy.KEEP)]

    return write


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("encoder", type=Path, help="encoding/encoding_dsv32.py of DeepSeek V3.2's repository")
    models: list[tuple[Json, Any, list[bool]]] = [
        ({"config.json": {"model_type": "deepseek_v32"}}, deepseek_v32(parser.parse_args().encoder), [False, True]),
        ({"config.json": {"model_type": "deepseek_v4"}}, deepseek_v4, [False, True]),
    ]
    for version in [7, 11, 13, 15]:
        files = {"config.json": {"model_type": "mistral"}, "tekken.json": tekken_settings(version)}
        models.append((files, mistral(version), [False, True] if version >= 13 else [False]))
    recording = []
    for files, write, modes in models:
        cases = [
            {"messages": messages, "has_tools": bool(tools), "thinks": thinks, "text": write(messages, tools, thinks)}
            for thinks in modes
            for messages, tools in conversations(thinks=thinks)
        ]
        recording.append({"files": files, "cases": cases})
    text = json.dumps({"tools": TOOLS, "models": recording}, ensure_ascii=False, separators=(",", ":"))
    OUTPUT.write_text(text + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
