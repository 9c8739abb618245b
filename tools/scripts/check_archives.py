#!/usr/bin/env python3
"""Unpacks each release archive outside the checkout and uses it: natively, under qemu and under Wine.

Usage: check_archives.py FOLDER ARM_NPU_SIMULATOR [unittest's arguments]

FOLDER is where release.py put the archives, and ARM_NPU_SIMULATOR is librknn_sim.so built for Arm. It needs Linux on
x86-64, qemu-aarch64 with Arm's libc, Wine and MinGW-w64. Every path that the program gets has spaces and accents.
"""

import json
import os
import re
import shutil
import struct
import subprocess
import sys
import tempfile
import unittest
import urllib.request
from array import array
from pathlib import Path
from typing import Any

from local_hub import local_hub
from release import COMPLETIONS, GLIBC, ROOT

FIXTURES = ROOT / "tests/fixtures"
# What transformers answers.
CHAT = json.loads((FIXTURES / "llama.chat.json").read_text())
EXACT = ["--kv", "f32", "--threads", "2"]
GREEDY = ["--temperature", "0", "-n", str(len(CHAT["token_ids"]))]
# The largest error in a logit, as a share of the range of transformers' logits.
LOGIT_BAR = 1e-4
PATIENCE_S = 120
# Wine 8 lacks the library from which Rust takes random bytes. Windows 10 has it.
PROCESS_PRNG = """
unsigned char SystemFunction036(void *buffer, unsigned long bytes);
__declspec(dllexport) int ProcessPrng(void *buffer, unsigned long long bytes) { return SystemFunction036(buffer, bytes); }
"""
archives = Path()
npu_simulator = Path()


def tensor(file: Path, name: str, element: str) -> list[Any]:
    """One tensor of a safetensors file, flattened."""
    content = file.read_bytes()
    (header_bytes,) = struct.unpack_from("<Q", content)
    start, end = json.loads(content[8 : 8 + header_bytes])[name]["data_offsets"]
    return array(element, content[8 + header_bytes :][start:end]).tolist()


def npy_floats(file: Path) -> list[float]:
    content = file.read_bytes()
    (header_bytes,) = struct.unpack_from("<H", content, 8)
    return array("f", content[10 + header_bytes :]).tolist()


def float_fixtures() -> list[tuple[Path, Path]]:
    """Each model whose arithmetic is in float32 and that has no draft head, with transformers' logits."""
    pairs = []
    for reference in sorted(FIXTURES.glob("*.logits.safetensors")):
        name = reference.name.removesuffix(".logits.safetensors")
        if not re.search("bf16|fp4|bonsai|mtp", name):
            containers = [FIXTURES / name, FIXTURES / f"{name}.gguf"]
            pairs += [(model, reference) for model in containers if model.exists()]
    return pairs


class Archive(unittest.TestCase):
    """What every archive must do. A subclass names one, and says how its program is started."""

    suffix: str
    emulator: tuple[str, ...] = ()
    # Every so many of the fixtures are run.
    fixture_step = 1
    home: Path
    folder: Path
    model: Path
    environment: dict[str, str]

    @classmethod
    def setUpClass(cls) -> None:
        cls.home = Path(cls.enterClassContext(tempfile.TemporaryDirectory(prefix="Zoë's modèles ")))
        (archive,) = archives.glob(f"offload-*-{cls.suffix}")
        shutil.unpack_archive(archive, cls.home)
        (cls.folder,) = cls.home.iterdir()
        cls.model = Path(shutil.copytree(FIXTURES / "llama", cls.home / "petit modèle 模型"))
        cls.environment = {"PATH": os.environ["PATH"], "HOME": str(cls.home), "LANG": "C.UTF-8"}
        cls.environment |= {"OFFLOAD_PROFILES": "off", "HF_HOME": cls.spelled(cls.home / "caché")}

    @classmethod
    def spelled(cls, argument: str | Path) -> str:
        return str(argument)

    def command(self, *arguments: str | Path) -> list[str]:
        (program,) = self.folder.glob("offload*")
        return [*self.emulator, str(program), *map(self.spelled, arguments)]

    def succeed(self, *arguments: str | Path, **variables: str) -> bytes:
        """Runs a command that must succeed, and returns its output."""
        ended = subprocess.run(
            self.command(*arguments),
            env=self.environment | variables,
            cwd=self.home,
            input=b"",
            capture_output=True,
            timeout=PATIENCE_S,
            check=False,
        )
        self.assertEqual(ended.returncode, 0, ended.stderr.decode(errors="replace"))
        return ended.stdout

    def offload(self, *arguments: str | Path, **variables: str) -> Any:
        return json.loads(self.succeed(*arguments, "--json", **variables))

    def answer(self, model: str | Path, *flags: str | Path, **variables: str) -> Any:
        question = [CHAT["question"], "--system", CHAT["system"]]
        return self.offload("run", model, *question, *EXACT, *GREEDY, *flags, **variables)

    def test_it_has_its_checksum_the_licence_and_completions(self) -> None:
        listed = subprocess.check_output(["sha256sum", "-c", "SHA256SUMS"], cwd=archives, text=True)
        self.assertIn(f"{self.suffix}: OK", listed)
        self.assertEqual((self.folder / "LICENSE").read_text(), (ROOT / "LICENSE").read_text())
        for file in COMPLETIONS.values():
            self.assertIn("max-tokens", (self.folder / "completions" / file).read_text())

    def test_with_its_default_devices_it_answers_as_transformers_does(self) -> None:
        answer = self.answer(self.model, OFFLOAD_PROFILES=self.spelled(self.home / "mesurés"))
        self.assertEqual((answer["token_ids"], answer["text"]), (CHAT["token_ids"], CHAT["text"]))

    def test_a_prompt_with_accents_gives_the_same_tokens_as_an_argument_and_from_a_file(self) -> None:
        prompt, file = "Où est 東京?", self.home / "énoncé 1.txt"
        file.write_text(prompt + "\r\n", encoding="utf-8-sig")
        self.assertEqual(self.offload("tokenize", self.model, prompt), self.offload("tokenize", self.model, "-f", file))

    def test_the_fixtures_give_transformers_logits(self) -> None:
        tokens, logits = self.home / "jetons.json", self.home / "résultat 1.npy"
        for model, reference in float_fixtures()[:: self.fixture_step]:
            with self.subTest(model.name):
                tokens.write_text(json.dumps(tensor(reference, "tokens", "I")))
                self.offload("eval", model, "--tokens", tokens, "--logits", logits, "--gpu", "off", *EXACT)
                expected = tensor(reference, "logits", "f")
                bar = LOGIT_BAR * (max(expected) - min(expected))
                self.assertTrue(all(abs(a - b) <= bar for a, b in zip(npy_floats(logits), expected, strict=True)))

    def test_the_disk_tier_gives_the_same_answer(self) -> None:
        answer = self.answer(self.model, "--gpu", "off", "--place", "*ffn_*.weight=disk")
        self.assertEqual(answer["token_ids"], CHAT["token_ids"])
        (disk,) = [tier for tier in answer["timing"]["tiers"] if tier["tier"] == "disk"]
        self.assertGreater(disk["bytes_read"], 0)

    def test_a_model_is_downloaded_used_offline_and_removed(self) -> None:
        with local_hub({"org/name": self.model}) as endpoint:
            self.assertEqual(self.answer("org/name", "--gpu", "off", HF_ENDPOINT=endpoint)["text"], CHAT["text"])
        self.assertEqual(self.answer("org/name", "--gpu", "off", HF_HUB_OFFLINE="1")["text"], CHAT["text"])
        self.assertIn("org/name", json.dumps(self.offload("list")))
        self.succeed("rm", "org/name")
        self.assertEqual(list((self.home / "caché").rglob("*.safetensors")), [])

    def test_a_quantized_model_is_saved_twice_and_opens(self) -> None:
        saved = self.home / "quantifié 1.offload"
        for _ in range(2):
            self.succeed("quantize", self.model, saved, "--type", "w8")
        converted_at_load = self.answer(self.model, "--gpu", "off", "--quantize", "w8")
        self.assertEqual(self.answer(saved, "--gpu", "off")["token_ids"], converted_at_load["token_ids"])

    def test_the_server_answers_and_keeps_its_prompt_cache(self) -> None:
        cache = self.home / "mémoire du serveur"
        command = self.command("serve", self.model, "--port", "0", "--gpu", "off", "--cache-dir", cache, *EXACT)
        with subprocess.Popen(
            command, env=self.environment, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE
        ) as server:
            try:
                assert server.stderr
                addresses = (re.search(rb"http://127.0.0.1:\d+", line) for line in server.stderr)
                url = next(filter(None, addresses))[0].decode()
                messages = [
                    {"role": "system", "content": CHAT["system"]},
                    {"role": "user", "content": CHAT["question"]},
                ]
                body = json.dumps({"messages": messages, "temperature": 0, "max_tokens": len(CHAT["token_ids"])})
                headers = {"content-type": "application/json"}
                request = urllib.request.Request(f"{url}/v1/chat/completions", body.encode(), headers)
                direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
                with direct.open(request, timeout=PATIENCE_S) as response:
                    self.assertEqual(json.load(response)["choices"][0]["message"]["content"], CHAT["text"])
                self.assertTrue(cache.is_dir())
            finally:
                server.kill()


class LinuxArchive(Archive):
    def test_it_needs_only_an_old_glibc(self) -> None:
        symbols = subprocess.check_output(["readelf", "--dyn-syms", "-W", self.folder / "offload"], text=True)
        newest = max((int(major), int(minor)) for major, minor in re.findall(r"GLIBC_(\d+)\.(\d+)", symbols))
        self.assertLessEqual(newest, tuple(map(int, GLIBC.split("."))))


class Native(LinuxArchive):
    suffix = "x86_64-linux.tar.gz"
    # The test suite runs them all on this system.
    fixture_step = 8


class Qemu(LinuxArchive):
    suffix = "aarch64-linux.tar.gz"
    # An RK3588's big core.
    emulator = ("qemu-aarch64", "-cpu", "cortex-a76", "-L", "/usr/aarch64-linux-gnu")
    fixture_step = 4

    def test_the_npu_simulator_gives_the_tokens_of_neon(self) -> None:
        self.assertIn("NEON", self.offload("devices", "--gpu", "off")["devices"][0]["detail"])
        flags = ["--gpu", "off", "--quantize", "w4", "--npu"]
        answer = self.answer(self.model, *flags, npu_simulator, TMPDIR=str(self.home))
        self.assertEqual(answer["token_ids"], self.answer(self.model, *flags, "off")["token_ids"])
        (npu,) = [tier for tier in answer["timing"]["tiers"] if tier["tier"] == "npu"]
        self.assertGreater(npu["stages"]["npu_ms"], 0)


class Wine(Archive):
    suffix = "x86_64-windows.zip"
    emulator = ("wine",)

    @classmethod
    def setUpClass(cls) -> None:
        super().setUpClass()
        prefix = cls.home / "wine"
        prefix.mkdir()
        # The overrides keep Wine from offering to download .NET and a browser.
        cls.environment |= {"WINEPREFIX": str(prefix), "WINEDEBUG": "fixme-all", "WINEDLLOVERRIDES": "mscoree,mshtml="}
        quietly: dict[str, Any] = {"env": cls.environment, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        subprocess.run(["wineserver", "--persistent"], check=True, **quietly)
        cls.addClassCleanup(subprocess.call, ["sh", "-c", "wineserver --kill; wineserver --wait"], **quietly)
        subprocess.run(["wine", "wineboot", "--init"], check=True, **quietly)
        library = prefix / "drive_c/windows/system32/bcryptprimitives.dll"
        if not library.exists():
            compiler = ["x86_64-w64-mingw32-gcc", "-shared", "-xc", "-", "-ladvapi32", "-o", str(library)]
            subprocess.run(compiler, input=PROCESS_PRNG, text=True, check=True)

    @classmethod
    def spelled(cls, argument: str | Path) -> str:
        return "Z:" + str(argument).replace("/", "\\") if isinstance(argument, Path) else argument


if __name__ == "__main__":
    archives, npu_simulator = Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve()
    unittest.main(argv=[sys.argv[0], *sys.argv[3:]], defaultTest=["Native", "Qemu", "Wine"])
