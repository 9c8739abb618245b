#!/usr/bin/env python3
"""Builds the release archives and their checksums.

Usage: release.py [PLATFORM...] [--out FOLDER] [--profile PROFILE]

On Linux it builds for Linux on x86-64 and Arm, with `pip install -r tools/scripts/release-requirements.txt`, and for
Windows, with MinGW-w64. On a Mac it builds for macOS. Rust needs each target's standard library, or else its own source.
"""

import argparse
import hashlib
import json
import os
import platform
import shutil
import subprocess
import sys
import tarfile
import tempfile
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
# That of CentOS 7, and the oldest that Rust supports.
GLIBC = "2.17"
COMPLETIONS = {
    "bash": "offload.bash",
    "zsh": "_offload",
    "fish": "offload.fish",
    "elvish": "offload.elv",
    "powershell": "offload.ps1",
}


@dataclass(frozen=True)
class Platform:
    """A system and processor that gets an archive."""

    name: str
    target: str

    @property
    def is_windows(self) -> bool:
        return "windows" in self.target

    @property
    def program(self) -> str:
        return "offload.exe" if self.is_windows else "offload"


PLATFORMS = {
    each.name: each
    for each in [
        Platform("x86_64-linux", "x86_64-unknown-linux-gnu"),
        Platform("aarch64-linux", "aarch64-unknown-linux-gnu"),
        Platform("x86_64-windows", "x86_64-pc-windows-gnu"),
        Platform("aarch64-macos", "aarch64-apple-darwin"),
    ]
}


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout


def native_platform() -> Platform:
    if sys.platform == "darwin":
        return PLATFORMS["aarch64-macos"]
    return PLATFORMS[f"{platform.machine()}-linux"]


def build(wanted: Platform, profile: str, target_directory: Path) -> Path:
    """Compiles the command, and returns its path."""
    command = ["cargo", "build", "--target", wanted.target]
    # A flag such as `target-cpu=native` would tie the program to this machine.
    environment = os.environ | {"CARGO_ENCODED_RUSTFLAGS": ""}
    if "linux" in wanted.target:
        # Zig links against an old glibc's symbols, whatever this machine has.
        command = ["cargo", "zigbuild", "--target", f"{wanted.target}.{GLIBC}"]
        environment.pop(f"CARGO_TARGET_{wanted.target.upper().replace('-', '_')}_LINKER", None)
    library = Path(output_of("rustc", "--print", "target-libdir", "--target", wanted.target).strip())
    if not library.is_dir():
        command.append("-Zbuild-std")
        environment["RUSTC_BOOTSTRAP"] = "1"
    subprocess.run([*command, "--locked", "--profile", profile], cwd=ROOT, env=environment, check=True)
    return target_directory / wanted.target / ("debug" if profile == "dev" else profile) / wanted.program


def owned_by_root(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid = member.gid = 0
    member.uname = member.gname = "root"
    return member


def pack(wanted: Platform, name: str, program: Path, completions: dict[str, str], out: Path) -> None:
    """Writes an archive that holds one folder of the same name."""
    with tempfile.TemporaryDirectory() as staging:
        folder = Path(staging, name)
        (folder / "completions").mkdir(parents=True)
        shutil.copy(program, folder)
        shutil.copy(ROOT / "LICENSE", folder)
        for file, text in completions.items():
            (folder / "completions" / file).write_text(text)
        if wanted.is_windows:
            shutil.make_archive(str(out / name), "zip", staging, name)
        else:
            with tarfile.open(out / f"{name}.tar.gz", "w:gz", compresslevel=6) as archive:
                archive.add(folder, name, filter=owned_by_root)


def write_checksums(out: Path, prefix: str) -> None:
    """Lists every archive of this version in the folder, as `sha256sum -c` reads them."""
    archives = sorted(out.glob(f"{prefix}-*"))
    lines = [f"{hashlib.sha256(archive.read_bytes()).hexdigest()}  {archive.name}\n" for archive in archives]
    (out / "SHA256SUMS").write_text("".join(lines))
    print(*lines, sep="", end="")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("platforms", nargs="*", metavar="PLATFORM", help=", ".join(PLATFORMS))
    parser.add_argument("--out", type=Path, default=ROOT / "target/dist")
    parser.add_argument("--profile", default="release")
    arguments = parser.parse_args()
    if unknown := set(arguments.platforms) - set(PLATFORMS):
        parser.error(f"no such platform: {', '.join(sorted(unknown))}")
    buildable_here = [name for name in PLATFORMS if name.endswith("macos") == (sys.platform == "darwin")]

    metadata = json.loads(output_of("cargo", "metadata", "--no-deps", "--format-version", "1"))
    version = next(package["version"] for package in metadata["packages"] if package["name"] == "offload-cli")
    target_directory = Path(metadata["target_directory"])
    # The program writes its own completions, so one that runs here is always built.
    native = build(native_platform(), arguments.profile, target_directory)
    completions = {file: output_of(native, "completions", shell) for shell, file in COMPLETIONS.items()}

    out = arguments.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    for name in arguments.platforms or buildable_here:
        wanted = PLATFORMS[name]
        program = native if wanted == native_platform() else build(wanted, arguments.profile, target_directory)
        pack(wanted, f"offload-{version}-{name}", program, completions, out)
    write_checksums(out, f"offload-{version}")


if __name__ == "__main__":
    main()
