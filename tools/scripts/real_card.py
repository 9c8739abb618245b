#!/usr/bin/env python3
"""Tests and times both GPU backends on a real card, on a machine that needs no Rust and no network.

Where Rust is:        python tools/scripts/real_card.py pack card.tar.gz
Where the card is:    tar xf card.tar.gz && python card/real_card.py run --bandwidth 3350

The run needs Linux, numpy, 18 GB of temporary space (TMPDIR) and 18 GB of free GPU memory. It prints one table,
and fails if a test does or a speed misses its bar.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
APIS = ["cuda", "wgpu"]
# The modules of the test suite that use a GPU.
TESTS = ["ops::", "gpu::"]
# The share of the card's bandwidth that decoding must reach on CUDA.
DENSE_BARS = {"qwen3-8b-bf16": 0.6, "qwen3-8b-q4_k": 0.7}
# This model's tokens per second on CUDA, for a prompt on an H100, and the shares of CUDA's speeds that wgpu must reach.
QUANTIZED_MODEL, PREFILL_BAR, WGPU_BARS = "qwen3-8b-q4_k", 18000, {"decode": 0.75, "prefill": 0.5}
# How many times faster than the CPU alone the split model must be on CUDA: in decode, and by the length of the prompt.
SPLIT_MODEL, SPLIT_DECODE_BAR, SPLIT_PREFILL_BARS = "qwen3-30b-a3b-q4_k-skewed", 3.0, {512: 3.5, 2048: 10.0, 8192: 14.0}
CODEBOOK_MODEL = "qwen3-30b-a3b-iq3_xxs-skewed"
SPLIT_VRAM = "8G"
# The share of the bus's measured rate that streaming must reach, over the whole of at least one prompt.
BUS_BAR = 0.8
PREDICTION_BAR = 0.15
# How many times faster than with AVX-512 a CPU that has AMX must read prompts.
AMX_BAR = 2.0
PHASES = ["decode", "prefill"]
# What `offload plan` predicts, and how often each test runs.
PROMPT, ANSWER, REPEATS = 512, 64, 3
FEW_ROWS = 8


@dataclass
class ReportRow:
    """A line of the final table. `passed` is None for a figure that has no bar."""

    name: str
    figure: str
    passed: bool | None = None


def cargo_executable(name: str, *arguments: str) -> str:
    command = ["cargo", *arguments, "--workspace", "--message-format=json-render-diagnostics"]
    lines = subprocess.run(command, cwd=HERE.parents[1], check=True, stdout=subprocess.PIPE).stdout.splitlines()
    built = (message for message in map(json.loads, lines) if message.get("executable"))
    return next(message["executable"] for message in built if message["target"]["name"] == name)


def pack(archive: Path) -> None:
    programs = {"offload": ["build", "--release"], "suite": ["test", "--no-run", "--test", "suite"]}
    with tempfile.TemporaryDirectory() as folder, tarfile.open(archive, "w:gz", compresslevel=3) as tar:
        for name, arguments in programs.items():
            subprocess.run(["strip", "-o", Path(folder, name), cargo_executable(name, *arguments)], check=True)
        shutil.copytree(HERE.parents[1] / "tests/fixtures", Path(folder, "fixtures"))
        for script in ("real_card.py", "timing_models.py"):
            shutil.copy(HERE / script, folder)
        tar.add(folder, "card")
    print(f"{archive}: {archive.stat().st_size / 1e6:.1f} MB")


def run_tests(apis: list[str]) -> ReportRow:
    # The command's tests need a program that stays where Cargo built it.
    skipped = [f"--skip={name}" for name in ["cli::", *APIS] if name not in apis]
    environment = os.environ | {"OFFLOAD_TEST_GPU": "real", "CI": "true"}
    command = [str(HERE / "suite"), "--quiet", *TESTS, *skipped]
    ended = subprocess.run(command, check=False, cwd=HERE, env=environment, stdout=subprocess.PIPE, text=True)
    print(ended.stdout, flush=True)
    summary = ended.stdout.rpartition("test result: ")[2].strip() if "test result: " in ended.stdout else "crashed"
    return ReportRow("tests", summary, ended.returncode == 0)


def offload(*arguments: object, environment: dict[str, str] | None = None) -> dict[str, Any]:
    print("\noffload", *arguments, flush=True)
    command = [str(word) for word in (HERE / "offload", *arguments, "--json")]
    ended = subprocess.run(command, check=True, stdout=subprocess.PIPE, env=os.environ | (environment or {}))
    return dict(json.loads(ended.stdout))


def rate(speeds: dict[str, Any], phase: str) -> float:
    return float(speeds[f"{phase}_tokens_per_s"])


def has_amx() -> bool:
    return "amx_int8" in Path("/proc/cpuinfo").read_text(encoding="utf-8").split()


def row_with_bar(name: str, api: str, figure: str, value: float, bar: float) -> ReportRow:
    """Only CUDA is held to a bar."""
    return ReportRow(name, figure, value >= bar if api == "cuda" else None)


@dataclass
class ModelBenchmark:
    """Benchmarks models on each GPU interface, and collects the errors of the planner's predictions."""

    apis: list[str]
    bandwidth: float
    # How far each predicted speed is from the measured one, as a share of that.
    errors: list[float] = field(default_factory=list)

    def bench_and_predict(self, model: Path, *flags: str) -> dict[str, Any]:
        """Runs the tests that a plan predicts, and notes how good the predictions were."""
        flags = ("--context", str(PROMPT), *flags)
        speeds = offload("bench", model, "--report", "-p", PROMPT, "-n", ANSWER, "-r", REPEATS, *flags)
        predicted = offload("plan", model, *flags)["predicted"]
        self.errors += [abs(rate(predicted, phase) / rate(speeds, phase) - 1) for phase in PHASES]
        return speeds

    def dense(self, model: Path) -> Iterator[ReportRow]:
        by_api = {api: self.bench_and_predict(model, "--gpu", api) for api in self.apis}
        for api, speeds in by_api.items():
            decode, prefill, name = rate(speeds, "decode"), rate(speeds, "prefill"), f"{model.stem} {api}"
            read = sum(tier["bytes_read"] for tier in speeds["decode_tiers"]) / (ANSWER * REPEATS) * decode
            share = read / self.bandwidth
            figure = f"{decode:.1f} tok/s, {read / 1e9:.0f} GB/s, {share:.0%} of the bandwidth"
            yield row_with_bar(f"{name} decode", api, figure, share, DENSE_BARS[model.stem])
            if model.stem != QUANTIZED_MODEL:
                yield ReportRow(f"{name} prefill", f"{prefill:.0f} tok/s")
                continue
            yield row_with_bar(f"{name} prefill", api, f"{prefill:.0f} tok/s", prefill, PREFILL_BAR)
            few = rate(offload("bench", model, "--gpu", api, "-p", 0, "-n", 256, "--rows", FEW_ROWS), "decode")
            figure = f"{few:.0f} tok/s; a step takes {FEW_ROWS * decode / few:.2f} times as long as one of 1 row"
            yield ReportRow(f"{name} steps of {FEW_ROWS} rows", figure)
        if model.stem == QUANTIZED_MODEL and self.apis == APIS:
            for phase, bar in WGPU_BARS.items():
                share = rate(by_api["wgpu"], phase) / rate(by_api["cuda"], phase)
                yield ReportRow(f"{model.stem} wgpu {phase}", f"{share:.0%} of CUDA's", share >= bar)

    def split(self, model: Path) -> Iterator[ReportRow]:
        """Longer prompts take the CPU alone long, so only the model with bars gets them, on the first API."""
        alone, bus_shares = self.bench_and_predict(model, "--gpu", "off"), {}
        for api in self.apis:
            flags = ["--gpu", api, "--vram", SPLIT_VRAM]
            speeds = self.bench_and_predict(model, *flags)
            yield compared_with_cpu(model, api, "decode", speeds, alone)
            yield compared_with_cpu(model, api, "prefill", speeds, alone)
            if model.stem != SPLIT_MODEL or api != self.apis[0]:
                continue
            profile = offload("devices", "--gpu", api)["profile"]
            bus = next(device["link"]["bytes_per_s"] for device in profile["devices"] if device["tier"] == "gpu")
            bus_shares[PROMPT] = streamed_per_s(speeds, PROMPT * REPEATS) / bus
            for prompt in [length for length in SPLIT_PREFILL_BARS if length != PROMPT]:
                once = ["bench", model, "--report", "-p", prompt, "-n", 0, "-r", 1]
                speeds = offload(*once, *flags)
                yield compared_with_cpu(model, api, "prefill", speeds, offload(*once, "--gpu", "off"), prompt)
                bus_shares[prompt] = streamed_per_s(speeds, prompt) / bus
            shares = ", ".join(f"{share:.0%} at {prompt}" for prompt, share in bus_shares.items())
            figure = f"of {bus / 1e9:.1f} GB/s, {shares}"
            yield row_with_bar(f"{model.stem} {api} bus", api, figure, max(bus_shares.values()), BUS_BAR)
        if model.stem == SPLIT_MODEL and has_amx():
            capped = offload("bench", model, "--gpu", "off", "-n", 0, environment={"OFFLOAD_ISA": "avx512"})
            gain = rate(alone, "prefill") / rate(capped, "prefill")
            yield ReportRow(f"{model.stem} AMX prefill", f"{gain:.2f} times AVX-512's", gain >= AMX_BAR)


def streamed_per_s(speeds: dict[str, Any], tokens: int) -> float:
    streamed: int = sum(tier["bytes_streamed"] for tier in speeds["prefill_tiers"])
    return streamed / tokens * rate(speeds, "prefill")


def compared_with_cpu(
    model: Path, api: str, phase: str, speeds: dict[str, Any], alone: dict[str, Any], prompt: int = PROMPT
) -> ReportRow:
    ours, theirs = rate(speeds, phase), rate(alone, phase)
    name = f"{model.stem} {api} {phase}" + (f" of {prompt}" if phase == "prefill" else "")
    figure = f"{ours:.1f} tok/s, {ours / theirs:.2f} times the CPU's {theirs:.1f}"
    if model.stem != SPLIT_MODEL:
        return ReportRow(name, figure)
    bar = SPLIT_PREFILL_BARS[prompt] if phase == "prefill" else SPLIT_DECODE_BAR
    return row_with_bar(name, api, figure, ours / theirs, bar)


def time_models(benchmark: ModelBenchmark) -> Iterator[ReportRow]:
    import timing_models  # Packing needs no numpy.

    for name in [*DENSE_BARS, SPLIT_MODEL, CODEBOOK_MODEL]:
        with tempfile.TemporaryDirectory() as folder:
            model = Path(folder, f"{name}.gguf")
            timing_models.write(timing_models.MODELS[name], model)
            try:
                yield from benchmark.dense(model) if name in DENSE_BARS else benchmark.split(model)
            except subprocess.CalledProcessError:
                yield ReportRow(name, "the benchmark failed", False)
    if benchmark.errors:
        error = statistics.median(benchmark.errors)
        yield ReportRow(
            "predictions", f"a median error of {error:.0%} in {len(benchmark.errors)}", error <= PREDICTION_BAR
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("pack").add_argument("archive", type=Path)
    running = commands.add_parser("run")
    running.add_argument("--bandwidth", type=float, required=True, metavar="GB/S", help="from the card's data sheet")
    running.add_argument("--api", choices=APIS, help="only this one")
    running.add_argument("--no-tests", action="store_true", help="only time")
    arguments = parser.parse_args()
    if arguments.command == "pack":
        return pack(arguments.archive)
    subprocess.run([HERE / "offload", "devices"], check=True)
    apis = [arguments.api] if arguments.api else APIS
    results = [] if arguments.no_tests else [run_tests(apis)]
    results += time_models(ModelBenchmark(apis, 1e9 * arguments.bandwidth))
    print()
    for result in results:
        print(f"{result.name:52}{ {True: 'ok', False: 'FAILED', None: ''}[result.passed]:8}{result.figure}")
    sys.exit(any(result.passed is False for result in results))


if __name__ == "__main__":
    main()
