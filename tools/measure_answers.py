#!/usr/bin/env python3
"""Measures what speculation and batching gain, and what `run` and `serve` lose against `bench`."""

import argparse
import json
import re
import statistics
import subprocess
import time
import urllib.request
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any


def offload(options: argparse.Namespace, command: str, *flags: str) -> Any:
    call = [options.offload, command, options.model, "--json", *flags]
    return json.loads(subprocess.run(call, capture_output=True, check=True).stdout)


def speculation(options: argparse.Namespace) -> None:
    """Decode speed with drafts over that without, for the first turn of each line of a Spec-Bench file."""
    seconds: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for index, line in enumerate(options.prompts.read_text().splitlines()):
        case, answers = json.loads(line), {}
        flags = ["--temperature", "0", "-n", str(options.tokens), "--", case["turns"][0]]
        for choice in ["off", "auto"][:: 1 if index % 2 else -1]:
            answer = answers[choice] = offload(options, "run", "--speculate", choice, *flags)
            if rate := answer["timing"]["decode_tokens_per_s"]:
                seconds[case["category"]][choice] += (len(answer["token_ids"]) - 1) / rate
        assert answers["off"]["token_ids"] == answers["auto"]["token_ids"], f"line {index + 1} has other tokens"
        for key in ["accepted_tokens", "drafted_tokens"]:
            seconds[case["category"]][key] += answers["auto"]["timing"][key]
    for category, each in seconds.items():
        drafts = f"{each['accepted_tokens']:.0f} of {each['drafted_tokens']:.0f} drafts"
        print(f"{category}: {each['off'] / each['auto']:.2f} times, {drafts}")


def throughput(options: argparse.Namespace) -> None:
    """Tokens per second without drafts, with the model's own sampling. The medians of rounds that take turns."""
    call = [options.offload, "serve", options.model, "--port", "0", "--speculate", "off"]
    with subprocess.Popen(call, stderr=subprocess.PIPE, text=True) as server:
        url = next(found[0] for line in server.stderr or [] if (found := re.search(r"http://[\d.:]+", line)))
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

        def stream(number: int) -> None:
            body = {"prompt": f"{number}", "max_tokens": options.tokens, "ignore_eos": True, "stream": True}
            with opener.open(f"{url}/v1/completions", json.dumps(body).encode()) as response:
                response.read()

        def streams(count: int) -> float:
            start = time.perf_counter()
            with ThreadPoolExecutor(count) as clients:
                list(clients.map(stream, range(count)))
            return count * options.tokens / (time.perf_counter() - start)

        rates, length = defaultdict(list), ["-n", str(options.tokens)]
        try:
            streams(1)
            for _ in range(options.rounds):
                rates["bench"].append(offload(options, "bench", "-p", "0", "-r", "1", *length)["decode_tokens_per_s"])
                answer = offload(options, "run", "0", "--raw", "--ignore-eos", "--speculate", "off", *length)
                rates["run"].append(answer["timing"]["decode_tokens_per_s"])
                rates["one stream"].append(streams(1))
                rates["eight streams"].append(streams(8))
        finally:
            server.terminate()
    for name, each in rates.items():
        print(f"{name}: {statistics.median(each):.1f} tok/s, from {min(each):.1f} to {max(each):.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("offload")
    parser.add_argument("model")
    parser.add_argument("--prompts", type=Path, help="measure speculation on these, instead of throughput")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    (speculation if options.prompts else throughput)(options)


if __name__ == "__main__":
    main()
