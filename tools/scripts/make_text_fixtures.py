#!/usr/bin/env python3
"""Records what transformers and SentencePiece make of texts, conversations and logits, for the text tests.

    make_text_fixtures.py                     rewrites tests/fixtures/text
    make_text_fixtures.py --wide OUT.json ... records the larger comparison that docs/benchmarks.md describes

Needs transformers, torch, sentencepiece, tiktoken, mistral-common and gguf.
"""

import argparse
import base64
import io
import json
import struct
from pathlib import Path
from typing import Any

import gguf
import sentencepiece
import tiktoken
import torch
import transformers
from mistral_common.tokens.tokenizers.tekken import Tekkenizer
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.tokenization_utils_base import generate_merges
from transformers.utils.chat_template_utils import render_jinja_template

Json = dict[str, Any]

FIXTURES = Path(__file__).resolve().parents[2] / "tests/fixtures/text"
TEXTS = [
    "",
    " ",
    "Why is the sky blue?",
    " the  light   scatters\n\n\tand it's BLUE, isn't it? ",
    "in 2024 there were 1234567 stars,  3 moons",
    "naïve café, 空は青い 🦙👩‍🔬",
    "def light(x):\r\n        return x  # sky\r\n",
    "<think>the sky</think> is blue",
]
CORPUS = [
    *TEXTS[2:5],
    "The sky is blue because the air scatters short waves of light more than long ones.",
    "In the evening the light goes through more air, so the sky turns red and the stars come out.",
]
CONVERSATION = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": " Why is the sky blue? 🦙"},
    {"role": "assistant", "content": "The air scatters light."},
    {"role": "user", "content": "And at night?\n"},
]
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "description": "Today's <weather> in a city, such as Zürich",
            "parameters": {
                "type": "object",
                "properties": {"city": {"type": "string", "description": "Its name"}},
                "required": ["city"],
            },
        },
    }
]
LLAMA3_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
KIMI_UPPER, KIMI_LOWER = (rf"[{cases}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for cases in [r"\p{Lu}\p{Lt}", r"\p{Ll}"])
KIMI_WORD = r"[^\r\n\p{{L}}\p{{N}}]?{}(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
KIMI_SPLIT = [
    r"[\p{Han}]+",
    KIMI_WORD.format(f"{KIMI_UPPER}*{KIMI_LOWER}+"),
    KIMI_WORD.format(f"{KIMI_UPPER}+{KIMI_LOWER}*"),
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
]
CASED_UPPER, CASED_LOWER = (rf"[{cases}\p{{Lm}}\p{{Lo}}\p{{M}}]" for cases in [r"\p{Lu}\p{Lt}", r"\p{Ll}"])
CASED_WORDS = [f"{CASED_UPPER}*{CASED_LOWER}+", f"{CASED_UPPER}+{CASED_LOWER}*"]
CASED_REST = r" ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
O200K_SPLIT = "|".join([*map(KIMI_WORD.format, CASED_WORDS), r"\p{N}{1,3}", CASED_REST])
TEKKEN_SPLIT = "|".join([*(r"[^\r\n\p{L}\p{N}]?" + word for word in CASED_WORDS), r"\p{N}", CASED_REST])
THOUSANDS_SPLIT = TEKKEN_SPLIT.replace(r"|\p{N}|", r"|\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}|")
DEEPSEEK_SPLITS = [
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    (
        r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
        r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    ),
]
LINES_TEXT = "a;\r\n\r\n  b.\n\n \r c\r\r\n1234567"
# Patterns disagree on these, and no merge leads to the token of the last word.
SPLIT_TEXT = "camelCase HTTPServer WE'LL a;\n/b cafe\u0301 12345 unmerged"
GEMMA_ROLES = ["pad", "eos", "bos", "unk"]
GEMMA_WORDS = ["\n", "\n\n", "▁▁", "▁▁▁", "<table>", "</table>"]
GEMMA_TEXT = "<table>\n\n\n   the sky</table>  is> </blue>"
HEADER_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|role|>{{ m.role }}\n{{ m.content | trim }}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}<|role|>assistant\n{% endif %}"
)
INST_TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'assistant' %} {{ m.content }}{{ eos_token }}"
    "{% else %}{{ bos_token }}[INST] {{ m.content }} [/INST]{% endif %}{% endfor %}"
)
TEMPLATES = {
    "blocks": "{% for m in messages %}\n    {% if m.role != 'system' %}\n  {{ m.content }}\n    {% endif %}\n{% endfor %}\n",
    "slices": "{% for m in messages[1:][::-1] %}{{ m.content[:5] }}{{ m.content[-2:] }}|{% endfor %}",
    "methods": "{% for m in messages %}{{ m.content.strip().split(' ')[-1].upper() }}{{ m.get('name', '-') }}"
    "{{ m.role.startswith(('a', 's')) }}{% endfor %}",
    "loop controls": "{% for m in messages %}{% if loop.first %}{% continue %}{% endif %}{{ m.role }}"
    "{% if m.role == 'assistant' %}{% break %}{% endif %}{% endfor %}",
    "generation": "a\n  {% generation %}\n{{ messages[2].content }} {%- endgeneration -%} b",
    "tojson": "{{ tools | tojson }}{{ tools | tojson(indent=2, sort_keys=true) }}{{ [[], {}] | tojson(indent=1) }}"
    "{{ messages | tojson(ensure_ascii=true, separators=(',', ':')) }}{{ [1.0, 1e-7, 1e16, 0.5, none] | tojson }}",
    "printing": "{{ tools }} {{ documents }} {{ missing }} {{ add_generation_prompt }} {{ messages[3] }}",
    "tests": "{% for x in ['a', [], {}, none, 1, missing] %}{{ x is sequence }}{{ x is iterable }}{% endfor %}",
    "time": "{{ strftime_now('%d %b %Y') | length }} {{ strftime_now('%Y') | int > 2024 }}",
    "refusal": "{{ raise_exception('No system message, please') }}",
    "floats": "{% for x in [1e-7, 1e16, 2.0, 0.0001, -1.5e300] %}{{ x }} {{ x | string }} {{ x ~ [x] }} {% endfor %}"
    "{{ [1e-7, 2, none, true] | join(',') }} {{ 1e-7 | trim }}",
    "quoting": "{{ [\"it's\", 'a \"b\" \\\\ c\\n', \"'\" ~ '\"', '\\u00a0\\u200b\\x1f', 'e\\u0301🦙', (1,), (1, 2), {1: none}] }}",
    "white space": "[{{ '\\x1f a\\u00a0\\x1c' | trim }}{{ '\\x1f b '.lstrip() }}{{ 'xcyx'.rstrip('xy') }}{{ 'xdx' | trim('x') }}]",
    "lines": "{% set s = 'a\\r\\n\\nb\\u2028c\\n' %}{{ s | indent }}|{{ s | indent(2, true) }}|"
    "{{ s | indent(width='>', blank=true) }}{{ s.splitlines() }}{{ s.splitlines(true) }}{{ '' | indent(first=true) }}",
    "words": '{% set s = " it\'s a-b  cD_e\\x1f1st " %}{{ s.title() }}{{ s.split() }}{{ s.split(none, 2) }}{{ s.rsplit(none, 1) }}'
    "{{ s.split(' ', 2) }}{{ s.rsplit(' ', 2) }}{{ ''.split() }}{{ s.removeprefix(' i').removesuffix('x') }}{{ s | e }}"
    "{{ '%s %03d' | format('a', 2) }} {{ '%(a)s' | format(a=1) }} {{ '{}{b:>3}'.format(1, b='c') }}",
    "safe strings": "{{ '<a>' | safe + '<\"&\">' + \"'\" }} {{ '<a>' | safe ~ '<b>' }} {{ '<a>' + '<b>' }} {{ 1 + 2 }}",
    "generators": "{% set none_left = messages | selectattr('role', 'eq', 'tool') %}{{ 'true' if none_left }}"
    "{{ none_left is sequence }}{% set roles = messages | map(attribute='role') %}{{ roles | first }}"
    "{% for role in roles %} {{ role }}{{ loop.last }}{% endfor %}{{ roles | list }}",
    "methods as fields": "{{ {'items': {'a': 1} }.items.a is defined }}{{ {'items': 1}['items'] }}"
    "{{ {}['items'] is defined }}{{ namespace(items=2).items }}",
    "products": "{{ 2 * 3 + 1 }} {{ 7 // 2 * 2 }} {{ '-' * 3 }} {{ 2 * [0] }} {{ 2 ** 3 }} {{ range(*[1, 3]) | list }}",
    "generation scope": "{% set a = 1 %}{% generation %}{% set a = 2 %}{{ '{% generation %}' }}{% endgeneration %}{{ a }}",
    "json keys": "{{ {1: 2, none: 3, 1.5: (4,)} | tojson }}",
    "loop over none": "{% for document in documents %}{% endfor %}",
    "list of none": "{{ documents | list }}",
    "generator as json": "{{ messages | map(attribute='role') | tojson }}",
    "length of a generator": "{{ messages | select | length }}",
    "undefined as json": "{{ [missing] | tojson }}",
    "foreign filter": "{{ 'a b' | split }}",
}
SAMPLING = [
    {"temperature": 1.0},
    {"temperature": 0.6, "top_k": 5},
    {"temperature": 1.5, "top_p": 0.7},
    {"temperature": 0.9, "min_p": 0.2},
    {"temperature": 1.0, "top_p": 0.9, "min_p": 0.1},
    {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "min_p": 0.05, "repeat_penalty": 1.7},
]


def write_json(path: Path, value: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, ensure_ascii=False, separators=(",", ":")) + "\n", encoding="utf-8")


def write_gguf(name: str, keys: Json) -> None:
    writer = gguf.GGUFWriter(FIXTURES / name, "llama")
    for key, value in keys.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_folder(name: str, tokenizer: Tokenizer, config: Json) -> Any:
    write_json(FIXTURES / name / "tokenizer.json", json.loads(tokenizer.to_str()))
    write_json(FIXTURES / name / "tokenizer_config.json", config)
    return transformers.AutoTokenizer.from_pretrained(FIXTURES / name)


def tokenizer_case(path: Path | str, reference: Any, texts: list[str], chats: list[list[Json]]) -> Json:
    def text_case(text: str) -> Json:
        bare = reference.encode(text, add_special_tokens=False)
        decoded = reference.decode(bare, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return {"text": text, "ids": reference.encode(text), "bare": bare, "decoded": decoded}

    def chat_case(messages: list[Json]) -> Json:
        ids = reference.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        return {"messages": messages, "ids": ids}

    return {"path": str(path), "texts": list(map(text_case, texts)), "chats": list(map(chat_case, chats))}


def byte_level_cases() -> list[Json]:
    """A tokenizer like Llama 3's: it adds BOS, and so does its template."""
    tokenizer = Tokenizer(models.BPE(ignore_merges=True))
    split = pre_tokenizers.Split(Regex(LLAMA3_SPLIT), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=350, initial_alphabet=alphabet))
    tokenizer.add_special_tokens(["<|begin|>", "<|end_of_text|>", "<|role|>", "<|eot_id|>"])
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.post_processor = processors.TemplateProcessing("<|begin|> $A", special_tokens=[("<|begin|>", 350)])
    config = {"bos_token": "<|begin|>", "eos_token": "<|end_of_text|>", "chat_template": HEADER_TEMPLATE}
    reference = write_folder("byte-level", tokenizer, {"tokenizer_class": "PreTrainedTokenizerFast", **config})

    vocabulary = {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.tokens": [tokenizer.id_to_token(index) for index in range(356)],
        "tokenizer.ggml.token_type": [1] * 350 + [3] * 4 + [4] * 2,
        "tokenizer.ggml.merges": [" ".join(pair) for pair in json.loads(tokenizer.to_str())["model"]["merges"]],
        "tokenizer.ggml.bos_token_id": 350,
        "tokenizer.ggml.eos_token_id": 351,
        "tokenizer.chat_template": HEADER_TEMPLATE,
        "general.sampling.temp": 0.5,
        "general.sampling.top_p": 0.75,
    }
    write_gguf("byte-level.gguf", {**vocabulary, "tokenizer.ggml.pre": "llama-bpe"})
    unknown = {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.tokens": ["a"], "tokenizer.ggml.pre": "unheard-of"}
    write_gguf("unknown-pre.gguf", unknown)
    # offload marks text with this pair, and must keep one that was there before.
    reserved = "a\ufdd0\ufdefb \ufdd0\ufdd0\ufdef\ufdef <|eot\ufdd0\ufdef_id|>"
    texts = [*TEXTS, "one<|eot_id|> two", reserved]
    chats = [CONVERSATION, [{"role": "user", "content": reserved}]]
    return [tokenizer_case(path, reference, texts, chats) for path in ["byte-level", "byte-level.gguf"]]


def train_sentencepiece(**options: Any) -> Any:
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        model_type="bpe",
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
        **options,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def sentencepiece_cases() -> list[Json]:
    """A tokenizer like Llama 2's, as its old tokenizer.json, as a GGUF vocabulary with scores and as llama2.c's."""
    processor = train_sentencepiece(vocab_size=380)
    scores = {processor.id_to_piece(index): processor.get_score(index) for index in range(380)}
    vocabulary = {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": list(scores),
        "tokenizer.ggml.scores": list(scores.values()),
        "tokenizer.ggml.token_type": [2, 3, 3] + [6] * 256 + [1] * 121,
    }
    write_gguf("sentencepiece.gguf", vocabulary)
    pieces = [piece.replace("▁", " ").encode() for piece in ["<unk>", "\n<s>\n", "\n</s>\n", *list(scores)[3:]]]
    entries = [struct.pack("<fI", score, len(piece)) + piece for score, piece in zip(scores.values(), pieces)]
    (FIXTURES / "tokenizer.bin").write_bytes(struct.pack("<I", max(map(len, pieces))) + b"".join(entries))
    texts = [
        {"text": text, "ids": [1, *ids], "bare": ids, "decoded": processor.decode(ids)}
        for text, ids in zip(TEXTS, processor.encode(TEXTS))
    ]

    vocab = {piece: index for index, piece in enumerate(scores)}
    bpe = models.BPE(vocab, generate_merges(vocab, scores), unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    tokenizer = Tokenizer(bpe)
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.add_special_tokens([AddedToken(token, normalized=False) for token in ["<unk>", "<s>", "</s>"]])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    config = {"bos_token": "<s>", "eos_token": "</s>", "legacy": False, "chat_template": INST_TEMPLATE}
    reference = write_folder("sentencepiece", tokenizer, {"tokenizer_class": "LlamaTokenizer", **config})
    folder = tokenizer_case("sentencepiece", reference, [*TEXTS, "one</s>two"], [CONVERSATION])
    return [folder, *({"path": path, "texts": texts, "chats": []} for path in ["sentencepiece.gguf", "tokenizer.bin"])]


def gemma_folder(name: str, template: str, controls: list[str], words: list[str]) -> tuple[Any, Json, list[str]]:
    """A tokenizer like Gemma's, which puts no space before a text. `words` are matched whole but are not special.

    Returns transformers' tokenizer, the GGUF keys that both generations share, and the merges.
    """
    size = 380 + len(controls)
    processor = train_sentencepiece(
        vocab_size=size,
        add_dummy_prefix=False,
        user_defined_symbols=[*controls, *GEMMA_WORDS],
        **{f"{role}_id": index for index, role in enumerate(GEMMA_ROLES)},
        **{f"{role}_piece": f"<{role}>" for role in GEMMA_ROLES},
    )
    scores = {processor.id_to_piece(index): processor.get_score(index) for index in range(size)}
    vocab = {piece: index for index, piece in enumerate(scores)}
    merges = generate_merges(vocab, scores)
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    special = [*(f"<{role}>" for role in GEMMA_ROLES), *controls]
    tokenizer.add_special_tokens([AddedToken(token, normalized=False) for token in special])
    tokenizer.add_tokens([AddedToken(word, normalized=False) for word in words])
    tokenizer.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 2)])
    source = (FIXTURES / "templates" / template).read_text(encoding="utf-8")
    named = {f"{role}_token": f"<{role}>" for role in GEMMA_ROLES}
    reference = write_folder(name, tokenizer, {"tokenizer_class": "GemmaTokenizer", **named, "chat_template": source})

    def token_type(piece: str) -> int:
        return 3 if piece in special else 4 if piece in words else 6 if processor.is_byte(vocab[piece]) else 1

    keys = {
        "tokenizer.ggml.tokens": [piece.replace("▁", " ") if piece in words else piece for piece in vocab],
        "tokenizer.ggml.scores": list(scores.values()),
        "tokenizer.ggml.token_type": list(map(token_type, vocab)),
        "tokenizer.ggml.eos_token_id": 1,
        "tokenizer.ggml.bos_token_id": 2,
        "tokenizer.ggml.add_space_prefix": False,
        "tokenizer.chat_template": source,
    }
    return reference, keys, [" ".join(pair) for pair in merges]


def gemma3_cases() -> list[Json]:
    """Its GGUF vocabulary has scores, and spells runs of spaces as spaces."""
    controls = ["<start_of_turn>", "<end_of_turn>"]
    reference, keys, _ = gemma_folder("gemma3", "folded-system.jinja", controls, GEMMA_WORDS)
    write_gguf("gemma3.gguf", {"tokenizer.ggml.model": "llama", **keys})
    texts = [*TEXTS, GEMMA_TEXT, "one<end_of_turn> two"]
    chats = [CONVERSATION, [{"role": "user", "content": GEMMA_TEXT}]]
    return [tokenizer_case(path, reference, texts, chats) for path in ["gemma3", "gemma3.gguf"]]


def gemma4_cases() -> list[Json]:
    """Its GGUF vocabulary has merges, calls the marks of a reply user-defined, and may deny that it needs BOS."""
    marks = [
        "<|channel>",
        "<channel|>",
        "<|tool_call>",
        "<tool_call|>",
        "<|tool_response>",
        "<tool_response|>",
        '<|"|>',
    ]
    controls = ["<|turn>", "<turn|>", "<|tool>", "<tool|>", "<|think|>", *marks]
    reference, keys, merges = gemma_folder("gemma4", "bare-keys.jinja", controls, [])
    for index in reference.convert_tokens_to_ids(marks):
        keys["tokenizer.ggml.token_type"][index] = 4
    own = {"tokenizer.ggml.model": "gemma4", "tokenizer.ggml.merges": merges, "tokenizer.ggml.add_bos_token": False}
    write_gguf("gemma4.gguf", {**own, **keys})
    texts = [*TEXTS, GEMMA_TEXT, '<|channel>one<channel|> <|"|>two<turn|>']
    return [tokenizer_case(path, reference, texts, [CONVERSATION]) for path in ["gemma4", "gemma4.gguf"]]


def straddling_tokens(texts: list[str]) -> list[bytes]:
    """Every byte, and then pieces that straddle words, which show where a text is split."""
    encoded = [text.encode() for text in texts]
    runs = [
        text[start : start + size] for size in (2, 3) for text in encoded for start in range(0, len(text), size - 1)
    ]
    return list(dict.fromkeys([*(bytes([byte]) for byte in range(256)), *runs]))


def split_cases(
    pre: str, splits: list[Any], controls: list[str], keys: Json, *, whole_words: bool, more: tuple[str, ...] = ()
) -> list[Json]:
    """A byte-level tokenizer that adds no BOS, as a folder and as a GGUF vocabulary. `controls` starts with EOS."""
    letters = bytes_to_unicode()
    tokens = [*straddling_tokens([*TEXTS[3:6], SPLIT_TEXT, *more]), b" unmerged"]
    vocab = {"".join(letters[byte] for byte in token): index for index, token in enumerate(tokens)}
    halves = [(token[:cut], token[cut:]) for token in vocab for cut in range(1, len(token))]
    merges = [pair for pair in halves if all(half in vocab for half in pair)]
    tokenizer = Tokenizer(models.BPE(vocab, merges, ignore_merges=whole_words))
    if keys.get("normalizer.nfc"):
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(False, use_regex=False)])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(controls)
    reference = write_folder(pre, tokenizer, {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": controls[0]})
    vocabulary = {
        "model": "gpt2",
        "pre": pre,
        "tokens": [*vocab, *controls],
        "token_type": [1] * len(vocab) + [3] * len(controls),
        "merges": [" ".join(pair) for pair in merges],
        "bos_token_id": len(vocab) + 1,
        **keys,
    }
    write_gguf(f"{pre}.gguf", {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()})
    texts = [*TEXTS[3:6], SPLIT_TEXT, *more, " one".join(controls)]
    return [tokenizer_case(path, reference, texts, []) for path in [pre, f"{pre}.gguf"]]


def isolating(pattern: str) -> Any:
    return pre_tokenizers.Split(Regex(pattern), "isolated")


def glm_cases() -> list[Json]:
    controls = ["<|endoftext|>", "[gMASK]", "<|user|>", "<|assistant|>", "<|observation|>"]
    return split_cases("glm4", [isolating(LLAMA3_SPLIT)], controls, {}, whole_words=True)


def minimax_cases() -> list[Json]:
    """Its folder has the other way to write a split, which removes all that the pattern does not match."""
    split = pre_tokenizers.Split(Regex(O200K_SPLIT), "removed", invert=True)
    controls = ["[e~[", "]~!b[", "]~b]", "<|user|>"]
    return split_cases("minimax-m2", [split], controls, {"normalizer.nfc": True}, whole_words=False)


def line_and_digit_cases() -> list[Json]:
    """Laguna starts a piece with each run of line ends. DeepSeek groups digits from the left, Mistral from the right."""
    lines = pre_tokenizers.Split(Regex(r"(?:\r?\n)+(?!\r?\n)"), "merged_with_next")
    cases = []
    for pre, splits, whole_words in [
        ("laguna", [lines, isolating(LLAMA3_SPLIT.replace("{1,3}", ""))], False),
        ("joyai-llm", list(map(isolating, DEEPSEEK_SPLITS)), False),
        ("tekken-num3", [isolating(THOUSANDS_SPLIT)], True),
    ]:
        keys = {"add_bos_token": False}
        cases += split_cases(pre, splits, ["</s>", "<s>"], keys, whole_words=whole_words, more=(LINES_TEXT,))
    return cases


def tekken_case(path: Path, texts: list[str]) -> Json:
    """mistral-common never finds a control token in a text, so the last text is put together from all their ids."""
    reference = Tekkenizer.from_file(FIXTURES / path)
    cases = [{"text": text, "ids": reference.encode(text, bos=True, eos=False), "decoded": text} for text in texts]
    controls = list(range(reference.num_special_tokens))
    cases.append({"text": "".join(map(reference.id_to_piece, controls)), "bare": controls, "decoded": ""})
    return {"path": str(path), "texts": cases, "chats": []}


def tekken_cases() -> list[Json]:
    """Mistral's, with more tokens than its model has. An early file does not list its control tokens."""
    texts = [*TEXTS[3:6], SPLIT_TEXT]
    tokens = [*straddling_tokens(texts), b" unmerged", b"camel"]
    controls = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[THINK]"]
    listed = [{"rank": rank, "token_str": token, "is_control": True} for rank, token in enumerate(controls)]
    files: dict[str, tuple[str, str, list[bytes], Json]] = {
        "tekken/tekken.json": ("v13", TEKKEN_SPLIT, tokens, {"special_tokens": listed}),
        "tekken-early.json": ("v3", LLAMA3_SPLIT, tokens[:256] + [b"12", b"34", b"am"], {}),
    }
    for name, (version, pattern, ranked, rest) in files.items():
        config = {
            "pattern": pattern,
            "default_vocab_size": 22 + len(ranked) - 1,
            "default_num_special_tokens": 22,
            "version": version,
        }
        vocab = [
            {"rank": rank, "token_bytes": base64.b64encode(token).decode(), "token_str": None}
            for rank, token in enumerate(ranked)
        ]
        write_json(FIXTURES / name, {"config": config, "vocab": vocab, **rest})
    return [tekken_case(Path(name), texts) for name in files]


def tiktoken_cases() -> list[Json]:
    """A tokenizer like Kimi's, which has ranks in place of merges, as a folder and as a GGUF vocabulary."""
    tokens = straddling_tokens(TEXTS)
    control = dict(enumerate(["[EOS]", "<|end|>", "<|return|>", "<|call|>"], len(tokens)))
    reference = tiktoken.Encoding(
        "kimi",
        pat_str="|".join(KIMI_SPLIT),
        mergeable_ranks={token: rank for rank, token in enumerate(tokens)},
        special_tokens={spelling: index for index, spelling in control.items()},
    )
    added = {index: {"content": spelling, "special": True} for index, spelling in control.items()}
    config = {"tokenizer_class": "TikTokenTokenizer", "eos_token": "[EOS]", "added_tokens_decoder": added}
    write_json(FIXTURES / "tiktoken/tokenizer_config.json", config)
    lines = [f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens)]
    (FIXTURES / "tiktoken/tiktoken.model").write_text("".join(lines))
    letters = bytes_to_unicode()
    vocabulary = {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "kimi-k2",
        "tokenizer.ggml.tokens": [*("".join(letters[byte] for byte in token) for token in tokens), *control.values()],
        "tokenizer.ggml.token_type": [1] * len(tokens) + [3] * len(control),
    }
    write_gguf("tiktoken.gguf", vocabulary)
    texts = [
        {"text": text, "ids": reference.encode(text, allowed_special="all"), "decoded": text.replace("[EOS]", "")}
        for text in [*TEXTS, "one[EOS] two"]
    ]
    return [{"path": path, "texts": texts, "chats": []} for path in ["tiktoken", "tiktoken.gguf"]]


def template_case(name: str, source: str, messages: list[Json], variables: Json) -> Json:
    """`text` is null where transformers fails. The named tokens are those of the byte-level fixture."""
    tokens = {"bos_token": "<|begin|>", "eos_token": "<|end_of_text|>"}
    try:
        text = render_jinja_template(
            [messages], chat_template=source, add_generation_prompt=True, **tokens, **variables
        )
    except Exception:  # noqa: BLE001 - a template may raise anything
        text = ([None],)
    return {"name": name, "source": source, "messages": messages, "variables": variables, "text": text[0][0]}


def sampling_cases() -> Json:
    logits = (torch.randn(1, 70, generator=torch.Generator().manual_seed(0)) * 2).round(decimals=3)
    seen = logits.argsort(descending=True)[:, [0, 2, 2, 60]]
    warpers = {
        "repeat_penalty": transformers.RepetitionPenaltyLogitsProcessor,
        "temperature": transformers.TemperatureLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
    }
    cases = []
    for settings in SAMPLING:
        steps = transformers.LogitsProcessorList(
            make(settings[key]) for key, make in warpers.items() if key in settings
        )
        probabilities = steps(seen, logits.clone()).softmax(-1)[0].tolist()
        cases.append({**settings, "probabilities": [float(f"{share:.4g}") for share in probabilities]})
    return {"logits": [round(logit, 3) for logit in logits[0].tolist()], "seen": seen[0].tolist(), "cases": cases}


def wide_cases(args: argparse.Namespace) -> Json:
    tokenizers = []
    for path in args.vocabularies:
        texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
        ids = [list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()]
        cases = [{"text": text, "bare": bare} for text, bare in zip(texts, ids)]
        tokenizers.append({"path": str(path.resolve()), "texts": cases, "chats": []})

    texts = [path.read_text(encoding="utf-8") for path in args.texts] + TEXTS
    lines = args.prompts.read_text(encoding="utf-8").splitlines() if args.prompts else []
    prompts = [turn for line in lines for turn in json.loads(line)["turns"]]
    chats = [CONVERSATION, *([{"role": "user", "content": prompt}] for prompt in prompts)]
    tokenizers += [tekken_case(path.resolve(), texts + prompts) for path in args.tekken]
    for folder, *others in args.model:
        reference = transformers.AutoTokenizer.from_pretrained(folder)
        tokenizers += [tokenizer_case(path.resolve(), reference, texts + prompts, chats) for path in [folder, *others]]

    kinds: dict[str, tuple[list[Json], Json]] = {
        "question": (CONVERSATION[1:2], {}),
        "conversation": (CONVERSATION, {}),
        "tools": (CONVERSATION, {"tools": TOOLS}),
    }
    templates = [
        template_case(f"{path.stem}, {kind}", path.read_text(encoding="utf-8"), *inputs)
        for path in args.templates
        for kind, inputs in kinds.items()
    ]
    return {"tokenizers": tokenizers, "templates": templates}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--wide", type=Path, metavar="OUT.json")
    paths: Json = {"type": Path, "nargs": "+", "default": []}
    parser.add_argument("--vocabularies", **paths, help="llama.cpp's ggml-vocab-*.gguf, with .inp and .out beside them")
    parser.add_argument("--model", **paths, action="append", help="a Hugging Face folder, then GGUF files made of it")
    parser.add_argument("--tekken", **paths, help="Mistral's tekken.json files")
    parser.add_argument("--texts", **paths, help="text files for each --model and --tekken")
    parser.add_argument("--prompts", type=Path, help='JSON lines with a list of "turns" each, for the same')
    parser.add_argument("--templates", **paths, help="Jinja chat templates")
    args = parser.parse_args()
    if args.wide:
        write_json(args.wide, wide_cases(args))
        return
    templates = [template_case(name, source, CONVERSATION, {"tools": TOOLS}) for name, source in TEMPLATES.items()]
    thoughts = [{**CONVERSATION[2], field: "Hm."} for field in ["reasoning_content", "thinking", "reasoning"]]
    templates.append(template_case("names of thinking", "{{ messages }}", thoughts, {}))
    tokenizers = byte_level_cases() + sentencepiece_cases() + tiktoken_cases() + gemma3_cases() + gemma4_cases()
    tokenizers += glm_cases() + minimax_cases() + line_and_digit_cases() + tekken_cases()
    write_json(FIXTURES / "cases.json", {"tokenizers": tokenizers, "templates": templates})
    write_json(FIXTURES / "sampling.json", sampling_cases())


if __name__ == "__main__":
    main()
