"""Runs one page's commands in order, in a fresh home folder with the stand-ins of rules.py."""

import os
import pty
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

from .pages import FIXTURES, ROOT, Command
from .rules import FIXTURE_FILES, SUBSTITUTIONS, TEXT_FILES

TIMEOUT_S = 120


class CommandFailed(Exception):
    pass


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Process:
    """A command in bash, whose input is a terminal at which someone has typed the chat's lines and then /exit."""

    def __init__(self, text: str, typed: list[str], home: Path, environment: dict[str, str], log: Path) -> None:
        self.text, self.log = text, log
        self.keyboard, terminal = pty.openpty()
        os.write(self.keyboard, "\n".join([*typed, "/exit", ""]).encode())
        with log.open("wb") as output:
            self.child = subprocess.Popen(
                ["bash", "-e", "-o", "pipefail", "-c", text],
                cwd=home,
                env=environment,
                stdin=terminal,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        os.close(terminal)

    def output(self) -> str:
        return self.log.read_text(errors="replace")

    def wait_until_serving(self) -> None:
        deadline = time.monotonic() + TIMEOUT_S
        while "http://" not in self.output():
            if self.child.poll() is not None or time.monotonic() > deadline:
                self.finish(timeout_s=0)
                raise CommandFailed(f"`{self.text}` ended without serving")
            time.sleep(0.02)

    def finish(self, timeout_s: float = TIMEOUT_S) -> None:
        try:
            self.child.wait(timeout_s)
        except subprocess.TimeoutExpired:
            os.killpg(self.child.pid, signal.SIGKILL)
        status = self.child.wait()
        os.close(self.keyboard)
        if status != 0:
            raise CommandFailed(f"`{self.text}` ended with status {status}:\n{self.output()[-2000:]}")


class Shell:
    """A server stays up for the commands after it, until the next server or `stop_server`."""

    def __init__(self, offload: Path, hub: str, home: Path) -> None:
        self.build, self.home = offload.parent, home
        self.port = free_port()
        self.server: Process | None = None
        for folder in ["bin", "models"]:
            (home / folder).mkdir()
        for name, fixture in FIXTURE_FILES.items():
            shutil.copy(FIXTURES / fixture, home / name)
        for name, text in TEXT_FILES.items():
            (home / name).write_text(text)
        (home / "tools").symlink_to(ROOT / "tools")
        (home / "bin/offload").symlink_to(offload)
        (home / "bin/python").symlink_to(Path(sys.executable).resolve())
        # Nothing else is inherited, so that no proxy, token or cache of the user's is used.
        path = f"{home}/bin:{os.environ['PATH']}"
        self.environment = {"HOME": str(home), "PATH": path, "HF_ENDPOINT": hub, "TERM": "dumb"}

    def substitute(self, text: str) -> str:
        for pattern, replacement in SUBSTITUTIONS.items():
            replacement = replacement.format(build=shlex.quote(str(self.build)), port=self.port)
            text = re.sub(pattern, replacement, text)
        return text

    def run(self, command: Command) -> None:
        text = self.substitute(command.text)
        log = self.home / f"line-{command.line}.log"
        if text.startswith("offload serve "):
            self.stop_server()
            server = Process(f"exec {text}", [], self.home, self.environment, log)
            server.wait_until_serving()
            self.server = server
        elif text.startswith("curl ") and self.server is None:
            raise CommandFailed("no `offload serve` is running before this request")
        else:
            Process(text, command.typed, self.home, self.environment, log).finish()

    def stop_server(self) -> None:
        server, self.server = self.server, None
        if server is not None:
            server.child.terminate()
            server.finish()
