#!/usr/bin/env python3
"""Measures the speed-up of speculative decoding and batching, and the overhead of `run` and `serve` over `bench`."""

import argparse
import json
import statistics
import subprocess
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from measure_server import OPENER, serving

ARTICLE_CHARACTERS = 1000
COPY = "Repeat the article above exactly, in a code block. Do not change a word."
FUNCTION = '''def merge_intervals(intervals, tolerance=0):
    """Merge overlapping intervals and return them sorted by start."""
    if not intervals:
        return []
    ordered = sorted(intervals, key=lambda pair: pair[0])
    result = [list(ordered[0])]
    for start, end in ordered[1:]:
        if end < start:
            raise ValueError(f"bad interval: {start} > {end}")
        last = result[-1]
        if start <= last[1] + tolerance:
            last[1] = max(last[1], end)
        else:
            result.append([start, end])
    return [tuple(pair) for pair in result]
'''


def offload(options: argparse.Namespace, command: str, *flags: str) -> Any:
    call = [options.offload, command, options.model, "--json", *flags]
    return json.loads(subprocess.run(call, stdin=subprocess.DEVNULL, capture_output=True, check=True).stdout)


def repeats(cases: list[tuple[str, str]]) -> list[tuple[str, str]]:
    """Requests to repeat a function, and the start of each article that `cases` want summarized."""
    texts = [prompt.removeprefix("Summarize: ") for category, prompt in cases if category == "summarization"]
    articles = [text[: text.index(". ", ARTICLE_CHARACTERS) + 1] for text in texts]
    return [
        ("function", f"Repeat this function exactly, but rename `result` to `merged`:\n\n```python\n{FUNCTION}```"),
        *(("article in a code block", f"```\n{article}\n```\n\n{COPY}") for article in articles),
        *(("article as prose", f"Repeat the following article word for word.\n\n{article}") for article in articles),
    ]


def decode_seconds(answer: Any) -> float:
    rate = answer["timing"]["decode_tokens_per_s"]
    return (len(answer["token_ids"]) - 1) / rate if rate else 0.0


def speculation(options: argparse.Namespace) -> None:
    """Decode speed with drafts over that without, by category. Each prompt counts with the median of its rounds."""
    lines = map(json.loads, options.prompts.read_text(encoding="utf-8-sig").splitlines())
    cases = [(line["category"], line["turns"][0]) for line in lines]
    totals: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for index, (category, prompt) in enumerate(repeats(cases) if options.repeats else cases):
        flags, answers = ["--temperature", "0", "-n", str(options.tokens), "--", prompt], defaultdict(list)
        for turn in range(index, index + options.rounds):
            for choice in ["off", "auto"][:: 1 if turn % 2 else -1]:
                drafter = ["--draft", options.draft] if options.draft and choice == "auto" else []
                answers[choice].append(offload(options, "run", "--speculate", choice, *drafter, *flags))
        tokens = {tuple(answer["token_ids"]) for each in answers.values() for answer in each}
        assert len(tokens) == 1, f"prompt {index + 1} has other tokens"
        for choice, each in answers.items():
            totals[category][choice] += statistics.median(map(decode_seconds, each))
        for key in ["accepted_tokens", "drafted_tokens"]:
            totals[category][key] += answers["auto"][-1]["timing"][key]
    for category, total in totals.items():
        drafts = f"{total['accepted_tokens']:.0f} of {total['drafted_tokens']:.0f} drafts"
        print(f"{category}: {total['off'] / total['auto']:.2f} times, {drafts}")
    plain, drafted = (sum(total[choice] for total in totals.values()) for choice in ["off", "auto"])
    print(f"all: {plain / drafted:.2f} times")


def throughput(options: argparse.Namespace) -> None:
    """Tokens per second without drafts, with the model's own sampling. The medians of rounds that take turns."""
    with serving(options.offload, options.model, "--speculate=off") as server:

        def stream(number: int) -> None:
            body = {"prompt": f"{number}", "max_tokens": options.tokens, "ignore_eos": True, "stream": True}
            with OPENER.open(f"{server.url}/v1/completions", json.dumps(body).encode()) as response:
                response.read()

        def streams(count: int) -> float:
            start = time.perf_counter()
            with ThreadPoolExecutor(count) as clients:
                list(clients.map(stream, range(count)))
            return count * options.tokens / (time.perf_counter() - start)

        rates, length = defaultdict(list), ["-n", str(options.tokens)]
        streams(1)  # Warms the server up.
        for _ in range(options.rounds):
            rates["bench"].append(offload(options, "bench", "-p", "0", "-r", "1", *length)["decode_tokens_per_s"])
            answer = offload(options, "run", "0", "--raw", "--ignore-eos", "--speculate", "off", *length)
            rates["run"].append(answer["timing"]["decode_tokens_per_s"])
            rates["one stream"].append(streams(1))
            rates["eight streams"].append(streams(8))
    for name, each in rates.items():
        print(f"{name}: {statistics.median(each):.1f} tok/s, from {min(each):.1f} to {max(each):.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("offload")
    parser.add_argument("model")
    parser.add_argument("--prompts", type=Path, help="measure speculation on this Spec-Bench file, not throughput")
    parser.add_argument(
        "--repeats", action="store_true", help="with --prompts: on repeating its articles and a function"
    )
    parser.add_argument("--draft", help="with --prompts: the model that drafts")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=9, help="single runs differ by a tenth on a shared machine")
    options = parser.parse_args()
    (speculation if options.prompts else throughput)(options)


if __name__ == "__main__":
    main()
