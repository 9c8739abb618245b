#!/usr/bin/env python3
"""Runs every command in README.md and docs/, and checks their links, paths, flags and length.

Usage: check_docs.py OFFLOAD. It needs Linux, bash, curl and lavapipe, and no network. OFFLOAD is the binary that
`cargo test --workspace` leaves in target/debug, beside the simulators and the examples.
Tiny fixtures stand in for real models, as docs/rules.py beside this script says. Output is not compared.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from docs.pages import FIXTURES, ROOT, Command, Page, read_manual
from docs.rules import REPOSITORIES, RUN, RUN_BY_CI
from docs.shell import CommandFailed, Shell
from local_hub import local_hub

GUIDE_WORD_LIMIT = 4000
FLAG = re.compile(r"(?<![\w-])--?[a-z][a-z-]*")
SOURCE_PATH = re.compile(r"(\.ci|backends|kernels|placement|runtime|tests|tools)/[\w./-]*")


def help_text(offload: Path, *subcommand: str) -> str:
    return subprocess.run([offload, *subcommand, "--help"], check=True, capture_output=True, text=True).stdout


def flags_by_subcommand(offload: Path) -> dict[str, set[str]]:
    listing = help_text(offload).split("Commands:\n")[1].split("\n\n")[0]
    names = [line.split()[0] for line in listing.splitlines()]
    return {name: set(FLAG.findall(help_text(offload, name))) for name in names if name != "help"}


def check_links(page: Page, manual: list[Page]) -> None:
    anchors = {other.path: other.anchors for other in manual}
    for line, link in page.links:
        if link.startswith("https://"):
            continue
        name, _, anchor = link.partition("#")
        target = (page.path.parent / name).resolve() if name else page.path
        if not target.exists() or (anchor and anchor not in anchors.get(target, set())):
            page.report(line, f"the link {link} leads nowhere")


def check_spans(page: Page, flags: dict[str, set[str]]) -> None:
    """Source paths must exist, and so must the subcommand and flags in a mention such as `offload plan --json`."""
    for line, span in page.spans:
        if SOURCE_PATH.fullmatch(span) and not (ROOT / span).exists():
            page.report(line, f"the path {span} does not exist")
        if mention := re.match(r"offload ([a-z]+)", span):
            known = flags.get(mention[1])
            if known is None or not known.issuperset(FLAG.findall(span)):
                page.report(line, f"`{span}` has an unknown command or flag")


def undocumented_flags(manual: list[Page], flags: dict[str, set[str]]) -> list[str]:
    documented = set()
    for page in manual:
        # The page on llama.cpp lists that program's flags, which would hide a missing one of the same name.
        if page.path.parent.name == "reference" and page.path.name != "llama-cpp.md":
            for _, span in page.spans:
                documented.update(FLAG.findall(span))
    return [
        f"docs/reference lacks {flag} of `offload {name}`"
        for name, known in flags.items()
        for flag in sorted(known - documented)
    ]


def guide_words() -> int:
    paths = [ROOT / "README.md", *ROOT.glob("docs/guide/*.md")]
    return sum(len(path.read_text(encoding="utf-8").split()) for path in paths)


def commands_to_run(page: Page) -> list[Command]:
    """Reports any command that no rule covers, and any exempt one whose script is gone."""
    commands = []
    for command in page.commands:
        if any(re.match(pattern, command.text) for pattern in RUN):
            commands.append(command)
        elif not any(re.match(pattern, command.text) for pattern in RUN_BY_CI):
            page.report(command.line, f"no rule in tools/scripts/docs/rules.py covers `{command.text}`")
        elif (script := SOURCE_PATH.search(command.text)) and not (ROOT / script[0]).exists():
            page.report(command.line, f"the script {script[0]} does not exist")
    return commands


def run_commands(page: Page, commands: list[Command], offload: Path, hub: str) -> None:
    """Stops at the page's first failure, since later commands may depend on that one."""
    with tempfile.TemporaryDirectory() as home:
        shell, line = Shell(offload, hub, Path(home)), 0
        try:
            try:
                for command in commands:
                    line = command.line
                    shell.run(command)
            finally:
                shell.stop_server()
        except CommandFailed as failure:
            page.report(line, str(failure))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("offload", type=Path)
    offload = parser.parse_args().offload.resolve()
    manual, flags = read_manual(), flags_by_subcommand(offload)

    run = 0
    with local_hub({name: FIXTURES / fixture for name, fixture in REPOSITORIES.items()}) as hub:
        for page in manual:
            check_links(page, manual)
            check_spans(page, flags)
            commands = commands_to_run(page)
            run_commands(page, commands, offload, hub)
            run += len(commands)

    problems = [problem for page in manual for problem in page.problems] + undocumented_flags(manual, flags)
    words = guide_words()
    if words >= GUIDE_WORD_LIMIT:
        problems.append(f"the README and the guide have {words} words, and must stay under {GUIDE_WORD_LIMIT}")
    if problems:
        sys.exit("\n".join(problems))
    exempt = sum(len(page.commands) for page in manual) - run
    print(
        f"{len(manual)} pages: {run} commands ran, {exempt} are left to CI; the README and the guide have {words} words"
    )


if __name__ == "__main__":
    main()
