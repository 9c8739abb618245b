#!/usr/bin/env python3
"""Compares offload on synthetic images: its KL divergence from transformers, and its speed against llama.cpp's.

It needs torch, transformers and Pillow.
"""

import argparse
import base64
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from fixtures.pictures import picture
from measure_server import Server, serving
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

SIZES = [
    (640, 480),
    (1920, 1080),
    (1080, 2340),
    (512, 512),
    (300, 900),
    (97, 61),
    (4032, 3024),
    (2048, 200),
    (800, 600),
    (1000, 1001),
]
QUESTION = "Describe this picture."
ANSWER_TOKENS = 24
# The server lists no more. All other tokens count as one.
TOP_LOGPROBS = 20


def draw_pictures(folder: str) -> list[Path]:
    paths = [Path(folder) / f"{width}x{height}.png" for width, height in SIZES]
    for seed, (path, size) in enumerate(zip(paths, SIZES, strict=True)):
        picture(size, seed).save(path)
    return paths


def ask(server: Server, path: Path) -> Any:
    data = base64.b64encode(path.read_bytes()).decode()
    content = [
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}},
        {"type": "text", "text": QUESTION},
    ]
    body = {"messages": [{"role": "user", "content": content}], "temperature": 0, "max_tokens": ANSWER_TOKENS}
    body |= {"logprobs": True, "top_logprobs": TOP_LOGPROBS}
    return server.call("/v1/chat/completions", body)


def divergence(reference: torch.Tensor, listed: dict[int, float]) -> float:
    """The KL divergence from the `reference` log-probabilities to the `listed` ones."""
    theirs, ours = reference[list(listed)].exp(), torch.tensor(list(listed.values()), dtype=torch.float64).exp()
    theirs, ours = (torch.cat([part, (1 - part.sum()).clamp(min=1e-7)[None]]) for part in (theirs, ours))
    return float((theirs * (theirs / ours).log()).sum())


@torch.no_grad()
def accuracy(options: argparse.Namespace, paths: list[Path]) -> None:
    processor = AutoProcessor.from_pretrained(options.reference)
    model = AutoModelForImageTextToText.from_pretrained(options.reference, dtype=torch.float32)
    ids = {processor.tokenizer.decode(token): token for token in range(len(processor.tokenizer))}
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
    text, means = processor.apply_chat_template(messages, add_generation_prompt=True), []
    with serving(options.offload, options.model) as server:
        for path in paths:
            reply, inputs = ask(server, path), processor(text=text, images=[Image.open(path)], return_tensors="pt")
            steps, length = reply["choices"][0]["logprobs"]["content"], inputs["input_ids"].shape[1]
            assert reply["usage"]["prompt_tokens"] == length
            tokens = torch.cat([inputs["input_ids"], torch.tensor([[ids[step["token"]] for step in steps]])], dim=1)
            logits = model(tokens, pixel_values=inputs["pixel_values"]).logits[0, length - 1 : -1].double()
            listed = [
                {
                    ids[it["token"]]: it["logprob"]
                    for it in step["top_logprobs"]
                    if "\ufffd" not in it["token"] and it["token"] in ids
                }
                for step in steps
            ]
            means.append(statistics.mean(map(divergence, logits.log_softmax(-1), listed)))
            print(
                f"{path.stem}: {length} tokens, KL {means[-1]:.5f}:{reply['choices'][0]['message']['content']!r}",
                flush=True,
            )
    print(f"mean KL {statistics.mean(means):.5f}, largest {max(means):.5f}")


def seconds(*command: object) -> float:
    start = time.monotonic()
    subprocess.run([str(word) for word in command], stdin=subprocess.DEVNULL, capture_output=True, check=True)
    return time.monotonic() - start


def speed(options: argparse.Namespace, paths: list[Path]) -> None:
    """Times whole commands that stop after one token, alternating between offload and llama.cpp."""
    for path in paths[: options.pictures]:
        common = ["--mmproj", options.mmproj, "--image", path, "-n", 1, "-t", options.threads, "-c", 4096]
        calls = [
            [options.offload, "run", options.model, QUESTION],
            [options.peer, "-m", options.model, "-p", QUESTION, "--no-warmup"],
        ]
        rounds = [[seconds(*call, *common) for call in calls] for _ in range(options.rounds)]
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        print(
            f"{path.stem}: {ours:.2f} s and {theirs:.2f} s, {statistics.median(b / a for a, b in rounds):.2f} times",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("offload")
    parser.add_argument("model")
    tests = parser.add_subparsers(required=True)
    accuracy_parser = tests.add_parser("accuracy")
    accuracy_parser.add_argument("reference", help="the Hugging Face model")
    accuracy_parser.set_defaults(test=accuracy)
    speed_parser = tests.add_parser("speed")
    speed_parser.add_argument("mmproj")
    speed_parser.add_argument("peer", help="llama-mtmd-cli")
    for flag, default in [("--threads", 2), ("--rounds", 3), ("--pictures", 3)]:
        speed_parser.add_argument(flag, type=int, default=default)
    speed_parser.set_defaults(test=speed)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        options.test(options, draw_pictures(folder))


if __name__ == "__main__":
    main()
