"""A stand-in for the Hugging Face hub on a loopback port, which serves fixtures under the ids that the manual uses."""

import hashlib
import json
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from .pages import ROOT
from .rules import REPOSITORIES

FIXTURES = ROOT / "tests/fixtures"
COMMIT = "a" * 40


def files_of(repository: str) -> dict[str, Path]:
    fixture = FIXTURES / REPOSITORIES[repository]
    if fixture.is_dir():
        return {path.name: path for path in fixture.iterdir()}
    return {"model-Q4_K_M.gguf": fixture}


def list_entry(name: str, path: Path) -> dict[str, Any]:
    content = path.read_bytes()
    git_hash = hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
    entry = {"type": "file", "path": name, "oid": git_hash, "size": len(content)}
    if path.suffix in {".gguf", ".safetensors"}:
        entry["lfs"] = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content)}
    return entry


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        owner, name, action, *rest = self.path.removeprefix("/api/models").strip("/").split("/")
        repository = f"{owner}/{name}"
        if repository not in REPOSITORIES:
            self.send_error(404)
        elif action == "revision":
            self.send(200, json.dumps({"sha": COMMIT}).encode())
        elif action == "tree":
            entries = [list_entry(name, path) for name, path in files_of(repository).items()]
            self.send(200, json.dumps(entries).encode())
        else:
            self.send_file(files_of(repository)[rest[-1]].read_bytes())

    def send_file(self, content: bytes) -> None:
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if wanted is None:
            self.send(200, content)
        else:
            first, last = int(wanted[1]), min(int(wanted[2]), len(content) - 1)
            self.send(206, content[first : last + 1], f"bytes {first}-{last}/{len(content)}")

    def send(self, status: int, body: bytes, content_range: str = "") -> None:
        self.send_response(status)
        self.send_header("Connection", "close")
        self.send_header("Content-Length", str(len(body)))
        if content_range:
            self.send_header("Content-Range", content_range)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        pass


@contextmanager
def local_hub() -> Iterator[str]:
    """Serves in the background, and yields the value for HF_ENDPOINT."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
