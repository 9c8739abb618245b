#!/usr/bin/env python3
"""Compares ways to start offload, such as under mpirun, on prefill and on decode with one and eight streams.

Usage: measure_cluster.py MODEL COMMAND... [--rounds N] [--tests prompt,one,eight] [--client PREFIX]

Each COMMAND starts offload, with `{}` where its subcommand and flags go, as in
'mpirun -n 2 offload {} --split layers'. Speeds are medians, and ratios are to the first command in the same round.
"""

import argparse
import json
import re
import shlex
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

STREAMS = 8
STREAM_TOKENS = 96
TOPICS = ["rivers", "chess", "bread", "volcanoes", "bicycles", "jazz", "bees", "bridges"]


def command_line(command: str, *arguments: object) -> list[str]:
    return shlex.split(command.replace("{}", shlex.join(map(str, arguments))))


def bench(command: str, model: str, prompt: int, generated: int) -> float:
    call = command_line(command, "bench", model, "-p", prompt, "-n", generated, "-r", 1, "--json")
    result = json.loads(subprocess.run(call, capture_output=True, text=True, check=True).stdout)
    return float(result["prefill_tokens_per_s" if prompt else "decode_tokens_per_s"])


def stream_tokens(client: list[str], url: str, topic: str) -> int:
    body = {"prompt": f"An essay on {topic}:", "max_tokens": STREAM_TOKENS, "ignore_eos": True, "seed": 1}
    call = [*client, "curl", "-sS", "--noproxy", "*", f"{url}/v1/completions", "-d", json.dumps(body)]
    return int(json.loads(subprocess.check_output(call))["usage"]["completion_tokens"])


def eight_streams(command: str, model: str, client: list[str]) -> float:
    call = command_line(command, "serve", model, "--port", 0, "--context", 2048, "--speculate", "off")
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(call, stderr=log, stdin=subprocess.DEVNULL) as server:
        while not (address := re.search(r"(http://[\d.:]+),", Path(log.name).read_text())):
            assert server.poll() is None, Path(log.name).read_text()
            time.sleep(0.05)
        url, start = address[1], time.monotonic()
        with ThreadPoolExecutor(STREAMS) as pool:
            tokens = sum(pool.map(lambda topic: stream_tokens(client, url, topic), TOPICS))
        seconds = time.monotonic() - start
        server.terminate()
    return tokens / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("commands", nargs="+")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tests", default="prompt,one,eight")
    parser.add_argument("--client", default="", help="what goes before curl, such as `ip netns exec a`")
    args = parser.parse_args()
    tests = {
        "prompt": lambda command: bench(command, args.model, 2048, 0),
        "one": lambda command: bench(command, args.model, 0, 128),
        "eight": lambda command: eight_streams(command, args.model, shlex.split(args.client)),
    }
    for name in args.tests.split(","):
        rounds = [[tests[name](command) for command in args.commands] for _ in range(args.rounds)]
        for index, command in enumerate(args.commands):
            speed = statistics.median(speeds[index] for speeds in rounds)
            ratios = sorted(speeds[index] / speeds[0] for speeds in rounds)
            spread = f"({ratios[0]:.2f} to {ratios[-1]:.2f})"
            print(f"{name:7}{speed:8.1f} tok/s {statistics.median(ratios):5.2f} {spread}  {command}", flush=True)


if __name__ == "__main__":
    main()
