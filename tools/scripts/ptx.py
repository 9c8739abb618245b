#!/usr/bin/env python3
"""Makes the PTX that the binary embeds from the CUDA kernels, and checks it. It needs no GPU and no toolkit.

First run `pip install -r tools/scripts/ptx-requirements.txt`, on Linux.
"""

import argparse
import ctypes
import gzip
import importlib.metadata
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from itertools import repeat
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SOURCES = ROOT / "kernels/src/gpu/cuda"
REQUIREMENTS = ROOT / "tools/scripts/ptx-requirements.txt"
# Each architecture that PTX is made for, and cards that load it.
CARDS = {75: [75], 80: [86, 90]}
UNITS = ["common", "latent", "gathered", "sparse", "delta", "ngram", "streams"]
# In a bundle, a line of this and the module's name comes before each module.
MARK = "//// "
USAGE = re.compile(r"entry function '(\w+)'.*?(\d+) bytes stack.*?Used (.*?)\n", re.DOTALL)


class PtxError(Exception):
    """A failure whose message is all that the user needs."""


def packaged_file(package: str, pattern: str) -> Path:
    """A file of an installed package, which must have the pinned version, or the PTX would differ."""
    try:
        installed = importlib.metadata.distribution(package)
    except importlib.metadata.PackageNotFoundError:
        raise PtxError(f"{package} is missing: run `pip install -r {REQUIREMENTS}`") from None
    if f"{package}=={installed.version}" not in REQUIREMENTS.read_text(encoding="utf-8").split():
        raise PtxError(f"{package} {installed.version} is not the pinned version: run `pip install -r {REQUIREMENTS}`")
    for file in installed.files or []:
        if file.match(pattern):
            return Path(file.locate())
    raise PtxError(f"{package} has no {pattern}: this script runs on Linux")


@cache
def nvrtc() -> ctypes.CDLL:
    # NVRTC opens its builtins by name, which finds them only if they are loaded already.
    ctypes.CDLL(str(packaged_file("nvidia-cuda-nvrtc-cu12", "libnvrtc-builtins.so.*")))
    return ctypes.CDLL(str(packaged_file("nvidia-cuda-nvrtc-cu12", "libnvrtc.so.*")))


def call(function: str, *arguments: object) -> None:
    if status := nvrtc()[function](*arguments):
        raise PtxError(f"{function} failed with status {status}")


def text_of(program: ctypes.c_void_p, part: str) -> str:
    size = ctypes.c_size_t()
    call(f"nvrtcGet{part}Size", program, ctypes.byref(size))
    text = ctypes.create_string_buffer(size.value)
    call(f"nvrtcGet{part}", program, text)
    return text.value.decode()


def strings(texts: list[str]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))


def module_names() -> list[str]:
    """The units that no format affects, then a module for each weight format."""
    formats = "".join(path.read_text(encoding="utf-8") for path in sorted(SOURCES.glob("*formats.cuh")))
    return [*UNITS, *re.findall(r"^struct (\w+) : (?:Integers|Codebook|Floats)<", formats, re.MULTILINE)]


def compile_module(name: str, architecture: int) -> str:
    # The files are handed over by name, so that no path of this machine reaches the PTX.
    files = {path.name: path.read_text(encoding="utf-8-sig") for path in sorted(SOURCES.glob("*.cu*"))}
    unit, defines = (f"{name}.cu", []) if name in UNITS else ("matrix.cu", [f"-DFORMAT={name}"])
    source = files.pop(unit)
    options = [f"--gpu-architecture=compute_{architecture}", "--std=c++17", *defines]
    program = ctypes.c_void_p()
    headers = len(files), strings(list(files.values())), strings(list(files))
    call("nvrtcCreateProgram", ctypes.byref(program), source.encode(), unit.encode(), *headers)
    try:
        failed = nvrtc().nvrtcCompileProgram(program, len(options), strings(options))
        log = text_of(program, "ProgramLog").strip()
        if failed:
            raise PtxError(f"{name} does not compile for sm_{architecture}:\n{log}")
        if log:
            print(f"{name}, sm_{architecture}:\n{log}", file=sys.stderr)
        return text_of(program, "PTX")
    finally:
        call("nvrtcDestroyProgram", ctypes.byref(program))


def bundle_path(architecture: int) -> Path:
    return SOURCES / f"ptx/sm_{architecture}.ptx.gz"


def stored_modules(architecture: int) -> dict[str, str]:
    """The bundle's modules by name; none if it is missing or damaged."""
    try:
        text = gzip.decompress(bundle_path(architecture).read_bytes()).decode()
    except (OSError, EOFError):
        return {}
    _, *pieces = re.split(rf"^{MARK}(\w+)\n", text, flags=re.MULTILINE)
    return dict(zip(pieces[::2], pieces[1::2], strict=True))


def compiled_modules(pool: ProcessPoolExecutor, architecture: int) -> dict[str, str]:
    names = module_names()
    return dict(zip(names, pool.map(compile_module, names, repeat(architecture)), strict=True))


def build(pool: ProcessPoolExecutor) -> None:
    """Compile the kernels and write the bundles."""
    for architecture in CARDS:
        modules = compiled_modules(pool, architecture)
        path = bundle_path(architecture)
        # Releases of zlib compress differently, so a bundle with the right contents is left alone.
        if modules != stored_modules(architecture):
            text = "".join(f"{MARK}{name}\n{ptx}" for name, ptx in modules.items())
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(gzip.compress(text.encode(), mtime=0))
        print(f"{path.relative_to(ROOT)}: {len(modules)} modules in {path.stat().st_size} bytes")


def check(pool: ProcessPoolExecutor) -> None:
    """Fail unless the bundles are what the kernels compile to."""
    for architecture in CARDS:
        stored, compiled = stored_modules(architecture), compiled_modules(pool, architecture)
        if stale := [name for name in stored | compiled if stored.get(name) != compiled.get(name)]:
            raise PtxError(
                f"sm_{architecture} is out of date in {', '.join(stale)}: run `python tools/scripts/ptx.py build`"
            )
        print(f"sm_{architecture} matches the source")


def assemble_module(name: str, ptx: str, card: int) -> str:
    """Returns what ptxas reports of each kernel's registers, shared memory and spills."""
    if card >= 90:
        # As the backend does when it loads a module.
        ptx = ptx.replace(".target sm_80", ".target sm_90").replace("//sm_90 ", "")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "module.ptx").write_text(ptx, encoding="utf-8")
        command = [packaged_file("nvidia-cuda-nvcc-cu12", "ptxas"), "--verbose", f"--gpu-name=sm_{card}", "module.ptx"]
        result = subprocess.run(
            [str(word) for word in command], cwd=folder, capture_output=True, text=True, check=False
        )
    if result.returncode:
        raise PtxError(f"{name} does not assemble for sm_{card}:\n{result.stderr}")
    return result.stderr


def assemble(pool: ProcessPoolExecutor) -> None:
    """Assemble the bundles as a driver would, and list what each kernel uses."""
    for architecture, cards in CARDS.items():
        modules = stored_modules(architecture)
        if not modules:
            raise PtxError(
                f"{bundle_path(architecture)} is missing or damaged: run `python tools/scripts/ptx.py build`"
            )
        for card in cards:
            report = "".join(pool.map(assemble_module, modules, modules.values(), repeat(card)))
            for kernel, stack, use in USAGE.findall(report):
                print(f"sm_{card} {kernel}: {use}, {stack} bytes stack")


def main() -> None:
    actions = {action.__name__: action for action in (build, check, assemble)}
    parser = argparse.ArgumentParser(description=__doc__)
    modes = parser.add_subparsers(dest="mode", required=True)
    for name, action in actions.items():
        modes.add_parser(name, help=action.__doc__)
    mode = parser.parse_args().mode
    try:
        with ProcessPoolExecutor() as pool:
            actions[mode](pool)
    except PtxError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
