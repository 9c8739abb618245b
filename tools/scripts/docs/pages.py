"""Reads the commands, links and headings of the manual's Markdown pages."""

import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
FIXTURES = ROOT / "tests/fixtures"
# A code block must say what it is, so that no command hides in one that is skipped.
OTHER_LANGUAGES = {"json", "rust", "text", "toml"}
# Code within a line is a command if it starts one of these programs.
INLINE_COMMAND = re.compile(r"(cargo|curl|mpirun|pip|python3?|sudo) ")


@dataclass
class Command:
    line: int
    text: str
    # What a transcript types at the chat's prompt.
    typed: list[str] = field(default_factory=list)

    def is_complete(self) -> bool:
        """Whether its quotes are closed and it does not end in a backslash."""
        try:
            shlex.split(self.text)
        except ValueError:
            return False
        return True


@dataclass
class Page:
    path: Path
    commands: list[Command] = field(default_factory=list)
    # Code spans and link targets, each with its line number.
    spans: list[tuple[int, str]] = field(default_factory=list)
    links: list[tuple[int, str]] = field(default_factory=list)
    anchors: set[str] = field(default_factory=set)
    problems: list[str] = field(default_factory=list)

    def report(self, line: int, problem: str) -> None:
        self.problems.append(f"{self.path.relative_to(ROOT)}:{line}: {problem}")

    def add_heading(self, heading: str) -> None:
        """Names the anchor as GitHub does."""
        name = re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")
        anchor, count = name, 0
        while anchor in self.anchors:
            count += 1
            anchor = f"{name}-{count}"
        self.anchors.add(anchor)

    def add_prose(self, number: int, line: str) -> None:
        if line.startswith("    "):
            self.report(number, "indented code is not checked; use a fenced block")
        if line.startswith("#"):
            self.add_heading(line.lstrip("#").strip())
        for span in re.findall(r"`([^`]+)`", line):
            self.spans.append((number, span))
            if INLINE_COMMAND.match(span):
                self.commands.append(Command(number, span))
        for target in re.findall(r"\]\(([^)]+)\)", re.sub(r"`[^`]+`", "", line)):
            self.links.append((number, target))

    def add_code(self, number: int, line: str, language: str) -> None:
        if language in OTHER_LANGUAGES:
            return
        if self.commands and not self.commands[-1].is_complete():
            self.commands[-1].text += "\n" + line
        elif language == "sh" and line:
            self.commands.append(Command(number, line))
        elif line.startswith("$ "):
            self.commands.append(Command(number, line.removeprefix("$ ")))
        elif line.startswith("> "):
            self.commands[-1].typed.append(line.removeprefix("> "))


def read_page(path: Path) -> Page:
    page = Page(path)
    language = None
    for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), start=1):
        is_fence = line.lstrip().startswith("```")
        if is_fence and language is None:
            language = line.strip().removeprefix("```")
            if language not in {"sh", "console", *OTHER_LANGUAGES}:
                page.report(number, f"a code block must be marked sh, console or one of {sorted(OTHER_LANGUAGES)}")
        elif is_fence:
            language = None
        elif language is None:
            page.add_prose(number, line)
        else:
            page.add_code(number, line, language)
    return page


def read_manual() -> list[Page]:
    return [read_page(path) for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]]
