#!/usr/bin/env python3
"""Measures `offload serve` on Linux: switching models, the prompt cache on disk, and the cost of the web page."""

import argparse
import json
import random
import re
import statistics
import subprocess
import tempfile
import threading
import time
import urllib.request
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Server:
    """A running `offload serve`, with a client for it. A thread drains its log, so that the pipe never fills."""

    def __init__(self, process: subprocess.Popen[str]) -> None:
        self.process = process
        lines: Iterable[str] = process.stderr or []
        self.url = next(found[0] for line in lines if (found := re.search(r"http://[\d.:]+", line)))
        self.reader = threading.Thread(target=lambda: list(lines))
        self.reader.start()

    def call(self, path: str, body: Any = None) -> Any:
        with OPENER.open(self.url + path, body and json.dumps(body).encode()) as response:
            return json.load(response)

    def complete(self, prompt: str | list[int], **fields: Any) -> Any:
        return self.call("/v1/completions", {"prompt": prompt, "temperature": 0, "ignore_eos": True, **fields})

    def peak_bytes(self) -> int:
        """Its resident memory, mapped weights included."""
        return 1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[0])


@contextmanager
def serving(offload: str, *arguments: str) -> Iterator[Server]:
    with subprocess.Popen([offload, "serve", *arguments, "--port=0"], stderr=subprocess.PIPE, text=True) as process:
        server = Server(process)
        try:
            yield server
        finally:
            process.terminate()
            server.reader.join()


def random_prompt(seed: int, tokens: int) -> list[int]:
    return random.Random(seed).choices(range(100, 30_000), k=tokens)


def switching(options: argparse.Namespace) -> None:
    """Eight clients send 200 requests to two models, whose answers must be those that each gives alone."""
    names, expected = [Path(model).name for model in options.models], []
    for model in options.models:
        with serving(options.offload, model, "--context=2048") as server:
            expected.append([server.complete(f"{number} reasons:")["choices"] for number in range(10)])
    with serving(options.offload, *options.models, "--context=2048", f"--ram={options.ram}") as server:

        def ask(number: int) -> float:
            start, model = time.perf_counter(), random.Random(number).randrange(2)
            answer = server.complete(f"{number % 10} reasons:", model=names[model])
            assert answer["choices"] == expected[model][number % 10], f"request {number} has another answer"
            return time.perf_counter() - start

        with ThreadPoolExecutor(8) as clients:
            waits = list(clients.map(ask, range(200)))
        print(f"a request took {statistics.median(waits):.2f} s, and at most {max(waits):.2f} s")
        print("loads:", [server.call(f"/timings/{name}")["loads"] for name in names])
        print(f"peak memory: {server.peak_bytes() / 2**20:.0f} MiB")


def restart(options: argparse.Namespace) -> None:
    """The time to the first token of a long prompt: without the cache, while it is written, and after a restart."""
    prompt, answers = random_prompt(0, 8000), []
    with tempfile.TemporaryDirectory() as folder:
        for case in ["no cache", "first run", "restart"]:
            flags = [] if case == "no cache" else [f"--cache-dir={folder}"]
            with serving(options.offload, options.models[0], "--context=8192", *flags) as server:
                answers.append(server.complete(prompt, logprobs=1)["choices"])
                last = server.call("/timings")["last"]
                print(f"{case}: {last['first_token_s']:.3f} s, with {last['cached_tokens']} tokens cached")
        print(f"{sum(file.stat().st_size for file in Path(folder).glob('*/*')) / 2**20:.0f} MiB on disk")
    assert answers.count(answers[0]) == len(answers), "the answers differ"


def kills(options: argparse.Namespace) -> None:
    """Kills the server while it writes a file of the cache, 50 times. The next one must give the right answer."""
    prompts, torn, cached = [random_prompt(seed, 700) for seed in range(50)], 0, 0
    with serving(options.offload, options.models[0], "--context=2048") as server:
        expected = [server.complete(prompt, logprobs=1)["choices"] for prompt in prompts]
    with tempfile.TemporaryDirectory(dir=options.folder) as folder, ThreadPoolExecutor() as client:
        flags = [options.models[0], "--context=2048", f"--cache-dir={folder}", "--cache-size=200MiB"]
        for number, prompt in enumerate(prompts):
            with serving(options.offload, *flags) as server:
                asked, seen = client.submit(server.complete, prompt, max_tokens=200), set[Path]()
                while len(seen) <= number % 8 and not asked.done():
                    seen.update(Path(folder).glob("*/*.incomplete"))
                server.process.kill()
            torn += any(Path(folder).glob("*/*.incomplete"))
            with serving(options.offload, *flags) as server:
                answer = server.complete(prompt, logprobs=1)
            assert answer["choices"] == expected[number], f"the answer after kill {number + 1} differs"
            cached += answer["usage"]["prompt_tokens_details"]["cached_tokens"]
    print(f"no answer differed; {torn} kills left a torn file, and {cached} tokens came from the cache")


def page(options: argparse.Namespace) -> None:
    """One stream that the page shows in headless Chromium, in turns with `bench`. Both give 256 tokens."""
    from check_page import open_browser

    bench = [options.offload, "bench", options.models[0], "-p0", "-n256", "-d64", "-r1", "--json"]
    flags = ["--max-tokens=256", "--ignore-eos", "--speculate=off"]
    ratios: dict[str, list[float]] = {"shown by the page": [], "beside the open page": []}
    with serving(options.offload, options.models[0], *flags) as server, open_browser() as browser:
        browser.get(server.url)
        for _ in range(options.rounds):
            time.sleep(1)
            plain = json.loads(subprocess.run(bench, capture_output=True, check=True).stdout)["decode_tokens_per_s"]
            server.call("/v1/chat/completions", {"messages": [{"role": "user", "content": "Tell a long story."}]})
            ratios["beside the open page"].append(server.call("/timings")["last"]["decode_tokens_per_s"] / plain)
            browser.find_element("id", "message").send_keys("Tell a long story.\n")
            time.sleep(1.3 * 256 / plain + 1)
            ratios["shown by the page"].append(server.call("/timings")["last"]["decode_tokens_per_s"] / plain)
            browser.find_element("id", "clear").click()
    for case, each in ratios.items():
        print(f"{case}: {statistics.median(each):.3f} of bench, from {min(each):.2f} to {max(each):.2f}")


def main() -> None:
    measures = {measure.__name__: measure for measure in [switching, restart, kills, page]}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("offload")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--ram", help="for switching: a budget that holds only one of the two models")
    parser.add_argument("--folder", help="for kills: where the cache goes, such as a nearly full disk")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    measures[options.measure](options)


if __name__ == "__main__":
    main()
